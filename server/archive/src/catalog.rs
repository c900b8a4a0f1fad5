//! Reading the catalog from the bucket, which has two copies of it.
//!
//! The copy under `state/` is for every reader, and holds no password hash and no webhook. If the
//! catalog has any of those, a whole copy with the same version lies under `secrets/`. That copy is
//! written first, so it is never older than a public copy that refers to it. Each copy is a chain of
//! objects: the catalog in full, and the deltas since.

use esker_metadata::catalog::{Catalog, FeatureLevel, ReadError};
use esker_tiering::{Bucket, Document, Error};
use esker_types::envelope::unpack;
use serde::Deserialize;

const NAME: &str = "catalog";
pub const PUBLIC: Document<'static> = Document::Public(NAME);
pub const SECRETS: Document<'static> = Document::Secret(NAME);
/// How often to read again when the catalog changes between the reads of its two copies.
const READS_MAX: usize = 8;

/// A catalog from the bucket.
#[derive(Clone)]
pub struct PublishedCatalog {
    pub catalog: Catalog,
    /// The generation and version in its key.
    pub revision: (u32, u64),
    /// Its secrets were left out, and lie under `secrets/`.
    pub lacks_secrets: bool,
}

#[derive(Deserialize)]
struct SecretsFlag {
    #[serde(default)]
    has_secrets: bool,
}

/// The highest copy under `state/`. One that was written before `secrets/` existed is whole.
pub async fn read_public_catalog(bucket: &Bucket) -> Result<Option<PublishedCatalog>, Error> {
    CatalogReader::default().read_public(bucket).await
}

/// The highest published catalog, with its secrets.
pub async fn read_catalog(bucket: &Bucket) -> Result<Option<PublishedCatalog>, Error> {
    CatalogReader::default().read_whole(bucket).await
}

/// Reads the catalog again and again, and downloads only the objects that are new.
#[derive(Default)]
pub struct CatalogReader {
    /// The catalog as of each object of the chain that was last read, oldest first.
    public: Vec<PublishedCatalog>,
    secrets: Vec<PublishedCatalog>,
}

impl CatalogReader {
    pub async fn read_public(
        &mut self,
        bucket: &Bucket,
    ) -> Result<Option<PublishedCatalog>, Error> {
        read_copy(bucket, PUBLIC, &mut self.public).await
    }

    pub async fn read_whole(&mut self, bucket: &Bucket) -> Result<Option<PublishedCatalog>, Error> {
        let mut missed = None;
        for _ in 0..READS_MAX {
            let public = match self.read_public(bucket).await {
                Ok(Some(public)) if !public.lacks_secrets => return Ok(Some(public)),
                Ok(public) => public.map(|it| it.revision),
                // As when all of the public copy is lost, the other copy may stand in for it.
                Err(loss @ Error::Missing { .. }) => {
                    let highest = bucket.highest_state(PUBLIC).await?;
                    let whole = read_copy(bucket, SECRETS, &mut self.secrets).await?;
                    return whole.filter(|it| Some(it.revision) >= highest).map(Some).ok_or(loss);
                }
                Err(error) => return Err(error),
            };
            let loss = match read_copy(bucket, SECRETS, &mut self.secrets).await {
                Ok(Some(whole)) if Some(whole.revision) >= public => return Ok(Some(whole)),
                Ok(_) if public.is_none() => return Ok(None),
                Ok(_) => bucket.missing_state(SECRETS),
                Err(loss @ Error::Missing { .. }) => loss,
                Err(error) => return Err(error),
            };
            if public == missed {
                return Err(loss);
            }
            // The last secret may have been removed since the public copy was read.
            missed = public;
        }
        Err(Error::Unavailable("the catalog changes faster than it can be read: try again".into()))
    }
}

/// Brings `known` up to date with one copy's chain, and returns its highest version.
async fn read_copy(
    bucket: &Bucket,
    document: Document<'static>,
    known: &mut Vec<PublishedCatalog>,
) -> Result<Option<PublishedCatalog>, Error> {
    let revisions = Vec::from_iter(known.iter().map(|it| it.revision));
    let Some(chain) = bucket.read_document_chain(document, &revisions).await? else {
        return Ok(None);
    };
    known.retain(|it| chain.known_base.is_some_and(|base| it.revision.1 <= base));
    for (version, content) in chain.objects {
        let next = decode(known.last(), (chain.generation, version), &content);
        known.push(next.map_err(|error| unreadable(document, error))?);
    }
    Ok(known.last().cloned())
}

/// `content` is a delta if there is a `base`, and otherwise a full copy.
fn decode(
    base: Option<&PublishedCatalog>,
    revision: (u32, u64),
    content: &[u8],
) -> Result<PublishedCatalog, ReadError> {
    let (catalog, lacks_secrets) = match base {
        Some(base) => (base.catalog.with_delta(content, FeatureLevel::LATEST)?, base.lacks_secrets),
        None => {
            let catalog = Catalog::decode(content, FeatureLevel::LATEST)?;
            (catalog, unpack::<SecretsFlag>(content)?.has_secrets)
        }
    };
    Ok(PublishedCatalog { catalog, revision, lacks_secrets })
}

/// A catalog of a later feature level is not damaged, so nothing may replace it or leave it out.
fn unreadable(document: Document<'_>, error: ReadError) -> Error {
    if let ReadError::Unsupported(level) = error {
        return Error::Misconfigured(format!(
            "the bucket's cluster is at feature level {level}, and this release supports levels up \
             to {}: upgrade Esker",
            FeatureLevel::LATEST
        ));
    }
    let folder = if matches!(document, Document::Secret(_)) { "secrets" } else { "state" };
    Error::Damaged { key: format!("{folder}/{NAME}"), reason: error.to_string() }
}
