//! Why a batch is refused.

use std::fmt;

/// Why bytes are not a batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the batch is cut short")]
    Short,
    #[error("the batch has magic {0}, and only magic 2 is supported")]
    Magic(u8),
    #[error("the batch's CRC is wrong")]
    Checksum,
}

/// One variant for each error code that Kafka gives to a bad batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidBatch {
    /// CORRUPT_MESSAGE: damaged on its way, so sending it again may work.
    #[error(transparent)]
    Corrupt(#[from] BatchError),
    /// INVALID_RECORD: it arrived as it was made, and was made wrongly.
    #[error("{0}")]
    InvalidRecord(&'static str),
    /// MESSAGE_TOO_LARGE.
    #[error(
        "the batch {} more than the limit of {size_bytes_max} bytes",
        if *inflated { "inflates to" } else { "is" }
    )]
    TooLarge { size_bytes_max: usize, inflated: bool },
    /// MESSAGE_TOO_LARGE too.
    #[error("in the topic's compression.type, the batch is more than {size_bytes_max} bytes")]
    TooLargeRecompressed { size_bytes_max: usize },
    /// INVALID_TIMESTAMP.
    #[error("only the broker may stamp a batch with its log append time")]
    StampedByProducer,
    /// INVALID_TIMESTAMP if that is the fault of any of the records, or else INVALID_RECORD.
    #[error(transparent)]
    Records(InvalidRecords),
    /// UNSUPPORTED_COMPRESSION_TYPE.
    #[error("compression type {0} is not supported")]
    UnsupportedCompression(i16),
}

/// Why a topic refuses one record of a well-formed batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordFault {
    #[error("a record for a compacted topic needs a key")]
    NoKey,
    #[error("the timestamp {timestamp_ms} is outside the allowed {} to {latest_ms}", earliest_ms.max(&0))]
    Timestamp { timestamp_ms: i64, earliest_ms: i64, latest_ms: i64 },
}

/// The records for which a batch is refused.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InvalidRecords {
    /// The first of them, each with its index in the batch.
    pub listed: Vec<(i32, RecordFault)>,
    pub count: usize,
    pub has_bad_timestamp: bool,
}

impl InvalidRecords {
    const LISTED_MAX: usize = 10_000;

    pub(super) fn push(&mut self, index: i32, fault: RecordFault) {
        self.count += 1;
        self.has_bad_timestamp |= matches!(fault, RecordFault::Timestamp { .. });
        if self.listed.len() < Self::LISTED_MAX {
            self.listed.push((index, fault));
        }
    }
}

impl fmt::Display for InvalidRecords {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((_, first)) = self.listed.first() else { return Ok(()) };
        match self.count {
            1 => write!(formatter, "{first}"),
            count => write!(formatter, "{first}; {count} of the batch's records are invalid"),
        }
    }
}

impl std::error::Error for InvalidRecords {}
