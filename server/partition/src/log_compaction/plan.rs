//! Decides when a log is rolled for compaction, and what the next pass covers.

use std::ops::Range;
use std::time::Duration;

use esker_manifest::Span;
use esker_metadata::settings::TopicSettings;
use esker_tiering::{Compacted, Compaction};
use esker_types::Offset;
use tokio::time::Instant;

use crate::bounds::Bounds;
use crate::partition::Partition;
use crate::tier::{compaction, fragment_ms};

/// Segments that wait for `min.compaction.lag.ms` are rolled at most this many times in that lag.
const ROLLS_IN_LAG_MAX: u64 = 10;

pub struct PassPlan {
    pub offsets: Range<Offset>,
    pub horizon: Offset,
    /// The progress of the passes before this one.
    pub progress: Compacted,
    pub bucket_end: Offset,
    pub waits_for_bucket: bool,
    /// An upper bound on the size of the batches that the pass reads.
    pub size_bytes: u64,
}

/// The rules for compacting inside the log, if the topic's settings ask for that.
pub fn rules_of(settings: &TopicSettings) -> Option<Compaction> {
    compaction(settings).filter(|_| !settings.remote_storage)
}

/// A leader's log at one moment.
pub struct Planner {
    bounds: Bounds,
    /// No transaction below this is open, or could still be aborted by a restore.
    stable_end: Offset,
    rules: Compaction,
    progress: Compacted,
    /// The blocks, and then the sealed segments that reach beyond them.
    sealed: Vec<Span>,
    /// The active segment, if its records have waited as long as they would for an upload.
    active: Option<Span>,
    /// The last pass's blocks lie in the log after the records below this offset.
    blocks_at: Offset,
    /// The bucket has records, so the values that a tombstone deletes may be there.
    waits_for_bucket: bool,
    /// The bucket's last records have gone since the last pass.
    has_stopped_waiting: bool,
    now_ms: i64,
}

impl Planner {
    pub fn of(partition: &Partition) -> Option<Planner> {
        Planner::after(partition, Duration::ZERO)
    }

    /// The log as it will be when `time` has passed, if it does not change.
    pub fn after(partition: &Partition, time: Duration) -> Option<Planner> {
        let (settings, clock) = (partition.settings(), &partition.resources.cluster.host.clock);
        let mut rules = rules_of(&settings)?;
        let now_ms = clock.expiry_ms().saturating_add(time.as_millis() as i64);
        let (bounds, mut sealed, active) = spans_of(partition)?;
        let blocks_at = bounds.blocks().last().and_then(|block| {
            partition.replica()?.log().position_at(block.index).ok().map(|it| it.offset)
        });
        let blocks_at = blocks_at.unwrap_or_default();
        sealed.iter_mut().for_each(|span| stamp_if_unstamped(partition, span, &rules, now_ms));

        let waits_for_bucket = bounds.root.end_offset() > bounds.log_start;
        let last = bounds.compacted_log.as_deref();
        let has_stopped_waiting = !waits_for_bucket && last.is_some_and(|it| it.waits_for_bucket);
        let mut progress = last.map(|it| it.progress.clone()).unwrap_or_default();
        if has_stopped_waiting {
            progress.restart_tombstone_times(clock.now_ms());
        }
        if waits_for_bucket {
            rules.tombstone_ms = i64::MAX;
        }

        // The bounds were read first, so a transaction that has ended since is open in them.
        let stable_end = held_from(partition, &bounds).unwrap_or(bounds.last_stable);
        let stable_end = stable_end.min(bounds.last_stable);

        let schedule = &mut *partition.compaction_schedule.lock();
        let is_dirty = bounds.high_watermark > progress.end().max(bounds.backlog_start());
        let dirty_time = time_since(&mut schedule.dirty_since, is_dirty) + time;
        if dirty_time.as_millis() >= rules.lag_ms_max as u128 {
            rules.dirty_ppm_min = 0;
        }
        let wait_ms = fragment_ms(&settings).max(rules.lag_ms_min as u64 / ROLLS_IN_LAG_MAX);
        let waited = time_since(&mut schedule.active_since, active.is_some()) + time;
        let active = active.filter(|active| {
            waited.as_millis() >= wait_ms.into() || active.size_bytes >= settings.fragment_bytes
        });
        Some(Planner {
            blocks_at,
            bounds,
            stable_end,
            rules,
            progress,
            sealed,
            active,
            waits_for_bucket,
            has_stopped_waiting,
            now_ms,
        })
    }

    /// Whether a pass would be due if the active segment were sealed, and old enough.
    pub fn is_roll_due(&self) -> bool {
        let Some(active) = self.active else { return false };
        let (spans, rules) =
            ([&self.sealed[..], &[active]].concat(), Compaction { lag_ms_min: 0, ..self.rules });
        let due = self.progress.due(&spans, self.stable_end, &rules, self.now_ms);
        due.is_ok_and(|(end, _)| end > active.base_offset)
    }

    /// Whether `max.compaction.lag.ms` alone makes a pass due.
    fn is_overdue(&self) -> bool {
        let rules = Compaction { dirty_ppm_min: u32::MAX, tombstone_ms: i64::MAX, ..self.rules };
        self.progress.due(&self.sealed, self.stable_end, &rules, self.now_ms).is_ok()
    }

    pub fn plan(&self) -> Option<PassPlan> {
        let Planner { bounds, progress, .. } = self;
        let due = progress.due(&self.sealed, self.stable_end, &self.rules, self.now_ms).ok();
        // That the tombstones' time has begun must be committed, which takes a pass.
        let unchanged = self.has_stopped_waiting.then(|| (progress.end(), progress.horizon()));
        let (end, horizon) = due.or(unchanged).filter(|(end, _)| *end > bounds.backlog_start())?;
        // A pass that ends before the last one's blocks can't free them, and adds another copy.
        if end < self.blocks_at && !self.is_overdue() {
            return None;
        }
        Some(PassPlan {
            offsets: bounds.backlog_start()..end,
            horizon,
            progress: progress.clone(),
            bucket_end: bounds.root.end_offset(),
            waits_for_bucket: self.waits_for_bucket,
            size_bytes: self.sealed.iter().map(|span| span.size_bytes).sum(),
        })
    }
}

/// Where the oldest transaction begins whose commit is not released. A pass over it would remove the
/// values that it has replaced, which a restore needs if it aborts the transaction.
fn held_from(partition: &Partition, bounds: &Bounds) -> Option<Offset> {
    let cluster = partition.resources.cluster.membership.owner.cluster;
    let start = bounds.backlog_start().max(bounds.blocks_end());
    let first_offset = partition.state.unreleased_commits(|it| it.first_offset(cluster, start))?;
    Some(first_offset.max(start))
}

/// The blocks and sealed segments that have records to compact, and the active segment if it has.
///
/// A segment in which the last pass ended counts with its whole size, since only another pass can
/// free it.
fn spans_of(partition: &Partition) -> Option<(Bounds, Vec<Span>, Option<Span>)> {
    let log = partition.replica()?.log();
    let bounds = partition.state.bounds();
    let start = bounds.backlog_start().max(bounds.blocks_end());
    let mut segments = log.summaries().map(|segment| {
        let span = Span {
            base_offset: segment.start.offset.max(start),
            next_offset: segment.end.offset,
            size_bytes: segment.batch_bytes,
            largest_timestamp_ms: segment.largest_timestamp_ms,
        };
        (span.base_offset < span.next_offset).then_some(span)
    });
    let active = segments.next_back()?;
    let sealed = bounds.blocks().iter().map(Span::from).chain(segments.flatten()).collect();
    Some((bounds, sealed, active))
}

/// Records without timestamps are as old as their append.
fn stamp_if_unstamped(partition: &Partition, span: &mut Span, rules: &Compaction, now_ms: i64) {
    if span.largest_timestamp_ms < 0 {
        let cutoff_ms = now_ms.saturating_sub(rules.lag_ms_min);
        let old_end = partition.state.append_times(|times| times.end_before(cutoff_ms));
        span.largest_timestamp_ms = if span.next_offset <= old_end { cutoff_ms } else { now_ms };
    }
}

/// For how long a condition has held, given when it began to.
fn time_since(since: &mut Option<Instant>, holds: bool) -> Duration {
    *since = holds.then(|| since.unwrap_or_else(Instant::now));
    since.map_or(Duration::ZERO, |since| since.elapsed())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two segments of ten records, stamped 0 and 100, and then the last pass's blocks.
    fn planned_end(now_ms: i64, lag_ms_max: i64) -> Option<i64> {
        let sealed = [0, 1].map(|number| Span {
            base_offset: Offset(10 * number),
            next_offset: Offset(10 * number + 10),
            size_bytes: 100,
            largest_timestamp_ms: 100 * number,
        });
        let planner = Planner {
            bounds: Bounds {
                recoverable_start: Offset(0),
                log_start: Offset(0),
                purged_end: Offset(0),
                compacted_end: Offset(0),
                last_commit_marker: None,
                last_stable: Offset(20),
                high_watermark: Offset(20),
                root: Default::default(),
                compacted_log: None,
                applied_bytes: 0,
            },
            stable_end: Offset(20),
            rules: Compaction { dirty_ppm_min: 0, lag_ms_min: 100, lag_ms_max, tombstone_ms: 0 },
            progress: Compacted::default(),
            sealed: sealed.into(),
            active: None,
            blocks_at: Offset(20),
            waits_for_bucket: false,
            has_stopped_waiting: false,
            now_ms,
        };
        planner.plan().map(|plan| plan.offsets.end.0)
    }

    #[test]
    fn a_pass_that_would_not_free_the_last_ones_blocks_runs_only_if_overdue() {
        assert_eq!(planned_end(150, i64::MAX), None);
        assert_eq!(planned_end(150, 120), Some(10));
        assert_eq!(planned_end(200, i64::MAX), Some(20));
    }
}
