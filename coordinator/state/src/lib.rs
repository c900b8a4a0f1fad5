//! What a shard replicates, and how each change is applied to it. These types are stored formats.

pub mod change;
pub mod commits;
pub mod consumer;
pub mod generation;
pub mod offsets;
pub mod offsets_log;
pub mod queue;
pub mod queue_answers;
pub mod set_aside;
pub mod shard;
pub mod stored_group;
mod touched;
pub mod transaction;

use kafka_protocol::ResponseError;

pub fn require(condition: bool, otherwise: ResponseError) -> Result<(), ResponseError> {
    if condition { Ok(()) } else { Err(otherwise) }
}
