//! Proposals, from their callers to Raft.
//!
//! A round of Raft costs about as much for one entry as for a hundred. But Tokio runs a task that
//! has just been woken ahead of all others, so Raft would take each proposal alone. They are
//! gathered here until every task that is ready has had its turn. None waits for a timer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use esker_log::Sequence;
use esker_segment::{Offset, Term};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::Replica;
use crate::raft::{self, Content, Proposal};

/// What became of a proposal. Each is told only after a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The batch is in the log, from this offset.
    Stored(Offset),
    /// The machine did not admit the batch.
    Declined(Sequence),
    /// The machine's answer to the command.
    Answered(Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Nothing was written.
    #[error("this node is not the leader")]
    NotLeader,
    /// The entry is in the log, and a later leader may or may not commit it.
    #[error("the leader changed before the write was confirmed")]
    Unknown,
}

/// A proposal on its way.
pub struct Receipt(oneshot::Receiver<Result<Outcome, Fault>>);

impl Future for Receipt {
    type Output = Result<Outcome, Fault>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(context).map(|result| result.unwrap_or(Err(Fault::NotLeader)))
    }
}

pub(super) struct Gathering {
    /// There is a list for as long as a task is passing it on.
    waiting: Mutex<Option<Vec<(Term, Proposal)>>>,
    /// Raft's own. A proposer may be on one of lower priority.
    runtime: Handle,
}

impl Gathering {
    pub fn new() -> Gathering {
        Gathering { waiting: Mutex::default(), runtime: Handle::current() }
    }
}

impl Replica {
    /// Proposes a batch, if this replica still leads in `term`. Proposals enter the log in the
    /// order of the calls. It is for callers to bound how many they have under way.
    pub fn propose_batch(self: &Arc<Self>, term: Term, batch: Bytes) -> Receipt {
        self.propose(term, Content::Batch(batch))
    }

    /// Like [`Replica::propose_batch`], for [`crate::Machine::apply_command`].
    pub fn propose_command(self: &Arc<Self>, term: Term, command: Bytes) -> Receipt {
        self.propose(term, Content::Command(command))
    }

    fn propose(self: &Arc<Self>, term: Term, content: Content) -> Receipt {
        let (reply, receipt) = oneshot::channel();
        if *self.leading.borrow() == Some(term) && !self.mesh.is_held(self.group) {
            let mut waiting = self.gathering.waiting.lock();
            if waiting.is_none() {
                self.gathering.runtime.spawn(self.clone().pass_on());
            }
            waiting.get_or_insert_default().push((term, Proposal { content, reply: Some(reply) }));
        }
        Receipt(receipt)
    }

    async fn pass_on(self: Arc<Self>) {
        tokio::task::yield_now().await;
        while let Some(proposals) = self.take_gathered() {
            for (term, proposal) in proposals {
                // A refusal drops the proposal, and with it the reply.
                self.raft.write(proposal).with_leader(raft::leader_id(term)).await.ok();
            }
        }
    }

    fn take_gathered(&self) -> Option<Vec<(Term, Proposal)>> {
        let mut waiting = self.gathering.waiting.lock();
        let proposals = waiting.take().filter(|proposals| !proposals.is_empty())?;
        *waiting = Some(Vec::new());
        Some(proposals)
    }
}
