//! Kafka's v2 record batch, read and checked where it lies.

mod header;

pub use header::{BatchError, Batches, HEADER_BYTES, Header, stamp, verify};
