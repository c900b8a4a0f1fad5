//! A node's counters at one moment.

use tokio::time::Instant;

/// Every figure except the headroom only ever rises.
#[derive(Clone, Copy)]
pub struct Sample {
    pub(crate) at: Instant,
    pub(crate) headroom_bytes: u64,
    pub(crate) in_bytes: u64,
    pub(crate) out_bytes: u64,
    pub(crate) elections: u64,
    pub(crate) syncs: u64,
    pub(crate) sync_micros: u64,
    pub(crate) store_requests: u64,
    pub(crate) store_errors: u64,
    pub(crate) cache_hits: u64,
    pub(crate) cache_misses: u64,
}
