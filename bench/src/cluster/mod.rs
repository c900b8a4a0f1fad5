//! Three nodes. Replicated throughput is measured as it is on one.

pub mod elections;
pub mod failover;
pub mod idle;
pub mod replica;
pub mod restart;

const NODES: usize = 3;
