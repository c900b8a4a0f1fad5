//! A node's first look at its store, before it opens its logs.

use std::time::Duration;

use esker_cluster::{ClusterConfig, ClusterMembership, IdentityFile, NodeError};
use esker_tiering::{Bucket, Store};
use esker_types::NodeOption::ObjectStore;
use tokio::time::timeout;

use crate::ownership::{self, CheckError};

/// A node that restarts waits this long for the store, and then starts without it.
const START_WAIT: Duration = Duration::from_secs(2);

pub struct ClaimedStore {
    pub(crate) bucket: Bucket,
    /// This is false if the store did not answer in time.
    pub(crate) is_verified: bool,
}

/// Claims the store for a cluster that has none, or checks that it is the cluster's.
pub async fn claim_store(
    config: &ClusterConfig,
    file: &mut IdentityFile,
    membership: ClusterMembership,
) -> Result<Option<ClaimedStore>, NodeError> {
    let Some(store) = &config.store else {
        return match membership.has_store {
            true => Err(NodeError(format!(
                "this cluster's history is in an object store: name it with {ObjectStore}"
            ))),
            false => Ok(None),
        };
    };
    let mut owner = membership.owner;
    let is_verified = if config.read_only {
        owner = store.owner().await?.ok_or_else(|| unused_store(store))?;
        true
    } else if !membership.has_store {
        // Only the founder claims the store. Otherwise each node could claim a different one.
        let found = store.owner().await?;
        if !membership.is_founder && found != Some(owner) {
            return Err(NodeError(format!(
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
        file.save(Some(ClusterMembership { has_store: true, ..membership }))?;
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
    Ok(Some(ClaimedStore { bucket: Bucket::new(store.clone(), owner), is_verified }))
}

pub fn unused_store(store: &Store) -> NodeError {
    NodeError(format!("no cluster has published to {store}: check the bucket and the prefix"))
}
