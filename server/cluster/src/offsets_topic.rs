//! Keeps catalog commands away from `__consumer_offsets`, which the catalog does not hold.

use esker_coordinator::{OFFSETS_TOPIC, OFFSETS_TOPIC_ID, ReadableTopics};
use esker_metadata::catalog::Command;
use kafka_protocol::ResponseError;

use crate::api_error::ApiError;
use crate::cluster::Cluster;

impl Cluster {
    /// Refuses a command that would create, change or delete `__consumer_offsets`.
    pub fn protect_offsets_topic(&self, command: &Command) -> Result<(), ApiError> {
        match command {
            Command::CreateTopic { name, .. } | Command::RecoverTopic { name, .. }
                if name == OFFSETS_TOPIC && self.catalog().offsets_topic().is_some() =>
            {
                let message = format!("Topic '{OFFSETS_TOPIC}' already exists.");
                Err(ApiError::new(ResponseError::TopicAlreadyExists, message))
            }
            Command::DeleteTopic(topic)
            | Command::AddPartitions { topic, .. }
            | Command::AlterSettings { topic, .. }
                if *topic == OFFSETS_TOPIC_ID =>
            {
                let message = format!("{OFFSETS_TOPIC} is an internal topic, and is read-only.");
                Err(ApiError::new(ResponseError::InvalidTopicException, message))
            }
            _ => Ok(()),
        }
    }
}
