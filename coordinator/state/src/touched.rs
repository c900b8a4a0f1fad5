//! Which records of `__consumer_offsets` a change touches.
//!
//! A record's value is read from the state whenever the record is fetched. So every change to a
//! field that appears in a value must touch that record, or one offset would show two values.

use std::collections::{BTreeMap, BTreeSet};

use esker_types::{PartitionId, TopicId};

use crate::change::Change;
use crate::offsets::Staged;
use crate::offsets_log::{OffsetsLog, Subject};
use crate::stored_group::StoredGroup;

pub(crate) enum Touched {
    Subjects(String, Vec<Subject>),
    /// All of a group's records but its offsets.
    Metadata(String),
    DeletedGroup(String),
    DeletedTopics(BTreeSet<TopicId>),
}

impl Touched {
    /// `groups` and `staged` are the state's from before the change.
    pub fn by(
        change: &Change,
        groups: &BTreeMap<String, StoredGroup>,
        staged: &BTreeMap<String, BTreeMap<i64, Staged>>,
    ) -> Option<Touched> {
        let of = |group: &String, subjects| Touched::Subjects(group.clone(), subjects);
        Some(match change {
            Change::Commit { group, offsets, .. } => {
                of(group, offsets.iter().map(|(id, _)| offset(id)).collect())
            }
            Change::DeleteOffsets { group, partitions } => {
                of(group, partitions.iter().map(offset).collect())
            }
            Change::Unstage { group, producer_id, commits: true } => {
                of(group, staged.get(group)?.get(producer_id)?.offsets.keys().map(offset).collect())
            }
            Change::SetGroupEpoch { group, .. } => of(group, vec![Subject::ConsumerGroup]),
            Change::PutConsumer { group, id, .. } | Change::DropConsumer { group, id, .. } => {
                of(group, member(id).into())
            }
            Change::PutGeneration { group, .. }
            | Change::ReplaceStaticMember { group, .. }
            | Change::UseConsumerProtocol { group, .. } => Touched::Metadata(group.clone()),
            // A queue is deleted by the same change, and has no records.
            Change::DeleteGroup { group } if !groups.contains_key(group) => return None,
            Change::DeleteGroup { group } => Touched::DeletedGroup(group.clone()),
            Change::DeleteTopics(topics) | Change::SetAsideOffsets { topics, .. } => {
                Touched::DeletedTopics(topics.clone())
            }
            Change::Unstage { commits: false, .. }
            | Change::Stage { .. }
            | Change::StampRecords(_)
            | Change::ForgetSetAside { .. }
            | Change::KeepReplacedOffsets { .. }
            | Change::ForgetReplacedOffsets(_)
            | Change::ForgetPendingCommits(_)
            | Change::PutTransaction { .. }
            | Change::AddParticipants { .. }
            | Change::DropTransaction { .. }
            | Change::Queue { .. }
            | Change::RememberAnswer { .. }
            | Change::RotateAnswers { .. } => return None,
        })
    }

    /// `groups` is the state's from after the change.
    pub fn write(self, log: &mut OffsetsLog, groups: &BTreeMap<String, StoredGroup>) {
        match self {
            Touched::Subjects(name, subjects) => write(log, &name, groups.get(&name), subjects),
            Touched::Metadata(name) => write_metadata(log, &name, groups.get(&name)),
            Touched::DeletedGroup(name) => write_deletion(log, &name),
            Touched::DeletedTopics(topics) => log.delete_topics(|id| topics.contains(id)),
        }
    }
}

/// Gives every part of every group a new record.
pub(crate) fn write_all(log: &mut OffsetsLog, groups: &BTreeMap<String, StoredGroup>) {
    for (name, group) in groups {
        write_metadata(log, name, Some(group));
        group.offsets.keys().for_each(|id| log.put(name, offset(id)));
    }
}

fn write(log: &mut OffsetsLog, name: &str, group: Option<&StoredGroup>, subjects: Vec<Subject>) {
    for subject in subjects {
        if group.is_some_and(|group| has(group, &subject)) {
            log.put(name, subject);
        } else {
            log.delete(name, &subject);
        }
    }
}

fn write_metadata(log: &mut OffsetsLog, name: &str, group: Option<&StoredGroup>) {
    let mut gone = log.subjects_from(name, &Subject::ClassicGroup);
    gone.retain(|subject| !group.is_some_and(|group| has(group, subject)));
    gone.iter().rev().for_each(|subject| log.delete(name, subject));

    let mut subjects = vec![Subject::ClassicGroup, Subject::ConsumerGroup];
    let membership = group.and_then(|group| group.membership.as_ref());
    subjects.extend(membership.iter().flat_map(|it| it.members.keys()).flat_map(|id| member(id)));
    write(log, name, group, subjects);
}

/// As in Kafka, the offsets go first and the group itself goes last. A group that only ever
/// committed offsets has no record of its own, but it gets a tombstone too, by which lag tools
/// forget it.
fn write_deletion(log: &mut OffsetsLog, name: &str) {
    let subjects = log.subjects_from(name, &Subject::Offset(TopicId::default(), i32::MIN));
    let (offsets, mut metadata): (Vec<_>, Vec<_>) =
        subjects.into_iter().partition(|subject| matches!(subject, Subject::Offset(..)));
    if metadata.is_empty() {
        log.put(name, Subject::ClassicGroup);
        metadata.push(Subject::ClassicGroup);
    }
    offsets.iter().chain(metadata.iter().rev()).for_each(|subject| log.delete(name, subject));
}

fn has(group: &StoredGroup, subject: &Subject) -> bool {
    match (subject, &group.membership) {
        (&Subject::Offset(topic, index), _) => {
            group.offsets.contains_key(&PartitionId { topic, index })
        }
        (Subject::ClassicGroup, None) => !group.generation.protocol_type.is_empty(),
        (Subject::ConsumerGroup, Some(_)) => true,
        (Subject::Member(id) | Subject::Assignment(id), Some(membership)) => {
            membership.members.contains_key(&**id)
        }
        _ => false,
    }
}

fn offset(partition: &PartitionId) -> Subject {
    Subject::Offset(partition.topic, partition.index)
}

fn member(id: &str) -> [Subject; 2] {
    [Subject::Member(id.into()), Subject::Assignment(id.into())]
}
