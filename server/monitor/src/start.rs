//! Sets the monitor up, and starts its background work.

use std::net::SocketAddr;
use std::sync::Arc;

use esker_archive::Archive;
use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_metadata::catalog::SHARDS;
use esker_partition::Partitions;
use esker_security::Security;

use crate::counters::Metrics;
use crate::monitor::{Monitor, MonitorConfig};
use crate::{canary, health, lag, vitals};

impl Monitor {
    /// Registers the peer calls that the monitor answers.
    pub fn start(
        cluster: Arc<Cluster>,
        archive: Option<Arc<Archive>>,
        partitions: Arc<Partitions>,
        coordinators: Arc<Coordinators>,
        security: Arc<Security>,
        unchecked_disk: impl Fn() -> Option<String> + Send + Sync + 'static,
        config: MonitorConfig,
    ) -> Arc<Monitor> {
        let metrics = Arc::new(Metrics::default());
        cluster.journal.observe(metrics.sync_observer());
        let monitor = Arc::new(Monitor {
            cluster,
            archive,
            partitions,
            coordinators,
            unchecked_disk: Box::new(unchecked_disk),
            security,
            config,
            metrics,
            lags: Default::default(),
            samples: Default::default(),
            canary: Default::default(),
        });
        health::register_calls(&monitor);
        monitor
    }

    pub fn start_measuring(self: &Arc<Self>) {
        self.cluster.tasks.spawn(vitals::run(self.clone()));
        for index in 0..SHARDS {
            self.cluster.tasks.spawn(lag::run(self.clone(), index));
        }
    }

    /// `listener` is the address that the main Kafka listener is bound to.
    pub fn start_canary(self: &Arc<Self>, listener: SocketAddr) {
        self.cluster.tasks.spawn(canary::run(self.clone(), listener));
    }
}
