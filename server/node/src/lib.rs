//! One Esker node: its configuration, its start and its stop.
//!
//! This is the only crate that sees every part of the server. It builds each part from the ones
//! below it, and knows nothing of flags or terminals.

mod config;
mod listeners;
mod parts;
mod start;

pub use config::{Config, Limits};
pub use esker_archive::read_public_catalog;
pub use esker_cluster::{Host, NodeError, format_duration};
pub use esker_coordination::Destination;
pub use esker_kafka::Endpoint;
pub use esker_monitor::{CanaryConfig, diagnose};
pub use esker_replicas::{Recovered, RestoreOptions, Restored, restore};
pub use esker_security::{AUDIT_TARGET, SecurityConfig};
pub use start::{Addresses, serve};
