//! A node's settings, and the share of them that each part gets.

use std::path::PathBuf;
use std::time::Duration;

use esker_access::sasl::Mechanism;
use esker_cluster::ClusterConfig;
use esker_coordination::CoordinatorConfig;
use esker_coordination::Destination;
use esker_host::network::tls::Tls;
use esker_http::HttpConfig;
use esker_kafka::{BrokerConfig, Endpoint};
use esker_metadata::catalog;
use esker_monitor::{CanaryConfig, MonitorConfig};
use esker_partition::PartitionConfig;
use esker_security::SecurityConfig;
use esker_segment::batch::INFLATED_BYTES_MAX;
use esker_tiering::{Store, UploadLimits};
use esker_types::NodeId;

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
    pub security: SecurityConfig,
    /// The destinations that webhooks may have.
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
    pub canary: Option<CanaryConfig>,
    pub limits: Limits,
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

    /// Whether a client of any listener may log in with a password.
    pub(crate) fn takes_passwords(&self) -> bool {
        self.endpoints().any(|endpoint| endpoint.sasl)
            && self.security.mechanisms.iter().any(|it| *it != Mechanism::OauthBearer)
    }

    pub(crate) fn cluster(&self) -> ClusterConfig {
        ClusterConfig {
            data_directory: self.data_directory.clone(),
            node_id: self.node_id,
            seeds: self.seeds.clone(),
            takes_peers: self.peer_listen.is_some(),
            store: self.store.clone(),
            read_only: self.read_only,
            catalog_limits: self.limits.catalog,
            feature_level_max: self.limits.feature_level_max,
        }
    }

    pub(crate) fn partitions(&self) -> PartitionConfig {
        PartitionConfig {
            disk_limit_bytes: self.disk_limit_bytes,
            producers_max: self.limits.producers_max,
            inflated_bytes_max: self.limits.inflated_bytes_max,
            recompressed_bytes_max: self.limits.memory_bytes_max,
            compaction_keys_max: self.limits.compaction_keys_max,
        }
    }

    pub(crate) fn coordinators(&self) -> CoordinatorConfig {
        CoordinatorConfig {
            group_initial_rebalance_delay: self.group_initial_rebalance_delay,
            groups_max: self.limits.groups_max,
            group_members_max: self.limits.group_members_max,
            push_allow: self.push_allow.clone(),
        }
    }

    pub(crate) fn monitor(&self) -> MonitorConfig {
        MonitorConfig {
            canary: self.canary.clone(),
            partition_metrics: self.partition_metrics,
            has_tls: self.tls.is_some(),
            advertise: self.advertise.clone(),
        }
    }

    pub(crate) fn broker(&self) -> BrokerConfig {
        let Limits {
            request_bytes_max,
            request_elements_max,
            memory_bytes_max,
            connections_max,
            idle_time_max,
            ..
        } = self.limits;
        BrokerConfig {
            request_bytes_max,
            request_elements_max,
            memory_bytes_max,
            connections_max,
            idle_time_max,
        }
    }

    pub(crate) fn http(&self) -> HttpConfig {
        let listening = self.http_listen.as_ref().and_then(|it| Some(it.rsplit_once(':')?.0));
        let advertised = self.advertise.as_ref().map(|(host, _)| host.as_str());
        let own_names = listening.into_iter().chain(advertised).map(str::to_owned);
        HttpConfig {
            hosts: own_names.chain(self.http_hosts.iter().cloned()).collect(),
            tls: self.tls.clone(),
            sasl: self.sasl,
            connections_max: self.limits.connections_max,
            memory_bytes_max: self.limits.memory_bytes_max,
        }
    }
}

/// The limits on the resources that clients may use, and on the node's feature level.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub request_bytes_max: usize,
    /// Array elements and tagged fields, in one request.
    pub request_elements_max: usize,
    pub inflated_bytes_max: usize,
    /// The memory for the requests of all connections. Their responses get as much again.
    pub memory_bytes_max: usize,
    pub connections_max: usize,
    pub idle_time_max: Duration,
    pub catalog: catalog::Limits,
    /// The limit for the whole cluster. Each shard takes its share.
    pub groups_max: usize,
    pub group_members_max: usize,
    /// The limit on idempotent producers in each partition.
    pub producers_max: usize,
    /// How many keys a compaction pass holds in memory.
    pub compaction_keys_max: usize,
    /// The memory for the fragments that are being uploaded.
    pub upload_bytes_max: usize,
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
            // They fill a table of 33 MiB, and a few more would double it.
            compaction_keys_max: 900_000,
            upload_bytes_max: UploadLimits::default().memory_bytes as usize,
            feature_level_max: catalog::FeatureLevel::LATEST,
        }
    }
}
