//! Three nodes, except in `five_nodes`. Replicated throughput is measured as it is on one.

pub mod dormant;
pub mod elections;
pub mod failover;
pub mod five_nodes;
pub mod full_disk;
pub mod idle;
pub mod latency;
pub mod many_partitions;
pub mod mixed;
pub mod replica;
pub mod restart;
pub mod shard;

pub const NODES: usize = 3;
