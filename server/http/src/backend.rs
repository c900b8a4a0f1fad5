//! The state that the HTTP routes are served from.

use std::sync::{Arc, OnceLock};

use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_host::LongWork;
use esker_host::network::tls::Tls;
use esker_monitor::Monitor;
use esker_partition::Partitions;
use esker_security::Security;
use tokio::sync::Semaphore;

use crate::body::REQUEST_BYTES_MAX;
use crate::error::{HttpError, unavailable};

/// How many requests may be gathering a list of what the cluster stores.
const LISTINGS_MAX: usize = 32;

#[derive(Clone)]
pub struct HttpConfig {
    /// The names that requests may be addressed to, besides `localhost` and any IP address.
    pub hosts: Vec<String>,
    pub tls: Option<Tls>,
    /// Whether clients have to log in.
    pub sasl: bool,
    pub connections_max: usize,
    /// The memory for the bodies of requests and responses.
    pub memory_bytes_max: usize,
}

pub struct Backend {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) coordinators: Arc<Coordinators>,
    pub(crate) security: Arc<Security>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) config: HttpConfig,
    /// One permit for each byte of the memory for bodies.
    pub(crate) memory: Arc<Semaphore>,
    /// It has one turn, so that only one large body at a time is in its decoded form.
    pub(crate) long_work: LongWork,
    pub(crate) listings: Semaphore,
}

/// The port is open from the start, and this is set once the node is ready.
pub type ReadyBackend = Arc<OnceLock<Arc<Backend>>>;

impl Backend {
    pub fn new(
        cluster: Arc<Cluster>,
        partitions: Arc<Partitions>,
        coordinators: Arc<Coordinators>,
        security: Arc<Security>,
        monitor: Arc<Monitor>,
        config: HttpConfig,
    ) -> Arc<Backend> {
        let memory_bytes = config.memory_bytes_max.max(2 * REQUEST_BYTES_MAX);
        Arc::new(Backend {
            cluster,
            partitions,
            coordinators,
            security,
            monitor,
            config,
            memory: Arc::new(Semaphore::new(memory_bytes)),
            long_work: LongWork::new(1),
            listings: Semaphore::new(LISTINGS_MAX),
        })
    }
}

pub fn ready_backend(ready: &ReadyBackend) -> Result<&Arc<Backend>, HttpError> {
    ready.get().ok_or_else(|| unavailable("The node is starting."))
}
