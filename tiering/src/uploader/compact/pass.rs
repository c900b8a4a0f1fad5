//! One compaction pass: when it starts, which keys it has indexed, and what it does next.

use std::time::Duration;

use esker_host::rig::planted;
use esker_manifest::{Entry, Root};
use esker_segment::batch::Batches;
use esker_types::Offset;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;

use super::cleaner::{AbortedTransactions, Cleaner};
use super::progress::Compacted;
use crate::Error;
use crate::error::Result;
use crate::fragment::Block;
use crate::uploader::context::Context;
use crate::uploader::partition::View;

const BLOCKS_IN_FLIGHT_MAX: usize = 8;
/// How often a partition that is due tries again to get one of the node's compaction permits.
const TURN_INTERVAL: Duration = Duration::from_secs(1);
/// The clock may be held back and then catch up, so a far deadline is looked at again.
const WAIT_MAX: Duration = Duration::from_secs(60);

pub struct Pass {
    pub(super) cleaner: Cleaner,
    /// While indexing, how far keys have been indexed. While rewriting, how far fragments have been
    /// rewritten.
    pub(super) cursor: Offset,
    stage: Stage,
    _turn: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    IndexingNew,
    IndexingCompacted,
    Rewriting,
}

/// What a pass has its uploader do next.
pub enum Task {
    IndexKeys(Entry),
    MergeKeys,
    Rewrite,
    Finish(Compacted),
}

impl Context {
    /// Begins a pass if one is due and it is this partition's turn, or says when to ask again.
    pub fn begin_pass(&self, view: &View) -> Result<Pass, Option<Duration>> {
        let rules = view.settings.compaction.ok_or(None)?;
        let (compacted, now_ms) = (self.partition.compacted(), self.node.clock.expiry_ms());
        let horizon_max = view.undo.horizon_max;
        let (end, horizon) = (compacted.clone().with_horizon_up_to(horizon_max))
            .due_in_bucket(&view.root, &rules, now_ms)
            .map_err(|wait| wait.map(|wait| wait.min(WAIT_MAX)))?;
        let workspace = self.partition.workspace().ok_or(None)?;
        let turn = self.node.passes.clone().try_acquire_owned().or(Err(Some(TURN_INTERVAL)))?;
        let horizon = if planted("tombstones-go-early") { end } else { horizon };
        let (offsets, index) = (view.recoverable_start()..end, self.partition.take_key_index());
        // The first fragment may still have purged records, whose keys must not go to the disk.
        let cursor = compacted.end().max(offsets.start);
        let cleaner = Cleaner::new(&workspace, offsets, horizon, &compacted, index);
        Ok(Pass { cleaner, cursor, stage: Stage::IndexingNew, _turn: Some(turn) })
    }

    /// The aborted transactions that overlap a fragment, and its blocks. The blocks bypass the
    /// cache, so that compaction does not evict those of consumers.
    pub(super) async fn read_for_pass(
        &self,
        view: &View,
        entry: Entry,
    ) -> Result<(AbortedTransactions, impl Stream<Item = Result<bytes::Bytes>>)> {
        let fragment = self.objects.fetch_footer(entry).await?;
        if let Some(workspace) = self.partition.workspace() {
            workspace.count_read(entry.size_bytes.saturating_add(entry.index_bytes.into()));
        }
        // The reader would fetch the footer again, and with it the whole of a small fragment. It is
        // asked only if a transaction's marker lies in a later fragment.
        let aborted = if entry.oldest_open_transaction.is_none() {
            fragment.footer.aborted.clone()
        } else {
            let offsets = entry.base_offset()..entry.next_offset;
            let id = self.objects.keys.partition;
            self.node.reader.aborted(id, view.root.clone(), offsets).await?
        };
        let blocks = fragment.footer.blocks.iter().map(|block| (*block, fragment.held(block)));
        let read = move |(block, held): (Block, Option<bytes::Bytes>)| async move {
            match held {
                Some(bytes) => Ok(bytes),
                None => self.objects.fetch_block(&entry, &block).await,
            }
        };
        let reads = stream::iter(blocks.collect::<Vec<_>>()).map(read);
        Ok((AbortedTransactions::from(aborted), reads.buffered(BLOCKS_IN_FLIGHT_MAX)))
    }

    pub(super) fn damaged(&self, entry: &Entry, cause: impl std::fmt::Display) -> Error {
        Error::damaged(&self.objects.key(entry), cause)
    }
}

impl Pass {
    /// A pass that only removes the records below `end`, with one rewrite.
    pub fn erasing(end: Offset) -> Pass {
        let cleaner = Cleaner::erasing(end);
        Pass { cleaner, cursor: Offset(0), stage: Stage::Rewriting, _turn: None }
    }

    /// It has no key of a record below this.
    pub fn start(&self) -> Offset {
        self.cleaner.start()
    }

    pub fn next(&mut self, context: &Context, root: &Root) -> Task {
        match (self.stage, self.entry(root)) {
            (Stage::IndexingNew | Stage::IndexingCompacted, Some(entry)) => Task::IndexKeys(entry),
            (Stage::IndexingNew, None) => {
                self.stage = Stage::IndexingCompacted;
                self.cursor = self.cleaner.unindexed().start;
                self.next(context, root)
            }
            (Stage::IndexingCompacted, None) => {
                self.stage = Stage::Rewriting;
                self.cursor = root.start_offset();
                self.next(context, root)
            }
            (Stage::Rewriting, _) if self.cleaner.needs_merge() => Task::MergeKeys,
            (Stage::Rewriting, Some(_)) => Task::Rewrite,
            (Stage::Rewriting, None) => {
                context.partition.keep_key_index(self.cleaner.key_index());
                let now_ms = context.node.clock.now_ms();
                Task::Finish(self.cleaner.progress(context.partition.compacted(), now_ms))
            }
        }
    }

    fn stage_end(&self) -> Offset {
        match self.stage {
            Stage::IndexingCompacted => self.cleaner.unindexed().end,
            Stage::IndexingNew | Stage::Rewriting => self.cleaner.end(),
        }
    }

    /// The entry at the cursor. It is looked up at each step, because entries may be merged or
    /// expire between steps.
    fn entry(&self, root: &Root) -> Option<Entry> {
        let end = self.stage_end();
        root.walk(self.cursor).next().filter(|it| self.cursor.max(it.base_offset()) < end)
    }

    /// Indexes one fragment's keys.
    pub async fn index_keys(&mut self, context: &Context, view: &View, entry: Entry) -> Result<()> {
        let (aborts, blocks) = context.read_for_pass(view, entry).await?;
        let mut blocks = std::pin::pin!(blocks);
        while let Some(block) = blocks.try_next().await? {
            for batch in Batches(&block) {
                let batch = batch.map_err(|error| context.damaged(&entry, error))?;
                let wants_more = if self.stage == Stage::IndexingCompacted {
                    self.cleaner.index_compacted(batch, &aborts).await
                } else {
                    self.cleaner.index(batch, self.cursor, &aborts).await
                };
                if !wants_more.map_err(|error| context.damaged(&entry, error))? {
                    self.cursor = self.stage_end();
                    return Ok(());
                }
            }
            tokio::task::yield_now().await;
        }
        self.cursor = entry.next_offset;
        Ok(())
    }

    pub async fn merge_keys(&mut self) {
        self.cleaner.merge().await;
    }

    pub fn keep_within_room(&mut self) {
        self.cleaner.keep_within_room();
    }

    pub fn advance(&mut self, cursor: Offset) {
        self.cursor = cursor;
    }
}
