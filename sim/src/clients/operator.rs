//! What an operator does: topics, truncations, moves, and Esker's own operations.

use std::collections::BTreeMap;

use esker_api_types::operator::{ClusterStatus, Operation, Outcome};
use esker_client::text;
use esker_segment::batch::Builder;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, CreateTopicsRequest, DeleteRecordsRequest,
    DeleteTopicsRequest, ElectLeadersRequest,
};

use super::{Client, producer};
use crate::checker::Known;
use crate::clock::WallClock;
use crate::rng;
use crate::timeline::{Host, sleep};
use crate::topic::Topic;
use crate::trace::note;

const OPERATION_MS_MAX: u64 = 10_000;

impl Client {
    pub async fn create_topic(&mut self, topic: &Topic) -> Option<()> {
        self.dial_any().await?;
        if topic.inherits_settings {
            self.set_defaults(topic).await?;
        }
        let own = topic.settings().into_iter().filter(|_| !topic.inherits_settings);
        let settings = own.map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(&value)))
        });
        let new = CreatableTopic::default()
            .with_name(text(&topic.name))
            .with_num_partitions(topic.partitions)
            .with_replication_factor(topic.replicas)
            .with_configs(settings.collect());
        let code = self.call(CreateTopicsRequest::default().with_topics(vec![new])).await?.topics
            [0]
        .error_code;
        if code != ResponseError::TopicAlreadyExists.code() {
            self.check("CreateTopics", code)?;
        }
        note!("topic {} exists", topic.name);
        self.cluster.history.lock().topics.insert(topic.name.clone(), true);
        Some(())
    }

    /// Makes a topic, writes to it for a while, and perhaps deletes it.
    pub async fn use_scratch_topic(mut self, topic: Topic) -> Option<()> {
        self.create_topic(&topic).await?;
        for _ in 0..rng::in_range(0..=4) {
            let mut batch = Builder::new();
            batch.push(WallClock::true_ms(), None, Some(b"scratch"), &[]);
            self.dial_leader_of(&topic.name, 0).await;
            self.call(producer::request(&topic.name, 0, -1, batch.finish())).await;
            sleep(rng::spread(1000)).await;
        }
        rng::chance(80).then_some(())?;
        self.dial_any().await?;
        self.cluster.history.lock().topics.remove(&topic.name);
        let request = DeleteTopicsRequest::default().with_topic_names(vec![text(&topic.name)]);
        let code = self.call(request).await?.responses[0].error_code;
        self.check("DeleteTopics", code)?;
        note!("topic {} is deleted", topic.name);
        self.cluster.history.lock().topics.insert(topic.name, false).map(drop)
    }

    pub async fn truncate(mut self) -> Option<()> {
        self.dial_leader().await?;
        let ((topic, partition), before) = (self.partition(), self.log().known);
        let offset = rng::in_range(before.start as u64..=before.end as u64) as i64;
        let truncated = offset.max(self.log().truncated);
        self.log().truncated = truncated;
        note!("truncates {topic}-{partition} at {offset}");
        let cut =
            DeleteRecordsPartition::default().with_partition_index(partition).with_offset(offset);
        let cut = DeleteRecordsTopic::default().with_name(text(&topic)).with_partitions(vec![cut]);
        let response = self.call(DeleteRecordsRequest::default().with_topics(vec![cut])).await?;
        let answer = &response.topics[0].partitions[0];
        self.check("DeleteRecords", answer.error_code)?;
        self.log().earliest(Known { start: offset, ..before }, answer.low_watermark);
        Some(())
    }

    /// It may be refused, as when a node is draining.
    pub async fn reassign(mut self, replicas: Vec<Host>) -> Option<()> {
        self.dial_any().await?;
        let (topic, partition) = self.partition();
        note!("moves {topic}-{partition} to {replicas:?}");
        let replicas = replicas.into_iter().map(|host| i32::from(host).into()).collect();
        let moved = ReassignablePartition::default()
            .with_partition_index(partition)
            .with_replicas(Some(replicas));
        let moved =
            ReassignableTopic::default().with_name(text(&topic)).with_partitions(vec![moved]);
        self.call(AlterPartitionReassignmentsRequest::default().with_topics(vec![moved])).await?;
        self.call(ElectLeadersRequest::default().with_topic_partitions(None)).await.map(drop)
    }

    pub async fn flush(&mut self) -> Option<()> {
        self.dial_leader().await?;
        let ((topic, partition), before) = (self.partition(), self.log().known);
        let Outcome::Flushed { partitions } =
            self.operate(Operation::TierFlush { topic: Some(topic) }).await?
        else {
            return None;
        };
        partitions.iter().find(|it| it.partition == partition)?;
        let mut log = self.log();
        log.flushed = log.flushed.max(before.end);
        Some(())
    }

    pub async fn ask_any(&mut self, operation: Operation) -> Option<Outcome> {
        self.dial_any().await?;
        self.operate(operation).await
    }

    pub async fn ask(&mut self, host: Host, operation: Operation) -> Option<Outcome> {
        self.dial(host).await?;
        self.operate(operation).await
    }

    /// Succeeds if `host` sees a cluster of so many live nodes, with nothing to do.
    pub async fn is_stable(&mut self, host: Host, nodes: usize) -> Option<()> {
        let status = self.status(host).await?;
        let is_busy = status.leaderless + status.under_replicated + status.moving > 0;
        (!is_busy && status.nodes.len() == nodes && status.nodes.iter().all(|it| it.live))
            .then_some(())
    }

    /// Succeeds once `asked` no longer lists `host`.
    pub async fn remove(&mut self, asked: Host, host: Host) -> Option<()> {
        self.ask(asked, Operation::Remove { node: host.into() }).await;
        self.status(asked).await?.nodes.iter().all(|node| node.id != i32::from(host)).then_some(())
    }

    /// Each topic's id, by name, from the node that it last spoke to if it can.
    pub async fn topics(&mut self) -> Option<BTreeMap<String, String>> {
        if self.link.is_none() {
            self.dial_any().await?;
        }
        let topics = self.metadata(None).await?.topics.into_iter();
        topics.map(|topic| Some((topic.name?.to_string(), topic.topic_id.to_string()))).collect()
    }

    /// The ids of the deleted topics that can be recovered, by name.
    pub async fn deleted_topics(&mut self) -> Option<BTreeMap<String, String>> {
        match self.ask_any(Operation::DeletedTopics).await? {
            Outcome::DeletedTopics { topics } => {
                Some(topics.into_iter().map(|it| (it.topic, it.id)).collect())
            }
            _ => None,
        }
    }

    /// Succeeds once the client's partition has just these replicas, all in sync.
    pub async fn move_to(&mut self, replicas: &[Host]) -> Option<()> {
        self.cluster.client(self.log).reassign(replicas.to_vec()).await?;
        let (topic, index) = self.partition();
        self.dial_leader().await?;
        let metadata = self.metadata(Some(&topic)).await?;
        let partition =
            metadata.topics[0].partitions.iter().find(|it| it.partition_index == index)?;
        let hosts = partition.replica_nodes.iter().map(|id| id.0 as Host);
        (hosts.eq(replicas.iter().copied()) && partition.isr_nodes.len() == replicas.len())
            .then_some(())
    }

    /// Succeeds once the client's partition, which has lost its majority, has a leader.
    pub async fn restart_partition(&mut self) -> Option<()> {
        let (topic, index) = self.partition();
        let (partitions, confirmed_ends) = (vec![index], Vec::new());
        let restart =
            Operation::RestartPartitions { topic, partitions, dry_run: false, confirmed_ends };
        self.ask_any(restart).await?;
        self.link = None;
        self.produce_once().await
    }

    async fn status(&mut self, host: Host) -> Option<ClusterStatus> {
        match self.ask(host, Operation::ClusterStatus).await? {
            Outcome::ClusterStatus(status) => Some(status),
            _ => None,
        }
    }

    pub(super) async fn operate(&mut self, operation: Operation) -> Option<Outcome> {
        self.write(operation.encode(0)).await?;
        let outcome =
            Outcome::decode(&self.read(OPERATION_MS_MAX).await?).expect("an answer is malformed");
        note!("node {} answers {operation:?} with {outcome:?}", self.peer());
        (!matches!(outcome, Outcome::Error { .. })).then_some(outcome)
    }
}
