//! Founding a cluster, and joining one.
//!
//! A cluster is always founded as one node, which the others then join. When every seed answers
//! and none has a cluster, the seed with the lowest id founds it. An empty node that can't reach
//! all seeds waits, since one of them may hold the cluster that it belongs to.

use std::sync::Arc;
use std::time::Duration;

use esker_metadata::{CatalogErrorKind, catalog};
use esker_replication::Transport;
use esker_tiering::Owner;
use esker_types::ClusterId;
use esker_types::NodeOption::{ObjectStore, Seeds};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::catalog_group::error::CommandError;
use crate::config::ClusterConfig;
use crate::error::NodeError;
use crate::host::Host;
use crate::identity::{ClusterMembership, IdentityFile, peer_cluster_id};
use crate::peers::{PeerCall, Peers};
use crate::seeds::{Waiting, probe, with_silent_seeds};

/// A node that has just died may still look live for this long.
pub const LINGERING: Duration = Duration::from_secs(2);

/// Asks a node which cluster it belongs to.
#[derive(Serialize, Deserialize)]
pub struct DescribeMembership;

impl PeerCall for DescribeMembership {
    const NAME: &str = "describe-membership";
    type Response = ClusterMembership;
}

/// Asks a member to register the caller in the catalog.
#[derive(Serialize, Deserialize)]
pub struct Join(pub catalog::Node);

impl PeerCall for Join {
    const NAME: &str = "join";
    /// The catalog's version after the registration.
    type Response = Result<u64, CommandError>;
}

/// Makes the node a member of a cluster, if it isn't one. After a restore, `restored` is the
/// cluster that it founds.
pub async fn enter_cluster(
    config: &ClusterConfig,
    host: &Host,
    transport: &Arc<Transport>,
    peers: &Peers,
    file: &mut IdentityFile,
    registration: &catalog::Node,
    restored: Option<ClusterMembership>,
) -> Result<ClusterMembership, NodeError> {
    let membership = match file.identity.membership.or(restored) {
        Some(membership) => membership,
        None => {
            if !config.seeds.is_empty() {
                // The incarnation has to last from the first time that a peer hears of it.
                file.save(None)?;
            }
            found_or_join(config, host, transport, peers, registration).await?
        }
    };
    if file.identity.membership.is_none() {
        file.save(Some(membership))?;
    }
    transport.set_cluster(peer_cluster_id(membership.owner));
    Ok(membership)
}

async fn found_or_join(
    config: &ClusterConfig,
    host: &Host,
    transport: &Arc<Transport>,
    peers: &Peers,
    registration: &catalog::Node,
) -> Result<ClusterMembership, NodeError> {
    let store = config.store.as_ref().filter(|_| !config.read_only);
    // The owner is read before the seeds are asked, because a founder shows its cluster to its
    // peers before it claims the store.
    let owner = match store {
        Some(store) => store.owner().await?,
        None => None,
    };
    let mut waiting = Waiting::new();
    loop {
        let seeds = probe(config, transport).await;
        for (address, _) in seeds.iter().filter(|(_, hello)| hello.cluster.is_some()) {
            if let Some(membership) = join(config, peers, address, registration).await? {
                return Ok(membership);
            }
        }
        let all_empty = seeds.len() == config.seeds.len()
            && seeds.iter().all(|(_, hello)| hello.cluster.is_none());
        let me = transport.me();
        let lowest = seeds.iter().map(|(_, hello)| hello.id).min();
        if let Some(store) = store.filter(|_| all_empty && owner.is_some()) {
            if !seeds.is_empty() {
                // Stay up, so that the other seeds can reach the same conclusion.
                sleep(LINGERING).await;
            }
            return Err(NodeError(format!(
                "{store} holds a cluster's data, and this node has none: join that cluster with \
                 {Seeds}, or rebuild it with `esker restore`"
            )));
        }
        if all_empty && lowest.is_none_or(|lowest| lowest == me) {
            let cluster = ClusterId(
                uuid::Builder::from_random_bytes(host.random.u128().to_be_bytes()).into_uuid(),
            );
            return Ok(ClusterMembership {
                owner: Owner::founder(cluster),
                is_founder: true,
                has_store: false,
            });
        }
        let reason = "waiting for a seed that has a cluster, or for all seeds to answer";
        waiting.pause(&with_silent_seeds(reason, config, &seeds)).await;
    }
}

/// Joins the cluster of the node at `address`. Returns `None` if it is worth trying again.
async fn join(
    config: &ClusterConfig,
    peers: &Peers,
    address: &str,
    registration: &catalog::Node,
) -> Result<Option<ClusterMembership>, NodeError> {
    let Ok(theirs) = peers.call_at(address, DescribeMembership).await else {
        return Ok(None);
    };
    let same_store = match &config.store {
        Some(store) => theirs.has_store && store.owner().await? == Some(theirs.owner),
        None => !theirs.has_store,
    };
    if !same_store {
        return Err(NodeError(format!(
            "the cluster at {address} uses another object store: give this node the same \
             {ObjectStore} as the others"
        )));
    }
    let joined = ask_to_join(peers, address, registration).await?;
    Ok(joined.map(|_| ClusterMembership { is_founder: false, ..theirs }))
}

/// Registers a member whose own catalog can't be used yet. Returns only if the cluster refuses it.
pub async fn register_at_seeds(
    config: &ClusterConfig,
    transport: &Transport,
    peers: &Peers,
    registration: &catalog::Node,
) -> NodeError {
    loop {
        // Most repairs end sooner, and need no registration.
        sleep(LINGERING).await;
        let seeds = probe(config, transport).await.into_iter();
        let mut members = seeds.filter(|(_, hello)| {
            hello.id != transport.me() && hello.cluster == transport.cluster()
        });
        let Some((address, _)) = members.next() else { continue };
        if let Err(refusal) = ask_to_join(peers, address, registration).await {
            return refusal;
        }
    }
}

pub async fn ask_to_join(
    peers: &Peers,
    address: &str,
    node: &catalog::Node,
) -> Result<Option<u64>, NodeError> {
    let answer = peers.call_at(address, Join(node.clone())).await;
    registered(answer.unwrap_or(Err(CommandError::Unknown)))
}

pub fn registered(answer: Result<u64, CommandError>) -> Result<Option<u64>, NodeError> {
    match answer {
        Err(CommandError::Refused(refusal)) if refusal.reason != CatalogErrorKind::NotFounded => {
            Err(NodeError(refusal.message))
        }
        answer => Ok(answer.ok()),
    }
}
