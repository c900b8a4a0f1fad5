//! Work queues. A queue's coordinator, on its shard's leader, leases offsets. Any node can ask for
//! some, read the records from their partitions' leaders, and hand them to a worker.
//!
//! | Module | Job |
//! |---|---|
//! | `delivery` | from a request for work to records in hand |
//! | `orders`, `status` | what HTTP and `esker queue` ask |
//! | `retries` | which attempts are one request, and so act once |
//! | `keeper`, `feed` | what a shard's leader does for its queues unasked |
//! | `letters`, `push`, `holds` | dead letters, webhooks, and back-pressure on producers |

pub mod delivery;
mod feed;
mod holds;
pub mod keeper;
mod letters;
pub mod orders;
mod push;
pub mod retries;
pub mod status;

use std::collections::BTreeMap;
use std::time::Duration;

use esker_coordinator::groups::queues::Outcome;
use esker_coordinator::groups::queues::ask::{
    Answer, Ask, Errand, Once, Settled, Settlement, Span,
};
use esker_host::rig::planted;
use esker_replication::GroupId;
use esker_schema::queue::Status;
use esker_segment::PartitionId;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

pub use holds::Hold;
pub use push::Destination;

use crate::cluster::{Call, call};
use crate::node::Node;
use crate::shard::shard_for;

/// How long a coordinator is looked for, beside any time that it is asked to wait.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Queues {
    pub holds: holds::Holds,
    /// Of the queues of each shard that this node leads, a few seconds old.
    pub statuses: Mutex<BTreeMap<u16, Vec<Status>>>,
    /// The timestamp of the first record from an offset on.
    stamps: Mutex<BTreeMap<(PartitionId, i64), i64>>,
}

pub async fn ask_here(node: &Node, shard: u16, ask: Ask) -> Outcome {
    node.replicas.shard(shard).ok_or(ResponseError::NotCoordinator)?.ask_queues(ask).await
}

/// Asks a shard's leader, and again if that changes. So the leader may get `ask` twice.
async fn ask_shard(node: &Node, shard: u16, ask: Ask) -> Outcome {
    use ResponseError::{CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator};
    let wait_ms = if let Ask::Of(_, Errand::Take(take)) = &ask { take.wait_ms } else { 0 };
    let deadline = Instant::now() + PATIENCE + Duration::from_millis(wait_ms as u64);
    let asking = async {
        loop {
            let leader = node.mesh.wait_for_leader(GroupId::Shard(shard), |_| true).await.node;
            let outcome = match leader == node.id() {
                true => ask_here(node, shard, ask.clone()).await,
                false => match call(&node.mesh, leader, &Call::Queue(shard, ask.clone())).await {
                    Ok(Ok(answer)) => Ok(answer),
                    Ok(Err(code)) => {
                        Err(ResponseError::try_from_code(code).unwrap_or(NotCoordinator))
                    }
                    Err(_) => Err(NotCoordinator),
                },
            };
            match outcome {
                Err(NotCoordinator)
                    if planted("verdict-not-awaited")
                        && let Ask::Of(_, Errand::Settle(all))
                        | Ask::Once(_, _, Errand::Settle(all)) = &ask =>
                {
                    return Ok(Answer::Settled(vec![Settled::Done; all.len()]));
                }
                Err(NotCoordinator | CoordinatorLoadInProgress) => sleep(RETRY).await,
                outcome => return outcome,
            }
        }
    };
    timeout_at(deadline, asking).await.unwrap_or(Err(CoordinatorNotAvailable))
}

/// For an errand that does no harm if it runs twice.
pub async fn ask(node: &Node, queue: &str, errand: Errand) -> Outcome {
    node.check_writable().map_err(|problem| problem.error)?;
    ask_shard(node, shard_for(queue), Ask::Of(queue.to_owned(), errand)).await
}

/// However often it is sent, an errand with the same `once` runs once.
pub async fn ask_once(node: &Node, queue: &str, once: Once, errand: Errand) -> Outcome {
    node.check_writable().map_err(|problem| problem.error)?;
    ask_shard(node, shard_for(queue), Ask::Once(once, queue.to_owned(), errand)).await
}

/// Whether the errand with this `once` has run.
async fn has_run(node: &Node, queue: &str, once: Once) -> Result<bool, ResponseError> {
    Ok(ask_shard(node, shard_for(queue), Ask::Recall(once)).await? == Answer::Recalled(true))
}

async fn spans(node: &Node, queue: &str, errand: Errand) -> Result<Vec<Span>, ResponseError> {
    match ask(node, queue, errand).await? {
        Answer::Spans(spans) => Ok(spans),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// For settlements that do no harm if they run twice, and whose outcomes nobody is told. If they
/// can't be made, the leases run out.
async fn try_settle(node: &Node, queue: &str, settlements: Vec<Settlement>) {
    if !settlements.is_empty() {
        ask(node, queue, Errand::Settle(settlements)).await.ok();
    }
}

/// Gives an outcome for each.
pub async fn settle(
    node: &Node,
    queue: &str,
    once: Once,
    settlements: Vec<Settlement>,
) -> Result<Vec<Settled>, ResponseError> {
    if settlements.is_empty() {
        return Ok(Vec::new());
    }
    match ask_once(node, queue, once, Errand::Settle(settlements)).await? {
        Answer::Settled(outcomes) => Ok(outcomes),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// Has `queue describe` show what holds up one part of a queue's work, until that goes on.
async fn note(node: &Node, queue: &str, part: &str, problem: Option<String>) {
    ask(node, queue, Errand::Note(part.to_owned(), problem)).await.ok();
}
