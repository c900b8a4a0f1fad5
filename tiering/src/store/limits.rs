//! Limits on the size and duration of requests.

use std::time::Duration;

/// The most keys that one S3 delete request accepts.
pub const DELETE_KEYS_MAX: usize = 1000;

/// The most keys that a sweep or a listing reports.
pub const REPORTED_KEYS_MAX: usize = 100_000;

/// The largest root or owner object that is read. A larger cluster-state document is written in parts.
pub const DOCUMENT_BYTES_MAX: u64 = 256 << 20;

/// A request's deadline is this long, plus the time to move its bytes at `BYTES_PER_SECOND_MIN`.
pub const REQUEST_TIME_MAX: Duration = Duration::from_secs(15);

pub const BYTES_PER_SECOND_MIN: u64 = 256 << 10;
