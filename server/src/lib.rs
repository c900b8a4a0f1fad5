//! One Esker node. It wires the other crates together, and knows nothing of flags or terminals.
//!
//! | Module | Job |
//! |---|---|
//! | `start`, `identity`, `restore` | how a node comes to be, and how it stops |
//! | `cluster` | the catalog's Raft group, joining, and calls between nodes |
//! | `clock` | the time, checked against other clocks |
//! | `replicas` | keeps this node's replicas in step with the catalog |
//! | `partition`, `shard` | one replica of a partition, and one of the consumer groups' shards |
//! | `transactions` | what a transaction's coordinator and its participants say to each other |
//! | `queues`, `reach` | work queues, and any node's way to a partition's leader |
//! | `repair` | finds damage on the disk, and makes it good |
//! | `rollback` | notices a disk that has gone back to an older state |
//! | `archive` | the node's use of the bucket |
//! | `access` | who a client is, what it may do, and how fast |
//! | `monitor`, `metrics` | lag, the canary, and the node's health |
//! | `connection`, `memory`, `api`, `http` | what clients and operators talk to |

mod access;
mod alternating_files;
mod api;
mod archive;
mod clock;
mod cluster;
mod config;
mod connection;
mod error;
mod http;
mod identity;
mod memory;
mod metrics;
mod monitor;
mod node;
mod partition;
mod queues;
mod reach;
mod repair;
mod replicas;
mod restore;
mod rollback;
mod shard;
mod space;
mod start;
mod transactions;
mod upkeep;

pub use access::{AUDIT_TARGET, Security};
pub use config::{Config, Endpoint, Host, Limits};
pub use error::Error;
pub use monitor::canary::Canary;
pub use monitor::{diagnose, span};
pub use queues::Destination;
pub use restore::{Recovered, RestoreOptions, Restored, restore};
pub use start::{Addresses, serve};
