//! Verifying an open log, and repairing the damage that needs no peer's copy.
//!
//! An open log has its state and its segments' headers in memory, and keeps even a removed segment
//! open. So all but the entries' own bytes can be written again from here. The exception is a
//! segment that the disk had closed before it was removed: the log must then be opened again.

use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;

use esker_segment::{Damage, FileExtent, Segment};
use esker_types::Offset;

use crate::files::{open_if_exists, read_if_exists};
use crate::journal::TrackedFile;
use crate::log::{Log, StoredSegment};

const COPY_BYTES: u64 = 1 << 20;

impl Log {
    /// The indexes at which reads have failed, until [`FileExtent::check`] passes them.
    pub fn suspects(&self) -> Vec<u64> {
        self.segments.iter().flat_map(|stored| stored.segment.suspects()).collect()
    }

    /// Whether [`Log::suspects`] or [`Log::take_repaired`] would return anything.
    pub fn has_found_damage(&self) -> bool {
        !self.repaired_damage.is_empty() || !self.suspects().is_empty()
    }

    /// The entries that share a row of the index with entry `index`: all batches, or all markers.
    pub fn span(&self, index: u64) -> Option<FileExtent> {
        let segment = &self.segments[self.holder(index)].segment;
        let is_held = (self.start().index..self.end().index).contains(&index);
        is_held.then(|| segment.span(|start| start.at.index <= index))?.ok()
    }

    /// The damage that the log has repaired by itself since the last call.
    pub fn take_repaired(&mut self) -> Vec<Damage> {
        std::mem::take(&mut self.repaired_damage)
    }

    /// Checks the state file and the durable watermark.
    pub fn verify_and_repair_state(&mut self) -> io::Result<()> {
        self.check_open()?;
        let watermark = self.watermark.clone();
        let mut watermark = watermark.lock();
        if watermark.verify_and_repair()? {
            self.note_repaired(&watermark.path, "it is missing or unreadable");
        }
        drop(watermark);
        self.state.prune(&self.journal)?;
        if let Some(damage) = self.state.check(&self.journal)? {
            self.state.rewrite(&self.journal, &self.directory)?;
            // The result can be ignored here: after a failed sync, every later sync of the file
            // fails too.
            self.sync_state(drop);
            self.repaired_damage.push(damage);
        }
        Ok(())
    }

    /// Checks the name, the header and the index file of the segment that holds entry `index`.
    /// After an error that is [`Damage`], open the log again.
    pub fn verify_and_repair_segment(&mut self, index: u64) -> io::Result<()> {
        self.check_open()?;
        let (number, disk) = (self.holder(index), self.journal.disk.clone());
        let path = self.segments[number].tracked.path.clone();
        if self.segments[number].segment.repair_header()? {
            self.sync_repaired(index)?;
            self.note_repaired(&path, "its header is unreadable");
        }
        if open_if_exists(&*disk, &path)?.is_none() {
            disk.create_directory(&self.directory)?;
            if number + 1 == self.segments.len() {
                self.roll()?;
                self.sync(drop);
            }
            // An empty segment is overridden by the one after it.
            if self.segments[number].tracked.path == path {
                let copy = self.copy(&self.segments[number].tracked)?;
                self.reindex(number, copy)?;
            }
            self.note_repaired(&path, "it has gone");
        } else if number + 1 < self.segments.len() {
            let stored = &self.segments[number];
            let (path, tracked) = (stored.segment.index_path(), stored.tracked.clone());
            if !read_if_exists(&*disk, &path)?.is_some_and(|it| stored.segment.is_indexed_by(it)) {
                self.reindex(number, tracked)?;
                self.note_repaired(&path, "it is missing or unreadable");
            }
        }
        Ok(())
    }

    /// Syncs the segment that holds entry `index`, after a repair in place. A failure may concern any
    /// of its unsynced entries. So it is recorded, and returned as [`Damage`]: open the log again.
    pub fn sync_repaired(&self, index: u64) -> io::Result<()> {
        let tracked = &self.segments[self.holder(index)].tracked;
        self.journal.sync_and_record(tracked).map_err(|_| {
            let (path, offsets) = (tracked.path.clone(), Offset(0)..Offset(0));
            Damage { path, byte: 0, offsets, reason: "a sync of it has failed" }.into()
        })
    }

    fn holder(&self, index: u64) -> usize {
        self.segments.partition_point(|it| it.segment.start().index <= index).saturating_sub(1)
    }

    fn note_repaired(&mut self, path: &Path, reason: &'static str) {
        let offsets = Offset(0)..Offset(0);
        self.repaired_damage.push(Damage { path: path.to_owned(), byte: 0, offsets, reason });
    }

    /// Recreates a file that was removed while open, by copying it to its old path.
    fn copy(&self, removed: &TrackedFile) -> io::Result<Arc<TrackedFile>> {
        let disk = &*self.journal.disk;
        let copy = self.journal.track(disk.create(&removed.path)?, removed.path.clone());
        let size_bytes = removed.file.size_bytes();
        let written = (0..size_bytes).step_by(COPY_BYTES as usize).try_for_each(|position| {
            let mut bytes = vec![0; COPY_BYTES.min(size_bytes - position) as usize];
            removed.file.read_at(&mut bytes, position)?;
            copy.file.write_at(&mut [IoSlice::new(&bytes)], position)
        });
        let synced = written.and_then(|()| copy.sync_in_place(disk));
        synced.inspect_err(|_| _ = disk.remove(&copy.path))?;
        copy.assume_durable();
        Ok(copy)
    }

    /// Builds a sealed segment's index anew from `tracked`, without a look at the old one.
    fn reindex(&mut self, number: usize, tracked: Arc<TrackedFile>) -> io::Result<()> {
        let old = &self.segments[number].segment;
        let mut segment = Segment::open(tracked.file.clone(), &tracked.path)?;
        segment.iter_mut().try_for_each(|it| it.recover(old.end().at.index, u64::MAX).map(drop))?;
        let Some(segment) = segment.filter(|segment| segment.end() == old.end()) else {
            let (path, offsets) = (tracked.path.clone(), old.start().offset..old.end().at.offset);
            return Err(Damage { path, byte: 0, offsets, reason: "it can't be indexed" }.into());
        };
        let mut stored = StoredSegment { segment, tracked };
        stored.seal(&self.journal)?;
        self.segments[number] = stored;
        Ok(())
    }
}
