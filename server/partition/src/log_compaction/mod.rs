//! Runs compaction for a leader whose topic is not tiered.
//! [`compacted_log`](crate::compacted_log) says how the result is stored.
//!
//! As in Kafka, only sealed segments are compacted. Every replica rolls its log just before a pass,
//! so that what the pass replaces can be evicted whole.

mod batches;
mod blocks;
mod error;
mod pass;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use esker_metadata::catalog::FeatureLevel;
use esker_metadata::settings::TopicSettings;
use esker_types::Term;
use futures::FutureExt;
use tokio::time::Instant;

use crate::command::PartitionCommand;
use crate::partition::Partition;
use error::PassError;
use plan::{Planner, rules_of};

/// A failed pass may leave blocks that nothing uses until the next pass ends, so it is not hurried.
const RETRY: Duration = Duration::from_secs(60);
/// The wait is also this many times as long as the failed pass took, since each reads the whole log.
const RETRY_FACTOR: u32 = 10;

impl Partition {
    /// Rolls the log and starts a pass, if this replica leads and either is due.
    pub(crate) fn compact_log_if_due(
        self: &Arc<Self>,
        leading: Option<Term>,
        settings: &TopicSettings,
    ) {
        self.drop_key_index_if_due(leading, settings);
        let Some(term) = leading.filter(|_| rules_of(settings).is_some()) else { return };
        let resources = &self.resources;
        let Ok(lock) = self.backlog_lock.clone().try_lock_owned() else { return };
        if resources.cluster.catalog().feature_level < FeatureLevel::LOG_COMPACTION
            || self.compaction_schedule.lock().retry_at.is_some_and(|at| at > Instant::now())
            || !Planner::of(self).is_some_and(|it| it.is_roll_due() || it.plan().is_some())
        {
            return;
        }
        self.state.note_activity();
        let Ok(permit) = resources.log_compactions.clone().try_acquire_owned() else { return };
        let this = self.clone();
        let pass = self.closed.clone().run_until_cancelled_owned(async move {
            let (_held, began) = ((lock, permit), Instant::now());
            if let Err(PassError::Failed(error)) = this.roll_and_compact(term).await {
                tracing::warn!(log = %this.id, "a compaction pass has failed: {error}");
                let wait = RETRY.max(began.elapsed() * RETRY_FACTOR);
                this.compaction_schedule.lock().retry_at = Some(Instant::now() + wait);
                // The pass may have met damage.
                this.state.note_activity();
            }
        });
        resources.cluster.tasks.spawn_in_background(pass.map(drop));
    }

    pub(crate) fn is_log_compaction_due_within(&self, time: Duration) -> bool {
        Planner::after(self, time).is_some_and(|it| it.is_roll_due() || it.plan().is_some())
    }

    /// Rolls every replica's log, unless a roll is its last entry already. This also settles any
    /// command that an upload or an earlier pass has left in doubt.
    async fn roll_for_compaction(&self, term: Term) -> Result<(), PassError> {
        let replica = self.replica().ok_or(PassError::Interrupted)?;
        let end_index = replica.log().end().index;
        if self.compaction_schedule.lock().last_roll != Some((term, end_index)) {
            replica.propose_roll(term).await?;
            let is_alone = replica.log().end().index == end_index + 1;
            let schedule = &mut *self.compaction_schedule.lock();
            schedule.last_roll = is_alone.then_some((term, end_index + 1));
            schedule.active_since = None;
        }
        Ok(())
    }

    async fn roll_and_compact(self: &Arc<Self>, term: Term) -> Result<(), PassError> {
        self.roll_for_compaction(term).await?;
        let Some(plan) = Planner::of(self).and_then(|it| it.plan()) else { return Ok(()) };
        let compacted = pass::run(self, term, &plan).await?;
        rules_of(&self.settings()).ok_or(PassError::Interrupted)?;
        self.command(term, &PartitionCommand::CompactedLog(plan.bucket_end, compacted)).await?;
        tracing::debug!(log = %self.id, "the log is compacted");
        self.compaction_schedule.lock().dirty_since = None;
        Ok(())
    }
}
