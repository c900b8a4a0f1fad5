//! The error that a client is answered with, over Kafka or HTTP.

use esker_metadata::CatalogError;
use esker_segment::batch::RecordFault;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

/// One of Kafka's error codes, with the sentence that goes with it where the API has room for one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Encoded", from = "Encoded")]
pub struct ApiError {
    pub error: ResponseError,
    pub message: Option<String>,
    /// For a refused batch, the index and the fault of each invalid record. They are not sent to
    /// other nodes.
    pub invalid_records: Vec<(i32, RecordFault)>,
}

impl ApiError {
    pub fn new(error: ResponseError, message: impl ToString) -> ApiError {
        ApiError { message: Some(message.to_string()), ..error.into() }
    }
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.message {
            Some(message) => message.fmt(formatter),
            None => self.error.fmt(formatter),
        }
    }
}

impl From<ResponseError> for ApiError {
    fn from(error: ResponseError) -> ApiError {
        ApiError { error, message: None, invalid_records: Vec::new() }
    }
}

impl From<CatalogError> for ApiError {
    fn from(refusal: CatalogError) -> ApiError {
        ApiError::new(refusal.error(), refusal)
    }
}

/// The form in which the error travels between nodes.
type Encoded = (i16, Option<String>);

impl From<ApiError> for Encoded {
    fn from(ApiError { error, message, .. }: ApiError) -> Encoded {
        (error.code(), message)
    }
}

impl From<Encoded> for ApiError {
    fn from((code, message): Encoded) -> ApiError {
        let error = ResponseError::try_from_code(code).unwrap_or(ResponseError::RequestTimedOut);
        ApiError { message, ..error.into() }
    }
}
