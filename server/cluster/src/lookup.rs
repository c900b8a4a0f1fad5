//! Finding the topic or partition that a request names.

use std::sync::Arc;

use esker_coordinator::{OFFSETS_TOPIC_ID, ReadableTopics};
use esker_metadata::catalog::{Catalog, Topic};
use esker_types::{PartitionId, TopicId};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use crate::cluster::Cluster;

/// How a request names a topic. Newer versions use ids.
#[derive(Clone, Copy, Hash)]
pub enum TopicRef<'a> {
    Name(&'a str),
    Id(Uuid),
}

impl<'a> TopicRef<'a> {
    pub fn either(is_by_id: bool, id: Uuid, name: &'a str) -> TopicRef<'a> {
        if is_by_id { TopicRef::Id(id) } else { TopicRef::Name(name) }
    }
}

impl Cluster {
    pub fn topic<'a>(
        &self,
        catalog: &'a Catalog,
        named: TopicRef,
    ) -> Result<&'a Arc<Topic>, ResponseError> {
        let (found, unknown) = match named {
            TopicRef::Name(name) => {
                (catalog.readable_by_name(name), ResponseError::UnknownTopicOrPartition)
            }
            TopicRef::Id(id) => {
                (catalog.readable_by_id(TopicId(id)), ResponseError::UnknownTopicId)
            }
        };
        // An old catalog can't say that there is no such topic.
        found.ok_or_else(|| {
            if self.is_current() { unknown } else { ResponseError::LeaderNotAvailable }
        })
    }

    /// Finds a partition that has a log of its own. Those of `__consumer_offsets` have none, and
    /// get the error that Kafka gives for a write to an internal topic.
    pub fn partition_id(
        &self,
        catalog: &Catalog,
        named: TopicRef,
        index: i32,
    ) -> Result<PartitionId, ResponseError> {
        let topic = self.topic(catalog, named).map_err(|error| match error {
            ResponseError::LeaderNotAvailable => ResponseError::NotLeaderOrFollower,
            error => error,
        })?;
        topic.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)?;
        if topic.id == OFFSETS_TOPIC_ID {
            return Err(ResponseError::InvalidTopicException);
        }
        Ok(PartitionId { topic: topic.id, index })
    }
}
