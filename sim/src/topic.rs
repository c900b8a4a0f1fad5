//! The settings of a simulated topic.

pub const TOMBSTONE_MS: u64 = 2000;
pub const DAY_MS: u64 = 24 * 3600 * 1000;

#[derive(Clone, Debug, Default)]
pub struct Topic {
    pub name: String,
    pub partitions: i32,
    pub replicas: i16,
    pub min_in_sync: u64,
    pub is_tiered: bool,
    pub has_append_time: bool,
    pub write_caching: bool,
    pub is_compacted: bool,
    pub segment_ms: u64,
    pub fragment_ms: u64,
    pub local_retention_ms: u64,
    pub retention_ms: Option<u64>,
    pub retention_bytes: Option<u64>,
    pub undo_ms: u64,
    /// Its settings are given to the cluster, and not to the topic.
    pub inherits_settings: bool,
}

impl Topic {
    pub fn settings(&self) -> [(&'static str, String); 13] {
        let limit = |limit: Option<u64>| limit.map_or(-1, |it| it as i64).to_string();
        let time = if self.has_append_time { "LogAppendTime" } else { "CreateTime" };
        [
            ("min.insync.replicas", self.min_in_sync.to_string()),
            ("remote.storage.enable", self.is_tiered.to_string()),
            ("cleanup.policy", if self.is_compacted { "compact" } else { "delete" }.to_owned()),
            ("min.cleanable.dirty.ratio", "0.1".to_owned()),
            ("delete.retention.ms", TOMBSTONE_MS.to_string()),
            ("message.timestamp.type", time.to_owned()),
            ("write.caching", self.write_caching.to_string()),
            ("segment.ms", self.segment_ms.to_string()),
            ("fragment.ms", self.fragment_ms.to_string()),
            ("local.retention.ms", self.local_retention_ms.to_string()),
            ("undo.ms", self.undo_ms.to_string()),
            ("retention.ms", limit(self.retention_ms)),
            ("retention.bytes", limit(self.retention_bytes)),
        ]
    }
}
