//! A leader's part in undo: it ends undo periods, brings records back, and purges them.
//!
//! [`Removals`] says what is recoverable, and the manifest keeps the objects. Recoverable records
//! that are not in the bucket yet stay on the disk until they have been uploaded.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_api_types::operator::{Recoverable, RecoveryPlan};
use esker_cluster::ApiError;
use esker_manifest::{Change, Span};
use esker_replication::ProposalError;
use esker_tiering::Undo;
use esker_types::{Offset, Term};
use tokio::time::Instant;

use crate::bounds::Bounds;
use crate::command::PartitionCommand;
use crate::partition::Partition;
use crate::removals::{Removals, UNKNOWN_MS, UndoInputs};
use crate::retention::{retention_of, size_between};
use crate::tier::compaction;

/// How long a full or damaged disk keeps trimmed records for an upload that does not happen.
const STUCK_UPLOAD_WAIT_MS: i64 = 10_000;

impl Partition {
    /// Raises the log start. The records stay recoverable if the bucket has them, or is about to.
    pub async fn trim(&self, term: Term, start: Offset) -> Result<(), ProposalError> {
        let settings = self.settings();
        let is_uploaded = start <= self.state.bounds().root.end_offset();
        // A halted log has a hole, and its operator truncates it to give that up.
        let will_be_uploaded = settings.remote_storage && !self.is_halted();
        let command = if settings.undo_ms > 0 && (will_be_uploaded || is_uploaded) {
            let time_ms = self.resources.cluster.host.clock.checked_ms().unwrap_or(UNKNOWN_MS);
            PartitionCommand::TrimRecoverably(start, time_ms)
        } else {
            PartitionCommand::Trim(start)
        };
        self.command(term, &command).await
    }

    /// Ends every undo period, and has each replica evict the segments with removed records once the
    /// rest of those segments is uploaded.
    pub async fn purge(&self, term: Term) -> Result<(), ProposalError> {
        self.replica().ok_or(ProposalError::NotLeader)?.propose_roll(term).await?;
        self.command(term, &PartitionCommand::Purge).await
    }

    /// Has the copies of purged records erased, if a purge has been applied since the last call.
    pub fn erase_purged_copies(&self) {
        if self.state.was_purged.swap(false, Relaxed) {
            self.resources.copies().inspect(|copies| copies.end_commit_waits(self.id));
            self.drop_purged_keys();
            self.resources.has_purged.store(true, Relaxed);
        }
    }

    /// What the uploader has to keep. `bounds` are the partition's present ones.
    pub(crate) fn undo(&self, bounds: &Bounds) -> Undo {
        let has_undo = self.settings().undo_ms > 0;
        self.state.removals(|removals| Undo {
            recoverable_start: Some(bounds.recoverable_start),
            keeps_originals: has_undo && removals.keeps_originals(),
            horizon_max: removals.horizon_max(),
        })
    }

    /// The leader's turn in a round of housekeeping: the update to commit, if one is due.
    pub(crate) fn due_removals(&self) -> Option<Removals> {
        let (clock, settings) = (&self.resources.cluster.host.clock, self.settings());
        // The state is read before the clock, so no time here is earlier than a removal in it.
        let (removals, bounds) = (self.state.removals(Removals::clone), self.state.bounds());
        let (now_ms, expiry_ms) = (clock.checked_ms()?, clock.expiry_ms());
        let backlog_start = bounds.backlog_start();
        let waiting_since_ms =
            removals.trimmed_ms(backlog_start).filter(|_| backlog_start < bounds.log_start);
        let has_stayed_full = self.note_full_disk(waiting_since_ms.is_some());
        if let Some(since_ms) = waiting_since_ms {
            // A log has no holes, so without these records none before them can come back either.
            if !settings.remote_storage {
                return Some(removals.without_trims());
            }
            let is_stuck = self.is_halted() || has_stayed_full;
            if since_ms.saturating_add(STUCK_UPLOAD_WAIT_MS) <= expiry_ms && is_stuck {
                tracing::warn!(
                    log = %self.id,
                    "removed records are given up, and can't be recovered: a disk is full or \
                     damaged, and they could not be uploaded"
                );
                return Some(removals.without_trims());
            }
        }
        removals.update(UndoInputs {
            undo_ms: settings.undo_ms,
            now_ms,
            expiry_ms,
            compacts: compaction(&settings).is_some(),
            has_originals: !bounds.root.originals().is_empty(),
        })
    }

    /// Whether [`Partition::due_removals`] may have an update within `time`.
    pub(crate) fn are_removals_due_within(&self, time: Duration) -> bool {
        let (clock, settings) = (&self.resources.cluster.host.clock, self.settings());
        let (removals, bounds) = (self.state.removals(Removals::clone), self.state.bounds());
        let inputs = UndoInputs {
            undo_ms: settings.undo_ms,
            now_ms: clock.now_ms(),
            expiry_ms: clock.expiry_ms().saturating_add(time.as_millis() as i64),
            compacts: compaction(&settings).is_some(),
            has_originals: !bounds.root.originals().is_empty(),
        };
        let backlog_start = bounds.backlog_start();
        let waits_for_upload =
            backlog_start < bounds.log_start && removals.trimmed_ms(backlog_start).is_some();
        waits_for_upload || removals.update(inputs).is_some()
    }

    /// Returns whether a full disk has kept producers out for [`STUCK_UPLOAD_WAIT_MS`] on end, while
    /// trimmed records waited for their upload. While a majority has room, that lasts only until a
    /// full leader has handed over.
    fn note_full_disk(&self, waits_for_upload: bool) -> bool {
        let is_blocked = waits_for_upload && self.blocking_full_node().is_some();
        let term = self.leading().filter(|_| is_blocked);
        let mut blocked = self.blocked_since.lock();
        if blocked.map(|(term, _)| term) != term {
            *blocked = term.map(|term| (term, Instant::now()));
        }
        blocked.is_some_and(|(_, since)| since.elapsed().as_millis() as i64 >= STUCK_UPLOAD_WAIT_MS)
    }

    /// What a recovery would bring back under the present settings. It changes nothing.
    pub async fn plan_recovery(&self) -> Result<RecoveryPlan, ApiError> {
        let (bounds, settings) = (self.state.bounds(), self.settings());
        let has_originals =
            !bounds.root.originals().is_empty() && self.undo(&bounds).keeps_originals;
        let restores_originals = has_originals && compaction(&settings).is_none();
        let (log_start, from) = (bounds.log_start, bounds.recoverable_start);
        let mut start = log_start;
        if from < log_start {
            let mut root = Arc::unwrap_or_clone(bounds.root.clone());
            let change = Change::Recover { start: root.recoverable_start(), restores_originals };
            root.apply(&root.edit(change)).expect("a root can go back to its recoverable start");
            let recovered = Bounds { log_start: from, root: Arc::new(root), ..bounds };
            let now_ms = self.resources.cluster.host.clock.expiry_ms();
            let cut = self.removal_from(Some(recovered), retention_of(&settings), now_ms).await?;
            start = cut.until.min(log_start);
        }
        Ok(RecoveryPlan {
            log_start: start.0,
            records: log_start - start,
            records_past_retention: start - from,
            undoes_compaction: restores_originals,
            is_still_compacted: has_originals && !restores_originals,
        })
    }

    /// What can be recovered, whatever the present settings would do with it.
    pub(crate) fn recoverable(&self, bounds: &Bounds) -> Option<Recoverable> {
        let (root, undo_ms) = (&bounds.root, self.settings().undo_ms);
        let has_originals = !root.originals().is_empty() && self.undo(bounds).keeps_originals;
        let times_ms = self.state.removals(|removals| removals.times_ms(has_originals));
        let now_ms = self.resources.cluster.host.clock.now_ms();
        let end_ms = |time_ms: &i64| now_ms.min(*time_ms).saturating_add_unsigned(undo_ms);
        let (until_ms, last_until_ms) =
            (end_ms(times_ms.iter().min()?), end_ms(times_ms.iter().max()?));

        let (from, until) = (bounds.recoverable_start, bounds.log_start);
        let entries = root.trimmed().iter().chain(root.entries());
        let spans =
            Vec::from_iter(entries.take_while(|it| it.base_offset() < until).map(Span::from));
        let waiting = bounds.backlog_start().min(until)..until;
        let waiting_bytes = self.replica().and_then(|it| it.log().size_bytes(waiting).ok());
        Some(Recoverable {
            start: from.0,
            undoes_compaction: has_originals,
            size_bytes: size_between(&spans, from, until)
                .saturating_add(root.originals_bytes())
                .saturating_add(waiting_bytes.unwrap_or(0)),
            until_ms,
            last_until_ms,
        })
    }
}
