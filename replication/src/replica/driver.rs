//! The replica driver: one task for each replica, which campaigns, claims the Raft group for a
//! leader, changes members, transfers leadership, checkpoints and makes an idle replica dormant. When
//! there is nothing to do, it sleeps with no timer.

mod dormancy;
mod following;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use esker_host::rig::planted;
use esker_types::{Offset, Term};
use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, RaftMetrics};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::campaign::Campaign;
use super::full_disks::FullFollowers;
use super::handle::Replica;
use super::leadership::{Leadership, MembershipChange};
use super::settings::TargetMembership;
use super::slot::Slot;
use crate::ReplicaId;
use crate::marker::RaftMembers;
use crate::message::Claim;
use crate::raft::Types;

/// How often a leader with work in progress looks at its followers.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Recovery reads again what was written since the last checkpoint.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(5);
/// The delay for a topic with `write.caching`. A checkpoint syncs the log, and by this age the
/// kernel has written most of the log back by itself, so the sync is cheap.
const CHECKPOINT_DELAY_WITH_WRITE_CACHING: Duration = Duration::from_secs(60);
/// The preferred leader takes over once it has been live and had room, and the present leader has
/// led, for this long.
const PREFERRED_LEADER_DELAY: Duration = Duration::from_secs(5);
/// A leader that hands over waits this long for its accepted writes, and then for its successor.
const TRANSFER_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn run(replica: Arc<Replica>) {
    let mut peer_changes = replica.transport.watch();
    let term = Box::pin(await_stored_term(&replica)).await;
    let idle_offset = replica.log().end().offset;
    let mut driver = ReplicaDriver {
        replica: &replica,
        campaign: Campaign::new(term),
        campaign_slot: Slot::default(),
        leadership: None,
        transfer: None,
        transfer_slot: Slot::default(),
        awaits_transfer_slot: false,
        catch_up_slot: Slot::default(),
        catch_up_until: None,
        changing: None,
        querying_peers: None,
        checkpoint: CheckpointStatus::Current,
        wake_at: None,
        probe_at: None,
        idle_offset,
        has_gone_dormant: false,
    };
    let mut peers_changed = false;
    loop {
        // A replica that wakes after this wakes the driver too.
        let mut raft_changes = replica.watch_instance();
        // Boxed, so that an idle driver holds none of the state of a step.
        if !Box::pin(driver.step(peers_changed)).await {
            break;
        }
        if std::mem::take(&mut driver.has_gone_dormant) {
            raft_changes = None;
        }
        let raft_changed = async {
            match &mut raft_changes {
                Some(changes) => changes.changed().await.is_ok(),
                None => std::future::pending().await,
            }
        };
        let wake_at = driver.wake_at.take();
        peers_changed = tokio::select! {
            biased;
            _ = peer_changes.changed() => true,
            () = replica.core.wake.notified() => false,
            is_running = raft_changed => if is_running { false } else { break },
            () = driver.campaign_slot.granted() => false,
            () = driver.transfer_slot.granted() => false,
            () = driver.catch_up_slot.granted() => false,
            () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => false,
        };
    }
    driver.step_down();
    replica.driver_has_exited.store(true, Ordering::Relaxed);
    replica.core.machine.request_maintenance();
    if let Some(Err(error @ openraft::errors::Fatal::StorageError(_))) =
        replica.read_metrics(|it| it.running_state.clone())
    {
        tracing::error!(log = %replica.group, %error, "a replica has stopped");
    }
}

/// Raft's metrics show term 0 until its task has first run. The rise from there to the stored term
/// would look like an election under way, which a candidate waits for.
async fn await_stored_term(replica: &Replica) -> Term {
    let term = replica.log().vote().unwrap_or_default().term;
    let has_started =
        |it: &RaftMetrics<Types>| it.current_term >= term.0 || it.running_state.is_err();
    if let Some(instance) = replica.awake().await {
        instance.raft.wait(None).metrics(has_started, "start").await.ok();
    }
    term
}

struct ReplicaDriver<'a> {
    replica: &'a Arc<Replica>,
    campaign: Campaign,
    campaign_slot: Slot,
    leadership: Option<Leadership>,
    transfer: Option<LeaderTransfer>,
    transfer_slot: Slot,
    /// This step has found a successor, and no slot for the transfer.
    awaits_transfer_slot: bool,
    catch_up_slot: Slot,
    /// When a leader that woke for a lagging follower gives up its slot at the latest.
    catch_up_until: Option<Instant>,
    changing: Option<JoinHandle<()>>,
    querying_peers: Option<JoinHandle<()>>,
    checkpoint: CheckpointStatus,
    wake_at: Option<Instant>,
    probe_at: Option<Instant>,
    /// The log's end when the replica was last idle.
    idle_offset: Offset,
    has_gone_dormant: bool,
}

#[derive(Clone, Copy)]
enum LeaderTransfer {
    Draining {
        to: ReplicaId,
        until: Instant,
    },
    /// Raft takes no more writes in this term, whether or not the successor is elected.
    Asked {
        until: Instant,
    },
}

enum CheckpointStatus {
    Current,
    Due(Instant),
    Running(JoinHandle<()>),
}

impl ReplicaDriver<'_> {
    /// Returns whether Raft still runs.
    async fn step(&mut self, peers_changed: bool) -> bool {
        let (replica, now) = (self.replica, Instant::now());
        // Set before the state is read, so that no entry is missed. The step clears it again if a
        // timer will do instead.
        replica.core.wake_on_next_entry.store(true, Ordering::SeqCst);
        let metrics = replica.read_metrics(|it| it.clone());
        let Some(metrics) = metrics.filter(|it| it.running_state.is_ok()) else { return false };
        let (term, members) = (
            Term(metrics.vote.leader_id.term),
            RaftMembers::from(metrics.membership_config.membership()),
        );
        let committed = metrics.membership_config == metrics.committed_membership_config;
        let target = {
            let mut membership = replica.membership.lock();
            // `voters` is a list of sets. It has two during a change (joint consensus).
            let has_one_voter_set = members.voters.len() == 1;
            membership.members_are_settled = committed && has_one_voter_set;
            membership.members.clone_from(&members);
            membership.target.clone()
        };
        if self
            .leadership
            .as_ref()
            .is_some_and(|old| old.term != term || !metrics.state.is_leader())
        {
            self.leadership = None;
            self.transfer = None;
            replica.membership.lock().full_followers = FullFollowers::default();
            self.step_down();
        }
        if metrics.state.is_leader() {
            self.end_campaign(term);
            replica.knows_commit_index.store(true, Ordering::Relaxed);
            let mut leadership = self.observe_followers(&metrics, &members, now);
            if replica.update_withholding(&mut leadership, &metrics, &members, now) {
                self.poll_again(now);
            }
            // A dormant leader waits for its followers to ask.
            if peers_changed
                && !replica.is_dormant()
                && let Some(instance) = replica.awake().await
            {
                // A follower that has restarted learns the commit index from this. The planted bug
                // removes it as well as the follower's own request.
                if !planted("follower-never-asks") {
                    replica.send_heartbeat().await;
                }
                instance.raft.trigger().reset_backoff(members.all()).await.ok();
            }
            if self.lead(&leadership, &members, now).await {
                self.move_towards_target(&leadership, &members, &target, committed, now);
            }
            self.leadership = Some(leadership);
        } else {
            // A leader that stored its own removal and then crashed may have the only copy of that
            // entry. The others still need its vote, which it refuses because its log is longer. So
            // it has to be elected, and finish the change.
            let committed_members =
                RaftMembers::from(metrics.committed_membership_config.membership());
            let was_voter = committed_members.is_voter(replica.transport.me())
                && !planted("leaving-voter-never-campaigns");
            let is_or_was_voter = was_voter || members.is_voter(replica.transport.me());
            self.follow(metrics.vote, &members, is_or_was_voter, &target, now).await;
            self.request_commit_index(now);
        }
        self.release_unused_transfer_slot(now);
        self.schedule_checkpoint(now);
        if replica.is_partition() {
            self.update_dormancy(&metrics, now).await;
        }
        true
    }

    /// Takes the leadership out of `self`, or starts one, and updates it with each follower's
    /// progress.
    fn observe_followers(
        &mut self,
        metrics: &RaftMetrics<Types>,
        members: &RaftMembers,
        now: Instant,
    ) -> Leadership {
        let replica = self.replica;
        let term = Term(metrics.vote.leader_id.term);
        let applied = replica.core.state.lock().applied.index;
        let held = |id| {
            metrics.replication.as_ref()?.get(&id).copied().flatten().map(|last| last.index + 1)
        };
        let seen = members.all().into_iter().map(|id| {
            let is_me = id == replica.transport.me();
            let is_live = is_me || replica.transport.is_live(id);
            let end_index = if is_me { applied } else { held(id).unwrap_or(0) };
            (id, is_live, end_index)
        });
        // The metric counts takeovers. In term 1 a new Raft group only gets its first leader.
        let is_takeover = self.leadership.is_none() && term.0 > 1;
        replica.transport.elections.fetch_add(is_takeover.into(), Ordering::Relaxed);
        let mut leadership = self.leadership.take().unwrap_or_else(|| Leadership::new(term, now));
        leadership.observe(now, applied, seen);
        leadership
    }

    fn wake_by(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// Schedules another step soon. Until then, new entries do not wake the driver.
    fn poll_again(&mut self, now: Instant) {
        self.replica.core.wake_on_next_entry.store(false, Ordering::SeqCst);
        self.wake_by(now + POLL_INTERVAL);
    }

    fn set_leading(&self, term: Option<Term>) {
        self.replica.leading.send_if_modified(|leading| {
            let has_changed = *leading != term;
            *leading = term;
            has_changed
        });
    }

    fn step_down(&self) {
        self.set_leading(None);
        // Withdraws the claim, so that the peers no longer take this node for the leader.
        self.replica.transport.set_claim_of(&**self.replica, self.replica.group, None);
        self.replica.core.state.lock().abandon_waiters();
    }

    /// The voters that could lead, best first.
    fn candidates(
        &self,
        members: &RaftMembers,
        target: &TargetMembership,
    ) -> impl Iterator<Item = ReplicaId> + use<> {
        let transport = &self.replica.transport;
        let others = members.all().into_iter().filter(|id| !target.voters.contains(id));
        let able = |&id: &ReplicaId| {
            members.is_voter(id) && transport.is_live(id) && !transport.is_leaving(id)
        };
        let mut ranked = Vec::from_iter(target.voters.iter().copied().chain(others).filter(able));
        ranked.sort_by_cached_key(|&id| self.replica.is_full(id));
        ranked.into_iter()
    }

    /// Claims the Raft group if this leader can serve it. Returns whether it serves.
    async fn lead(&mut self, leadership: &Leadership, members: &RaftMembers, now: Instant) -> bool {
        let (replica, term) = (self.replica, leadership.term);
        let transport = &replica.transport;
        let outranked = transport.is_outranked(replica.group, term);
        let gave_up =
            matches!(self.transfer, Some(LeaderTransfer::Asked { until }) if now >= until);
        if outranked || gave_up || !members.has_quorum(|id| transport.is_live(id)) {
            self.step_down();
            if outranked {
                // The answer carries the higher term, which is what deposes this leader.
                replica.send_heartbeat().await;
                self.wake_by(now + 4 * POLL_INTERVAL);
            }
            return false;
        }
        let in_sync = members
            .all()
            .into_iter()
            .filter(|&id| members.is_voter(id) && leadership.is_in_sync(id, now));
        transport.set_claim_of(
            &**replica,
            replica.group,
            Some(Claim { term, in_sync: in_sync.map(|id| id.node).collect() }),
        );
        if !leadership.is_idle() {
            self.poll_again(now);
        }
        let (applied, end) = {
            let state = replica.core.state.lock();
            (state.applied, state.log.end())
        };
        match self.transfer {
            Some(LeaderTransfer::Draining { to, until }) if applied == end || now >= until => {
                if let Some(instance) = replica.awake().await {
                    instance.raft.trigger().transfer_leader(to).await.ok();
                }
                self.transfer = Some(LeaderTransfer::Asked { until: now + TRANSFER_TIMEOUT });
                self.wake_by(now + TRANSFER_TIMEOUT);
            }
            Some(LeaderTransfer::Draining { .. }) => self.wake_by(now + Duration::from_millis(2)),
            Some(LeaderTransfer::Asked { until }) => self.wake_by(until),
            None => self.set_leading((applied.term == term).then_some(term)),
        }
        self.transfer.is_none() && applied.term == term
    }

    /// Moves a serving leader's Raft group towards its target membership.
    fn move_towards_target(
        &mut self,
        leadership: &Leadership,
        members: &RaftMembers,
        target: &TargetMembership,
        committed: bool,
        now: Instant,
    ) {
        let successor = self.choose_successor(leadership, members, target, now);
        if self.changing.as_ref().is_some_and(|task| !task.is_finished()) || !committed {
            return self.poll_again(now);
        }
        if let Some(to) = successor {
            let replica = self.replica;
            if replica.is_partition()
                && !self.transfer_slot.take(&replica.transport.backlog.transfers)
            {
                // The choice must be the same once the slot is granted.
                replica.membership.lock().skips_preferred_leader_delay = true;
                self.awaits_transfer_slot = true;
                return;
            }
            self.set_leading(None);
            self.transfer = Some(LeaderTransfer::Draining { to, until: now + TRANSFER_TIMEOUT });
            return self.wake_by(now);
        }
        if let Some(change) = leadership.next_change(members, target, now) {
            self.changing = Some(tokio::spawn(change_members(self.replica.clone(), change)));
            self.poll_again(now);
        }
    }

    fn release_unused_transfer_slot(&mut self, now: Instant) {
        let is_awaited = std::mem::take(&mut self.awaits_transfer_slot);
        match self.transfer {
            Some(LeaderTransfer::Draining { until, .. } | LeaderTransfer::Asked { until })
                if now < until =>
            {
                self.wake_by(until)
            }
            _ if is_awaited => {}
            _ => self.transfer_slot.release(),
        }
    }

    /// The voter that this leader should transfer the leadership to now, if any.
    fn choose_successor(
        &mut self,
        leadership: &Leadership,
        members: &RaftMembers,
        target: &TargetMembership,
        now: Instant,
    ) -> Option<ReplicaId> {
        let (transport, me) = (&self.replica.transport, self.replica.transport.me());
        let caught_up = self
            .candidates(members, target)
            .filter(|&id| id != me && leadership.is_caught_up(id, now));
        let (starting, fit): (Vec<_>, Vec<_>) =
            caught_up.partition(|&id| transport.is_starting(id));
        let mut fit = fit.into_iter();
        let replica = self.replica;
        let has_room = |id: ReplicaId| transport.is_live(id) && !replica.is_full(id);
        let skips_preferred_leader_delay =
            std::mem::take(&mut self.replica.membership.lock().skips_preferred_leader_delay);
        if transport.is_leaving(me) || !members.is_voter(me) {
            fit.chain(starting).next()
        } else if transport.is_starting(me) {
            // Nodes that start together are all ready within moments of the last election, and keep
            // what they lead.
            let calm_since = transport.last_backlog().unwrap_or(leadership.since);
            let due = calm_since.max(leadership.since) + PREFERRED_LEADER_DELAY;
            if now < due {
                self.wake_by(due);
            }
            fit.next().filter(|_| now >= due)
        } else if replica.is_full(me) && members.has_quorum(has_room) {
            fit.find(|&id| has_room(id))
        } else if target.third_voter == Some(me)
            || !target.voters.is_empty() && !target.voters.contains(&me)
        {
            fit.find(|id| target.voters.contains(id) && has_room(*id))
        } else {
            let preferred = fit.find(|id| target.voters.first() == Some(id) && has_room(*id));
            let settled = preferred
                .and_then(|id| transport.live_since(id).max(leadership.withholding.room_since(id)))
                .map(|since| since.max(leadership.since) + PREFERRED_LEADER_DELAY);
            if let Some(settled) = settled
                && now < settled
            {
                self.wake_by(settled);
            }
            preferred.filter(|_| {
                skips_preferred_leader_delay || settled.is_some_and(|settled| now >= settled)
            })
        }
    }

    fn schedule_checkpoint(&mut self, now: Instant) {
        let (needs_checkpoint, caching) = {
            let state = self.replica.core.state.lock();
            (state.is_ahead_of_checkpoint(), state.policy.write_caching)
        };
        self.checkpoint = match std::mem::replace(&mut self.checkpoint, CheckpointStatus::Current) {
            CheckpointStatus::Running(task) if !task.is_finished() => {
                CheckpointStatus::Running(task)
            }
            _ if !needs_checkpoint => CheckpointStatus::Current,
            CheckpointStatus::Due(time) if now >= time => {
                let replica = self.replica.clone();
                CheckpointStatus::Running(tokio::spawn(async move {
                    if let Err(error) = replica.core.checkpoint().await
                        && !replica.has_stopped()
                    {
                        tracing::error!(log = %replica.group, %error, "can't write a checkpoint");
                        replica.stop().await;
                    }
                }))
            }
            CheckpointStatus::Due(time) => CheckpointStatus::Due(time),
            _ => CheckpointStatus::Due(
                now + if caching { CHECKPOINT_DELAY_WITH_WRITE_CACHING } else { CHECKPOINT_DELAY },
            ),
        };
        match self.checkpoint {
            CheckpointStatus::Current => {}
            CheckpointStatus::Running(_) => self.poll_again(now),
            CheckpointStatus::Due(time) => {
                self.wake_by(time);
                // The timer covers the checkpoint, so a follower or a lone leader need not wake for
                // new entries. A leader with followers still must, to track their progress.
                if self.leadership.is_none()
                    || self.replica.membership.lock().members.is_only(self.replica.transport.me())
                {
                    self.replica.core.wake_on_next_entry.store(false, Ordering::SeqCst);
                }
            }
        }
    }
}

async fn change_members(replica: Arc<Replica>, change: MembershipChange) {
    let change = match change {
        MembershipChange::AddLearners(ids) => {
            ChangeMembers::AddNodes(ids.into_iter().map(|id| (id, ())).collect())
        }
        MembershipChange::SetVoters(ids) => ChangeMembers::ReplaceAllVoters(ids),
        MembershipChange::RemoveLearners(ids) => ChangeMembers::RemoveNodes(ids),
    };
    let _pause = replica.pause_direct_appends().await;
    let Some(instance) = replica.awake().await else { return };
    match instance.raft.change_membership(change, true).await {
        Ok(_) => replica.wake_driver(),
        Err(error) => {
            tracing::debug!(log = %replica.group, %error, "members did not change")
        }
    }
}

#[cfg(test)]
mod tests;
