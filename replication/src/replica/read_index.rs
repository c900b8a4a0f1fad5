//! Confirms a leader without Raft, so that questions about a quiet partition wake none of its replicas.
//!
//! This is Raft's ReadIndex for a leader that has applied its whole log. No other leader can have
//! committed anything before the call, if a majority is in no later term after the call.

use esker_types::Term;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::handle::Replica;
use crate::marker::RaftMembers;
use crate::message::{RaftRequest, Response};

impl Replica {
    /// Returns false if that takes a round of Raft, which also deposes a leader that was replaced.
    pub(super) async fn confirm_without_raft(&self) -> bool {
        let Some((term, members)) = self.quiet_leadership() else { return false };
        let mut confirmed = vec![self.transport.me()];
        let mut others = members.all();
        others.retain(|&id| id != self.transport.me() && members.is_voter(id));
        let mut answers = FuturesUnordered::new();
        for voter in others {
            answers.push(async move {
                (voter, self.transport.ask_briefly(self.group, voter, RaftRequest::GetTerm).await)
            });
        }
        while !members.has_quorum(|id| confirmed.contains(&id)) {
            match answers.next().await {
                Some((voter, Ok(Response::Term(theirs)))) if theirs <= term => {
                    confirmed.push(voter)
                }
                Some(_) => {}
                None => return false,
            }
        }
        true
    }

    /// The term and the members, if this replica leads a partition and has applied its whole log.
    fn quiet_leadership(&self) -> Option<(Term, RaftMembers)> {
        let term = (*self.leading.borrow())?;
        if !self.is_partition() || self.has_stopped() {
            return None;
        }
        let state = self.core.state.lock();
        let is_quiet = state.is_in_term(term)
            && state.applied.term == term
            && state.applied == state.log.end();
        let (_, members) = state.memberships.last().filter(|_| is_quiet)?;
        Some((term, members.clone()))
    }

    /// The log store notes a vote before Raft acts on it.
    pub(super) fn current_term(&self) -> Option<Response> {
        let term = self.core.state.lock().vote.map_or(0, |vote| vote.leader_id.term);
        (!self.has_stopped()).then_some(Response::Term(Term(term)))
    }
}
