//! Opening a log, after a clean stop or a crash at any moment.
//!
//! Segments are read in the order they were made, and a later one overrides whatever earlier ones
//! hold from its first index on. The log is then the unbroken run that holds the checkpoint's base.
//! A break past the checkpoint is a torn write, and is cut. A break before it is damage.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;

use esker_segment::{Damage, Segment};

use crate::journal::Journal;
use crate::log::{Log, Stored};
use crate::state::{Checkpoint, StateFile};

impl Log {
    /// Opens the log in `name`, a directory under the journal's, or makes an empty one. What it
    /// finds may be only in the page cache, until [`Log::sync`] and [`Log::sync_state`] are done.
    pub fn open(journal: Arc<Journal>, name: &Path) -> io::Result<Log> {
        let directory = journal.root.join(name);
        journal.disk.create_directory(&directory)?;
        let state = StateFile::open(&journal, &directory)?;
        let Checkpoint { base, applied, .. } = state.checkpoint;

        let (mut segments, mut unused) = (VecDeque::<Stored>::new(), Vec::new());
        let mut next_serial = 0;
        for (serial, tracked) in journal.open_all(&directory, "segment")? {
            next_serial = serial + 1;
            let Some(segment) = Segment::open(tracked.file.clone(), &tracked.path)? else {
                unused.push(tracked);
                continue;
            };
            let kept =
                segments.partition_point(|old| old.segment.start().index < segment.start().index);
            unused.extend(segments.drain(kept..).map(|old| old.tracked));
            segments.push_back(Stored { segment, tracked });
        }

        let last_term = segments.back().map(|last| last.segment.start().term).unwrap_or_default();
        let mut run = VecDeque::<Stored>::new();
        while let Some(mut stored) = segments.pop_front() {
            let start = stored.segment.start();
            let follows = run.back().is_some_and(|last| last.segment.end().at == start);
            if !follows && start.index > base.index {
                unused.push(stored.tracked);
                unused.extend(segments.drain(..).map(|cut| cut.tracked));
                break;
            }
            if !follows {
                unused.extend(run.drain(..).map(|old| old.tracked));
            }
            let limit = segments.front().map(|next| next.segment.start().index);
            load(&journal, &mut stored, limit, applied.index)?;
            run.push_back(stored);
        }

        let end = run.back().map(|last| last.segment.end());
        let holder = run.iter().rfind(|stored| stored.segment.start().index < applied.index);
        let reached =
            holder.map(|stored| stored.segment.seek(|cursor| cursor.at.index > applied.index));
        let reached = reached.transpose()?;
        if applied.index > base.index && reached.is_none_or(|cursor| cursor.at != applied) {
            let path = holder.map_or(directory, |stored| stored.tracked.path.clone());
            let (byte, offset) =
                reached.map_or((0, base.offset), |cursor| (cursor.byte, cursor.at.offset));
            let reason = "entries that were synced are missing or unreadable from there on";
            return Err(Damage { path, byte, offset, reason }.into());
        }
        // A vote is durable before any entry of its term is written.
        if end.map_or(last_term, |end| end.at.term.max(last_term))
            > state.vote.unwrap_or_default().term
        {
            let path = state.files().last().map_or(directory, |file| file.path.clone());
            return Err(Damage {
                path,
                byte: 0,
                offset: base.offset,
                reason: "the vote is missing",
            }
            .into());
        }

        let unsynced = run.iter().map(|stored| stored.tracked.clone()).collect();
        let overridden = unused;
        let mut log =
            Log { journal, directory, state, segments: run, unsynced, overridden, next_serial };
        match end {
            None => log.start_segment(base)?,
            // A new segment overrides what was cut.
            Some(_) if !log.overridden.is_empty() => log.roll()?,
            Some(_) => {}
        }
        log.rebase()?;
        Ok(log)
    }
}

/// Finds the entries of a segment. `limit_index` is where the next one starts, if there is one.
fn load(
    journal: &Journal,
    stored: &mut Stored,
    limit_index: Option<u64>,
    synced_index: u64,
) -> io::Result<()> {
    let Some(limit_index) = limit_index else {
        return stored.segment.recover(u64::MAX, synced_index);
    };
    // An index file can reach the disk before the entries that it describes.
    if limit_index <= synced_index {
        stored.tracked.assume_durable();
        let file = journal.disk.open(&stored.index_path());
        let index = file.and_then(|file| file.map(0..file.size_bytes()));
        if index.is_ok_and(|index| stored.segment.adopt_index(index, limit_index)) {
            return Ok(());
        }
    }
    // Check every CRC: this may be an evicted file that a crash brought back, torn tail and all.
    stored.segment.recover(limit_index, 0)?;
    stored.seal(journal)
}
