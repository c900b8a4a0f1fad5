//! All partitions that this node holds.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use esker_cluster::{Cluster, TopicRef};
use esker_metadata::catalog::Catalog;
use esker_replication::{DamagedReplica, InitialState, TargetMembership};
use esker_types::{PartitionId, RaftGroup, Term};
use futures::FutureExt;
use kafka_protocol::ResponseError;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::activity::{ActiveLists, Loop};
use crate::origin::EPOCH_LEAP;
use crate::partition::{Partition, PartitionSettings, Source};
use crate::resources::Resources;
use crate::rounds::Rounds;
use crate::{read_only, tier};

pub struct Partitions {
    pub resources: Arc<Resources>,
    open: RwLock<BTreeMap<PartitionId, Arc<Partition>>>,
    active: Arc<ActiveLists>,
    pub(crate) rounds: Mutex<Rounds>,
    pub(crate) started: Instant,
}

impl Partitions {
    pub(crate) fn new(resources: Resources) -> Partitions {
        Partitions {
            resources: Arc::new(resources),
            open: RwLock::default(),
            active: Arc::default(),
            rounds: Mutex::default(),
            started: Instant::now(),
        }
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.resources.cluster
    }

    pub fn get(&self, id: PartitionId) -> Option<Arc<Partition>> {
        self.open.read().get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Partition>> {
        self.open.read().values().cloned().collect()
    }

    /// The partitions that have changed since the last call for `visitor`, or that it was to
    /// [revisit](Partition::revisit).
    pub fn take_active(&self, visitor: Loop) -> Vec<Arc<Partition>> {
        let active =
            Vec::from_iter(self.active.take(visitor).into_iter().filter_map(|id| self.get(id)));
        active.iter().for_each(|partition| partition.state.activity.clear(visitor));
        active
    }

    pub fn count(&self) -> usize {
        self.open.read().len()
    }

    /// This node's replica of the partition that a request names.
    pub fn look_up(
        &self,
        catalog: &Catalog,
        topic: TopicRef,
        index: i32,
    ) -> Result<Arc<Partition>, ResponseError> {
        let id = self.cluster().partition_id(catalog, topic, index)?;
        self.get(id).ok_or(ResponseError::NotLeaderOrFollower)
    }

    /// The partition, if this node may answer as its leader.
    pub(crate) fn led(&self, id: PartitionId) -> Result<Arc<Partition>, ResponseError> {
        let partition = self.get(id).ok_or(ResponseError::NotLeaderOrFollower)?;
        partition.check_leader(-1)?;
        Ok(partition)
    }

    /// Opens this node's replica, and starts its background work.
    pub async fn open(
        &self,
        id: PartitionId,
        settings: PartitionSettings,
        target: TargetMembership,
        initial_state: InitialState,
    ) -> io::Result<()> {
        let cluster = self.cluster();
        let restart = self.resources.pending_restarts.lock().remove(&id);
        if let Some((term, end, snapshot)) = restart {
            let old = DamagedReplica::open(
                &cluster.transport,
                &cluster.journal,
                RaftGroup::Partition(id),
            )?;
            let term = term.max(Term(old.term().0 + EPOCH_LEAP));
            old.restart_empty(term, end, snapshot).await?;
        }
        let partition =
            Partition::open(&self.resources, id, settings, target, initial_state).await?;
        let owned = partition.clone();
        let work = partition.closed.clone().run_until_cancelled_owned(async move {
            match owned.source {
                Source::Log(_) => tier::run(owned).await,
                Source::Bucket(_) => read_only::run(owned).await,
            }
        });
        cluster.tasks.spawn_in_background(work.map(drop));
        self.open.write().insert(id, partition.clone());
        self.rounds.lock().add(id);
        partition.state.activity.attach(id, &self.active);
        Ok(())
    }

    /// Ends the partition's background work. The caller closes its replica.
    pub fn close(&self, id: PartitionId) {
        let removed = self.open.write().remove(&id);
        if let Some(partition) = removed {
            partition.close();
            self.rounds.lock().remove(id);
            self.active.remove(id);
            let is_purged = self.cluster().catalog().placed_topic(id.topic).is_none();
            self.resources.has_purged.fetch_or(is_purged, Relaxed);
        }
    }

    /// The first measurement, which must come before the node opens the logs that it finds. Those count
    /// by their files meanwhile, or a full node would take records until it had opened them all.
    pub async fn measure_space_at_start(&self) -> io::Result<()> {
        let mut unopened = BTreeMap::new();
        if self.resources.config.disk_limit_bytes.is_some() {
            let resources = self.resources.clone();
            unopened = esker_host::spawn_blocking(move || sizes_on_disk(&resources)).await?;
            unopened.retain(|id, _| self.get(*id).is_none());
        }
        let open_bytes: u64 = self.all().iter().map(|it| it.local_bytes()).sum();
        let unopened_bytes: u64 = unopened.values().sum();
        self.rounds.lock().set_unopened(unopened);
        self.measure_space(open_bytes + unopened_bytes);
        Ok(())
    }

    /// Measures the room that is left on the disk. `used_bytes` is what the partitions hold.
    pub(crate) fn measure_space(&self, used_bytes: u64) {
        let Resources { cluster, config, space, compaction, .. } = &*self.resources;
        space.measure(cluster, config.disk_limit_bytes, used_bytes + compaction.file_bytes());
        compaction.set_room(space.room_bytes());
        // The partitions that keep keys may be idle, and get no turn before the disk is full.
        if compaction.is_over_limit() {
            self.all().iter().for_each(|partition| partition.drop_key_index());
        }
    }
}

/// What each partition's segment files and copies of fragments take. A log that can't be measured is
/// left for its opening to report.
fn sizes_on_disk(resources: &Resources) -> BTreeMap<PartitionId, u64> {
    let cluster = &resources.cluster;
    let names = cluster.host.disk.list(&cluster.config.data_directory.join("logs"));
    let with_size = |id: PartitionId| {
        let log_bytes = cluster.journal.segment_file_bytes(&RaftGroup::Partition(id).directory());
        let copied_bytes = resources.copies().map_or(0, |copies| copies.size_bytes(id));
        (id, log_bytes.unwrap_or(0) + copied_bytes)
    };
    let ids = names.unwrap_or_default().into_iter().filter_map(|name| PartitionId::parse(&name));
    ids.map(with_size).collect()
}
