//! What the layer above tells a replica to do.

use std::time::Duration;

use crate::ReplicaId;

/// How a replica writes its log.
#[derive(Clone, Copy, Debug)]
pub struct WritePolicy {
    pub segment_bytes: u64,
    /// Count a batch as stored once it is in the page cache.
    pub write_caching: bool,
    pub flush_limits: FlushLimits,
}

/// The limits at which a replica with write caching syncs anyway.
#[derive(Clone, Copy, Debug)]
pub struct FlushLimits {
    /// An append that makes this many records unsynced is synced before it counts as stored.
    pub records: u64,
    /// The longest that a record waits for its sync to begin.
    pub delay: Duration,
}

impl FlushLimits {
    pub const NONE: FlushLimits = FlushLimits { records: u64::MAX, delay: Duration::MAX };
}

/// The members that a Raft group should have. Its leader works towards them, one safe step at a
/// time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TargetMembership {
    /// The first is the preferred leader.
    pub voters: Vec<ReplicaId>,
    /// One of the voters, which leads only until another voter can take over.
    pub third_voter: Option<ReplicaId>,
    pub learners: Vec<ReplicaId>,
    /// This target may be out of date, so it is used only to rank candidates, and never to change
    /// members.
    pub provisional: bool,
}
