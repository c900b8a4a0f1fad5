//! Decides which committed transactions a restore has only a part of, and so aborts everywhere.
//!
//! A restored cluster publishes its partitions one by one. If it is lost before it has published all of
//! them, the next restore must treat the rest as this one has treated the first. So the decisions go
//! into the bucket beforehand, as the document `lost-commits`.
//!
//! The next restore may lack the disks that this one had. So the document also has the states that came
//! from the disks, and each stands in for a root or a shard that the restored cluster has not published.

use std::collections::{BTreeMap, BTreeSet};

use esker_coordination::ShardSnapshot;
use esker_coordinator::{Commits, CoordinatorState, PendingCommit};
use esker_host::rig::planted;
use esker_partition::{BucketHistory, PartitionSnapshot};
use esker_tiering::{Bucket, Error};
use esker_types::envelope::{pack, unpack};
use esker_types::{CommitId, PartitionId};
use serde::{Deserialize, Serialize};

const DOCUMENT: &str = "lost-commits";

/// What each restore has decided, the oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct LostCommits {
    restores: Vec<Decisions>,
    /// The version of the document that was read.
    #[serde(skip)]
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Decisions {
    generation: u32,
    shards: BTreeMap<u16, ShardDecisions>,
    #[serde(default)]
    from_disks: StatesFromDisks,
}

/// The states that a restored cluster starts from, as far as they came from surviving disks.
#[derive(Default, Serialize, Deserialize)]
pub struct StatesFromDisks {
    /// Their records are all in fragments.
    pub partitions: Vec<(PartitionId, PartitionSnapshot)>,
    pub shards: BTreeMap<u16, CoordinatorState>,
}

#[derive(Serialize, Deserialize)]
struct ShardDecisions {
    /// These commits lack a marker, or follow one of their transactional id that does.
    incomplete: BTreeSet<u64>,
    /// The coordinator's state had no later commit, so all later ones are lost.
    last_known: u64,
    /// The restored coordinator's commits have higher numbers than this.
    last_decided: u64,
}

impl LostCommits {
    pub async fn read(bucket: &Bucket) -> Result<LostCommits, Error> {
        let Some(state) = bucket.read_state(DOCUMENT).await? else {
            return Ok(LostCommits::default());
        };
        let read: LostCommits = unpack(&state.content).map_err(|error| Error::Damaged {
            key: format!("state/{DOCUMENT}"),
            reason: error.to_string(),
        })?;
        Ok(LostCommits { version: state.version, ..read })
    }

    /// It also checks that no later restore has claimed the bucket.
    pub async fn store(&self, bucket: &Bucket) -> Result<(), Error> {
        bucket.publish_state(DOCUMENT, self.version + 1, &pack(self)).await.map(drop)
    }

    /// Adds the decisions of the restore that founds `generation`.
    ///
    /// Earlier restores count only up to `published_generation`, since later ones have changed nothing.
    /// `coordinators` has the shards whose state has survived, and the commits of any other shard all
    /// stand. `marked` are the commits that some participant has a marker of.
    pub fn find(
        &mut self,
        (published_generation, generation): (u32, u32),
        coordinators: &BTreeMap<u16, &Commits>,
        marked: &BTreeSet<CommitId>,
        has_all_markers: impl Fn(CommitId, &PendingCommit) -> bool,
    ) {
        self.restores.retain(|it| it.generation <= published_generation);
        let mut shards = BTreeMap::new();
        for shard in 0..esker_metadata::catalog::SHARDS {
            let of_shard = CommitId { shard, number: 0 }..=CommitId { shard, number: u64::MAX };
            let last_marked = marked.range(of_shard).next_back().map_or(0, |it| it.number);
            let blank = Commits::default();
            let (state, commits) =
                (coordinators.get(&shard), *coordinators.get(&shard).unwrap_or(&&blank));
            let whole = commits
                .whole_prefixes(|number, it| has_all_markers(CommitId { shard, number }, it));
            let incomplete =
                commits.pending.keys().filter(|it| !whole.contains(it)).copied().collect();
            let last_decided = commits.number_after_loss(last_marked.max(self.last_decided(shard)));
            let last_known = state.map_or(last_decided, |it| it.last_number);
            shards.insert(shard, ShardDecisions { incomplete, last_known, last_decided });
        }
        let from_disks = StatesFromDisks::default();
        self.restores.push(Decisions { generation, shards, from_disks });
    }

    /// Adds to the decisions of the last [`LostCommits::find`].
    pub fn add_states_from_disks(&mut self, states: StatesFromDisks) {
        if let Some(last) = self.restores.last_mut() {
            last.from_disks = states;
        }
    }

    /// Puts the states that earlier restores took from disks in place of the older ones that were read
    /// from the bucket. Forgets those that a root or a document has replaced since.
    pub fn apply_states_from_disks(
        &mut self,
        published_generation: u32,
        partitions: &mut [BucketHistory],
        shards: &mut BTreeMap<u16, ShardSnapshot>,
        shard_generations: &mut BTreeMap<u16, u32>,
    ) {
        self.restores.retain(|it| it.generation <= published_generation);
        let mut histories = BTreeMap::from_iter(partitions.iter_mut().map(|it| (it.id, it)));
        for restore in &mut self.restores {
            let generation = restore.generation;
            restore.from_disks.partitions.retain(|(id, state)| {
                let Some(history) = histories.get_mut(id) else { return false };
                // A root that is missing may have been a later one.
                let is_needed = history.root_generation.is_some_and(|it| it < generation);
                if is_needed {
                    **history = BucketHistory::empty(*id);
                    history.state = state.clone();
                    history.root_generation = Some(generation);
                }
                is_needed
            });
            restore.from_disks.shards.retain(|index, state| {
                let is_needed = shard_generations.get(index).is_some_and(|it| *it < generation);
                if is_needed {
                    let coordinator = state.clone();
                    shards.insert(*index, ShardSnapshot { version: 1, coordinator });
                    shard_generations.insert(*index, generation);
                }
                is_needed
            });
        }
    }

    pub fn contains(&self, CommitId { shard, number }: CommitId) -> bool {
        let mut decisions = self.restores.iter().filter_map(|it| it.shards.get(&shard));
        let first = decisions.find(|it| number <= it.last_decided);
        first.is_some_and(|it| number > it.last_known || it.incomplete.contains(&number))
            && !planted("restore-keeps-torn-commits")
    }

    /// The number after which the shard's restored coordinator goes on.
    pub fn last_decided(&self, shard: u16) -> u64 {
        self.restores.last().and_then(|it| it.shards.get(&shard)).map_or(0, |it| it.last_decided)
    }
}

#[cfg(test)]
mod tests {
    use esker_types::{Offset, TopicId};

    use super::*;

    fn coordinator(last_number: u64, pending: &[(u64, &str)]) -> Commits {
        let commit = |id: &str| PendingCommit {
            transactional_id: id.to_owned(),
            participants: BTreeSet::new(),
            catalog_version: 0,
        };
        let pending = pending.iter().map(|(number, id)| (*number, commit(id))).collect();
        Commits { last_number, pending, ..Commits::default() }
    }

    fn lost(decided: &LostCommits, shard: u16) -> Vec<u64> {
        (1..8).filter(|&number| decided.contains(CommitId { shard, number })).collect()
    }

    #[test]
    fn a_commit_is_lost_if_it_is_unknown_or_incomplete_or_follows_such_a_one() {
        let state = coordinator(5, &[(2, "a"), (3, "a"), (4, "b"), (5, "a")]);
        let mut decided = LostCommits::default();
        decided.find((1, 2), &[(0, &state)].into(), &BTreeSet::new(), |it, _| it.number != 3);
        assert_eq!(lost(&decided, 0), [3, 5, 6, 7]);
        assert_eq!(lost(&decided, 1), [0; 0], "nothing is known of this shard");
        assert!(!decided.contains(CommitId { shard: 0, number: decided.last_decided(0) + 1 }));
    }

    #[test]
    fn a_state_from_a_disk_stands_in_until_the_restored_cluster_publishes_its_own() {
        let id = PartitionId { topic: TopicId::default(), index: 0 };
        // The latest generation in the bucket, and the one that has published this root and shard.
        for (published_generation, own_generation, is_used) in
            [(1, 1, false), (2, 1, true), (2, 2, false)]
        {
            let mut partition = PartitionSnapshot::default();
            partition.log_start = Offset(7);
            let shard = CoordinatorState { catalog_version: 7, ..CoordinatorState::default() };
            let mut decided = LostCommits::default();
            decided.find((1, 2), &BTreeMap::new(), &BTreeSet::new(), |_, _| true);
            decided.add_states_from_disks(StatesFromDisks {
                partitions: vec![(id, partition)],
                shards: [(0, shard)].into(),
            });

            // The second time, it is read by the restore after the next.
            for _ in 0..2 {
                decided = unpack(&pack(&decided)).unwrap();
                let mut histories = [BucketHistory::empty(id)];
                histories[0].root_generation = Some(own_generation);
                let mut shards = BTreeMap::from([(0, ShardSnapshot::default())]);
                decided.apply_states_from_disks(
                    published_generation,
                    &mut histories,
                    &mut shards,
                    &mut BTreeMap::from([(0, own_generation)]),
                );
                assert_eq!(histories[0].state.log_start == Offset(7), is_used);
                assert_eq!(shards[&0].coordinator.catalog_version == 7, is_used);
            }
        }
    }

    #[test]
    fn an_earlier_restore_counts_only_if_its_cluster_has_published() {
        let (first, later) = (coordinator(2, &[(2, "a")]), coordinator(4, &[]));
        for (published_generation, expected) in [(1, vec![5, 6, 7]), (2, vec![2, 3, 4, 5, 6, 7])] {
            let (mut decided, marked) = (LostCommits::default(), BTreeSet::new());
            decided.find((1, 2), &[(0, &first)].into(), &marked, |_, _| false);
            let mut decided: LostCommits = unpack(&pack(&decided)).unwrap();
            decided.find((published_generation, 3), &[(0, &later)].into(), &marked, |_, _| true);
            assert_eq!(lost(&decided, 0), expected);
        }
    }
}
