//! Starts the real servers that end-to-end tests and benchmarks run against: Esker, MinIO and
//! Apache Kafka.
//!
//! Each server has its own ports and directory, so any number can run at once, from any number of
//! processes. Dropping one kills it and removes its files. Whatever goes wrong is a panic, and a
//! server that is dropped by a panic shows the end of its log. Nothing is ever skipped: a missing
//! tool is a failure that names `tests/install`.

mod authority;
mod deployment;
mod esker;
mod files;
pub mod http;
mod issuer;
mod kafka;
mod minio;
mod minio_admin;
mod peer_proxy;
mod port;
mod process;
mod seaweed;
mod store_proxy;
mod text;
pub mod tools;
mod wait;

pub use authority::Authority;
pub use deployment::{Deployment, Shape};
pub use esker::Esker;
pub use files::{Snapshot, files_under, flip_bit, largest_file};
pub use issuer::Issuer;
pub use kafka::{Kafka, KafkaOptions};
pub use minio::Minio;
pub use peer_proxy::PeerProxy;
pub use port::Port;
pub use process::Process;
pub use seaweed::Seaweed;
pub use store_proxy::{StoreFault, StoreProxy, StoreRequest};
pub use text::assert_has;
pub use wait::{WAIT_LIMIT, eventually};
