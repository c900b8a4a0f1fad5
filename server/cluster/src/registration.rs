//! A node's entry in the catalog: making it, and noticing that it has been removed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use esker_metadata::CatalogErrorKind;
use esker_metadata::catalog::{self, Command, Identity};
use esker_replication::{Hello, ReplicaId};
use esker_tiering::Owner;
use esker_types::NodeOption::{DataDirectory, Seeds};
use esker_types::{NodeId, NodeOption, RaftGroup};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::catalog_group::error::CommandError;
use crate::catalog_group::replica::members;
use crate::cluster::Cluster;
use crate::error::NodeError;
use crate::joining::{DescribeMembership, Join, LINGERING, ask_to_join, registered};
use crate::leader_calls::LeaderCall;
use crate::peers::PeerCall;
use crate::seeds::{Waiting, probe, with_silent_seeds};

const REMOVAL_CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// Asks the catalog's leader whether this member has been removed or replaced.
#[derive(Clone, Serialize, Deserialize)]
struct IsRemoved(ReplicaId);

impl PeerCall for IsRemoved {
    const NAME: &str = "is-removed";
    /// A node that is not sure that it leads answers `false`.
    type Response = bool;
}

impl LeaderCall for IsRemoved {
    fn group(&self) -> RaftGroup {
        RaftGroup::Catalog
    }

    fn is_not_leader(_: &bool) -> bool {
        false
    }

    fn is_idempotent(&self) -> bool {
        true
    }
}

pub fn register_calls(cluster: &Arc<Cluster>) {
    cluster.peers.register_for_any_node(cluster, |cluster, _, DescribeMembership| async move {
        cluster.membership
    });
    cluster.peers.register_for_any_node(cluster, |cluster, from, Join(registration)| async move {
        admit(&cluster, &from, registration).await
    });
    cluster.peers.register(cluster, |cluster, IsRemoved(id)| async move {
        let replica = cluster.catalog_group.replica();
        let is_sure = replica.leading().is_some() && replica.confirm().await.is_ok();
        is_sure && members(&cluster.catalog(), [id.node]) != [id]
    });
}

/// A member's side of [`Join`].
async fn admit(
    cluster: &Cluster,
    from: &Hello,
    registration: catalog::Node,
) -> Result<u64, CommandError> {
    let id = from.id.node;
    if from.cluster.is_some() && from.cluster != cluster.transport.cluster() {
        return Err(CatalogErrorKind::OtherCluster
            .because(format!("Node {id} belongs to another cluster."))
            .into());
    }
    let mut peers = cluster.transport.watch();
    let vacant =
        peers.wait_for(|()| cluster.transport.live(id).is_none_or(|holder| holder == from.id));
    if timeout(LINGERING, vacant).await.is_err() {
        let message = format!(
            "Node id {id} is held by a live node: choose another with {}.",
            NodeOption::NodeId
        );
        return Err(CatalogErrorKind::InvalidRequest.because(message).into());
    }
    if !cluster.is_current() && from.cluster.is_none() {
        // This node may not know yet who is live.
        return Err(CommandError::NoLeader);
    }
    commit_registration(cluster, id, registration).await
}

async fn commit_registration(
    cluster: &Cluster,
    id: NodeId,
    registration: catalog::Node,
) -> Result<u64, CommandError> {
    let (applied, version) = cluster.commit(&Command::Register { id, node: registration }).await?;
    Ok(applied.map(|_| version)?)
}

/// Brings the node's entry in the catalog up to date, and its catalog with it. Returns the nodes
/// that answer at the seeds.
pub async fn register_node(cluster: &Cluster) -> Result<BTreeSet<NodeId>, NodeError> {
    let transport = &cluster.transport;
    let mut waiting = Waiting::new();
    let (version, seeds) = loop {
        let seeds = probe(&cluster.config, transport).await;
        let others = || {
            seeds.iter().filter(|(_, hello)| hello.id != transport.me() && hello.cluster.is_some())
        };
        let member = others().find(|(_, hello)| hello.cluster == transport.cluster());
        if let (None, Some((address, _))) = (member, others().next()) {
            return Err(NodeError(format!(
                "the seed {address} is in another cluster than {}: correct {Seeds}, or join with an \
                 empty {DataDirectory}",
                cluster.config.data_directory.display()
            )));
        }
        if cluster.membership.is_founder && cluster.catalog().identity.is_none() {
            let Owner { cluster: id, generation, .. } = cluster.membership.owner;
            let identity =
                Identity { cluster: id, generation, has_store: cluster.membership.has_store };
            let found =
                Command::Found { identity, id: cluster.id(), node: cluster.registration.clone() };
            cluster.commit(&found).await.ok();
        }
        let version = match member {
            Some((address, _)) => {
                ask_to_join(&cluster.peers, address, &cluster.registration).await?
            }
            None if cluster.config.seeds.is_empty()
                || transport.leader(RaftGroup::Catalog).is_some() =>
            {
                registered(
                    commit_registration(cluster, cluster.id(), cluster.registration.clone()).await,
                )?
            }
            None => None,
        };
        match version {
            Some(version) => break (version, seeds),
            None => {
                let reason = "waiting for a majority of the cluster's voters";
                waiting.pause(&with_silent_seeds(reason, &cluster.config, &seeds)).await;
            }
        }
    };
    cluster.catalog_group.await_version(version).await;
    while cluster.membership.has_store && !cluster.catalog().has_store() {
        cluster.submit(&Command::AttachStore).await.ok();
    }
    cluster.catalog_group.is_current.send_replace(true);
    Ok(seeds.into_iter().map(|(_, hello)| hello.id.node).collect())
}

/// Stops a node that is no longer a member. The node has to ask, because a removed node is sent no
/// more catalog entries.
pub async fn exit_if_removed(cluster: Arc<Cluster>) {
    loop {
        sleep(REMOVAL_CHECK_INTERVAL).await;
        if cluster.call_leader(IsRemoved(cluster.transport.me()), Duration::ZERO).await == Ok(true)
        {
            return cluster.tasks.fail(NodeError(format!(
                "node {} was removed from the cluster: it can join again with an empty {DataDirectory}",
                cluster.id()
            )));
        }
    }
}
