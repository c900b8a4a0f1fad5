//! Requests to a transaction's coordinator, from any node.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{ApiError, LeaderCall, PeerCall};
use esker_coordinator::transactions::{
    Participant, Producer, TransactionRequest, TransactionResponse, TransactionResult,
};
use esker_types::RaftGroup;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::coordinators::Coordinators;
use crate::shard::shard_for;

/// This limit is seldom reached, because a call to a node that has stopped answering fails sooner.
pub const CALL_TIME_MAX: Duration = Duration::from_secs(5);

/// A request for the leader of a shard.
#[derive(Clone, Serialize, Deserialize)]
struct TransactionCall(u16, TransactionRequest);

impl PeerCall for TransactionCall {
    const NAME: &str = "transaction";
    type Response = Result<TransactionResponse, ApiError>;
}

impl LeaderCall for TransactionCall {
    fn group(&self) -> RaftGroup {
        RaftGroup::Shard(self.0)
    }

    fn is_not_leader(response: &Self::Response) -> bool {
        response.as_ref().is_err_and(|it| it.error == ResponseError::NotCoordinator)
    }

    fn is_idempotent(&self) -> bool {
        false
    }
}

pub fn register_calls(coordinators: &Arc<Coordinators>) {
    coordinators.cluster.peers.register(
        coordinators,
        |coordinators, TransactionCall(shard, request)| async move {
            Ok(ask_here(&coordinators, shard, request).await?)
        },
    );
}

/// Asks a shard's leader, wherever that is.
async fn ask_leader(
    coordinators: &Coordinators,
    shard: u16,
    request: TransactionRequest,
) -> TransactionResult {
    let calling = coordinators.cluster.call_leader(TransactionCall(shard, request), CALL_TIME_MAX);
    match timeout(CALL_TIME_MAX, calling).await {
        Ok(Ok(response)) => response.map_err(|it| it.error),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// Asks this node's replica of a shard.
pub async fn ask_here(
    coordinators: &Coordinators,
    shard: u16,
    request: TransactionRequest,
) -> TransactionResult {
    coordinators.shard(shard).ok_or(ResponseError::NotCoordinator)?.transact(request).await
}

/// Returns the serial of the transaction that `participants` are in. With `adds`, they are added to
/// it.
pub async fn enlist(
    coordinators: &Coordinators,
    id: &str,
    producer: Producer,
    participants: BTreeSet<Participant>,
    adds: bool,
) -> Result<u64, ResponseError> {
    let (participants, catalog_version) =
        (Vec::from_iter(participants), coordinators.cluster.catalog().version);
    let request = TransactionRequest::Enlist {
        id: id.to_owned(),
        producer,
        participants,
        adds,
        catalog_version,
    };
    match ask_leader(coordinators, shard_for(id), request).await? {
        TransactionResponse::Serial(serial) => Ok(serial),
        _ => Err(ResponseError::CoordinatorNotAvailable),
    }
}

/// See [`TransactionRequest::Serials`].
pub async fn serials(
    coordinators: &Arc<Coordinators>,
    shard: u16,
    claims: Vec<(i64, Participant)>,
) -> Option<Vec<Option<u64>>> {
    let count = claims.len();
    match ask_leader(coordinators, shard, TransactionRequest::Serials(claims)).await {
        Ok(TransactionResponse::Serials(serials)) if serials.len() == count => Some(serials),
        _ => None,
    }
}
