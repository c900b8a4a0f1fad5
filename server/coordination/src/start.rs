//! Sets the coordinators up, and starts their background work.

use std::sync::Arc;

use esker_archive::Archive;
use esker_cluster::Cluster;
use esker_partition::Partitions;
use esker_security::Security;

use crate::coordinators::{CoordinatorConfig, Coordinators};
use crate::publish;
use crate::transactions::{hanging, markers};
use crate::{queues, rewind, transactions};

impl Coordinators {
    /// Registers the peer calls that the coordinators answer. No shard is open yet.
    pub fn start(
        cluster: Arc<Cluster>,
        archive: Option<Arc<Archive>>,
        partitions: Arc<Partitions>,
        security: Arc<Security>,
        config: CoordinatorConfig,
    ) -> Arc<Coordinators> {
        let coordinators = Arc::new(Coordinators {
            cluster,
            partitions,
            archive,
            security,
            config,
            shards: Default::default(),
            queue_statuses: Default::default(),
            first_timestamps: Default::default(),
            producer_ids: Default::default(),
        });
        publish::register_calls(&coordinators);
        queues::requests::register_calls(&coordinators);
        rewind::register_calls(&coordinators);
        transactions::requests::register_calls(&coordinators);
        markers::register_calls(&coordinators);
        coordinators
    }

    pub fn start_aborting_hanging_transactions(self: &Arc<Self>) {
        self.cluster.tasks.spawn(hanging::run(self.clone()));
    }

    /// Starts the work that needs a current catalog.
    pub fn start_with_current_catalog(self: &Arc<Self>) {
        self.warn_if_offsets_topic_is_hidden();
        let tasks = &self.cluster.tasks;
        if let Some(archive) = self.archive.clone().filter(|_| !self.cluster.config.read_only) {
            tasks.spawn_in_background(publish::run(self.clone(), archive));
        }
        // With ids in hand, producers can start while the catalog has no leader.
        let coordinators = self.clone();
        tasks.spawn(async move { _ = coordinators.new_producer_id().await });
    }
}
