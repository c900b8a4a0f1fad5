//! DescribeCluster. A node that does not answer counts as fenced.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};

use crate::broker::Broker;
use crate::responses::text;
use crate::session::Caller;

/// Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs and IdempotentWrite.
pub const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;
const BROKER_ENDPOINT: i8 = 1;

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    let mut response = DescribeClusterResponse::default();
    if request.endpoint_type != BROKER_ENDPOINT {
        let error = ResponseError::MismatchedEndpointType;
        return response
            .with_error_code(error.code())
            .with_error_message(Some(text("Esker has only brokers.")));
    }
    for (id, entry) in &broker.cluster.catalog().nodes {
        let is_fenced = broker.cluster.transport.live(*id).is_none();
        if let Some((host, port)) = entry.endpoint(&caller.listener)
            && (!is_fenced || request.include_fenced_brokers)
        {
            let broker = DescribeClusterBroker::default()
                .with_broker_id(id.0.into())
                .with_is_fenced(is_fenced);
            let broker = broker.with_host(text(host)).with_port(port.into());
            response.brokers.push(broker.with_rack(entry.rack.as_deref().map(text)));
        }
    }
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
        .with_cluster_id(text(&broker.cluster.kafka_id()))
        .with_controller_id(broker.cluster.id().0.into())
}
