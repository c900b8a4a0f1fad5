//! What an operator asks of a restore, and what it reports.

use std::collections::BTreeMap;

use esker_types::Offset;
use serde::Serialize;

/// What the operator has asked of a restore.
#[derive(Clone, Copy, Debug, Default)]
pub struct RestoreOptions {
    /// Leave out what is damaged or missing, where the rest can do without it.
    pub skip_damaged: bool,
    /// Fence the old cluster without watching whether it still runs.
    pub take_over: bool,
    /// Only report what would come back.
    pub dry_run: bool,
}

/// What a restore has found.
#[derive(Clone, Debug, Default)]
pub struct Restored {
    pub partitions: Vec<Recovered>,
    /// The groups that had read past the recovered end of a partition, and were moved back to it.
    pub rewound_groups: Vec<String>,
    /// The deleted topics that can be recovered in the restored cluster.
    pub deleted_topics: Vec<String>,
    /// By topic, the partitions that were never tiered and that no disk has. They come back empty.
    pub empty_partitions: BTreeMap<String, Vec<i32>>,
    /// How many offsets the surviving disks have beyond the bucket's.
    pub records_from_disks: i64,
    /// How many committed transactions have survived only in part, and are aborted.
    pub aborted_transactions: usize,
    /// What was left out, and why.
    pub skipped: Vec<String>,
    /// The topic and index of each partition that has fragments but no root, and so is empty.
    pub rootless: Vec<(String, i32)>,
    /// How a dry run saw that the old cluster still runs. A real restore fails instead.
    pub sign_of_life: Option<String>,
}

/// The offsets that one partition has after a restore.
#[derive(Clone, Debug, Serialize)]
pub struct Recovered {
    pub topic: String,
    pub partition: i32,
    pub start: Offset,
    pub end: Offset,
}
