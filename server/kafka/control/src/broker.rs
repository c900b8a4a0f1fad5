//! The state that Kafka's APIs are served from.

use std::sync::Arc;
use std::time::Duration;

use esker_admin::Admin;
use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_host::LongWork;
use esker_host::network::tls::Tls;
use esker_monitor::Metrics;
use esker_partition::Partitions;
use esker_security::Security;

use crate::memory::Memory;
use crate::share_sessions::ShareSessions;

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

/// The limits on the resources that clients may use.
#[derive(Clone, Copy)]
pub struct BrokerConfig {
    pub request_bytes_max: usize,
    /// Array elements and tagged fields, in one request.
    pub request_elements_max: usize,
    /// The memory for the requests of all connections. Decoded requests, waiting fetches, fetch
    /// sessions and unread responses each have a budget of the same size.
    pub memory_bytes_max: usize,
    pub connections_max: usize,
    pub idle_time_max: Duration,
}

pub struct Broker {
    pub cluster: Arc<Cluster>,
    pub partitions: Arc<Partitions>,
    pub coordinators: Arc<Coordinators>,
    pub security: Arc<Security>,
    pub(crate) admin: Arc<Admin>,
    pub metrics: Arc<Metrics>,
    pub config: BrokerConfig,
    pub memory: Memory,
    /// It has a turn for each request thread.
    pub long_work: LongWork,
    pub(crate) share_sessions: Arc<ShareSessions>,
}

impl Broker {
    pub fn new(
        cluster: Arc<Cluster>,
        partitions: Arc<Partitions>,
        coordinators: Arc<Coordinators>,
        security: Arc<Security>,
        admin: Arc<Admin>,
        metrics: Arc<Metrics>,
        config: BrokerConfig,
    ) -> Arc<Broker> {
        let long_work = LongWork::new(cluster.host.threads.all().len());
        Arc::new(Broker {
            cluster,
            partitions,
            coordinators,
            security,
            admin,
            metrics,
            config,
            memory: Memory::new(config.request_bytes_max, config.memory_bytes_max),
            long_work,
            share_sessions: Arc::default(),
        })
    }
}
