//! CreateTopics and CreatePartitions. They answer once the new partitions have leaders.

use std::collections::BTreeSet;
use std::time::Duration;

use esker_cluster::{ApiError, TopicRef};
use esker_metadata::catalog::{Applied, Command, Layout};
use esker_metadata::settings::{Alteration, Layer, Overrides};
use esker_security::Principal;
use esker_types::{NodeId, PartitionId, RaftGroup, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest,
    CreateTopicsResponse,
};
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use crate::broker::Broker;
use crate::requests::repeated;
use crate::response_room::ResponseRoom;
use crate::responses::{error_fields, text};
use crate::session::Caller;

/// The topic exists by then, so a longer wait is only a courtesy.
const LEADERS_WAIT: Duration = Duration::from_secs(5);
/// The first version of CreateTopics whose response has the topics' settings.
const SETTINGS_VERSION: i16 = 5;

fn twice() -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, "Duplicate topic name.")
}

pub fn nodes(brokers: &[BrokerId]) -> Vec<NodeId> {
    brokers.iter().map(|broker| NodeId(broker.0)).collect()
}

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let repeated = repeated(request.topics.iter().map(|topic| &topic.name));
    let (mut response, mut seen) = (CreateTopicsResponse::default(), BTreeSet::new());
    let room = ResponseRoom::new(broker);
    for topic in request.topics.iter().filter(|topic| seen.insert(&topic.name)) {
        let created = match repeated.contains(&topic.name) {
            true => Err(twice()),
            false => create_as_asked(broker, &caller.principal, topic, request.validate_only).await,
        };
        let (code, message) = error_fields(&created);
        let mut answer = created.unwrap_or_default().with_name(topic.name.clone());
        // The topic has been created all the same, so only its settings are left out.
        if let (0, Err(full)) = (code, room.check()) {
            answer.configs = Some(Vec::new());
            answer.topic_config_error_code = full.error.code();
        }
        room.count(&answer, SETTINGS_VERSION);
        response.topics.push(answer.with_error_code(code).with_error_message(message));
    }
    response
}

async fn create_as_asked(
    broker: &Broker,
    by: &Principal,
    topic: &CreatableTopic,
    dry_run: bool,
) -> Result<CreatableTopicResult, ApiError> {
    let settings = topic.configs.iter().map(|it| Alteration::set(&it.name, it.value.as_deref()));
    let settings: Vec<_> = settings.collect();
    let (id, applied) =
        create(broker, by, &topic.name, layout(topic)?, settings.clone(), dry_run).await?;
    let catalog = broker.cluster.catalog();
    let defaults = catalog.defaults_for(&topic.name);
    let overrides = Overrides::default().altered(&settings, defaults)?;
    let configs = overrides.describe(defaults).map(|it| {
        let Layer { value, source, .. } = it.in_force();
        let config = CreatableTopicConfigs::default().with_name(text(it.name));
        config.with_value(Some(text(value))).with_config_source(source as i8)
    });
    let mut answer =
        CreatableTopicResult::default().with_topic_id(id.0).with_configs(Some(configs.collect()));
    if let Applied::TopicCreated { partitions, replication_factor } = applied {
        (answer.num_partitions, answer.replication_factor) = (partitions, replication_factor);
    }
    Ok(answer)
}

fn layout(topic: &CreatableTopic) -> Result<Layout, ApiError> {
    let (partitions, replication_factor) = (topic.num_partitions, topic.replication_factor);
    if topic.assignments.is_empty() {
        return Ok(Layout::Spread { partitions, replication_factor });
    }
    if (partitions, replication_factor) != (-1, -1) {
        let message = "With an assignment, the partition count and replication factor must be -1.";
        return Err(ApiError::new(ResponseError::InvalidRequest, message));
    }
    let mut assignments: Vec<_> = topic.assignments.iter().collect();
    assignments.sort_by_key(|assignment| assignment.partition_index);
    if assignments.iter().zip(0..).any(|(assignment, index)| assignment.partition_index != index) {
        let message = "The assigned partitions must count up from 0, each once.";
        return Err(ApiError::new(ResponseError::InvalidReplicaAssignment, message));
    }
    Ok(Layout::Assigned(
        assignments.iter().map(|assignment| nodes(&assignment.broker_ids)).collect(),
    ))
}

pub async fn create(
    broker: &Broker,
    by: &Principal,
    name: &str,
    layout: Layout,
    settings: Vec<Alteration>,
    dry_run: bool,
) -> Result<(TopicId, Applied), ApiError> {
    let id = TopicId(Uuid::from_u128(broker.cluster.host.random.u128()));
    let applied = broker
        .security
        .change_catalog(
            by,
            Command::CreateTopic { id, name: name.to_owned(), layout, settings },
            dry_run,
        )
        .await?;
    await_leaders(broker, id, 0).await;
    Ok((id, applied))
}

async fn await_leaders(broker: &Broker, topic: TopicId, from: usize) {
    let count =
        broker.cluster.catalog().topics.by_id(topic).map_or(0, |topic| topic.partitions.len());
    let deadline = Instant::now() + LEADERS_WAIT;
    for index in from as i32..count as i32 {
        let id = PartitionId { topic, index };
        if timeout_at(
            deadline,
            broker.cluster.transport.wait_for_leader(RaftGroup::Partition(id), |_| true),
        )
        .await
        .is_err()
        {
            return;
        }
        if let Some(partition) = broker.partitions.get(id) {
            partition.await_leading(deadline).await;
        }
    }
}

pub async fn grow(
    broker: &Broker,
    caller: &Caller,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let repeated = repeated(request.topics.iter().map(|topic| &topic.name));
    let (mut response, mut seen) = (CreatePartitionsResponse::default(), BTreeSet::new());
    for topic in request.topics.iter().filter(|topic| seen.insert(&topic.name)) {
        let (code, message) = error_fields(&match repeated.contains(&topic.name) {
            true => Err(twice()),
            false => grow_one(broker, &caller.principal, topic, request.validate_only).await,
        });
        let answer = CreatePartitionsTopicResult::default().with_name(topic.name.clone());
        response.results.push(answer.with_error_code(code).with_error_message(message));
    }
    response
}

async fn grow_one(
    broker: &Broker,
    by: &Principal,
    asked: &CreatePartitionsTopic,
    dry_run: bool,
) -> Result<(), ApiError> {
    let (topic, before) = broker
        .cluster
        .topic(&broker.cluster.catalog(), TopicRef::Name(&asked.name))
        .map(|it| (it.id, it.partitions.len()))?;
    let assignment = asked
        .assignments
        .as_ref()
        .map(|lists| lists.iter().map(|it| nodes(&it.broker_ids)).collect());
    broker
        .security
        .change_catalog(
            by,
            Command::AddPartitions { topic, total: asked.count, assignment },
            dry_run,
        )
        .await?;
    await_leaders(broker, topic, before).await;
    Ok(())
}
