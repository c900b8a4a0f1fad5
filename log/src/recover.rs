//! Opening a log, after a clean stop or a crash at any moment.
//!
//! Segments are read in the order they were made, and a later one overrides whatever earlier ones
//! hold from its first index on. The log is then the unbroken run that holds the checkpoint's
//! `base`, which is the first entry that is still needed.
//!
//! Two positions are known to have been synced: the checkpoint's `applied`, and the durable
//! watermark's end. A break before either is damage. A break past both is a torn write, and is cut
//! off. A sector that can't be read is damage wherever it stops the scan: see
//! [`crate::unreadable`].
//!
//! After a kill, a [`crate::cached_checkpoint`] spares most of the scan.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_segment::{Damage, Entry, Position, Segment};
use esker_types::{Offset, Term};
use parking_lot::Mutex;

use crate::cached_checkpoint::CachedCheckpoint;
use crate::journal::{Journal, TrackedFile};
use crate::log::{Log, StoredSegment};
use crate::state::{Checkpoint, StateFile, Vote};
use crate::unreadable::{JOURNAL_LOSS, has_journal_loss};
use crate::watermark::{DurableWatermark, Watermark};

/// The `synced_index` that makes [`Segment::recover`] verify every entry.
const NOTHING_SYNCED: u64 = 0;

impl Log {
    /// Opens the log in `name`, a directory under the journal's, or makes an empty one. What it
    /// finds may be only in the page cache, until [`Log::sync`] and [`Log::sync_state`] are done.
    ///
    /// It fails with [`Damage`] if the log may have lost a synced entry or vote. See
    /// [`crate::DamagedLog`].
    pub fn open(journal: Arc<Journal>, name: &Path) -> io::Result<Log> {
        // A cached checkpoint would not know of what the caller goes on to change.
        CachedCheckpoint::take(&journal, &journal.root.join(name))?;
        Log::recover(journal, name, None)
    }

    pub(crate) fn recover(
        journal: Arc<Journal>,
        name: &Path,
        cached: Option<&CachedCheckpoint>,
    ) -> io::Result<Log> {
        let directory = journal.root.join(name);
        let watermark = DurableWatermark::open(&journal, name)?;
        let mut state = StateFile::open(&journal, &directory)?;
        let Checkpoint { base, applied, .. } = state.checkpoint;
        let durable = watermark.durable.unwrap_or_default();
        let damage = |path: &Path, byte, from: Offset, reason| {
            let offsets = from..applied.offset.max(durable.end.offset);
            io::Error::from(Damage { path: path.to_owned(), byte, offsets, reason })
        };
        if let Some((path, reason)) = find_lost_writes(&journal, &directory)? {
            return Err(damage(&path, 0, applied.offset, reason));
        }
        // If an earlier attempt failed on an unreadable sector, `DamagedLog` may since have
        // permitted this attempt to do without the unreadable parts.
        let permitted = journal.unreadable_logs.get(&directory);
        // Forget what the earlier attempt found. This attempt sets the flag again if it applies.
        journal.unreadable_logs.update(&directory, |it| it.may_end_later = false);
        if let Some(state_damage) = state.unreadable.take() {
            if !permitted.may_skip_state {
                return Err(state_damage.into());
            }
            state.damage = Some(state_damage);
        }
        if base.index > applied.index {
            return Err(damage(&directory, 0, applied.offset, "its checkpoint contradicts itself"));
        }

        let SegmentFiles { segments, mut unused, next_serial, unreadable_headers } =
            open_segments(&journal, &directory)?;
        let has_no_segments = next_serial == 0;
        let should_exist = watermark.existed && !durable.was_removed;
        if should_exist && has_no_segments && state.vote.is_none() {
            return Err(damage(&directory, 0, Offset(0), "it has gone"));
        }

        let last_term = segments.back().map(|last| last.segment.start().term).unwrap_or_default();
        let LoadedSegments { segments: run, mut checked, unreadable_tail } =
            load_run(&journal, segments, &mut unused, base, applied, durable.end, cached)?;
        let segment_damage = unreadable_headers.first().cloned().or(unreadable_tail);

        let end = run.back().map(|last| last.segment.end());
        for synced in [applied, durable.end].into_iter().filter(|it| it.index > base.index) {
            if let Some((path, byte, offset)) = find_shortfall(&run, synced, &directory, base)? {
                let reason = "entries that were synced are missing or unreadable from there on";
                return Err(damage(path, byte, offset, reason));
            }
        }
        if let Some(segment_damage) = &segment_damage
            && !permitted.may_skip_entries
        {
            // The unreadable sector may hold acknowledged entries past the known end.
            // `DamagedLog::may_end_later` reports that to the repair.
            journal.unreadable_logs.update(&directory, |it| it.may_end_later = true);
            return Err(segment_damage.clone().into());
        }
        let last_position = end.map(|end| end.at);
        let mut repaired_damage =
            restore_vote(&mut state, durable, last_position, last_term, &directory)?;
        journal.disk.create_directory(&directory)?;
        for header in &unreadable_headers {
            journal.remove(&header.path)?;
            journal.disk.sync_directory(&directory)?;
        }
        if !repaired_damage.is_empty() {
            state.rewrite(&journal, &directory)?;
        }
        if durable.was_removed {
            // The log was removed on purpose when its replica moved away. Its missing vote is
            // therefore expected, and is not reported as damage.
            tracing::debug!(log = %name.display(), "a log has come back");
            repaired_damage.clear();
        }

        let mut log = Log {
            journal,
            directory,
            state,
            unsynced: run.iter().map(|stored| stored.tracked.clone()).collect(),
            segments: run,
            overridden: unused,
            next_serial,
            watermark: Arc::new(Mutex::new(watermark)),
            repaired_damage,
            // Only the entries from `applied` on will be replayed.
            checked: checked.split_off(&applied.index),
            page_cache_id: None,
            is_closed: false,
        };
        match end {
            None => log.start_segment(base)?,
            // A new segment overrides what was cut.
            Some(_) if !log.overridden.is_empty() || segment_damage.is_some() => log.roll()?,
            Some(_) => {}
        }
        // After a snapshot, the checkpoint's base can lie beyond the log's entries.
        log.align_with_checkpoint()?;
        log.journal.unreadable_logs.forget(&log.directory);
        Ok(log)
    }
}

/// Writes again the files whose sync failed in an earlier process. Returns a file, and the reason,
/// if writes to the log may have been lost for good.
fn find_lost_writes(
    journal: &Journal,
    directory: &Path,
) -> io::Result<Option<(PathBuf, &'static str)>> {
    for path in journal.failed_in(directory)? {
        if !journal.rewrite_failed(&path)? {
            return Ok(Some((path, "a sync of it has failed")));
        }
    }
    let reason = "its last writes may have been lost with an unreadable sector";
    let is_lost = has_journal_loss(&*journal.disk, directory)?;
    Ok(is_lost.then(|| (directory.join(JOURNAL_LOSS), reason)))
}

/// The segment files in a log's directory. Only their headers have been read.
struct SegmentFiles {
    /// In order of their first index.
    segments: VecDeque<StoredSegment>,
    /// The files that have a torn header, or that a later segment overrides.
    unused: Vec<Arc<TrackedFile>>,
    next_serial: u64,
    unreadable_headers: Vec<Damage>,
}

fn open_segments(journal: &Journal, directory: &Path) -> io::Result<SegmentFiles> {
    let (mut segments, mut unused) = (VecDeque::<StoredSegment>::new(), Vec::new());
    let (mut next_serial, mut unreadable_headers) = (0, Vec::new());
    for (serial, tracked) in journal.open_all(directory, "segment")? {
        next_serial = serial + 1;
        let segment = match Segment::open(tracked.file.clone(), &tracked.path) {
            Ok(Some(segment)) => segment,
            Ok(None) => {
                unused.push(tracked);
                continue;
            }
            Err(error) => {
                unreadable_headers.push(Damage::within(&error).cloned().ok_or(error)?);
                continue;
            }
        };
        let kept =
            segments.partition_point(|old| old.segment.start().index < segment.start().index);
        unused.extend(segments.drain(kept..).map(|old| old.tracked));
        segments.push_back(StoredSegment { segment, tracked });
    }
    Ok(SegmentFiles { segments, unused, next_serial, unreadable_headers })
}

/// Segments of which each starts where the one before it ends.
struct LoadedSegments {
    segments: VecDeque<StoredSegment>,
    /// The large batches whose checksums were verified, by index, each cut to the part that
    /// applying it needs. Keeping them spares [`Log::replay`] a second read of the batches that
    /// cost the most to read.
    checked: BTreeMap<u64, Entry>,
    /// The first unreadable sector that stopped a scan.
    unreadable_tail: Option<Damage>,
}

/// Loads the unbroken run of `segments` that holds `base`, and moves all others to `unused`.
fn load_run(
    journal: &Journal,
    mut segments: VecDeque<StoredSegment>,
    unused: &mut Vec<Arc<TrackedFile>>,
    base: Position,
    applied: Position,
    durable: Position,
    cached: Option<&CachedCheckpoint>,
) -> io::Result<LoadedSegments> {
    let (mut run, mut checked) = (VecDeque::<StoredSegment>::new(), BTreeMap::new());
    let mut unreadable_tail = None;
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
        // The durable checkpoint covers the other segments.
        if let Some(cached) = cached.filter(|_| limit.is_none_or(|limit| limit > applied.index)) {
            cached.skip_entries(journal, &mut stored, limit, durable.index.max(applied.index))?;
        }
        checked.extend(load(journal, &mut stored, limit, applied.index)?);
        unreadable_tail = unreadable_tail.or(stored.segment.unreadable_tail());
        run.push_back(stored);
    }
    Ok(LoadedSegments { segments: run, checked, unreadable_tail })
}

/// If `run` does not reach the position `synced`, returns the file, byte and offset where it stops.
fn find_shortfall<'a>(
    run: &'a VecDeque<StoredSegment>,
    synced: Position,
    directory: &'a Path,
    base: Position,
) -> io::Result<Option<(&'a Path, u64, Offset)>> {
    let Some(holder) = run.iter().rfind(|stored| stored.segment.start().index < synced.index)
    else {
        return Ok(Some((directory, 0, base.offset)));
    };
    let reached = holder.segment.seek(|cursor| cursor.at.index > synced.index)?;
    if reached.at == synced {
        return Ok(None);
    }
    Ok(Some((&holder.tracked.path, reached.byte, reached.at.offset)))
}

/// Raises the term and the catch-up target in `state` to those of the durable watermark. Returns
/// the damage that rewriting the state file will repair. Fails if the log has entries of a later
/// term than either file records.
fn restore_vote(
    state: &mut StateFile,
    durable: Watermark,
    end: Option<Position>,
    last_term: Term,
    directory: &Path,
) -> io::Result<Vec<Damage>> {
    // A vote is durable before any entry of its term is written.
    let voted = state.vote.unwrap_or_default().term;
    let path = state.files().last().map_or(directory, |file| &file.path).to_owned();
    let offsets = Offset(0)..Offset(0);
    let lost_vote = Damage { path, byte: 0, offsets, reason: "the last vote is missing" };
    if end.map_or(last_term, |end| end.term.max(last_term)) > voted.max(durable.term) {
        return Err(lost_vote.into());
    }
    let mut repaired_damage = Vec::from_iter(state.damage.take());
    state.catch_up_target = state.catch_up_target.max(durable.catch_up_target);
    if durable.term > voted {
        // The state file has lost a vote, so its checkpoint may be out of date too. The log's own
        // end becomes the catch-up target. The log has reached that target already, but the replica
        // counts as recovering until it has also applied the entries up to there.
        state.catch_up_target =
            state.catch_up_target.max(end.filter(|at| at.index > 0).map(Into::into));
        state.vote = Some(Vote::for_nobody(durable.term));
        if repaired_damage.is_empty() {
            repaired_damage.push(lost_vote);
        }
    }
    Ok(repaired_damage)
}

/// Finds the entries of a segment. `limit_index` is where the next one starts, if there is one.
/// Returns the large batches whose checksums were verified, by index.
fn load(
    journal: &Journal,
    stored: &mut StoredSegment,
    limit_index: Option<u64>,
    synced_index: u64,
) -> io::Result<Vec<(u64, Entry)>> {
    let Some(limit_index) = limit_index else {
        return stored.segment.recover(u64::MAX, synced_index);
    };
    if stored.segment.end().at.index == limit_index {
        // A cached checkpoint has covered all of it.
        return stored.seal(journal).map(|()| Vec::new());
    }
    // An index file can reach the disk before the entries that it describes.
    if limit_index <= synced_index {
        stored.tracked.assume_durable();
        if stored.segment.adopt_index(&journal.disk, limit_index) {
            return Ok(Vec::new());
        }
    }
    // The segment may not be synced in full, or has no usable index. Even below `synced_index`, it
    // may be an evicted file that a crash brought back with a torn tail. So no entry counts as
    // synced, and every checksum is verified.
    let checked = stored.segment.recover(limit_index, NOTHING_SYNCED)?;
    stored.seal(journal).map(|()| checked)
}
