//! Direct appends: a Raft group with one member writes batches without a round of Raft.
//!
//! A round costs more than the rest of a small request, and decides nothing for a sole voter: an
//! entry of its own term is committed once it is durable. So such a leader appends, applies and
//! answers by itself. Later it announces those entries to openraft, many in one round, as proposals
//! that the log store does not write again.
//!
//! Until then openraft's idea of the log is too short, and it must not act on that idea. So direct
//! appends pause, and all are announced, before any other proposal, a change of members or a peer's
//! request. If openraft appends or votes with entries unannounced all the same, the log store
//! fails. The replica then stops, and opens again from its log.

use std::io;
use std::sync::Arc;

use esker_host::rig::{planted, scaled};
use esker_segment::{Entry, Payload, Position};
use esker_types::Term;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::oneshot;

use super::core::ReplicaState;
use super::handle::Replica;
use crate::raft::{self, Content, DirectPause, Proposal};

/// This many entries are announced together, which bounds the wait of a pause.
const UNANNOUNCED_MAX: u64 = 256;

/// What [`Replica::try_append_directly`] has done.
pub enum Appended {
    Directly { is_announcement_due: bool },
    No(Vec<(Term, Proposal)>),
}

impl ReplicaState {
    pub fn is_in_term(&self, term: Term) -> bool {
        !self.direct.is_stopped && self.vote.is_some_and(|vote| vote.leader_id.term == term.0)
    }
}

impl Replica {
    /// Appends `proposals` if all are batches, and this replica leads its Raft group alone. The caller
    /// keeps the replica awake.
    pub(super) fn try_append_directly(
        self: &Arc<Self>,
        proposals: Vec<(Term, Proposal)>,
    ) -> Appended {
        let Some(term) = *self.leading.borrow() else { return Appended::No(proposals) };
        let is_batch = |(proposed_in, proposal): &(Term, Proposal)| {
            *proposed_in == term && matches!(proposal.content, Content::Batch(_))
        };
        let mut state = self.core.state.lock();
        let is_alone = state.is_alone();
        let is_paused = Arc::strong_count(&state.direct.pause) > 1;
        if !is_alone || is_paused || !state.is_in_term(term) || !proposals.iter().all(is_batch) {
            return Appended::No(proposals);
        }

        let count = proposals.len() as u64;
        let entries = proposals.into_iter().filter_map(|(_, Proposal { content, reply, .. })| {
            let Content::Batch(batch) = content else { return None };
            Some((Entry { term, payload: Payload::Batch(batch) }, reply))
        });
        let (report, mut flushed) = oneshot::channel();
        let appended = self.core.append(&mut state, entries, |result| drop(report.send(result)));
        if let Err(error) = appended {
            self.stop_after(error);
            return Appended::Directly { is_announcement_due: false };
        }
        state.direct.term = term;
        state.direct.ahead_of_raft += count;
        state.direct.unannounced += count;
        let is_announcement_due = state.direct.unannounced >= scaled(UNANNOUNCED_MAX, 4);
        let end_index = state.log.end().index;
        drop(state);

        match flushed.try_recv() {
            Ok(result) => self.commit(term, end_index, result),
            Err(_) if planted("direct-append-skips-sync") => self.commit(term, end_index, Ok(())),
            Err(_) => {
                let replica = self.clone();
                tokio::spawn(async move {
                    let result = flushed.await.unwrap_or_else(|error| Err(io::Error::other(error)));
                    replica.commit(term, end_index, result);
                });
            }
        }
        Appended::Directly { is_announcement_due }
    }

    /// Applies the entries before `end_index`, if they are durable. After a change of term, Raft
    /// knows of them all, and decides.
    fn commit(self: &Arc<Self>, term: Term, end_index: u64, flushed: io::Result<()>) {
        let state = &mut *self.core.state.lock();
        let applied = flushed.and_then(|()| {
            while state.is_in_term(term) && !self.core.apply_some(state, end_index)? {}
            Ok(())
        });
        if let Err(error) = applied
            && !std::mem::replace(&mut state.direct.is_stopped, true)
        {
            self.stop_after(error);
        }
    }

    fn stop_after(self: &Arc<Self>, error: io::Error) {
        tracing::error!(log = %self.group, %error, "a replica has stopped");
        let replica = self.clone();
        tokio::spawn(async move { replica.stop().await });
    }

    /// Pauses direct appends until the result is dropped, and announces the earlier ones.
    pub(super) async fn pause_direct_appends(&self) -> DirectPause {
        let (pause, unannounced) = {
            let ReplicaState { direct, cached, .. } = &mut *self.core.state.lock();
            // After a peer's request or a change of members, a new term may have other voters.
            cached.opens_term_unsynced = false;
            (direct.pause.clone(), direct.unannounced)
        };
        if unannounced > 0 {
            Box::pin(self.announce_direct_appends()).await;
        }
        pause
    }

    /// Passes to Raft one proposal for each entry that has been appended directly so far.
    pub(super) async fn announce_direct_appends(&self) {
        let _announcing = self.announcing.lock().await;
        let (term, count) = {
            let direct = &self.core.state.lock().direct;
            (direct.term, direct.unannounced)
        };
        if count == 0 {
            return;
        }
        let Some(instance) = self.awake().await else { return };
        for _ in 0..count {
            let proposal = Proposal { content: Content::Announcement, reply: None, pause: None };
            instance.raft.write(proposal).with_leader(raft::leader_id(term)).await.ok();
            // They are counted one by one, because the caller may be cancelled.
            self.core.state.lock().direct.unannounced -= 1;
        }
    }

    /// Waits until Raft too has applied the entries before `position`. Returns `false` if it has
    /// stopped instead.
    pub(super) async fn await_raft_applied(&self, position: Position) -> bool {
        let Some(instance) = self.awake().await else { return false };
        let mut metrics = instance.raft.metrics();
        let wanted = raft::log_id_before(position);
        if metrics.borrow_watched().last_applied < wanted {
            self.announce_direct_appends().await;
        }
        while metrics.borrow_watched().last_applied < wanted {
            if metrics.changed().await.is_err() {
                return false;
            }
        }
        true
    }
}
