//! An HTTP error: a status, and JSON with a word for programs and a sentence for people.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use esker_cluster::ApiError;
use kafka_protocol::ResponseError;
use serde::Serialize;

const CODES: &[&str] = &[
    "invalid_request",
    "unauthenticated",
    "forbidden",
    "not_found",
    "conflict",
    "too_large",
    "too_slow",
    "throttled",
    "too_many_logins",
    "unavailable",
];

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Error"))]
pub struct HttpError {
    #[serde(skip)]
    pub status: StatusCode,
    /// A word for programs.
    #[serde(rename = "error")]
    #[cfg_attr(test, schemars(extend("enum" = CODES)))]
    pub code: String,
    /// A sentence for people.
    pub message: String,
}

impl HttpError {
    pub fn new(status: StatusCode, code: &str, message: impl ToString) -> HttpError {
        debug_assert!(CODES.contains(&code), "{code} is missing from the published codes");
        HttpError { status, code: code.to_owned(), message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> HttpError {
        HttpError::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }
}

impl From<ApiError> for HttpError {
    fn from(problem: ApiError) -> HttpError {
        use ResponseError::*;
        let (status, code) = match problem.error {
            TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed => {
                (StatusCode::FORBIDDEN, "forbidden")
            }
            ResourceNotFound | GroupIdNotFound | UnknownTopicOrPartition => {
                (StatusCode::NOT_FOUND, "not_found")
            }
            NonEmptyGroup | PolicyViolation => (StatusCode::CONFLICT, "conflict"),
            MessageTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            ThrottlingQuotaExceeded => (StatusCode::TOO_MANY_REQUESTS, "throttled"),
            error if error.is_retriable() => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            _ => return HttpError::invalid(problem),
        };
        HttpError::new(status, code, problem)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let passes =
            [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status);
        (self.status, passes.then_some([(RETRY_AFTER, "1")]), Json(self)).into_response()
    }
}

pub fn unavailable(message: &str) -> HttpError {
    HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
}
