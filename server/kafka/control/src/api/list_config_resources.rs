//! ListConfigResources: everything that DescribeConfigs can be asked about.

use esker_coordinator::ReadableTopics;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use crate::api::describe_configs::{BROKER, GROUP, TOPIC};
use crate::broker::Broker;
use crate::responses::text;
use crate::session::Caller;

/// Kafka has these too, and Esker has none of either.
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    let response = ListConfigResourcesResponse::default();
    // Version 0 lists only client metrics.
    let kinds = if caller.version == 0 { vec![CLIENT_METRICS] } else { request.resource_types };
    if !kinds.iter().all(|it| [TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP].contains(it)) {
        return response.with_error_code(ResponseError::UnsupportedVersion.code());
    }
    let (catalog, mut resources) = (broker.cluster.catalog(), Vec::new());
    let mut list = |kind: i8, names: &mut dyn Iterator<Item = String>| {
        if kinds.is_empty() || kinds.contains(&kind) {
            let resource = ConfigResource::default().with_resource_type(kind);
            resources.extend(names.map(|name| resource.clone().with_resource_name(text(&name))));
        }
    };
    list(TOPIC, &mut catalog.listed_topics().map(|topic| topic.name.clone()));
    list(BROKER, &mut catalog.nodes.keys().map(ToString::to_string));
    list(GROUP, &mut catalog.group_overrides.keys().map(ToString::to_string));
    response.with_config_resources(resources)
}
