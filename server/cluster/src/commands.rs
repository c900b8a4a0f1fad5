//! Changing the catalog from any node.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_metadata::catalog::{Applied, Command};
use esker_types::RaftGroup;
use esker_types::envelope::{pack, unpack};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::api_error::ApiError;
use crate::catalog_group::error::CommandError;
use crate::catalog_group::proposer::{COMMAND_TIME_MAX, Decision};
use crate::cluster::Cluster;
use crate::leader_calls::{LeaderCall, LeaderCallError};
use crate::peers::PeerCall;

/// How long [`Cluster::spread_catalog`] waits for the other nodes.
const SPREADING_MAX: Duration = Duration::from_secs(2);

/// A packed [`Command`], for the catalog's leader.
#[derive(Clone, Serialize, Deserialize)]
struct Propose(Bytes);

impl PeerCall for Propose {
    const NAME: &str = "propose";
    type Response = Result<Decision, CommandError>;
}

impl LeaderCall for Propose {
    fn group(&self) -> RaftGroup {
        RaftGroup::Catalog
    }

    fn is_not_leader(response: &Self::Response) -> bool {
        matches!(response, Err(CommandError::NoLeader))
    }

    fn is_idempotent(&self) -> bool {
        false
    }
}

/// Asks for the version of a node's catalog.
#[derive(Serialize, Deserialize)]
pub struct CatalogVersion;

impl PeerCall for CatalogVersion {
    const NAME: &str = "catalog-version";
    type Response = u64;
}

/// A node answers once its catalog has this version, or after a few seconds.
#[derive(Serialize, Deserialize)]
struct AwaitCatalog(u64);

impl PeerCall for AwaitCatalog {
    const NAME: &str = "await-catalog";
    type Response = ();
}

pub fn register_calls(cluster: &Arc<Cluster>) {
    cluster.peers.register(cluster, |cluster, Propose(command)| async move {
        cluster.catalog_group.propose(unpack(&command).or(Err(CommandError::Unknown))?).await
    });
    cluster
        .peers
        .register(cluster, |cluster, CatalogVersion| async move { cluster.catalog().version });
    cluster.peers.register(cluster, |cluster, AwaitCatalog(version)| async move {
        timeout(COMMAND_TIME_MAX, cluster.catalog_group.await_version(version)).await.ok();
    });
}

impl Cluster {
    /// Commits `command` through the leader. This node's catalog shows it on return, unless that
    /// takes unusually long.
    pub async fn submit(&self, command: &Command) -> Result<Applied, CommandError> {
        let (applied, version) = self.commit(command).await?;
        timeout(COMMAND_TIME_MAX, self.catalog_group.await_version(version)).await.ok();
        Ok(applied?)
    }

    /// Returns once this node's catalog has every change that was committed before the call.
    pub async fn catch_up(&self) -> Result<(), ApiError> {
        self.check_writable()?;
        self.submit(&Command::Moved(Vec::new())).await?;
        Ok(())
    }

    pub(crate) async fn commit(&self, command: &Command) -> Result<Decision, CommandError> {
        let calling = self.call_leader(Propose(pack(command).into()), COMMAND_TIME_MAX);
        match timeout(2 * COMMAND_TIME_MAX, calling).await {
            Ok(Ok(response)) => response,
            Ok(Err(LeaderCallError::NoLeader)) => Err(CommandError::NoLeader),
            Ok(Err(LeaderCallError::Unknown)) | Err(_) => Err(CommandError::Unknown),
        }
    }

    /// Waits, for a moment, until every live node has this node's catalog.
    pub async fn spread_catalog(&self) {
        let catalog = self.catalog();
        let others = self.live_nodes(&catalog).filter(|(id, _)| *id != self.id());
        let calls: Vec<_> =
            others.map(|(id, _)| self.peers.call(id, AwaitCatalog(catalog.version))).collect();
        timeout(SPREADING_MAX, join_all(calls)).await.ok();
    }
}
