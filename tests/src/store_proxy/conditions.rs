//! The faults and delays that the proxy can inject.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StoreFault {
    #[default]
    None,
    /// Resets every connection, old or new. No request is recorded.
    Down,
    /// Takes a request and never answers it, not even once the fault is over.
    Hang,
    /// Answers 503 `SlowDown`.
    Throttle,
    /// Lets the store carry out a request, and closes the connection in place of the reply.
    LoseReplies,
    /// Buffers each fragment upload, and forwards it only when the fault is over, even if its
    /// sender is gone by then. Other requests go through.
    HoldFragments,
    /// The same for the uploads of roots.
    HoldRoots,
    /// Answers each upload of a fragment or a tail object itself, and discards the data, so that the
    /// store uses no resources.
    SwallowRecords,
    /// Answers a create-only write with success where the store refuses it.
    IgnoreCreateOnly,
    /// Resets a connection at the request after a refused create-only write, as MinIO may.
    ResetAfterRefusal,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub fault: StoreFault,
    pub first_byte: Duration,
    pub bytes_per_second: Option<u64>,
}
