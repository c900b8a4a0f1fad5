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
//! - The parts of a full copy have its version, and are deleted only when its version is.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use esker_host::rig::{planted, scaled};
use futures::TryStreamExt;
use object_store::path::Path;

use super::reader::read_from;
use super::{CHANGES_BYTES_MAX, DELTA, Delta};
use crate::documents::parts::LIST;
use crate::documents::{fits_one_object, revision_of, wrap};
use crate::error::Result;
use crate::keys::Revision;
use crate::{Bucket, Document};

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
    /// The size of the object under the revision's key.
    size_bytes: u64,
    parts: Parts,
    state: T,
}

/// The parts of a full copy that does not fit one object.
#[derive(Default)]
struct Parts {
    keys: BTreeSet<Path>,
    size_bytes: u64,
}

impl<T> Link<T> {
    fn total_bytes(&self) -> u64 {
        self.size_bytes + self.parts.size_bytes
    }
}

/// The document's folder.
#[derive(Default)]
struct Listing {
    keys: BTreeSet<Path>,
    /// The size of each version's own object.
    sizes: BTreeMap<Revision, u64>,
}

impl Listing {
    fn highest(&self) -> Option<Revision> {
        self.sizes.keys().next_back().copied()
    }

    fn has<T>(&self, link: &Link<T>) -> bool {
        self.sizes.get(&link.revision) == Some(&link.size_bytes)
            && link.parts.keys.is_subset(&self.keys)
    }
}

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
        if self.links.len() == 1 && first.parts.keys.is_empty() {
            let key = first.revision.key(&bucket.folder(self.document));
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
        let (revision, folder) = (bucket.revision(version), bucket.folder(self.document));
        let key = revision.key(&folder);
        if let Some(delta) = self.next_delta(state) {
            let earlier = bucket.store.create(&key, delta.clone()).await?;
            if earlier.is_none_or(|earlier| earlier == delta) {
                self.add_link(revision, &delta, Parts::default(), state);
                return Ok(());
            }
        }
        self.links.clear();
        let (object, parts) = store_parts(bucket, &folder, revision, state.full_copy()).await?;
        // The version may be there already as a delta, whose base is about to be removed.
        let earlier = bucket.store.create(&key, object.clone()).await?;
        if earlier.is_some_and(|earlier| earlier != object) && !planted("delta-taken-for-copy") {
            bucket.store.put(&key, object.clone().into()).await?;
        }
        self.add_link(revision, &object, parts, state);
        Ok(())
    }

    fn add_link(&mut self, revision: Revision, object: &[u8], parts: Parts, state: &T) {
        let size_bytes = object.len() as u64;
        self.links.push(Link { revision, size_bytes, parts, state: state.clone() });
    }

    /// Gives up the links that the delta replaces. Returns `None` if a full copy is due.
    fn next_delta(&mut self, state: &T) -> Option<Bytes> {
        if self.links.first()?.total_bytes() <= scaled(SMALL_DOCUMENT_BYTES, 0) {
            return None;
        }
        loop {
            let base = self.links.last()?;
            let changes = Bytes::from(state.delta_from(&base.state)?);
            if changes.len() as u64 > CHANGES_BYTES_MAX {
                return None;
            }
            let object = DELTA.encode(&Delta { base: base.revision.version, changes });
            if 2 * object.len() as u64 <= base.total_bytes() {
                return Some(object.into());
            }
            self.links.pop();
        }
    }

    async fn list(&self, bucket: &Bucket) -> Result<Listing> {
        let folder = bucket.folder(self.document);
        let listed: Vec<_> = bucket.store.list(&folder).try_collect().await?;
        let mut listing = Listing::default();
        for object in listed {
            let revision = Revision::parse(&folder, &object.location);
            listing.sizes.extend(revision.map(|it| (it, object.size)));
            listing.keys.insert(object.location);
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
            listing
                .sizes
                .get(&head.revision)
                .is_some_and(|size_bytes| *size_bytes != head.size_bytes)
        });
        if !is_replaced {
            let (folder, mut needed) = (bucket.folder(self.document), Vec::new());
            for link in links {
                needed.push(link.revision.key(&folder));
                needed.extend(link.parts.keys);
            }
            self.lost = needed.into_iter().find(|key| !listing.keys.contains(key));
        }
        Ok(listing)
    }

    /// Whether the listing has every link, or a later version.
    fn is_shown_by(&self, listing: &Listing) -> bool {
        listing.highest() > self.head() || self.links.iter().all(|link| listing.has(link))
    }

    /// Checks the owner, and deletes the objects that the highest version does not need.
    async fn remove_unneeded(&self, bucket: &Bucket, listing: &Listing) -> Result<()> {
        let folder = bucket.folder(self.document);
        let later = listing.highest().filter(|it| Some(*it) > self.head());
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
        let is_unneeded_key = |key: &Path| revision_of(&folder, key).is_some_and(is_unneeded);
        bucket.remove_where(&folder, &listing.keys, is_unneeded_key).await
    }
}

/// Stores the parts of a full copy, if it needs any. Also returns the object for the revision's key.
async fn store_parts(
    bucket: &Bucket,
    folder: &Path,
    revision: Revision,
    content: Vec<u8>,
) -> Result<(Bytes, Parts)> {
    if fits_one_object(&content) {
        return Ok((wrap(&content), Parts::default()));
    }
    let list = bucket.store_in_parts(folder, revision.version, content.into()).await?;
    let parts =
        Parts { keys: list.keys(folder, revision.generation), size_bytes: list.content_bytes };
    Ok((LIST.encode(&list).into(), parts))
}
