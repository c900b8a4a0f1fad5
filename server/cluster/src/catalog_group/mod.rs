//! The catalog's Raft group. Every node has a replica of it, and up to five of them vote.

pub mod error;
pub mod machine;
pub mod opening;
pub mod proposer;
pub mod replica;
