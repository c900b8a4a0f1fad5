//! The cached checkpoint: an unsynced record of a log's state and index, which spares a start after
//! a kill the reading of all that came since the last checkpoint.
//!
//! A killed process leaves all its writes in the page cache. So the record names the page cache that
//! it was written to, and counts only there: not after a reboot, a remount or a copy.
//!
//! Even that cache can have lost a page, if a write-back failed while no process had the file open.
//! So the record never makes anything durable:
//!
//! - Every read checks the entries that it returns, as always.
//! - Entries that the start has skipped are verified by the first sync of their segment, which fails
//!   if one is not whole.
//! - A record is used only once, and closing the log removes it. So a log that is opened again after
//!   any failure is scanned in full.

use std::cmp::Ordering;
use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::rig::planted;
use esker_types::envelope::Format;
use serde::{Deserialize, Serialize};

use crate::files::{open_if_exists, read_if_exists};
use crate::journal::{Journal, TrackedFile};
use crate::log::{Log, StoredSegment};
use crate::state::{Checkpoint, Increment};

const FORMAT: Format = Format { magic: *b"ECCP", version: 1 };
const NAME: &str = "cached-checkpoint";

#[derive(Serialize, Deserialize)]
pub(crate) struct CachedCheckpoint {
    /// See [`esker_host::disk::Disk::page_cache_id`].
    page_cache: String,
    /// The checkpoint, without the chunks that the state file has.
    increment: Increment,
    /// The name of the active segment's file. Older segments had their index files by then.
    segment: String,
    /// The active segment's index, as an index file would hold it.
    index: Bytes,
    /// The state file's name and size, if all of it was durable.
    durable_state: Option<(String, u64)>,
}

fn name_of(file: &TrackedFile) -> String {
    file.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn name_and_size(file: &TrackedFile) -> (String, u64) {
    (name_of(file), file.file.size_bytes())
}

impl CachedCheckpoint {
    /// Returns the record in `directory` if it is valid, and makes sure that no later call does.
    pub fn take(journal: &Journal, directory: &Path) -> io::Result<Option<CachedCheckpoint>> {
        let (disk, path) = (&*journal.disk, directory.join(NAME));
        let Some(bytes) = read_if_exists(disk, &path)? else { return Ok(None) };
        let decoded = FORMAT.decode::<CachedCheckpoint>(&bytes).ok().map(|(cached, _)| cached);
        let page_cache = disk.page_cache_id(&path);
        // Removing the file would cost more, and it is about to be written again.
        let erase_magic = || disk.open(&path)?.write_at(&mut [IoSlice::new(&[0; 4])], 0);
        let is_valid = |cached: &CachedCheckpoint| {
            page_cache.as_ref() == Some(&cached.page_cache) || planted("resume-after-reboot")
        };
        match decoded {
            Some(cached) if is_valid(&cached) && erase_magic().is_ok() => Ok(Some(cached)),
            _ => journal.remove(&path).map(|()| None),
        }
    }

    /// Indexes as much of `stored` as this record covers, without reading it. `limit_index` is where
    /// the next segment starts, and the entries before `durable_index` are known to be synced.
    pub fn skip_entries(
        &self,
        journal: &Journal,
        stored: &mut StoredSegment,
        limit_index: Option<u64>,
        durable_index: u64,
    ) -> io::Result<()> {
        let StoredSegment { segment, tracked } = stored;
        // A name begins with its serial.
        let has_skipped = match name_of(tracked).cmp(&self.segment) {
            Ordering::Less => {
                limit_index.is_some_and(|end| segment.adopt_index(&journal.disk, end))
            }
            Ordering::Equal => {
                segment.resume_index(self.index.clone(), limit_index.unwrap_or(u64::MAX))
            }
            Ordering::Greater => false,
        };
        if has_skipped && durable_index < segment.end().at.index {
            tracked.verify_at_first_sync(segment.extent_from(durable_index)?);
        }
        Ok(())
    }

    /// The later of this record's checkpoint and the durable one of `log`.
    fn latest_checkpoint(self, log: &Log) -> Checkpoint {
        let durable = log.checkpoint();
        let is_later = |Checkpoint { base, applied, .. }: &Checkpoint| {
            applied.index > durable.applied.index
                && (durable.base.index..=applied.index).contains(&base.index)
                && log.position_at(applied.index).is_ok_and(|at| at == *applied)
        };
        // A state file that has lost a record may have given its numbers to other chunks.
        let cached = log.state.resolve(self.increment).filter(|_| log.repaired_damage.is_empty());
        cached.filter(is_later).unwrap_or_else(|| durable.clone())
    }
}

impl Log {
    /// Like [`Log::open`], but after a kill it reads only what follows the cached checkpoint. It then
    /// also returns the checkpoint to go on from, whose entries may be unsynced.
    ///
    /// Damage that is found in such a log may be only a torn write. Open the log again to find out.
    pub fn resume(journal: Arc<Journal>, name: &Path) -> io::Result<(Log, Option<Checkpoint>)> {
        let directory = journal.root.join(name);
        if let Some(cached) = CachedCheckpoint::take(&journal, &directory)?
            && journal.failed_in(&directory)?.is_empty()
            && let Ok(log) = Log::recover(journal.clone(), name, Some(&cached))
        {
            tracing::debug!(log = %name.display(), "resuming from a cached checkpoint");
            // This spares the start a sync of the file and of its directories.
            if let [state] = log.state.files()
                && cached.durable_state == Some(name_and_size(state))
            {
                state.assume_durable();
            }
            let mut checkpoint = cached.latest_checkpoint(&log);
            if planted("resume-keeps-old-state") {
                checkpoint = Checkpoint { applied: checkpoint.applied, ..log.checkpoint().clone() };
            }
            return Ok((log, Some(checkpoint)));
        }
        Ok((Log::recover(journal, name, None)?, None))
    }

    /// Records `checkpoint` for [`Log::resume`]. Nothing need be synced, and nothing is. Returns how
    /// many bytes it wrote. The log stays usable after an error.
    pub fn save_cached_checkpoint(&mut self, checkpoint: Checkpoint) -> io::Result<u64> {
        self.check_open()?;
        let (disk, path) = (&*self.journal.disk, self.directory.join(NAME));
        let file = open_if_exists(disk, &path)?.map_or_else(|| disk.create(&path), Ok)?;
        if self.page_cache_id.is_none() {
            self.page_cache_id = disk.page_cache_id(&path);
        }
        let active = &self.segments[self.segments.len() - 1];
        let (Some(page_cache), Some(index)) =
            (self.page_cache_id.clone(), active.segment.encode_index())
        else {
            return Ok(0);
        };
        let durable_state = match self.state.files() {
            [state] if state.is_durable() => Some(name_and_size(state)),
            _ => None,
        };
        let (segment, index) = (name_of(&active.tracked), Bytes::from(index));
        let increment = self.state.increment(&checkpoint, &self.state.checkpoint.chunks);
        let cached = CachedCheckpoint { page_cache, increment, segment, index, durable_state };
        let bytes = FORMAT.encode(&cached);
        file.write_at(&mut [IoSlice::new(&bytes)], 0)?;
        if planted("resume-after-reboot") {
            // A kernel may write this file back before the entries. The simulated disk seldom does.
            file.sync()?;
        }
        Ok(bytes.len() as u64)
    }

    /// If this fails, the record is used once more, which is safe.
    pub(crate) fn remove_cached_checkpoint(&mut self) {
        if self.page_cache_id.take().is_some() {
            self.journal.remove(&self.directory.join(NAME)).ok();
        }
    }
}
