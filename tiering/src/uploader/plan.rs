//! Decides an uploader's next edit. No I/O, and no clock of its own.

use std::collections::VecDeque;
use std::ops::Range;

use esker_manifest::{Change, Entry};
use esker_types::Offset;
use tokio::time::Instant;

use super::partition::{Settings, View};

/// A merge reads its fragments into memory.
const MERGED_BYTES_MAX: u64 = 4 << 20;
const MERGED_FRAGMENTS_MIN: usize = 16;
const MERGED_FRAGMENTS_MAX: usize = 128;
/// A byte is rewritten only into a fragment at least this many times the size of the one that it
/// was in. So even the smallest batch, of about 64 bytes, is rewritten at most 8 times on its way
/// to `MERGED_BYTES_MAX`.
const MERGE_GROWTH_MIN: u64 = 4;
/// A fragment's space is freed only when all of it has expired, so a merged fragment spans at most
/// a tenth of a retention limit.
const RETENTION_PARTS: u64 = 10;
/// One connection is slower than a partition's producers can be, so a backlog is uploaded over
/// several connections. Entries are folded only between steps, so a step appends no more fragments
/// than one fold takes, within these bounds.
const STEP_FRAGMENTS_MIN: u64 = 4;
const STEP_FRAGMENTS_MAX: u64 = 128;
const ARRIVALS_MAX: usize = 64;
/// With no backlog, the first byte wakes the uploader, so that the fragment's age starts to count.
const FIRST_BYTE: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Make a change that needs no new object.
    Commit(Change),
    /// Upload up to this many fragments from the root's end.
    Upload(u64),
    /// Open an index node, so that retention or compaction sees single fragments.
    Unfold(Entry),
    Fold(Vec<Entry>),
    Merge(Range<usize>),
    /// Nothing is due before that time, or before the backlog has that size.
    Wait {
        until: Option<Instant>,
        backlog_bytes: Option<u64>,
    },
}

#[derive(Debug)]
pub struct Planner {
    /// How many entries are folded into one index node. See [`esker_manifest::FAN_OUT`].
    fan_out: usize,
    /// Records below this offset are uploaded without waiting for a full fragment.
    urgent_end: Offset,
    /// Each element says that the records from its offset on arrived no earlier than its time. The
    /// first element covers the start of the backlog.
    arrivals: VecDeque<(Offset, Instant)>,
    /// A root version that could not be folded, unfolded, merged or compacted, because an object is
    /// lost. Uploads must continue regardless.
    blocked_version: Option<u64>,
    just_trimmed: bool,
}

impl Planner {
    /// The records below `urgent_end` were inherited from an earlier uploader. They have waited for
    /// an unknown time, so they are due at once.
    pub fn new(fan_out: usize, urgent_end: Offset) -> Planner {
        Planner {
            fan_out,
            urgent_end,
            arrivals: VecDeque::new(),
            blocked_version: None,
            just_trimmed: false,
        }
    }

    pub fn upload_now_until(&mut self, until: Offset) {
        self.urgent_end = self.urgent_end.max(until);
    }

    /// No record in the backlog arrived before this. `None` if there is nothing to upload.
    pub fn backlog_since(&self) -> Option<Instant> {
        self.arrivals.front().map(|&(_, at)| at)
    }

    /// Records which offsets have arrived, and forgets those that have been uploaded.
    pub fn observe(&mut self, view: &View, now: Instant) {
        let (end, arrivals) = (view.root.end_offset(), &mut self.arrivals);
        if !view.settings.uploads_enabled || view.uploadable_end() <= end {
            return arrivals.clear();
        }
        if arrivals.is_empty() {
            arrivals.push_back((end, now));
        }
        // If nothing has arrived since the last call, the last element is replaced by one with the
        // present time. Otherwise the next records would look older than they are.
        arrivals.pop_back_if(|(offset, _)| *offset == view.uploadable_end());
        // Thinning is safe: the records of a dropped element fall under the element before it, so
        // they can only be uploaded sooner.
        if arrivals.len() == ARRIVALS_MAX {
            *arrivals = arrivals.iter().copied().step_by(2).collect();
        }
        arrivals.push_back((view.uploadable_end(), now));
        // Drops the elements for uploaded records, except the one that covers the backlog's start.
        let passed = arrivals.partition_point(|&(offset, _)| offset <= end);
        arrivals.drain(..passed.saturating_sub(1));
    }

    pub fn block_maintenance(&mut self, version: u64) {
        self.blocked_version = Some(version);
    }

    pub fn is_maintenance_blocked(&self, version: u64) -> bool {
        self.blocked_version == Some(version)
    }

    pub fn next(&mut self, view: &View, now: Instant) -> Step {
        let View { root, settings, .. } = view;
        let enabled = settings.uploads_enabled;
        self.observe(view, now);
        let upload_is_due = self.upload_is_due(view, now);
        // A log start that keeps moving must not keep uploads from their turn.
        let upload_goes_first =
            self.just_trimmed && upload_is_due && view.recoverable_start() <= root.end_offset();
        self.just_trimmed = false;
        if let Some(change) = due_trim(view).filter(|_| !upload_goes_first) {
            self.just_trimmed = true;
            return Step::Commit(change);
        }
        if !root.originals().is_empty() && !view.undo.keeps_originals {
            return Step::Commit(Change::DropOriginals);
        }
        if self.blocked_version != Some(root.version())
            && let Some(step) = self.reshape(view)
        {
            return step;
        }
        if upload_is_due {
            let full = view.backlog_bytes / settings.fragment_size_bytes.max(1);
            let most = (self.fan_out as u64).clamp(STEP_FRAGMENTS_MIN, STEP_FRAGMENTS_MAX);
            return Step::Upload(full.clamp(1, most));
        }
        if enabled
            && self.blocked_version != Some(root.version())
            && let Some(range) = mergeable(root.entries(), settings)
        {
            return Step::Merge(range);
        }
        Step::Wait {
            until: self.deadline(settings),
            backlog_bytes: enabled
                .then(|| self.backlog_since().map_or(FIRST_BYTE, |_| settings.fragment_size_bytes)),
        }
    }

    /// An index node to open or to make.
    fn reshape(&self, View { root, settings, .. }: &View) -> Option<Step> {
        // Compaction replaces only what the root itself lists.
        let must_stay_flat = settings.compaction.is_some();
        // Retention drops single fragments from the front, so the first entry is always unfolded.
        // Folding leaves a margin at the front, so it does not undo that.
        let unfolded_count = if must_stay_flat { usize::MAX } else { 1 };
        let mut candidates =
            root.entries().iter().take(unfolded_count).chain(root.trimmed().first());
        if let Some(index_entry) = candidates.find(|entry| entry.is_index_node()) {
            return Some(Step::Unfold(*index_entry));
        }
        // The originals must end where an entry of the root ends.
        if !root.originals().is_empty() {
            return None;
        }
        let live = root.foldable(self.fan_out).filter(|_| !must_stay_flat);
        let children = match live {
            Some(range) => &root.entries()[range],
            None => &root.trimmed()[root.foldable_trimmed(self.fan_out)?],
        };
        Some(Step::Fold(children.to_vec()))
    }

    fn upload_is_due(&self, view: &View, now: Instant) -> bool {
        if self.arrivals.is_empty() {
            return false;
        }
        // Records below the log start leave the disk as soon as they are uploaded.
        view.root.end_offset() < self.urgent_end.max(view.log_start)
            || view.backlog_bytes >= view.settings.fragment_size_bytes
            || self.deadline(&view.settings).is_some_and(|deadline| deadline <= now)
    }

    fn deadline(&self, settings: &Settings) -> Option<Instant> {
        self.backlog_since()?.checked_add(settings.fragment_age)
    }
}

/// The change that brings the root's start or its recoverable start closer to the partition's.
fn due_trim(view: &View) -> Option<Change> {
    let (root, kept_from) = (&view.root, view.recoverable_start());
    // With uploads off, a trim is needed only while the root has fragments to drop.
    if !view.settings.uploads_enabled && !root.has_objects() {
        return None;
    }
    if kept_from > root.recoverable_start() {
        return Some(Change::Trim(kept_from));
    }
    let start = view.log_start.min(root.end_offset());
    (start > root.start_offset()).then_some(Change::TrimRecoverably(start))
}

/// The longest time span and the largest size of a fragment that is made from other fragments.
pub(super) fn rewrite_limits(settings: &Settings, size_bytes_max: u64) -> (u64, u64) {
    let retention = settings.retention;
    let span_ms = retention.age_ms.map_or(u64::MAX, |age| age.unsigned_abs() / RETENTION_PARTS);
    let size_bytes = retention.size_bytes.unwrap_or(u64::MAX) / RETENTION_PARTS;
    (span_ms, size_bytes.min(settings.fragment_size_bytes).min(size_bytes_max))
}

/// The longest run of newest fragments that is worth rewriting as one.
fn mergeable(entries: &[Entry], settings: &Settings) -> Option<Range<usize>> {
    let (span_ms_max, size_bytes_max) = rewrite_limits(settings, MERGED_BYTES_MAX);
    let (mut total_bytes, mut largest_bytes) = (0_u64, 0);
    let (mut earliest_ms, mut latest_ms) = (i64::MAX, i64::MIN);
    let mut longest = None;
    for (index, entry) in entries.iter().enumerate().rev().take(MERGED_FRAGMENTS_MAX) {
        total_bytes = total_bytes.saturating_add(entry.size_bytes);
        largest_bytes = entry.size_bytes.max(largest_bytes);
        earliest_ms = earliest_ms.min(entry.retention_timestamp_ms);
        latest_ms = latest_ms.max(entry.retention_timestamp_ms);
        if entry.is_index_node()
            || total_bytes > size_bytes_max
            || latest_ms.abs_diff(earliest_ms) > span_ms_max
        {
            break;
        }
        if entries.len() - index >= MERGED_FRAGMENTS_MIN
            && largest_bytes * MERGE_GROWTH_MIN <= total_bytes
        {
            longest = Some(index..entries.len());
        }
    }
    longest
}
