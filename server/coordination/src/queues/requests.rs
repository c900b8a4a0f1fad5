//! Requests to a queue's coordinator, from any node.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{ApiError, LeaderCall, PeerCall};
use esker_coordinator::queues::{
    Once, QueueOperation, QueueRequest, QueueResponse, QueueResult, Settled, Settlement, Span,
};
use esker_host::rig::planted;
use esker_types::RaftGroup;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::coordinators::Coordinators;
use crate::shard::shard_for;

/// How long a coordinator is looked for, beside any time that it is asked to wait.
const PATIENCE: Duration = Duration::from_secs(5);

/// A request for the leader of a shard.
#[derive(Clone, Serialize, Deserialize)]
struct QueueCall(u16, QueueRequest);

impl PeerCall for QueueCall {
    const NAME: &str = "queue";
    type Response = Result<QueueResponse, ApiError>;
}

impl LeaderCall for QueueCall {
    fn group(&self) -> RaftGroup {
        RaftGroup::Shard(self.0)
    }

    fn is_not_leader(response: &Self::Response) -> bool {
        use ResponseError::{CoordinatorLoadInProgress, NotCoordinator};
        response
            .as_ref()
            .is_err_and(|it| matches!(it.error, NotCoordinator | CoordinatorLoadInProgress))
    }

    /// A request either does no harm twice, or carries an id by which the coordinator knows a repeat.
    fn is_idempotent(&self) -> bool {
        true
    }
}

pub fn register_calls(coordinators: &Arc<Coordinators>) {
    coordinators.cluster.peers.register(
        coordinators,
        |coordinators, QueueCall(index, ask)| async move {
            let shard = coordinators.shard(index).ok_or(ResponseError::NotCoordinator)?;
            Ok(shard.ask_queues(ask).await?)
        },
    );
}

/// Asks a shard's leader, and again if that changes. So the leader may get `ask` twice.
pub async fn ask_shard(coordinators: &Coordinators, shard: u16, ask: QueueRequest) -> QueueResult {
    if planted("verdict-not-awaited")
        && let QueueRequest::Of(_, QueueOperation::Settle(all))
        | QueueRequest::Once(_, _, QueueOperation::Settle(all)) = &ask
    {
        let settled = QueueResponse::Settled(vec![Settled::Done; all.len()]);
        let response =
            coordinators.cluster.call_leader(QueueCall(shard, ask), Duration::ZERO).await;
        return response.unwrap_or(Ok(settled)).map_err(|it| it.error);
    }
    let wait_ms =
        if let QueueRequest::Of(_, QueueOperation::Take(take)) = &ask { take.wait_ms } else { 0 };
    let patience = PATIENCE + Duration::from_millis(wait_ms as u64);
    match timeout(patience, coordinators.cluster.call_leader(QueueCall(shard, ask), patience)).await
    {
        Ok(Ok(response)) => response.map_err(|it| it.error),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// For an errand that does no harm if it runs twice.
pub async fn ask(coordinators: &Coordinators, queue: &str, errand: QueueOperation) -> QueueResult {
    coordinators.cluster.check_writable().map_err(|problem| problem.error)?;
    ask_shard(coordinators, shard_for(queue), QueueRequest::Of(queue.to_owned(), errand)).await
}

/// However often it is sent, an errand with the same `once` runs once.
pub async fn ask_once(
    coordinators: &Coordinators,
    queue: &str,
    once: Once,
    errand: QueueOperation,
) -> QueueResult {
    coordinators.cluster.check_writable().map_err(|problem| problem.error)?;
    ask_shard(coordinators, shard_for(queue), QueueRequest::Once(once, queue.to_owned(), errand))
        .await
}

/// Whether the errand with this `once` has run.
pub async fn has_run(
    coordinators: &Coordinators,
    queue: &str,
    once: Once,
) -> Result<bool, ResponseError> {
    Ok(ask_shard(coordinators, shard_for(queue), QueueRequest::Recall(once)).await?
        == QueueResponse::Recalled(true))
}

pub async fn spans(
    coordinators: &Coordinators,
    queue: &str,
    errand: QueueOperation,
) -> Result<Vec<Span>, ResponseError> {
    match ask(coordinators, queue, errand).await? {
        QueueResponse::Spans(spans) => Ok(spans),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// For settlements that do no harm if they run twice, and whose outcomes nobody is told. If they
/// can't be made, the leases run out.
pub async fn try_settle(coordinators: &Coordinators, queue: &str, settlements: Vec<Settlement>) {
    if !settlements.is_empty() {
        ask(coordinators, queue, QueueOperation::Settle(settlements)).await.ok();
    }
}

/// Gives an outcome for each.
pub async fn settle(
    coordinators: &Coordinators,
    queue: &str,
    once: Once,
    settlements: Vec<Settlement>,
) -> Result<Vec<Settled>, ResponseError> {
    if settlements.is_empty() {
        return Ok(Vec::new());
    }
    match ask_once(coordinators, queue, once, QueueOperation::Settle(settlements)).await? {
        QueueResponse::Settled(outcomes) => Ok(outcomes),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// Has `queue describe` show what holds up one part of a queue's work, until that goes on.
pub async fn note(coordinators: &Coordinators, queue: &str, part: &str, problem: Option<String>) {
    ask(coordinators, queue, QueueOperation::Note(part.to_owned(), problem)).await.ok();
}
