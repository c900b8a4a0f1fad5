//! What a shard replicates: committed offsets, each group's members, transactions and queues.
//!
//! Both types are stored with named fields and variants, so later kinds of group can add their own.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use esker_segment::{Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::queues::answers::{Answers, StoredAnswer};
use super::queues::ask::{RequestId, Source};
use super::queues::state::{Edit, Queue, Run};
use super::transactions::staging::Order;
use super::{Consumer, Membership, Participant, Staged, Transaction};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub(super) groups: BTreeMap<String, Record>,
    pub(super) offset_count: usize,
    /// A catalog at this version or later has heard of every topic that is named here by its id.
    pub(super) catalog_version: u64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) transactions: BTreeMap<String, Transaction>,
    /// By group and producer id. Their transactions may be other shards'.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) staged: BTreeMap<String, BTreeMap<i64, Staged>>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) staged_count: usize,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) queues: BTreeMap<String, Queue>,
    /// The latest time that any queue has seen.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) queue_clock_ms: i64,
    /// None is empty.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) queue_answers: BTreeMap<Source, Answers>,
    /// The highest of [`Staged::sequences`] so far.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) staging_sequence: u64,
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    pub generation: Generation,
    /// By topic id, so that a topic made again inherits nothing.
    pub offsets: BTreeMap<PartitionId, Committed>,
    /// A group of the consumer protocol has this, and of its generation only the time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub membership: Option<Membership>,
}

/// A group whose members all have their assignments, or that has no members.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub id: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub members: BTreeMap<String, Seat>,
    pub settled_wall_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub profile: Profile,
    pub assignment: Bytes,
}

/// What a member said when it joined.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout_ms: u64,
    pub rebalance_timeout_ms: u64,
    /// Names and metadata, the favourite first. No name comes twice.
    pub protocols: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    pub offset: Offset,
    pub leader_epoch: i32,
    pub metadata: String,
    pub wall_ms: i64,
    /// Old clients can choose their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Settle {
        group: String,
        generation: Generation,
    },
    /// A static member came back under a new id, and keeps its assignment.
    Replace {
        group: String,
        old_id: String,
        new_id: String,
        profile: Profile,
    },
    Commit {
        group: String,
        catalog_version: u64,
        offsets: Vec<(PartitionId, Committed)>,
    },
    DeleteOffsets {
        group: String,
        partitions: Vec<PartitionId>,
    },
    DeleteGroup {
        group: String,
    },
    DeleteTopics(BTreeSet<TopicId>),
    /// A group takes up the consumer protocol, until its next `Settle`.
    Enrol {
        group: String,
        membership: Membership,
    },
    Epoch {
        group: String,
        epoch: i32,
        catalog_version: u64,
    },
    PutConsumer {
        group: String,
        id: String,
        consumer: Box<Consumer>,
    },
    DropConsumer {
        group: String,
        id: String,
        wall_ms: i64,
    },
    PutTransaction {
        id: String,
        transaction: Box<Transaction>,
    },
    Enlist {
        id: String,
        participants: Vec<Participant>,
        catalog_version: u64,
        wall_ms: i64,
    },
    DropTransaction {
        id: String,
    },
    Stage {
        group: String,
        producer_id: i64,
        staged: Staged,
        catalog_version: u64,
    },
    Unstage {
        group: String,
        producer_id: i64,
        commits: bool,
    },
    /// Makes the queue, if need be.
    Queue {
        queue: String,
        clock_ms: i64,
        catalog_version: u64,
        edits: Vec<Edit>,
    },
    RememberAnswer {
        source: Source,
        request: RequestId,
        answer: StoredAnswer,
    },
    RotateAnswers {
        source: Source,
    },
}

impl Ledger {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Settle { group, generation } => {
                let record = self.groups.entry(group).or_default();
                (record.generation, record.membership) = (generation, None);
            }
            Change::Replace { group, old_id, new_id, profile } => {
                let Some(record) = self.groups.get_mut(&group) else { return };
                let Record { generation, membership, .. } = record;
                if let Some(Membership { members, .. }) = membership {
                    let old = members.remove(&old_id);
                    return members.extend(old.map(|old| (new_id, Consumer { profile, ..old })));
                }
                let Some(seat) = generation.members.remove(&old_id) else { return };
                if generation.leader == old_id {
                    generation.leader.clone_from(&new_id);
                }
                generation.members.insert(new_id, Seat { profile, ..seat });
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
                edits.into_iter().for_each(|edit| queue.apply(edit, &mut |_, _, _: &Run, _| {}));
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
            Change::Enrol { group, membership } => {
                let record = self.groups.entry(group).or_default();
                let settled_wall_ms = record.generation.settled_wall_ms;
                record.generation = Generation { settled_wall_ms, ..Generation::default() };
                record.membership = Some(membership);
            }
            Change::Epoch { group, epoch, catalog_version } => {
                self.catalog_version = self.catalog_version.max(catalog_version);
                self.membership(&group).into_iter().for_each(|it| it.epoch = epoch);
            }
            Change::PutConsumer { group, id, consumer } => {
                let Some(membership) = self.membership(&group) else { return };
                membership.members.insert(id, *consumer);
            }
            Change::DropConsumer { group, id, wall_ms } => {
                let Some(record) = self.groups.get_mut(&group) else { return };
                record.generation.settled_wall_ms = wall_ms;
                record.membership.iter_mut().for_each(|it| _ = it.members.remove(&id));
            }
            Change::PutTransaction { id, transaction } => {
                _ = self.transactions.insert(id, *transaction)
            }
            Change::Enlist { id, participants, catalog_version, wall_ms } => {
                let Some(transaction) = self.transactions.get_mut(&id) else { return };
                transaction.enlist(participants, catalog_version, wall_ms);
            }
            Change::DropTransaction { id } => _ = self.transactions.remove(&id),
            Change::Stage { group, producer_id, staged, catalog_version } => {
                self.catalog_version = self.catalog_version.max(catalog_version);
                self.groups.entry(group.clone()).or_default();
                let kept = self.staged.entry(group).or_default().entry(producer_id).or_default();
                self.staged_count -= kept.offsets.len();
                let sequences = staged.sequences.values().copied();
                self.staging_sequence = sequences.fold(self.staging_sequence, u64::max);
                if kept.serial == staged.serial {
                    kept.offsets.extend(staged.offsets);
                    kept.sequences.extend(staged.sequences);
                } else {
                    *kept = staged;
                }
                self.staged_count += kept.offsets.len();
            }
            Change::Unstage { group, producer_id, commits } => {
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
        }
    }

    /// Drops what was staged for each partition before the given place in the log, so that the later
    /// change stands whichever way those transactions end.
    fn supersede(&mut self, group: &str, orders: impl Iterator<Item = (PartitionId, Order)>) {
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

    /// Fits the ledger to a restored cluster, whose partitions end at `end_of`. Members and
    /// transactions belong to the old cluster, and go. Returns the groups that had to be moved back.
    pub fn rewind(&mut self, end_of: impl Fn(PartitionId) -> Option<Offset>) -> Vec<String> {
        self.transactions.clear();
        self.queue_answers.clear();
        self.staged.clear();
        self.staged_count = 0;
        let mut moved = Vec::new();
        for (group, Record { generation, offsets, membership }) in &mut self.groups {
            membership.iter_mut().for_each(|it| it.members.clear());
            generation.members.clear();
            generation.leader.clear();
            generation.protocol.clear();
            for (partition, committed) in offsets {
                if let Some(end) = end_of(*partition).filter(|end| *end < committed.offset) {
                    (committed.offset, committed.leader_epoch) = (end, -1);
                    moved.push(group.clone());
                }
            }
        }
        for (name, queue) in &mut self.queues {
            moved.extend(queue.rewind(&end_of).then(|| name.clone()));
        }
        moved.dedup();
        moved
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

    /// With their groups and producer ids.
    pub fn staged(&self) -> impl Iterator<Item = (&str, i64, &Staged)> {
        let groups = self.staged.iter();
        groups.flat_map(|(group, all)| all.iter().map(|(id, staged)| (group.as_str(), *id, staged)))
    }

    /// The partitions in which a transaction may yet change the group's offset.
    pub(super) fn unstable(&self, group: &str) -> BTreeSet<PartitionId> {
        let staged = self.staged.get(group).into_iter().flat_map(BTreeMap::values);
        staged.flat_map(|staged| staged.offsets.keys().copied()).collect()
    }

    pub fn committed(&self, group: &str, partition: PartitionId) -> Option<&Committed> {
        self.groups.get(group)?.offsets.get(&partition)
    }
}

impl Profile {
    pub(super) fn protocol_names(&self) -> impl Iterator<Item = &str> {
        self.protocols.iter().map(|(name, _)| name.as_str())
    }

    pub(super) fn metadata(&self, protocol: &str) -> Bytes {
        let found = self.protocols.iter().find(|(name, _)| name == protocol);
        found.map(|(_, metadata)| metadata.clone()).unwrap_or_default()
    }

    pub(super) fn size_bytes(&self) -> usize {
        let protocols = self.protocols.iter();
        let protocols = protocols.map(|entry| size_of_val(entry) + entry.0.len() + entry.1.len());
        let instance = self.instance_id.as_ref().map_or(0, String::len);
        instance + self.client_id.len() + self.client_host.len() + protocols.sum::<usize>()
    }
}
