//! Kafka's wire protocol, between a socket's frames and the `kafka-protocol` crate's messages.
//!
//! No request can panic the server or make it allocate past a bound that the caller names, and a
//! Fetch response never copies its records. Nothing here does I/O.

mod client;
pub mod consumer;
mod describe_configs;
mod error;
pub mod fetch;
mod message;
mod repeats;
mod request;
mod response;
mod served;
mod shape;
mod share;
mod wire;

pub use client::{decode_response, encode_request};
pub use describe_configs::DescribeConfigsWriter;
pub use error::ProtocolError;
pub use repeats::{TopicEntry, drop_repeats};
pub use request::Request;
pub use response::Responder;
pub use served::{SERVED, Served, api_versions};
