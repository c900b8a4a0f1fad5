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

/// How long to look for a coordinator, in addition to any time that the request asks it to wait.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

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

    /// A request is either idempotent, or carries an id by which the coordinator recognizes a
    /// repeat.
    fn is_idempotent(&self) -> bool {
        true
    }
}

pub fn register_calls(coordinators: &Arc<Coordinators>) {
    coordinators.cluster.peers.register(
        coordinators,
        |coordinators, QueueCall(index, request)| async move {
            let shard = coordinators.shard(index).ok_or(ResponseError::NotCoordinator)?;
            Ok(shard.ask_queues(request).await?)
        },
    );
}

/// Asks a shard's leader, and asks again if the leader changes. So the leader may get `ask` twice.
pub async fn ask_shard(
    coordinators: &Coordinators,
    shard: u16,
    request: QueueRequest,
) -> QueueResult {
    if planted("acknowledgement-not-awaited")
        && let QueueRequest::Of(_, QueueOperation::Settle(all))
        | QueueRequest::Once(_, _, QueueOperation::Settle(all)) = &request
    {
        let settled = QueueResponse::Settled(vec![Settled::Done; all.len()]);
        let response =
            coordinators.cluster.call_leader(QueueCall(shard, request), Duration::ZERO).await;
        return response.unwrap_or(Ok(settled)).map_err(|it| it.error);
    }
    let wait_ms = if let QueueRequest::Of(_, QueueOperation::Take(take)) = &request {
        take.wait_ms
    } else {
        0
    };
    let time_limit = RETRY_TIMEOUT + Duration::from_millis(wait_ms as u64);
    match timeout(
        time_limit,
        coordinators.cluster.call_leader(QueueCall(shard, request), time_limit),
    )
    .await
    {
        Ok(Ok(response)) => response.map_err(|it| it.error),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// Sends an operation that does no harm if it runs twice.
pub async fn ask(
    coordinators: &Coordinators,
    queue: &str,
    operation: QueueOperation,
) -> QueueResult {
    coordinators.cluster.check_writable().map_err(|problem| problem.error)?;
    ask_shard(coordinators, shard_for(queue), QueueRequest::Of(queue.to_owned(), operation)).await
}

/// Sends an operation that runs only once for each `once`, however often it is sent.
pub async fn ask_once(
    coordinators: &Coordinators,
    queue: &str,
    once: Once,
    operation: QueueOperation,
) -> QueueResult {
    coordinators.cluster.check_writable().map_err(|problem| problem.error)?;
    ask_shard(coordinators, shard_for(queue), QueueRequest::Once(once, queue.to_owned(), operation))
        .await
}

/// Whether the operation with this `once` has run.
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
    operation: QueueOperation,
) -> Result<Vec<Span>, ResponseError> {
    match ask(coordinators, queue, operation).await? {
        QueueResponse::Spans(spans) => Ok(spans),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// Sends settlements that do no harm if they run twice, and ignores their outcomes. If they fail,
/// the leases expire.
pub async fn try_settle(coordinators: &Coordinators, queue: &str, settlements: Vec<Settlement>) {
    if !settlements.is_empty() {
        ask(coordinators, queue, QueueOperation::Settle(settlements)).await.ok();
    }
}

/// Returns an outcome for each settlement.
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

/// Sets or clears the problem that `queue describe` shows for one part of a queue's work.
pub async fn note(coordinators: &Coordinators, queue: &str, part: &str, problem: Option<String>) {
    ask(coordinators, queue, QueueOperation::Note(part.to_owned(), problem)).await.ok();
}
