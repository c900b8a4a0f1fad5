//! Why an operation failed.

use esker_cluster::ApiError;
use kafka_protocol::ResponseError;

/// Why an operation failed, and whether asking again may help.
pub struct OperationError {
    pub(crate) message: String,
    pub(crate) retry: bool,
}

impl OperationError {
    pub fn permanent(message: impl ToString) -> OperationError {
        OperationError { message: message.to_string(), retry: false }
    }

    pub fn retriable(message: impl ToString) -> OperationError {
        OperationError { message: message.to_string(), retry: true }
    }
}

impl From<ApiError> for OperationError {
    fn from(ApiError { error, message, .. }: ApiError) -> OperationError {
        OperationError {
            message: message.unwrap_or_else(|| error.to_string()),
            retry: error.is_retriable(),
        }
    }
}

impl From<esker_tiering::Error> for OperationError {
    fn from(error: esker_tiering::Error) -> OperationError {
        use esker_tiering::Error::{Stopped, Unavailable};
        OperationError {
            retry: matches!(error, Stopped | Unavailable(_)),
            message: error.to_string(),
        }
    }
}

impl From<ResponseError> for OperationError {
    fn from(error: ResponseError) -> OperationError {
        ApiError::from(error).into()
    }
}
