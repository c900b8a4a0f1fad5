//! Writing the catalog's two copies to the bucket. The module `catalog` describes them.

use std::sync::Arc;

use esker_metadata::catalog::{Catalog, FeatureLevel};
use esker_metadata::settings::{PUSH_OWNER, PUSH_SECRET, PUSH_URL};
use esker_tiering::{Bucket, ChainWriter, ChainedState, Error};
use esker_types::envelope::pack;
use serde::Serialize;

use crate::catalog::{PUBLIC, SECRETS};

/// A webhook's address often holds a token. Its owner means nothing without the address.
const SECRET_SETTINGS: [&str; 3] = [PUSH_SECRET, PUSH_URL, PUSH_OWNER];

/// Publishes a full copy, as the first version of a generation or of a leader's term.
pub async fn write_catalog(bucket: &Bucket, catalog: &Catalog) -> Result<(), Error> {
    CatalogWriter::default().write(bucket, catalog).await.map(drop)
}

/// What a leader has published in one term. [`ChainWriter::new`] says which versions it may be given.
pub struct CatalogWriter {
    public: ChainWriter<CatalogCopy>,
    secrets: ChainWriter<CatalogCopy>,
    /// It is `None` from the start of a write until one has succeeded.
    written: Option<Written>,
}

#[derive(Clone, Copy)]
struct Written {
    version: u64,
    has_secrets: bool,
}

impl Default for CatalogWriter {
    fn default() -> CatalogWriter {
        let (public, secrets) = (ChainWriter::new(PUBLIC), ChainWriter::new(SECRETS));
        CatalogWriter { public, secrets, written: None }
    }
}

impl CatalogWriter {
    /// Returns false if there was nothing to do.
    pub async fn write(&mut self, bucket: &Bucket, catalog: &Catalog) -> Result<bool, Error> {
        let version = catalog.version;
        if self.written.is_some_and(|written| written.version >= version) {
            return Ok(false);
        }
        self.written = None;
        let whole = CatalogCopy { catalog: catalog.clone(), has_secrets: false };
        let has_secrets = has_secrets(catalog);
        if has_secrets {
            self.secrets.publish(bucket, version, &whole).await?;
            let public = CatalogCopy { catalog: without_secrets(catalog), has_secrets };
            self.public.publish(bucket, version, &public).await?;
        } else {
            self.secrets = ChainWriter::new(SECRETS);
            self.public.publish(bucket, version, &whole).await?;
            bucket.withdraw_state(SECRETS, version).await?;
        }
        self.written = Some(Written { version, has_secrets });
        Ok(true)
    }

    /// Has the next write replace whatever has vanished from the bucket.
    pub async fn look_for_losses(&mut self, bucket: &Bucket) -> Result<(), Error> {
        if !self.public.is_intact(bucket).await? {
            self.written = None;
        }
        if !self.secrets.is_intact(bucket).await? {
            self.written = None;
        }
        Ok(())
    }

    /// Removes the older objects that have landed since the last write.
    pub async fn remove_late_objects(&self, bucket: &Bucket) -> Result<(), Error> {
        // The next write will do it.
        let Some(Written { version, has_secrets }) = self.written else { return Ok(()) };
        self.public.remove_late_objects(bucket).await?;
        match has_secrets {
            true => self.secrets.remove_late_objects(bucket).await,
            false => bucket.withdraw_state(SECRETS, version).await,
        }
    }
}

#[derive(Clone, Serialize)]
struct CatalogCopy {
    #[serde(flatten)]
    catalog: Catalog,
    /// The catalog has secrets that this copy leaves out. Only a full copy stores this.
    has_secrets: bool,
}

impl ChainedState for CatalogCopy {
    fn full_copy(&self) -> Vec<u8> {
        if self.has_secrets { pack(self) } else { pack(&self.catalog) }
    }

    fn delta_from(&self, base: &CatalogCopy) -> Option<Vec<u8>> {
        let can_keep_base = base.catalog.feature_level >= FeatureLevel::CATALOG_DELTAS
            && base.has_secrets == self.has_secrets
            && !has_dropped_webhook_secret(&self.catalog, &base.catalog);
        if can_keep_base { self.catalog.delta_from(&base.catalog) } else { None }
    }
}

fn has_secrets(catalog: &Catalog) -> bool {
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

/// A secret that has been removed or replaced must not stay in the bucket as part of a delta's base.
fn has_dropped_webhook_secret(catalog: &Catalog, base: &Catalog) -> bool {
    catalog.group_overrides.changes_since(&base.group_overrides).any(|(_, old, new)| {
        SECRET_SETTINGS.into_iter().any(|name| {
            let [before, after] = [old, new].map(|group| group.and_then(|it| it.queue.get(name)));
            before.is_some() && before != after
        })
    })
}

#[cfg(test)]
mod tests {
    use esker_metadata::settings::GroupOverrides;

    use super::*;

    fn with_queue_settings(settings: &[(&str, &str)]) -> CatalogCopy {
        let mut group = GroupOverrides::default();
        group
            .queue
            .extend(settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        let mut catalog = Catalog { feature_level: FeatureLevel::LATEST, ..Catalog::default() };
        catalog.group_overrides.insert("queue".into(), group);
        CatalogCopy { catalog, has_secrets: false }
    }

    #[test]
    fn a_base_is_kept_unless_it_has_a_webhook_that_has_gone() {
        let base = with_queue_settings(&[(PUSH_URL, "old")]);
        let keeps_base = |new: CatalogCopy| new.delta_from(&base).is_some();
        assert!(keeps_base(with_queue_settings(&[(PUSH_URL, "old"), (PUSH_SECRET, "key")])));
        assert!(!keeps_base(with_queue_settings(&[(PUSH_URL, "new")])));
        assert!(!keeps_base(with_queue_settings(&[])));
    }

    #[test]
    fn there_is_no_delta_while_a_node_may_be_of_the_first_release() {
        let copy = CatalogCopy { catalog: Catalog::default(), has_secrets: false };
        assert_eq!(copy.delta_from(&copy), None);
    }
}
