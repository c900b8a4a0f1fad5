//! The catalog's leader, deciding commands and proposing the edits that they come to.
//!
//! One entry is under way at a time, and the commands that arrive meanwhile share the next. A
//! command that changes nothing also waits for its entry, so a deposed leader gives no answer.

use std::sync::Arc;
use std::time::Duration;

use esker_metadata::CatalogError;
use esker_metadata::catalog::{Applied, Command, Proposal, WriterId};
use esker_replication::{Outcome, ProposalError, Replica};
use esker_types::envelope::unpack;
use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::catalog_group::error::CommandError;
use crate::catalog_group::machine::CatalogMachine;

/// How long a command waits for a leader, and for its commit.
pub const COMMAND_TIME_MAX: Duration = Duration::from_secs(5);
const QUEUED_MAX: usize = 1024;
const COMMANDS_PER_ENTRY_MAX: usize = 256;

/// A command's result, and the catalog's version after it.
pub type Decision = (Result<Applied, CatalogError>, u64);

/// The catalog's replica and its state machine. Both are replaced when the replica is opened again.
pub type OpenReplica = RwLock<(Arc<Replica>, Arc<CatalogMachine>)>;

struct Request {
    command: Command,
    reply: oneshot::Sender<Result<Decision, CommandError>>,
}

pub struct Proposer(mpsc::Sender<Request>);

impl Proposer {
    /// The task ends when the proposer is dropped.
    pub fn start(open: Arc<OpenReplica>, writer: WriterId) -> Proposer {
        let (queue, mut queued) = mpsc::channel(QUEUED_MAX);
        tokio::spawn(async move {
            while let Some(first) = queued.recv().await {
                let (replica, machine) = open.read().clone();
                commit_entry(&replica, &machine, writer, first, &mut queued).await;
            }
        });
        Proposer(queue)
    }

    /// After [`CommandError::NoLeader`] nothing has changed, and the command can be sent again.
    pub async fn propose(&self, command: Command) -> Result<Decision, CommandError> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Request { command, reply }).await.or(Err(CommandError::NoLeader))?;
        answer.await.unwrap_or(Err(CommandError::Unknown))
    }
}

async fn commit_entry(
    replica: &Arc<Replica>,
    machine: &CatalogMachine,
    writer: WriterId,
    first: Request,
    queued: &mut mpsc::Receiver<Request>,
) {
    let Some(term) = replica.leading() else {
        first.reply.send(Err(CommandError::NoLeader)).ok();
        return;
    };
    let (mut proposal, mut decisions) = (Proposal::on(machine.applied()).by(writer), Vec::new());
    let mut next = Some(first);
    while let Some(Request { command, reply }) = next {
        // A caller that has given up must not be surprised by its change much later.
        if !reply.is_closed() {
            let answer = proposal.decide(&command);
            decisions.push((reply, (answer, proposal.version())));
        }
        let has_room = !proposal.is_full() && decisions.len() < COMMANDS_PER_ENTRY_MAX;
        next = if has_room { queued.try_recv().ok() } else { None };
    }
    let receipt = replica.propose_command(term, proposal.into_entry().into());
    let committed = match timeout(2 * COMMAND_TIME_MAX, receipt).await {
        Ok(Ok(Outcome::Answered(took_effect))) => match unpack(&took_effect) {
            Ok(true) => Ok(()),
            // An earlier entry, whose outcome was unknown, has changed the catalog first.
            Ok(false) => Err(CommandError::NoLeader),
            Err(_) => Err(CommandError::Unknown),
        },
        Ok(Err(ProposalError::NotLeader)) => Err(CommandError::NoLeader),
        _ => Err(CommandError::Unknown),
    };
    for (reply, decision) in decisions {
        reply.send(committed.clone().map(|()| decision)).ok();
    }
}
