//! What can be recovered, and what a recovery brings back.

use serde::{Deserialize, Serialize};

/// For how long records that were removed from a topic now could be recovered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UndoPeriod {
    /// 0 means not at all.
    pub undo_ms: u64,
    /// The topic can then still be recovered whole after its deletion. But a truncation or an expiry
    /// can be undone only if it removes nothing that the bucket lacks.
    #[serde(default)]
    pub uploads_off: bool,
}

/// What a live partition has removed, and can still bring back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Recoverable {
    /// The offsets from here to the log start can come back.
    pub start: i64,
    /// Whether the records that compaction has removed can come back too.
    pub undoes_compaction: bool,
    /// An estimate.
    pub size_bytes: u64,
    /// All of it is kept until this time.
    pub until_ms: i64,
    /// What was removed last is kept until this time.
    pub last_until_ms: i64,
}

/// What a recovery does to one live partition, under the topic's present settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryPlan {
    /// The log start afterwards.
    pub log_start: i64,
    /// How far the log start moves back.
    pub records: i64,
    /// How many more are recoverable, and are left because retention would remove them again.
    pub records_past_retention: i64,
    pub undoes_compaction: bool,
    /// Compaction could be taken back, but `cleanup.policy` still asks for it.
    pub is_still_compacted: bool,
}

impl RecoveryPlan {
    pub fn changes_anything(&self) -> bool {
        self.records > 0 || self.undoes_compaction
    }
}

/// A deleted topic that can be recovered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeletedTopic {
    pub topic: String,
    pub id: String,
    pub partitions: i32,
    /// This and the size are `None` while a partition has no leader.
    pub offsets: Option<i64>,
    pub size_bytes: Option<u64>,
    pub deleted_ms: i64,
    pub until_ms: i64,
}

/// What a partition that has lost its majority goes on from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionRestart {
    pub partition: i32,
    /// The node whose replica it goes on from. Without one, it has only what the bucket has.
    pub survivor: Option<i32>,
    /// Any records from this offset on are lost.
    pub end: i64,
    /// The nodes that held it, and do not answer.
    pub absent: Vec<i32>,
    /// Its replicas afterwards.
    pub replicas: Vec<i32>,
    /// The groups and queues that are beyond `end`, and are moved back to it.
    #[serde(default)]
    pub rewound_groups: Vec<String>,
}
