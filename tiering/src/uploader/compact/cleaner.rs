//! Decides which records one compaction pass keeps, wherever they are stored.
//!
//! The caller reads the records, and takes these steps in order:
//!
//! 1. [`Cleaner::index`] for the records that are new since the last pass;
//! 2. [`Cleaner::index_compacted`] for the offsets that [`Cleaner::unindexed`] names, if any;
//! 3. [`Cleaner::merge`], while [`Cleaner::needs_merge`];
//! 4. [`Cleaner::clean`] for all the records.
//!
//! The first keys stay in the offset map, and any others go to the disk. If the disk fails at any
//! step, the cleaner goes on with the map alone, and its end moves back to the first record whose
//! key did not fit.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use esker_segment::AbortedTransaction;
use esker_segment::batch::{self, Header, INFLATED_BYTES_MAX, InvalidBatch, Record, Records};
use esker_types::Offset;

use super::key::{Key, KeyEntry};
use super::offset_map::OffsetMap;
use super::progress::Compacted;
use super::spill::{KeyIndex, Spill, SupersededOffsets};
use super::workspace::{Workspace, too_little_room};

pub struct Cleaner {
    keys: OffsetMap,
    /// `None` once the disk has failed, or has turned out not to be needed.
    spill: Option<Box<Spill>>,
    /// The first record whose key went to the disk.
    spilled_from: Option<Offset>,
    has_begun_merge: bool,
    /// The records that earlier passes have compacted.
    compacted: Range<Offset>,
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
    /// A pass over `offsets`, after the progress `before`. The records below `offsets` must be
    /// gone for good, or stored elsewhere. `index` is what an earlier pass has left, and is used
    /// only if it fits that progress.
    pub fn new(
        workspace: &Arc<Workspace>,
        offsets: Range<Offset>,
        horizon: Offset,
        before: &Compacted,
        index: Option<KeyIndex>,
    ) -> Cleaner {
        let (compacted, end) = (offsets.start..before.end(), offsets.end);
        let index = index.filter(|index| index.covers(&compacted));
        Cleaner {
            keys: OffsetMap::new(workspace.keys_max),
            spill: Some(Box::new(Spill::new(workspace, offsets, horizon, index))),
            spilled_from: None,
            has_begun_merge: false,
            compacted,
            end,
            horizon,
            leaves_tombstones: false,
            erases: false,
        }
    }

    pub(super) fn erasing(end: Offset) -> Cleaner {
        Cleaner {
            keys: OffsetMap::new(0),
            spill: None,
            spilled_from: None,
            has_begun_merge: false,
            compacted: Range::default(),
            end,
            horizon: end,
            leaves_tombstones: false,
            erases: true,
        }
    }

    /// Where the pass's offsets begin.
    pub(super) fn start(&self) -> Offset {
        self.compacted.start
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
    pub async fn index(
        &mut self,
        (header, batch): (Header, &[u8]),
        from: Offset,
        aborts: &AbortedTransactions,
    ) -> Result<bool, InvalidBatch> {
        if header.next_offset() <= from || aborts.of(&header).is_some() {
            self.leaves_tombstones |= header.next_offset() > from;
            return Ok(true);
        }
        let mut done = 0;
        while let Some(count) = self.index_records((header, batch), from, done)? {
            done = count;
            self.write_keys().await;
        }
        Ok(header.next_offset() <= self.end)
    }

    /// Skips `done` records. If keys have to be written to the disk before the batch's end, returns
    /// how many records are done by then.
    fn index_records(
        &mut self,
        (header, batch): (Header, &[u8]),
        from: Offset,
        done: usize,
    ) -> Result<Option<usize>, InvalidBatch> {
        let records = Records::open(batch, INFLATED_BYTES_MAX)?;
        for (number, record) in records.iter().enumerate().skip(done) {
            let record = record?;
            let offset = record.offset;
            if offset >= self.end {
                break;
            }
            let entry = KeyEntry::of(&record).filter(|_| offset >= from && !header.is_control());
            if let Some(entry) = entry
                && !self.keys.insert(entry)
            {
                let Some(spill) = &mut self.spill else {
                    self.end = offset;
                    break;
                };
                self.spilled_from.get_or_insert(offset);
                if spill.keys.is_full() {
                    return Ok(Some(number));
                }
                spill.keys.push(entry);
            }
            self.leaves_tombstones |=
                header.is_control() || entry.is_some_and(|it| it.version.is_tombstone());
        }
        Ok(None)
    }

    /// The compacted records whose keys are needed too. There are none unless keys have gone to the
    /// disk, and the last pass has left no index.
    pub fn unindexed(&self) -> Range<Offset> {
        let lacks_index = self.spill.as_ref().is_some_and(|spill| spill.index().is_none());
        if lacks_index && self.spilled_from.is_some() && !self.compacted.is_empty() {
            self.compacted.clone()
        } else {
            Range::default()
        }
    }

    /// Indexes a batch's keys within [`Cleaner::unindexed`], and returns whether later batches are
    /// wanted.
    pub async fn index_compacted(
        &mut self,
        (header, batch): (Header, &[u8]),
        aborts: &AbortedTransactions,
    ) -> Result<bool, InvalidBatch> {
        if !header.is_control() && aborts.of(&header).is_none() {
            let mut done = 0;
            while let Some(count) = self.index_compacted_records(batch, done)? {
                done = count;
                self.write_keys().await;
            }
        }
        Ok(header.next_offset() < self.unindexed().end)
    }

    /// Takes and returns counts as [`Cleaner::index_records`] does.
    fn index_compacted_records(
        &mut self,
        batch: &[u8],
        done: usize,
    ) -> Result<Option<usize>, InvalidBatch> {
        let Some(spill) = &mut self.spill else { return Ok(None) };
        let records = Records::open(batch, INFLATED_BYTES_MAX)?;
        for (number, record) in records.iter().enumerate().skip(done) {
            let record = record?;
            if self.compacted.contains(&record.offset)
                && let Some(entry) = KeyEntry::of(&record)
                && !self.keys.is_superseded(&entry.key, record.offset)
            {
                if spill.keys.is_full() {
                    return Ok(Some(number));
                }
                spill.keys.push(entry);
            }
        }
        Ok(None)
    }

    /// Without the disk, after the offset map has filled up: notes which of its keys a later batch
    /// replaces, with the records below `until`.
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
            if (self.end..until).contains(&record.offset)
                && let Some(entry) = KeyEntry::of(&record)
            {
                self.keys.update(entry);
            }
        }
        Ok(())
    }

    /// Empties the offset map, so that the same pass can index other keys, up to `end`. It then
    /// does without the disk.
    pub fn restart(&mut self, end: Offset) {
        self.keys.clear();
        self.spill = None;
        self.end = end;
    }

    pub fn needs_merge(&self) -> bool {
        self.spill.is_some() && self.superseded().is_none()
    }

    /// Does a part of the work between indexing and cleaning.
    pub async fn merge(&mut self) {
        if !self.has_begun_merge {
            // An index is brought up to date even if the map has held all the new keys.
            if self.spilled_from.is_none() && self.key_index().is_none() {
                self.spill = None;
            }
            self.write_keys().await;
            // The map's keys make one run, so the order in which they come does not matter.
            if let Some(spill) = &mut self.spill {
                self.keys.entries().for_each(|entry| spill.keys.push(entry));
            }
            self.has_begun_merge = true;
        }
        self.on_disk(Spill::merge_some).await;
    }

    async fn write_keys(&mut self) {
        self.on_disk(|spill: &mut Spill| spill.keys.write_run()).await;
    }

    async fn on_disk(&mut self, work: impl FnOnce(&mut Spill) -> io::Result<()> + Send + 'static) {
        let Some(mut spill) = self.spill.take() else { return };
        // Until the spill is back, the pass reaches only as far as the map does.
        let end = self.end;
        self.end = self.spilled_from.unwrap_or(end);
        let task = esker_host::spawn_blocking(move || -> io::Result<Box<Spill>> {
            work(&mut spill)?;
            Ok(spill)
        });
        match task.await.unwrap_or_else(|error| Err(io::Error::other(error))) {
            Ok(spill) => {
                self.spill = Some(spill);
                self.end = end;
            }
            Err(error) => warn_of_disk(&error),
        }
    }

    /// Gives up the keys on the disk, if records need their room. After the merge, the pass keeps its
    /// list of superseded offsets, which is small, and still reaches its end.
    pub(super) fn keep_within_room(&mut self) {
        let Some(spill) = self.spill.as_mut().filter(|it| it.is_over_limit()) else { return };
        if spill.superseded().is_some() {
            spill.drop_index();
        } else if self.spilled_from.is_some() || self.has_begun_merge || spill.index().is_some() {
            self.spill = None;
            self.end = self.spilled_from.unwrap_or(self.end);
            warn_of_disk(&too_little_room());
        }
    }

    fn superseded(&self) -> Option<&SupersededOffsets> {
        self.spill.as_ref()?.superseded()
    }

    pub async fn clean(
        &mut self,
        (header, batch): (Header, &[u8]),
        aborts: &AbortedTransactions,
    ) -> Result<Cleaned, InvalidBatch> {
        self.keep_within_room();
        let offsets = header.base_offset..header.next_offset();
        if self.superseded().is_some_and(|superseded| !superseded.has_loaded(&offsets)) {
            self.on_disk(move |spill: &mut Spill| spill.load(offsets)).await;
        }
        let is_aborted = aborts.of(&header).is_some();
        let (batch, has_any) = batch::retain(batch, |it| self.keeps(&header, is_aborted, it))?;
        let has_content =
            if header.is_control() { header.base_offset >= self.horizon } else { has_any };
        // The batch at the pass's end is kept, so that a consumer can advance to that offset.
        Ok(Cleaned { batch, is_needed: has_content || header.next_offset() >= self.end })
    }

    fn keeps(&self, header: &Header, is_aborted: bool, record: &Record) -> bool {
        let offset = record.offset;
        if header.is_control() || offset >= self.end {
            return true;
        }
        // A record without a key is from before the topic was compacted.
        let is_last = self.superseded().is_none_or(|superseded| !superseded.contains(offset))
            && record.key.is_some_and(|key| !self.keys.is_superseded(&Key::of(key), offset));
        let is_expired = record.value.is_none() && offset < self.horizon;
        is_last && !is_aborted && !is_expired && !self.erases
    }

    /// After the merge, the index to give to the next pass.
    pub fn key_index(&self) -> Option<KeyIndex> {
        self.spill.as_ref()?.index().cloned()
    }

    /// After the merge, frees the room that [`Cleaner::key_index`] takes. This pass does not need it.
    pub fn drop_key_index(&mut self) {
        if let Some(spill) = &mut self.spill {
            spill.drop_index();
        }
    }

    /// The partition's progress once this pass has ended, at `now_ms`.
    pub fn progress(&self, before: Compacted, now_ms: i64) -> Compacted {
        before.after(self.end, self.horizon, self.leaves_tombstones.then_some(now_ms))
    }
}

fn warn_of_disk(error: &io::Error) {
    tracing::warn!(
        "a compaction pass can't keep its keys on the disk, so compaction will read more: {error}"
    );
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
