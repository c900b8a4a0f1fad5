//! What this node knows of its cluster.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use esker_log::Journal;
use esker_metadata::catalog::{self, Catalog};
use esker_replication::{Leader, Transport};
use esker_types::{NodeId, PartitionId, RaftGroup};
use kafka_protocol::ResponseError;
use tokio::sync::watch;

use crate::api_error::ApiError;
use crate::catalog_group::replica::CatalogGroup;
use crate::clock::ClusterClock;
use crate::config::ClusterConfig;
use crate::damage::DamageTracker;
use crate::host::Host;
use crate::identity::ClusterMembership;
use crate::peers::Peers;
use crate::tasks::Tasks;

pub struct Cluster {
    pub config: ClusterConfig,
    pub host: Host,
    /// The same clock as in `host`.
    pub clock: Arc<ClusterClock>,
    pub membership: ClusterMembership,
    /// How this node registers in the catalog.
    pub registration: catalog::Node,
    pub transport: Arc<Transport>,
    pub peers: Arc<Peers>,
    pub journal: Arc<Journal>,
    pub catalog_group: CatalogGroup,
    pub damage: DamageTracker,
    pub tasks: Tasks,
    /// See [`Cluster::placed_version`].
    pub(crate) placed: watch::Sender<Option<u64>>,
}

impl Cluster {
    pub fn id(&self) -> NodeId {
        self.config.node_id
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog_group.catalog()
    }

    pub fn leader(&self, partition: PartitionId) -> Option<Leader> {
        self.transport.leader(RaftGroup::Partition(partition))
    }

    /// The nodes that answer, by id.
    pub fn live_nodes<'a>(
        &'a self,
        catalog: &'a Catalog,
    ) -> impl Iterator<Item = (NodeId, &'a catalog::Node)> {
        let others = catalog.nodes.iter().filter(|(id, _)| **id != self.id());
        let others = others.filter(|(id, _)| self.transport.live(**id).is_some());
        let mut nodes: Vec<_> = others.map(|(id, node)| (*id, node)).collect();
        nodes.insert(
            nodes.partition_point(|(id, _)| *id < self.id()),
            (self.id(), &self.registration),
        );
        nodes.into_iter()
    }

    pub fn absent_nodes(&self) -> Vec<NodeId> {
        self.catalog()
            .nodes
            .keys()
            .copied()
            .filter(|id| self.transport.live(*id).is_none())
            .collect()
    }

    pub fn check_writable(&self) -> Result<(), ApiError> {
        match self.config.read_only {
            true => Err(ApiError::new(ResponseError::PolicyViolation, "This node is read-only.")),
            false => Ok(()),
        }
    }

    /// Whether the catalog has caught up since the node started. Until then it may be old.
    pub fn is_current(&self) -> bool {
        self.catalog_group.is_current()
    }

    /// The cluster's id, in the form that Kafka gives its own.
    pub fn kafka_id(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.membership.owner.cluster.0)
    }

    /// The last version of the catalog for which this node has opened and closed its replicas. It
    /// is `None` until that has been done for a current catalog.
    pub fn placed_version(&self) -> Option<u64> {
        *self.placed.borrow()
    }

    pub fn set_placed_version(&self, version: Option<u64>) {
        self.placed.send_replace(version);
        if version.is_some() {
            self.transport.finish_starting();
        }
    }

    /// Returns once this node has opened and closed its replicas to match a current catalog, of any
    /// version. Until then it may run replicas that it no longer should.
    pub async fn await_current_placement(&self) {
        self.await_placed(0).await;
    }

    /// Returns once [`Cluster::placed_version`] is `version`, or a later one.
    pub async fn await_placed(&self, version: u64) {
        self.placed.subscribe().wait_for(|placed| *placed >= Some(version)).await.ok();
    }
}
