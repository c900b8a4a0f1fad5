//! Share sessions: the partitions that each Kafka worker fetches from this node.
//!
//! A session ends with the connection that opened it, and its worker's leases here end with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_coordination::queues::request_ids;
use esker_coordination::queues::requests::ask_once;
use esker_coordinator::queues::{QueueOperation, Source};
use esker_partition::Partitions;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;

pub const OPENING: i32 = 0;
pub const CLOSING: i32 = -1;
const SESSIONS_PER_CONNECTION_MAX: usize = 16;
/// The limit on the partitions in all of a node's sessions.
const PARTITIONS_MAX: usize = 2_000_000;

/// A queue and a member.
pub type Key = (String, Arc<str>);

#[derive(Default)]
pub struct ShareSessions(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_key: BTreeMap<Key, ShareSession>,
    partitions: usize,
}

struct ShareSession {
    /// The epoch that the next request must have.
    epoch: i32,
    partitions: BTreeSet<PartitionId>,
    owner: Weak<SessionOwner>,
}

/// The share sessions that a connection has opened.
pub struct SessionOwner {
    sessions: Arc<ShareSessions>,
    cluster: Arc<Cluster>,
    partitions: Arc<Partitions>,
    coordinators: Arc<Coordinators>,
    keys: Mutex<BTreeSet<Key>>,
}

impl Table {
    fn remove(&mut self, key: &Key) -> Option<ShareSession> {
        self.by_key.remove(key).inspect(|session| self.partitions -= session.partitions.len())
    }
}

impl SessionOwner {
    pub fn new(
        sessions: Arc<ShareSessions>,
        cluster: Arc<Cluster>,
        partitions: Arc<Partitions>,
        coordinators: Arc<Coordinators>,
    ) -> Arc<SessionOwner> {
        Arc::new(SessionOwner {
            sessions,
            cluster,
            partitions,
            coordinators,
            keys: Mutex::default(),
        })
    }

    /// Checks a request's epoch, and gives the session's partitions after its changes.
    pub fn advance(
        self: &Arc<Self>,
        key: &Key,
        epoch: i32,
        added: &[PartitionId],
        forgotten: &[PartitionId],
    ) -> Result<Vec<PartitionId>, ResponseError> {
        let (table, keys) = (&mut *self.sessions.0.lock(), &mut *self.keys.lock());
        if epoch != CLOSING && table.partitions + added.len() > PARTITIONS_MAX {
            return Err(ResponseError::ShareSessionLimitReached);
        }
        if epoch == OPENING {
            let owner = Arc::downgrade(self);
            keys.retain(|key| table.by_key.get(key).is_some_and(|it| it.owner.ptr_eq(&owner)));
            if keys.len() >= SESSIONS_PER_CONNECTION_MAX && !keys.contains(key) {
                return Err(ResponseError::ShareSessionLimitReached);
            }
            keys.insert(key.clone());
            table.remove(key);
            table
                .by_key
                .insert(key.clone(), ShareSession { epoch, partitions: BTreeSet::new(), owner });
        }
        let session = table.by_key.get_mut(key).ok_or(ResponseError::ShareSessionNotFound)?;
        if epoch == CLOSING {
            return Ok(table.remove(key).into_iter().flat_map(|it| it.partitions).collect());
        }
        if session.epoch != epoch {
            return Err(ResponseError::InvalidShareSessionEpoch);
        }
        session.epoch = epoch.checked_add(1).unwrap_or(1);
        table.partitions -= session.partitions.len();
        session.partitions.extend(added);
        forgotten.iter().for_each(|id| _ = session.partitions.remove(id));
        table.partitions += session.partitions.len();
        Ok(session.partitions.iter().copied().collect())
    }
}

/// Gives back the records that a worker holds in these partitions.
pub async fn abandon(
    cluster: &Cluster,
    coordinators: &Coordinators,
    (queue, worker): Key,
    partitions: Vec<PartitionId>,
) {
    let operation = QueueOperation::Abandon { worker, partitions: Some(partitions) };
    let once = request_ids::new_request(cluster, Source::Worker);
    ask_once(coordinators, &queue, once, operation).await.ok();
}

impl Drop for SessionOwner {
    fn drop(&mut self) {
        let table = &mut *self.sessions.0.lock();
        for key in std::mem::take(self.keys.get_mut()) {
            if table.by_key.get(&key).is_some_and(|it| it.owner.strong_count() == 0)
                && let Some(ShareSession { partitions, .. }) = table.remove(&key)
                // A worker can acknowledge at the next leader the records that this node gave it.
                && !self.cluster.tasks.is_stopping()
            {
                let (cluster, coordinators) = (self.cluster.clone(), self.coordinators.clone());
                let led = partitions
                    .into_iter()
                    .filter(|id| self.partitions.extent_here(*id).is_ok())
                    .collect();
                self.cluster
                    .tasks
                    .spawn(async move { abandon(&cluster, &coordinators, key, led).await });
            }
        }
    }
}
