//! How far the bucket's history goes, for comparison with what a disk knows.

use std::future::ready;

use bytes::Bytes;
use esker_host::rig::planted;
use esker_manifest::ObjectName;
use esker_types::{Offset, PartitionId, TopicId};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use object_store::ObjectMeta;
use object_store::path::Path;

use crate::error::Result;
use crate::fragment::{Block, Footer};
use crate::keys::{self, Revision};
use crate::store::DOCUMENT_BYTES_MAX;
use crate::{Bucket, Owner, StoredSection, TailListing};

/// How far a Raft group's history goes, in the bucket or on a replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct HistoryEnd {
    /// The version of its root or document.
    pub version: u64,
    /// The end of a partition's records. The bucket tells this only if it has a tail, or has lost the
    /// root.
    pub offset: Offset,
}

impl HistoryEnd {
    pub fn at_version(version: u64) -> HistoryEnd {
        HistoryEnd { version, ..HistoryEnd::default() }
    }

    pub fn reaches(self, other: HistoryEnd) -> bool {
        self.version >= other.version && self.offset >= other.offset
    }
}

impl Bucket {
    /// What this owner has published of a partition, in fragments and in `tails`.
    pub async fn partition_end(
        &self,
        partition: PartitionId,
        tails: &TailListing,
    ) -> Result<HistoryEnd> {
        let mut end = self.fragments_end(partition).await?;
        let is_own_and_synced = |it: &&StoredSection| {
            it.object.generation == self.owner.generation && !it.section.is_cached
        };
        if !tails.sections_of(partition).iter().any(|it| is_own_and_synced(&it)) {
            return Ok(end);
        }
        let root = match self.read_root(partition).await {
            Err(error) if error.is_loss() => return Ok(end),
            root => root?,
        };
        if let Some(last) = tails.chain(partition, root.as_ref()).iter().rfind(is_own_and_synced) {
            end.offset = end.offset.max(last.section.next_offset);
        }
        Ok(end)
    }

    /// Only committed records are uploaded, so if the root is lost, the last fragment still shows how
    /// far the partition has come.
    async fn fragments_end(&self, partition: PartitionId) -> Result<HistoryEnd> {
        if let Some(highest) = self.highest_root(partition).await? {
            return Ok(HistoryEnd::at_version(self.own_version(highest)?.unwrap_or(0)));
        }
        if planted("lost-root-hides-rollback") {
            return Ok(HistoryEnd::default());
        }
        let last = self.own_fragments(partition).try_fold(None, |last, (name, object)| {
            let earlier = last.filter(|(base_offset, _)| *base_offset > name.base_offset);
            ready(Ok(earlier.or(Some((name.base_offset, object)))))
        });
        let last_block = match last.await? {
            Some((_, object)) => self.last_block(&object).await?,
            None => None,
        };
        Ok(HistoryEnd { version: 0, offset: last_block.map_or(Offset(0), |it| it.next_offset) })
    }

    /// The highest version of the document `name` that this owner has published.
    pub async fn state_version(&self, name: &str) -> Result<Option<u64>> {
        let highest = self.highest_revision(&keys::state(self.owner.cluster, name)).await?;
        highest.map_or(Ok(None), |highest| self.own_version(highest))
    }

    /// A topic that this owner has written objects of, and that is not `is_known`.
    pub async fn unknown_topic(
        &self,
        is_known: impl Fn(TopicId) -> bool,
    ) -> Result<Option<TopicId>> {
        let Owner { cluster, generation, .. } = self.owner;
        for folder in self.store.folders(Some(&keys::topics(cluster))).await? {
            let Some(id) = keys::parse_topic(cluster, &folder).filter(|id| !is_known(*id)) else {
                continue;
            };
            let is_own = |object: ObjectMeta| {
                ready(keys::parse_generation(cluster, id, &object.location) == Some(generation))
            };
            if self.store.list(&folder).try_any(is_own).await? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// Lists the roots once. The listing can miss a version only while another node publishes a
    /// later version.
    pub(crate) async fn highest_root(&self, partition: PartitionId) -> Result<Option<Revision>> {
        self.highest_revision(&self.keys(partition).roots()).await
    }

    /// The version of a folder's highest revision, if this owner has published it.
    pub(crate) fn own_version(&self, highest: Revision) -> Result<Option<u64>> {
        if highest.generation > self.owner.generation {
            return Err(self.store.taken_over());
        }
        Ok((highest.generation == self.owner.generation).then_some(highest.version))
    }

    /// The partition's fragments that this owner has uploaded, whether or not a root names them.
    pub(crate) fn own_fragments(
        &self,
        partition: PartitionId,
    ) -> BoxStream<'static, Result<(ObjectName, ObjectMeta)>> {
        let (keys, generation) = (self.keys(partition), self.owner.generation);
        Box::pin(self.store.list(&keys.data()).try_filter_map(move |object| {
            let name = keys.parse_object(&object.location);
            let own = name.filter(|name| name.level == 0 && name.generation == generation);
            ready(Ok(own.map(|name| (name, object))))
        }))
    }

    /// The last block of a fragment that no manifest describes. It is `None` if the fragment is
    /// empty, damaged or gone.
    pub(crate) async fn last_block(&self, fragment: &ObjectMeta) -> Result<Option<Block>> {
        let (key, size_bytes) = (&fragment.location, fragment.size);
        let Some(trailer) = self.read_tail(key, size_bytes, 4).await? else { return Ok(None) };
        let index_bytes = trailer.last_chunk().map_or(0, |bytes| u32::from_be_bytes(*bytes));
        let footer = self.read_tail(key, size_bytes, index_bytes.into()).await?;
        let footer = footer.and_then(|bytes| Footer::find(&bytes).ok());
        let last = footer.and_then(|(_, footer)| footer.blocks.last().copied());
        Ok(last.filter(|block| {
            (1..=DOCUMENT_BYTES_MAX).contains(&block.size_bytes)
                && block.position.saturating_add(block.size_bytes) <= size_bytes
        }))
    }

    /// The last `tail_bytes` of an object, unless it is gone or can't have such a tail.
    async fn read_tail(
        &self,
        key: &Path,
        size_bytes: u64,
        tail_bytes: u64,
    ) -> Result<Option<Bytes>> {
        if !(1..=size_bytes.min(DOCUMENT_BYTES_MAX)).contains(&tail_bytes) {
            return Ok(None);
        }
        match self.store.get_range(key, size_bytes - tail_bytes..size_bytes).await {
            Err(error) if error.is_loss() => Ok(None),
            read => read.map(Some),
        }
    }
}
