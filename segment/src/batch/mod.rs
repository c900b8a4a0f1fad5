//! Kafka's v2 record batch, read and checked where it lies.

mod admit;
mod builder;
mod compression;
mod control;
mod error;
mod filter;
mod header;
mod inflate;
mod recompress;
mod records;
#[cfg(test)]
mod tests;
mod varint;

pub use admit::{Rules, admit};
pub use builder::Builder;
pub use compression::{Compression, Levels};
pub use control::{
    abort_in_place_of, commit_id, commit_marker, end_marker, is_abort, named_commit, part_to_apply,
};
pub use error::{BatchError, InvalidBatch, InvalidRecords, RecordFault};
pub use filter::{filler, filter_uncompressed, retain, without_empty_batches, without_transaction};
pub use header::{Batches, HEADER_BYTES, Header, reseal, stamp, verify};
pub use inflate::{Inflation, with_inflation_limit};
pub use recompress::Recompression;
pub use records::{
    INFLATED_BYTES_MAX, Record, RecordHeaders, Records, first_at_or_after, largest_timestamp,
};
