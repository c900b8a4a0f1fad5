//! Founding a cluster, and joining one.
//!
//! A cluster is always founded as one node, which the others then join. When every seed answers
//! and none has a cluster, the seed with the lowest id founds it. An empty node that can't reach
//! all seeds waits, since one of them may hold the cluster that it belongs to.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::Reason;
use esker_coordinator::catalog::{self, Command, Identity, SHARDS};
use esker_replication::{GroupId, Hello, Mesh};
use esker_segment::{ClusterId, NodeId};
use esker_tiering::Owner;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::calls::{Call, call_at};
use super::{Failure, RETRY};
use crate::identity::{IdentityFile, Membership, mesh_name};
use crate::node::Node;
use crate::{Config, Error, Host};

const STANDING_INTERVAL: Duration = Duration::from_secs(3);
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// A node that waits for others says so after this long.
const SILENT_WAIT: Duration = Duration::from_secs(30);
/// A node that has just died may still look live for this long.
const LINGERING: Duration = Duration::from_secs(2);
/// A node becomes ready after this long, even if groups are still looking for leaders or members.
const SETTLING_MAX: Duration = Duration::from_secs(10);

/// Makes the node a member of a cluster, if it isn't one. `heir` is the claim of a restore.
pub async fn enter(
    config: &Config,
    host: &Host,
    mesh: &Arc<Mesh>,
    file: &mut IdentityFile,
    registration: &catalog::Node,
    heir: Option<Owner>,
) -> Result<Membership, Error> {
    let membership = match (file.identity.membership, heir) {
        (Some(membership), _) => membership,
        (None, Some(owner)) => Membership { owner, is_founder: true, has_store: true },
        (None, None) => {
            if !config.seeds.is_empty() {
                // The incarnation has to last from the first time that a peer hears of it.
                file.save(None)?;
            }
            found_or_join(config, host, mesh, registration).await?
        }
    };
    if file.identity.membership.is_none() {
        file.save(Some(membership))?;
    }
    mesh.enter(mesh_name(membership.owner));
    Ok(membership)
}

async fn found_or_join(
    config: &Config,
    host: &Host,
    mesh: &Arc<Mesh>,
    registration: &catalog::Node,
) -> Result<Membership, Error> {
    let store = config.store.as_ref().filter(|_| !config.read_only);
    // Before the seeds are asked: a founder shows its cluster before it claims the store.
    let owner = match store {
        Some(store) => store.owner().await?,
        None => None,
    };
    let mut waiting = Waiting::new();
    loop {
        let seeds = probe(config, mesh).await;
        for (address, _) in seeds.iter().filter(|(_, hello)| hello.cluster.is_some()) {
            if let Some(membership) = join(config, mesh, address, registration).await? {
                return Ok(membership);
            }
        }
        let all_empty = seeds.len() == config.seeds.len()
            && seeds.iter().all(|(_, hello)| hello.cluster.is_none());
        let me = mesh.me();
        let lowest = seeds.iter().map(|(_, hello)| hello.id).min();
        if let Some(store) = store.filter(|_| all_empty && owner.is_some()) {
            if !seeds.is_empty() {
                // So that the other seeds get to the same conclusion.
                sleep(LINGERING).await;
            }
            return Err(Error(format!(
                "{store} holds a cluster's data, and this node has none: join that cluster with \
                 --seeds, or rebuild it with `esker restore`"
            )));
        }
        if all_empty && lowest.is_none_or(|lowest| lowest == me) {
            let cluster = ClusterId(
                uuid::Builder::from_random_bytes(host.random.u128().to_be_bytes()).into_uuid(),
            );
            return Ok(Membership {
                owner: Owner::founder(cluster),
                is_founder: true,
                has_store: false,
            });
        }
        let reason = "waiting for a seed that has a cluster, or for all seeds to answer";
        waiting.pause(&with_silent_seeds(reason, config, &seeds)).await;
    }
}

/// Adds the seeds that did not answer, since the fault may lie in reaching them and not with them.
fn with_silent_seeds(reason: &str, config: &Config, answers: &[(&str, Hello)]) -> String {
    let seeds = config.seeds.iter().map(|seed| &**seed);
    let silent: Vec<&str> = seeds.filter(|seed| answers.iter().all(|it| it.0 != *seed)).collect();
    if silent.is_empty() {
        return reason.to_owned();
    }
    format!("{reason}: this node can't reach {}", silent.join(", "))
}

/// Those of the seeds that answer. The node itself may be one.
pub(super) async fn probe<'a>(config: &'a Config, mesh: &Mesh) -> Vec<(&'a str, Hello)> {
    let answers =
        config.seeds.iter().map(async |seed| Some((&**seed, mesh.probe(seed).await.ok()?)));
    join_all(answers).await.into_iter().flatten().collect()
}

/// Gives `None` if it is worth trying again.
async fn join(
    config: &Config,
    mesh: &Mesh,
    address: &str,
    registration: &catalog::Node,
) -> Result<Option<Membership>, Error> {
    let Ok(theirs) = call_at::<Membership>(mesh, address, &Call::Describe).await else {
        return Ok(None);
    };
    let same_store = match &config.store {
        Some(store) => theirs.has_store && store.owner().await? == Some(theirs.owner),
        None => !theirs.has_store,
    };
    if !same_store {
        return Err(Error(format!(
            "the cluster at {address} uses another object store: give this node the same \
             --object-store as the others"
        )));
    }
    let joined = ask_to_join(mesh, address, registration).await?;
    Ok(joined.map(|_| Membership { is_founder: false, ..theirs }))
}

async fn ask_to_join(
    mesh: &Mesh,
    address: &str,
    node: &catalog::Node,
) -> Result<Option<u64>, Error> {
    let answer = call_at(mesh, address, &Call::Join(node.clone())).await;
    registered(answer.unwrap_or(Err(Failure::Unknown)))
}

fn registered(answer: Result<u64, Failure>) -> Result<Option<u64>, Error> {
    match answer {
        Err(Failure::Refused(refusal)) if refusal.reason != Reason::NotFounded => {
            Err(Error(refusal.message))
        }
        answer => Ok(answer.ok()),
    }
}

/// A member's side of [`Call::Join`].
pub async fn admit(node: &Node, from: &Hello, registration: catalog::Node) -> Result<u64, Failure> {
    let id = from.id.node;
    if from.cluster.is_some() && from.cluster != node.mesh.cluster() {
        return Err(Reason::OtherCluster
            .because(format!("Node {id} belongs to another cluster."))
            .into());
    }
    let mut peers = node.mesh.watch();
    let vacant = peers.wait_for(|()| node.mesh.live(id).is_none_or(|holder| holder == from.id));
    if timeout(LINGERING, vacant).await.is_err() {
        let message =
            format!("Node id {id} is held by a live node: choose another with --node-id.");
        return Err(Reason::InvalidRequest.because(message).into());
    }
    if !node.cluster.is_current() && from.cluster.is_none() {
        // This node may not know yet who is live.
        return Err(Failure::NoLeader);
    }
    commit_registration(node, id, registration).await
}

async fn commit_registration(
    node: &Node,
    id: NodeId,
    registration: catalog::Node,
) -> Result<u64, Failure> {
    let (applied, version) =
        node.cluster.commit(&Command::Register { id, node: registration }).await?;
    Ok(applied.map(|_| version)?)
}

/// Brings the node's entry in the catalog up to date, and its catalog with it. Returns the nodes
/// that answer at the seeds.
pub async fn register(node: &Node) -> Result<BTreeSet<NodeId>, Error> {
    let (mesh, cluster) = (&node.mesh, &node.cluster);
    let mut waiting = Waiting::new();
    let (version, seeds) = loop {
        let seeds = probe(&node.config, mesh).await;
        let others =
            || seeds.iter().filter(|(_, hello)| hello.id != mesh.me() && hello.cluster.is_some());
        let member = others().find(|(_, hello)| hello.cluster == mesh.cluster());
        if let (None, Some((address, _))) = (member, others().next()) {
            return Err(Error(format!(
                "the seed {address} is in another cluster than {}: correct --seeds, or join with an \
                 empty --data-dir",
                node.config.data_directory.display()
            )));
        }
        if node.membership.is_founder && node.catalog().identity.is_none() {
            let Owner { cluster: id, generation, .. } = node.membership.owner;
            let identity = Identity { cluster: id, generation, has_store: node.archive.is_some() };
            let found = Command::Found { identity, id: node.id(), node: node.registration.clone() };
            cluster.commit(&found).await.ok();
        }
        let version = match member {
            Some((address, _)) => ask_to_join(mesh, address, &node.registration).await?,
            None if node.config.seeds.is_empty() || mesh.leader(GroupId::Catalog).is_some() => {
                registered(commit_registration(node, node.id(), node.registration.clone()).await)?
            }
            None => None,
        };
        match version {
            Some(version) => break (version, seeds),
            None => {
                let reason = "waiting for a majority of the cluster's voters";
                waiting.pause(&with_silent_seeds(reason, &node.config, &seeds)).await;
            }
        }
    };
    cluster.reach(version).await;
    while node.archive.is_some() && !node.catalog().has_store() {
        cluster.submit(&Command::AttachStore).await.ok();
    }
    cluster.is_current.send_replace(true);
    Ok(seeds.into_iter().map(|(_, hello)| hello.id.node).collect())
}

/// Waits, for a while, until the node could die without harm: `seeds` have all joined, the groups
/// that every client needs have their voters, and what the node holds has a leader.
pub async fn await_settling(node: &Node, seeds: &BTreeSet<NodeId>) {
    let is_settled = || {
        let catalog = node.catalog();
        let voters = node.cluster.goal(&catalog).voters.into_iter().collect();
        let is_led = |group| match node.mesh.leader(group) {
            Some(leader) if leader.node == node.id() => {
                node.replica(group).is_some_and(|it| it.leading().is_some())
            }
            Some(_) => true,
            // It can't have a leader until more nodes are back.
            None => node.replica(group).is_some_and(|it| !it.has_successor()) && seeds.len() > 1,
        };
        node.replicas.version() == Some(catalog.version)
            && seeds
                .iter()
                .all(|id| catalog.nodes.contains_key(id) && node.mesh.live(*id).is_some())
            && catalog.shards.iter().all(|shard| shard.target.is_none())
            && node.cluster.replica().voters() == Some(voters)
            && (0..SHARDS).map(GroupId::Shard).all(|group| node.mesh.leader(group).is_some())
            && node.replicas.groups().into_iter().all(is_led)
    };
    let (deadline, mut pause) = (Instant::now() + SETTLING_MAX, Duration::from_millis(1));
    while !is_settled() && Instant::now() < deadline {
        sleep(pause).await;
        pause = (pause + Duration::from_millis(1)).min(2 * RETRY);
    }
}

/// Stops a node that is no longer a member. Nobody sends it the catalog that says so.
pub async fn watch_standing(node: Arc<Node>) {
    loop {
        sleep(STANDING_INTERVAL).await;
        if let Some(leader) = node.mesh.leader(GroupId::Catalog)
            && let Ok(true) = node.ask(leader.node, Call::IsOusted(node.mesh.me())).await
        {
            return node.fail(Error(format!(
                "node {} was removed from the cluster: it can join again with an empty --data-dir",
                node.id()
            )));
        }
    }
}

pub(super) struct Waiting {
    complain_at: Instant,
}

impl Waiting {
    pub fn new() -> Waiting {
        Waiting { complain_at: Instant::now() + SILENT_WAIT }
    }

    pub async fn pause(&mut self, reason: &str) {
        if Instant::now() >= self.complain_at {
            tracing::warn!("{reason}");
            self.complain_at = Instant::now() + 2 * SILENT_WAIT;
        }
        sleep(PROBE_INTERVAL).await;
    }
}
