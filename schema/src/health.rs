//! What a cluster says of itself and of its readers. HTTP and the [`operator`](crate::operator) request
//! carry the same JSON.

use serde::{Deserialize, Serialize};

use crate::operator::ClusterStatus;

/// From this [`Lag::retention_used`] on, unread records are in danger.
pub const RETENTION_WARNING: f64 = 0.75;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    pub cluster: ClusterStatus,
    /// Of the nodes that have answered.
    pub vitals: Vec<Vitals>,
    /// Without their histories and partitions.
    pub lags: Vec<Lag>,
    /// Whether the catalog and every shard of groups have leaders.
    pub has_coordinators: bool,
}

/// Counts, means and rates are of the last few minutes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vitals {
    pub node: i32,
    pub version: String,
    pub in_bytes_per_second: f64,
    pub out_bytes_per_second: f64,
    pub elections: u64,
    pub sync_ms: Option<f64>,
    pub disk_used_bytes: u64,
    /// Producers are refused.
    pub is_full: bool,
    /// What the logs could still take, if all that is uploaded left the disk.
    pub disk_headroom_bytes: u64,
    pub disk_full_in_ms: Option<i64>,
    pub damaged_replicas: u64,
    pub upload_pending_bytes: u64,
    /// How much longer than its topic's `fragment.ms` any record has waited.
    pub upload_overdue_ms: u64,
    pub upload_error: Option<String>,
    pub store_requests: u64,
    pub store_errors: u64,
    /// The key of the last object that the node found missing and wrote again, within a day.
    pub rewritten_object: Option<String>,
    pub cache_hits: u64,
    pub cache_misses: u64,
    /// How far its own clock is ahead of the agreed time. It is negative if it is behind.
    pub clock_skew_ms: i64,
    /// How many peers and stores it compares its clock with.
    pub other_clocks: u64,
    /// `None` if it is turned off.
    pub canary: Option<Canary>,
}

/// Of its last probes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Canary {
    /// The listener is secured, and it has no login.
    pub is_locked_out: bool,
    pub publish_ms: Option<f64>,
    /// From being sent to being read.
    pub delay_ms: Option<f64>,
    pub error: Option<String>,
    /// From being flushed to being read back.
    pub bucket_ms: Option<f64>,
    pub bucket_error: Option<String>,
}

/// How far a group or a queue is behind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lag {
    pub name: String,
    pub kind: Kind,
    pub records: i64,
    /// The age of the oldest of those.
    pub oldest_ms: Option<i64>,
    /// Records, over the last minute.
    pub in_per_second: Option<f64>,
    pub out_per_second: Option<f64>,
    pub outlook: Outlook,
    pub catch_up_ms: Option<i64>,
    /// At 1, retention deletes what it has not read.
    pub retention_used: f64,
    /// When `retention.ms` will, if it does not move.
    pub expires_in_ms: Option<i64>,
    /// Records that were deleted ahead of it.
    pub lost: i64,
    /// A queue's dead letters that have not been sent back or given up.
    pub dead: i64,
    pub problems: Vec<String>,
    pub partitions: Vec<PartitionLag>,
    /// Times, each with `records` as it was then.
    pub history: Vec<(i64, i64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::AsRefStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    #[default]
    Group,
    Queue,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    KeepingUp,
    CatchingUp,
    /// At these rates.
    Never,
    /// It has not been watched for long enough, or a partition has no leader.
    #[default]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionLag {
    pub topic: String,
    pub partition: i32,
    pub position: i64,
    pub records: i64,
    pub oldest_ms: Option<i64>,
}
