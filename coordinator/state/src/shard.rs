//! What a shard replicates: committed offsets, each group's members, transactions and queues.
//!
//! The state and its changes are stored with named fields and variants, so that later kinds of
//! group can add their own.

use std::collections::{BTreeMap, BTreeSet};

use esker_types::{CommitId, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::commits::{Commits, ReplacedOffsets};
use crate::consumer::{Consumer, Membership};
use crate::generation::{Generation, MemberAssignment, MemberProfile};
use crate::offsets::{Committed, Staged, StagingOrder};
use crate::offsets_log::OffsetsLog;
use crate::queue::{Queue, Run};
use crate::queue_answers::{Answers, Source};
use crate::set_aside::SetAsideOffsets;
use crate::stored_group::StoredGroup;
use crate::touched::{self, Touched};
use crate::transaction::Transaction;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoordinatorState {
    pub groups: BTreeMap<String, StoredGroup>,
    pub offset_count: usize,
    /// A catalog at this version or later has heard of every topic that is named here by its id.
    pub catalog_version: u64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub transactions: BTreeMap<String, Transaction>,
    /// The offsets that transactions have staged, by group and producer id. The transactions may
    /// belong to other shards.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub staged: BTreeMap<String, BTreeMap<i64, Staged>>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub staged_count: usize,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub queues: BTreeMap<String, Queue>,
    /// The latest time that any queue has seen.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub queue_clock_ms: i64,
    /// No entry in this map is empty.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub queue_answers: BTreeMap<Source, Answers>,
    /// The highest of [`Staged::sequences`] so far.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub staging_sequence: u64,
    #[serde(default, skip_serializing_if = "SetAsideOffsets::is_empty")]
    pub set_aside: SetAsideOffsets,
    #[serde(default, skip_serializing_if = "Commits::is_blank")]
    pub commits: Commits,
    /// `None` until the first [`Change::StampRecords`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offsets_log: Option<OffsetsLog>,
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

impl CoordinatorState {
    pub fn apply(&mut self, change: Change) {
        let touched = self
            .offsets_log
            .as_ref()
            .and_then(|_| Touched::by(&change, &self.groups, &self.staged));
        self.apply_change(change);
        if let (Some(touched), Some(log)) = (touched, &mut self.offsets_log) {
            touched.write(log, &self.groups);
        }
    }

    fn apply_change(&mut self, change: Change) {
        match change {
            Change::StampRecords(stamp) => {
                let is_first = self.offsets_log.is_none();
                let log = self.offsets_log.get_or_insert_default();
                log.stamp(&stamp);
                if is_first {
                    touched::write_all(log, &self.groups);
                }
            }
            Change::PutGeneration { group, generation } => {
                let record = self.groups.entry(group).or_default();
                record.generation = generation;
                record.membership = None;
            }
            Change::ReplaceStaticMember { group, old_id, new_id, profile } => {
                self.replace_member(group, old_id, new_id, profile);
            }
            Change::Commit { group, catalog_version, offsets } => {
                self.catalog_version = self.catalog_version.max(catalog_version);
                self.supersede(&group, offsets.iter().map(|(id, _)| (*id, Staged::LATEST)));
                self.commit(group, offsets);
            }
            Change::DeleteOffsets { group, partitions } => {
                self.supersede(&group, partitions.iter().map(|id| (*id, Staged::LATEST)));
                let Some(record) = self.groups.get_mut(&group) else { return };
                let removed = partitions.iter().filter_map(|id| record.offsets.remove(id));
                self.offset_count -= removed.count();
            }
            Change::Queue { queue, clock_ms, catalog_version, edits } => {
                self.queue_clock_ms = self.queue_clock_ms.max(clock_ms);
                self.catalog_version = self.catalog_version.max(catalog_version);
                let queue = self.queues.entry(queue).or_default();
                // The callback reports added and removed runs, which only a leader's index needs.
                let mut ignore_run = |_partition, _offset, _run: &Run, _is_added| {};
                edits.into_iter().for_each(|edit| queue.apply(edit, &mut ignore_run));
            }
            Change::RememberAnswer { source, request, answer } => {
                self.queue_answers.entry(source).or_default().insert(request, answer);
            }
            Change::RotateAnswers { source } => {
                self.queue_answers.entry(source).or_default().rotate();
                self.queue_answers.retain(|_, answers| !answers.is_empty());
            }
            Change::DeleteGroup { group } => {
                self.queues.remove(&group);
                let staged = self.staged.remove(&group).unwrap_or_default();
                self.staged_count -= staged.values().map(|it| it.offsets.len()).sum::<usize>();
                self.offset_count -= self.groups.remove(&group).map_or(0, |it| it.offsets.len());
            }
            Change::DeleteTopics(topics) => {
                for record in self.groups.values_mut() {
                    record.offsets.retain(|id, _| !topics.contains(&id.topic));
                }
                self.offset_count = self.groups.values().map(|record| record.offsets.len()).sum();
            }
            Change::SetAsideOffsets { topics, catalog_version } => {
                self.catalog_version = self.catalog_version.max(catalog_version);
                for (group, record) in &mut self.groups {
                    let offsets = record.offsets.extract_if(.., |id, _| topics.contains(&id.topic));
                    for (id, committed) in offsets {
                        self.set_aside.insert(group, id, committed);
                        self.offset_count -= 1;
                    }
                }
            }
            Change::ForgetSetAside { topic, catalog_version } => {
                self.catalog_version = self.catalog_version.max(catalog_version);
                self.set_aside.remove(topic);
            }
            Change::UseConsumerProtocol { group, membership } => {
                let record = self.groups.entry(group).or_default();
                let settled_wall_ms = record.generation.settled_wall_ms;
                record.generation = Generation { settled_wall_ms, ..Generation::default() };
                record.membership = Some(membership);
            }
            Change::SetGroupEpoch { group, epoch, catalog_version } => {
                self.catalog_version = self.catalog_version.max(catalog_version);
                if let Some(membership) = self.membership(&group) {
                    membership.epoch = epoch;
                }
            }
            Change::PutConsumer { group, id, consumer } => {
                let Some(membership) = self.membership(&group) else { return };
                membership.members.insert(id, *consumer);
            }
            Change::DropConsumer { group, id, wall_ms } => {
                let Some(record) = self.groups.get_mut(&group) else { return };
                record.generation.settled_wall_ms = wall_ms;
                if let Some(membership) = &mut record.membership {
                    membership.members.remove(&id);
                }
            }
            Change::PutTransaction { id, transaction } => {
                self.commits.note_decision(&id, &transaction);
                self.transactions.insert(id, *transaction);
            }
            Change::AddParticipants { id, participants, catalog_version, wall_ms } => {
                let Some(transaction) = self.transactions.get_mut(&id) else { return };
                transaction.enlist(participants, catalog_version, wall_ms);
            }
            Change::DropTransaction { id } => _ = self.transactions.remove(&id),
            Change::Stage { group, producer_id, staged, catalog_version } => {
                self.catalog_version = self.catalog_version.max(catalog_version);
                self.stage(group, producer_id, staged);
            }
            Change::Unstage { group, producer_id, commits } => {
                self.unstage(group, producer_id, commits);
            }
            Change::KeepReplacedOffsets { group, producer_id, commit } => {
                let staged = self.staged.get(&group).and_then(|all| all.get(&producer_id));
                let partitions = staged.into_iter().flat_map(|staged| staged.offsets.keys());
                let offsets = partitions.map(|id| (*id, self.committed(&group, *id).cloned()));
                let offsets = offsets.collect();
                self.commits.note_replaced(ReplacedOffsets { commit, group, offsets });
            }
            Change::ForgetReplacedOffsets(commits) => {
                self.commits.replaced.retain(|it| !commits.contains(&it.commit));
            }
            Change::ForgetPendingCommits(numbers) => {
                numbers.iter().for_each(|number| _ = self.commits.pending.remove(number));
            }
        }
    }

    fn replace_member(
        &mut self,
        group: String,
        old_id: String,
        new_id: String,
        profile: MemberProfile,
    ) {
        let Some(record) = self.groups.get_mut(&group) else { return };
        let StoredGroup { generation, membership, .. } = record;
        if let Some(Membership { members, .. }) = membership {
            let old = members.remove(&old_id);
            return members.extend(old.map(|old| (new_id, Consumer { profile, ..old })));
        }
        let Some(assigned) = generation.members.remove(&old_id) else { return };
        if generation.leader == old_id {
            generation.leader.clone_from(&new_id);
        }
        generation.members.insert(new_id, MemberAssignment { profile, ..assigned });
    }

    fn stage(&mut self, group: String, producer_id: i64, staged: Staged) {
        self.groups.entry(group.clone()).or_default();
        let kept = self.staged.entry(group).or_default().entry(producer_id).or_default();
        self.staged_count -= kept.offsets.len();
        let sequences = staged.sequences.values().copied();
        self.staging_sequence = sequences.fold(self.staging_sequence, u64::max);
        let is_same_transaction = kept.serial == staged.serial;
        if is_same_transaction {
            kept.offsets.extend(staged.offsets);
            kept.sequences.extend(staged.sequences);
        } else {
            // These offsets belong to a later transaction of the same producer. The kept ones
            // arrived after their own transaction's marker, so they can never be committed.
            *kept = staged;
        }
        self.staged_count += kept.offsets.len();
    }

    fn unstage(&mut self, group: String, producer_id: i64, commits: bool) {
        let Some(all) = self.staged.get_mut(&group) else { return };
        let staged = all.remove(&producer_id).unwrap_or_default();
        if all.is_empty() {
            self.staged.remove(&group);
        }
        self.staged_count -= staged.offsets.len();
        if commits {
            self.supersede(&group, staged.orders());
            self.commit(group, staged.offsets);
        }
    }

    /// For each partition in `orders`, drops the group's offsets that any open transaction staged
    /// before the given [`StagingOrder`]. The caller's change is later in the log, so it must stand
    /// whether those transactions commit or abort.
    fn supersede(
        &mut self,
        group: &str,
        orders: impl Iterator<Item = (PartitionId, StagingOrder)>,
    ) {
        let Some(all) = self.staged.get_mut(group) else { return };
        let orders: BTreeMap<_, _> = orders.collect();
        for staged in all.values_mut() {
            self.staged_count -= staged.offsets.len();
            staged.drop_before(&orders);
            self.staged_count += staged.offsets.len();
        }
    }

    fn commit(
        &mut self,
        group: String,
        offsets: impl IntoIterator<Item = (PartitionId, Committed)>,
    ) {
        let stored = &mut self.groups.entry(group).or_default().offsets;
        let before = stored.len();
        stored.extend(offsets);
        self.offset_count += stored.len() - before;
    }

    fn membership(&mut self, group: &str) -> Option<&mut Membership> {
        self.groups.get_mut(group)?.membership.as_mut()
    }

    /// For a restore: puts each offset that a lost commit has changed back to what it was before the
    /// first such commit. That also undoes any later commit of it, which would skip the records that
    /// the lost transaction had consumed.
    pub fn revert_lost_commits(&mut self, is_lost: impl Fn(CommitId) -> bool) {
        let replaced = std::mem::take(&mut self.commits.replaced).into_iter().rev();
        for ReplacedOffsets { group, offsets, .. } in replaced.filter(|it| is_lost(it.commit)) {
            if !self.groups.contains_key(&group) {
                continue;
            }
            for (partition, earlier) in offsets {
                let (group, catalog_version) = (group.clone(), self.catalog_version);
                self.apply(match earlier {
                    Some(it) => {
                        Change::Commit { group, catalog_version, offsets: vec![(partition, it)] }
                    }
                    None => Change::DeleteOffsets { group, partitions: vec![partition] },
                });
            }
        }
    }

    /// Adapts the state to a restored cluster, whose partitions end at `end_of`. Members and
    /// transactions belong to the old cluster, so they are dropped. Returns the groups whose
    /// offsets had to be moved back.
    pub fn rewind(&mut self, end_of: impl Fn(PartitionId) -> Option<Offset>) -> Vec<String> {
        self.transactions.clear();
        self.commits.pending.clear();
        self.queue_answers.clear();
        self.staged.clear();
        self.staged_count = 0;
        let mut moved = Vec::new();
        for (group, StoredGroup { generation, offsets, membership }) in &mut self.groups {
            if let Some(membership) = membership {
                membership.members.clear();
            }
            generation.members.clear();
            generation.leader.clear();
            generation.protocol.clear();
            for (partition, committed) in offsets {
                if committed.rewind(end_of(*partition)) {
                    moved.push(group.clone());
                }
            }
        }
        let set_aside = self.set_aside.topics.values_mut().flat_map(BTreeMap::values_mut);
        for (partition, committed) in set_aside.flatten() {
            committed.rewind(end_of(*partition));
        }
        for (name, queue) in &mut self.queues {
            if queue.rewind(&end_of) {
                moved.push(name.clone());
            }
        }
        self.renumber_records();
        moved.dedup();
        moved
    }

    /// For a state that is older than one that was served: moves its records in
    /// `__consumer_offsets` beyond any offset that a reader has seen.
    pub fn renumber_records(&mut self) {
        if let Some(log) = &mut self.offsets_log {
            log.leap();
            touched::write_all(log, &self.groups);
        }
    }

    pub fn queues(&self) -> &BTreeMap<String, Queue> {
        &self.queues
    }

    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.groups.keys().map(String::as_str)
    }

    pub fn offsets(&self, group: &str) -> impl Iterator<Item = (&PartitionId, &Committed)> {
        self.groups.get(group).into_iter().flat_map(|record| &record.offsets)
    }

    /// The groups and queues whose position in the partition is beyond `end`.
    pub fn readers_beyond(&self, partition: PartitionId, end: Offset) -> Vec<String> {
        let groups = self.groups.iter().filter(|(_, group)| {
            group.offsets.get(&partition).is_some_and(|committed| committed.offset > end)
        });
        let queues = self.queues.iter().filter(|(_, queue)| {
            queue.partitions.get(&partition).is_some_and(|it| it.next > end.0)
        });
        let names = groups.map(|(name, _)| name).chain(queues.map(|(name, _)| name));
        names.cloned().collect()
    }

    /// All staged offsets, with their groups and producer ids.
    pub fn staged(&self) -> impl Iterator<Item = (&str, i64, &Staged)> {
        let groups = self.staged.iter();
        groups.flat_map(|(group, all)| all.iter().map(|(id, staged)| (group.as_str(), *id, staged)))
    }

    /// The partitions in which a transaction may yet change the group's offset.
    pub fn unstable(&self, group: &str) -> BTreeSet<PartitionId> {
        let staged = self.staged.get(group).into_iter().flat_map(BTreeMap::values);
        staged.flat_map(|staged| staged.offsets.keys().copied()).collect()
    }

    pub fn committed(&self, group: &str, partition: PartitionId) -> Option<&Committed> {
        self.groups.get(group)?.offsets.get(&partition)
    }
}
