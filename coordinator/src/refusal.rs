//! Why the catalog turned a command down.

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

/// A command that changed nothing, with a sentence for whoever sent it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

/// Refusals, sorted by the Kafka error that they become.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// The cluster has no identity yet. Trying again helps.
    NotFounded,
    OtherCluster,
    InvalidRequest,
    InvalidTopic,
    TopicExists,
    UnknownTopic,
    UnknownNode,
    InvalidPartitions,
    InvalidReplicationFactor,
    InvalidAssignment,
    InvalidSetting,
    NoReassignment,
    Limit,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, message: message.into() }
    }
}

impl Refusal {
    pub fn error(&self) -> ResponseError {
        match self.reason {
            Reason::NotFounded => ResponseError::NotController,
            Reason::OtherCluster => ResponseError::InconsistentClusterId,
            Reason::InvalidRequest => ResponseError::InvalidRequest,
            Reason::InvalidTopic => ResponseError::InvalidTopicException,
            Reason::TopicExists => ResponseError::TopicAlreadyExists,
            Reason::UnknownTopic => ResponseError::UnknownTopicOrPartition,
            Reason::UnknownNode => ResponseError::BrokerIdNotRegistered,
            Reason::InvalidPartitions => ResponseError::InvalidPartitions,
            Reason::InvalidReplicationFactor => ResponseError::InvalidReplicationFactor,
            Reason::InvalidAssignment => ResponseError::InvalidReplicaAssignment,
            Reason::InvalidSetting => ResponseError::InvalidConfig,
            Reason::NoReassignment => ResponseError::NoReassignmentInProgress,
            Reason::Limit => ResponseError::PolicyViolation,
        }
    }
}
