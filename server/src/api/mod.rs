//! Kafka's APIs, a file for each or for a few that belong together.

mod acls;
mod api_versions;
mod changes;
mod configs;
mod create_topics;
mod delete_records;
mod delete_topics;
mod describe_cluster;
mod describe_log_dirs;
mod describe_producers;
mod dispatch;
mod elect_leaders;
mod fetch;
mod find_coordinator;
mod groups;
mod guard;
mod init_producer_id;
mod list_config_resources;
mod list_offsets;
mod metadata;
mod operator;
mod produce;
mod quotas;
mod reassignments;
mod sasl;
mod session;
mod share;
mod topics;
mod transactions;
mod users;

use esker_coordinator::Refusal;
use esker_host::network::Chunk;
use esker_protocol::Responder;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::{Encodable, StrBytes};

pub use dispatch::{Breach, begin, is_produce};
pub use operator::{cluster_status, preview_retention, tier_row};
pub use produce::{append, check as check_batch};
pub use session::{Caller, Session};
pub use share::sessions::Sessions as ShareSessions;

use crate::cluster::Failure;

/// The bytes to send, or `None` to close the connection.
pub type Reply = BoxFuture<'static, Option<Vec<Chunk>>>;

/// An error code, with the sentence that goes with it where the API has room for one.
#[derive(Clone, Debug)]
pub struct Problem {
    pub error: ResponseError,
    pub message: Option<String>,
}

impl Problem {
    pub fn new(error: ResponseError, message: impl ToString) -> Problem {
        Problem { error, message: Some(message.to_string()) }
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.message {
            Some(message) => message.fmt(formatter),
            None => self.error.fmt(formatter),
        }
    }
}

impl From<ResponseError> for Problem {
    fn from(error: ResponseError) -> Problem {
        Problem { error, message: None }
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Problem {
        Problem::new(failure.error(), failure)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Problem {
        Failure::from(refusal).into()
    }
}

/// The error code and message of a response.
fn verdict<T>(result: &Result<T, Problem>) -> (i16, Option<StrBytes>) {
    match result {
        Ok(_) => (0, None),
        Err(Problem { error, message }) => (error.code(), message.as_deref().map(text)),
    }
}

fn text<T: From<StrBytes>>(string: &str) -> T {
    StrBytes::from_string(string.to_owned()).into()
}

fn encode(responder: Responder, response: &impl Encodable) -> Option<Vec<Chunk>> {
    let encoded = responder.encode(response);
    let logged =
        encoded.inspect_err(|error| tracing::error!(api = ?responder.key, "no answer: {error}"));
    Some(vec![Chunk::Memory(logged.ok()?)])
}
