//! Committed offsets, and the offsets that a transaction has staged.

use std::collections::BTreeMap;
use std::sync::Arc;

use esker_host::rig::planted;
use esker_types::{Offset, PartitionId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    pub offset: Offset,
    pub leader_epoch: i32,
    /// Shared, so that a copy of the shard's state copies no metadata.
    pub metadata: Arc<str>,
    pub wall_ms: i64,
    /// Old clients can choose their own retention time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention_ms: Option<u64>,
}

impl Committed {
    /// Moves the offset back to a restored partition's `end`, and returns whether it was beyond.
    pub(crate) fn rewind(&mut self, end: Option<Offset>) -> bool {
        let Some(end) = end.filter(|end| *end < self.offset) else { return false };
        (self.offset, self.leader_epoch) = (end, -1);
        true
    }
}

/// One producer's offsets for one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    /// Which of the producer's transactions staged these offsets. The number rises with each
    /// transaction.
    pub serial: u64,
    pub offsets: BTreeMap<PartitionId, Committed>,
    /// For each offset, a number that rises along the shard's log. When two transactions commit an
    /// offset of one partition, the one that was staged later stands, as in Kafka.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sequences: BTreeMap<PartitionId, u64>,
}

/// When an offset was staged: its sequence number, and then its wall time. The time decides only
/// between offsets that were stored without a number, whose entries must replay as they first did.
pub type StagingOrder = (u64, i64);

impl Staged {
    /// An order that is later than that of every staged offset.
    pub const LATEST: StagingOrder = (u64::MAX, i64::MAX);

    /// Numbers `offsets` so that they follow `last_sequence`, the highest number in the log so far.
    pub fn after(
        last_sequence: u64,
        serial: u64,
        offsets: BTreeMap<PartitionId, Committed>,
    ) -> Staged {
        let sequence = if planted("staged-offsets-by-clock") { 0 } else { last_sequence + 1 };
        let sequences = offsets.keys().map(|id| (*id, sequence)).collect();
        Staged { serial, offsets, sequences }
    }

    pub fn orders(&self) -> impl Iterator<Item = (PartitionId, StagingOrder)> {
        let sequence = |id: &PartitionId| self.sequences.get(id).copied().unwrap_or(0);
        self.offsets.iter().map(move |(id, committed)| (*id, (sequence(id), committed.wall_ms)))
    }

    /// Drops each offset that was staged before what `later` gives for its partition.
    pub fn drop_before(&mut self, later: &BTreeMap<PartitionId, StagingOrder>) {
        let earlier = self.orders().filter(|(id, own)| later.get(id).is_some_and(|it| own < it));
        for (id, _) in Vec::from_iter(earlier) {
            self.offsets.remove(&id);
            self.sequences.remove(&id);
        }
    }
}
