//! One node.

pub mod growth;
pub mod start;
pub mod throughput;
pub mod tiering;
