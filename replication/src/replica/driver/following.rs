//! What the driver does while its replica does not lead: it campaigns, and asks what is committed.

use std::sync::atomic::Ordering;
use std::time::Duration;

use esker_host::rig::planted;
use esker_types::Term;
use openraft::raft::TransferLeaderRequest;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::{POLL_INTERVAL, ReplicaDriver};
use crate::marker::RaftMembers;
use crate::raft::Vote;
use crate::replica::campaign::{Decision, Refusals, Situation};
use crate::replica::settings::TargetMembership;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);

impl ReplicaDriver<'_> {
    pub(super) async fn follow(
        &mut self,
        vote: Vote,
        members: &RaftMembers,
        is_or_was_voter: bool,
        target: &TargetMembership,
        now: Instant,
    ) {
        let replica = self.replica;
        // Raft reports a vote only once it is synced, which can take longer than a pre-vote may.
        let latest = replica.core.state.lock().vote.unwrap_or(vote).leader_id;
        let term = Term(latest.term);
        let (transport, me) = (&replica.transport, replica.transport.me());
        let led = transport.leader(replica.group).is_some_and(|leader| leader.term >= term);
        if transport.must_query_peers(replica.group) {
            if self.querying_peers.as_ref().is_none_or(JoinHandle::is_finished) {
                self.querying_peers =
                    Some(tokio::spawn(replica.clone().query_peers_after_rollback()));
            }
            self.wake_by(now + 2 * POLL_INTERVAL);
        } else if replica.is_recovering() || replica.is_behind_peers() {
            replica.probe_leader();
            self.wake_by(now + 2 * POLL_INTERVAL);
        }
        // `is_leaving` is about the whole node, which gives up all its leaderships before it stops.
        if led
            || !replica.is_fit_to_lead()
            || !is_or_was_voter
            || !members.has_quorum(|id| transport.is_live(id))
            || transport.is_leaving(me)
        {
            return self.end_campaign(term);
        }
        let rank = self.candidates(members, target).take_while(|&id| id != me).count() as u32;
        let (refusers, has_refused_shorter_log) = {
            let refusals = &replica.membership.lock().refusals;
            (refusals.received_from.clone(), refusals.has_refused_shorter_log)
        };
        // If the whole cluster is starting, the preferred leader may be just about to connect.
        let has_rival = rank > 0
            || transport.is_starting(me) && target.voters.first().is_some_and(|id| *id != me);
        let yields = replica.is_partition() && has_rival && !has_refused_shorter_log;
        // The first of the live voters does not yield to campaigns, since it has to run them itself.
        let backlogs = members.all().into_iter().filter_map(|id| match rank {
            0 => transport.last_start_activity_of(id),
            _ => transport.last_backlog_of(id),
        });
        let situation = Situation {
            term,
            has_voted_for_itself: latest.voted_for == me,
            is_refused: !members.has_quorum(|id| !refusers.contains(&id)),
            rank,
            backlog_at: backlogs.max().filter(|_| yields),
        };
        match self.campaign.decide(now, situation) {
            Decision::WaitUntil(time) => {
                self.campaign_slot.release();
                self.wake_by(time);
            }
            Decision::RunningUntil(time) => self.wake_by(time),
            Decision::Due => self.ask_for_pre_votes(vote, now).await,
        }
    }

    /// Does nothing until the node has a slot for the campaign. The catalog and the shards need none.
    async fn ask_for_pre_votes(&mut self, vote: Vote, now: Instant) {
        let (replica, backlog) = (self.replica, &self.replica.transport.backlog);
        if replica.is_partition() && !self.campaign_slot.take(&backlog.campaigns) {
            return;
        }
        let was_dormant = replica.is_dormant();
        let Some(instance) = replica.awake().await else { return };
        if was_dormant {
            // A new instance counts the old leader's lease as running until the clock has moved on.
            sleep(Duration::from_millis(1)).await;
        }
        replica.expect_answers();
        replica.membership.lock().refusals.received_from.clear();
        let given_up_at = self.campaign.begin(now, backlog.exists());
        self.wake_by(given_up_at);
        // openraft skips a pre-vote while the old leader's lease runs. A transfer request ends
        // the lease, and a transfer to a node that does not exist has no other effect.
        let to_nobody = TransferLeaderRequest::new(vote, u64::MAX.into(), None);
        instance.raft.handle_transfer_leader(to_nobody).await.ok();
        instance.raft.trigger().elect(true).await.ok();
    }

    pub(super) fn end_campaign(&mut self, term: Term) {
        self.campaign.reset(term);
        self.campaign_slot.release();
        self.replica.membership.lock().refusals = Refusals::default();
    }

    /// A leader that is awake sends heartbeats when a node returns, but not when one replica is opened
    /// again. In an idle Raft group, the replica would then never learn what was committed after its
    /// checkpoint, so it asks.
    pub(super) fn request_commit_index(&mut self, now: Instant) {
        let replica = self.replica;
        if replica.knows_commit_index.load(Ordering::Relaxed)
            || planted("follower-never-asks")
            || replica.transport.leader(replica.group).is_none()
        {
            self.probe_at = None;
            return;
        }
        let mut probe_at = self.probe_at.unwrap_or(now + PROBE_INTERVAL);
        if probe_at <= now {
            replica.probe_leader();
            probe_at = now + PROBE_INTERVAL;
        }
        self.probe_at = Some(probe_at);
        self.wake_by(probe_at);
    }
}
