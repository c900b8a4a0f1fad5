//! The file in which a restore leaves what it has read, for the node's next start.

use std::io;
use std::sync::Arc;

use esker_cluster::{ClusterConfig, ClusterMembership, Host, NodeError};
use esker_coordination::ShardSnapshot;
use esker_coordinator::CoordinatorState;
use esker_metadata::catalog::{self, Catalog, Identity};
use esker_partition::{PartitionSnapshot, restart_point_of};
use esker_tiering::Owner;
use esker_types::NodeOption::ObjectStore;
use esker_types::envelope::{Format, pack};
use esker_types::{NodeId, Offset, PartitionId, RaftGroup, Term};
use serde::{Deserialize, Serialize};

use crate::placement::{Origins, place_all};
use crate::replicas::Replicas;

pub const FORMAT: Format = Format { magic: *b"ESIN", version: 1 };

pub const FILE_NAME: &str = "inheritance";

#[derive(Serialize, Deserialize)]
pub struct RestoreState {
    pub owner: Owner,
    pub(crate) catalog: Catalog,
    #[serde(rename = "ledgers")]
    pub(crate) shards: Vec<CoordinatorState>,
    pub(crate) partitions: Vec<(PartitionId, PartitionSnapshot)>,
}

impl RestoreState {
    /// Reads what a restore has left, if anything.
    pub async fn load(
        config: &ClusterConfig,
        host: &Host,
        membership: Option<ClusterMembership>,
    ) -> Result<Option<RestoreState>, NodeError> {
        let path = config.data_directory.join(FILE_NAME);
        let bytes = match host.disk.open(&path).and_then(|file| file.map(0..file.size_bytes())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| NodeError::disk(&config.data_directory, error))?,
        };
        let (restore_state, _) = FORMAT.decode::<RestoreState>(&bytes).map_err(|error| {
            NodeError(format!(
                "{} is unreadable ({error}): run `esker restore` again",
                path.display()
            ))
        })?;
        let store = config.store.as_ref().filter(|_| !config.read_only);
        let store = store
            .ok_or_else(|| NodeError(format!("a restored node must write to its {ObjectStore}")))?;
        if membership.is_some() {
            return Ok(Some(restore_state));
        }
        match store.owner().await? {
            Some(owner) if owner == restore_state.owner => Ok(Some(restore_state)),
            // Where the restore was run for each node, the last one founds and the others join.
            Some(owner)
                if owner.cluster == restore_state.owner.cluster && !config.seeds.is_empty() =>
            {
                host.disk
                    .remove(&path)
                    .map(|()| None)
                    .map_err(|error| NodeError::disk(&config.data_directory, error))
            }
            _ => Err(NodeError(format!(
                "{store} is not held by this restore: name the store that it was made from with \
                 {ObjectStore}, or run `esker restore` again"
            ))),
        }
    }

    /// About when the last published record was appended, if there is any.
    pub fn last_append_ms(&self) -> Option<i64> {
        let times_ms = self.partitions.iter().filter_map(|(_, snapshot)| {
            // The first release stored no append times.
            let uploaded_ms =
                snapshot.root.entries().last().map(|entry| entry.retention_timestamp_ms);
            snapshot.append_times.last_ms().or(uploaded_ms)
        });
        times_ms.max()
    }

    pub fn catalog(&self, id: NodeId, registration: &catalog::Node) -> Catalog {
        let Owner { cluster, generation, .. } = self.owner;
        self.catalog.restored(
            Identity { cluster, generation, has_store: true },
            id,
            registration.clone(),
        )
    }

    /// Founds every log. It is safe to repeat, until the file has gone.
    pub(crate) async fn found_logs(self, replicas: &Arc<Replicas>) -> Result<(), NodeError> {
        let mut origins = Origins::new();
        for (index, coordinator) in (0..).zip(self.shards) {
            let state = ShardSnapshot { version: 1, coordinator };
            origins.insert(RaftGroup::Shard(index), (Term(1), Offset(0), pack(&state).into()));
        }
        for (id, state) in self.partitions {
            origins.insert(RaftGroup::Partition(id), restart_point_of(&state, self.owner));
        }
        let (directory, disk) =
            (&replicas.cluster.config.data_directory, &replicas.cluster.host.disk);
        let failures =
            place_all(replicas, &replicas.cluster.catalog(), origins.keys().copied(), &origins)
                .await;
        let settled = match failures.into_iter().next() {
            Some((_, error)) => Err(error),
            None => disk
                .remove(&directory.join(FILE_NAME))
                .and_then(|()| disk.sync_directory(directory)),
        };
        settled.map_err(|error| NodeError::disk(directory, error))
    }
}
