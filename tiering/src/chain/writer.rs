//! Publishing a chain, and removing the objects that it no longer needs.
//!
//! Each delta has at most half the bytes of its base. A delta that would have more is taken from the
//! base's own base instead, and in the end becomes a full copy. So a chain's length, and how often one
//! change is uploaded again, both grow only with the logarithm of the document's size.
//!
//! An earlier leader may still be writing while its successor does. Neither deletes what the other
//! needs, provided that no version of the earlier one is above the successor's first:
//!
//! - A writer begins with a full copy, so it needs nothing below its first version.
//! - A writer gives up a base before it sends the object that no longer needs it. So whether or not
//!   that object lands, no later delta needs anything older that the object does not need.
//! - An object is deleted only if a higher one has been stored that does not need it.

use std::collections::BTreeMap;

use bytes::Bytes;
use esker_host::rig::{planted, scaled};
use futures::TryStreamExt;
use object_store::path::Path;

use super::reader::read_from;
use super::{DELTA, Delta, FULL_COPY, folder_of};
use crate::error::Result;
use crate::keys::Revision;
use crate::store::DOCUMENT_BYTES_MAX;
use crate::{Bucket, Document, Error};

/// A document up to this size is always a full copy. A delta would save its writer little, and cost
/// each reader a request.
const SMALL_DOCUMENT_BYTES: u64 = 16 << 10;

/// One version of a document. The writer keeps a clone for each object of its chain.
pub trait ChainedState: Clone {
    fn full_copy(&self) -> Vec<u8>;

    /// Returns `None` if a full copy is needed.
    fn delta_from(&self, base: &Self) -> Option<Vec<u8>>;
}

pub struct ChainWriter<T> {
    document: Document<'static>,
    /// Objects that this writer has stored: a full copy, and then each delta after its base.
    links: Vec<Link<T>>,
    /// Since the last link was stored, the owner has been checked and older objects removed.
    is_settled: bool,
    /// An object that has vanished. It is reported once the document is whole again.
    lost: Option<Path>,
}

struct Link<T> {
    revision: Revision,
    size_bytes: u64,
    state: T,
}

/// The size of each object in the document's folder.
type Listing = BTreeMap<Revision, u64>;

impl<T: ChainedState> ChainWriter<T> {
    /// Each term of a leader needs a new writer, which must be given only versions that were
    /// committed in that term or before it, and first one that has all that earlier terms committed.
    pub fn new(document: Document<'static>) -> ChainWriter<T> {
        ChainWriter { document, links: Vec::new(), is_settled: false, lost: None }
    }

    /// Returns once the bucket has `version` or a later one. Versions must not go back.
    pub async fn publish(&mut self, bucket: &Bucket, version: u64, state: &T) -> Result<()> {
        let is_stored = self.head().is_some_and(|head| head.version >= version);
        if is_stored && self.is_settled {
            return Ok(());
        }
        self.is_settled = false;
        if !is_stored {
            self.store(bucket, version, state).await?;
        }
        let listing = self.list_and_check(bucket).await?;
        if self.links.is_empty() {
            self.store(bucket, version, state).await?;
        }
        self.remove_unneeded(bucket, &listing).await?;
        self.is_settled = true;
        if let Some(key) = self.lost.take() {
            bucket.store.counters().rewrote(&key);
        }
        Ok(())
    }

    /// Whether the bucket still has what this writer has stored. If not, the next
    /// [`ChainWriter::publish`] stores a full copy, even of the same version.
    pub async fn is_intact(&mut self, bucket: &Bucket) -> Result<bool> {
        let Some(first) = self.links.first() else { return Ok(true) };
        if self.links.len() == 1 {
            let key = first.revision.key(&folder_of(bucket, self.document));
            // This costs a tenth of a listing.
            if bucket.store.size_of(&key).await? == Some(first.size_bytes) {
                return Ok(true);
            }
        }
        self.list_and_check(bucket).await?;
        Ok(!self.links.is_empty())
    }

    /// Removes the older objects that have landed since they were last removed.
    pub async fn remove_late_objects(&self, bucket: &Bucket) -> Result<()> {
        let listing = self.list(bucket).await?;
        self.remove_unneeded(bucket, &listing).await
    }

    fn head(&self) -> Option<Revision> {
        self.links.last().map(|link| link.revision)
    }

    async fn store(&mut self, bucket: &Bucket, version: u64, state: &T) -> Result<()> {
        let revision = bucket.revision(version);
        let key = revision.key(&folder_of(bucket, self.document));
        if let Some(delta) = self.next_delta(state) {
            let earlier = bucket.store.create(&key, delta.clone()).await?;
            if earlier.is_none_or(|earlier| earlier == delta) {
                self.add_link(revision, &delta, state);
                return Ok(());
            }
        }
        self.links.clear();
        let mut object = Vec::new();
        FULL_COPY.wrap(&[&state.full_copy()], &mut object);
        let object = Bytes::from(object);
        // It would replace a copy that can be read with one that can't.
        if object.len() as u64 > DOCUMENT_BYTES_MAX {
            return Err(Error::Misconfigured(format!(
                "{key} is not stored, since it has {} bytes and the limit is {DOCUMENT_BYTES_MAX}",
                object.len()
            )));
        }
        // The version may be there already as a delta, whose base is about to be removed.
        let earlier = bucket.store.create(&key, object.clone()).await?;
        if earlier.is_some_and(|earlier| earlier != object) && !planted("delta-taken-for-copy") {
            bucket.store.put(&key, object.clone().into()).await?;
        }
        self.add_link(revision, &object, state);
        Ok(())
    }

    fn add_link(&mut self, revision: Revision, object: &[u8], state: &T) {
        self.links.push(Link { revision, size_bytes: object.len() as u64, state: state.clone() });
    }

    /// Gives up the links that the delta replaces. Returns `None` if a full copy is due.
    fn next_delta(&mut self, state: &T) -> Option<Bytes> {
        if self.links.first()?.size_bytes <= scaled(SMALL_DOCUMENT_BYTES, 0) {
            return None;
        }
        loop {
            let base = self.links.last()?;
            let changes = state.delta_from(&base.state)?.into();
            let object = DELTA.encode(&Delta { base: base.revision.version, changes });
            if 2 * object.len() as u64 <= base.size_bytes {
                return Some(object.into());
            }
            self.links.pop();
        }
    }

    async fn list(&self, bucket: &Bucket) -> Result<Listing> {
        let folder = folder_of(bucket, self.document);
        let listed: Vec<_> = bucket.store.list(&folder).try_collect().await?;
        let mut listing = Listing::new();
        for object in listed {
            listing.extend(Revision::parse(&folder, &object.location).map(|it| (it, object.size)));
        }
        Ok(listing)
    }

    /// Gives up the whole chain, if a part of it is gone and no later version has replaced it.
    async fn list_and_check(&mut self, bucket: &Bucket) -> Result<Listing> {
        let mut listing = self.list(bucket).await?;
        // A listing is not atomic: it can miss both a later version and the one it replaces.
        if !self.is_shown_by(&listing) {
            listing = self.list(bucket).await?;
        }
        if self.is_shown_by(&listing) {
            return Ok(listing);
        }
        let links = std::mem::take(&mut self.links);
        // A successor's full copy of the same version is not a loss.
        let is_replaced = links.last().is_some_and(|head| {
            listing.get(&head.revision).is_some_and(|size_bytes| *size_bytes != head.size_bytes)
        });
        if !is_replaced {
            let missing = links.iter().find(|link| !listing.contains_key(&link.revision));
            self.lost = missing.map(|link| link.revision.key(&folder_of(bucket, self.document)));
        }
        Ok(listing)
    }

    /// Whether the listing has every link, or a later version.
    fn is_shown_by(&self, listing: &Listing) -> bool {
        listing.keys().next_back().copied() > self.head()
            || self.links.iter().all(|link| listing.get(&link.revision) == Some(&link.size_bytes))
    }

    /// Checks the owner, and deletes the objects that the highest version does not need.
    async fn remove_unneeded(&self, bucket: &Bucket, listing: &Listing) -> Result<()> {
        let folder = folder_of(bucket, self.document);
        let later = listing.keys().next_back().copied().filter(|it| Some(*it) > self.head());
        let needed = match later {
            None => Vec::from_iter(self.links.iter().map(|link| link.revision)),
            Some(later) => match read_from(bucket, &folder, later, &[]).await {
                Ok(chain) => Vec::from_iter(
                    chain
                        .objects
                        .iter()
                        .map(|(version, _)| Revision { version: *version, ..later }),
                ),
                // Its writer has moved on, or has yet to repair it. Nothing is deleted.
                Err(error) if error.is_loss() => Vec::new(),
                Err(error) => return Err(error),
            },
        };
        let is_unneeded = |revision: Revision| {
            needed.last().is_some_and(|head| revision < *head) && !needed.contains(&revision)
        };
        let unneeded = listing.keys().filter(|revision| is_unneeded(**revision));
        let unneeded = Vec::from_iter(unneeded.map(|revision| revision.key(&folder)));
        bucket.delete(unneeded).await?;
        let is_settled = |key: &Path| Revision::parse(&folder, key).is_some_and(is_unneeded);
        bucket.store.clear_staging(&folder, is_settled).await
    }
}
