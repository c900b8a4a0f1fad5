//! Starting the replicas' background work, waiting until the node is ready, and handing over before
//! a stop.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use esker_archive::{Archive, MayServe};
use esker_cluster::{Cluster, HandOver, NodeError};
use esker_coordination::Coordinators;
use esker_metadata::catalog::SHARDS;
use esker_partition::Partitions;
use esker_types::{NodeId, RaftGroup};
use futures::future::{BoxFuture, join_all};
use tokio::time::{Instant, sleep, timeout};

use crate::housekeeping;
use crate::moves::report_moves;
use crate::placement::follow_catalog;
use crate::repair::{in_place, scrub};
use crate::replicas::Replicas;
use crate::restart::logs::end_restarts;
use crate::restart::survey;
use crate::restore::state::RestoreState;
use crate::rollback::history::{DiskHistory, keep_record};

/// A node becomes ready after this long, even if groups are still looking for leaders or members. The
/// time counts from when the nodes last had a backlog of logs to open or of campaigns to run.
const SETTLING_MAX: Duration = Duration::from_secs(10);
const BACKLOG_WAIT_MAX: Duration = Duration::from_secs(120);
/// A wait that looks at every partition pauses at least this long for each, to leave the time to them.
const POLL_INTERVAL_PER_PARTITION: Duration = Duration::from_micros(5);

const POLL_INTERVAL_MAX: Duration = Duration::from_millis(20);
/// A node becomes ready after this long, even if some of its checks are not done.
const READY_WAIT_MAX: Duration = Duration::from_secs(10);

const HAND_OVER_MAX: Duration = Duration::from_secs(10);

/// After handing over, the node stays this long to point its clients at the new leaders.
const REDIRECTING: Duration = Duration::from_millis(250);

impl Replicas {
    /// Registers the peer calls about replicas, and starts to save the node's progress.
    pub fn start(
        cluster: Arc<Cluster>,
        archive: Option<Arc<Archive>>,
        partitions: Arc<Partitions>,
        coordinators: Arc<Coordinators>,
        history: DiskHistory,
    ) -> Arc<Replicas> {
        let replicas = Arc::new(Replicas { cluster, archive, partitions, coordinators });
        let Cluster { peers, tasks, .. } = &*replicas.cluster;
        peers.register(
            &replicas,
            |replicas, MayServe(group)| async move { replicas.may_serve(group) },
        );
        peers.register(&replicas, |replicas, HandOver(groups)| async move {
            for replica in groups.into_iter().filter_map(|group| replicas.replica(group)) {
                replica.transfer_to_preferred_leader();
            }
        });
        survey::register_calls(&replicas);
        tasks.spawn(keep_record(replicas.clone(), history));
        replicas
    }

    /// Opens the replicas that the catalog places here, and keeps them open and whole from then on.
    /// After a restore, it first founds their logs from `restored`.
    pub fn open_all(
        self: &Arc<Self>,
        restored: Option<RestoreState>,
    ) -> BoxFuture<'_, Result<(), NodeError>> {
        Box::pin(async move {
            if let Some(restored) = restored {
                restored.found_logs(self).await?;
            }
            let measured = self.partitions.measure_space_at_start().await;
            measured
                .map_err(|error| NodeError::disk(&self.cluster.config.data_directory, error))?;
            let tasks = &self.cluster.tasks;
            tasks.spawn(follow_catalog(self.clone()));
            tasks.spawn(housekeeping::run(self.clone()));
            tasks.spawn(report_moves(self.clone()));
            tasks.spawn(end_restarts(self.clone()));
            self.cluster.keep_catalog_open();
            // These two read the disk, so they keep off the threads that serve requests.
            tasks.spawn_in_background(scrub::run(self.clone()));
            tasks.spawn_in_background(in_place::run(self.clone()));
            Ok(())
        })
    }

    /// `seeds` are the nodes that answered at the seed addresses.
    pub async fn await_ready(&self, seeds: &BTreeSet<NodeId>) {
        await_settling(self, seeds).await;
        await_checks(self).await;
    }
}

/// Waits, for a while, until the node could die without harm: `seeds` have all joined, the groups
/// that every client needs have their voters, and what the node holds has a leader.
async fn await_settling(replicas: &Replicas, seeds: &BTreeSet<NodeId>) {
    let cluster = &replicas.cluster;
    let is_settled = || {
        let catalog = cluster.catalog();
        let voters = cluster.catalog_group.target_membership(&catalog).voters.into_iter().collect();
        let is_led = |group| match cluster.transport.leader(group) {
            Some(leader) if leader.node == cluster.id() => {
                replicas.replica(group).is_some_and(|it| it.leading().is_some())
            }
            Some(_) => true,
            // It can't have a leader until more nodes are back.
            None => {
                replicas.replica(group).is_some_and(|it| !it.has_successor()) && seeds.len() > 1
            }
        };
        cluster.placed_version() == Some(catalog.version)
            && seeds
                .iter()
                .all(|id| catalog.nodes.contains_key(id) && cluster.transport.live(*id).is_some())
            && catalog.shards.iter().all(|shard| shard.target.is_none())
            && cluster.catalog_group.replica().voters() == Some(voters)
            && (0..SHARDS)
                .map(RaftGroup::Shard)
                .all(|group| cluster.transport.leader(group).is_some())
            && replicas.groups().into_iter().all(is_led)
    };
    let (began, mut pause) = (Instant::now(), Duration::from_millis(1));
    let deadline = || {
        let calm_since = cluster.transport.last_backlog().unwrap_or(began);
        calm_since.clamp(began, began + BACKLOG_WAIT_MAX) + SETTLING_MAX
    };
    while !is_settled() && Instant::now() < deadline() {
        sleep(poll_interval(replicas, pause)).await;
        pause = (pause + Duration::from_millis(1)).min(POLL_INTERVAL_MAX);
    }
}

/// Waits, for a while, until the node serves every group that it leads.
async fn await_checks(replicas: &Replicas) {
    let deadline = Instant::now() + READY_WAIT_MAX;
    let is_done =
        || replicas.cluster.transport.led().into_iter().all(|group| replicas.may_serve(group));
    while !is_done() && Instant::now() < deadline {
        sleep(poll_interval(replicas, Duration::from_millis(5))).await;
    }
}

fn poll_interval(replicas: &Replicas, least: Duration) -> Duration {
    least.max(POLL_INTERVAL_PER_PARTITION * replicas.partitions.count() as u32)
}

/// Hands every group that this node leads to another node, stops its tasks, and closes its logs.
pub async fn shut_down(replicas: &Arc<Replicas>) -> Result<(), NodeError> {
    let cluster = &replicas.cluster;
    cluster.transport.leave();
    // Giving a group up is not enough: its election may need this node's vote.
    let lacks_new_leader = |&group: &RaftGroup| {
        cluster
            .transport
            .leader(group)
            .is_none_or(|leader| leader.node == cluster.transport.me().node)
            && replicas.replica(group).is_some_and(|replica| replica.has_successor())
    };
    let handed_over = async {
        let mut groups = BTreeSet::new();
        loop {
            groups.extend(cluster.transport.led());
            groups.retain(lacks_new_leader);
            if groups.is_empty() {
                break;
            }
            sleep(poll_interval(replicas, Duration::from_millis(10))).await;
        }
    };
    if timeout(HAND_OVER_MAX, handed_over).await.is_err() {
        tracing::warn!("some leaders found no successor in time");
    }
    if cluster.live_nodes(&cluster.catalog()).count() > 1 {
        sleep(REDIRECTING).await;
    }
    cluster.tasks.stop().await;
    cluster.clock.save().await;
    let closed = replicas.open_replicas().map(|replica| async move { replica.close(true).await });
    let closed = join_all(closed).await.into_iter().collect::<Result<(), _>>();
    closed.map_err(|error| NodeError::disk(&cluster.config.data_directory, error))
}
