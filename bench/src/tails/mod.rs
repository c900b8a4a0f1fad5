//! Tail objects, which keep the bucket within seconds of a node: what they save, and what they cost.

pub mod loss;
pub mod produce;
pub mod requests;
pub mod restore;
pub mod store_counters;

/// Keeps a topic's records out of fragments for longer than any run takes.
const NO_FRAGMENTS: &str = "fragment.ms=3600000";
