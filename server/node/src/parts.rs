//! Builds the parts of a node, each from those before it.

use std::collections::BTreeMap;
use std::sync::Arc;

use esker_admin::Admin;
use esker_archive::{Archive, ClaimedStore, claim_store, start_catalog_check};
use esker_cluster::{
    Cluster, ClusterClock, ClusterMembership, Host, IdentityFile, JoinedNode, NodeError, Peers,
    enter_cluster, peer_cluster_id,
};
use esker_coordination::Coordinators;
use esker_kafka::{Broker, KafkaServer};
use esker_metadata::catalog;
use esker_monitor::Monitor;
use esker_partition::Partitions;
use esker_replicas::{DiskHistory, Replicas, RestoreState};
use esker_replication::Transport;
use esker_security::Security;
use esker_tails::Tails;

use crate::config::Config;
use crate::listeners::bind_peers;

pub struct Parts {
    pub cluster: Arc<Cluster>,
    pub archive: Option<Arc<Archive>>,
    pub security: Arc<Security>,
    pub partitions: Arc<Partitions>,
    pub coordinators: Arc<Coordinators>,
    pub replicas: Arc<Replicas>,
    pub tails: Arc<Tails>,
    pub monitor: Arc<Monitor>,
    pub kafka: Arc<KafkaServer>,
}

/// A node that has found its cluster, and what it has learned of its disk and its store on the way.
struct Joined {
    member: JoinedNode,
    store: Option<ClaimedStore>,
    history: DiskHistory,
    restored: Option<RestoreState>,
}

impl Parts {
    /// Founds or joins a cluster if need be, opens the catalog's log, and starts to answer peers.
    /// `advertised` has the address of each Kafka listener, by its name. Also returns what a restore
    /// has left for this start.
    pub async fn open(
        config: &Config,
        host: Host,
        advertised: BTreeMap<String, (String, u16)>,
    ) -> Result<(Parts, Option<RestoreState>), NodeError> {
        let Joined { member, store, history, restored } = join(config, host, advertised).await?;
        let first_catalog =
            restored.as_ref().map(|it| it.catalog(config.node_id, &member.registration));
        let cluster = Cluster::open(member, first_catalog).await?;

        let archive = store.map(|store| {
            let (cache_bytes, upload_bytes) =
                (config.read_cache_bytes, config.limits.upload_bytes_max as u64);
            Archive::new(cluster.clone(), store, cache_bytes, upload_bytes, history.is_trusted)
        });
        if let Some(archive) = &archive {
            start_catalog_check(archive);
        }
        let security =
            Security::new(cluster.clone(), config.security.clone(), config.controls_access());
        let partitions = Partitions::start(cluster.clone(), archive.clone(), config.partitions());
        let coordinators = Coordinators::start(
            cluster.clone(),
            archive.clone(),
            partitions.clone(),
            security.clone(),
            config.coordinators(),
        );
        let replicas = Replicas::start(
            cluster.clone(),
            archive.clone(),
            partitions.clone(),
            coordinators.clone(),
            history,
        );
        let tails =
            Tails::new(cluster.clone(), archive.clone(), partitions.clone(), coordinators.clone());
        let checked_replicas = replicas.clone();
        let monitor = Monitor::start(
            cluster.clone(),
            archive.clone(),
            partitions.clone(),
            coordinators.clone(),
            security.clone(),
            move || checked_replicas.unchecked_disk(),
            config.monitor(),
        );
        let admin = Arc::new(Admin {
            cluster: cluster.clone(),
            archive: archive.clone(),
            partitions: partitions.clone(),
            coordinators: coordinators.clone(),
            replicas: replicas.clone(),
            tails: tails.clone(),
            security: security.clone(),
            monitor: monitor.clone(),
        });
        let broker = Broker::new(
            cluster.clone(),
            partitions.clone(),
            coordinators.clone(),
            security.clone(),
            admin,
            monitor.metrics.clone(),
            config.broker(),
        );
        esker_kafka::register_calls(&broker);

        cluster.peers.serve();
        Ok((
            Parts {
                cluster,
                archive,
                security,
                partitions,
                coordinators,
                replicas,
                tails,
                monitor,
                kafka: KafkaServer::new(broker),
            },
            restored,
        ))
    }
}

async fn join(
    config: &Config,
    host: Host,
    mut listeners: BTreeMap<String, (String, u16)>,
) -> Result<Joined, NodeError> {
    let cluster_config = config.cluster();
    let network = host.network_under(&config.peer_tls);
    let (peer_listener, peer_address) = bind_peers(config, &*network).await?;
    // The default Kafka listener has the empty name. The catalog keeps its address apart from those
    // of the named listeners, and has an empty address if there is no default listener.
    let (advertised_host, port) = listeners.remove("").unwrap_or_default();

    let mut file = IdentityFile::open(&cluster_config, &host)?;
    let registration = catalog::Node {
        incarnation: file.identity.incarnation,
        host: advertised_host,
        port,
        peer_address: peer_address.clone(),
        rack: config.rack.clone(),
        draining: false,
        listeners,
        feature_level: cluster_config.feature_level_max,
    };
    let transport = Transport::new(
        network,
        host.threads.clone(),
        host.heartbeats.clone(),
        file.identity.replica(),
        peer_address.unwrap_or_default(),
    );
    if config.disk_limit_bytes.is_some() {
        // The logs are not measured yet. A leader that heard of room now could still believe it when
        // they open.
        transport.set_room(0, i64::MAX, 0);
    }
    let is_new_disk = file.identity.membership.is_none();
    let history = DiskHistory::open(&cluster_config, &host, &transport, is_new_disk)?;
    // Peers must hear the machine's own clock, so this comes before `host` gets the cluster clock.
    // The cluster clock follows the peers' clocks, so one wrong clock could be counted twice.
    transport.share_clock(host.clock.clone());
    let restored = RestoreState::load(&cluster_config, &host, file.identity.membership).await?;
    let restored_ms = restored.as_ref().and_then(RestoreState::last_append_ms);
    let clock = ClusterClock::open(&cluster_config, &host, restored_ms)?;
    let host = Host { clock: clock.clone(), ..host };

    let founded = restored.as_ref().map(RestoreState::membership);
    // The cluster id is set before any peer is answered. Peers would otherwise take this node for
    // an empty one, and might found a second cluster.
    if let Some(membership) = file.identity.membership.or(founded) {
        transport.set_cluster(peer_cluster_id(membership.owner));
    }
    if let Some(listener) = peer_listener {
        tokio::spawn(transport.clone().serve(listener));
    }
    let peers = Peers::new(transport.clone());
    let membership = enter_cluster(
        &cluster_config,
        &host,
        &transport,
        &peers,
        &mut file,
        &registration,
        founded,
    )
    .await?;
    let store = claim_store(&cluster_config, &mut file, membership).await?;
    let membership = ClusterMembership { has_store: store.is_some(), ..membership };
    let member = JoinedNode {
        config: cluster_config,
        host,
        clock,
        membership,
        registration,
        transport,
        peers,
    };
    Ok(Joined { member, store, history, restored })
}
