//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs. A broker's settings are read-only.

use std::collections::BTreeSet;
use std::sync::Arc;

use esker_access::Operation::{AlterConfigs, Read, Write};
use esker_cluster::{ApiError, TopicRef};
use esker_metadata::catalog::{Catalog, Command, REPLICAS_DEFAULT};
use esker_metadata::settings::{
    Alteration, ConfigType, Described, GroupOverrides, Operation, PUSH_OWNER, PUSH_SECRET,
    PUSH_URL, QUEUE_SETTINGS, QueueSettings,
};
use esker_security::{Authorizer, Subject};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};

use crate::api::metadata;
use crate::broker::Broker;
use crate::requests::repeated;
use crate::responses::{error_fields, text};
use crate::session::Caller;

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
pub const GROUP: i8 = 32;
const SOURCE_STATIC: i8 = 4;
const SOURCE_GROUP: i8 = 8;

fn unknown_kind() -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, "Only topics, brokers and groups have settings.")
}

pub async fn describe(
    broker: &Broker,
    _: &Caller,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let (catalog, mut seen) = (broker.cluster.catalog(), BTreeSet::new());
    let distinct =
        request.resources.iter().filter(|it| seen.insert((it.resource_type, &it.resource_name)));
    let results = distinct.map(|resource| {
        let settings = settings_of(broker, &catalog, resource, &request);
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
    });
    DescribeConfigsResponse::default().with_results(results.collect())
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
        // The cluster-wide defaults, of which none is set.
        (BROKER, "") => Ok(Vec::new()),
        (BROKER, id) if id == broker.cluster.id().to_string() => {
            Ok(broker_settings(broker, catalog))
        }
        (BROKER, _) => Err(ApiError::new(
            ResponseError::InvalidRequest,
            format!("This is broker {}.", broker.cluster.id()),
        )),
        _ => Err(unknown_kind()),
    }
}

fn row(name: &str, value: &str, source: i8, kind: ConfigType) -> DescribeConfigsResourceResult {
    DescribeConfigsResourceResult::default()
        .with_name(text(name))
        .with_value(Some(text(value)))
        .with_config_source(source)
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
    let rows = topic.overrides.describe(catalog.has_store()).map(|it| {
        let given = it.overridden.then_some((it.value, Described::SOURCE_TOPIC));
        let layers = given.into_iter().chain([(it.default, Described::SOURCE_DEFAULT)]);
        let synonyms = layers.filter(|_| request.include_synonyms).map(|(value, source)| {
            let synonym = DescribeConfigsSynonym::default().with_name(text(it.setting.name));
            synonym.with_value(Some(text(value))).with_source(source)
        });
        row(it.setting.name, it.value, it.source(), it.setting.config_type)
            .with_synonyms(synonyms.collect())
            .with_documentation(request.include_documentation.then(|| text(it.setting.doc)))
    });
    Ok(rows.collect())
}

fn group_settings(
    catalog: &Catalog,
    group: &str,
    request: &DescribeConfigsRequest,
) -> Vec<DescribeConfigsResourceResult> {
    let overrides = catalog.overrides_of_group(group);
    let of_group = overrides.describe().map(|(setting, given)| {
        let source = given.map_or(Described::SOURCE_DEFAULT, |_| SOURCE_GROUP);
        let value = given.unwrap_or(setting.default).to_string();
        row(setting.name, &value, source, ConfigType::Int)
            .with_documentation(request.include_documentation.then(|| text(setting.doc)))
    });
    let of_queue = QUEUE_SETTINGS.iter().map(|setting| {
        let given = overrides.queue.get(setting.name).map(String::as_str);
        let source = given.map_or(Described::SOURCE_DEFAULT, |_| SOURCE_GROUP);
        let value = given.unwrap_or(setting.default);
        let mut row = row(setting.name, value, source, setting.config_type);
        if setting.name == PUSH_SECRET {
            row = row.with_is_sensitive(true).with_value(None);
        }
        row.with_documentation(request.include_documentation.then(|| text(setting.doc)))
    });
    of_group.into_iter().chain(of_queue).collect()
}

fn broker_settings(broker: &Broker, catalog: &Catalog) -> Vec<DescribeConfigsResourceResult> {
    let replicas = catalog.nodes.values().filter(|it| !it.draining).count().min(REPLICAS_DEFAULT);
    let delay_ms = broker.coordinators.config.group_initial_rebalance_delay.as_millis();
    let creates_topics = !broker.cluster.config.read_only;
    let rows = [
        ("auto.create.topics.enable", creates_topics.to_string(), ConfigType::Boolean),
        ("default.replication.factor", replicas.to_string(), ConfigType::Int),
        ("group.initial.rebalance.delay.ms", delay_ms.to_string(), ConfigType::Int),
        ("node.id", broker.cluster.id().to_string(), ConfigType::Int),
        ("num.partitions", 1.to_string(), ConfigType::Int),
    ];
    rows.map(|(name, value, kind)| row(name, &value, SOURCE_STATIC, kind).with_read_only(true))
        .into()
}

/// The two APIs differ only in their types, and in how they list changes.
macro_rules! altering {
    ($name:ident($request:ty) -> $response:ty, $module:ident, replace: $replace:expr, $alteration:expr) => {
        pub async fn $name(broker: &Arc<Broker>, caller: &Caller, request: $request) -> $response {
            let repeated =
                repeated(request.resources.iter().map(|it| (it.resource_type, &it.resource_name)));
            let mut response = <$response>::default();
            for resource in &request.resources {
                let key = (resource.resource_type, &resource.resource_name);
                let alterations: Result<_, ApiError> = match repeated.contains(&key) {
                    true => Err(ApiError::new(
                        ResponseError::InvalidRequest,
                        "The resource is named twice.",
                    )),
                    false => resource.configs.iter().map($alteration).collect(),
                };
                let dry_run = request.validate_only;
                let changed =
                    change(broker, caller, (key.0, key.1), $replace, alterations, dry_run).await;
                let (code, message) = error_fields(&changed);
                let answer =
                    $module::AlterConfigsResourceResponse::default().with_resource_type(key.0);
                let answer = answer.with_resource_name(key.1.clone()).with_error_code(code);
                response.responses.push(answer.with_error_message(message));
            }
            response
        }
    };
}

altering! {
    replace(AlterConfigsRequest) -> AlterConfigsResponse, alter_configs_response, replace: true,
    |it| Ok(Alteration::set(&it.name, it.value.as_deref()))
}

altering! {
    alter(IncrementalAlterConfigsRequest) -> IncrementalAlterConfigsResponse,
    incremental_alter_configs_response, replace: false,
    |it| {
        let operation = Operation::try_from(it.config_operation)?;
        Ok(Alteration { operation, ..Alteration::set(&it.name, it.value.as_deref()) })
    }
}

fn is_group_setting(name: &str) -> bool {
    QUEUE_SETTINGS.iter().any(|setting| setting.name == name)
        || GroupOverrides::default().describe().iter().any(|(setting, _)| setting.name == name)
}

async fn change(
    broker: &Arc<Broker>,
    caller: &Caller,
    (kind, name): (i8, &str),
    replace: bool,
    alterations: Result<Vec<Alteration>, ApiError>,
    dry_run: bool,
) -> Result<(), ApiError> {
    let mut alterations = alterations?;
    if let Some(null) =
        alterations.iter().find(|it| it.value.is_none() && it.operation != Operation::Delete)
    {
        return Err(ApiError::new(
            ResponseError::InvalidRequest,
            format!("{} needs a value, not null.", null.name),
        ));
    }
    match kind {
        TOPIC => {
            let topic = broker.cluster.topic(&broker.cluster.catalog(), TopicRef::Name(name))?.id;
            broker
                .security
                .change_catalog(
                    &caller.principal,
                    Command::AlterSettings { topic, replace, alterations },
                    dry_run,
                )
                .await
                .map(drop)
        }
        GROUP => {
            // Kafka accepts the deletion of any name.
            alterations
                .retain(|it| it.operation != Operation::Delete || is_group_setting(&it.name));
            let (replace, alterations) = match caller.principal.is_restricted {
                true => {
                    (true, authorize_group_change(broker, caller, name, replace, &alterations)?)
                }
                false => {
                    let names = |name| alterations.iter().any(|it| it.name == name);
                    // Whoever sets a webhook takes it over from its former owner.
                    if !replace && names(PUSH_URL) && !names(PUSH_OWNER) {
                        alterations.push(Alteration::delete(PUSH_OWNER));
                    }
                    (replace, alterations)
                }
            };
            let command = Command::AlterGroupSettings { group: name.into(), replace, alterations };
            broker.security.change_catalog(&caller.principal, command, dry_run).await?;
            broker.cluster.spread_catalog().await;
            Ok(())
        }
        // Kafka's reassignment tool deletes throttles that it never set.
        BROKER => match alterations.iter().find(|it| it.operation != Operation::Delete) {
            None => Ok(()),
            Some(it) => {
                let message =
                    format!("{:.100} can't be set: a node is configured by its flags.", it.name);
                Err(ApiError::new(ResponseError::InvalidConfig, message))
            }
        },
        _ => Err(unknown_kind()),
    }
}

/// Checks that the caller has the rights that the queue would need after `alterations`. Returns all
/// of the group's settings, so that what is stored is what was checked, whatever else changes
/// meanwhile.
fn authorize_group_change(
    broker: &Broker,
    caller: &Caller,
    group: &str,
    replace: bool,
    alterations: &[Alteration],
) -> Result<Vec<Alteration>, ApiError> {
    let authorizer = Authorizer::new(
        broker.security.clone(),
        caller.principal.clone(),
        Subject::Named("a queue's settings"),
    );
    let rule = "A queue needs the rights to read its topics, to write its dead letters, and for a \
                backlog limit to alter its topics' settings.";
    let old = broker.cluster.catalog().overrides_of_group(group);
    let before = old.of_queue();
    let mut new = if replace { Default::default() } else { old }.altered(alterations)?;
    let after = new.of_queue();
    check_queue(&authorizer, &after).map_err(|it| ApiError::new(it, rule))?;
    if (&after.push_url, &after.push_owner) != (&before.push_url, &before.push_owner) {
        new.queue.remove(PUSH_OWNER);
        let owner = after.push_url.map(|_| caller.principal.signature());
        new.queue.extend(owner.map(|it| (PUSH_OWNER.to_owned(), it)));
    }
    Ok(new.whole())
}

/// Whoever changes a queue needs the rights to everything that the queue reads and writes.
fn check_queue(authorizer: &Authorizer, settings: &QueueSettings) -> Result<(), ResponseError> {
    for topic in &settings.topics {
        authorizer.topic(Read, topic)?;
        settings.backlog_max.map_or(Ok(()), |_| authorizer.topic(AlterConfigs, topic))?;
    }
    settings.dead_letter_topic.iter().try_for_each(|topic| authorizer.topic(Write, topic))
}
