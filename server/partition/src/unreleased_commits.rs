//! The commits that have a marker in a partition, and that a restore could still find incomplete.
//!
//! A restore needs two things from a partition for each such commit:
//!
//! - Proof that the marker has arrived. Truncation may remove the marker at any time, so the proof is
//!   this list, which is a part of the partition's state.
//! - A way to abort the transaction. Compaction would remove the values that the transaction has
//!   replaced, so it stops where the oldest listed transaction begins. A transaction that is truncated
//!   up to its marker leaves nothing to abort.
//!
//! A commit that is released stays released. So each replica asks the coordinators and shortens its own
//! list, without a Raft entry, and any replica's list can replace another's.
//!
//! The list drops no commit to make room. The coordinators limit how many commits are unreleased.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use esker_types::{ClusterId, CommitId, Offset};
use serde::{Deserialize, Serialize};

use crate::partition::Partition;

/// By the cluster that a marker names, since a mirror copies other clusters' markers. No list is empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct UnreleasedCommits(BTreeMap<ClusterId, VecDeque<Marker>>);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "StoredMarker", into = "StoredMarker")]
pub(crate) struct Marker {
    pub commit: CommitId,
    /// The transaction's first offset, or the marker's if the transaction has no record here.
    pub first_offset: Offset,
    pub offset: Offset,
}

/// Without field names, which would be most of a long list.
#[derive(Serialize, Deserialize)]
struct StoredMarker(u16, u64, Offset, Offset);

impl From<Marker> for StoredMarker {
    fn from(Marker { commit, first_offset, offset }: Marker) -> StoredMarker {
        StoredMarker(commit.shard, commit.number, first_offset, offset)
    }
}

impl From<StoredMarker> for Marker {
    fn from(StoredMarker(shard, number, first_offset, offset): StoredMarker) -> Marker {
        Marker { commit: CommitId { shard, number }, first_offset, offset }
    }
}

impl UnreleasedCommits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, cluster: ClusterId) -> impl Iterator<Item = CommitId> {
        self.markers(cluster).map(|marker| marker.commit)
    }

    fn markers(&self, cluster: ClusterId) -> impl Iterator<Item = &Marker> {
        self.0.get(&cluster).into_iter().flatten()
    }

    pub(crate) fn add(&mut self, cluster: ClusterId, marker: Marker) {
        self.0.entry(cluster).or_default().push_back(marker);
    }

    /// The commits whose markers are below `end`.
    pub(crate) fn until(&self, end: Offset) -> UnreleasedCommits {
        let lists = self.0.iter().filter_map(|(cluster, markers)| {
            let below = markers.iter().take_while(|marker| marker.offset < end);
            let below = VecDeque::from_iter(below.copied());
            (!below.is_empty()).then_some((*cluster, below))
        });
        UnreleasedCommits(lists.collect())
    }

    /// Where the oldest transaction begins, of those whose markers are at `from` or later.
    pub(crate) fn first_offset(&self, cluster: ClusterId, from: Offset) -> Option<Offset> {
        let markers = self.markers(cluster).filter(|marker| marker.offset >= from);
        markers.map(|marker| marker.first_offset).min()
    }

    /// Keeps only the commits of `cluster` that are not `released`. Returns whether any of that
    /// cluster's has gone.
    fn forget(&mut self, cluster: ClusterId, released: &BTreeSet<CommitId>) -> bool {
        let mut markers = self.0.remove(&cluster).unwrap_or_default();
        let count = markers.len();
        markers.retain(|marker| !released.contains(&marker.commit));
        let has_shrunk = markers.len() < count;
        self.0.clear();
        if !markers.is_empty() {
            self.0.insert(cluster, markers);
        }
        has_shrunk
    }
}

impl Partition {
    /// The commits that this replica does not know to be released. The call drops other clusters'
    /// commits, which no restore of this cluster judges.
    pub fn unreleased_commits(&self) -> Vec<CommitId> {
        let cluster = self.resources.cluster.membership.owner.cluster;
        self.state.unreleased_commits(|commits| {
            commits.0.retain(|named, _| *named == cluster);
            Vec::from_iter(commits.of(cluster))
        })
    }

    pub fn forget_released_commits(&self, released: &BTreeSet<CommitId>) {
        let cluster = self.resources.cluster.membership.owner.cluster;
        if self.state.unreleased_commits(|commits| commits.forget(cluster, released)) {
            // A compaction pass may be due now.
            self.state.note_activity();
        }
    }
}

#[cfg(test)]
mod tests {
    use esker_segment::batch::{Builder, Header, commit_marker};
    use esker_types::envelope::{pack, unpack};

    use super::*;
    use crate::command::PartitionCommand;
    use crate::snapshot::PartitionSnapshot;

    fn commit(number: u64) -> CommitId {
        CommitId { shard: 1, number }
    }

    /// Commit 1 has the offsets 1 and 2, and commit 2 has the offsets 0 and 3.
    fn two_interleaved_commits() -> PartitionSnapshot {
        let data = |producer_id| {
            let mut batch = Builder::new().producer(producer_id, 0, 0).transactional();
            batch.push(42, None, None, &[]);
            batch.finish()
        };
        let marker = |producer_id, number| {
            commit_marker(producer_id, 0, ClusterId::default(), commit(number), 42)
        };
        let mut state = PartitionSnapshot::default();
        for (offset, batch) in (0..).zip([data(8), data(7), marker(7, 1), marker(8, 2)]) {
            let header = Header { base_offset: Offset(offset), ..Header::parse(&batch).unwrap() };
            state.apply_batch(&header, &batch, 42, 2);
        }
        state
    }

    #[test]
    fn a_commit_is_listed_until_it_is_released_even_if_its_marker_is_truncated() {
        let (mut state, cluster) = (two_interleaved_commits(), ClusterId::default());
        state.apply(PartitionCommand::Trim(Offset(4)));
        let mut commits = unpack::<PartitionSnapshot>(&pack(&state)).unwrap().unreleased_commits;
        assert_eq!(Vec::from_iter(commits.of(cluster)), [commit(1), commit(2)]);
        assert_eq!(Vec::from_iter(commits.until(Offset(3)).of(cluster)), [commit(1)]);
        assert!(commits.until(Offset(2)).is_empty());
        assert!(commits.forget(cluster, &[commit(1), commit(2)].into()));
        assert!(commits.is_empty());
    }

    #[test]
    fn the_oldest_commit_stays_listed_when_every_coordinator_is_at_its_limit() {
        let (mut commits, cluster) = (UnreleasedCommits::default(), ClusterId::default());
        for number in 0..400_000 {
            let offset = Offset(number as i64);
            commits.add(cluster, Marker { commit: commit(number), first_offset: offset, offset });
        }
        assert_eq!(commits.first_offset(cluster, Offset(0)), Some(Offset(0)));
    }

    #[test]
    fn the_first_offset_is_that_of_the_oldest_transaction_and_not_of_the_oldest_marker() {
        let (mut commits, cluster) =
            (two_interleaved_commits().unreleased_commits, ClusterId::default());
        assert_eq!(commits.first_offset(cluster, Offset(0)), Some(Offset(0)));
        commits.forget(cluster, &[commit(2)].into());
        assert_eq!(commits.first_offset(cluster, Offset(0)), Some(Offset(1)));
        assert_eq!(commits.first_offset(cluster, Offset(3)), None);
    }
}
