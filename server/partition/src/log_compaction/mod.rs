//! Decides when a leader compacts a log whose topic is not tiered.
//! [`compacted_log`](crate::compacted_log) says how the result is stored.

mod batches;
mod pass;

use std::sync::Arc;
use std::time::Duration;

use esker_manifest::Span;
use esker_metadata::catalog::FeatureLevel;
use esker_metadata::settings::TopicSettings;
use esker_tiering::Compaction;
use esker_types::{Offset, Term};
use futures::FutureExt;
use tokio::time::Instant;

use crate::bounds::Bounds;
use crate::command::PartitionCommand;
use crate::partition::Partition;
use crate::tier::{compaction, fragment_ms};
use pass::{PassError, Plan};

/// A failed pass may leave blocks that nothing uses until the next pass ends, so it is not hurried.
const RETRY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Schedule {
    /// When this leader first saw records that are not compacted yet.
    dirty_since: Option<Instant>,
    retry_at: Option<Instant>,
}

/// The rules for compacting inside the log, if the topic's settings ask for that.
fn rules_of(settings: &TopicSettings) -> Option<Compaction> {
    compaction(settings).filter(|_| !settings.remote_storage)
}

impl Partition {
    /// Starts a pass if this replica leads, and one is due.
    pub(crate) fn compact_log_if_due(
        self: &Arc<Self>,
        leading: Option<Term>,
        settings: &TopicSettings,
    ) {
        let Some(term) = leading.filter(|_| rules_of(settings).is_some()) else { return };
        let resources = &self.resources;
        let Ok(lock) = self.backlog_lock.clone().try_lock_owned() else { return };
        if resources.cluster.catalog().feature_level < FeatureLevel::LOG_COMPACTION
            || self.compaction_schedule.lock().retry_at.is_some_and(|at| at > Instant::now())
            || self.plan_pass().is_none()
        {
            return;
        }
        self.state.note_activity();
        let Ok(permit) = resources.log_compactions.clone().try_acquire_owned() else { return };
        let this = self.clone();
        let pass = self.closed.clone().run_until_cancelled_owned(async move {
            let _held = (lock, permit);
            match this.compact_log(term).await {
                Ok(()) => {
                    tracing::debug!(log = %this.id, "the log is compacted");
                    *this.compaction_schedule.lock() = Schedule::default();
                }
                Err(PassError::Interrupted) => {}
                Err(PassError::Failed(error)) => {
                    tracing::warn!(log = %this.id, "a compaction pass has failed: {error}");
                    this.compaction_schedule.lock().retry_at = Some(Instant::now() + RETRY);
                }
            }
        });
        resources.cluster.tasks.spawn_in_background(pass.map(drop));
    }

    async fn compact_log(self: &Arc<Self>, term: Term) -> Result<(), PassError> {
        // An upload or an earlier pass may have left its last command in doubt.
        self.command(term, &PartitionCommand::Barrier).await?;
        let plan = self.plan_pass().ok_or(PassError::Interrupted)?;
        let compacted = pass::run(self, term, &plan).await?;
        rules_of(&self.settings()).ok_or(PassError::Interrupted)?;
        Ok(self.command(term, &PartitionCommand::CompactedLog(plan.bucket_end, compacted)).await?)
    }

    fn plan_pass(&self) -> Option<Plan> {
        let (settings, log) = (self.settings(), self.replica()?.log());
        let (mut rules, bounds) = (rules_of(&settings)?, self.state.bounds());
        let progress = bounds.compacted_log.as_ref().map(|it| it.progress.clone());
        let (progress, start) = (progress.unwrap_or_default(), bounds.backlog_start());
        let dirty_time = self.dirty_time(bounds.high_watermark > progress.end().max(start));
        let now_ms = self.resources.cluster.host.clock.expiry_ms();

        let mut spans = bounds.local_spans(&log);
        spans.retain(|span| span.next_offset > span.base_offset.max(start));
        // The active segment waits for as long as it would wait for an upload.
        let active_start = log.summaries().last()?.start.offset.max(bounds.blocks_end());
        drop(log);
        if dirty_time < Duration::from_millis(fragment_ms(&settings)) {
            spans.pop_if(|it| {
                it.base_offset >= active_start && it.size_bytes < settings.fragment_bytes
            });
        }
        spans.iter_mut().for_each(|span| self.stamp_if_unstamped(span, &rules, now_ms));
        if dirty_time >= Duration::from_millis(rules.lag_ms_max as u64) {
            rules.dirty_ppm_min = 0;
        }
        if has_records_in_bucket(&bounds) {
            // The values that a tombstone deletes may be there.
            rules.tombstone_ms = i64::MAX;
        }
        let (end, horizon) = progress.due(&spans, bounds.last_stable, &rules, now_ms).ok()?;
        (end > start).then(|| Plan {
            offsets: start..end,
            horizon,
            progress,
            bucket_end: bounds.root.end_offset(),
            size_bytes: spans.iter().map(|span| span.size_bytes).sum(),
        })
    }

    /// How long the log has had records that are not compacted.
    fn dirty_time(&self, is_dirty: bool) -> Duration {
        let since = &mut self.compaction_schedule.lock().dirty_since;
        *since = is_dirty.then(|| since.unwrap_or_else(Instant::now));
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Records without timestamps are as old as their append.
    fn stamp_if_unstamped(&self, span: &mut Span, rules: &Compaction, now_ms: i64) {
        if span.largest_timestamp_ms < 0 {
            let cutoff_ms = now_ms.saturating_sub(rules.lag_ms_min);
            let old_end: Offset = self.state.append_times(|times| times.end_before(cutoff_ms));
            span.largest_timestamp_ms =
                if span.next_offset <= old_end { cutoff_ms } else { now_ms };
        }
    }
}

fn has_records_in_bucket(bounds: &Bounds) -> bool {
    bounds.root.end_offset() > bounds.log_start
}
