//! A sealed segment's index file, which is mapped only while it is among the last to be loaded.
//!
//! No file is held open. Each load checks the file's checksum, and that it ends where the segment
//! does.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use esker_host::disk::{Disk, is_unreadable, mapping_budget};
use esker_host::rig::scaled;
use parking_lot::Mutex;

use super::frame::Cursor;
use super::index::Index;

/// Indexes get one in this many of the files' mappings.
const BUDGET_PARTS: usize = 8;

type Slot = Mutex<Option<Arc<Index>>>;

/// The process's mapped indexes, in the order in which they were loaded.
static LOADED: Mutex<VecDeque<Weak<Slot>>> = Mutex::new(VecDeque::new());

pub(super) fn path_of(segment: &Path) -> PathBuf {
    segment.with_extension("index")
}

pub(super) struct IndexFile {
    disk: Arc<dyn Disk>,
    slot: Arc<Slot>,
}

impl IndexFile {
    /// The index file of the segment at `segment`, and its last row, if it is intact.
    pub fn open(disk: &Arc<dyn Disk>, segment: &Path) -> Option<(IndexFile, Cursor)> {
        let (index, end) = load(&**disk, segment).ok()??;
        let file = IndexFile { disk: disk.clone(), slot: Arc::default() };
        file.keep(index);
        Some((file, end))
    }

    /// Returns `None` if the file is no longer an intact index that ends at `end`.
    pub fn index(&self, segment: &Path, end: Cursor) -> io::Result<Option<Arc<Index>>> {
        let kept = self.slot.lock().clone();
        if kept.is_some() {
            return Ok(kept);
        }
        match load(&*self.disk, segment) {
            Ok(Some((index, found_end))) if found_end == end => Ok(Some(self.keep(index))),
            Ok(_) => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::NotFound || is_unreadable(&error) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Whether the disk could read all the mapped rows that were looked at so far.
    pub fn is_readable(&self) -> bool {
        self.slot.lock().as_ref().is_none_or(|index| index.is_readable())
    }

    fn keep(&self, index: Index) -> Arc<Index> {
        let index = Arc::new(index);
        *self.slot.lock() = Some(index.clone());
        let mut loaded = LOADED.lock();
        loaded.push_back(Arc::downgrade(&self.slot));
        let is_full = loaded.len() > scaled(mapping_budget() / BUDGET_PARTS, 2);
        let oldest = if is_full { loaded.pop_front() } else { None };
        drop(loaded);
        if let Some(slot) = oldest.and_then(|slot| slot.upgrade()) {
            *slot.lock() = None;
        }
        index
    }
}

fn load(disk: &dyn Disk, segment: &Path) -> io::Result<Option<(Index, Cursor)>> {
    let file = disk.open_read_only(&path_of(segment))?;
    Ok(Index::decode(file.map(0..file.size_bytes())?))
}
