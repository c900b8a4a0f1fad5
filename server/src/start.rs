//! A node's life: it binds, finds its cluster, opens its logs, serves, and hands over.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use esker_coordinator::catalog;
use esker_host::network::{Listener, Network};
use esker_log::Journal;
use esker_replication::{GroupId, Mesh};
use futures::future::BoxFuture;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::archive::{self, Archive};
use crate::clock::{self, ClusterClock};
use crate::cluster::{self, Cluster};
use crate::identity::{IdentityFile, Membership, mesh_name};
use crate::memory::Memory;
use crate::monitor::{canary, vitals};
use crate::node::Node;
use crate::repair::{self, Repairs};
use crate::restore::Inheritance;
use crate::rollback::{self, Rollback};
use crate::space::Space;
use crate::{Config, Error, Host, access, connection, http, replicas, transactions, upkeep};

/// A node that is not ready by then takes clients anyway, to give them retriable errors.
const ACCEPT_DELAY_MAX: Duration = Duration::from_secs(1);
const INFLATING_MAX: usize = 4;
const RETENTION_SEARCHES_MAX: usize = 16;
const HAND_OVER_MAX: Duration = Duration::from_secs(10);
/// After handing over, the node stays this long to point its clients at the new leaders.
const REDIRECTING: Duration = Duration::from_millis(250);

/// Where a node listens.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub kafka: SocketAddr,
    pub http: Option<SocketAddr>,
}

/// Runs a node until `stop` resolves, or until it can't go on. `ready` is called once it serves.
///
/// A future is compiled by the crate that polls it. Unboxed, the whole server would be again by each caller.
pub fn serve<'a>(
    config: Config,
    host: Host,
    ready: Box<dyn FnOnce(Addresses) + Send + 'a>,
    stop: BoxFuture<'a, ()>,
) -> BoxFuture<'a, Result<(), Error>> {
    Box::pin(run(config, host, ready, stop))
}

async fn run(
    config: Config,
    host: Host,
    ready: impl FnOnce(Addresses),
    mut stop: BoxFuture<'_, ()>,
) -> Result<(), Error> {
    for tls in config.endpoints().filter_map(|it| it.tls).chain(config.peer_tls.clone()) {
        host.background.spawn(tls.follow_files());
    }
    let (mut listeners, mut advertised) = (Vec::new(), BTreeMap::new());
    for endpoint in config.endpoints() {
        let (flag, advertise_flag) = match endpoint.name.is_empty() {
            true => ("--listen", "--advertise"),
            false => ("--listener", "advertise= in its --listener"),
        };
        let network = host.network_under(&endpoint.tls);
        let (listener, bound) = listen(&*network, flag, &endpoint.listen).await?;
        let reached = match endpoint.advertise.clone() {
            Some(advertised) => advertised,
            None => (reachable(bound, advertise_flag)?.ip().to_string(), bound.port()),
        };
        advertised.insert(endpoint.name.to_string(), reached);
        listeners.push((endpoint, listener, bound));
    }
    let kafka_address = listeners[0].2;
    let (shown, mut http_address) = (Arc::new(OnceLock::new()), None);
    if let Some(address) = &config.http_listen {
        let refused = |error| Error::listen("--http-listen", address, error);
        let http = TcpListener::bind(address).await.map_err(refused)?;
        http_address = Some(http.local_addr().map_err(refused)?);
        tokio::spawn(http::serve(http, config.clone(), shown.clone()));
    }

    let (node, inheritance) = tokio::select! {
        opened = open(config, host, advertised) => opened?,
        () = &mut stop => return Ok(()),
    };
    let (knows_users, is_ready) = (CancellationToken::new(), CancellationToken::new());
    for (endpoint, listener, _) in listeners {
        let (accepting, knows_users, is_ready) =
            (node.clone(), knows_users.clone(), is_ready.clone());
        node.spawn(async move {
            timeout(ACCEPT_DELAY_MAX, is_ready.cancelled()).await.ok();
            // An old catalog could let in one who was removed, or refuse a password for good.
            if accepting.controls_access {
                knows_users.cancelled().await;
            }
            connection::accept(accepting, endpoint, listener).await;
        });
    }
    let mut failure = node.failure.subscribe();
    let serving = async {
        take_part(&node, inheritance, knows_users).await?;
        is_ready.cancel();
        node.spawn(canary::run(node.clone(), kafka_address));
        shown.get_or_init(|| node.clone());
        ready(Addresses { kafka: kafka_address, http: http_address });
        std::future::pending().await
    };
    tokio::select! {
        failed = serving => failed,
        Ok(error) = failure.wait_for(Option::is_some) => error.clone().map_or(Ok(()), Err),
        () = stop => Ok(()),
    }?;
    shut_down(&node).await
}

async fn listen(
    network: &dyn Network,
    flag: &str,
    address: &str,
) -> Result<(Box<dyn Listener>, SocketAddr), Error> {
    let bound = network.listen(address).await;
    let bound = bound.and_then(|listener| listener.address().map(|address| (listener, address)));
    bound.map_err(|error| Error::listen(flag, address, error))
}

/// The address to give to others, which a wildcard is not.
fn reachable(bound: SocketAddr, flag: &str) -> Result<SocketAddr, Error> {
    match bound.ip().is_unspecified() {
        true => {
            Err(Error(format!("others can't connect to {bound}: say where they can with {flag}")))
        }
        false => Ok(bound),
    }
}

/// Founds or joins a cluster if need be, and opens the catalog's log.
async fn open(
    config: Config,
    host: Host,
    mut listeners: BTreeMap<String, (String, u16)>,
) -> Result<(Arc<Node>, Option<Inheritance>), Error> {
    let network = host.network_under(&config.peer_tls);
    let peers = match &config.peer_listen {
        Some(address) => Some(listen(&*network, "--peer-listen", address).await?),
        None => None,
    };
    let peer_address = match (&config.peer_advertise, &peers) {
        (None, Some((_, bound))) => Some(reachable(*bound, "--peer-advertise")?.to_string()),
        (advertised, _) => advertised.clone(),
    };
    let (advertised_host, port) = listeners.remove("").unwrap_or_default();
    let mut file = IdentityFile::open(&config, &host)?;
    let registration = catalog::Node {
        incarnation: file.identity.incarnation,
        host: advertised_host,
        port,
        peer_address: peer_address.clone(),
        rack: config.rack.clone(),
        draining: false,
        listeners,
        feature_level: config.limits.feature_level_max,
    };
    let pulse = host.pulse.clone();
    let mesh = Mesh::new(network, pulse, file.identity.replica(), peer_address.unwrap_or_default());
    let is_new = file.identity.membership.is_none();
    let rollback = Rollback::open(&config, &host, &mesh, is_new)?;
    mesh.share_clock(host.clock.clone());
    let clock = ClusterClock::open(&config, &host)?;
    let host = Host { clock: clock.clone(), ..host };
    let inheritance = Inheritance::load(&config, &host, file.identity.membership).await?;
    let heir = inheritance.as_ref().map(|inheritance| inheritance.owner);
    // A node that has a cluster must never look empty to its peers.
    if let Some(owner) = file.identity.membership.map(|it| it.owner).or(heir) {
        mesh.enter(mesh_name(owner));
    }
    if let Some((listener, _)) = peers {
        tokio::spawn(mesh.clone().serve(listener));
    }
    let membership = cluster::enter(&config, &host, &mesh, &mut file, &registration, heir).await?;
    let archive = Archive::open(&config, &host, &mut file, membership).await?;
    let membership = Membership { has_store: archive.is_some(), ..membership };

    let on_disk = |error| Error::disk(&config.data_directory, error);
    let (disk, random) = (host.disk.clone(), host.random.clone());
    let journal = Journal::open(disk, host.clock.clone(), random, &config.data_directory);
    let journal = journal.and_then(|it| (host.run_journal)(&it).map(|()| it)).map_err(on_disk)?;
    let first = inheritance.as_ref().map(|it| it.catalog(config.node_id, &registration));
    let repairs = Repairs::default();
    let cluster = Cluster::open(&config, &mesh, &journal, &repairs, membership, first).await?;
    let node = Arc::new(Node {
        space: Space::default(),
        memory: Memory::new(&config.limits),
        repairs,
        rollback,
        controls_access: config.controls_access(),
        sentry: Default::default(),
        queues: Default::default(),
        share_sessions: Default::default(),
        config,
        host,
        clock,
        membership,
        registration,
        mesh,
        journal,
        cluster,
        replicas: Default::default(),
        archive,
        metrics: Default::default(),
        monitor: Default::default(),
        producer_ids: Default::default(),
        inflating: Arc::new(Semaphore::new(INFLATING_MAX)),
        retention_searches: Semaphore::new(RETENTION_SEARCHES_MAX),
        failure: watch::Sender::new(None),
        stopping: CancellationToken::new(),
        tasks: Default::default(),
    });
    node.journal.observe(node.metrics.sync_observer());
    rollback::start(&node, is_new);
    node.mesh.set_service(Arc::downgrade(&node) as Weak<Node>);
    Ok((node, inheritance))
}

/// Opens the replicas, catches up with the catalog, and starts the background work.
async fn take_part(
    node: &Arc<Node>,
    inheritance: Option<Inheritance>,
    knows_users: CancellationToken,
) -> Result<(), Error> {
    clock::start(node).await;
    if let Some(inheritance) = inheritance {
        inheritance.settle(node).await?;
    }
    node.space.measure(node, node.replicas.partitions().iter().map(|it| it.local_bytes()).sum());
    node.spawn(replicas::follow_catalog(node.clone()));
    node.spawn(upkeep::run(node.clone()));
    node.spawn(vitals::run(node.clone()));
    node.spawn(transactions::strays::run(node.clone()));
    repair::start(node);
    archive::watch_store(node);
    let newcomers = cluster::register(node).await?;
    archive::start(node).await?;
    access::start(node).await?;
    knows_users.cancel();
    node.spawn(cluster::watch_standing(node.clone()));
    // With ids in hand, producers can start while the catalog has no leader.
    let stocking = node.clone();
    node.spawn(async move { _ = stocking.producer_id().await });
    cluster::await_settling(node, &newcomers).await;
    rollback::await_checks(node).await;
    Ok(())
}

async fn shut_down(node: &Arc<Node>) -> Result<(), Error> {
    node.mesh.leave();
    // Giving a group up is not enough: its election may need this node's vote.
    let lacks_new_leader = |&group: &GroupId| {
        node.mesh.leader(group).is_none_or(|leader| leader.node == node.mesh.me().node)
            && node.replica(group).is_some_and(|replica| replica.has_successor())
    };
    let handed_over = async {
        let mut groups = BTreeSet::new();
        loop {
            groups.extend(node.mesh.led());
            groups.retain(lacks_new_leader);
            if groups.is_empty() {
                break;
            }
            sleep(Duration::from_millis(10)).await;
        }
    };
    if timeout(HAND_OVER_MAX, handed_over).await.is_err() {
        tracing::warn!("some leaders found no successor in time");
    }
    if node.live_nodes(&node.catalog()).count() > 1 {
        sleep(REDIRECTING).await;
    }
    node.stop_tasks().await;
    node.clock.save().await;
    let closed = node.open_replicas().map(|replica| async move { replica.close(true).await });
    let closed = futures::future::join_all(closed).await.into_iter().collect::<Result<(), _>>();
    closed.map_err(|error| Error::disk(&node.config.data_directory, error))
}
