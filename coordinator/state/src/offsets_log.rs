//! The order of the records in a shard's partition of `__consumer_offsets`.
//!
//! The log holds no values. It knows the offset of each key's last change, and the recent
//! tombstones, so it looks like a partition that is compacted after every write.
//!
//! Invariants:
//! - It is a function of the shard's Raft log, so every replica gives a record the same offset.
//! - Unless it is empty, it has a record at `end - 1`. A read below `end` therefore finds a record.
//! - No two entries of `topics` have the same name. The leader deletes a topic's records before it
//!   names the topic's successor, so the old topic's tombstones can't hide the new topic's offsets.

use std::collections::BTreeMap;
use std::sync::Arc;

use esker_host::rig::planted;
use esker_types::{Offset, TopicId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Kafka's default for `delete.retention.ms`. Every replica must use the same limits, so changing
/// one needs a feature level.
pub const TOMBSTONE_RETENTION_MS: i64 = 86_400_000;
const TOMBSTONE_BYTES_MAX: usize = 32 << 20;
/// What a tombstone is charged, besides the names in it.
const TOMBSTONE_OVERHEAD_BYTES: usize = 96;
const EPOCHS_MAX: usize = 128;
/// A restored log continues this far up, above any offset that the old cluster reached unpublished.
const RESTORE_LEAP: i64 = 1 << 40;

/// What the leader adds to a list of changes, so that replicas can make records of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordStamp {
    pub epoch: i32,
    /// The timestamp of the records.
    pub wall_ms: i64,
    /// The time by which tombstones expire.
    pub expiry_ms: i64,
    /// The names of the topics that the log does not know yet.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topics: BTreeMap<TopicId, Arc<str>>,
}

/// The part of a group that a record describes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    Offset(TopicId, i32),
    ClassicGroup,
    ConsumerGroup,
    Member(Arc<str>),
    Assignment(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub timestamp_ms: i64,
    pub group: Arc<str>,
    pub subject: Subject,
    /// The topic's name, if the subject is an offset.
    pub topic: Option<Arc<str>>,
}

impl Entry {
    fn size_bytes(&self) -> usize {
        let name = match &self.subject {
            Subject::Member(id) | Subject::Assignment(id) => Some(id),
            _ => self.topic.as_ref(),
        };
        TOMBSTONE_OVERHEAD_BYTES + self.group.len() + name.map_or(0, |name| name.len())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Stored {
    end: Offset,
    wall_ms: i64,
    /// Leader epochs in rising order, each with the offset at which it began.
    epochs: Vec<(i32, Offset)>,
    topics: BTreeMap<TopicId, Arc<str>>,
    /// The offset and the timestamp of each record that has a value. No group's map is empty.
    groups: BTreeMap<Arc<str>, BTreeMap<Subject, (Offset, i64)>>,
    tombstones: BTreeMap<Offset, Entry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetsLog {
    stored: Stored,
    /// The records of `stored.groups`, by offset.
    values: BTreeMap<Offset, Entry>,
    tombstone_bytes: usize,
}

impl OffsetsLog {
    pub fn end(&self) -> Offset {
        self.stored.end
    }

    pub fn epochs(&self) -> &[(i32, Offset)] {
        &self.stored.epochs
    }

    pub fn topics(&self) -> impl Iterator<Item = TopicId> {
        self.stored.topics.keys().copied()
    }

    /// The records from `offset` on, in order, each with whether it has a value.
    pub fn entries_from(&self, offset: Offset) -> impl Iterator<Item = (Offset, &Entry, bool)> {
        let mut values = self.values.range(offset..).peekable();
        let mut tombstones = self.stored.tombstones.range(offset..).peekable();
        std::iter::from_fn(move || {
            let next_tombstone = tombstones.peek().map(|(offset, _)| **offset);
            match values.next_if(|(offset, _)| next_tombstone.is_none_or(|next| **offset < next)) {
                Some((offset, entry)) => Some((*offset, entry, true)),
                None => tombstones.next().map(|(offset, entry)| (*offset, entry, false)),
            }
        })
    }

    /// The subjects from `first` on for which the group has a value. Offsets sort first.
    pub fn subjects_from(&self, group: &str, first: &Subject) -> Vec<Subject> {
        let subjects = self.stored.groups.get(group).into_iter().flat_map(|it| it.range(first..));
        subjects.map(|(subject, _)| subject.clone()).collect()
    }

    pub fn stamp(&mut self, stamp: &RecordStamp) {
        let Stored { end, wall_ms, epochs, topics, .. } = &mut self.stored;
        *wall_ms = stamp.wall_ms;
        topics.extend(stamp.topics.clone());
        if epochs.last().is_none_or(|(last, _)| *last < stamp.epoch) {
            epochs.push((stamp.epoch, *end));
        }
        if epochs.len() > EPOCHS_MAX {
            // The first epoch takes over the second's records, so that every record has an epoch.
            epochs.remove(1);
        }
        self.drop_tombstones(stamp.expiry_ms.saturating_sub(TOMBSTONE_RETENTION_MS));
    }

    /// Moves the subject's record to the end. An offset of a deleted topic gets no record.
    pub fn put(&mut self, group: &str, subject: Subject) {
        let topic = self.stored.topic_of(&subject);
        if planted("commit-keeps-its-record") && self.stored.groups.contains_key(group) {
            return;
        }
        if topic.is_none() && matches!(subject, Subject::Offset(..)) {
            return;
        }
        let (offset, timestamp_ms) = (self.stored.take_offset(), self.stored.wall_ms);
        let known = self.stored.groups.get_key_value(group);
        let group = known.map_or_else(|| group.into(), |(name, _)| name.clone());
        let subjects = self.stored.groups.entry(group.clone()).or_default();
        if let Some((superseded, _)) = subjects.insert(subject.clone(), (offset, timestamp_ms)) {
            self.values.remove(&superseded);
        }
        self.values.insert(offset, Entry { timestamp_ms, group, subject, topic });
    }

    /// Replaces the subject's record, if it has one, with a tombstone.
    pub fn delete(&mut self, group: &str, subject: &Subject) {
        let Some(subjects) = self.stored.groups.get_mut(group) else { return };
        let Some((offset, _)) = subjects.remove(subject) else { return };
        if subjects.is_empty() {
            self.stored.groups.remove(group);
        }
        let Some(entry) = self.values.remove(&offset) else { return };
        self.push_tombstone(Entry { timestamp_ms: self.stored.wall_ms, ..entry });
    }

    /// Deletes every group's offsets in the topics for which `is_deleted` holds.
    pub fn delete_topics(&mut self, is_deleted: impl Fn(&TopicId) -> bool) {
        let is_affected = |entry: &&Entry| match &entry.subject {
            Subject::Offset(topic, _) => is_deleted(topic),
            _ => false,
        };
        for entry in Vec::from_iter(self.values.values().filter(is_affected).cloned()) {
            self.delete(&entry.group, &entry.subject);
        }
        self.stored.topics.retain(|id, _| !is_deleted(id));
    }

    /// Moves the end and the tombstones above every offset that a reader of the old cluster can
    /// have reached. The caller then puts or deletes every other record.
    pub fn leap(&mut self) {
        if self.stored.end == Offset(0) {
            return;
        }
        self.stored.end = self.stored.end + RESTORE_LEAP;
        self.tombstone_bytes = 0;
        for entry in std::mem::take(&mut self.stored.tombstones).into_values() {
            self.push_tombstone(entry);
        }
    }

    fn push_tombstone(&mut self, entry: Entry) {
        let offset = self.stored.take_offset();
        self.tombstone_bytes += entry.size_bytes();
        self.stored.tombstones.insert(offset, entry);
        self.drop_tombstones(i64::MIN);
    }

    /// Drops the oldest tombstones while they are stamped before `cutoff_ms`, or take too much room.
    fn drop_tombstones(&mut self, cutoff_ms: i64) {
        while let Some(oldest) = self.stored.tombstones.first_entry() {
            let is_last_record = *oldest.key() + 1 == self.stored.end;
            let is_expired = oldest.get().timestamp_ms < cutoff_ms;
            if is_last_record || !(is_expired || self.tombstone_bytes > TOMBSTONE_BYTES_MAX) {
                return;
            }
            self.tombstone_bytes -= oldest.remove().size_bytes();
        }
    }
}

impl Stored {
    fn take_offset(&mut self) -> Offset {
        let offset = self.end;
        self.end = offset + 1;
        offset
    }

    fn topic_of(&self, subject: &Subject) -> Option<Arc<str>> {
        let Subject::Offset(topic, _) = subject else { return None };
        self.topics.get(topic).cloned()
    }
}

impl Serialize for OffsetsLog {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for OffsetsLog {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = Stored::deserialize(deserializer)?;
        let mut values = BTreeMap::new();
        for (group, subjects) in &stored.groups {
            for (subject, &(offset, timestamp_ms)) in subjects {
                let (group, topic) = (group.clone(), stored.topic_of(subject));
                values
                    .insert(offset, Entry { timestamp_ms, group, subject: subject.clone(), topic });
            }
        }
        let tombstone_bytes = stored.tombstones.values().map(Entry::size_bytes).sum();
        Ok(OffsetsLog { stored, values, tombstone_bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(epoch: i32, time_ms: i64) -> RecordStamp {
        RecordStamp { epoch, wall_ms: time_ms, expiry_ms: time_ms, topics: BTreeMap::new() }
    }

    fn offsets(log: &OffsetsLog) -> Vec<i64> {
        log.entries_from(Offset(0)).map(|(offset, ..)| offset.0).collect()
    }

    fn put_and_delete(log: &mut OffsetsLog, group: &str) {
        log.put(group, Subject::ClassicGroup);
        log.delete(group, &Subject::ClassicGroup);
    }

    #[test]
    fn tombstones_expire_after_a_day_unless_they_end_the_log() {
        let mut log = OffsetsLog::default();
        ["a", "b"].into_iter().for_each(|group| put_and_delete(&mut log, group));
        log.stamp(&stamp(1, TOMBSTONE_RETENTION_MS));
        assert_eq!(offsets(&log), [1, 3]);
        log.stamp(&stamp(1, TOMBSTONE_RETENTION_MS + 1));
        assert_eq!(offsets(&log), [3]);
    }

    #[test]
    fn tombstones_and_epochs_take_bounded_room() {
        let (mut log, group) = (OffsetsLog::default(), "g".repeat(1 << 20));
        for epoch in 0..200 {
            log.stamp(&stamp(epoch, 0));
            put_and_delete(&mut log, &group);
        }
        assert_eq!(offsets(&log), Vec::from_iter((169..200).map(|round| 2 * round + 1)));
        assert_eq!(log.epochs().len(), EPOCHS_MAX);
        assert_eq!(log.epochs()[..2], [(0, Offset(0)), (73, Offset(146))]);
    }
}
