//! Reading a shard's state as a partition. Its log starts at offset 0, and all of it is committed.

use esker_types::Offset;

use super::encoding;
use esker_coordinator_state::shard::CoordinatorState;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    pub leader_epoch: i32,
    pub timestamp_ms: i64,
    pub key: Vec<u8>,
    /// `None` in a tombstone.
    pub value: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub struct OffsetsPartition<'a>(pub &'a CoordinatorState);

impl<'a> OffsetsPartition<'a> {
    pub fn end(self) -> Offset {
        self.0.offsets_log.as_ref().map_or(Offset(0), |log| log.end())
    }

    /// Each record is encoded when the iterator reaches it.
    pub fn records_from(self, offset: Offset) -> impl Iterator<Item = Record> + 'a {
        let entries = self.0.offsets_log.iter().flat_map(move |log| log.entries_from(offset));
        entries.map(move |(offset, entry, has_value)| {
            let group = self.0.groups.get(&*entry.group).filter(|_| has_value);
            Record {
                offset,
                leader_epoch: self.epoch_at(offset).unwrap_or(-1),
                timestamp_ms: entry.timestamp_ms,
                key: encoding::key(entry),
                value: group.and_then(|group| encoding::value(group, &entry.subject)),
            }
        })
    }

    /// The offset and the timestamp of every record, in order of offset.
    pub fn timestamps(self) -> impl Iterator<Item = (Offset, i64)> + 'a {
        let entries = self.0.offsets_log.iter().flat_map(|log| log.entries_from(Offset(0)));
        entries.map(|(offset, entry, _)| (offset, entry.timestamp_ms))
    }

    pub fn epoch_at(self, offset: Offset) -> Option<i32> {
        let epochs = self.epochs();
        epochs[..epochs.partition_point(|(_, start)| *start <= offset)].last().map(|it| it.0)
    }

    /// The latest epoch up to `epoch`, and the offset at which it ended. The leader's own epoch has
    /// to be given, because an epoch is stored only with its first record.
    pub fn end_of_epoch(self, epoch: i32, leader_epoch: i32) -> Option<(i32, Offset)> {
        if epoch == leader_epoch {
            return Some((epoch, self.end()));
        }
        let epochs = self.epochs();
        let (before, after) = epochs.split_at(epochs.partition_point(|it| it.0 <= epoch));
        let found = before.last().map_or(epoch, |it| it.0);
        (0..leader_epoch)
            .contains(&epoch)
            .then(|| (found, after.first().map_or(self.end(), |it| it.1)))
    }

    fn epochs(self) -> &'a [(i32, Offset)] {
        self.0.offsets_log.as_ref().map_or(&[], |log| log.epochs())
    }
}
