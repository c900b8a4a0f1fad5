//! The catalog's two copies in the bucket.
//!
//! The copy under `state/` is for every reader, and holds no password hash and no webhook. If the
//! catalog has any of those, a whole copy with the same version lies under `secrets/`. That copy is
//! written first, so it is never older than a public copy that refers to it.

use std::sync::Arc;

use esker_metadata::catalog::{Catalog, FeatureLevel, ReadError};
use esker_metadata::settings::{PUSH_OWNER, PUSH_SECRET, PUSH_URL};
use esker_tiering::{Bucket, Document, Error};
use esker_types::envelope::{pack, unpack};
use serde::{Deserialize, Serialize};

const NAME: &str = "catalog";
pub const SECRETS: Document<'static> = Document::Secret(NAME);
/// A webhook's address often holds a token. Its owner means nothing without the address.
const SECRET_SETTINGS: [&str; 3] = [PUSH_SECRET, PUSH_URL, PUSH_OWNER];
/// How often to read again when the catalog changes between the reads of its two copies.
const READS_MAX: usize = 8;

/// A catalog from the bucket.
pub struct PublishedCatalog {
    pub catalog: Catalog,
    /// The generation and version in its key.
    pub revision: (u32, u64),
    /// Its secrets were left out, and lie under `secrets/`.
    pub lacks_secrets: bool,
}

/// The public copy is a catalog with one more field.
#[derive(Serialize)]
struct PublicCopy {
    #[serde(flatten)]
    catalog: Catalog,
    has_secrets: bool,
}

#[derive(Deserialize)]
struct SecretsFlag {
    #[serde(default)]
    has_secrets: bool,
}

pub fn has_secrets(catalog: &Catalog) -> bool {
    let mut settings = catalog.group_overrides.values().flat_map(|group| group.queue.keys());
    // With no user left, the key that makes the decoy salts is still a secret.
    catalog.access.users != Arc::default()
        || settings.any(|name| SECRET_SETTINGS.contains(&name.as_str()))
}

fn without_secrets(catalog: &Catalog) -> Catalog {
    let mut public = catalog.clone();
    public.access.users = Arc::default();
    for (id, group) in catalog.group_overrides.iter() {
        if SECRET_SETTINGS.iter().any(|name| group.queue.contains_key(*name)) {
            let mut group = group.clone();
            group.queue.retain(|name, _| !SECRET_SETTINGS.contains(&name.as_str()));
            public.group_overrides.insert(id.clone(), group);
        }
    }
    public
}

pub async fn write_catalog(bucket: &Bucket, catalog: &Catalog) -> Result<(), Error> {
    let version = catalog.version;
    if !has_secrets(catalog) {
        bucket.publish_state(NAME, version, &pack(catalog)).await?;
        return bucket.withdraw_state(SECRETS, version).await;
    }
    bucket.publish_state(SECRETS, version, &pack(catalog)).await?;
    let public = pack(&PublicCopy { catalog: without_secrets(catalog), has_secrets: true });
    let earlier = bucket.publish_state(NAME, version, &public).await?;
    // Before `secrets/` existed, this same version may have been published with its secrets.
    if earlier.is_some_and(|bytes| unpack(&bytes).is_ok_and(|old: Catalog| has_secrets(&old))) {
        bucket.replace_state(NAME, version, &public).await?;
    }
    Ok(())
}

/// The highest copy under `state/`. One that was written before `secrets/` existed is whole.
pub async fn read_public_catalog(bucket: &Bucket) -> Result<Option<PublishedCatalog>, Error> {
    let Some(state) = bucket.read_state(NAME).await? else { return Ok(None) };
    let catalog = decode("state", &state.content)?;
    let marker: SecretsFlag = unpack(&state.content).map_err(|error| damaged("state", error))?;
    Ok(Some(PublishedCatalog {
        catalog,
        revision: (state.generation, state.version),
        lacks_secrets: marker.has_secrets,
    }))
}

/// The highest published catalog, with its secrets.
pub async fn read_catalog(bucket: &Bucket) -> Result<Option<PublishedCatalog>, Error> {
    let mut missed = None;
    for _ in 0..READS_MAX {
        let public = match read_public_catalog(bucket).await? {
            Some(public) if !public.lacks_secrets => return Ok(Some(public)),
            public => public.map(|it| it.revision),
        };
        match bucket.read_state(SECRETS).await? {
            Some(state) if Some((state.generation, state.version)) >= public => {
                return Ok(Some(PublishedCatalog {
                    catalog: decode("secrets", &state.content)?,
                    revision: (state.generation, state.version),
                    lacks_secrets: false,
                }));
            }
            _ if public.is_none() => return Ok(None),
            _ if public == missed => return Err(bucket.missing_state(SECRETS)),
            // The last secret may have been removed since the public copy was read.
            _ => missed = public,
        }
    }
    Err(Error::Unavailable("the catalog changes faster than it can be read: try again".into()))
}

/// A catalog of a later feature level is not damaged, so nothing may replace it or leave it out.
fn decode(folder: &str, content: &[u8]) -> Result<Catalog, Error> {
    let supported = FeatureLevel::LATEST;
    Catalog::decode(content, supported).map_err(|error| match error {
        ReadError::Unsupported(level) => Error::Misconfigured(format!(
            "the bucket's cluster is at feature level {level}, and this release supports levels up \
             to {supported}: upgrade Esker"
        )),
        error => damaged(folder, error),
    })
}

fn damaged(folder: &str, reason: impl std::fmt::Display) -> Error {
    Error::Damaged { key: format!("{folder}/{NAME}"), reason: reason.to_string() }
}
