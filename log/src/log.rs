//! The log's changes: append, sync, truncate, roll and evict.
//!
//! A position lies between two entries. A checkpoint has two positions: its state reflects the
//! entries before `applied`, and the entries before `base` may be evicted.
//!
//! These invariants are asserted:
//!
//! - An append moves the end by one index for each entry, and a truncation moves it to its index.
//! - A checkpoint's base is not past its applied position.
//! - No entry from the checkpoint's base on is evicted.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::sync::Arc;

use esker_segment::{Damage, Entry, Position, Segment};
use parking_lot::Mutex;

use crate::journal::{Journal, TrackedFile};
use crate::state::{CatchUpTarget, Checkpoint, StateFile, Vote};
use crate::watermark::{DurableWatermark, Watermark};

/// One replica's entries, vote and checkpoint. After any error from a change, open it again.
pub struct Log {
    pub(crate) journal: Arc<Journal>,
    pub(crate) directory: PathBuf,
    pub(crate) state: StateFile,
    /// Never empty. Each starts where the one before ends, and the last is the active one.
    pub(crate) segments: VecDeque<StoredSegment>,
    /// The files that a sync has to look at: the active one, and any left with unsynced bytes.
    pub(crate) unsynced: Vec<Arc<TrackedFile>>,
    /// Segments that a truncation has replaced. A segment's header is the only record of the
    /// truncation that started it. If a second truncation replaces that segment, and its file were
    /// removed before the new header is durable, a crash would undo both truncations. So the file
    /// stays until then.
    pub(crate) overridden: Vec<Arc<TrackedFile>>,
    pub(crate) next_serial: u64,
    pub(crate) watermark: Arc<Mutex<DurableWatermark>>,
    pub(crate) repaired_damage: Vec<Damage>,
    /// The large batches that recovery has verified, by index, each cut to its header. Large
    /// batches cost the most to read, so this spares [`Log::replay`] a second read of them.
    pub(crate) checked: BTreeMap<u64, Entry>,
    /// It is set once this log has a cached checkpoint.
    pub(crate) page_cache_id: Option<String>,
    pub(crate) is_closed: bool,
}

pub(crate) struct StoredSegment {
    pub segment: Segment,
    pub tracked: Arc<TrackedFile>,
}

impl StoredSegment {
    /// Whether anything but `segment` and `tracked` can still read the file.
    fn has_readers(&self) -> bool {
        self.segment.has_extents() || Arc::strong_count(&self.tracked.file) > 2
    }

    /// Moves the index from the heap to a file. It is not synced: a torn one is rebuilt.
    pub fn seal(&mut self, journal: &Journal) -> io::Result<()> {
        let Some(bytes) = self.segment.encode_index() else { return Ok(()) };
        let path = self.segment.index_path();
        journal.disk.remove(&path).ok();
        journal.disk.create(&path)?.write_at(&mut [IoSlice::new(&bytes)], 0)?;
        self.segment.adopt_index(&journal.disk, self.segment.end().at.index);
        Ok(())
    }
}

impl Log {
    /// The position before the first entry that is still on disk.
    pub fn start(&self) -> Position {
        self.segments[0].segment.start()
    }

    /// The position after the last entry.
    pub fn end(&self) -> Position {
        self.active().end().at
    }

    /// The entries before this index are known to be durable. Later ones may be too.
    pub fn durable_index(&self) -> u64 {
        let synced = self.watermark.lock().durable.unwrap_or_default().end;
        synced.index.max(self.checkpoint().applied.index)
    }

    pub fn vote(&self) -> Option<Vote> {
        self.state.vote
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.state.checkpoint
    }

    /// The entry that the log has to reach before its replica may campaign, or vote freely.
    pub fn catch_up_target(&self) -> Option<CatchUpTarget> {
        self.catch_up_target_at(self.end())
    }

    /// What [`Log::catch_up_target`] would return if the log ended at `position`.
    pub fn catch_up_target_at(&self, position: Position) -> Option<CatchUpTarget> {
        self.state
            .catch_up_target
            .filter(|catch_up_target| CatchUpTarget::from(position) < *catch_up_target)
    }

    /// Releases the directory, so that the log can be opened again. Reads still work, and changes
    /// fail.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.remove_cached_checkpoint();
        // A new round keeps the syncs that are still in flight from raising the watermark.
        self.watermark.lock().round += 1;
    }

    /// Appends `entries`, in one write for each segment that they fall in. They are readable at
    /// once. A segment exceeds `segment_bytes` only if its first entry alone does.
    pub fn append(&mut self, mut entries: &[Entry], segment_bytes: u64) -> io::Result<()> {
        let end_index = self.end().index + entries.len() as u64;
        while !entries.is_empty() {
            let mut size_bytes = self.active().end().byte;
            let fitting = entries.iter().take_while(|entry| {
                size_bytes += entry.payload.bytes().len() as u64;
                size_bytes <= segment_bytes
            });
            // An empty segment takes at least one entry, however large.
            let is_empty = self.active().start() == self.end();
            let count_min = if is_empty { 1 } else { 0 };
            let count = fitting.count().max(count_min);
            if count == 0 || !self.active().is_appendable() {
                self.roll()?;
                continue;
            }
            let last = self.segments.len() - 1;
            self.segments[last].segment.append(&entries[..count])?;
            entries = &entries[count..];
        }
        assert_eq!(self.end().index, end_index, "an append left a hole");
        Ok(())
    }

    /// Calls `done`, on any thread, once every entry so far is durable.
    pub fn sync(&mut self, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let active = &self.segments[self.segments.len() - 1].tracked;
        self.unsynced.retain(|file| Arc::ptr_eq(file, active) || !file.is_durable());
        let synced = Watermark { end: self.end(), ..Watermark::default() };
        self.journal.sync(&self.unsynced, self.raising_watermark(synced, done));
    }

    /// Calls `done`, on any thread, once the vote and the checkpoint are durable.
    pub fn sync_state(&self, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let (term, catch_up_target) =
            (self.vote().unwrap_or_default().term, self.state.catch_up_target);
        let synced = Watermark { term, catch_up_target, ..Watermark::default() };
        self.journal.sync(self.state.files(), self.raising_watermark(synced, done));
    }

    fn raising_watermark<F: FnOnce(io::Result<()>)>(
        &self,
        synced: Watermark,
        done: F,
    ) -> impl FnOnce(io::Result<()>) + use<F> {
        let watermark =
            (!self.is_closed).then(|| (self.watermark.clone(), self.watermark.lock().round));
        move |result| match (result, watermark) {
            (Ok(()), Some((watermark, round))) => {
                let raised = watermark.lock().raise(round, synced);
                done(raised);
            }
            (result, _) => done(result),
        }
    }

    pub fn save_vote(&mut self, vote: Vote) -> io::Result<()> {
        self.check_open()?;
        self.state.save_vote(&self.journal, &self.directory, vote)
    }

    /// The caller has synced the entries between `checkpoint.base` and `checkpoint.applied`.
    pub fn save_checkpoint(&mut self, checkpoint: Checkpoint) -> io::Result<()> {
        let base_is_applied = checkpoint.base.index <= checkpoint.applied.index;
        assert!(base_is_applied, "a base is not applied yet");
        self.check_open()?;
        self.state.save_checkpoint(&self.journal, &self.directory, checkpoint)
    }

    /// Starts a new active segment.
    pub fn roll(&mut self) -> io::Result<()> {
        self.start_segment(self.end())
    }

    /// Forgets the entries from `index` on. The header of the next segment is what records that,
    /// so it is durable no later than the entries that replace them.
    pub fn truncate(&mut self, index: u64) -> io::Result<()> {
        if index >= self.end().index {
            return Ok(());
        }
        let at = self.position_at(index)?;
        self.watermark.lock().lower(at)?;
        if let Some(stored) =
            self.segments.iter_mut().rfind(|stored| stored.segment.start().index < index)
        {
            stored.segment.truncate(index)?;
        }
        self.start_segment(at)?;
        assert_eq!(self.end().index, index, "a truncation ended in another place");
        Ok(())
    }

    /// Makes sure that the log contains the base of its checkpoint, which must be durable. If the
    /// log does not, its entries are discarded, and it starts again at the base.
    pub fn align_with_checkpoint(&mut self) -> io::Result<()> {
        let base = self.checkpoint().base;
        let inside = (self.start().index..=self.end().index).contains(&base.index);
        if inside && self.position_at(base.index)? == base {
            return Ok(());
        }
        self.start_segment(base)?;
        self.remove_front(self.segments.len() - 1).map(drop)
    }

    /// Removes the sealed segments that end by both `index` and the checkpoint's base. The caller
    /// must make sure that a durable checkpoint's base has reached `index`. Readers keep what they
    /// hold. Overridden segments are removed too, if the headers that override them are durable.
    ///
    /// Closing a large file takes a while, so the caller chooses where to drop the segments.
    pub fn evict(&mut self, index: u64) -> io::Result<Vec<Segment>> {
        let index = index.min(self.checkpoint().base.index);
        let due = self.segments.partition_point(|stored| stored.segment.end().at.index <= index);
        let evicted = self.remove_front(due.min(self.segments.len() - 1))?;
        let is_kept = evicted.is_empty() || self.start().index <= self.checkpoint().base.index;
        assert!(is_kept, "entries were evicted that the checkpoint needs");
        Ok(evicted)
    }

    fn remove_front(&mut self, count: usize) -> io::Result<Vec<Segment>> {
        self.check_open()?;
        // A file that the disk has closed can't be opened once it has no name.
        let being_read = self.segments.iter().take(count).filter(|stored| stored.has_readers());
        let _descriptors: Vec<_> = being_read.map(|it| it.tracked.file.descriptor()).collect();
        let (removed, mut unused): (Vec<_>, Vec<_>) =
            self.segments.drain(..count).map(|stored| (stored.segment, stored.tracked)).unzip();
        // A segment is created with its header, so the first sync makes both its name and its
        // header durable.
        if self.unsynced.iter().all(|file| file.has_durable_name()) {
            unused.append(&mut self.overridden);
        }
        for tracked in unused {
            self.unsynced.retain(|file| !Arc::ptr_eq(file, &tracked));
            // A segment that was never sealed has no index file.
            self.journal.disk.remove(&tracked.path.with_extension("index")).ok();
            self.journal.remove(&tracked.path)?;
        }
        Ok(removed)
    }

    /// Starts a segment at `at`, in place of any that start there or later.
    pub(crate) fn start_segment(&mut self, at: Position) -> io::Result<()> {
        self.check_open()?;
        let tracked = self.journal.create(&self.directory, self.next_serial, "segment")?;
        self.next_serial += 1;
        let now_ms = self.journal.clock.now_ms();
        let segment = Segment::create(tracked.file.clone(), &tracked.path, at, now_ms);
        let segment = segment.inspect_err(|_| _ = self.journal.remove(&tracked.path))?;
        let kept = self.segments.partition_point(|stored| stored.segment.start().index < at.index);
        let replaced = self.segments.split_off(kept);
        // Forgets the batches from `at` on, which the new segment replaces.
        drop(self.checked.split_off(&at.index));
        self.unsynced.push(tracked.clone());
        self.segments.push_back(StoredSegment { segment, tracked });
        for stored in replaced {
            self.unsynced.retain(|file| !Arc::ptr_eq(file, &stored.tracked));
            self.overridden.push(stored.tracked);
        }
        if kept > 0 {
            self.segments[kept - 1].seal(&self.journal)?;
        }
        Ok(())
    }

    pub(crate) fn check_open(&self) -> io::Result<()> {
        if self.is_closed { Err(io::Error::other("the log is closed")) } else { Ok(()) }
    }

    pub(crate) fn active(&self) -> &Segment {
        &self.segments[self.segments.len() - 1].segment
    }
}
