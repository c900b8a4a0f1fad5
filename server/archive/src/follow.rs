//! A read-only node's topics, settings, users and ACLs, copied from the catalog that another cluster
//! publishes.
//!
//! Users lie under `secrets/`. Only a node that takes passwords reads them.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::NodeError;
use esker_metadata::catalog::{Command, Topics};

use crate::archive::Archive;
use crate::catalog::CatalogReader;
use crate::claim::unused_store;

const INTERVAL: Duration = Duration::from_secs(2);

/// The catalog that was last copied.
pub struct Followed {
    /// Its generation and version.
    revision: Option<(u32, u64)>,
    /// The node needs its users, and could not read them.
    lacks_users: bool,
    /// Whether any listener takes passwords.
    takes_passwords: bool,
    /// Its topics, unless a later attempt to copy has had an unknown outcome.
    topics: Option<Topics>,
    reader: CatalogReader,
}

impl Followed {
    pub fn new(takes_passwords: bool) -> Followed {
        let reader = CatalogReader::default();
        Followed { revision: None, lacks_users: false, takes_passwords, topics: None, reader }
    }
}

pub async fn run(archive: Arc<Archive>, mut followed: Followed) {
    let mut last_step_succeeded = true;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let outcome = step(&archive, &mut followed).await;
        if last_step_succeeded && let Err(error) = &outcome {
            tracing::warn!("can't follow the bucket's catalog: {error}");
        }
        last_step_succeeded = outcome.is_ok();
    }
}

pub async fn step(archive: &Archive, followed: &mut Followed) -> Result<(), NodeError> {
    let bucket = archive.bucket();
    let mut published =
        followed.reader.read_public(bucket).await?.ok_or_else(|| unused_store(&bucket.store))?;
    let is_new = Some(published.revision) > followed.revision;
    if !is_new && !followed.lacks_users {
        return Ok(());
    }
    let mut lacks_users = false;
    if published.lacks_secrets && followed.takes_passwords {
        match followed.reader.read_whole(bucket).await {
            Ok(whole) => published = whole.ok_or_else(|| unused_store(&bucket.store))?,
            Err(error @ esker_tiering::Error::Unavailable(_)) => return Err(error.into()),
            Err(_) if !is_new => return Ok(()),
            // The users that the node has may have been removed since, so it drops them.
            Err(error) => {
                lacks_users = true;
                if !followed.lacks_users {
                    tracing::warn!(
                        "nobody can log in with a password until this node can read secrets/ in \
                         the store: {error}"
                    );
                }
            }
        }
    }
    let catalog = published.catalog;
    let changed: Option<Vec<_>> = (followed.topics.take())
        .map(|old| catalog.topics.changes_since(&old).map(|(id, ..)| *id).collect());
    let topics = match &changed {
        Some(ids) => Topics::from(Vec::from_iter(
            ids.iter().filter_map(|id| catalog.topics.by_id(*id).cloned()),
        )),
        None => catalog.topics.clone(),
    };
    let follow = Command::Follow {
        topics,
        changed,
        node: archive.cluster.id(),
        access: catalog.access,
        settings: catalog.cluster_overrides,
    };
    archive.cluster.submit(&follow).await.map_err(|error| NodeError(error.to_string()))?;
    followed.revision = Some(published.revision);
    followed.lacks_users = lacks_users;
    followed.topics = Some(catalog.topics);
    Ok(())
}
