//! A leader's progress in putting its tail in the bucket, and the commit markers that it keeps out of
//! fragments.
//!
//! A restore turns the commit markers of a transaction that it finds incomplete into aborts. It can do
//! that in a tail and not in a fragment. So a marker is held back from fragments until its commit is
//! released, which means that every restore will find the transaction whole.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::Duration;

use bytes::Bytes;
use esker_host::disk::check_mapped;
use esker_host::rig::planted;
use esker_segment::OpenTransactions;
use esker_tiering::{Section, TailBuilder};
use esker_types::{CommitId, Offset, Term};
use tokio::time::Instant;

use crate::activity::Loop;
use crate::bounds::Bounds;
use crate::partition::Partition;

/// A reader fetches a section whole.
const SECTION_BYTES_MAX: u64 = 4 << 20;
/// A smaller tail is uploaded even if a fragment will soon have it.
const SKIPPED_BYTES_MIN: u64 = 1 << 20;
/// A marker that is held for this long is reported.
const REPORTED_HOLD: Duration = Duration::from_secs(60);

pub struct TailCursor {
    term: Term,
    /// Tail objects have the offsets from here to `end`.
    start: Offset,
    end: Offset,
    /// The transactions that are open at `end`.
    open: OpenTransactions,
    /// The commit markers below `end` that are not released, and when each was uploaded.
    held: VecDeque<(Offset, CommitId, Instant)>,
    last_round: Round,
}

/// Where the partition was when a round of tail uploads began.
#[derive(Clone, Copy, Default)]
struct Round {
    root_end: Offset,
    committed_end: Offset,
}

/// What a partition has added to a tail object.
pub struct TailProgress {
    term: Term,
    end: Offset,
    open: OpenTransactions,
    commits: Vec<(Offset, CommitId)>,
    /// The size limit has left some of the tail for the next object.
    pub has_more: bool,
}

impl Partition {
    /// Whether later rounds have to look at this partition again, even if it does not change.
    pub fn has_unfinished_tail(&self) -> bool {
        if !self.uploads_tail() || self.state.uploader().is_none() {
            return false;
        }
        let Bounds { root, high_watermark, .. } = self.state.bounds();
        // A round has to see the published root, or the next one would take it for a new fragment.
        let seen_root_end = self.tail.lock().as_ref().map(|it| it.last_round.root_end);
        self.bucket_end().unwrap_or_default() < high_watermark
            || seen_root_end.unwrap_or_default() < root.end_offset()
    }

    /// Whether this round's tail object should have records of this partition.
    pub fn begin_tail_round(&self) -> bool {
        let leads = self.leading().filter(|_| self.settings.lock().uploads_tail);
        let Some((term, uploader)) = leads.zip(self.state.uploader()) else { return false };
        // A restore takes only sections that continue a root of this cluster. A root that is
        // committed does not count, since its PUT may hang.
        let Some((root_end, open)) = uploader.published_end() else { return false };
        let (is_failing, bounds) = (uploader.status().last_error.is_some(), self.state.bounds());
        let (end, holds_any, last_round) = {
            let mut slot = self.tail.lock();
            let earlier = slot.take().filter(|it| it.term == term);
            let this_round = Round { root_end, committed_end: bounds.high_watermark };
            let last_round = earlier.as_ref().map_or(Round::default(), |it| it.last_round);
            let begun = TailCursor {
                term,
                start: root_end,
                end: root_end,
                open,
                held: VecDeque::new(),
                last_round,
            };
            let cursor = slot.insert(earlier.filter(|it| it.end >= root_end).unwrap_or(begun));
            cursor.last_round = this_round;
            (cursor.end, !cursor.held.is_empty(), last_round)
        };
        // Compacted blocks are rewritten, and so go only into fragments.
        if end >= bounds.high_watermark || end < bounds.blocks_end() {
            return false;
        }
        if holds_any || bounds.last_commit_marker >= Some(end) || is_failing {
            return true;
        }
        // While fragments are going up as fast as they fill, or as the store takes them, a tail object
        // would only upload the same records twice.
        let size_bytes = self.bytes_from(end);
        let has_kept_up = root_end >= last_round.committed_end && size_bytes >= SKIPPED_BYTES_MIN;
        let is_fragment_due = size_bytes >= self.settings().fragment_bytes;
        !(root_end > last_round.root_end && (has_kept_up || is_fragment_due))
    }

    /// Adds about `size_bytes_max` of the tail to `object`. It reads the disk. After an error, the
    /// object may have some sections, which are then uploaded again.
    pub fn add_tail(
        &self,
        object: &mut TailBuilder,
        size_bytes_max: u64,
    ) -> io::Result<TailProgress> {
        let cursor = self.tail.lock().as_ref().map(|it| (it.term, it.end, it.open.clone()));
        let (term, mut end, mut open) = cursor.ok_or(io::ErrorKind::NotFound)?;
        let (committed_end, is_cached) =
            (self.state.bounds().high_watermark, self.settings().write_caching);
        let cluster = self.resources.cluster.membership.owner.cluster;
        let (limit_bytes, mut commits) = (object.body_bytes() + size_bytes_max, Vec::new());
        while end < committed_end && object.body_bytes() < limit_bytes {
            let mut section = Section::at(self.id, term, end, is_cached);
            let mut runs = Vec::<Bytes>::new();
            for run in self.map(end, SECTION_BYTES_MAX as usize)? {
                let taken = section.push(&run, &mut open, cluster).map_err(io::Error::other)?;
                check_mapped(&taken)?;
                let has_epoch_ended = taken.len() < run.len();
                runs.push(taken);
                if has_epoch_ended {
                    break;
                }
            }
            if section.next_offset <= end {
                return Err(io::Error::other(format!("there is no batch at offset {end}")));
            }
            end = section.next_offset;
            commits.extend(&section.commits);
            object.add_section(section, runs);
        }
        Ok(TailProgress { term, end, open, commits, has_more: end < committed_end })
    }

    /// Call this once the object that [`Partition::add_tail`] added to is stored.
    pub fn note_tail_stored(&self, progress: TailProgress) {
        let TailProgress { term, end, open, commits, .. } = progress;
        if let Some(cursor) = self.tail.lock().as_mut().filter(|it| it.term == term) {
            (cursor.end, cursor.open) = (end, open);
            cursor.held.extend(commits.iter().map(|&(at, id)| (at, id, Instant::now())));
        }
        self.revisit(Loop::CommitReleases);
        // What lies before the first held marker may go into a fragment now.
        let has_markers = self.state.bounds().last_commit_marker.is_some();
        if let Some(uploader) = self.state.uploader().filter(|_| has_markers) {
            uploader.changed();
        }
    }

    /// A restore would now find the records below this offset.
    pub fn bucket_end(&self) -> Option<Offset> {
        let published_end = self.state.uploader()?.status().published_end?;
        let cursor = self.tail.lock();
        let continues = |it: &&TailCursor| it.start <= published_end;
        Some(
            cursor.as_ref().filter(continues).map_or(published_end, |it| it.end.max(published_end)),
        )
    }

    pub fn uploads_tail(&self) -> bool {
        self.settings.lock().uploads_tail
    }

    /// The commits whose markers are held back.
    pub fn held_commits(&self) -> Vec<CommitId> {
        self.tail.lock().iter().flat_map(|it| &it.held).map(|(_, id, _)| *id).collect()
    }

    pub fn release_commits(&self, released: &BTreeSet<CommitId>) {
        if let Some(cursor) = &mut *self.tail.lock() {
            cursor.held.retain(|(_, id, _)| !released.contains(id));
        }
        if let Some(uploader) = self.state.uploader() {
            uploader.changed();
        }
    }

    /// Frees the cursor of a partition that this node no longer leads, or whose tail stays local.
    pub fn drop_unused_tail(&self) {
        let term = self.replica().and_then(|it| it.leading()).filter(|_| self.uploads_tail());
        self.tail.lock().take_if(|cursor| Some(cursor.term) != term);
    }

    /// The first offset that may be a marker which is not released.
    pub(crate) fn held_from(&self, term: Term, bounds: &Bounds) -> Option<Offset> {
        let root_end = bounds.root.end_offset();
        let last_marker = bounds.last_commit_marker.filter(|marker| *marker >= root_end)?;
        if !self.uploads_tail() || planted("markers-not-held") {
            return None;
        }
        let cursor = self.tail.lock();
        let cursor = cursor.as_ref().filter(|it| it.term == term);
        let first_held = cursor.and_then(|it| it.held.iter().find(|(at, ..)| *at >= root_end));
        // Beyond the cursor, the markers have not been looked at.
        let unread_from = cursor.map_or(root_end, |it| it.end.max(root_end));
        let first_unread = (last_marker >= unread_from).then_some(unread_from);
        Some(first_held.map(|(at, ..)| *at).or(first_unread)?.max(bounds.blocks_end()))
    }

    /// Why no fragment is cut, if a marker has been held for long.
    pub(crate) fn hold_error(&self) -> Option<String> {
        let (offset, _, since) = *self.tail.lock().as_ref()?.held.front()?;
        (since.elapsed() > REPORTED_HOLD).then(|| {
            format!(
                "fragments wait for the transaction that commits at offset {offset}: one of its \
                 partitions, its groups or its coordinator has no leader, or can't upload. Fix that, \
                 or run `esker cluster set tail.upload.interval.ms=0`, after which a restore can keep \
                 a part of a transaction"
            )
        })
    }
}
