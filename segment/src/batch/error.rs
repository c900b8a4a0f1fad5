//! Why a batch is refused.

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
    #[error("the timestamp {timestamp_ms} is outside the allowed {} to {latest_ms}", earliest_ms.max(&0))]
    Timestamp { timestamp_ms: i64, earliest_ms: i64, latest_ms: i64 },
    /// UNSUPPORTED_COMPRESSION_TYPE.
    #[error("compression type {0} is not supported")]
    UnsupportedCompression(i16),
}
