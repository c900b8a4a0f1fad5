//! A partition's replicated state as it is stored, and how each command changes it.

use std::sync::Arc;

use bytes::Bytes;
use esker_log::{Epochs, Producers, Transactions};
use esker_manifest::{AppendTimes, Change, Edit, Root};
use esker_segment::OpenTransactions;
use esker_segment::batch::{Header, named_commit};
use esker_tiering::{Compacted, PublishedRoot};
use esker_types::Offset;
use esker_types::envelope::{FormatError, pack, unpack};
use serde::{Deserialize, Serialize};

use crate::command::PartitionCommand;
use crate::compacted_log::CompactedLog;
use crate::message_ids::{MessageIds, has_message_id};
use crate::removals::Removals;
use crate::unreleased_commits::{Marker, UnreleasedCommits};

/// A partition's checkpoint and snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PartitionSnapshot {
    pub log_start: Offset,
    pub root: Arc<Root>,
    pub epochs: Epochs,
    pub producers: Producers,
    #[serde(default, skip_serializing_if = "Transactions::is_blank")]
    pub transactions: Transactions,
    /// The transactions that are open at the root's end.
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    pub open_in_bucket: OpenTransactions,
    #[serde(default, skip_serializing_if = "Compacted::is_blank")]
    pub compacted: Compacted,
    /// HTTP message ids have their own table, so that they can't evict an idempotent producer's state.
    #[serde(default, skip_serializing_if = "MessageIds::is_empty")]
    pub(crate) messages: MessageIds,
    /// When the records were appended. Each replica notes these times by its own clock, so replicas
    /// may differ. No replica's times are too early, so a snapshot can safely replace them.
    #[serde(rename = "appended", default, skip_serializing_if = "AppendTimes::is_empty")]
    pub append_times: AppendTimes,
    /// The offset after the last batch without a timestamp. It is ahead of the high watermark while
    /// a run of entries is being applied, or the state is ahead of the log. An append-time mark takes
    /// over the note that such a batch exists, so the mark must reach this far to cover the batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unstamped_end: Option<Offset>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) compacted_log: Option<Arc<CompactedLog>>,
    #[serde(default, skip_serializing_if = "Removals::is_blank")]
    pub(crate) removals: Removals,
    /// How far the bucket had been compacted when a recovery last made compaction begin anew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) once_compacted_end: Option<Offset>,
    /// A segment that starts below this holds records that were purged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) purged_end: Option<Offset>,
    /// The offset of the last commit marker that names its transaction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_commit_marker: Option<Offset>,
    /// Each replica learns of releases by itself, so replicas may differ.
    #[serde(default, skip_serializing_if = "UnreleasedCommits::is_empty")]
    pub unreleased_commits: UnreleasedCommits,
}

/// What goes into the bucket with a root, as of its end.
#[derive(Serialize, Deserialize)]
struct Published {
    epochs: Epochs,
    producers: Producers,
    #[serde(default, skip_serializing_if = "OpenTransactions::is_empty")]
    open: OpenTransactions,
    #[serde(rename = "appended", default, skip_serializing_if = "AppendTimes::is_empty")]
    append_times: AppendTimes,
    #[serde(default, skip_serializing_if = "Removals::is_blank")]
    removals: Removals,
    /// Usually empty, since a marker stays out of fragments until its commit is released.
    #[serde(default, skip_serializing_if = "UnreleasedCommits::is_empty")]
    unreleased_commits: UnreleasedCommits,
}

impl PartitionSnapshot {
    pub fn from_bucket(published: PublishedRoot) -> Result<PartitionSnapshot, FormatError> {
        let Published { epochs, producers, open, append_times, removals, unreleased_commits } =
            unpack(&published.state)?;
        let root = published.root;
        let transactions = Transactions::resumed(open.clone(), root.end_offset());
        let state = PartitionSnapshot {
            log_start: root.start_offset(),
            removals: removals.until(root.start_offset()),
            root,
            epochs,
            producers,
            transactions,
            open_in_bucket: open,
            append_times,
            unreleased_commits,
            ..PartitionSnapshot::default()
        };
        Ok(state.with_untracked_appends())
    }

    /// The first release stored no append times with its records.
    pub(crate) fn with_untracked_appends(mut self) -> PartitionSnapshot {
        // Only a log that has applied entries has a leader epoch at its start.
        let has_history = self.epochs.at(self.log_start).is_some();
        if self.append_times.is_empty() && has_history {
            self.append_times = AppendTimes::untracked();
        }
        self
    }

    /// The state to publish with a root that ends at `end`.
    pub(crate) fn published(&self, end: Offset) -> Bytes {
        let published = Published {
            epochs: self.epochs.until(end),
            producers: self.producers.until(end),
            open: self.open_in_bucket.clone(),
            append_times: self.append_times.until(end),
            removals: self.removals.clone(),
            unreleased_commits: self.unreleased_commits.until(end),
        };
        pack(&published).into()
    }

    /// The records below this are gone for good.
    pub fn recoverable_start(&self) -> Offset {
        self.removals.start().unwrap_or(self.log_start)
    }

    /// See [`Bounds::compacted_end`](crate::Bounds::compacted_end).
    pub(crate) fn compacted_end(&self) -> Offset {
        let blocks_end = self.compacted_log.as_ref().map(|log| log.end);
        self.compacted.end().max(blocks_end.max(self.once_compacted_end).unwrap_or_default())
    }

    /// `now_ms` is when the batch was appended, at the latest.
    pub(crate) fn apply_batch(
        &mut self,
        header: &Header,
        batch: &[u8],
        now_ms: i64,
        producers_max: usize,
    ) {
        self.epochs.observe(header.leader_epoch, header.base_offset);
        if lacks_timestamp(header) {
            self.append_times.note_unstamped(header.base_offset);
            self.unstamped_end = Some(header.next_offset());
        }
        if let Some((cluster, commit)) = named_commit(header, batch) {
            let offset = header.base_offset;
            let ended = self.transactions.open().0.get(&header.producer_id);
            let first_offset = ended.map_or(offset, |it| it.first_offset);
            self.unreleased_commits.add(cluster, Marker { commit, first_offset, offset });
            self.last_commit_marker = Some(offset);
        }
        if has_message_id(header) {
            self.messages.record(header, now_ms);
        } else if header.has_producer() {
            self.transactions.record(header, batch);
            self.producers.record(header, now_ms, producers_max);
        }
    }

    /// Takes the root of a `published` state, if that is no older than its own. The objects that only
    /// an older root names may be gone.
    pub fn adopt_root(&mut self, published: &PartitionSnapshot) {
        if published.root.version() < self.root.version() || published.root == self.root {
            return;
        }
        self.root = published.root.clone();
        self.open_in_bucket = published.open_in_bucket.clone();
        self.log_start = published.log_start;
        self.removals = published.removals.clone();
        // Compaction may have gone on in the bucket, so those offsets are read only from there.
        self.compacted = Compacted::default();
        self.once_compacted_end = Some(self.root.end_offset());
        self.transactions.forget_before(self.root.end_offset());
        self.forget_unneeded_blocks();
    }

    /// The log's own batches are needed from here on.
    pub fn log_needed_from(&self) -> Offset {
        let blocks_end = self.compacted_log.as_ref().map_or(Offset(0), |log| log.end);
        self.recoverable_start().max(self.root.end_offset()).max(blocks_end)
    }

    pub(crate) fn apply(&mut self, command: PartitionCommand) {
        match command {
            PartitionCommand::Barrier => {}
            PartitionCommand::Trim(start) if start > self.log_start => {
                self.log_start = start;
                self.removals.forget_trims();
            }
            PartitionCommand::TrimRecoverably(start, time_ms) if start > self.log_start => {
                self.removals.add_trim(self.log_start, time_ms, self.compacted.end());
                self.log_start = start;
            }
            PartitionCommand::Trim(_) | PartitionCommand::TrimRecoverably(..) => {}
            PartitionCommand::UpdateRemovals(removals) => self.removals.replace(removals),
            PartitionCommand::Purge => {
                self.removals.purge();
                self.purged_end = Some(self.log_start.max(self.compacted_end()));
            }
            PartitionCommand::ForgetProducers => self.producers = Producers::default(),
            PartitionCommand::Compacted(compacted) => {
                // A later compaction drops the transaction markers below this offset. A consumer
                // that was told of an aborted transaction there would never see the marker that
                // ends it.
                self.transactions.forget_before(compacted.end());
                self.compacted = compacted;
            }
            PartitionCommand::Edit(edit, open) => self.edit(&edit, open),
            PartitionCommand::CompactedLog(bucket_end, compacted) => {
                self.end_log_compaction(bucket_end, compacted);
            }
        }
        self.forget_unneeded_blocks();
    }

    /// An edit that was based on a stale version of the root changes nothing. Its proposer finds
    /// that out by looking at the root.
    fn edit(&mut self, edit: &Edit, open: OpenTransactions) {
        let end = self.root.end_offset();
        if Arc::make_mut(&mut self.root).apply(edit).is_err() {
            return;
        }
        if self.root.end_offset() != end {
            self.open_in_bucket = open;
        }
        if let Change::Recover { start, .. } = edit.change {
            self.recover(start);
        }
    }

    fn recover(&mut self, start: Offset) {
        // The undo period may have ended since the edit was proposed. The uploader then trims the
        // root again.
        if start >= self.recoverable_start() {
            self.log_start = self.log_start.min(start);
        }
        self.removals.recover(self.log_start);
        let compacted_end = std::mem::take(&mut self.compacted).end();
        self.once_compacted_end = self.once_compacted_end.max(Some(compacted_end));
    }

    /// A pass that did not begin at the bucket's present end changes nothing. Nor does one that took
    /// the bucket for empty, if records have been recovered there since.
    fn end_log_compaction(&mut self, bucket_end: Offset, compacted: CompactedLog) {
        let has_missed_recovery = !compacted.waits_for_bucket && bucket_end > self.log_start;
        if bucket_end != self.root.end_offset() || has_missed_recovery {
            return;
        }
        // The pass has removed the aborted records from the log, but not from the bucket.
        if bucket_end <= self.log_start {
            self.transactions.forget_before(compacted.progress.end());
            // Their markers may be gone. A transaction that is still open has no records there.
            self.open_in_bucket = OpenTransactions::default();
            // So may the tombstones of trimmed records.
            self.removals.forget_trims();
        }
        self.compacted_log = Some(Arc::new(compacted));
    }

    fn forget_unneeded_blocks(&mut self) {
        let start = self.recoverable_start().max(self.root.end_offset());
        if let Some(log) = &mut self.compacted_log
            && log.blocks.first().is_some_and(|block| block.next_offset <= start)
        {
            Arc::make_mut(log).blocks.retain(|block| block.next_offset > start);
        }
    }
}

fn lacks_timestamp(header: &Header) -> bool {
    header.record_count > 0 && header.max_timestamp_ms.min(header.base_timestamp_ms) < 0
}
