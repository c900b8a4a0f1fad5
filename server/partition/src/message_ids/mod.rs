//! The ids of the records that were published over HTTP in the last ten minutes.
//!
//! Such a record is a batch of its own. Its producer id and epoch are a hash of the record's id, and
//! its sequence number is the time of the publish.
//!
//! No id is forgotten early to make room. A leader that has [`MESSAGE_IDS_MAX`] ids refuses new ones.
//!
//! Ids are kept in runs, in the order of the log, and expire a run at a time. A sealed run takes 18
//! bytes for each id, and is one of a checkpoint's chunks, so later checkpoints don't write it again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use esker_api_types::MESSAGE_IDS_FROM;
use esker_host::Clock;
use esker_host::rig::scaled;
use esker_log::Sequence;
use esker_segment::batch::Header;
use esker_types::Offset;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Every node must have the same limit, because a follower forgets the ids beyond it.
pub const MESSAGE_IDS_MAX: usize = 1_000_000;
const WINDOW_MS: i64 = 600_000;
/// While there is room, the wall clock ends only ids of this age, so that a clock which jumps by
/// some minutes does not shorten the window.
const WALL_CLOCK_WINDOW_MS: i64 = 3 * WINDOW_MS;
const RUN_MS: i64 = 30_000;
const RUN_IDS_MAX: usize = 16_384;
/// The first byte of a run. A chunk of aborts begins with a producer id, which is never negative.
const RUN_TAG: u8 = 0xff;
/// The producer id, the epoch and the offset, all big-endian.
const ENTRY_BYTES: usize = 18;
/// A sequence number counts time in these units, so that it fits in 31 bits.
const SEQUENCE_UNIT_MS: i64 = 10_000;
/// The time that a publish can take to be committed.
const PUBLISH_MS_MAX: i64 = 20_000;

/// The sequence number for a record with an id that is published at `now_ms`. From it, a replica
/// that applies the record long afterwards knows the id's age. It is 0 if the time is not known.
pub fn message_sequence(now_ms: Option<i64>) -> i32 {
    let units = now_ms.map(|ms| ms.saturating_add(PUBLISH_MS_MAX) / SEQUENCE_UNIT_MS + 1);
    units.and_then(|units| i32::try_from(units.max(0)).ok()).unwrap_or(0)
}

/// Whether the batch is a record with an id. Kafka clients may not send such a batch.
pub fn has_message_id(header: &Header) -> bool {
    header.producer_id >= MESSAGE_IDS_FROM && !header.is_transactional()
}

/// Whether a checkpoint's chunk is a run of ids.
pub fn is_run(chunk: &[u8]) -> bool {
    chunk.first() == Some(&RUN_TAG)
}

/// 77 bits of a hash of a record's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdHash {
    producer_id: i64,
    epoch: i16,
}

impl IdHash {
    pub fn of(header: &Header) -> IdHash {
        IdHash { producer_id: header.producer_id, epoch: header.producer_epoch }
    }

    /// The first release put the hash into the producer id alone.
    fn of_first_release(producer_id: i64) -> IdHash {
        IdHash { producer_id, epoch: 0 }
    }

    /// The hashes under which the same id may be stored.
    fn stored_forms(self) -> [IdHash; 2] {
        [self, IdHash::of_first_release(self.producer_id)]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Stored", from = "Stored")]
pub struct MessageIds {
    /// Oldest first.
    runs: VecDeque<Run>,
    /// The ids that are newer than every run.
    open: BTreeMap<IdHash, Offset>,
    open_age: Age,
    open_since_ms: i64,
    /// On a leader: the ids that are in the log and not yet applied. They hold for one epoch.
    admitted: BTreeMap<IdHash, Offset>,
    admitted_epoch: i32,
    count_max: usize,
}

#[derive(Clone, Debug)]
struct Run {
    age: Age,
    /// [`RUN_TAG`], and then the entries in the order of their hashes.
    chunk: Bytes,
}

/// When the newest id of a run was written, at the latest.
#[derive(Clone, Copy, Debug, Default)]
struct Age {
    written_ms: i64,
    /// The same by the monotonic clock, which goes on while the wall clock is in doubt.
    seen_at: Option<Instant>,
}

impl Run {
    fn new(age: Age, ids: &BTreeMap<IdHash, Offset>) -> Run {
        let mut chunk = Vec::with_capacity(1 + ids.len() * ENTRY_BYTES);
        chunk.put_u8(RUN_TAG);
        for (id, offset) in ids {
            chunk.put_i64(id.producer_id);
            chunk.put_i16(id.epoch);
            chunk.put_i64(offset.0);
        }
        Run { age, chunk: chunk.into() }
    }

    fn entries(&self) -> &[[u8; ENTRY_BYTES]] {
        self.chunk.get(1..).unwrap_or_default().as_chunks().0
    }

    fn count(&self) -> usize {
        self.entries().len()
    }

    fn find(&self, id: IdHash) -> Option<Offset> {
        let entries = self.entries();
        let start = entries.partition_point(|entry| (&entry[..]).get_i64() < id.producer_id);
        let from_start = entries[start..].iter().map(decode_entry);
        let mut alike = from_start.take_while(|(it, _)| it.producer_id == id.producer_id);
        alike.find(|(it, _)| id.stored_forms().contains(it)).map(|(_, offset)| offset)
    }
}

fn decode_entry(entry: &[u8; ENTRY_BYTES]) -> (IdHash, Offset) {
    let mut fields = &entry[..];
    let id = IdHash { producer_id: fields.get_i64(), epoch: fields.get_i16() };
    (id, Offset(fields.get_i64()))
}

impl Default for MessageIds {
    fn default() -> MessageIds {
        MessageIds {
            runs: VecDeque::new(),
            open: BTreeMap::new(),
            open_age: Age::default(),
            open_since_ms: 0,
            admitted: BTreeMap::new(),
            admitted_epoch: 0,
            count_max: MESSAGE_IDS_MAX,
        }
    }
}

impl MessageIds {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.open.is_empty()
    }

    fn count(&self) -> usize {
        self.runs.iter().map(Run::count).sum::<usize>() + self.open.len()
    }

    fn find(&self, id: IdHash) -> Option<Offset> {
        let in_runs = || self.runs.iter().rev().find_map(|run| run.find(id));
        id.stored_forms().iter().find_map(|it| self.open.get(it).copied()).or_else(in_runs)
    }

    /// Whether the new ones among `ids` all fit. Batches that are not applied yet are left out, so
    /// [`MessageIds::admit`] can still refuse some.
    pub fn has_room_for(&self, ids: &BTreeSet<IdHash>) -> bool {
        let room = self.count_max.saturating_sub(self.count());
        ids.len() <= room || ids.iter().filter(|id| self.find(**id).is_none()).nth(room).is_none()
    }

    /// Decides on a batch that is about to enter the leader's log.
    pub fn admit(&mut self, header: &Header) -> Sequence {
        if self.admitted_epoch != header.leader_epoch {
            self.admitted_epoch = header.leader_epoch;
            self.admitted.clear();
        }
        let id = IdHash::of(header);
        if let Some(base_offset) = self.admitted.get(&id).copied().or_else(|| self.find(id)) {
            return Sequence::Repeat { base_offset, timestamp_ms: -1 };
        }
        if self.count() + self.admitted.len() >= self.count_max {
            return Sequence::NoRoom;
        }
        self.admitted.insert(id, header.base_offset);
        Sequence::Next
    }

    /// Notes a committed batch. `now_ms` is when it was appended, at the latest.
    pub fn record(&mut self, header: &Header, now_ms: i64) {
        let written_ms = match header.base_sequence {
            ..=0 => now_ms,
            units => now_ms.min(i64::from(units) * SEQUENCE_UNIT_MS),
        };
        let id = IdHash::of(header);
        self.admitted.remove(&id);
        self.insert(id, header.base_offset, written_ms);
        // The leader had room for this id, so it had expired all that are beyond the limit.
        while self.runs.front().is_some_and(|run| self.count() - run.count() >= self.count_max) {
            self.runs.pop_front();
        }
    }

    fn insert(&mut self, id: IdHash, offset: Offset, written_ms: i64) {
        let is_run_over = self.open.len() >= scaled(RUN_IDS_MAX, 4)
            || written_ms.saturating_sub(self.open_since_ms) >= RUN_MS;
        if is_run_over {
            self.seal();
        }
        if self.open.is_empty() {
            self.open_since_ms = written_ms;
            self.open_age.written_ms = written_ms;
        }
        self.open_age = Age { written_ms: written_ms.max(self.open_age.written_ms), seen_at: None };
        self.open.insert(id, offset);
    }

    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.runs.push_back(Run::new(self.open_age, &self.open));
            self.open.clear();
        }
    }

    /// Takes the entries out of the sealed runs, which keep only their times. Nothing can be looked
    /// up until [`MessageIds::join_chunks`] has put them back.
    pub fn take_chunks(&mut self) -> Vec<Bytes> {
        self.runs.iter_mut().map(|run| std::mem::take(&mut run.chunk)).collect()
    }

    /// Gives the last of `chunks` to the runs that lack their entries. Any before those have expired.
    pub fn join_chunks(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let mut newest_first = chunks.iter().rev().cloned();
        for run in self.runs.iter_mut().rev().filter(|run| run.chunk.is_empty()) {
            let missing = || io::Error::other("a checkpoint lacks a chunk of its record ids");
            run.chunk = newest_first.next().ok_or_else(missing)?;
        }
        Ok(())
    }

    /// Forgets the runs whose window is over.
    pub fn expire(&mut self, clock: &dyn Clock, now: Instant) {
        let now_ms = clock.checked_ms();
        // A time that was not known is filled in here.
        let latest_ms = now_ms.unwrap_or(i64::MAX);
        self.open_since_ms = self.open_since_ms.min(latest_ms);
        for age in self.runs.iter_mut().map(|run| &mut run.age).chain([&mut self.open_age]) {
            age.written_ms = age.written_ms.min(latest_ms);
            age.seen_at = age.seen_at.or(Some(now));
        }
        let is_nearly_full = self.count() + self.admitted.len() > self.count_max / 10 * 9;
        let window_ms = if is_nearly_full { WINDOW_MS } else { WALL_CLOCK_WINDOW_MS };
        let before_ms = now_ms.map_or(i64::MIN, |_| clock.expiry_ms().saturating_sub(window_ms));
        let window = Duration::from_millis(WINDOW_MS as u64);
        let is_over = |age: Age| {
            age.written_ms < before_ms
                || age.seen_at.is_some_and(|at| now.saturating_duration_since(at) > window)
        };
        while self.runs.pop_front_if(|run| is_over(run.age)).is_some() {}
        if self.runs.is_empty() && is_over(self.open_age) {
            self.open.clear();
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// Each run's time and chunk. The chunk is empty if the checkpoint has it elsewhere.
    #[serde(default)]
    runs: Vec<(i64, Bytes)>,
    /// The first release kept each id as an idempotent producer.
    #[serde(default, skip_serializing)]
    by_id: BTreeMap<i64, StoredProducer>,
}

#[derive(Deserialize)]
struct StoredProducer {
    written_ms: i64,
    batches: Vec<StoredBatch>,
}

#[derive(Deserialize)]
struct StoredBatch {
    base_offset: Offset,
}

impl From<MessageIds> for Stored {
    fn from(mut ids: MessageIds) -> Stored {
        ids.seal();
        let runs = ids.runs.into_iter().map(|run| (run.age.written_ms, run.chunk)).collect();
        Stored { runs, by_id: BTreeMap::new() }
    }
}

impl From<Stored> for MessageIds {
    fn from(Stored { runs, by_id }: Stored) -> MessageIds {
        let mut ids = MessageIds::default();
        for (written_ms, chunk) in runs {
            ids.runs.push_back(Run { age: Age { written_ms, seen_at: None }, chunk });
        }
        let in_log_order = BTreeSet::from_iter(by_id.into_iter().filter_map(|(id, producer)| {
            Some((producer.batches.last()?.base_offset, id, producer.written_ms))
        }));
        for (offset, id, written_ms) in in_log_order {
            ids.insert(IdHash::of_first_release(id), offset, written_ms);
        }
        ids
    }
}

#[cfg(test)]
mod tests;
