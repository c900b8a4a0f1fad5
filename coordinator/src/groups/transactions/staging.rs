//! A group's part in a transaction: offsets that wait for its marker.

use std::collections::BTreeMap;

use esker_segment::PartitionId;
use kafka_protocol::messages::OffsetCommitRequest;
use serde::{Deserialize, Serialize};

use super::Marker;
use crate::groups::{Change, Committed, Turn};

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
