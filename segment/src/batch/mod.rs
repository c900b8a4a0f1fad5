//! Kafka's v2 record batch, read and checked where it lies.

mod admit;
mod builder;
mod compression;
mod control;
mod header;
mod invalid;
mod recompress;
mod records;
#[cfg(test)]
mod tests;
mod thin;
mod varint;

pub use admit::{Rules, admit};
pub use builder::Builder;
pub use compression::{Compression, Levels};
pub use control::{end_marker, gist, is_abort};
pub use header::{BatchError, Batches, HEADER_BYTES, Header, reseal, stamp, verify};
pub use invalid::InvalidBatch;
pub use recompress::Recompression;
pub use records::{
    INFLATED_BYTES_MAX, Record, RecordHeaders, Records, first_at_or_after, largest_timestamp,
};
pub use thin::{excerpt, filler, retain};
