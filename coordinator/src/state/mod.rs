//! What a shard replicates, and how each change is applied to it. These types are stored formats.

pub(crate) mod change;
pub(crate) mod consumer;
pub(crate) mod generation;
pub(crate) mod offsets;
pub(crate) mod offsets_log;
pub(crate) mod queue;
pub(crate) mod queue_answers;
pub(crate) mod shard;
pub(crate) mod stored_group;
mod touched;
pub(crate) mod transaction;
