//! Stores the object that an edit will name. Nothing here commits.

use bytes::Bytes;
use esker_host::disk::check_mapped;
use esker_host::rig::planted;
use esker_manifest::{Entry, ObjectName, index_node};
use esker_segment::OpenTransactions;
use esker_types::Offset;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::PutPayload;

use super::context::Context;
use super::partition::View;
use crate::Error;
use crate::error::Result;
use crate::fragment::{Builder, Transactions};

/// The log is read and checksummed in pieces, so that other tasks can run in between.
const PIECE_BYTES_MAX: u64 = 4 << 20;
/// One PUT takes 5 GiB at most, and a fragment ends with a whole batch.
const FRAGMENT_BYTES_MAX: u64 = 2 << 30;
const MERGE_READS_IN_FLIGHT_MAX: usize = 8;

impl Context {
    /// The name of this uploader's object number `serial`. The level and the base offset are filled
    /// in later.
    pub(super) fn name(&self, serial: u64) -> ObjectName {
        ObjectName {
            generation: self.bucket().owner.generation,
            term: self.term,
            id: self.first_id.wrapping_add(serial),
            ..ObjectName::default()
        }
    }

    /// Builds the fragment that starts at `base`, without copying the log's bytes. `open` is
    /// updated to the transactions that are open at the fragment's end.
    pub(super) async fn cut_next(
        &self,
        name: ObjectName,
        base: Offset,
        view: &View,
        open: &mut OpenTransactions,
    ) -> Result<(Entry, PutPayload)> {
        let size_bytes = view.settings.fragment_size_bytes.clamp(1, FRAGMENT_BYTES_MAX);
        let builder = self.cut(base, view.uploadable_end(), size_bytes, open.clone()).await?;
        open.clone_from(&builder.open);
        Ok(self.finish(builder, name, base, open.oldest()))
    }

    /// Writes a fragment again under its own key: the same batches make the same bytes. Says
    /// whether this node has a copy of the fragment, or those batches.
    pub(super) async fn repair(&self, offset: Offset) -> Result<bool> {
        let mut walk = self.partition.view().root.walk(offset);
        let Some(lost) = self.objects.next_fragment(&mut walk).await? else { return Ok(false) };
        if let Some(object) = self.objects.read_copy(lost).await {
            let key = self.objects.key(&lost);
            return self.bucket().store.put_fragment(&key, object.into()).await.map(|()| true);
        }
        if self.partition.read(lost.base_offset(), 1).await.is_err() {
            return Ok(false);
        }
        let base = lost.base_offset();
        let builder = self.cut(base, lost.next_offset, lost.size_bytes, Default::default()).await?;
        let (entry, payload) = self.finish(builder, lost.name, base, lost.oldest_open_transaction);
        if (Entry { retention_timestamp_ms: lost.retention_timestamp_ms, ..entry }) != lost {
            return Ok(false);
        }
        self.put(&entry, payload).await.map(|()| true)
    }

    pub(super) async fn fold(&self, name: ObjectName, children: &[Entry]) -> Result<Entry> {
        let entry = index_node::summarize(name, children).ok_or_else(|| {
            Error::damaged(&self.objects.keys.roots(), "its entries do not make an index node")
        })?;
        self.put(&entry, index_node::encode(children).into()).await?;
        Ok(entry)
    }

    /// Rewrites a run of small fragments as one fragment. The run must not be empty.
    pub(super) async fn merge(&self, name: ObjectName, run: &[Entry]) -> Result<Entry> {
        let (first, last) = (run[0], run[run.len() - 1]);
        let mut builder = Builder::new(self.objects.keys, first.base_offset());
        let mut aborted = Vec::new();
        let mut fragments = stream::iter(run.to_vec())
            .map(|entry| self.objects.fetch_footer(entry))
            .buffered(MERGE_READS_IN_FLIGHT_MAX);
        while let Some(fragment) = fragments.try_next().await? {
            aborted.extend(&fragment.footer.aborted);
            for block in &fragment.footer.blocks {
                builder
                    .push(self.objects.block(&fragment, block).await?, last.next_offset)
                    .map_err(|error| Error::damaged(&self.objects.key(&fragment.entry), error))?;
            }
        }
        let transactions = Transactions { aborted, oldest_open: last.oldest_open_transaction };
        let (mut entry, payload) = builder.finish(name, transactions, i64::MIN);
        entry.next_offset = last.next_offset;
        let ages = run.iter().map(|entry| entry.retention_timestamp_ms);
        entry.retention_timestamp_ms = ages.fold(i64::MIN, i64::max);
        self.put(&entry, payload).await?;
        Ok(entry)
    }

    /// Gathers the batches from `base` that start before `until`, or `size_bytes` of them.
    async fn cut(
        &self,
        base: Offset,
        until: Offset,
        size_bytes: u64,
        open: OpenTransactions,
    ) -> Result<Builder> {
        let mut builder = Builder::new(self.objects.keys, base);
        builder.open = open;
        while builder.next_offset() < until && builder.size_bytes() < size_bytes {
            let from = builder.next_offset();
            let unreadable = |cause: &dyn std::fmt::Display| {
                let partition = self.objects.keys.partition;
                Error::Unavailable(format!(
                    "the local log of {partition} cannot be read at offset {from}: {cause}"
                ))
            };
            let piece_bytes = (size_bytes - builder.size_bytes()).min(PIECE_BYTES_MAX) as usize;
            let runs: Vec<Bytes> =
                self.partition.read(from, piece_bytes).await.map_err(|error| unreadable(&error))?;
            for run in runs {
                builder.push(run, until).map_err(|error| unreadable(&error))?;
            }
            match builder.next_offset() {
                next if next == base => return Err(unreadable(&"it has no batch there")),
                next if next == from => break,
                _ => tokio::task::yield_now().await,
            }
        }
        Ok(builder)
    }

    fn finish(
        &self,
        builder: Builder,
        name: ObjectName,
        base: Offset,
        oldest_open: Option<Offset>,
    ) -> (Entry, PutPayload) {
        let aborted = self.partition.aborted(base..builder.next_offset());
        let now_ms = self.node.clock.now_ms();
        let (entry, payload) = builder.finish(name, Transactions { aborted, oldest_open }, now_ms);
        (entry.uploaded_at(now_ms), payload)
    }

    pub(super) async fn put(&self, entry: &Entry, payload: PutPayload) -> Result<()> {
        let (store, key) = (&self.bucket().store, self.objects.key(entry));
        if planted("commit-without-upload") {
            store.put(&key, payload).await.or(Ok(()))
        } else if entry.is_index_node() {
            store.put(&key, payload).await
        } else {
            store.put_fragment(&key, payload.clone()).await?;
            // The batches are sent from the log's mapping, which shows zeros for a sector that has
            // become unreadable since they were checked. Such a fragment must not be committed.
            payload.iter().try_for_each(|part| check_mapped(part)).map_err(|error| {
                Error::Unavailable(format!("the local log could not be read for {key}: {error}"))
            })?;
            self.partition.on_stored(*entry, payload.as_ref()).await;
            Ok(())
        }
    }
}
