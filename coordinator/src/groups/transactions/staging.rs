//! A group's part in a transaction: offsets that wait for its marker.

use std::collections::BTreeMap;

use esker_host::rig::planted;
use esker_segment::PartitionId;
use kafka_protocol::messages::OffsetCommitRequest;
use serde::{Deserialize, Serialize};

use super::Marker;
use crate::groups::{Change, Committed, Ledger, Turn};

/// A commit within a transaction that its group is known to be in.
#[derive(Clone, Debug)]
pub struct Staging {
    pub commit: OffsetCommitRequest,
    pub producer_id: i64,
    pub serial: u64,
}

/// One producer's offsets for one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    pub serial: u64,
    pub offsets: BTreeMap<PartitionId, Committed>,
    /// For each offset, a number that rises along the shard's log. When two transactions commit an
    /// offset of one partition, the one that was staged later stands, as in Kafka.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sequences: BTreeMap<PartitionId, u64>,
}

/// When an offset was staged: its sequence number, and then its wall time. The time decides only
/// between offsets that were stored without a number, whose entries must replay as they first did.
pub type Order = (u64, i64);

impl Staged {
    /// Later than all that is staged.
    pub(crate) const LATEST: Order = (u64::MAX, i64::MAX);

    /// Offsets that are to enter the log after all those that `ledger` has seen.
    pub(crate) fn after(
        ledger: &Ledger,
        serial: u64,
        offsets: BTreeMap<PartitionId, Committed>,
    ) -> Staged {
        let sequence =
            if planted("staged-offsets-by-clock") { 0 } else { ledger.staging_sequence + 1 };
        let sequences = offsets.keys().map(|id| (*id, sequence)).collect();
        Staged { serial, offsets, sequences }
    }

    pub(crate) fn orders(&self) -> impl Iterator<Item = (PartitionId, Order)> {
        let sequence = |id: &PartitionId| self.sequences.get(id).copied().unwrap_or(0);
        self.offsets.iter().map(move |(id, committed)| (*id, (sequence(id), committed.wall_ms)))
    }

    /// Drops each offset that was staged before what `later` gives for its partition.
    pub(crate) fn drop_before(&mut self, later: &BTreeMap<PartitionId, Order>) {
        let earlier = self.orders().filter(|(id, own)| later.get(id).is_some_and(|it| own < it));
        for (id, _) in Vec::from_iter(earlier) {
            self.offsets.remove(&id);
            self.sequences.remove(&id);
        }
    }
}

/// Offsets of an earlier transaction than the marker's came after their own marker, and go too.
pub fn mark(turn: &mut Turn, group: &str, marker: Marker) {
    let producer_id = marker.producer.id;
    let staged = turn.ledger.staged.get(group).and_then(|staged| staged.get(&producer_id));
    if let Some(staged) = staged.filter(|staged| staged.serial <= marker.serial) {
        let commits = marker.commits && staged.serial == marker.serial;
        turn.record(Change::Unstage { group: group.to_owned(), producer_id, commits });
    }
}
