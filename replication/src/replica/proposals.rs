//! Proposals, from their callers to Raft.
//!
//! A round of Raft costs about as much for one entry as for a hundred. But Tokio runs a task that
//! has just been woken ahead of all others, so Raft would take each proposal alone. They are
//! gathered here until every task that is ready has had its turn. None waits for a timer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use esker_types::Term;
use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::direct::Appended;
use super::handle::Replica;
use super::instance::Instance;
use crate::raft::{self, Content, Proposal};
use crate::transport::thread_number;
use crate::{Outcome, ProposalError};

/// Resolves to the result of a proposal.
pub struct PendingProposal(oneshot::Receiver<Result<Outcome, ProposalError>>);

impl Future for PendingProposal {
    type Output = Result<Outcome, ProposalError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(context).map(|result| result.unwrap_or(Err(ProposalError::NotLeader)))
    }
}

impl Replica {
    /// Proposes a batch, if this replica still leads in `term`. Proposals enter the log in the
    /// order of the calls. It is for callers to bound how many they have under way.
    pub fn propose_batch(self: &Arc<Self>, term: Term, batch: Bytes) -> PendingProposal {
        self.propose(term, Content::Batch(batch))
    }

    /// Like [`Replica::propose_batch`], for [`crate::StateMachine::apply_command`]. With write
    /// caching, call [`Replica::sync`] before acting on the command outside the log.
    pub fn propose_command(self: &Arc<Self>, term: Term, command: Bytes) -> PendingProposal {
        self.propose(term, Content::Command(command))
    }

    /// Like [`Replica::propose_batch`], for bytes that take no offset. [`Replica::data`] reads them.
    pub fn propose_data(self: &Arc<Self>, term: Term, data: Bytes) -> PendingProposal {
        self.propose(term, Content::Data(data))
    }

    /// Has every replica start a new segment at the same entry.
    pub fn propose_roll(self: &Arc<Self>, term: Term) -> PendingProposal {
        self.propose(term, Content::Roll)
    }

    /// Proposes an empty entry that no replica may cache. Once it has committed, a majority has synced
    /// all before it.
    pub(super) async fn propose_sync(&self, term: Term) -> PendingProposal {
        let (reply, result) = oneshot::channel();
        let content = Content::Data(Bytes::new());
        let proposal = Proposal { content, reply: Some(reply), pause: None };
        if let Some(instance) = self.awake().await {
            self.write_to_raft(&instance, vec![(term, proposal)]).await;
        }
        PendingProposal(result)
    }

    fn propose(self: &Arc<Self>, term: Term, content: Content) -> PendingProposal {
        let (reply, result) = oneshot::channel();
        if *self.leading.borrow() == Some(term) && !self.transport.is_held(self.group) {
            let mut waiting = self.proposals.lock();
            if waiting.is_none() {
                self.submitting_thread().spawn(self.clone().submit_queued());
            }
            let proposal = Proposal { content, reply: Some(reply), pause: None };
            waiting.get_or_insert_default().push((term, proposal));
        }
        PendingProposal(result)
    }

    /// Raft's own thread, unless the proposals are likely to be appended directly. The proposer's
    /// thread can then do it all, if it is one that serves requests.
    fn submitting_thread(&self) -> &Handle {
        let threads = &self.transport.threads;
        let is_alone = self.membership.lock().members.is_only(self.transport.me());
        let proposers = is_alone.then(|| threads.current()).flatten();
        proposers.unwrap_or_else(|| threads.get(thread_number(self.group)))
    }

    async fn submit_queued(self: Arc<Self>) {
        loop {
            tokio::task::yield_now().await;
            let proposals = self.proposals.lock().replace(Vec::new()).unwrap_or_default();
            if let Some(instance) = self.awake().await {
                match self.try_append_directly(proposals) {
                    Appended::Directly { is_announcement_due: false } => {}
                    Appended::Directly { .. } => Box::pin(self.announce_direct_appends()).await,
                    Appended::No(proposals) => self.write_to_raft(&instance, proposals).await,
                }
            }
            if self.proposals.lock().take_if(|waiting| waiting.is_empty()).is_some() {
                return;
            }
        }
    }

    async fn write_to_raft(&self, instance: &Instance, proposals: Vec<(Term, Proposal)>) {
        let pause = self.pause_direct_appends().await;
        // After a direct append has failed, Raft runs on for a moment. A later batch of the same
        // producer must not enter the log without the one that failed.
        if self.core.state.lock().direct.is_stopped {
            return;
        }
        for (term, proposal) in proposals {
            let proposal = Proposal { pause: Some(pause.clone()), ..proposal };
            // A refusal drops the proposal, and with it the reply.
            instance.raft.write(proposal).with_leader(raft::leader_id(term)).await.ok();
        }
    }
}
