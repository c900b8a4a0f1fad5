//! Puts a [`Cluster`] together, for a node that has founded or joined one.

use std::sync::Arc;

use esker_log::Journal;
use esker_metadata::catalog::{self, Catalog};
use esker_replication::Transport;
use tokio::sync::watch;

use crate::catalog_group::opening::keep_open;
use crate::catalog_group::replica::CatalogGroup;
use crate::clock::ClusterClock;
use crate::cluster::Cluster;
use crate::config::ClusterConfig;
use crate::damage::DamageTracker;
use crate::error::NodeError;
use crate::host::Host;
use crate::identity::ClusterMembership;
use crate::joining::register_at_seeds;
use crate::peers::Peers;
use crate::tasks::Tasks;
use crate::{commands, registration};

/// What a node has before it opens its logs.
pub struct JoinedNode {
    pub config: ClusterConfig,
    pub host: Host,
    pub clock: Arc<ClusterClock>,
    pub membership: ClusterMembership,
    pub registration: catalog::Node,
    pub transport: Arc<Transport>,
    pub peers: Arc<Peers>,
}

impl Cluster {
    /// Opens the journal and the catalog's log. A founder's catalog begins as `first`, or else empty.
    pub async fn open(
        member: JoinedNode,
        first: Option<Catalog>,
    ) -> Result<Arc<Cluster>, NodeError> {
        let JoinedNode { config, host, clock, membership, registration, transport, peers } = member;
        let directory = &config.data_directory;
        let on_disk = |error| NodeError::disk(directory, error);
        let journal =
            Journal::open(host.disk.clone(), host.clock.clone(), host.random.clone(), directory)
                .map_err(on_disk)?;
        (host.run_journal)(&journal).map_err(on_disk)?;
        let damage = DamageTracker::default();
        let catalog_group = CatalogGroup::open(
            &config,
            &transport,
            &journal,
            &damage,
            membership,
            first,
            host.random.u64(),
        )
        .await?;
        // The leader repairs only a member, and another disk of this node may have taken its place.
        tokio::select! {
            biased;
            repaired = catalog_group.await_repair(&config, &transport) => repaired?,
            refusal = register_at_seeds(&config, &transport, &peers, &registration) => {
                return Err(refusal);
            }
        }
        let tasks = Tasks::new(host.background.clone());
        let placed = watch::Sender::new(None);
        let cluster = Arc::new(Cluster {
            config,
            host,
            clock,
            membership,
            registration,
            transport,
            peers,
            journal,
            catalog_group,
            damage,
            tasks,
            placed,
        });
        commands::register_calls(&cluster);
        registration::register_calls(&cluster);
        Ok(cluster)
    }

    /// From now on, the catalog's replica is opened again whenever it stops.
    pub fn keep_catalog_open(self: &Arc<Self>) {
        let cluster = self.clone();
        self.tasks.spawn(async move {
            let Cluster { catalog_group, transport, journal, damage, tasks, .. } = &*cluster;
            tasks.fail(keep_open(catalog_group, transport, journal, damage).await);
        });
    }
}
