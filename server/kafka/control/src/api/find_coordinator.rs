//! FindCoordinator. The coordinator of a group or a transactional id is the leader of its shard.

use esker_cluster::ApiError;
use esker_metadata::catalog::shard_of;
use esker_types::RaftGroup;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};

use crate::broker::Broker;
use crate::responses::{error_fields, text};
use crate::session::Caller;

const GROUP: i8 = 0;
pub const TRANSACTION: i8 = 1;

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let catalog = broker.cluster.catalog();
    let locate = |key: &str| {
        if ![GROUP, TRANSACTION].contains(&request.key_type) {
            return Err(ApiError::new(
                ResponseError::InvalidRequest,
                "Only groups and transactions have coordinators.",
            ));
        }
        let leader = broker
            .cluster
            .transport
            .leader(RaftGroup::Shard(shard_of(key) as u16))
            .map(|leader| leader.node);
        let entry = broker.cluster.live_nodes(&catalog).find(|(id, _)| Some(*id) == leader);
        let entry = entry.and_then(|(id, entry)| Some((id, entry.endpoint(&caller.listener)?)));
        Ok(entry.ok_or(ResponseError::CoordinatorNotAvailable)?)
    };
    let find = |key: &str| {
        let found = locate(key);
        let (code, message) = error_fields(&found);
        let answer = Coordinator::default()
            .with_key(text(key))
            .with_error_code(code)
            .with_error_message(message);
        match found {
            Ok((id, (host, port))) => {
                answer.with_node_id(id.0.into()).with_host(text(host)).with_port(port.into())
            }
            Err(_) => answer.with_node_id(BrokerId(-1)).with_port(-1),
        }
    };
    let response = FindCoordinatorResponse::default();
    if caller.version >= 4 {
        return response
            .with_coordinators(request.coordinator_keys.iter().map(|key| find(key)).collect());
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } = find(&request.key);
    response
        .with_node_id(node_id)
        .with_host(host)
        .with_port(port)
        .with_error_code(error_code)
        .with_error_message(error_message)
}
