//! Writes, reads and deletes tail objects.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;

use bytes::Bytes;
use esker_host::disk::check_mapped;
use esker_host::rig::planted;
use esker_manifest::{Entry, ObjectName, Root};
use esker_segment::OpenTransactions;
use esker_segment::batch::Batches;
use esker_types::{NodeId, Offset, PartitionId};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::PutPayload;

use super::object::{Extent, INDEX, TailBuilder, TailIndex};
use crate::error::Result;
use crate::fragment::{Builder, Transactions};
use crate::keys::{self, Revision, TailName};
use crate::store::DOCUMENT_BYTES_MAX;
use crate::{Bucket, Error, PublishedRoot};

pub(super) const READS_IN_FLIGHT_MAX: usize = 64;
/// Extents that lie this close together are read with one request.
const GAP_BYTES_MAX: u64 = 256 << 10;
/// One connection is slow, so no request reads extents that begin in two parts of this size.
const PART_BYTES: u64 = 8 << 20;

impl Bucket {
    /// Stores a tail object. Its name is returned even after a failure, when it may still land.
    pub async fn put_tail(
        &self,
        node: NodeId,
        id: u64,
        tail: &TailBuilder,
    ) -> (TailName, Result<()>) {
        let index = INDEX.encode(&tail.index);
        let (generation, index_bytes) = (self.owner.generation, index.len() as u32);
        let name = TailName { generation, node, id, index_bytes };
        let key = name.key(self.owner.cluster);
        let parts = [index.into()].into_iter().chain(tail.body.iter().cloned());
        let stored = async {
            self.store.put(&key, PutPayload::from_iter(parts)).await?;
            // The log's mapping shows zeros for a sector that has become unreadable meanwhile.
            if let Err(error) = tail.body.iter().try_for_each(|part| check_mapped(part)) {
                self.delete_tails(&[name]).await?;
                return Err(Error::Unavailable(format!("a local log can't be read: {error}")));
            }
            self.store.check_owner(self.owner).await
        };
        (name, stored.await)
    }

    pub async fn list_tails(&self) -> Result<BTreeSet<TailName>> {
        let cluster = self.owner.cluster;
        let listed = self.store.list(&keys::tails(cluster));
        listed
            .try_filter_map(|it| ready(Ok(TailName::parse(cluster, &it.location))))
            .try_collect()
            .await
    }

    /// `None` if the object has been deleted.
    pub async fn read_tail_index(&self, name: TailName) -> Result<Option<TailIndex>> {
        let (key, size_bytes) = (name.key(self.owner.cluster), u64::from(name.index_bytes));
        if !(1..=DOCUMENT_BYTES_MAX).contains(&size_bytes) {
            return Err(Error::damaged(&key, "its name gives an impossible size"));
        }
        match self.store.get_range(&key, 0..size_bytes).await {
            Err(Error::Missing { .. }) => Ok(None),
            bytes => TailIndex::decode(&bytes?).map(Some).map_err(|it| Error::unreadable(&key, it)),
        }
    }

    pub async fn delete_tails(&self, names: &[TailName]) -> Result<()> {
        self.delete(names.iter().map(|name| name.key(self.owner.cluster)).collect()).await
    }

    /// Removes what a directory keeps of the uploads of `node` that a crash has cut short. None may be
    /// under way.
    pub async fn clear_staged_tails(&self, node: NodeId) -> Result<()> {
        let cluster = self.owner.cluster;
        let is_own = |key: &_| TailName::parse(cluster, key).is_some_and(|name| name.node == node);
        self.store.clear_staging(&keys::tails(cluster), is_own).await
    }

    /// Reads and checks each extent, with as few requests as their places allow. The outer error is
    /// the store's, and an inner one says that the extent is missing or damaged.
    pub async fn read_extents(&self, wanted: &[(TailName, Extent)]) -> Result<Vec<Result<Bytes>>> {
        let mut order = Vec::from_iter(0..wanted.len());
        order.sort_by_key(|&index| (wanted[index].0, wanted[index].1.position));
        let is_near = |&earlier: &usize, &later: &usize| {
            let ((name, extent), (next_name, next)) = (wanted[earlier], wanted[later]);
            (name, extent.position / PART_BYTES) == (next_name, next.position / PART_BYTES)
                && next.position <= extent.range().end + GAP_BYTES_MAX
        };
        let reads = order.chunk_by(is_near).map(|near| async move {
            let extents = Vec::from_iter(near.iter().map(|&index| wanted[index].1));
            let read = self.read_near_extents(wanted[near[0]].0, &extents).await?;
            Result::Ok(Vec::from_iter(near.iter().copied().zip(read)))
        });
        let reads = stream::iter(Vec::from_iter(reads)).buffer_unordered(READS_IN_FLIGHT_MAX);
        let read: BTreeMap<_, _> = reads.try_concat().await?.into_iter().collect();
        Ok(read.into_values().collect())
    }

    async fn read_near_extents(
        &self,
        name: TailName,
        extents: &[Extent],
    ) -> Result<Vec<Result<Bytes>>> {
        let (key, body_start) = (name.key(self.owner.cluster), u64::from(name.index_bytes));
        let start = extents[0].position;
        let end = extents.iter().map(|extent| extent.range().end).max().unwrap_or(start);
        let bytes = match self.store.get_range(&key, body_start + start..body_start + end).await {
            Err(error) if error.is_loss() => return Ok(vec![Err(error); extents.len()]),
            bytes => bytes?,
        };
        let wanted_bytes: u64 = extents.iter().map(|extent| extent.size_bytes).sum();
        let check = |extent: &Extent| {
            let from = (extent.position - start) as usize;
            let part = bytes.slice(from..from + extent.size_bytes as usize);
            if crc32fast::hash(&part) != extent.crc {
                let byte = body_start + extent.position;
                return Err(Error::damaged(
                    &key,
                    format!("the part at byte {byte} has a wrong checksum"),
                ));
            }
            // A slice keeps the gaps in memory too.
            Ok(if wanted_bytes < end - start { Bytes::copy_from_slice(&part) } else { part })
        };
        Ok(extents.iter().map(check).collect())
    }

    /// Stores the batches in `runs` as the fragment that begins at `base_offset`. It is for a
    /// partition that has no uploader, and so gets a name that its first uploader may sweep. `open`
    /// are the transactions that are open at the base.
    pub async fn put_recovered_fragment(
        &self,
        partition: PartitionId,
        (base_offset, id): (Offset, u64),
        runs: Vec<Bytes>,
        mut open: OpenTransactions,
        now_ms: i64,
    ) -> Result<Entry> {
        let keys = self.keys(partition);
        let (mut builder, mut aborted) = (Builder::new(keys, base_offset), Vec::new());
        for run in runs {
            let batches = Batches(&run).flatten();
            aborted.extend(batches.filter_map(|(header, it)| open.pass_for_abort(&header, it)));
            let pushed = builder.push(run, Offset(i64::MAX));
            pushed.map_err(|error| Error::damaged(&keys::tails(keys.cluster), error))?;
        }
        if planted("recovered-fragment-forgets-aborts") {
            aborted.clear();
        }
        let name = ObjectName { generation: self.owner.generation, id, ..ObjectName::default() };
        let transactions = Transactions { aborted, oldest_open: open.oldest() };
        let (entry, payload) = builder.finish(name, transactions, now_ms);
        self.store.put_fragment(&keys.object(entry.name), payload).await?;
        Ok(entry.uploaded_at(now_ms))
    }

    /// Publishes the empty root that must precede a partition's first fragment, as the uploader of
    /// `generation` would have.
    pub async fn publish_first_root(
        &self,
        partition: PartitionId,
        generation: u32,
        state: Bytes,
    ) -> Result<()> {
        let key = Revision { generation, version: 0 }.key(&self.keys(partition).roots());
        let root =
            PublishedRoot { root: Root::default().into(), last_stable_offset: Offset(0), state };
        self.publish_root(&key, &root).await
    }
}
