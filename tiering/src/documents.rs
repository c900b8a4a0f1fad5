//! Cluster-state documents: the catalog, the group offsets, and the secrets.
//!
//! A document is an `ESKD` envelope around the caller's bytes. Each version is an object of its
//! own, and the highest version replaces those below it.

use bytes::Bytes;
use esker_types::envelope::Format;
use futures::TryStreamExt;
use object_store::path::Path;

use crate::error::Result;
use crate::keys::{self, Revision};
use crate::store::DOCUMENT_BYTES_MAX;
use crate::{Bucket, Error};

const FORMAT: Format = Format { magic: *b"ESKD", version: 1 };

/// One version of a cluster-state document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublishedState {
    pub generation: u32,
    pub version: u64,
    pub content: Bytes,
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
    /// later leader may have published. If this version already exists, its content is kept and
    /// returned.
    pub async fn publish_state(
        &self,
        document: impl Into<Document<'_>>,
        version: u64,
        content: &[u8],
    ) -> Result<Option<Bytes>> {
        let folder = self.folder(document.into());
        let key = self.revision(version).key(&folder);
        let object = wrap(content);
        // It would replace a copy that can be read with one that can't.
        if object.len() as u64 > DOCUMENT_BYTES_MAX {
            return Err(Error::Misconfigured(format!(
                "{key} is not stored, since it has {} bytes and the limit is {DOCUMENT_BYTES_MAX}",
                object.len()
            )));
        }
        let earlier = self.store.create(&key, object).await?;
        let earlier = earlier.map(|bytes| open(&key, &bytes)).transpose()?;
        let listed = self.revisions(&folder).await?;
        if let Some(&highest) = listed.iter().max() {
            self.remove_below(&folder, &listed, highest).await?;
        } else {
            self.store.check_owner(self.owner).await?;
        }
        Ok(earlier)
    }

    /// Overwrites a version whose content must not stay in the bucket.
    pub async fn replace_state(&self, name: &str, version: u64, content: &[u8]) -> Result<()> {
        let key = self.revision(version).key(&self.folder(name.into()));
        self.store.put(&key, wrap(content).into()).await
    }

    /// Removes every version of a document that is below `version`.
    pub async fn withdraw_state(&self, document: Document<'_>, version: u64) -> Result<()> {
        let folder = self.folder(document);
        let listed = self.revisions(&folder).await?;
        if listed.is_empty() {
            return Ok(());
        }
        self.remove_below(&folder, &listed, self.revision(version)).await
    }

    /// The highest published version of a document.
    pub async fn read_state(
        &self,
        document: impl Into<Document<'_>>,
    ) -> Result<Option<PublishedState>> {
        let folder = self.folder(document.into());
        let Some((revision, bytes)) = self.read_highest(&folder).await? else { return Ok(None) };
        let content = open(&revision.key(&folder), &bytes)?;
        let Revision { generation, version } = revision;
        Ok(Some(PublishedState { generation, version, content }))
    }

    /// The generation and version of the highest copy of a document, without reading it.
    pub async fn highest_state(
        &self,
        document: impl Into<Document<'_>>,
    ) -> Result<Option<(u32, u64)>> {
        let folder = self.folder(document.into());
        let mut listed = self.revisions(&folder).await?;
        // A listing is not atomic: it can miss both a new version and the one it replaces.
        if listed.is_empty() {
            listed = self.revisions(&folder).await?;
        }
        Ok(listed.into_iter().max().map(|it| (it.generation, it.version)))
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

    async fn revisions(&self, folder: &Path) -> Result<Vec<Revision>> {
        let listed: Vec<_> = self.store.list(folder).try_collect().await?;
        Ok(listed.iter().filter_map(|object| Revision::parse(folder, &object.location)).collect())
    }

    async fn remove_below(&self, folder: &Path, listed: &[Revision], kept: Revision) -> Result<()> {
        let lower = listed.iter().filter(|revision| **revision < kept);
        self.delete(lower.map(|revision| revision.key(folder)).collect()).await?;
        let is_lower = |key: &Path| Revision::parse(folder, key).is_some_and(|it| it < kept);
        self.store.clear_staging(folder, is_lower).await
    }
}

fn wrap(content: &[u8]) -> Bytes {
    let mut bytes = Vec::new();
    FORMAT.wrap(&[content], &mut bytes);
    bytes.into()
}

fn open(key: &Path, bytes: &Bytes) -> Result<Bytes> {
    let (content, _) = FORMAT.open(bytes).map_err(|error| Error::unreadable(key, error))?;
    Ok(bytes.slice_ref(content))
}
