//! Metadata and DescribeTopicPartitions. Every node names itself as the controller, since any of
//! them takes changes.

use std::collections::BTreeSet;

use esker_cluster::{Cluster, TopicRef};
use esker_coordinator::{OFFSETS_TOPIC_ID, ReadableTopics};
use esker_metadata::catalog::{Catalog, Layout, Placement, Topic};
use esker_metadata::topic_name;
use esker_types::{NodeId, PartitionId, RaftGroup, Term};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, MetadataRequest,
    MetadataResponse,
};

use crate::api::create_topics;
use crate::api::describe_cluster::CLUSTER_OPERATIONS;
use crate::broker::Broker;
use crate::responses::text;
use crate::session::Caller;

/// Read, Write, Create, Delete, Alter, Describe, DescribeConfigs and AlterConfigs.
const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;
/// Kafka's `max.request.partition.size.limit`.
const PAGE_PARTITIONS_MAX: usize = 2000;
/// One request makes no more topics than this. The client asks again for the rest.
const AUTO_CREATED_MAX: usize = 100;

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: MetadataRequest,
) -> MetadataResponse {
    let asked = request.topics.filter(|topics| caller.version > 0 || !topics.is_empty());
    let may_create = request.allow_auto_topic_creation && broker.cluster.is_current();
    let too_few_nodes = match asked.as_ref().filter(|_| may_create) {
        Some(asked) => auto_create(broker, caller, asked).await,
        None => BTreeSet::new(),
    };

    let catalog = broker.cluster.catalog();
    let mut topics: Vec<_> = match asked {
        None => catalog.listed_topics().map(|topic| describe(broker, topic)).collect(),
        Some(asked) => {
            let mut seen = BTreeSet::new();
            let distinct = asked.iter().filter(|topic| seen.insert((&topic.name, topic.topic_id)));
            distinct.map(|asked| look_up(broker, &catalog, asked, caller.version)).collect()
        }
    };
    for topic in &mut topics {
        if topic.name.as_ref().is_some_and(|name| too_few_nodes.contains(name.as_str())) {
            topic.error_code = ResponseError::InvalidReplicationFactor.code();
        }
    }
    if request.include_topic_authorized_operations {
        topics.iter_mut().for_each(|topic| topic.topic_authorized_operations = TOPIC_OPERATIONS);
    }
    // A node that is cut off can't tell who is up, and its clients must not forget the others.
    let nodes: Vec<_> = match broker.cluster.transport.leader(RaftGroup::Catalog) {
        None if !catalog.nodes.is_empty() => {
            catalog.nodes.iter().map(|(id, entry)| (*id, entry)).collect()
        }
        _ => broker.cluster.live_nodes(&catalog).collect(),
    };
    let brokers = nodes.into_iter().filter_map(|(id, entry)| {
        let (host, port) = entry.endpoint(&caller.listener)?;
        let broker =
            MetadataResponseBroker::default().with_node_id(id.0.into()).with_host(text(host));
        Some(broker.with_port(port.into()).with_rack(entry.rack.as_deref().map(text)))
    });
    let mut response = MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(Some(text(&broker.cluster.kafka_id())))
        .with_controller_id(broker.cluster.id().0.into())
        .with_topics(topics);
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
}

/// The most topics and partitions that the response to `request` has, as things stand.
pub fn count_rows(broker: &Broker, version: i16, request: &MetadataRequest) -> usize {
    let catalog = broker.cluster.catalog();
    let Some(asked) = request.topics.as_ref().filter(|topics| version > 0 || !topics.is_empty())
    else {
        return catalog.listed_topics().map(|topic| 1 + topic.partitions.len()).sum();
    };
    let rows = asked.iter().map(|asked| {
        let name = asked.name.as_deref().map_or("", |name| name.as_str());
        let named = TopicRef::either(!asked.topic_id.is_nil(), asked.topic_id, name);
        1 + broker.cluster.topic(&catalog, named).map_or(0, |topic| topic.partitions.len())
    });
    rows.sum()
}

/// Creates the missing topics. Returns those for which the cluster has fewer nodes than its default
/// replication factor.
async fn auto_create(
    broker: &Broker,
    caller: &Caller,
    asked: &[MetadataRequestTopic],
) -> BTreeSet<String> {
    let names = asked.iter().filter_map(|topic| topic.name.as_deref().map(|name| name.as_str()));
    let is_missing = |name: &&str| may_auto_create(&broker.cluster, name);
    let missing: BTreeSet<_> = names.filter(is_missing).take(AUTO_CREATED_MAX).collect();
    let creations = missing.into_iter().map(|name| async move {
        let layout = Layout::Spread { partitions: -1, replication_factor: -1 };
        let created = create_topics::create(broker, &caller.principal, name, layout, vec![], false);
        let refused = created.await.err()?;
        (refused.error == ResponseError::InvalidReplicationFactor).then(|| name.to_owned())
    });
    futures::future::join_all(creations).await.into_iter().flatten().collect()
}

/// Whether the topic is missing, and a client that allows it has the topic created by asking for it.
pub fn may_auto_create(cluster: &Cluster, name: &str) -> bool {
    let catalog = cluster.catalog();
    catalog.topics.by_name(name).is_none()
        && catalog.cluster_overrides.auto_creates_topics()
        && !cluster.config.read_only
        && topic_name::check(name).is_ok()
        && !topic_name::is_internal(name)
}

fn look_up(
    broker: &Broker,
    catalog: &Catalog,
    asked: &MetadataRequestTopic,
    version: i16,
) -> MetadataResponseTopic {
    let name = asked.name.as_deref().map(|name| name.as_str());
    let found = match name {
        _ if !asked.topic_id.is_nil() => {
            broker.cluster.topic(catalog, TopicRef::Id(asked.topic_id))
        }
        Some(name) => by_name(broker, catalog, name),
        None => Err(ResponseError::InvalidRequest),
    };
    found.map(|topic| describe(broker, topic)).unwrap_or_else(|error| {
        let name = name.or((version < 12).then_some("")).map(text);
        MetadataResponseTopic::default()
            .with_error_code(error.code())
            .with_name(name)
            .with_topic_id(asked.topic_id)
    })
}

pub fn by_name<'a>(
    broker: &Broker,
    catalog: &'a Catalog,
    name: &str,
) -> Result<&'a std::sync::Arc<Topic>, ResponseError> {
    topic_name::check(name).map_err(|refusal| refusal.error())?;
    broker.cluster.topic(catalog, TopicRef::Name(name))
}

fn describe(broker: &Broker, topic: &Topic) -> MetadataResponseTopic {
    let partitions = (0..)
        .zip(&topic.partitions)
        .map(|(index, placement)| partition(broker, topic, index, placement));
    MetadataResponseTopic::default()
        .with_name(Some(text(&topic.name)))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic_name::is_internal(&topic.name))
        .with_partitions(partitions.collect())
}

pub fn brokers<'a>(nodes: impl IntoIterator<Item = &'a NodeId>) -> Vec<BrokerId> {
    nodes.into_iter().map(|node| BrokerId(node.0)).collect()
}

/// While a partition moves, Kafka lists its target and then the replicas that are leaving.
pub fn replicas(placement: &Placement) -> Vec<NodeId> {
    let leaving = placement.replicas.iter().filter(|node| !placement.destination().contains(node));
    placement.destination().iter().chain(leaving).copied().collect()
}

fn partition(
    broker: &Broker,
    topic: &Topic,
    index: i32,
    placement: &Placement,
) -> MetadataResponsePartition {
    let (group, replicas) = if topic.id == OFFSETS_TOPIC_ID {
        let shard = RaftGroup::Shard(index as u16);
        (shard, replicas(broker.cluster.catalog().placement(shard).unwrap_or(placement)))
    } else {
        (RaftGroup::Partition(PartitionId { topic: topic.id, index }), replicas(placement))
    };
    let epoch = |term: Term| match group {
        RaftGroup::Shard(_) => broker.coordinators.offsets_topic_epoch(term),
        _ => term.0 as i32,
    };
    let answer = MetadataResponsePartition::default()
        .with_partition_index(index)
        .with_replica_nodes(brokers(&replicas))
        .with_offline_replicas(brokers(
            replicas.iter().filter(|id| broker.cluster.transport.live(**id).is_none()),
        ));
    if broker.cluster.config.read_only {
        return answer
            .with_leader_id(broker.cluster.id().0.into())
            .with_isr_nodes(brokers(&replicas));
    }
    match broker.cluster.transport.leader(group) {
        Some(leader) => answer
            .with_leader_id(leader.node.0.into())
            .with_leader_epoch(epoch(leader.term))
            .with_isr_nodes(brokers(replicas.iter().filter(|id| leader.in_sync.contains(id)))),
        None => answer
            .with_leader_id(BrokerId(-1))
            .with_error_code(ResponseError::LeaderNotAvailable.code()),
    }
}

pub async fn describe_topic_partitions(
    broker: &Broker,
    _: &Caller,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let catalog = broker.cluster.catalog();
    let names: BTreeSet<&str> = match request.topics.is_empty() {
        true => catalog.listed_topics().map(|topic| topic.name.as_str()).collect(),
        false => request.topics.iter().map(|topic| topic.name.as_str()).collect(),
    };
    let (from_name, from_index) =
        request.cursor.as_ref().map_or(("", 0), |it| (it.topic_name.as_str(), it.partition_index));
    let mut room = (request.response_partition_limit.max(1) as usize).min(PAGE_PARTITIONS_MAX);
    let mut response = DescribeTopicPartitionsResponse::default();
    for &name in names.range(from_name..) {
        let mut answer = DescribeTopicPartitionsResponseTopic::default()
            .with_name(Some(text(name)))
            .with_is_internal(topic_name::is_internal(name))
            .with_topic_authorized_operations(TOPIC_OPERATIONS);
        match by_name(broker, &catalog, name) {
            Err(error) => answer.error_code = error.code(),
            Ok(topic) => {
                let skipped = if name == from_name { from_index.max(0) as usize } else { 0 };
                let mut rest = (0..).zip(&topic.partitions).skip(skipped);
                let page = rest
                    .by_ref()
                    .take(room)
                    .map(|(index, placement)| paged(partition(broker, topic, index, placement)));
                (answer.topic_id, answer.partitions) = (topic.id.0, page.collect());
                room -= answer.partitions.len();
                response.next_cursor = rest.next().map(|(index, _)| {
                    Cursor::default().with_topic_name(text(name)).with_partition_index(index)
                });
            }
        }
        if response.next_cursor.is_none() || !answer.partitions.is_empty() {
            response.topics.push(answer);
        }
        if response.next_cursor.is_some() {
            break;
        }
    }
    response
}

fn paged(partition: MetadataResponsePartition) -> DescribeTopicPartitionsResponsePartition {
    DescribeTopicPartitionsResponsePartition::default()
        .with_partition_index(partition.partition_index)
        .with_leader_id(partition.leader_id)
        .with_leader_epoch(partition.leader_epoch)
        .with_replica_nodes(partition.replica_nodes)
        .with_isr_nodes(partition.isr_nodes)
        .with_offline_replicas(partition.offline_replicas)
        .with_eligible_leader_replicas(Some(Vec::new()))
        .with_last_known_elr(Some(Vec::new()))
}
