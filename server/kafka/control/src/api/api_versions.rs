//! ApiVersions. Only what is served is advertised.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};

pub fn handle(version: i16, request: &ApiVersionsRequest) -> ApiVersionsResponse {
    let is_word = |text: &str| {
        let inner = |letter: char| letter == '-' || letter == '.';
        let letters = text.chars().all(|letter| letter.is_ascii_alphanumeric() || inner(letter));
        letters && !text.is_empty() && text.trim_matches(inner) == text
    };
    match version < 3
        || is_word(&request.client_software_name) && is_word(&request.client_software_version)
    {
        true => esker_protocol::api_versions(),
        false => {
            ApiVersionsResponse::default().with_error_code(ResponseError::InvalidRequest.code())
        }
    }
}
