//! Runs the coordinators of consumer groups, transactions and queues. `esker_coordinator` makes their
//! decisions, and this crate gives it a Raft log, a clock and a network.
//!
//! | Module | Job |
//! |---|---|
//! | `shard`, `coordinators` | one replica of a shard, and all of them on this node |
//! | `driver` | runs a shard's coordinator while this node leads the shard |
//! | `offsets_topic` | serves a shard as a partition of `__consumer_offsets` |
//! | `transactions` | what a transaction's coordinator and its participants say to each other |
//! | `queues` | delivery, dead letters, webhooks and admin commands |
//! | `rewind` | moves groups and queues back to the end of a partition that restarts |
//! | `maintenance_trigger`, `push_allow` | when a shard's queues need maintenance, and the destinations that webhooks may have |
//! | `publish`, `shard_document`, `shard_tail`, `producer_ids` | the shards' copies in the bucket, and this node's block of producer ids |

mod coordinators;
mod driver;
mod maintenance_trigger;
mod offsets_topic;
mod producer_ids;
mod publish;
mod push_allow;
pub mod queues;
mod rewind;
mod shard;
mod shard_document;
mod shard_tail;
mod start;
pub mod transactions;

pub use coordinators::{CoordinatorConfig, Coordinators};
pub use offsets_topic::OffsetsLeader;
pub use publish::PublishShard;
pub use push_allow::Destination;
pub use shard::{Replicated, Requester, Shard, ShardSnapshot, shard_for};
pub use shard_tail::ShardHistory;
