//! The parts of a node that are monitored, and the latest measurements.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use esker_api_types::health;
use esker_archive::Archive;
use esker_client::Credentials;
use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_metadata::catalog::SHARDS;
use esker_partition::Partitions;
use esker_security::Security;
use parking_lot::Mutex;

use crate::counters::Metrics;
use crate::readers::Readers;
use crate::samples::Sample;

#[derive(Clone)]
pub struct MonitorConfig {
    pub canary: Option<CanaryConfig>,
    /// Whether the metrics have series for each partition.
    pub partition_metrics: bool,
    /// Whether the main Kafka listener uses TLS.
    pub has_tls: bool,
    /// Where clients reach that listener, if the node was told.
    pub advertise: Option<(String, u16)>,
}

#[derive(Clone)]
pub struct CanaryConfig {
    pub interval: Duration,
    /// The address that the canary connects to, if the node advertises none.
    pub address: Option<String>,
    /// The canary's credentials, if the listener is secured.
    pub credentials: Option<Credentials>,
}

pub struct Monitor {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) archive: Option<Arc<Archive>>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) coordinators: Arc<Coordinators>,
    /// Gives a warning while the node's disk has not been compared with the bucket.
    pub(crate) unchecked_disk: Box<dyn Fn() -> Option<String> + Send + Sync>,
    pub(crate) security: Arc<Security>,
    pub(crate) config: MonitorConfig,
    pub metrics: Arc<Metrics>,
    /// The readers of each shard that this node leads.
    pub(crate) lags: [Mutex<Readers>; SHARDS as usize],
    /// The last few minutes, oldest first.
    pub(crate) samples: Mutex<VecDeque<Sample>>,
    pub(crate) canary: Mutex<health::Canary>,
}
