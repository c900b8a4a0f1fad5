//! One cluster's view of a store. It publishes manifest roots, so that the bucket can be read
//! without the cluster.
//!
//! A published root is an `ESKR` envelope around a [`PublishedRoot`], as MessagePack.

use std::collections::BTreeSet;
use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use esker_manifest::Root;
use esker_types::envelope::{Format, FormatError, unpack};
use esker_types::{Offset, PartitionId, TopicId};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::keys::{self, PartitionKeys, Revision};
use crate::store::{DELETE_KEYS_MAX, REPORTED_KEYS_MAX};
use crate::{Error, Owner, Store};

const ROOT: Format = Format { magic: *b"ESKR", version: 1 };
/// How many times to list a folder, if its highest document is deleted before it can be read.
const LISTINGS_MAX: usize = 8;

/// A committed root, and the other state that a reader needs when the cluster is gone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedRoot {
    /// Its start offset is the log start.
    pub root: Arc<Root>,
    pub last_stable_offset: Offset,
    /// Epoch history and producer state, from [`UploadSource::state`](crate::UploadSource::state).
    pub state: Bytes,
}

impl PublishedRoot {
    pub fn decode(object: &[u8]) -> std::result::Result<PublishedRoot, FormatError> {
        Ok(ROOT.decode(object)?.0)
    }

    /// The last leader epoch that had begun by the root's end, or -1.
    pub(crate) fn last_epoch(&self) -> i32 {
        #[derive(Deserialize)]
        struct State {
            epochs: Vec<(i32, Offset)>,
        }
        let state = unpack::<State>(&self.state).ok();
        state.and_then(|state| state.epochs.last().map(|(epoch, _)| *epoch)).unwrap_or(-1)
    }
}

/// A partition's highest published root, and the generation that published it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HighestRoot {
    pub generation: u32,
    pub published: PublishedRoot,
}

/// A store, as one owner sees it. Cheap to clone, and making one sends no request.
#[derive(Clone)]
pub struct Bucket {
    pub store: Store,
    pub owner: Owner,
}

impl Bucket {
    pub fn new(store: Store, owner: Owner) -> Bucket {
        Bucket { store, owner }
    }

    /// The partition's highest published root, or `None` if it never published one.
    pub async fn read_root(&self, partition: PartitionId) -> Result<Option<HighestRoot>> {
        let folder = self.keys(partition).roots();
        let Some((revision, bytes)) = self.read_highest(&folder).await? else { return Ok(None) };
        let published = decode_root(&revision.key(&folder), &bytes)?;
        Ok(Some(HighestRoot { generation: revision.generation, published }))
    }

    /// Like [`Bucket::read_root`], for a reader that must not take a lost root for an empty
    /// partition. A root is published before the first fragment, so fragments without one are an
    /// error.
    pub async fn require_root(&self, partition: PartitionId) -> Result<Option<HighestRoot>> {
        match self.read_root(partition).await? {
            None => self.require_root_for_fragments(partition).await,
            root => Ok(root),
        }
    }

    /// The second half of [`Bucket::require_root`], for a partition that was just found without a root.
    pub async fn require_root_for_fragments(
        &self,
        partition: PartitionId,
    ) -> Result<Option<HighestRoot>> {
        let keys = self.keys(partition);
        if self.store.list(&keys.data()).try_next().await?.is_none() {
            return Ok(None);
        }
        // Both may have been written since the first look.
        let root = self.read_root(partition).await?;
        root.map(Some).ok_or_else(|| Error::Missing { key: format!("{}/", keys.roots()) })
    }

    /// Those of one topic's `partitions` that have no object.
    pub async fn find_unused(&self, mut partitions: Vec<PartitionId>) -> Result<Vec<PartitionId>> {
        // A listing is not atomic, so only two are trusted.
        for _ in 0..2 {
            let Some(first) = partitions.first() else { break };
            let topic = keys::topic(self.owner.cluster, first.topic);
            let folders = BTreeSet::from_iter(self.store.folders(Some(&topic)).await?);
            partitions.retain(|id| !folders.contains(&self.keys(*id).folder()));
        }
        Ok(partitions)
    }

    /// The key and size of each object that [`Bucket::remove_topic`] would remove, up to 100,000
    /// objects.
    pub async fn list_topic(&self, topic: TopicId) -> Result<Vec<(String, u64)>> {
        let listed = self.store.list(&keys::topic(self.owner.cluster, topic));
        let described = listed.map_ok(|object| (object.location.into(), object.size));
        described.take(REPORTED_KEYS_MAX).try_collect().await
    }

    /// Removes every object of a topic whose deletion is committed, and says how many there were.
    /// A request that its uploaders had already sent can land afterwards, so call this again later.
    pub async fn remove_topic(&self, topic: TopicId) -> Result<u64> {
        let folder = keys::topic(self.owner.cluster, topic);
        let listed = self.store.list(&folder).map_ok(|object| object.location);
        let mut chunks = listed.try_chunks(DELETE_KEYS_MAX);
        let mut objects = 0;
        while let Some(keys) = chunks.try_next().await.map_err(|error| error.1)? {
            objects += keys.len() as u64;
            self.delete(keys).await?;
        }
        self.store.clear_staging(&folder, |_| true).await?;
        Ok(objects)
    }

    pub(crate) fn keys(&self, partition: PartitionId) -> PartitionKeys {
        PartitionKeys { cluster: self.owner.cluster, partition }
    }

    pub(crate) fn revision(&self, version: u64) -> Revision {
        Revision { generation: self.owner.generation, version }
    }

    pub(crate) async fn publish_root(&self, key: &Path, published: &PublishedRoot) -> Result<()> {
        match self.store.create(key, ROOT.encode(published).into()).await? {
            Some(earlier) if decode_root(key, &earlier)?.root != published.root => {
                Err(Error::damaged(key, "it is not the root that was committed as that version"))
            }
            _ => Ok(()),
        }
    }

    /// Checks ownership, even with nothing to delete, and then deletes.
    pub(crate) async fn delete(&self, keys: Vec<Path>) -> Result<()> {
        self.store.check_owner(self.owner).await?;
        self.store.delete(keys).await
    }

    /// The highest revision that one listing of `folder` shows.
    pub(crate) async fn highest_revision(&self, folder: &Path) -> Result<Option<Revision>> {
        let highest = self.store.list(folder).try_fold(None, |highest, object| {
            ready(Ok(Revision::parse(folder, &object.location).max(highest)))
        });
        highest.await
    }

    pub(crate) async fn read_highest(&self, folder: &Path) -> Result<Option<(Revision, Bytes)>> {
        let mut listed_empty = false;
        for _ in 0..LISTINGS_MAX {
            match self.highest_revision(folder).await? {
                Some(revision) => {
                    if let Some(bytes) = self.store.find(&revision.key(folder)).await? {
                        return Ok(Some((revision, bytes)));
                    }
                }
                None if listed_empty => return Ok(None),
                // A listing is not atomic: it can miss both a new version and the one it replaces.
                None => listed_empty = true,
            }
        }
        Err(Error::Unavailable(format!("{folder} changes faster than it can be read: try again")))
    }
}

fn decode_root(key: &Path, bytes: &[u8]) -> Result<PublishedRoot> {
    match ROOT.decode::<PublishedRoot>(bytes) {
        Ok((published, _)) if published.root.is_sound() => Ok(published),
        Ok(_) => Err(Error::damaged(key, "its entries have a hole or an overlap")),
        Err(error) => Err(Error::unreadable(key, error)),
    }
}
