//! The JSON that is Esker's own: records, queues, health and an operator's requests. The commands, the
//! HTTP routes and the console all speak it, so a field's name is a promise. Nothing here does I/O.
//!
//! The feature `schema` gives a JSON schema to each type that HTTP carries. The doc comments of
//! those types are published in `/v1/openapi.json`.

mod cluster;
pub mod health;
pub mod json_line;
pub mod operator;
pub mod queue;
mod record;
#[cfg(feature = "schema")]
mod schema;
mod undo;

pub use record::{LOAD_IDS_FROM, MESSAGE_IDS_FROM, Record, partition_of};
