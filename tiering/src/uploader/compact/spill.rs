//! Finds the superseded records of the keys that do not fit in a pass's offset map.
//!
//! Those keys are sorted on the disk, and merged with the keys of the records that are compacted
//! already. Every record but the last of its key is superseded, and those offsets are sorted in
//! turn, so that the pass can read them beside the records. The last records' keys become the
//! [`KeyIndex`], which saves the next pass from reading the compacted records for their keys.
//!
//! The result lists what to remove, and not what to keep, so a key that is missing here can't lose
//! a record. Every call that returns an `io::Result` blocks. After an error, drop the spill.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use esker_types::Offset;

use super::key::KeyEntry;
use super::runs::{Merge, Run, RunWriter, Sorter};
use super::workspace::{TemporaryFile, Workspace};

/// The keys of the records that a pass has left, with their offsets, in a temporary file. It is a
/// cache, and holds only while no offset is given to another record.
#[derive(Clone)]
pub struct KeyIndex {
    offsets: Range<Offset>,
    run: Run,
}

impl KeyIndex {
    /// It has no key of a record below this.
    pub fn start(&self) -> Offset {
        self.offsets.start
    }

    /// Where its pass ended.
    pub fn end(&self) -> Offset {
        self.offsets.end
    }

    /// Whether it has the keys of the records in `compacted`, and of no later record.
    pub(super) fn covers(&self, compacted: &Range<Offset>) -> bool {
        self.offsets.start <= compacted.start && self.offsets.end == compacted.end
    }
}

pub struct Spill {
    workspace: Arc<Workspace>,
    /// All that the pass covers.
    offsets: Range<Offset>,
    horizon: Offset,
    pub keys: Sorter<KeyEntry>,
    superseded: Sorter<Offset>,
    /// The last pass's index until the keys are merged, and then this pass's.
    index: Option<KeyIndex>,
    stage: Stage,
}

enum Stage {
    SortingKeys,
    MergingKeys(Box<KeyMerge>),
    SortingOffsets,
    Merged(SupersededOffsets),
}

struct KeyMerge {
    entries: Merge<KeyEntry>,
    index: RunWriter<KeyEntry>,
    indexed_count: usize,
}

impl Spill {
    pub fn new(
        workspace: &Arc<Workspace>,
        offsets: Range<Offset>,
        horizon: Offset,
        index: Option<KeyIndex>,
    ) -> Spill {
        Spill {
            workspace: workspace.clone(),
            offsets,
            horizon,
            keys: Sorter::new(workspace),
            superseded: Sorter::new(workspace),
            index,
            stage: Stage::SortingKeys,
        }
    }

    pub fn index(&self) -> Option<&KeyIndex> {
        self.index.as_ref()
    }

    /// Call this only after the merge, which needs the last pass's index.
    pub fn drop_index(&mut self) {
        self.index = None;
    }

    pub fn is_over_limit(&self) -> bool {
        self.workspace.is_over_limit()
    }

    /// `None` until the merge has ended.
    pub fn superseded(&self) -> Option<&SupersededOffsets> {
        match &self.stage {
            Stage::Merged(superseded) => Some(superseded),
            _ => None,
        }
    }

    /// Does a bounded part of the merge, after the last key has been pushed.
    pub fn merge_some(&mut self) -> io::Result<()> {
        self.stage = match std::mem::replace(&mut self.stage, Stage::SortingKeys) {
            Stage::SortingKeys => match self.keys.finish_some()? {
                Some(runs) => self.begin_key_merge(runs)?,
                None => Stage::SortingKeys,
            },
            Stage::MergingKeys(merge) => self.merge_keys(merge)?,
            Stage::SortingOffsets => match self.superseded.finish_some()? {
                Some(runs) => Stage::Merged(SupersededOffsets::new(runs)?),
                None => Stage::SortingOffsets,
            },
            Stage::Merged(superseded) => Stage::Merged(superseded),
        };
        Ok(())
    }

    fn begin_key_merge(&mut self, mut runs: Vec<Run>) -> io::Result<Stage> {
        runs.extend(self.index.take().map(|index| index.run));
        let entries = Merge::new(runs)?;
        let index = RunWriter::new(TemporaryFile::create(&self.workspace)?);
        Ok(Stage::MergingKeys(Box::new(KeyMerge { entries, index, indexed_count: 0 })))
    }

    fn merge_keys(&mut self, mut merge: Box<KeyMerge>) -> io::Result<Stage> {
        for _ in 0..self.workspace.keys_max {
            let Some(entry) = merge.entries.pop()? else {
                // With fewer keys, the next pass will probably not need the disk.
                if merge.indexed_count > self.workspace.keys_max / 2 {
                    let run = merge.index.finish()?;
                    self.index = Some(KeyIndex { offsets: self.offsets.clone(), run });
                }
                return Ok(Stage::SortingOffsets);
            };
            let offset = entry.version.offset();
            let is_expired = entry.version.is_tombstone() && offset < self.horizon;
            match merge.entries.peek().filter(|next| next.key == entry.key) {
                Some(next) if next.version.offset() > offset => self.supersede(offset)?,
                // A read that was tried again has pushed the same record twice.
                Some(_) => {}
                None if is_expired || offset < self.offsets.start => {}
                None => {
                    merge.index.push(entry)?;
                    merge.indexed_count += 1;
                }
            }
        }
        Ok(Stage::MergingKeys(merge))
    }

    fn supersede(&mut self, offset: Offset) -> io::Result<()> {
        if self.superseded.is_full() {
            self.superseded.write_run()?;
        }
        self.superseded.push(offset);
        Ok(())
    }

    /// Reads the superseded offsets within `offsets` into memory, and some that follow.
    pub fn load(&mut self, offsets: Range<Offset>) -> io::Result<()> {
        match &mut self.stage {
            Stage::Merged(superseded) => superseded.load(offsets, self.workspace.keys_max / 8),
            _ => Ok(()),
        }
    }
}

/// A window that moves over the sorted offsets.
pub struct SupersededOffsets {
    runs: Vec<Run>,
    /// All the offsets from `start` up to the first unread one.
    loaded: Vec<Offset>,
    start: Offset,
    unread: Merge<Offset>,
}

impl SupersededOffsets {
    fn new(runs: Vec<Run>) -> io::Result<SupersededOffsets> {
        let unread = Merge::new(runs.clone())?;
        Ok(SupersededOffsets { runs, loaded: Vec::new(), start: Offset(0), unread })
    }

    pub fn has_loaded(&self, offsets: &Range<Offset>) -> bool {
        self.start <= offsets.start && self.unread.peek().is_none_or(|next| next >= offsets.end)
    }

    /// Whether `offset` is among those that are loaded.
    pub fn contains(&self, offset: Offset) -> bool {
        self.loaded.binary_search(&offset).is_ok()
    }

    fn load(&mut self, offsets: Range<Offset>, count_min: usize) -> io::Result<()> {
        // The pass goes back only to try a step again, or after it has measured its result.
        if offsets.start < self.start {
            *self = SupersededOffsets::new(self.runs.clone())?;
        }
        self.start = offsets.start;
        self.loaded.retain(|offset| *offset >= offsets.start);
        while let Some(next) = self.unread.peek()
            && (next < offsets.end || self.loaded.len() < count_min)
        {
            self.unread.pop()?;
            if next >= offsets.start {
                self.loaded.push(next);
            }
        }
        Ok(())
    }
}
