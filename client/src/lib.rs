//! A small Kafka client for Esker's commands, canary, tests and benchmarks.
//!
//! [`Connection`] sends any request to one broker. [`Client`] follows leaders and coordinators, and
//! retries until its retry timeout passes, so it survives a failover. [`Producer`] writes each
//! record once and in order, [`Consumer`] checks every CRC, and [`Member`] shares a group with
//! Java's consumers. Only the tier, cluster, queue and health operations need Esker: the rest is
//! plain Kafka.

mod access;
mod assignment;
mod batches;
mod client;
mod connection;
mod consumer;
mod credentials;
mod error;
mod fetched;
mod groups;
mod login;
mod member;
mod metadata;
mod operator;
mod producer;
mod queues;
mod retries;
mod settings;
mod topics;
mod undo;
mod wire;

use kafka_protocol::protocol::StrBytes;

pub use assignment::Assignment;
pub use client::Client;
pub use connection::{Connection, Reply};
pub use consumer::Consumer;
pub use credentials::{Credentials, Login, TokenSource};
pub use error::{Error, Result, check};
pub use esker_api_types::Record;
pub use fetched::Fetched;
pub use groups::{Group, GroupMember, Positions};
pub use member::Member;
pub use metadata::{Metadata, Partition, Topic};
pub use operator::Survey;
pub use producer::Producer;
pub use retries::Retries;
pub use settings::Setting;
pub use topics::{NewTopic, OffsetQuery};

/// An offset for each of some partitions of one topic.
pub type Offsets = std::collections::BTreeMap<i32, i64>;

/// Text as any of `kafka-protocol`'s string types.
pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}
