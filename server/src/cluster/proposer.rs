//! The catalog's leader, deciding commands and proposing the edits that they come to.
//!
//! One entry is under way at a time, and the commands that arrive meanwhile share the next. A
//! command that changes nothing also waits for its entry, so a deposed leader gives no answer.

use std::sync::Arc;

use esker_coordinator::Refusal;
use esker_coordinator::catalog::{Applied, Command, Proposal};
use esker_replication::{Fault, Outcome, Replica};
use esker_segment::envelope::unpack;
use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::machine::State;
use super::{COMMAND_TIME_MAX, Failure};

const QUEUED_MAX: usize = 1024;
const COMMANDS_PER_ENTRY_MAX: usize = 256;

/// What a command came to, and the catalog's version after it.
pub type Verdict = (Result<Applied, Refusal>, u64);

/// The catalog's replica and its machine. Both are replaced when the replica is opened again.
pub type OpenReplica = RwLock<(Arc<Replica>, Arc<State>)>;

struct Request {
    command: Command,
    reply: oneshot::Sender<Result<Verdict, Failure>>,
}

pub struct Proposer(mpsc::Sender<Request>);

impl Proposer {
    /// Its task ends when it is dropped.
    pub fn start(open: Arc<OpenReplica>) -> Proposer {
        let (queue, mut queued) = mpsc::channel(QUEUED_MAX);
        tokio::spawn(async move {
            while let Some(first) = queued.recv().await {
                let (replica, state) = open.read().clone();
                commit_entry(&replica, &state, first, &mut queued).await;
            }
        });
        Proposer(queue)
    }

    /// After [`Failure::NoLeader`] nothing has changed, and the command can be sent again.
    pub async fn propose(&self, command: Command) -> Result<Verdict, Failure> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Request { command, reply }).await.or(Err(Failure::NoLeader))?;
        answer.await.unwrap_or(Err(Failure::Unknown))
    }
}

async fn commit_entry(
    replica: &Arc<Replica>,
    state: &State,
    first: Request,
    queued: &mut mpsc::Receiver<Request>,
) {
    let Some(term) = replica.leading() else {
        first.reply.send(Err(Failure::NoLeader)).ok();
        return;
    };
    let (mut proposal, mut verdicts) = (Proposal::on(state.applied()), Vec::new());
    let mut next = Some(first);
    while let Some(Request { command, reply }) = next {
        // A caller that has given up must not be surprised by its change much later.
        if !reply.is_closed() {
            let answer = proposal.decide(&command);
            verdicts.push((reply, (answer, proposal.version())));
        }
        let has_room = !proposal.is_full() && verdicts.len() < COMMANDS_PER_ENTRY_MAX;
        next = if has_room { queued.try_recv().ok() } else { None };
    }
    let receipt = replica.propose_command(term, proposal.into_entry().into());
    let committed = match timeout(2 * COMMAND_TIME_MAX, receipt).await {
        Ok(Ok(Outcome::Answered(took_effect))) => match unpack(&took_effect) {
            Ok(true) => Ok(()),
            // An earlier entry, whose outcome was unknown, has changed the catalog first.
            Ok(false) => Err(Failure::NoLeader),
            Err(_) => Err(Failure::Unknown),
        },
        Ok(Err(Fault::NotLeader)) => Err(Failure::NoLeader),
        _ => Err(Failure::Unknown),
    };
    for (reply, verdict) in verdicts {
        reply.send(committed.clone().map(|()| verdict)).ok();
    }
}
