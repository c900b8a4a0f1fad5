//! What a broker says of the cluster, in plain types.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{BrokerId, MetadataResponse};

use crate::{Error, Result, check};

#[derive(Clone, Debug)]
pub struct Metadata {
    /// The live brokers' addresses, by id.
    pub brokers: BTreeMap<i32, String>,
    /// In order of name.
    pub topics: Vec<Topic>,
}

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: String,
    /// A topic that is made again gets a new id. Brokers before Kafka 2.8 give 0.
    pub id: u128,
    pub internal: bool,
    /// In order of index.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub index: i32,
    pub leader: Option<i32>,
    pub replicas: Vec<i32>,
    pub in_sync: Vec<i32>,
}

impl Topic {
    pub fn partition(&self, index: i32) -> Result<&Partition> {
        let found = usize::try_from(index).ok().and_then(|index| self.partitions.get(index));
        found.ok_or_else(|| Error::UnknownPartition { topic: self.name.clone(), partition: index })
    }

    pub fn indexes(&self) -> Vec<i32> {
        self.partitions.iter().map(|partition| partition.index).collect()
    }
}

impl TryFrom<MetadataResponse> for Metadata {
    type Error = Error;

    fn try_from(response: MetadataResponse) -> Result<Metadata> {
        let brokers = (response.brokers.iter())
            .map(|broker| (broker.node_id.0, address(&broker.host, broker.port)))
            .collect();
        let mut topics = response.topics.into_iter().map(topic).collect::<Result<Vec<_>>>()?;
        topics.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(Metadata { brokers, topics })
    }
}

fn topic(topic: MetadataResponseTopic) -> Result<Topic> {
    let name = topic.name.unwrap_or_default().to_string();
    if topic.error_code == ResponseError::UnknownTopicOrPartition.code() {
        return Err(Error::UnknownTopic(name));
    }
    check(topic.error_code, None)?;
    let ids = |brokers: &[BrokerId]| brokers.iter().map(|id| id.0).collect();
    let mut partitions: Vec<_> = (topic.partitions.iter())
        .map(|partition| Partition {
            index: partition.partition_index,
            leader: Some(partition.leader_id.0).filter(|&id| id >= 0),
            replicas: ids(&partition.replica_nodes),
            in_sync: ids(&partition.isr_nodes),
        })
        .collect();
    if partitions.is_empty() {
        return Err(ResponseError::LeaderNotAvailable.into());
    }
    partitions.sort_by_key(|partition| partition.index);
    Ok(Topic { name, id: topic.topic_id.as_u128(), internal: topic.is_internal, partitions })
}

pub(crate) fn address(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
