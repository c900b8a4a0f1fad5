//! Looks for each pending commit's markers in what a restore has, and adds those that it may.

use std::collections::{BTreeMap, BTreeSet};

use esker_coordination::shard_for;
use esker_coordinator::transactions::Participant;
use esker_coordinator::{CoordinatorState, PendingCommit};
use esker_segment::Position;
use esker_types::{CommitId, Offset, PartitionId, RaftGroup};

use super::Plan;
use crate::restore::disks::SurvivingDisks;
use crate::restore::ending_commit::EndingCommit;

impl Plan<'_> {
    /// Returns the commits that stand although they are still ending.
    pub(super) fn find_lost_commits(
        &mut self,
        states: &BTreeMap<u16, CoordinatorState>,
        disks: &SurvivingDisks,
        generations: (u32, u32),
    ) -> BTreeMap<CommitId, EndingCommit> {
        let mut markers = BTreeSet::new();
        // A partition's state also lists the markers that are truncated, or are in a fragment.
        let cluster = self.catalog.identity.map(|it| it.cluster).unwrap_or_default();
        for history in &self.from_bucket {
            let commits = history.commits().chain(history.state.unreleased_commits.of(cluster));
            markers.extend(commits.map(|it| (it, Participant::Partition(history.id))));
        }
        for (id, log, state) in &self.from_disk {
            let commits = log.commits().chain(state.unreleased_commits.of(cluster));
            markers.extend(commits.map(|it| (it, Participant::Partition(*id))));
        }
        let replaced = states.values().flat_map(|state| &state.commits.replaced);
        markers.extend(replaced.map(|it| (it.commit, Participant::Group(it.group.clone()))));

        let catalog = &self.catalog;
        let needs_marker = |participant: &Participant, pending: &PendingCommit| match participant {
            Participant::Group(group) => states.contains_key(&shard_for(group)),
            Participant::Partition(id) => match catalog.placement(RaftGroup::Partition(*id)) {
                // It has been deleted, or else it is so new that it is lost.
                None => catalog.version < pending.catalog_version,
                Some(_) if catalog.is_mirrored(id.topic) => false,
                // Only a tail or a disk shows a marker.
                Some(_) => {
                    let topic = catalog.placed_topic(id.topic);
                    let is_tiered = topic.is_some_and(|it| catalog.settings(it).remote_storage);
                    (is_tiered && catalog.tail_interval().is_some())
                        || disks.partitions.contains_key(id)
                }
            },
        };
        // Without tails, such a partition may still have a part of a transaction in its fragments.
        let has_fragments = |participant: &Participant| match participant {
            Participant::Group(_) => false,
            Participant::Partition(id) => {
                let is_tiered = catalog.placed_topic(id.topic).is_some_and(|it| it.tiered_ever);
                is_tiered && !catalog.is_mirrored(id.topic)
            }
        };
        let mut ending = BTreeMap::new();
        for (&shard, state) in states {
            for (&number, pending) in &state.commits.pending {
                let commit = CommitId { shard, number };
                let lacks_marker = |it: &Participant| {
                    (needs_marker(it, pending) || has_fragments(it))
                        && !markers.contains(&(commit, it.clone()))
                };
                let has_all_writes = |group: RaftGroup| self.complete.contains(&group);
                let found = EndingCommit::find(commit, state, lacks_marker, has_all_writes);
                ending.extend(found.map(|it| (commit, it)));
            }
        }
        let has_all_markers = |commit: CommitId, pending: &PendingCommit| {
            let mut needed = pending.participants.iter().filter(|it| needs_marker(it, pending));
            // The restore writes the markers that an ending commit lacks.
            ending.contains_key(&commit)
                || needed.all(|participant| markers.contains(&(commit, participant.clone())))
        };
        let coordinators = states.iter().map(|(index, state)| (*index, &state.commits)).collect();
        let mut seen = BTreeSet::from_iter(markers.iter().map(|(commit, _)| *commit));
        self.lost_commits.find(generations, &coordinators, &seen, has_all_markers);
        for (&shard, commits) in &coordinators {
            seen.extend(commits.pending.keys().map(|&number| CommitId { shard, number }));
        }
        self.report.aborted_transactions =
            seen.iter().filter(|it| self.lost_commits.contains(**it)).count();
        ending.retain(|commit, _| !self.lost_commits.contains(*commit));
        ending
    }

    /// Gives each participant the marker that it lacks, and moves `ends` past those markers.
    pub(super) fn finish_commits(
        &mut self,
        commits: &BTreeMap<CommitId, EndingCommit>,
        states: &mut BTreeMap<u16, CoordinatorState>,
        ends: &mut BTreeMap<PartitionId, Offset>,
    ) {
        let cluster = self.catalog.identity.map(|it| it.cluster).unwrap_or_default();
        let mut logs = BTreeMap::from_iter(self.from_disk.iter_mut().map(|it| (it.0, it)));
        for (&commit, ending) in commits {
            for participant in &ending.unmarked {
                match participant {
                    Participant::Group(group) => {
                        let index = shard_for(group);
                        let Some(state) = states.get_mut(&index) else { continue };
                        // A later restore needs this state, since the bucket's lacks the offsets.
                        if ending.commit_offsets(group, state)
                            && !self.shards_from_disk.contains(&index)
                        {
                            self.shards_from_disk.push(index);
                        }
                    }
                    Participant::Partition(id) => {
                        // If it comes from the bucket, the transaction has no record in it.
                        let Some(entry) = logs.get_mut(id) else { continue };
                        let (_, log, state) = &mut **entry;
                        let Some(end) = ends.get_mut(id) else { continue };
                        let at = Position { offset: *end, ..log.end };
                        let (producer, time_ms) = (ending.marker.producer, ending.decided_wall_ms);
                        let marker =
                            state.append_commit_marker(at, producer, (cluster, commit), time_ms);
                        if let Some(marker) = marker {
                            self.new_markers.entry(*id).or_default().push(marker);
                            *end = at.offset + 1;
                        }
                    }
                }
            }
        }
        for id in self.new_markers.keys() {
            let Some(topic) = self.catalog.topics.by_id(id.topic) else { continue };
            let mut rows = self.report.partitions.iter_mut();
            if let Some(row) = rows.find(|it| it.partition == id.index && it.topic == topic.name) {
                row.end = ends[id];
            }
        }
    }
}
