//! Cluster-state documents: the catalog, the group offsets, and the secrets.
//!
//! A document is an `ESKD` envelope around the caller's bytes. Each version is an object of its
//! own, and the highest version replaces those below it. A large document is stored in `parts`, and
//! `drafts` publishes only what has changed in one. The catalog is a `chain` instead, whose deltas are
//! objects of their own, so that a reader who follows it downloads only what is new.

mod chain;
mod drafts;
mod parts;

use std::collections::BTreeSet;

use bytes::Bytes;
use esker_types::envelope::{Format, OVERHEAD_BYTES};
use futures::TryStreamExt;
use object_store::path::Path;

pub use chain::{ChainWriter, ChainedState, StoredChain};
pub use drafts::{DocumentDraft, StoredDocument};
use parts::Body;
pub use parts::{Part, PartList};

use crate::error::Result;
use crate::keys::{self, Revision};
use crate::store::DOCUMENT_BYTES_MAX;
use crate::{Bucket, Error};

const FORMAT: Format = Format { magic: *b"ESKD", version: 1 };
/// All that an envelope can hold. The first release stored a document of any size as one object.
const OBJECT_BYTES_MAX: u64 = u32::MAX as u64 + OVERHEAD_BYTES as u64;
/// How many times to begin reading, if a document is replaced before it has been read.
const READS_MAX: usize = 8;

/// One version of a cluster-state document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublishedState {
    pub generation: u32,
    pub version: u64,
    pub content: Bytes,
    /// What [`StoredDocument::extend`] has added since `content` was published, end to end.
    pub changes: Bytes,
}

/// Names a document. A plain `&str` names one that readers may see.
#[derive(Clone, Copy, Debug)]
pub enum Document<'a> {
    Public(&'a str),
    /// The document is stored under `secrets/`, which the readers' bucket policy excludes.
    Secret(&'a str),
}

impl<'a> From<&'a str> for Document<'a> {
    fn from(name: &'a str) -> Document<'a> {
        Document::Public(name)
    }
}

impl Bucket {
    /// Publishes a version of a document, and then removes every version but the highest, which a
    /// later leader may have published. If this version already exists, its content is kept. It is
    /// also returned, unless either is so large that it is stored in parts.
    pub async fn publish_state(
        &self,
        document: impl Into<Document<'_>>,
        version: u64,
        content: &[u8],
    ) -> Result<Option<Bytes>> {
        let document = document.into();
        if !fits_one_object(content) {
            let mut draft = DocumentDraft::whole(version, Bytes::copy_from_slice(content));
            self.publish_draft(document, &mut draft).await?;
            return Ok(None);
        }
        let folder = self.folder(document);
        let key = self.revision(version).key(&folder);
        let earlier = self.store.create(&key, wrap(content)).await?;
        let (earlier, list) = match earlier.map(|it| Body::decode(&key, &it)).transpose()? {
            Some(Body::Whole(earlier)) => (Some(earlier), None),
            Some(Body::InParts(list)) => (None, Some(list)),
            None => (None, None),
        };
        let listed = self.list_keys(&folder).await?;
        self.remove_replaced(&folder, &listed, &StoredDocument { version, list }).await?;
        Ok(earlier)
    }

    /// Removes every version of a document that is below `version`, with its parts. So it is not for a
    /// document that has been extended.
    pub async fn withdraw_state(&self, document: Document<'_>, version: u64) -> Result<()> {
        let (folder, kept) = (self.folder(document), self.revision(version));
        let listed = self.list_keys(&folder).await?;
        if listed.is_empty() {
            return Ok(());
        }
        let is_lower = |key: &Path| revision_of(&folder, key).is_some_and(|it| it < kept);
        self.remove_where(&folder, &listed, is_lower).await
    }

    /// The highest published version of a document.
    pub async fn read_state(
        &self,
        document: impl Into<Document<'_>>,
    ) -> Result<Option<PublishedState>> {
        let document = document.into();
        let folder = self.folder(document);
        // The last version that lacked a part, and that part's key.
        let mut incomplete: Option<(Revision, String)> = None;
        for _ in 0..READS_MAX {
            let Some((generation, version)) = self.highest_state(document).await? else {
                return Ok(None);
            };
            let revision = Revision { generation, version };
            // A part is deleted only after a later version has replaced those that list it.
            if let Some((_, key)) = incomplete.take().filter(|(last, _)| *last == revision) {
                return Err(Error::Missing { key });
            }
            let key = revision.key(&folder);
            let Some(object) = self.store.find_up_to(&key, OBJECT_BYTES_MAX).await? else {
                continue;
            };
            let body = Body::decode(&key, &object)?;
            match self.read_body(&folder, generation, body).await {
                Ok((content, changes)) => {
                    return Ok(Some(PublishedState { generation, version, content, changes }));
                }
                Err(Error::Missing { key }) => incomplete = Some((revision, key)),
                Err(error) => return Err(error),
            }
        }
        Err(Error::Unavailable(format!("{folder} changes faster than it can be read: try again")))
    }

    /// The generation and version of the highest copy of a document, without reading it.
    pub async fn highest_state(
        &self,
        document: impl Into<Document<'_>>,
    ) -> Result<Option<(u32, u64)>> {
        let folder = self.folder(document.into());
        let mut highest = self.highest_revision(&folder).await?;
        // A listing is not atomic: it can miss both a new version and the one it replaces.
        if highest.is_none() {
            highest = self.highest_revision(&folder).await?;
        }
        Ok(highest.map(|it| (it.generation, it.version)))
    }

    /// The key of a version that was published, if it is gone and no later version replaced it.
    pub async fn lost_state(&self, document: Document<'_>, version: u64) -> Result<Option<String>> {
        let key = self.revision(version).key(&self.folder(document));
        let is_lost = !self.store.exists(&key).await?
            && self.highest_state(document).await? < Some((self.owner.generation, version));
        Ok(is_lost.then(|| key.into()))
    }

    /// The error for a document that ought to be there.
    pub fn missing_state(&self, document: Document<'_>) -> Error {
        Error::Missing { key: self.folder(document).into() }
    }

    fn folder(&self, document: Document<'_>) -> Path {
        match document {
            Document::Public(name) => keys::state(self.owner.cluster, name),
            Document::Secret(name) => keys::secret(self.owner.cluster, name),
        }
    }

    async fn list_keys(&self, folder: &Path) -> Result<BTreeSet<Path>> {
        let listed: Vec<_> = self.store.list(folder).try_collect().await?;
        Ok(listed.into_iter().map(|object| object.location).collect())
    }

    async fn remove_where(
        &self,
        folder: &Path,
        listed: &BTreeSet<Path>,
        is_unneeded: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let mut unneeded = Vec::from_iter(listed.iter().cloned());
        unneeded.retain(&is_unneeded);
        self.delete(unneeded).await?;
        self.store.clear_staging(folder, is_unneeded).await
    }
}

/// The revision whose object has this key, or that first needed the part with this key.
fn revision_of(folder: &Path, key: &Path) -> Option<Revision> {
    Revision::parse(folder, key).or(Part::parse_revision(folder, key))
}

fn fits_one_object(content: &[u8]) -> bool {
    (content.len() + OVERHEAD_BYTES) as u64 <= DOCUMENT_BYTES_MAX
}

fn wrap(content: &[u8]) -> Bytes {
    let mut bytes = Vec::new();
    FORMAT.wrap(&[content], &mut bytes);
    bytes.into()
}
