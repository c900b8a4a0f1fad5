//! The health of a cluster, and the lag of its groups and queues. HTTP and the
//! [`operator`](crate::operator) request carry the same JSON.

use serde::{Deserialize, Serialize};

use crate::cluster::ClusterStatus;

/// From this [`Lag::retention_used`] on, unread records are in danger.
pub const RETENTION_WARNING: f64 = 0.75;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    pub cluster: ClusterStatus,
    /// The measurements of each node that answered.
    pub vitals: Vec<Vitals>,
    /// The lag of each group and queue, without `history` and `partitions`.
    pub lags: Vec<Lag>,
    /// Whether the catalog and every shard of groups have leaders.
    pub has_coordinators: bool,
    /// The deleted, recoverable topics that have a partition without a leader.
    #[serde(default)]
    pub leaderless_deleted_topics: Vec<String>,
}

/// One node's measurements. Counts, means and rates cover the last few minutes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Vitals {
    pub node: i32,
    pub version: String,
    pub in_bytes_per_second: f64,
    pub out_bytes_per_second: f64,
    pub elections: u64,
    pub sync_ms: Option<f64>,
    pub disk_used_bytes: u64,
    /// The disk is full, so the node takes no new records.
    pub is_full: bool,
    /// How many of the partitions that the node leads refuse producers, because no majority of their
    /// replicas has room.
    #[serde(default)]
    pub partitions_without_room: u64,
    /// How many more bytes the logs could take, if all uploaded data were removed from the disk.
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
    /// How far the node's clock is ahead of the agreed time. The value is negative if the clock is
    /// behind.
    pub clock_skew_ms: i64,
    /// How many peers and stores the node compares its clock with.
    pub other_clocks: u64,
    /// Null if the canary is turned off.
    pub canary: Option<Canary>,
}

/// The results of a canary's latest probes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Canary {
    /// The listener requires a login, and the canary has none.
    pub is_locked_out: bool,
    pub publish_ms: Option<f64>,
    /// The time from sending a record to reading it.
    pub delay_ms: Option<f64>,
    pub error: Option<String>,
    /// The time from flushing a record to reading it back from the bucket.
    pub bucket_ms: Option<f64>,
    pub bucket_error: Option<String>,
}

/// How far a group or a queue is behind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Lag {
    pub name: String,
    pub kind: Kind,
    pub records: i64,
    /// The age of the oldest unread record.
    pub oldest_ms: Option<i64>,
    /// The rates are in records, over the last minute.
    pub in_per_second: Option<f64>,
    pub out_per_second: Option<f64>,
    pub outlook: Outlook,
    pub catch_up_ms: Option<i64>,
    /// When this reaches 1, retention starts to delete unread records.
    pub retention_used: f64,
    /// How soon `retention.ms` deletes unread records, if the reader does not advance.
    pub expires_in_ms: Option<i64>,
    /// How many records were deleted before they were read.
    pub lost: i64,
    /// A queue's dead letters that have not been sent back or given up.
    pub dead: i64,
    pub problems: Vec<String>,
    pub partitions: Vec<PartitionLag>,
    /// Times, each with `records` as it was then.
    pub history: Vec<(i64, i64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::AsRefStr)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    #[default]
    Group,
    Queue,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    KeepingUp,
    CatchingUp,
    /// The reader will never catch up at the current rates.
    Never,
    /// The reader has not been watched for long enough, or a partition has no leader.
    #[default]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PartitionLag {
    pub topic: String,
    pub partition: i32,
    pub position: i64,
    pub records: i64,
    pub oldest_ms: Option<i64>,
}
