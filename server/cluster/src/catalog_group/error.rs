//! Why a command to the catalog failed.

use esker_metadata::CatalogError;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::api_error::ApiError;

/// Why a command had no effect, or may not have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum CommandError {
    #[error(transparent)]
    Refused(#[from] CatalogError),
    #[error("The catalog has no leader. A majority of its voters must be up.")]
    NoLeader,
    #[error("The catalog's leader changed, so the change may or may not have been made.")]
    Unknown,
}

impl CommandError {
    pub fn error(&self) -> ResponseError {
        match self {
            CommandError::Refused(refusal) => refusal.error(),
            CommandError::NoLeader => ResponseError::NotController,
            CommandError::Unknown => ResponseError::RequestTimedOut,
        }
    }
}

impl From<CommandError> for ApiError {
    fn from(failure: CommandError) -> ApiError {
        ApiError::new(failure.error(), failure)
    }
}
