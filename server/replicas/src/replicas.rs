//! Every replica on this node.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_archive::Archive;
use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_partition::{BucketHistory, Partitions, read_history, restart_point_of, seal_history};
use esker_replication::Replica;
use esker_tiering::Error;
use esker_types::{Offset, PartitionId, RaftGroup, Term};
use tokio::time::timeout;

const STORE_WAIT: Duration = Duration::from_secs(3);

pub struct Replicas {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) archive: Option<Arc<Archive>>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) coordinators: Arc<Coordinators>,
}

impl Replicas {
    pub(crate) fn replica(&self, group: RaftGroup) -> Option<Arc<Replica>> {
        match group {
            RaftGroup::Catalog => Some(self.cluster.catalog_group.replica()),
            RaftGroup::Shard(index) => Some(self.coordinators.shard(index)?.replica.clone()),
            RaftGroup::Partition(id) => self.partitions.get(id)?.replica().cloned(),
        }
    }

    /// The shards and partitions that are open. A read-only node's partitions are open without a log.
    pub(crate) fn open_groups(&self) -> Vec<RaftGroup> {
        let shards = self.coordinators.shards().into_iter().map(|it| RaftGroup::Shard(it.index));
        let partitions = self.partitions.all().into_iter().map(|it| RaftGroup::Partition(it.id));
        shards.chain(partitions).collect()
    }

    pub(crate) fn is_open(&self, group: RaftGroup) -> bool {
        match group {
            RaftGroup::Catalog => true,
            RaftGroup::Shard(index) => self.coordinators.shard(index).is_some(),
            RaftGroup::Partition(id) => self.partitions.get(id).is_some(),
        }
    }

    /// The shards and partitions that have a log here.
    pub(crate) fn groups(&self) -> Vec<RaftGroup> {
        let mut groups = self.open_groups();
        groups.retain(|group| self.replica(*group).is_some());
        groups
    }

    /// Every open replica, including the catalog's.
    pub(crate) fn open_replicas(&self) -> impl Iterator<Item = Arc<Replica>> {
        let groups = self.open_groups().into_iter().chain([RaftGroup::Catalog]);
        groups.filter_map(|group| self.replica(group))
    }

    /// Closes a shard or a partition. The catalog is open for as long as the node runs.
    pub(crate) async fn close(&self, group: RaftGroup) {
        let replica = self.replica(group);
        match group {
            RaftGroup::Catalog => return,
            RaftGroup::Shard(index) => self.coordinators.close_shard(index),
            RaftGroup::Partition(id) => self.partitions.close(id),
        }
        if let Some(replica) = replica {
            replica.close(false).await.ok();
        }
    }

    /// Whether this node's replica of `group` would serve as its leader.
    pub(crate) fn may_serve(&self, group: RaftGroup) -> bool {
        match group {
            RaftGroup::Catalog => {
                self.archive.as_ref().is_none_or(|it| it.catalog_check.allows_serving())
            }
            RaftGroup::Shard(index) => {
                self.coordinators.shard(index).is_some_and(|it| it.check.allows_serving())
            }
            RaftGroup::Partition(id) => {
                self.partitions.get(id).is_some_and(|it| it.check.allows_serving())
            }
        }
    }

    /// Whether every replica is known to have all that its group has published.
    pub(crate) fn have_passed_bucket_checks(&self) -> bool {
        self.archive.as_ref().is_none_or(|archive| archive.catalog_check.has_passed())
            && self.coordinators.shards().iter().all(|shard| shard.check.has_passed())
            && self.partitions.all().iter().all(|partition| partition.check.has_passed())
    }

    /// The archive, unless this node only reads another cluster's.
    pub(crate) fn own_archive(&self) -> Option<&Archive> {
        self.archive.as_deref().filter(|_| !self.cluster.config.read_only)
    }

    pub(crate) async fn read_history(&self, id: PartitionId) -> Result<BucketHistory, Error> {
        let Some(archive) = self.own_archive() else { return Ok(BucketHistory::empty(id)) };
        probe(archive).await?;
        read_history(archive, id).await
    }

    /// The term, offset and state with which a partition goes on from `history` alone.
    pub(crate) async fn restart_point(
        &self,
        history: BucketHistory,
    ) -> Result<(Term, Offset, Bytes), Error> {
        let state = match self.own_archive() {
            Some(archive) => seal_history(archive, &self.cluster.host, history).await?,
            None => history.state,
        };
        Ok(restart_point_of(&state, self.cluster.membership.owner))
    }

    /// What `esker doctor` should say while the disk has not been compared with the bucket.
    pub fn unchecked_disk(&self) -> Option<String> {
        let error = self.archive.as_ref()?.listing_error()?;
        let message =
            format!("its disk has not been compared with the store since it started: {error}");
        (!self.have_passed_bucket_checks()).then_some(message)
    }
}

/// Fails soon if the store is down, since other replicas wait to be opened meanwhile. The reads that
/// follow may take as long as their size needs.
pub(crate) async fn probe(archive: &Archive) -> Result<(), Error> {
    let answer = async {
        archive.verified().await;
        archive.bucket().store.check_owner(archive.bucket().owner).await
    };
    let late = |_| Error::Unavailable("the object store does not answer".to_owned());
    timeout(STORE_WAIT, answer).await.map_err(late)?
}
