//! A topic's settings as typed values.

use esker_segment::batch::Compression;

/// A topic's effective settings. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicSettings {
    pub retention_ms: Option<u64>,
    pub retention_bytes: Option<u64>,
    pub undo_ms: u64,
    pub local_retention_ms: Option<u64>,
    pub local_retention_bytes: Option<u64>,
    pub remote_storage: bool,
    pub segment_bytes: u64,
    pub segment_ms: u64,
    pub fragment_bytes: u64,
    pub fragment_ms: u64,
    pub write_caching: bool,
    /// With `write_caching`, how many records may be unsynced, and for how long.
    pub flush_records: u64,
    pub flush_ms: u64,
    pub max_message_bytes: usize,
    pub max_decompressed_record_bytes: usize,
    /// `None` keeps the producer's codec.
    pub compression: Option<Compression>,
    pub gzip_level: i32,
    pub zstd_level: i32,
    pub timestamp_type: TimestampType,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub min_insync_replicas: usize,
    /// What `cleanup.policy` lists. Without `deletes`, there is no retention limit.
    pub deletes: bool,
    pub compacts: bool,
    pub dirty_ppm_min: u32,
    pub compaction_lag_ms_min: i64,
    pub compaction_lag_ms_max: i64,
    pub tombstone_ms: i64,
    pub is_mirrored: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimestampType {
    #[default]
    CreateTime,
    LogAppendTime,
}
