//! Rewrites a run of fragments as one fragment, with only the records that the pass keeps.

use esker_host::rig::scaled;
use esker_manifest::{Entry, ObjectName};
use esker_segment::AbortedTransaction;
use esker_segment::batch::Batches;
use esker_types::Offset;
use futures::TryStreamExt;

use super::cleaner::Cleaned;
use super::pass::Pass;
use crate::error::Result;
use crate::fragment::{Builder, Transactions};
use crate::uploader::context::Context;
use crate::uploader::partition::View;
use crate::uploader::plan::rewrite_limits;

/// Limits the retained batches, which are held in memory until they are stored.
const KEPT_BYTES_MAX: u64 = 64 << 20;
/// Limits how much one run reads, because uploads wait in the meantime.
const READ_BYTES_MAX: u64 = 256 << 20;

/// Builds the fragments that replace a run. There are several only if one of the run's fragments
/// exceeded the size limit.
pub struct Rewrite<'a> {
    context: &'a Context,
    names: &'a mut (dyn FnMut() -> ObjectName + Send),
    builder: Builder,
    aborted: Vec<AbortedTransaction>,
    stored: Vec<Entry>,
    newest_ms: i64,
}

impl<'a> Rewrite<'a> {
    /// Stores the new fragments. Returns the entries to commit, if any, and the offset at which the
    /// pass continues.
    pub async fn run(
        context: &'a Context,
        pass: &mut Pass,
        view: &View,
        names: &'a mut (dyn FnMut() -> ObjectName + Send),
    ) -> Result<(Vec<Entry>, Offset)> {
        let entries = view.root.walk(pass.cursor).take(scaled(128, 3));
        let end = pass.cleaner.end();
        let run = entries.take_while(|it| it.base_offset() < end && !it.is_index_node());
        let run: Vec<_> = run.collect();
        let Some(&first) = run.first() else { return Ok((Vec::new(), end)) };
        let builder = Builder::new(context.objects.keys, first.base_offset());
        let (aborted, stored) = (Vec::new(), Vec::new());
        let mut this = Rewrite { context, names, builder, aborted, stored, newest_ms: i64::MIN };

        let (span_ms_max, size_bytes_max) = rewrite_limits(&view.settings, KEPT_BYTES_MAX);
        let (mut last, mut read_bytes, mut has_changed) = (first, 0, false);
        let mut closing = None;
        for entry in run {
            let fits = this.builder.size_bytes().saturating_add(entry.size_bytes) <= size_bytes_max
                && read_bytes < READ_BYTES_MAX
                && entry.retention_timestamp_ms.abs_diff(first.retention_timestamp_ms)
                    <= span_ms_max;
            if entry != first && !fits {
                break;
            }
            this.newest_ms = this.newest_ms.max(entry.retention_timestamp_ms);
            (last, read_bytes) = (entry, read_bytes.saturating_add(entry.size_bytes));
            has_changed |=
                this.filter_fragment(pass, view, entry, &mut closing).await? || entry != first;
        }
        // Every fragment ends with a batch, even an empty one, so that a consumer positioned in a
        // gap can advance.
        if let Some(DroppedBatch { batch, abort, .. }) = closing {
            this.push(&last, batch, abort)?;
        }
        if has_changed || !this.stored.is_empty() {
            this.store(last.next_offset, last.oldest_open_transaction).await?;
        }
        Ok((this.stored, last.next_offset))
    }

    /// Adds a fragment's retained batches, and returns whether anything was removed. If the last
    /// batch is dropped, `closing` is set to its emptied form.
    async fn filter_fragment(
        &mut self,
        pass: &mut Pass,
        view: &View,
        entry: Entry,
        closing: &mut Option<DroppedBatch>,
    ) -> Result<bool> {
        let (context, mut has_changed) = (self.context, false);
        let (aborts, blocks) = context.read_for_pass(view, entry).await?;
        let mut blocks = std::pin::pin!(blocks);
        while let Some(block) = blocks.try_next().await? {
            for batch in Batches(&block) {
                let (header, batch) = batch.map_err(|error| context.damaged(&entry, error))?;
                let cleaned = pass.cleaner.clean((header, batch), &aborts).await;
                let Cleaned { batch: retained, is_needed } =
                    cleaned.map_err(|error| context.damaged(&entry, error))?;
                let abort = aborts.of(&header).filter(|_| header.is_control());
                has_changed |= closing.is_some() || retained != batch;
                *closing = None;
                if !is_needed {
                    *closing = Some(DroppedBatch { batch: retained, abort });
                    continue;
                }
                if self.builder.size_bytes() >= KEPT_BYTES_MAX + (8 << 20) {
                    // The open transactions at this offset are unknown, so offset 0 tells readers
                    // to search later fragments too.
                    self.store(self.builder.next_offset(), Some(Offset(0))).await?;
                }
                self.push(&entry, retained, abort)?;
            }
            tokio::task::yield_now().await;
        }
        Ok(has_changed)
    }

    fn push(
        &mut self,
        from: &Entry,
        batch: bytes::Bytes,
        abort: Option<AbortedTransaction>,
    ) -> Result<()> {
        self.aborted.extend(abort);
        self.builder
            .push(batch, Offset(i64::MAX))
            .map_err(|error| self.context.damaged(from, error))
    }

    async fn store(&mut self, next_offset: Offset, oldest_open: Option<Offset>) -> Result<()> {
        let next = Builder::new(self.context.objects.keys, next_offset);
        let transactions = Transactions { aborted: std::mem::take(&mut self.aborted), oldest_open };
        let full = std::mem::replace(&mut self.builder, next);
        let (entry, payload) = full.finish((self.names)(), transactions, 0);
        let entry = Entry { next_offset, retention_timestamp_ms: self.newest_ms, ..entry };
        self.context.put(&entry, payload).await?;
        self.stored.push(entry);
        Ok(())
    }
}

struct DroppedBatch {
    batch: bytes::Bytes,
    abort: Option<AbortedTransaction>,
}
