//! Publishing a document of any size, whole or as the changes since its last version.
//!
//! Parts are stored before the version that lists them. The writer of the highest version then deletes
//! the parts, up to that version, that it does not list. No later version needs one of those, if every
//! writer keeps to these rules, as the leaders of a Raft group do:
//!
//! - It writes no version below one that an earlier writer may have written.
//! - It begins with a whole document, and extends only what its own last publication returned.
//!
//! Two writers may write the same version. The first object then stays, and both go on from it.

use std::collections::BTreeSet;

use bytes::Bytes;
use esker_host::rig::scaled;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use super::parts::{Body, LIST, PART, Part, PartList};
use super::{Document, OBJECT_BYTES_MAX, wrap};
use crate::error::Result;
use crate::keys::Revision;
use crate::{Bucket, Error};

/// The most content, or the most changes, that a version's own object holds.
const INLINE_BYTES_MAX: usize = 256 << 10;
const PART_BYTES: usize = 8 << 20;
const WRITES_IN_FLIGHT_MAX: usize = 4;

/// A version that is yet to be published. It remembers which of its parts are stored, so an attempt
/// that fails or is cancelled can be resumed.
pub struct DocumentDraft {
    version: u64,
    /// `None` if `unstored` is the whole document, and needs no parts.
    list: Option<PartList>,
    unstored: Bytes,
    /// Whether `unstored` is content, and not changes.
    is_content: bool,
    stored_parts: u32,
}

/// A version that this owner has in the bucket.
#[derive(Clone, Debug)]
pub struct StoredDocument {
    pub(super) version: u64,
    pub(super) list: Option<PartList>,
}

fn is_inline(size_bytes: usize) -> bool {
    size_bytes <= scaled(INLINE_BYTES_MAX, 512)
}

impl DocumentDraft {
    pub fn whole(version: u64, content: Bytes) -> DocumentDraft {
        let list = PartList { content_bytes: content.len() as u64, ..PartList::default() };
        let list = (!is_inline(content.len())).then_some(list);
        DocumentDraft { version, list, unstored: content, is_content: true, stored_parts: 0 }
    }
}

impl StoredDocument {
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Whether [`StoredDocument::extend`] can succeed.
    pub fn has_parts(&self) -> bool {
        self.list.is_some()
    }

    /// This document with more `changes`, as a later `version`. It is `None` if the document is small,
    /// or if its changes would take over half as much room as its content.
    pub fn extend(&self, version: u64, changes: &[u8]) -> Option<DocumentDraft> {
        let mut list = self.list.clone()?;
        list.changes_bytes = list.changes_bytes.saturating_add(changes.len() as u64);
        if list.changes_bytes > list.content_bytes / 2 {
            return None;
        }
        let earlier = std::mem::take(&mut list.last_changes);
        let mut unstored = Bytes::from([&earlier[..], changes].concat());
        if is_inline(unstored.len()) {
            list.last_changes = std::mem::take(&mut unstored);
        }
        let list = Some(list);
        Some(DocumentDraft { version, list, unstored, is_content: false, stored_parts: 0 })
    }
}

fn highest_in(folder: &Path, listed: &BTreeSet<Path>) -> Option<Revision> {
    listed.iter().filter_map(|key| Revision::parse(folder, key)).max()
}

impl Bucket {
    /// Publishes `draft`, and removes what it replaces. After [`Error::Missing`] a part has vanished,
    /// and only a new, whole draft can be published. After any other error, try the same draft again.
    pub async fn publish_draft(
        &self,
        document: Document<'_>,
        draft: &mut DocumentDraft,
    ) -> Result<StoredDocument> {
        let folder = self.folder(document);
        let stored = self.store_draft(&folder, draft).await?;
        let listed = self.list_keys(&folder).await?;
        if let Some(key) = self.lost_part(&folder, &listed, &stored).await? {
            return Err(Error::Missing { key });
        }
        self.remove_replaced(&folder, &listed, &stored).await?;
        Ok(stored)
    }

    /// The key of an object of `stored` that is gone, unless a later version has replaced it.
    pub async fn lost_object(
        &self,
        document: Document<'_>,
        stored: &StoredDocument,
    ) -> Result<Option<String>> {
        let lost = self.lost_state(document, stored.version).await?;
        if lost.is_some() || !stored.has_parts() {
            return Ok(lost);
        }
        let folder = self.folder(document);
        let listed = self.list_keys(&folder).await?;
        self.lost_part(&folder, &listed, stored).await
    }

    /// Removes the older versions and parts that have landed since `stored` was published.
    pub async fn remove_late_objects_of(
        &self,
        document: Document<'_>,
        stored: &StoredDocument,
    ) -> Result<()> {
        let folder = self.folder(document);
        let listed = self.list_keys(&folder).await?;
        self.remove_replaced(&folder, &listed, stored).await
    }

    /// Checks ownership, even with nothing to delete.
    pub(super) async fn remove_replaced(
        &self,
        folder: &Path,
        listed: &BTreeSet<Path>,
        stored: &StoredDocument,
    ) -> Result<()> {
        let (own, highest) = (self.revision(stored.version), highest_in(folder, listed));
        let needed = self.part_keys(folder, stored);
        let is_replaced = |key: &Path| match Part::parse_revision(folder, key) {
            // Only the writer of the highest version knows which parts are needed.
            Some(revision) => highest == Some(own) && revision <= own && !needed.contains(key),
            None => Revision::parse(folder, key).is_some_and(|revision| Some(revision) < highest),
        };
        self.remove_where(folder, listed, is_replaced).await
    }

    async fn store_draft(
        &self,
        folder: &Path,
        draft: &mut DocumentDraft,
    ) -> Result<StoredDocument> {
        let (version, key) = (draft.version, self.revision(draft.version).key(folder));
        // A new leader of an idle Raft group need not upload what its predecessor has.
        if draft.list.is_some() && draft.is_content && draft.stored_parts == 0 {
            let earlier = self.store.find_up_to(&key, OBJECT_BYTES_MAX).await?;
            if let Some(stored) = self.if_intact(folder, version, earlier).await? {
                return Ok(stored);
            }
        }
        self.store_parts(folder, draft).await?;
        let object = match &draft.list {
            Some(list) => Bytes::from(LIST.encode(list)),
            None => wrap(&draft.unstored),
        };
        let earlier = self.store.create(&key, object.clone()).await?;
        if earlier.as_ref().is_some_and(|earlier| *earlier != object) {
            if let Some(stored) = self.if_intact(folder, version, earlier).await? {
                return Ok(stored);
            }
            self.store.put(&key, object.into()).await?;
        }
        Ok(StoredDocument { version, list: draft.list.clone() })
    }

    /// Stores `content`, which must not fit one object, as parts of `version`. The caller stores their
    /// list.
    pub(super) async fn store_in_parts(
        &self,
        folder: &Path,
        version: u64,
        content: Bytes,
    ) -> Result<PartList> {
        let mut draft = DocumentDraft::whole(version, content);
        self.store_parts(folder, &mut draft).await?;
        Ok(draft.list.expect("the content is too large to be inline"))
    }

    async fn store_parts(&self, folder: &Path, draft: &mut DocumentDraft) -> Result<()> {
        let DocumentDraft { version, list, unstored, is_content, stored_parts } = draft;
        let Some(list) = list else { return Ok(()) };
        let parts = if *is_content { &mut list.content } else { &mut list.changes };
        let (part_bytes, mut writes) = (scaled(PART_BYTES, 2 << 10), Vec::new());
        for (body, number) in unstored.chunks(part_bytes).zip(*stored_parts..) {
            writes.push(self.store_part(folder, *version, number, unstored.slice_ref(body)));
        }
        let mut writes = stream::iter(writes).buffered(WRITES_IN_FLIGHT_MAX);
        while let Some(part) = writes.try_next().await? {
            parts.push(part);
            *stored_parts += 1;
            *unstored = unstored.slice(part_bytes.min(unstored.len())..);
        }
        Ok(())
    }

    async fn store_part(
        &self,
        folder: &Path,
        version: u64,
        number: u32,
        body: Bytes,
    ) -> Result<Part> {
        let part = Part { version, number, crc: crc32fast::hash(&body) };
        let mut object = Vec::new();
        PART.wrap(&[&body[..]], &mut object);
        self.store.put(&part.key(folder, self.owner.generation), object.into()).await?;
        Ok(part)
    }

    /// What an earlier write of `version` has left, if it can be read and has all its parts.
    async fn if_intact(
        &self,
        folder: &Path,
        version: u64,
        object: Option<Bytes>,
    ) -> Result<Option<StoredDocument>> {
        let Some(object) = object else { return Ok(None) };
        let list = match Body::decode(&self.revision(version).key(folder), &object) {
            Err(error) if error.is_loss() => return Ok(None),
            body => body?.into_list(),
        };
        let stored = StoredDocument { version, list };
        let listed = self.list_keys(folder).await?;
        let lost = self.lost_part(folder, &listed, &stored).await?;
        Ok(lost.is_none().then_some(stored))
    }

    async fn lost_part(
        &self,
        folder: &Path,
        listed: &BTreeSet<Path>,
        stored: &StoredDocument,
    ) -> Result<Option<String>> {
        if highest_in(folder, listed) > Some(self.revision(stored.version)) {
            return Ok(None);
        }
        for key in self.part_keys(folder, stored) {
            if !listed.contains(&key) && !self.store.exists(&key).await? {
                return Ok(Some(key.into()));
            }
        }
        Ok(None)
    }

    fn part_keys(&self, folder: &Path, stored: &StoredDocument) -> BTreeSet<Path> {
        let keys = stored.list.as_ref().map(|list| list.keys(folder, self.owner.generation));
        keys.unwrap_or_default()
    }
}
