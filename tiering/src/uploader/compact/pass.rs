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
    is_rewriting: bool,
    _turn: Option<OwnedSemaphorePermit>,
}

/// What a pass has its uploader do next.
pub enum Task {
    IndexKeys(Entry),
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
        let turn = self.node.passes.clone().try_acquire_owned().or(Err(Some(TURN_INTERVAL)))?;
        let horizon = if planted("tombstones-go-early") { end } else { horizon };
        let cleaner = Cleaner::new(end, horizon, self.node.random.u128());
        Ok(Pass { cleaner, cursor: compacted.end(), is_rewriting: false, _turn: Some(turn) })
    }

    /// A fragment's blocks. They bypass the cache, so that compaction does not evict the blocks of
    /// consumers.
    pub(super) async fn blocks(
        &self,
        entry: Entry,
    ) -> Result<impl Stream<Item = Result<bytes::Bytes>>> {
        let fragment = self.objects.fetch_footer(entry).await?;
        let blocks = fragment.footer.blocks.iter().map(|block| (*block, fragment.held(block)));
        let read = move |(block, held): (Block, Option<bytes::Bytes>)| async move {
            match held {
                Some(bytes) => Ok(bytes),
                None => self.objects.fetch_block(&entry, &block).await,
            }
        };
        Ok(stream::iter(blocks.collect::<Vec<_>>()).map(read).buffered(BLOCKS_IN_FLIGHT_MAX))
    }

    pub(super) async fn aborts(&self, view: &View, entry: &Entry) -> Result<AbortedTransactions> {
        let (id, offsets) = (self.objects.keys.partition, entry.base_offset()..entry.next_offset);
        Ok(self.node.reader.aborted(id, view.root.clone(), offsets).await?.into())
    }

    pub(super) fn damaged(&self, entry: &Entry, cause: impl std::fmt::Display) -> Error {
        Error::damaged(&self.objects.key(entry), cause)
    }
}

impl Pass {
    /// A pass that only removes the records below `end`, with one rewrite.
    pub fn erasing(end: Offset) -> Pass {
        Pass { cleaner: Cleaner::erasing(end), cursor: Offset(0), is_rewriting: true, _turn: None }
    }

    pub fn next(&mut self, context: &Context, root: &Root) -> Task {
        match self.entry(root) {
            Some(entry) if !self.is_rewriting => Task::IndexKeys(entry),
            Some(_) => Task::Rewrite,
            None if !self.is_rewriting => {
                self.is_rewriting = true;
                self.cursor = root.start_offset();
                self.next(context, root)
            }
            None => {
                let now_ms = context.node.clock.now_ms();
                Task::Finish(self.cleaner.progress(context.partition.compacted(), now_ms))
            }
        }
    }

    /// The entry at the cursor. It is looked up at each step, because entries may be merged or
    /// expire between steps.
    fn entry(&self, root: &Root) -> Option<Entry> {
        let end = self.cleaner.end();
        root.walk(self.cursor).next().filter(|it| self.cursor.max(it.base_offset()) < end)
    }

    /// Indexes one fragment's keys.
    pub async fn index_keys(&mut self, context: &Context, view: &View, entry: Entry) -> Result<()> {
        let aborts = context.aborts(view, &entry).await?;
        let mut blocks = std::pin::pin!(context.blocks(entry).await?);
        while let Some(block) = blocks.try_next().await? {
            for batch in Batches(&block) {
                let batch = batch.map_err(|error| context.damaged(&entry, error))?;
                let wants_more = self.cleaner.index(batch, self.cursor, &aborts);
                if !wants_more.map_err(|error| context.damaged(&entry, error))? {
                    self.cursor = self.cleaner.end();
                    return Ok(());
                }
            }
            tokio::task::yield_now().await;
        }
        self.cursor = entry.next_offset;
        Ok(())
    }

    pub fn advance(&mut self, cursor: Offset) {
        self.cursor = cursor;
    }
}
