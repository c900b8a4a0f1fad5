//! One compaction pass: when it starts, which keys it has indexed, and what it does next.

use std::collections::BTreeMap;
use std::time::Duration;

use esker_host::rig::planted;
use esker_manifest::{Entry, Root};
use esker_segment::AbortedTransaction;
use esker_segment::batch::{Batches, Header, INFLATED_BYTES_MAX, Record, Records};
use esker_types::Offset;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;

use super::offset_map::OffsetMap;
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
    keys: OffsetMap,
    /// Keys are indexed up to this offset, and no record from this offset on is changed.
    pub(super) end: Offset,
    /// While indexing, how far keys have been indexed. While rewriting, how far fragments have been
    /// rewritten.
    pub(super) cursor: Offset,
    is_rewriting: bool,
    /// Tombstones and markers below this offset have been retained long enough, and are removed.
    pub(super) horizon: Offset,
    leaves_tombstones: bool,
    _turn: OwnedSemaphorePermit,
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
        let (end, horizon) = compacted
            .due(&view.root, &rules, now_ms)
            .map_err(|wait| wait.map(|wait| wait.min(WAIT_MAX)))?;
        let turn = self.node.passes.clone().try_acquire_owned().or(Err(Some(TURN_INTERVAL)))?;
        Ok(Pass {
            keys: OffsetMap::new(self.node.random.u128()),
            end,
            cursor: compacted.end(),
            is_rewriting: false,
            horizon: if planted("tombstones-go-early") { end } else { horizon },
            leaves_tombstones: false,
            _turn: turn,
        })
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
        let aborted = self.node.reader.aborted(id, view.root.clone(), offsets).await?;
        Ok(AbortedTransactions(
            aborted.into_iter().map(|it| ((it.producer_id, it.marker_offset), it)).collect(),
        ))
    }

    pub(super) fn damaged(&self, entry: &Entry, cause: impl std::fmt::Display) -> Error {
        Error::damaged(&self.objects.key(entry), cause)
    }
}

impl Pass {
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
                let left_ms = self.leaves_tombstones.then(|| context.node.clock.now_ms());
                Task::Finish(context.partition.compacted().after(self.end, self.horizon, left_ms))
            }
        }
    }

    /// The entry at the cursor. It is looked up at each step, because entries may be merged or
    /// expire between steps.
    fn entry(&self, root: &Root) -> Option<Entry> {
        root.walk(self.cursor).next().filter(|it| self.cursor.max(it.base_offset()) < self.end)
    }

    /// Indexes one fragment's keys. If the offset map fills up, the pass ends at the first key that
    /// does not fit.
    pub async fn index_keys(&mut self, context: &Context, view: &View, entry: Entry) -> Result<()> {
        let aborts = context.aborts(view, &entry).await?;
        let mut blocks = std::pin::pin!(context.blocks(entry).await?);
        while let Some(block) = blocks.try_next().await? {
            for batch in Batches(&block) {
                let (header, batch) = batch.map_err(|error| context.damaged(&entry, error))?;
                if header.next_offset() <= self.cursor || aborts.of(&header).is_some() {
                    self.leaves_tombstones |= header.next_offset() > self.cursor;
                    continue;
                }
                let records = Records::open(batch, INFLATED_BYTES_MAX);
                for record in records.map_err(|error| context.damaged(&entry, error))?.iter() {
                    let record = record.map_err(|error| context.damaged(&entry, error))?;
                    let key =
                        record.key.filter(|_| record.offset >= self.cursor && !header.is_control());
                    if record.offset >= self.end
                        || key.is_some_and(|it| !self.keys.insert(it, record.offset))
                    {
                        self.end = self.end.min(record.offset);
                        self.cursor = self.end;
                        return Ok(());
                    }
                    self.leaves_tombstones |=
                        header.is_control() || key.is_some() && record.value.is_none();
                }
            }
            tokio::task::yield_now().await;
        }
        self.cursor = entry.next_offset;
        Ok(())
    }

    pub(super) fn keeps(&self, header: &Header, is_aborted: bool, record: &Record) -> bool {
        if header.is_control() || record.offset >= self.end {
            return true;
        }
        // A record without a key is from before the topic was compacted.
        let is_last = record.key.is_some_and(|key| !self.keys.is_superseded(key, record.offset));
        is_last && !is_aborted && (record.value.is_some() || record.offset >= self.horizon)
    }

    pub fn advance(&mut self, cursor: Offset) {
        self.cursor = cursor;
    }
}

/// Aborted transactions, by producer id and marker offset.
pub(super) struct AbortedTransactions(BTreeMap<(i64, Offset), AbortedTransaction>);

impl AbortedTransactions {
    /// The aborted transaction that a batch belongs to, or is the marker of.
    pub(super) fn of(&self, header: &Header) -> Option<AbortedTransaction> {
        let (_, next) = self.0.range((header.producer_id, header.base_offset)..).next()?;
        let is_within =
            next.producer_id == header.producer_id && next.first_offset <= header.base_offset;
        (header.is_transactional() && is_within).then_some(*next)
    }
}
