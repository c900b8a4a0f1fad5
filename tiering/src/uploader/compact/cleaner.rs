//! Decides which records one compaction pass keeps, wherever they are stored. No I/O.

use std::collections::BTreeMap;

use bytes::Bytes;
use esker_segment::AbortedTransaction;
use esker_segment::batch::{self, Header, INFLATED_BYTES_MAX, InvalidBatch, Record, Records};
use esker_types::Offset;

use super::offset_map::OffsetMap;
use super::progress::Compacted;

pub struct Cleaner {
    keys: OffsetMap,
    end: Offset,
    horizon: Offset,
    leaves_tombstones: bool,
    /// No record below `end` is kept, whatever its key.
    erases: bool,
}

/// What is left of a batch.
pub struct Cleaned {
    pub batch: Bytes,
    /// If not, the batch can be dropped.
    pub is_needed: bool,
}

impl Cleaner {
    /// `salt` must be random.
    pub fn new(end: Offset, horizon: Offset, salt: u128) -> Cleaner {
        Cleaner {
            keys: OffsetMap::new(salt),
            end,
            horizon,
            leaves_tombstones: false,
            erases: false,
        }
    }

    pub(super) fn erasing(end: Offset) -> Cleaner {
        Cleaner { erases: true, ..Cleaner::new(end, end, 0) }
    }

    /// Keys are indexed up to this offset, and no record from this offset on is changed.
    pub fn end(&self) -> Offset {
        self.end
    }

    /// Tombstones and markers below this offset have been retained long enough, and are removed.
    pub fn horizon(&self) -> Offset {
        self.horizon
    }

    /// Indexes a batch's keys from offset `from` on, and returns whether later batches are wanted.
    /// If the offset map fills up, the pass ends at the first key that does not fit.
    pub fn index(
        &mut self,
        (header, batch): (Header, &[u8]),
        from: Offset,
        aborts: &AbortedTransactions,
    ) -> Result<bool, InvalidBatch> {
        if header.next_offset() <= from || aborts.of(&header).is_some() {
            self.leaves_tombstones |= header.next_offset() > from;
            return Ok(true);
        }
        for record in Records::open(batch, INFLATED_BYTES_MAX)?.iter() {
            let record = record?;
            let key = record.key.filter(|_| record.offset >= from && !header.is_control());
            if record.offset >= self.end
                || key.is_some_and(|it| !self.keys.insert(it, record.offset))
            {
                self.end = self.end.min(record.offset);
                return Ok(false);
            }
            self.leaves_tombstones |=
                header.is_control() || key.is_some() && record.value.is_none();
        }
        Ok(true)
    }

    /// After the offset map has filled up: notes which of its keys a later batch replaces, with the
    /// records below `until`.
    pub fn index_later(
        &mut self,
        (header, batch): (Header, &[u8]),
        until: Offset,
        aborts: &AbortedTransactions,
    ) -> Result<(), InvalidBatch> {
        if header.is_control() || aborts.of(&header).is_some() {
            return Ok(());
        }
        for record in Records::open(batch, INFLATED_BYTES_MAX)?.iter() {
            let record = record?;
            if let Some(key) = record.key.filter(|_| (self.end..until).contains(&record.offset)) {
                self.keys.update(key, record.offset);
            }
        }
        Ok(())
    }

    /// Empties the offset map, so that the same pass can index other keys, up to `end`.
    pub fn restart(&mut self, end: Offset) {
        self.keys.clear();
        self.end = end;
    }

    pub fn clean(
        &self,
        (header, batch): (Header, &[u8]),
        aborts: &AbortedTransactions,
    ) -> Result<Cleaned, InvalidBatch> {
        let is_aborted = aborts.of(&header).is_some();
        let (batch, has_any) = batch::retain(batch, |it| self.keeps(&header, is_aborted, it))?;
        let has_content =
            if header.is_control() { header.base_offset >= self.horizon } else { has_any };
        // The batch at the pass's end is kept, so that a consumer can advance to that offset.
        Ok(Cleaned { batch, is_needed: has_content || header.next_offset() >= self.end })
    }

    fn keeps(&self, header: &Header, is_aborted: bool, record: &Record) -> bool {
        if header.is_control() || record.offset >= self.end {
            return true;
        }
        // A record without a key is from before the topic was compacted.
        let is_last = record.key.is_some_and(|key| !self.keys.is_superseded(key, record.offset));
        let is_expired = record.value.is_none() && record.offset < self.horizon;
        is_last && !is_aborted && !is_expired && !self.erases
    }

    /// The partition's progress once this pass has ended, at `now_ms`.
    pub fn progress(&self, before: Compacted, now_ms: i64) -> Compacted {
        before.after(self.end, self.horizon, self.leaves_tombstones.then_some(now_ms))
    }
}

/// Aborted transactions, by producer id and marker offset.
pub struct AbortedTransactions(BTreeMap<(i64, Offset), AbortedTransaction>);

impl From<Vec<AbortedTransaction>> for AbortedTransactions {
    fn from(aborted: Vec<AbortedTransaction>) -> AbortedTransactions {
        let by_marker = aborted.into_iter().map(|it| ((it.producer_id, it.marker_offset), it));
        AbortedTransactions(by_marker.collect())
    }
}

impl AbortedTransactions {
    /// The aborted transaction that a batch belongs to, or is the marker of.
    pub(super) fn of(&self, header: &Header) -> Option<AbortedTransaction> {
        let (_, next) = self.0.range((header.producer_id, header.base_offset)..).next()?;
        let is_within =
            next.producer_id == header.producer_id && next.first_offset <= header.base_offset;
        (header.is_transactional() && is_within).then_some(*next)
    }
}
