//! A shard's partition of `__consumer_offsets`, which shows the shard's groups as Kafka's records.

mod encoding;
mod partition;
pub(crate) mod stamper;

pub use partition::{OffsetsPartition, Record};
