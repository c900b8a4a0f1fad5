//! Why the catalog turned a command down.

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

/// The error for a command that was refused and changed nothing. The message is for the command's
/// sender.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct CatalogError {
    pub reason: CatalogErrorKind,
    pub message: String,
}

/// The kinds of error, one for each Kafka error that they become.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatalogErrorKind {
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
    DeletionDisabled,
}

impl CatalogErrorKind {
    pub fn because(self, message: impl Into<String>) -> CatalogError {
        CatalogError { reason: self, message: message.into() }
    }
}

impl CatalogError {
    pub fn error(&self) -> ResponseError {
        match self.reason {
            CatalogErrorKind::NotFounded => ResponseError::NotController,
            CatalogErrorKind::OtherCluster => ResponseError::InconsistentClusterId,
            CatalogErrorKind::InvalidRequest => ResponseError::InvalidRequest,
            CatalogErrorKind::InvalidTopic => ResponseError::InvalidTopicException,
            CatalogErrorKind::TopicExists => ResponseError::TopicAlreadyExists,
            CatalogErrorKind::UnknownTopic => ResponseError::UnknownTopicOrPartition,
            CatalogErrorKind::UnknownNode => ResponseError::BrokerIdNotRegistered,
            CatalogErrorKind::InvalidPartitions => ResponseError::InvalidPartitions,
            CatalogErrorKind::InvalidReplicationFactor => ResponseError::InvalidReplicationFactor,
            CatalogErrorKind::InvalidAssignment => ResponseError::InvalidReplicaAssignment,
            CatalogErrorKind::InvalidSetting => ResponseError::InvalidConfig,
            CatalogErrorKind::NoReassignment => ResponseError::NoReassignmentInProgress,
            CatalogErrorKind::Limit => ResponseError::PolicyViolation,
            CatalogErrorKind::DeletionDisabled => ResponseError::TopicDeletionDisabled,
        }
    }
}

pub(crate) fn invalid_setting(message: String) -> CatalogError {
    CatalogErrorKind::InvalidSetting.because(message)
}
