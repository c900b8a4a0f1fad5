//! The node's use of the bucket, beyond single partitions.

mod catalog;
mod failures;
mod follow;
mod ownership;
mod publish;
mod reaper;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_replication::GroupId;
use esker_tiering::{Bucket, Reader, Store, Uploaders};
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

pub use catalog::{read_catalog, read_public_catalog};
use failures::Failures;
use ownership::CheckError;
pub use publish::{await_catalog, publish, read_document};
pub use reaper::reap;

use crate::identity::{IdentityFile, Membership};
use crate::node::Node;
use crate::{Config, Error, Host};

const UPLOADS_IN_FLIGHT_MAX: usize = 4;
/// A node that restarts waits this long for the store, and then starts without it.
const START_WAIT: Duration = Duration::from_secs(2);

pub struct Archive {
    pub reader: Reader,
    pub uploaders: Uploaders,
    /// The node has seen its cluster's claim in its own store, and has seen that store refuse a
    /// create-only write. Until then it uploads and evicts nothing.
    verified: watch::Sender<bool>,
    /// The last version of the catalog and of each shard that this node has published.
    published: Mutex<BTreeMap<GroupId, u64>>,
    /// The version of the catalog that its leader last said was published.
    catalog_seen: Mutex<u64>,
    ownership_failures: Failures,
    catalog_failures: Failures,
}

impl Archive {
    /// Claims the store for a cluster that has none, or checks that it is the cluster's.
    pub async fn open(
        config: &Config,
        host: &Host,
        file: &mut IdentityFile,
        membership: Membership,
    ) -> Result<Option<Arc<Archive>>, Error> {
        let Some(store) = &config.store else {
            return match membership.has_store {
                true => Err(Error(
                    "this cluster's history is in an object store: name it with --object-store"
                        .into(),
                )),
                false => Ok(None),
            };
        };
        let mut owner = membership.owner;
        let verified = if config.read_only {
            owner = store.owner().await?.ok_or_else(|| unused(store))?;
            true
        } else if !membership.has_store {
            // Were every node to claim, each could vouch for a store of its own.
            let found = store.owner().await?;
            if !membership.is_founder && found != Some(owner) {
                return Err(Error(format!(
                    "this cluster has not claimed {store}: give it to the founding node first"
                )));
            }
            if found.is_some_and(|found| found.cluster != owner.cluster) {
                return Err(store.belongs_to_another().into());
            }
            store.require_create_only().await?;
            if membership.is_founder {
                store.claim(owner).await?;
            }
            file.save(Some(Membership { has_store: true, ..membership }))?;
            true
        } else {
            let bucket = Bucket::new(store.clone(), owner);
            match timeout(START_WAIT, ownership::verify(&bucket)).await {
                Ok(Ok(())) => true,
                Err(_)
                | Ok(Err(
                    CheckError::Read(esker_tiering::Error::Unavailable(_)) | CheckError::Write(_),
                )) => false,
                Ok(Err(CheckError::Read(error))) => return Err(error.into()),
                Ok(Err(CheckError::Refused(error))) => return Err(error),
            }
        };
        let bucket = Bucket::new(store.clone(), owner);
        // The rest is for the buffers of the connections that fill the cache, and for replies.
        let cache_bytes = config.read_cache_bytes / 3 * 2;
        let reader = Reader::new(bucket, cache_bytes, host.background.clone());
        let (clock, random) = (host.clock.clone(), host.random.clone());
        let uploaders = Uploaders::new(reader.clone(), clock, random, UPLOADS_IN_FLIGHT_MAX);
        let (verified, published) = (watch::Sender::new(verified), Mutex::default());
        Ok(Some(Arc::new(Archive {
            reader,
            uploaders,
            verified,
            published,
            catalog_seen: 0.into(),
            ownership_failures: Failures::default(),
            catalog_failures: Failures::default(),
        })))
    }

    pub fn bucket(&self) -> &Bucket {
        self.reader.bucket()
    }

    pub fn is_verified(&self) -> bool {
        *self.verified.borrow()
    }

    /// What keeps failing, apart from the uploaders' own requests.
    pub fn error(&self) -> Option<String> {
        self.ownership_failures.report().or_else(|| self.catalog_failures.report())
    }

    pub async fn verified(&self) {
        self.verified.subscribe().wait_for(|verified| *verified).await.ok();
    }

    /// Returns only once the store has turned out to be unfit, or not to be this cluster's.
    async fn guard(&self) -> Error {
        let failures = &self.ownership_failures;
        if !self.is_verified() {
            if let Err(error) = ownership::await_verified(self.bucket(), failures).await {
                return error;
            }
            self.verified.send_replace(true);
        }
        ownership::guard(self.bucket(), failures).await
    }
}

pub fn unused(store: &Store) -> Error {
    Error(format!("no cluster has published to {store}: check the bucket and the prefix"))
}

/// Starts the checks of the owner, and the node's heartbeats. Neither waits for the catalog, so a
/// node that has no majority still shows that it runs, and still stops after a restore.
pub fn watch_store(node: &Arc<Node>) {
    let Some(archive) = node.archive.clone().filter(|_| !node.config.read_only) else { return };
    let owned = node.clone();
    node.spawn_in_background(async move {
        let heartbeats = async {
            archive.verified().await;
            archive.bucket().send_heartbeats(owned.id(), &owned.host.random).await;
        };
        tokio::join!(async { owned.fail(archive.guard().await) }, heartbeats);
    });
}

/// Starts the background work, once the catalog is current.
pub async fn start(node: &Arc<Node>) -> Result<(), Error> {
    let Some(archive) = node.archive.clone() else {
        if node.catalog().has_store() {
            return Err(Error(
                "this cluster has an object store: name it with --object-store".into(),
            ));
        }
        node.spawn(reaper::run(node.clone()));
        return Ok(());
    };
    if node.config.read_only {
        let mut followed = follow::Followed::default();
        follow::step(node, &archive, &mut followed).await?;
        node.spawn_in_background(follow::run(node.clone(), archive, followed));
    } else {
        let owned = node.clone();
        node.spawn_in_background(async move {
            tokio::join!(publish::run(&owned, &archive), reaper::run(owned.clone()));
        });
    }
    Ok(())
}
