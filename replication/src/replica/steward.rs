//! The one task that looks after a replica: it campaigns, claims the group for a leader, changes
//! members, hands over and checkpoints. When there is nothing to do, it sleeps with no timer.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use esker_host::rig::planted;
use esker_segment::Term;
use openraft::ChangeMembers;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Replica;
use super::campaign::Campaign;
use super::leadership::{Change, Leadership};
use crate::marker::Members;
use crate::mesh::Claim;
use crate::raft::Vote;
use crate::{Goal, ReplicaId};

/// How often a leader with work in progress looks at its followers.
const GLANCE: Duration = Duration::from_millis(250);
/// Recovery reads again what was written since the last checkpoint.
const CHECKPOINT_DELAY: Duration = Duration::from_secs(5);
/// A checkpoint syncs the log. By this age the kernel has mostly written it back unasked.
const CHECKPOINT_DELAY_CACHING: Duration = Duration::from_secs(60);
/// A preferred leader gets its group back once both it and the present leader have settled in.
const SETTLING: Duration = Duration::from_secs(5);
const REMINDER_DELAY: Duration = Duration::from_secs(2);
/// A leader that hands over waits this long for its accepted writes, and then for its successor.
const HAND_OVER: Duration = Duration::from_millis(500);

pub async fn run(replica: Arc<Replica>) {
    let (mut raft_changes, mut peer_changes) =
        (replica.raft.server_metrics(), replica.mesh.watch());
    let term = Term(replica.raft.metrics().borrow_watched().vote.leader_id.term);
    let mut steward = Steward {
        replica: &replica,
        campaign: Campaign::new(term),
        leadership: None,
        handing_over: None,
        changing: None,
        recalling: None,
        checkpoint: Checkpointing::Current,
        wake_at: None,
        remind_at: Instant::now() + REMINDER_DELAY,
    };
    let mut peers_changed = false;
    while steward.step(peers_changed).await {
        let wake_at = steward.wake_at.take();
        peers_changed = tokio::select! {
            biased;
            _ = peer_changes.changed() => true,
            () = replica.core.attention.notified() => false,
            changed = raft_changes.changed() => if changed.is_err() { break } else { false },
            () = tokio::time::sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => false,
        };
    }
    steward.stand_down();
    replica.is_deserted.store(true, Ordering::Relaxed);
    if let Err(error @ openraft::errors::Fatal::StorageError(_)) =
        &replica.raft.metrics().borrow_watched().running_state
    {
        tracing::error!(log = %replica.group, %error, "a replica has stopped");
    }
}

struct Steward<'a> {
    replica: &'a Arc<Replica>,
    campaign: Campaign,
    leadership: Option<Leadership>,
    handing_over: Option<HandOver>,
    changing: Option<JoinHandle<()>>,
    recalling: Option<JoinHandle<()>>,
    checkpoint: Checkpointing,
    wake_at: Option<Instant>,
    remind_at: Instant,
}

#[derive(Clone, Copy)]
enum HandOver {
    Draining {
        to: ReplicaId,
        until: Instant,
    },
    /// Raft takes no more writes in this term, whether or not the successor is elected.
    Asked {
        until: Instant,
    },
}

enum Checkpointing {
    Current,
    Due(Instant),
    Running(JoinHandle<()>),
}

impl Steward<'_> {
    /// Returns whether Raft still runs.
    async fn step(&mut self, peers_changed: bool) -> bool {
        let (replica, now) = (self.replica, Instant::now());
        replica.core.quiet.store(true, Ordering::SeqCst);
        let metrics = replica.raft.metrics().borrow_watched().clone();
        if metrics.running_state.is_err() {
            return false;
        }
        let (term, members) = (
            Term(metrics.vote.leader_id.term),
            Members::from(metrics.membership_config.membership()),
        );
        let committed = metrics.membership_config == metrics.committed_membership_config;
        let goal = {
            let mut standing = replica.standing.lock();
            standing.members_are_settled = committed && members.voters.len() == 1;
            standing.members.clone_from(&members);
            standing.goal.clone()
        };
        if self
            .leadership
            .as_ref()
            .is_some_and(|old| old.term != term || !metrics.state.is_leader())
        {
            (self.leadership, self.handing_over) = (None, None);
            self.stand_down();
        }
        if metrics.state.is_leader() {
            self.campaign.rest(term);
            replica.is_informed.store(true, Ordering::Relaxed);
            let applied = replica.core.state.lock().applied.index;
            let held = |id| {
                metrics.replication.as_ref()?.get(&id).copied().flatten().map(|last| last.index + 1)
            };
            let seen = members.all().into_iter().map(|id| match id == replica.mesh.me() {
                true => (id, true, applied),
                false => (id, replica.mesh.is_live(id), held(id).unwrap_or(0)),
            });
            let is_won = self.leadership.is_none() && term.0 > 1;
            replica.mesh.elections.fetch_add(is_won.into(), std::sync::atomic::Ordering::Relaxed);
            let mut leadership =
                self.leadership.take().unwrap_or_else(|| Leadership::new(term, now));
            leadership.observe(now, applied, seen);
            if peers_changed {
                // A follower that has restarted learns the commit index from this.
                replica.raft.trigger().heartbeat().await.ok();
                replica.raft.trigger().reset_backoff(members.all()).await.ok();
            }
            if self.lead(&leadership, &members, now).await {
                self.look_after(&leadership, &members, &goal, committed, now);
            }
            self.leadership = Some(leadership);
        } else {
            // A leader that stored its own removal and then crashed may have the only copy of it.
            // The others then need its vote, and can't have it, so it has to finish the change.
            let before = Members::from(metrics.committed_membership_config.membership());
            let was_voter = before.is_voter(replica.mesh.me()) && !planted("leaver-never-stands");
            let may_stand = was_voter || members.is_voter(replica.mesh.me());
            self.follow(metrics.vote, &members, may_stand, &goal, now).await;
            self.ask_for_news(now);
        }
        self.keep_checkpoint(now);
        true
    }

    /// A leader greets a node that returns only once, perhaps before this replica is open. In a quiet
    /// group, it would then never learn what was committed after its checkpoint.
    fn ask_for_news(&mut self, now: Instant) {
        if self.replica.is_informed.load(Ordering::Relaxed) || planted("follower-never-asks") {
            return;
        }
        if self.remind_at <= now {
            self.replica.remind_leader();
            self.remind_at = now + REMINDER_DELAY;
        }
        self.wake_by(self.remind_at);
    }

    fn wake_by(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    /// Looks again soon, and needs no word of each entry until then.
    fn glance_again(&mut self, now: Instant) {
        self.replica.core.quiet.store(false, Ordering::SeqCst);
        self.wake_by(now + GLANCE);
    }

    fn set_leading(&self, term: Option<Term>) {
        self.replica.leading.send_if_modified(|leading| std::mem::replace(leading, term) != term);
    }

    fn stand_down(&self) {
        self.set_leading(None);
        self.replica.mesh.claim(self.replica, self.replica.group, None);
        self.replica.core.state.lock().abandon_waiters();
    }

    async fn follow(
        &mut self,
        vote: Vote,
        members: &Members,
        may_stand: bool,
        goal: &Goal,
        now: Instant,
    ) {
        let (replica, term) = (self.replica, Term(vote.leader_id.term));
        let (mesh, me) = (&replica.mesh, replica.mesh.me());
        let led = mesh.leader(replica.group).is_some_and(|leader| leader.term >= term);
        if mesh.must_recall(replica.group) {
            if self.recalling.as_ref().is_none_or(JoinHandle::is_finished) {
                self.recalling = Some(tokio::spawn(replica.clone().recall_after_rollback()));
            }
            self.wake_by(now + 2 * GLANCE);
        } else if replica.is_recovering() || replica.is_behind_peers() {
            replica.remind_leader();
            self.wake_by(now + 2 * GLANCE);
        }
        if led
            || !replica.may_support(None)
            || !may_stand
            || !members.has_quorum(|id| mesh.is_live(id))
            || mesh.is_leaving(me)
        {
            return self.campaign.rest(term);
        }
        let rivals = self.candidates(members, goal).take_while(|&id| id != me).count();
        let (go, again) = self.campaign.decide(now, term, rivals as u32);
        if go {
            // openraft skips a pre-vote while the old leader's lease runs. Word of a transfer ends
            // the lease, and a transfer to nobody does no more than that.
            let to_nobody = TransferLeaderRequest::new(vote, u64::MAX.into(), None);
            replica.raft.handle_transfer_leader(to_nobody).await.ok();
            replica.raft.trigger().elect(true).await.ok();
        }
        self.wake_by(again);
    }

    /// The voters that could lead, best first.
    fn candidates(
        &self,
        members: &Members,
        goal: &Goal,
    ) -> impl Iterator<Item = ReplicaId> + use<> {
        let mesh = &self.replica.mesh;
        let others = members.all().into_iter().filter(|id| !goal.voters.contains(id));
        let able =
            |&id: &ReplicaId| members.is_voter(id) && mesh.is_live(id) && !mesh.is_leaving(id);
        goal.voters.iter().copied().chain(others).filter(able).collect::<Vec<_>>().into_iter()
    }

    /// Claims the group if this leader can serve it. Returns whether it serves.
    async fn lead(&mut self, leadership: &Leadership, members: &Members, now: Instant) -> bool {
        let (replica, term) = (self.replica, leadership.term);
        let mesh = &replica.mesh;
        let outranked = mesh.is_outranked(replica.group, term);
        let gave_up = matches!(self.handing_over, Some(HandOver::Asked { until }) if now >= until);
        if outranked || gave_up || !members.has_quorum(|id| mesh.is_live(id)) {
            self.stand_down();
            if outranked {
                // The answer carries the higher term, which is what deposes this leader.
                replica.raft.trigger().heartbeat().await.ok();
                self.wake_by(now + 4 * GLANCE);
            }
            return false;
        }
        let in_sync = members
            .all()
            .into_iter()
            .filter(|&id| members.is_voter(id) && leadership.is_in_sync(id, now));
        mesh.claim(
            replica,
            replica.group,
            Some(Claim { term, in_sync: in_sync.map(|id| id.node).collect() }),
        );
        if !leadership.is_quiet() {
            self.glance_again(now);
        }
        let (applied, end) = {
            let state = replica.core.state.lock();
            (state.applied, state.log.end())
        };
        match self.handing_over {
            Some(HandOver::Draining { to, until }) if applied == end || now >= until => {
                replica.raft.trigger().transfer_leader(to).await.ok();
                self.handing_over = Some(HandOver::Asked { until: now + HAND_OVER });
                self.wake_by(now + HAND_OVER);
            }
            Some(HandOver::Draining { .. }) => self.wake_by(now + Duration::from_millis(2)),
            Some(HandOver::Asked { until }) => self.wake_by(until),
            None => self.set_leading((applied.term == term).then_some(term)),
        }
        self.handing_over.is_none() && applied.term == term
    }

    /// Moves a serving leader's group towards its goal.
    fn look_after(
        &mut self,
        leadership: &Leadership,
        members: &Members,
        goal: &Goal,
        committed: bool,
        now: Instant,
    ) {
        let (mesh, me) = (&self.replica.mesh, self.replica.mesh.me());
        let mut fit =
            self.candidates(members, goal).filter(|&id| id != me && leadership.is_trusted(id, now));
        let hurry = std::mem::take(&mut self.replica.standing.lock().hurry);
        let successor = if mesh.is_leaving(me) || !members.is_voter(me) {
            fit.next()
        } else if !goal.voters.is_empty() && !goal.voters.contains(&me) {
            fit.find(|id| goal.voters.contains(id))
        } else {
            let preferred = fit.find(|id| goal.voters.first() == Some(id));
            let settled = preferred
                .and_then(|id| mesh.live_since(id))
                .map(|since| since.max(leadership.since) + SETTLING);
            settled.filter(|&settled| now < settled).inspect(|&settled| self.wake_by(settled));
            preferred.filter(|_| hurry || settled.is_some_and(|settled| now >= settled))
        };
        if self.changing.as_ref().is_some_and(|task| !task.is_finished()) || !committed {
            return self.glance_again(now);
        }
        if let Some(to) = successor {
            self.set_leading(None);
            self.handing_over = Some(HandOver::Draining { to, until: now + HAND_OVER });
            return self.wake_by(now);
        }
        if let Some(change) = leadership.next_change(members, goal, now) {
            let replica = self.replica.clone();
            self.changing = Some(tokio::spawn(async move {
                let change = match change {
                    Change::AddLearners(ids) => {
                        ChangeMembers::AddNodes(ids.into_iter().map(|id| (id, ())).collect())
                    }
                    Change::SetVoters(ids) => ChangeMembers::ReplaceAllVoters(ids),
                    Change::RemoveLearners(ids) => ChangeMembers::RemoveNodes(ids),
                };
                match replica.raft.change_membership(change, true).await {
                    Ok(_) => replica.call_attention(),
                    Err(error) => {
                        tracing::debug!(log = %replica.group, %error, "members did not change")
                    }
                }
            }));
            self.glance_again(now);
        }
    }

    fn keep_checkpoint(&mut self, now: Instant) {
        let (behind, caching) = {
            let state = self.replica.core.state.lock();
            (state.is_ahead_of_checkpoint(), state.policy.write_caching)
        };
        self.checkpoint = match std::mem::replace(&mut self.checkpoint, Checkpointing::Current) {
            Checkpointing::Running(task) if !task.is_finished() => Checkpointing::Running(task),
            _ if !behind => Checkpointing::Current,
            Checkpointing::Due(time) if now >= time => {
                let replica = self.replica.clone();
                Checkpointing::Running(tokio::spawn(async move {
                    if let Err(error) = replica.core.checkpoint().await
                        && !replica.has_stopped()
                    {
                        tracing::error!(log = %replica.group, %error, "can't write a checkpoint");
                        replica.stop().await;
                    }
                }))
            }
            Checkpointing::Due(time) => Checkpointing::Due(time),
            _ => Checkpointing::Due(
                now + if caching { CHECKPOINT_DELAY_CACHING } else { CHECKPOINT_DELAY },
            ),
        };
        match self.checkpoint {
            Checkpointing::Current => {}
            Checkpointing::Running(_) => self.glance_again(now),
            Checkpointing::Due(time) => {
                self.wake_by(time);
                // Only a leader with followers has other reasons to hear of each entry.
                if self.leadership.is_none()
                    || self.replica.standing.lock().members.all().len() == 1
                {
                    self.replica.core.quiet.store(false, Ordering::SeqCst);
                }
            }
        }
    }
}
