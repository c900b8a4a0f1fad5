//! Compaction: keeps the last record of each key, by rewriting fragments.
//!
//! A pass first notes the last offset of each key that has come since the pass before, for as many
//! keys as it has room for. Then it rewrites the fragments from the log's start up to there, oldest
//! first, each run in one edit. It may be abandoned after any edit, since:
//!
//! - a record goes only for a later one that is in the bucket and is known to be committed;
//! - a tombstone, or a transaction's marker, goes only once an earlier pass has ended beyond it. So
//!   all that it stands against has gone already.

mod keys;
mod progress;
mod rewrite;

use std::collections::BTreeMap;
use std::time::Duration;

use esker_host::rig::planted;
use esker_manifest::{Entry, Root};
use esker_segment::batch::{Batches, Header, INFLATED_BYTES_MAX, Records};
use esker_segment::{AbortedTransaction, Offset};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;

use super::{Context, View};
use crate::Error;
use crate::error::Result;
use crate::fragment::Block;
use keys::Keys;
pub use progress::{Compacted, Compaction};
pub(super) use rewrite::Rewrite;

const BLOCKS_IN_FLIGHT_MAX: usize = 8;
/// How soon a partition that is due looks again for its turn.
const TURN_INTERVAL: Duration = Duration::from_secs(1);
/// The clock may be held back and then catch up, so a far deadline is looked at again.
const WAIT_MAX: Duration = Duration::from_secs(60);

pub(super) struct Pass {
    keys: Keys,
    /// Keys are noted up to here, and no record from here on is touched.
    end: Offset,
    /// How far keys have been noted, and then how far fragments have been rewritten.
    cursor: Offset,
    is_rewriting: bool,
    /// Tombstones and markers below this have had their time.
    horizon: Offset,
    leaves_tombstones: bool,
    _turn: OwnedSemaphorePermit,
}

/// What a pass has its uploader do next.
pub(super) enum Task {
    Note(Entry),
    Rewrite,
    Finish(Compacted),
}

impl Context {
    /// Begins a pass if one is due and it is this partition's turn, or says when to ask again.
    pub(super) fn begin_pass(&self, view: &View) -> Result<Pass, Option<Duration>> {
        let rules = view.settings.compaction.ok_or(None)?;
        let (compacted, now_ms) = (self.partition.compacted(), self.node.clock.expiry_ms());
        let (end, horizon) = compacted
            .due(&view.root, &rules, now_ms)
            .map_err(|wait| wait.map(|wait| wait.min(WAIT_MAX)))?;
        let turn = self.node.passes.clone().try_acquire_owned().or(Err(Some(TURN_INTERVAL)))?;
        Ok(Pass {
            keys: Keys::new(self.node.random.u128()),
            end,
            cursor: compacted.end(),
            is_rewriting: false,
            horizon: if planted("tombstones-go-early") { end } else { horizon },
            leaves_tombstones: false,
            _turn: turn,
        })
    }

    /// A fragment's blocks, read past the cache so that consumers keep theirs.
    async fn blocks(&self, entry: Entry) -> Result<impl Stream<Item = Result<bytes::Bytes>>> {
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

    async fn aborts(&self, view: &View, entry: &Entry) -> Result<Aborts> {
        let (id, offsets) = (self.objects.keys.partition, entry.base_offset()..entry.next_offset);
        let aborted = self.node.reader.aborted(id, view.root.clone(), offsets).await?;
        Ok(Aborts(aborted.into_iter().map(|it| ((it.producer_id, it.marker_offset), it)).collect()))
    }

    fn damaged(&self, entry: &Entry, cause: impl std::fmt::Display) -> Error {
        Error::damaged(&self.objects.key(entry), cause)
    }
}

impl Pass {
    pub fn next(&mut self, context: &Context, root: &Root) -> Task {
        match self.entry(root) {
            Some(entry) if !self.is_rewriting => Task::Note(entry),
            Some(_) => Task::Rewrite,
            None if !self.is_rewriting => {
                (self.is_rewriting, self.cursor) = (true, root.start_offset());
                self.next(context, root)
            }
            None => {
                let left_ms = self.leaves_tombstones.then(|| context.node.clock.now_ms());
                Task::Finish(context.partition.compacted().after(self.end, self.horizon, left_ms))
            }
        }
    }

    /// The one at the cursor. Between steps, entries may be merged and may expire.
    fn entry(&self, root: &Root) -> Option<Entry> {
        root.walk(self.cursor).next().filter(|it| self.cursor.max(it.base_offset()) < self.end)
    }

    /// Notes one fragment's keys. The pass ends where there is no room for another.
    pub async fn note(&mut self, context: &Context, view: &View, entry: Entry) -> Result<()> {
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
                        || key.is_some_and(|it| !self.keys.note(it, record.offset))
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
}

/// By producer id and marker.
struct Aborts(BTreeMap<(i64, Offset), AbortedTransaction>);

impl Aborts {
    /// The one that a batch is part of, or ends.
    fn of(&self, header: &Header) -> Option<AbortedTransaction> {
        let (_, next) = self.0.range((header.producer_id, header.base_offset)..).next()?;
        let is_within =
            next.producer_id == header.producer_id && next.first_offset <= header.base_offset;
        (header.is_transactional() && is_within).then_some(*next)
    }
}
