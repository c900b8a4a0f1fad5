//! The node's use of the bucket, beyond single partitions.

mod follow;
mod publish;
mod reaper;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_replication::GroupId;
use esker_tiering::{Bucket, Owner, Reader, Store, Uploaders};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

pub use publish::{await_catalog, publish, read_document};
pub use reaper::reap;

use crate::identity::{IdentityFile, Membership};
use crate::node::Node;
use crate::{Config, Error, Host};

const UPLOADS_IN_FLIGHT_MAX: usize = 4;
/// A node that restarts waits this long for the store, and then starts without it.
const START_WAIT: Duration = Duration::from_secs(2);
/// How often a node makes sure that its cluster still owns the store.
const OWNER_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Archive {
    pub reader: Reader,
    pub uploaders: Uploaders,
    /// The node has seen its cluster's claim in its own store. Until then it uploads and evicts
    /// nothing.
    verified: watch::Sender<bool>,
    /// The last version of the catalog and of each shard that this node has published.
    published: Mutex<BTreeMap<GroupId, u64>>,
    /// The version of the catalog that its leader last said was published.
    catalog_seen: Mutex<u64>,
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
            if membership.is_founder {
                store.claim(owner).await?;
            } else if store.owner().await? != Some(owner) {
                return Err(Error(format!(
                    "this cluster has not claimed {store}: give it to the founding node first"
                )));
            }
            file.save(Some(Membership { has_store: true, ..membership }))?;
            true
        } else {
            match timeout(START_WAIT, store.owner()).await {
                Ok(Err(esker_tiering::Error::Unavailable(_))) | Err(_) => false,
                Ok(found) => compare(store, owner, found?).map(|()| true)?,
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
        })))
    }

    pub fn bucket(&self) -> &Bucket {
        self.reader.bucket()
    }

    pub fn is_verified(&self) -> bool {
        *self.verified.borrow()
    }

    pub async fn verified(&self) {
        self.verified.subscribe().wait_for(|verified| *verified).await.ok();
    }

    /// Returns only once the store has turned out not to be this cluster's.
    async fn guard(&self) -> Error {
        let Bucket { store, owner } = self.bucket();
        while !self.is_verified() {
            match store.owner().await.map(|found| compare(store, *owner, found)) {
                Ok(Ok(())) => _ = self.verified.send_replace(true),
                Ok(Err(error)) => return error,
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
        loop {
            sleep(OWNER_CHECK_INTERVAL).await;
            if let Err(error @ esker_tiering::Error::Fenced(_)) = store.check_owner(*owner).await {
                return error.into();
            }
        }
    }
}

pub fn unused(store: &Store) -> Error {
    Error(format!("no cluster has published to {store}: check the bucket and the prefix"))
}

fn compare(store: &Store, mine: Owner, found: Option<Owner>) -> Result<(), Error> {
    match found {
        Some(found) if found == mine => Ok(()),
        Some(found) if found.cluster == mine.cluster && found.generation >= mine.generation => {
            Err(Error(format!(
                "{store} was taken over by a restored cluster: join that one with an empty --data-dir"
            )))
        }
        _ => Err(Error(format!(
            "this node's cluster uses another object store than {store}: correct --object-store"
        ))),
    }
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
        let mut followed = None;
        follow::step(node, &archive, &mut followed).await?;
        node.spawn_in_background(follow::run(node.clone(), archive, followed));
    } else {
        let owned = node.clone();
        node.spawn_in_background(async move {
            let guard = async { owned.fail(archive.guard().await) };
            tokio::join!(guard, publish::run(&owned), reaper::run(owned.clone()));
        });
    }
    Ok(())
}
