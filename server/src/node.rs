//! What all parts of a running node share.

use std::ops::Range;
use std::sync::Arc;

use esker_coordinator::catalog::{self, Catalog};
use esker_log::Journal;
use esker_replication::{GroupId, Leader, Mesh};
use esker_segment::{NodeId, PartitionId};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Sentry;
use crate::api::ShareSessions;
use crate::archive::Archive;
use crate::clock::ClusterClock;
use crate::cluster::Cluster;
use crate::identity::Membership;
use crate::memory::Memory;
use crate::metrics::Metrics;
use crate::monitor::Monitor;
use crate::queues::Queues;
use crate::repair::Repairs;
use crate::replicas::Replicas;
use crate::rollback::Rollback;
use crate::space::Space;
use crate::{Config, Error, Host};

pub struct Node {
    pub config: Config,
    pub host: Host,
    /// The same clock as in `host`.
    pub clock: Arc<ClusterClock>,
    /// Whether ACLs are in force.
    pub controls_access: bool,
    pub sentry: Sentry,
    pub membership: Membership,
    /// How this node registers in the catalog.
    pub registration: catalog::Node,
    pub mesh: Arc<Mesh>,
    pub journal: Arc<Journal>,
    pub cluster: Cluster,
    pub replicas: Replicas,
    pub archive: Option<Arc<Archive>>,
    pub space: Space,
    pub memory: Memory,
    pub repairs: Repairs,
    pub rollback: Rollback,
    pub queues: Queues,
    pub share_sessions: ShareSessions,
    pub metrics: Metrics,
    pub monitor: Monitor,
    /// What is left of this node's block of producer ids.
    pub producer_ids: tokio::sync::Mutex<Range<i64>>,
    /// Turns at inflating a large batch, which bound the memory that it takes.
    pub inflating: Arc<Semaphore>,
    /// Turns at searching inside a segment or a fragment for what has expired.
    pub retention_searches: Semaphore,
    /// Why the node has to stop, once it does.
    pub failure: watch::Sender<Option<Error>>,
    pub stopping: CancellationToken,
    pub tasks: TaskTracker,
}

impl Node {
    pub fn id(&self) -> NodeId {
        self.config.node_id
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.cluster.catalog()
    }

    pub fn leader(&self, partition: PartitionId) -> Option<Leader> {
        self.mesh.leader(GroupId::Partition(partition))
    }

    /// The nodes that answer, by id.
    pub fn live_nodes<'a>(
        &'a self,
        catalog: &'a Catalog,
    ) -> impl Iterator<Item = (NodeId, &'a catalog::Node)> {
        let others = catalog.nodes.iter().filter(|(id, _)| **id != self.id());
        let others = others.filter(|(id, _)| self.mesh.live(**id).is_some());
        let mut nodes: Vec<_> = others.map(|(id, node)| (*id, node)).collect();
        nodes.insert(
            nodes.partition_point(|(id, _)| *id < self.id()),
            (self.id(), &self.registration),
        );
        nodes.into_iter()
    }

    pub fn absent_nodes(&self) -> Vec<NodeId> {
        self.catalog().nodes.keys().copied().filter(|id| self.mesh.live(*id).is_none()).collect()
    }

    /// Runs `task` until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    /// Like [`Node::spawn`], but off the threads that serve requests.
    pub fn spawn_in_background(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = self.stopping.clone().run_until_cancelled_owned(task);
        self.tasks.spawn_on(task, &self.host.background);
    }

    /// Returns once all that was spawned here has ended. A task that is cancelled still runs
    /// to its next pause, and could take a replica that is closing for one that has failed.
    pub async fn stop_tasks(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn fail(&self, error: Error) {
        self.failure.send_modify(|failure| _ = failure.get_or_insert(error));
    }
}
