//! DescribeConfigs.

use std::collections::BTreeSet;

use bytes::Bytes;
use esker_cluster::ApiError;
use esker_metadata::catalog::{Catalog, REPLICAS_DEFAULT};
use esker_metadata::settings::{
    AUTO_CREATE_TOPICS, ConfigType, Described, Layer, PUSH_SECRET, QUEUE_SETTINGS,
    REPLICATION_FACTOR, Source,
};
use esker_protocol::{DescribeConfigsWriter, ProtocolError, Responder};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};

use crate::api::metadata;
use crate::broker::Broker;
use crate::response_room::ResponseRoom;
use crate::responses::{error_fields, text};

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
pub const GROUP: i8 = 32;

/// Other large requests get a turn after this many resources.
const UNYIELDING_RESOURCES_MAX: usize = 256;

pub fn unknown_kind() -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, "Only topics, brokers and groups have settings.")
}

/// Returns the response's frame. `refused` has the results that the guard has already decided.
pub async fn describe(
    broker: &Broker,
    responder: Responder,
    request: DescribeConfigsRequest,
    refused: Vec<DescribeConfigsResult>,
) -> Result<Vec<Bytes>, ProtocolError> {
    let (catalog, mut seen) = (broker.cluster.catalog(), BTreeSet::new());
    let (room, mut writer) = (ResponseRoom::new(broker), DescribeConfigsWriter::new(responder));
    for resource in &request.resources {
        if !seen.insert((resource.resource_type, &resource.resource_name)) {
            continue;
        }
        // Tools ask about all topics at once, and only those that exist have settings. A group has
        // settings whatever its name, so only the room bounds those.
        let needs_room = resource.resource_type != TOPIC;
        let settings = match room.check() {
            Err(full) if needs_room => Err(full),
            _ => settings_of(broker, &catalog, resource, &request),
        };
        let result = result_of(resource, settings);
        if needs_room {
            room.count(&result, responder.version);
        }
        writer.push(&result)?;
        if seen.len().is_multiple_of(UNYIELDING_RESOURCES_MAX) {
            tokio::task::yield_now().await;
        }
    }
    for result in &refused {
        writer.push(result)?;
    }
    writer.finish()
}

fn result_of(
    resource: &DescribeConfigsResource,
    settings: Result<Vec<DescribeConfigsResourceResult>, ApiError>,
) -> DescribeConfigsResult {
    let (code, message) = error_fields(&settings);
    let mut settings = settings.unwrap_or_default();
    if let Some(keys) = resource.configuration_keys.as_ref().filter(|keys| !keys.is_empty()) {
        settings.retain(|setting| keys.contains(&setting.name));
    }
    DescribeConfigsResult::default()
        .with_resource_type(resource.resource_type)
        .with_resource_name(resource.resource_name.clone())
        .with_error_code(code)
        .with_error_message(message)
        .with_configs(settings)
}

fn settings_of(
    broker: &Broker,
    catalog: &Catalog,
    resource: &DescribeConfigsResource,
    request: &DescribeConfigsRequest,
) -> Result<Vec<DescribeConfigsResourceResult>, ApiError> {
    match (resource.resource_type, resource.resource_name.as_str()) {
        (TOPIC, name) => topic_settings(broker, catalog, name, request),
        (GROUP, "") => Err(ApiError::new(ResponseError::InvalidRequest, "The group has no name.")),
        (GROUP, group) => Ok(group_settings(catalog, group, request)),
        (BROKER, "") => {
            let all = catalog.defaults().describe_cluster();
            let given = all.filter(|it| it.in_force().source == Source::Cluster);
            Ok(given.map(|it| layered_row(&it, request)).collect())
        }
        (BROKER, id) if id == broker.cluster.id().to_string() => {
            Ok(broker_settings(broker, catalog, request))
        }
        (BROKER, _) => Err(ApiError::new(
            ResponseError::InvalidRequest,
            format!("This is broker {}.", broker.cluster.id()),
        )),
        _ => Err(unknown_kind()),
    }
}

fn row(name: &str, value: &str, source: Source, kind: ConfigType) -> DescribeConfigsResourceResult {
    DescribeConfigsResourceResult::default()
        .with_name(text(name))
        .with_value(Some(text(value)))
        .with_config_source(source as i8)
        .with_config_type(kind as i8)
        .with_documentation(None)
}

fn topic_settings(
    broker: &Broker,
    catalog: &Catalog,
    name: &str,
    request: &DescribeConfigsRequest,
) -> Result<Vec<DescribeConfigsResourceResult>, ApiError> {
    let topic = metadata::by_name(broker, catalog, name)?;
    let described = topic.overrides.describe(catalog.defaults_for(name));
    Ok(described.map(|it| layered_row(&it, request)).collect())
}

fn layered_row(
    described: &Described,
    request: &DescribeConfigsRequest,
) -> DescribeConfigsResourceResult {
    let layers = described.layers.iter().filter(|_| request.include_synonyms);
    let synonyms = layers.map(|Layer { name, value, source }| {
        let synonym = DescribeConfigsSynonym::default().with_name(text(name));
        synonym.with_value(Some(text(value))).with_source(*source as i8)
    });
    let Layer { value, source, .. } = described.in_force();
    row(described.name, value, source, described.setting.config_type)
        .with_synonyms(synonyms.collect())
        .with_documentation(request.include_documentation.then(|| text(described.setting.doc)))
}

fn group_settings(
    catalog: &Catalog,
    group: &str,
    request: &DescribeConfigsRequest,
) -> Vec<DescribeConfigsResourceResult> {
    let overrides = catalog.overrides_of_group(group);
    let of_group = overrides.describe().map(|(setting, given)| {
        let source = given.map_or(Source::BuiltIn, |_| Source::Group);
        let value = given.unwrap_or(setting.default).to_string();
        row(setting.name, &value, source, ConfigType::Int)
            .with_documentation(request.include_documentation.then(|| text(setting.doc)))
    });
    let of_queue = QUEUE_SETTINGS.iter().map(|setting| {
        let given = overrides.queue.get(setting.name).map(String::as_str);
        let source = given.map_or(Source::BuiltIn, |_| Source::Group);
        let value = given.unwrap_or(setting.default);
        let mut row = row(setting.name, value, source, setting.config_type);
        if setting.name == PUSH_SECRET {
            row = row.with_is_sensitive(true).with_value(None);
        }
        row.with_documentation(request.include_documentation.then(|| text(setting.doc)))
    });
    of_group.into_iter().chain(of_queue).collect()
}

/// Every cluster setting, and the node's own settings that Kafka has names for.
fn broker_settings(
    broker: &Broker,
    catalog: &Catalog,
    request: &DescribeConfigsRequest,
) -> Vec<DescribeConfigsResourceResult> {
    let nodes = catalog.nodes.values().filter(|it| !it.draining).count();
    let replicas = nodes.min(REPLICAS_DEFAULT).to_string();
    let own = catalog.node_overrides.get(&broker.cluster.id());
    let of_cluster = catalog.defaults().describe_cluster().map(|mut described| {
        let name = described.name;
        if let Some(built_in) = described.layers.last_mut().filter(|_| name == REPLICATION_FACTOR) {
            built_in.value = &replicas;
        }
        if name == AUTO_CREATE_TOPICS && broker.cluster.config.read_only {
            described.layers.insert(0, Layer { name, value: "false", source: Source::Node });
        }
        if let Some(value) = own.and_then(|own| own.get(name)) {
            described.layers.insert(0, Layer { name, value, source: Source::Broker });
        }
        layered_row(&described, request)
    });
    let delay_ms = broker.coordinators.config.group_initial_rebalance_delay.as_millis();
    let of_node = [
        ("group.initial.rebalance.delay.ms", delay_ms.to_string()),
        ("node.id", broker.cluster.id().to_string()),
    ];
    let of_node = of_node
        .map(|(name, value)| row(name, &value, Source::Node, ConfigType::Int).with_read_only(true));
    of_cluster.chain(of_node).collect()
}
