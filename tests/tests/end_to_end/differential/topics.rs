//! ApiVersions, Metadata, and the admin APIs for topics and their settings.

use esker_client::text;
use esker_tests::eventually;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    AlterConfigsRequest, ApiVersionsRequest, CreatePartitionsRequest, CreateTopicsRequest,
    DeleteTopicsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest, MetadataRequest,
    alter_configs_request, incremental_alter_configs_request,
};
use uuid::Uuid;

use super::probe::Probe;
use crate::faulty;

const TIMEOUT_MS: i32 = 20_000;
pub const RESOURCE_TOPIC: i8 = 2;
pub const SET: i8 = 0;
pub const DELETE: i8 = 1;
const APPEND: i8 = 2;
pub const UNKNOWN_ID: Uuid = Uuid::from_u128(0xe5ce2);

pub async fn script(probe: &mut Probe<'_>) {
    for round in 0..6 {
        probe.round = round;
        let topic = format!("managed-{round}");
        api_versions(probe).await;
        create(probe, &topic).await;
        grow(probe, &topic).await;
        configure(probe, &topic).await;
        delete(probe, &topic).await;
    }
    probe.ask("one to look at", create_request([new_topic("described", 2)])).await;
    probe.settle().await;
    for round in 0..14 {
        probe.round = round;
        metadata(probe, "described").await;
    }
}

async fn api_versions(probe: &mut Probe<'_>) {
    for (what, name) in [("a client", "probe"), ("a client with a bad name", "no spaces!")] {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text(name))
            .with_client_software_version(text("1.0"));
        probe.ask(what, request).await;
    }
}

pub fn new_topic(name: &str, partitions: i32) -> CreatableTopic {
    CreatableTopic::default()
        .with_name(text(name))
        .with_num_partitions(partitions)
        .with_replication_factor(1)
}

pub fn with_setting(topic: CreatableTopic, key: &str, value: Option<&str>) -> CreatableTopic {
    let setting = CreatableTopicConfig::default().with_name(text(key)).with_value(value.map(text));
    topic.with_configs(vec![setting])
}

pub fn create_request(topics: impl IntoIterator<Item = CreatableTopic>) -> CreateTopicsRequest {
    CreateTopicsRequest::default().with_timeout_ms(TIMEOUT_MS).with_topics(Vec::from_iter(topics))
}

async fn create(probe: &mut Probe<'_>, topic: &str) {
    let sound = with_setting(new_topic(topic, 2), "retention.ms", Some("86400000"));
    probe.ask("a dry run", create_request([sound.clone()]).with_validate_only(true)).await;
    probe.ask("a topic", create_request([sound.clone()])).await;
    probe.ask("the same again", create_request([sound])).await;

    let defaults = |name| new_topic(name, -1).with_replication_factor(-1);
    let on_broker =
        |id: i32| vec![CreatableReplicaAssignment::default().with_broker_ids(vec![id.into()])];
    for (what, topics) in [
        ("the defaults", vec![defaults("dry")]),
        ("no partitions", vec![new_topic("dry", 0)]),
        ("no replicas", vec![new_topic("dry", 1).with_replication_factor(0)]),
        ("too many replicas", vec![new_topic("dry", 1).with_replication_factor(2)]),
        ("a placement", vec![defaults("dry").with_assignments(on_broker(1))]),
        ("a placement on no broker", vec![defaults("dry").with_assignments(on_broker(9))]),
        ("a placement and counts", vec![new_topic("dry", 1).with_assignments(on_broker(1))]),
        ("one name twice", vec![new_topic("dry", 1), new_topic("dry", 2), new_topic("other", 1)]),
        ("a null setting", vec![with_setting(new_topic("dry", 1), "retention.ms", None)]),
        ("bad names", faulty::topic_names().iter().map(|name| new_topic(name, 1)).collect()),
    ] {
        probe.ask(what, create_request(topics).with_validate_only(true)).await;
    }
    for (key, value) in faulty::SETTINGS {
        let request = create_request([with_setting(new_topic("never", 1), key, Some(value))]);
        probe.ask(&format!("{key}={value}"), request).await;
    }
}

async fn grow(probe: &mut Probe<'_>, topic: &str) {
    for (what, names, count, validate_only) in [
        ("a dry run", &[topic][..], 5, true),
        ("one more", &[topic], 3, false),
        ("as many as it has", &[topic], 3, false),
        ("fewer", &[topic], 1, false),
        ("an unknown topic", &["unknown"], 3, false),
        ("one name twice", &[topic, topic], 4, false),
    ] {
        let grown = CreatePartitionsTopic::default().with_count(count).with_assignments(None);
        let request = CreatePartitionsRequest::default()
            .with_topics(names.iter().map(|name| grown.clone().with_name(text(name))).collect())
            .with_timeout_ms(TIMEOUT_MS)
            .with_validate_only(validate_only);
        probe.ask(what, request).await;
    }
    probe.settle().await;
    probe.ask("a grown topic", metadata_request(&[topic])).await;
}

async fn describe(probe: &mut Probe<'_>, what: &str, topic: &str) {
    let keys = [
        "cleanup.policy",
        "max.message.bytes",
        "message.timestamp.type",
        "retention.bytes",
        "retention.ms",
        "unknown",
    ];
    let resource = DescribeConfigsResource::default()
        .with_resource_type(RESOURCE_TOPIC)
        .with_resource_name(text(topic))
        .with_configuration_keys(Some(keys.map(text).into()));
    probe.ask(what, DescribeConfigsRequest::default().with_resources(vec![resource])).await;
}

pub fn alter_request(
    topic: &str,
    changes: &[(i8, &str, Option<&str>)],
) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let changes = changes.iter().map(|&(operation, key, value)| {
        let change = AlterableConfig::default().with_config_operation(operation);
        change.with_name(text(key)).with_value(value.map(text))
    });
    let resource = AlterConfigsResource::default()
        .with_resource_type(RESOURCE_TOPIC)
        .with_resource_name(text(topic))
        .with_configs(changes.collect());
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}

fn replace_request(topic: &str, key: &str, value: &str) -> AlterConfigsRequest {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let setting = AlterableConfig::default().with_name(text(key)).with_value(Some(text(value)));
    let resource = AlterConfigsResource::default()
        .with_resource_type(RESOURCE_TOPIC)
        .with_resource_name(text(topic))
        .with_configs(vec![setting]);
    AlterConfigsRequest::default().with_resources(vec![resource])
}

async fn configure(probe: &mut Probe<'_>, topic: &str) {
    describe(probe, "a new topic", topic).await;
    describe(probe, "an unknown topic", "unknown").await;
    describe(probe, "a bad name", "a/b").await;

    let limit = (SET, "retention.bytes", Some("5000"));
    let other_limit = (SET, "max.message.bytes", Some("5000"));
    probe
        .ask("set and delete", alter_request(topic, &[limit, (DELETE, "retention.ms", None)]))
        .await;
    probe.ask("a dry run", alter_request(topic, &[other_limit]).with_validate_only(true)).await;
    probe.ask("an unknown topic", alter_request("unknown", &[limit])).await;
    for (what, change) in [
        ("one key twice", other_limit),
        ("a null value", (SET, "retention.ms", None)),
        ("append to a number", (APPEND, "retention.ms", Some("1"))),
    ] {
        probe.ask(what, alter_request(topic, &[other_limit, change])).await;
    }
    for (key, value) in faulty::SETTINGS {
        probe
            .ask(&format!("{key}={value}"), alter_request(topic, &[(SET, key, Some(value))]))
            .await;
    }
    probe
        .ask(
            "append to a list",
            alter_request(topic, &[(APPEND, "cleanup.policy", Some("delete"))]),
        )
        .await;
    probe.settle().await;
    describe(probe, "after changes", topic).await;

    probe
        .ask("replace all", replace_request(topic, "message.timestamp.type", "LogAppendTime"))
        .await;
    probe.ask("a bad value", replace_request(topic, "retention.ms", "soon")).await;
    probe.ask("an unknown topic", replace_request("unknown", "retention.ms", "1")).await;
    probe.settle().await;
    describe(probe, "after a replacement", topic).await;
}

async fn delete(probe: &mut Probe<'_>, topic: &str) {
    let request = DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
    let by_state = probe.version::<DeleteTopicsRequest>() >= 6;
    let by_names = |names: &[&str]| {
        let names = names.iter().map(|name| text(name));
        match by_state {
            true => request.clone().with_topics(
                names.map(|name| DeleteTopicState::default().with_name(Some(name))).collect(),
            ),
            false => request.clone().with_topic_names(names.collect()),
        }
    };
    probe.ask("one name twice", by_names(&[topic, topic])).await;
    probe.ask("a topic, and an unknown one", by_names(&[topic, "unknown"])).await;
    probe.ask("the same again", by_names(&[topic])).await;
    if by_state {
        let created = probe.ask("a deleted name", create_request([new_topic(topic, 1)])).await;
        let id = created.topics.first().map_or(Uuid::nil(), |topic| topic.topic_id);
        for (what, id) in
            [("by id", id), ("an unknown id", UNKNOWN_ID), ("no name or id", Uuid::nil())]
        {
            let state = DeleteTopicState::default().with_name(None).with_topic_id(id);
            probe.ask(what, request.clone().with_topics(vec![state])).await;
        }
    }
    probe.settle().await;
    describe(probe, "a deleted topic", topic).await;
}

pub fn metadata_request(topics: &[&str]) -> MetadataRequest {
    let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(text(name)));
    MetadataRequest::default().with_topics(Some(topics.iter().map(named).collect()))
}

async fn metadata(probe: &mut Probe<'_>, topic: &str) {
    let version = probe.version::<MetadataRequest>();
    let known = probe.ask("a topic", metadata_request(&[topic])).await;
    probe.ask("one name twice", metadata_request(&[topic, topic])).await;
    probe.ask("a bad name", metadata_request(&["a/b"])).await;
    for (what, topics) in
        [("an empty list", Some(Vec::new())), ("all topics", (version == 0).then(Vec::new))]
    {
        let pending = probe.send(&MetadataRequest::default().with_topics(topics)).await;
        // Kafka keeps its own state in topics.
        let is_kafkas = |name: &str| name.starts_with("__");
        probe
            .receive(what, pending, |all| {
                all.topics.retain(|each| !each.name.as_ref().is_some_and(|name| is_kafkas(name)))
            })
            .await;
    }
    if version >= 4 {
        let request = metadata_request(&["unknown"]).with_allow_auto_topic_creation(false);
        probe.ask("an unknown topic", request).await;
    }
    if version >= 8 {
        let request = metadata_request(&[topic]).with_include_topic_authorized_operations(true);
        probe.ask("authorized operations", request).await;
    }
    if version >= 12 {
        let id = known.topics.first().map_or(Uuid::nil(), |topic| topic.topic_id);
        probe.name(id, topic);
        for (what, id) in [("by id", id), ("an unknown id", UNKNOWN_ID)] {
            let by_id = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
            probe.ask(what, MetadataRequest::default().with_topics(Some(vec![by_id]))).await;
        }
    }
    if version % 6 == 0 {
        // The first answer may come before or after the topic is made.
        let name = format!("automatic-{version}");
        let request = metadata_request(&[&name]);
        let pending = probe.send(&request).await;
        probe.receive("a topic to make", pending, |first| first.topics.clear()).await;
        eventually("the topic is made", async || probe.client.topic(&name).await.is_ok()).await;
        probe.ask("a topic that was made", request).await;
    }
}
