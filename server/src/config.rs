//! What a node is told, and what it runs on.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog;
use esker_host::disk::{Disk, SystemDisk};
use esker_host::network::tls::Tls;
use esker_host::network::{Network, Tcp};
use esker_host::{Clock, Random, SystemClock};
use esker_log::Journal;
use esker_segment::NodeId;
use esker_segment::batch::INFLATED_BYTES_MAX;
use esker_tiering::Store;
use tokio::runtime::Handle;

use crate::{Canary, Destination, Security};

/// A node's settings. An address is `host:port`.
#[derive(Clone)]
pub struct Config {
    pub data_directory: PathBuf,
    pub node_id: NodeId,
    pub rack: Option<String>,
    pub listen: String,
    /// Where clients reach the node, if not at `listen`.
    pub advertise: Option<(String, u16)>,
    pub http_listen: Option<String>,
    /// Names that HTTP requests may be addressed to, besides the node's own.
    pub http_hosts: Vec<String>,
    /// For the Kafka and HTTP ports.
    pub tls: Option<Tls>,
    /// Whether clients of the Kafka and HTTP ports have to log in.
    pub sasl: bool,
    /// Kafka listeners besides the main one.
    pub listeners: Vec<Endpoint>,
    pub security: Security,
    /// Where webhooks may lead.
    pub push_allow: Vec<Destination>,
    pub peer_tls: Option<Tls>,
    pub peer_listen: Option<String>,
    pub peer_advertise: Option<String>,
    pub seeds: Vec<String>,
    pub store: Option<Store>,
    /// Serve the topics of the cluster that owns the store, and write nothing there.
    pub read_only: bool,
    pub read_cache_bytes: u64,
    pub disk_limit_bytes: Option<u64>,
    pub group_initial_rebalance_delay: Duration,
    pub partition_metrics: bool,
    pub canary: Option<Canary>,
    pub limits: Limits,
}

/// A listener for Kafka clients. They are told of the other nodes' listeners of the same name.
#[derive(Clone)]
pub struct Endpoint {
    pub name: Arc<str>,
    pub listen: String,
    pub advertise: Option<(String, u16)>,
    pub tls: Option<Tls>,
    pub sasl: bool,
}

impl Endpoint {
    pub fn authenticates(&self) -> bool {
        self.sasl || self.tls.as_ref().is_some_and(Tls::checks_clients)
    }
}

impl Config {
    /// The main one comes first, and has no name.
    pub fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        let (listen, advertise) = (self.listen.clone(), self.advertise.clone());
        let main =
            Endpoint { name: "".into(), listen, advertise, tls: self.tls.clone(), sasl: self.sasl };
        [main].into_iter().chain(self.listeners.iter().cloned())
    }

    pub fn controls_access(&self) -> bool {
        self.endpoints().any(|endpoint| endpoint.authenticates())
    }
}

/// What clients may take of a node, and what it takes part in.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub request_bytes_max: usize,
    /// Array elements and tagged fields, in one request.
    pub request_elements_max: usize,
    pub inflated_bytes_max: usize,
    /// For the requests of all connections, and again for their answers.
    pub memory_bytes_max: usize,
    pub connections_max: usize,
    pub idle_time_max: Duration,
    pub catalog: catalog::Limits,
    /// In the cluster. Each shard takes its share.
    pub groups_max: usize,
    pub group_members_max: usize,
    /// Idempotent ones, in each partition.
    pub producers_max: usize,
    /// The node keeps its cluster's feature level from rising above this.
    pub feature_level_max: catalog::FeatureLevel,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            // As Kafka's `socket.request.max.bytes`.
            request_bytes_max: 100 << 20,
            // Enough to name every partition of the largest cluster, twice.
            request_elements_max: 400_000,
            inflated_bytes_max: INFLATED_BYTES_MAX,
            memory_bytes_max: 128 << 20,
            connections_max: 20_000,
            // As Kafka's `connections.max.idle.ms`.
            idle_time_max: Duration::from_secs(600),
            catalog: catalog::Limits::default(),
            groups_max: 100_000,
            group_members_max: 10_000,
            producers_max: 10_000,
            feature_level_max: catalog::FeatureLevel::LATEST,
        }
    }
}

/// The seams through which the world enters.
#[derive(Clone)]
pub struct Host {
    pub clock: Arc<dyn Clock>,
    pub random: Random,
    pub disk: Arc<dyn Disk>,
    pub network: Arc<dyn Network>,
    /// Runs all work for the store, so that a producer never queues behind it.
    pub background: Handle,
    /// Runs only the pings between nodes.
    pub pulse: Handle,
    /// Sees to it that the journal's syncs are served.
    pub run_journal: fn(&Arc<Journal>) -> io::Result<()>,
}

impl Host {
    pub(crate) fn network_under(&self, tls: &Option<Tls>) -> Arc<dyn Network> {
        tls.clone().map_or_else(|| self.network.clone(), |tls| Arc::new(tls))
    }

    pub fn system(background: Handle, pulse: Handle) -> Host {
        Host {
            clock: Arc::new(SystemClock),
            random: Random::system(),
            disk: Arc::new(SystemDisk),
            network: Arc::new(Tcp),
            background,
            pulse,
            run_journal: Journal::spawn_threads,
        }
    }
}
