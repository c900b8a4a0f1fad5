//! Why a frame cannot be read or written.

use kafka_protocol::messages::ApiKey;

/// Unless there is a [`ProtocolError::reply`], the remedy is to close the connection.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("the message is cut short")]
    Short,
    #[error("the message is malformed: {0}")]
    Malformed(String),
    #[error("the request has more than the limit of {elements_max} elements")]
    TooManyElements { elements_max: usize },
    #[error("API key {0} is not served")]
    UnsupportedApi(i16),
    #[error("version {version} of {key:?} is not served")]
    UnsupportedVersion { key: ApiKey, version: i16, correlation_id: i32 },
    #[error("the message cannot be encoded: {0}")]
    Unencodable(String),
}

impl ProtocolError {
    pub(crate) fn malformed(reason: impl ToString) -> ProtocolError {
        ProtocolError::Malformed(reason.to_string())
    }

    pub(crate) fn unencodable(reason: impl ToString) -> ProtocolError {
        ProtocolError::Unencodable(reason.to_string())
    }
}

impl From<bytes::TryGetError> for ProtocolError {
    fn from(_: bytes::TryGetError) -> ProtocolError {
        ProtocolError::Short
    }
}
