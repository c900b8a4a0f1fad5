//! The shards that this node holds, and what their coordinators share.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use esker_api_types::queue::Status;
use esker_archive::Archive;
use esker_cluster::Cluster;
use esker_partition::Partitions;
use esker_security::Security;
use esker_types::PartitionId;
use parking_lot::{Mutex, RwLock};

use crate::push_allow::Destination;
use crate::shard::Shard;

#[derive(Clone)]
pub struct CoordinatorConfig {
    pub group_initial_rebalance_delay: Duration,
    /// The limit for the whole cluster. Each shard takes its share.
    pub groups_max: usize,
    pub group_members_max: usize,
    /// The destinations that webhooks may have.
    pub push_allow: Vec<Destination>,
}

pub struct Coordinators {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) archive: Option<Arc<Archive>>,
    pub(crate) security: Arc<Security>,
    pub config: CoordinatorConfig,
    pub(crate) shards: RwLock<BTreeMap<u16, Arc<Shard>>>,
    /// The queues of each shard that this node leads, as they were a few seconds ago.
    pub queue_statuses: Mutex<BTreeMap<u16, Vec<Status>>>,
    /// A cache of the timestamp of the first record from an offset on.
    pub(crate) first_timestamps: Mutex<BTreeMap<(PartitionId, i64), i64>>,
    /// What is left of this node's block of producer ids.
    pub(crate) producer_ids: tokio::sync::Mutex<Range<i64>>,
}

impl Coordinators {
    pub fn shard(&self, index: u16) -> Option<Arc<Shard>> {
        self.shards.read().get(&index).cloned()
    }

    pub fn led_shard(&self, index: u16) -> Option<Arc<Shard>> {
        self.shard(index).filter(|shard| shard.replica.leading().is_some())
    }

    pub fn shards(&self) -> Vec<Arc<Shard>> {
        self.shards.read().values().cloned().collect()
    }

    /// Ends the shard's background work. The caller closes its replica.
    pub fn close_shard(&self, index: u16) {
        if let Some(shard) = self.shards.write().remove(&index) {
            shard.closed.cancel();
        }
    }
}
