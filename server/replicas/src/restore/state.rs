//! The file in which a restore leaves what it has read, for the node's next start.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use esker_archive::write_catalog;
use esker_cluster::{ClusterConfig, ClusterMembership, Host, NodeError, RESTORE_FILE};
use esker_coordination::ShardSnapshot;
use esker_coordinator::CoordinatorState;
use esker_host::disk::File;
use esker_log::Journal;
use esker_metadata::catalog::{self, Catalog, Identity};
use esker_partition::{PartitionSnapshot, restart_point_of};
use esker_replication::StoppedLog;
use esker_tiering::{Bucket, Error, Owner};
use esker_types::NodeOption::ObjectStore;
use esker_types::envelope::{Format, pack};
use esker_types::{NodeId, Offset, PartitionId, RaftGroup, Term};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::placement::{Origins, place_all};
use crate::replicas::Replicas;

pub const FORMAT: Format = Format { magic: *b"ESIN", version: 1 };

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct RestoreState {
    pub owner: Owner,
    pub(crate) catalog: Catalog,
    #[serde(rename = "ledgers")]
    pub(crate) shards: Vec<CoordinatorState>,
    pub(crate) partitions: Vec<(PartitionId, PartitionSnapshot)>,
    /// The partitions whose logs have been copied from a surviving disk.
    #[serde(default)]
    pub(crate) copied_logs: Vec<PartitionId>,
    #[serde(default)]
    pub(crate) lacks_store: bool,
    /// The catalog came from a disk. It may have topics that the bucket's lacks, and another restore
    /// would need them for the transactions in any root or shard that this cluster publishes.
    #[serde(default)]
    pub(crate) publishes_catalog_first: bool,
}

/// Waits for as long as the store is down.
async fn publish_catalog(bucket: &Bucket, catalog: &Catalog) -> Result<(), Error> {
    loop {
        match write_catalog(bucket, catalog).await {
            Err(Error::Unavailable(reason)) => {
                tracing::warn!("the restored node waits to publish its catalog: {reason}");
            }
            outcome => return outcome,
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Removes the logs that a restore has copied into `directory`.
fn remove_copied_logs(host: &Host, directory: &Path) -> io::Result<()> {
    let names = host.disk.list(&directory.join("logs")).unwrap_or_default();
    if names.is_empty() {
        return Ok(());
    }
    let Host { disk, clock, random, .. } = host.clone();
    Journal::open(disk, clock, random, directory)?.remove_logs(Path::new("logs"), &names, |_| false)
}

impl RestoreState {
    /// Removes what an earlier restore has left, and makes the file, empty. It shows from then on that
    /// any logs in the directory are a restore's.
    pub(crate) fn begin_file(host: &Host, directory: &Path) -> io::Result<Arc<dyn File>> {
        remove_copied_logs(host, directory)?;
        host.disk.remove(&directory.join(RESTORE_FILE)).ok();
        let file = host.disk.create(&directory.join(RESTORE_FILE))?;
        host.disk.sync_directory(directory).map(|()| file)
    }

    /// Reads what a restore has left, if anything.
    pub async fn load(
        config: &ClusterConfig,
        host: &Host,
        membership: Option<ClusterMembership>,
    ) -> Result<Option<RestoreState>, NodeError> {
        let path = config.data_directory.join(RESTORE_FILE);
        // If the restore's sync has failed, only the page cache has the file. So it is written again.
        let read = host.disk.open(&path).and_then(|file| {
            let bytes = file.map(0..file.size_bytes())?.to_vec();
            file.write_at(&mut [io::IoSlice::new(&bytes)], 0)?;
            file.sync().map(|()| bytes)
        });
        let bytes = match read {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| NodeError::disk(&config.data_directory, error))?,
        };
        let restore_state = FORMAT.decode_long::<RestoreState>(&bytes).map_err(|error| {
            NodeError(format!(
                "{} is unreadable ({error}): run `esker restore` again",
                path.display()
            ))
        })?;
        if restore_state.lacks_store && !config.read_only {
            return Ok(Some(restore_state));
        }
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
                remove_copied_logs(host, &config.data_directory)
                    .and_then(|()| host.disk.remove(&path))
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

    /// The cluster that the node founds.
    pub fn membership(&self) -> ClusterMembership {
        ClusterMembership { owner: self.owner, is_founder: true, has_store: !self.lacks_store }
    }

    pub fn catalog(&self, id: NodeId, registration: &catalog::Node) -> Catalog {
        let Owner { cluster, generation, .. } = self.owner;
        self.catalog.restored(
            Identity { cluster, generation, has_store: !self.lacks_store },
            id,
            registration.clone(),
        )
    }

    /// Founds every log. It is safe to repeat, until the file has gone.
    pub(crate) async fn found_logs(self, replicas: &Arc<Replicas>) -> Result<(), NodeError> {
        if self.publishes_catalog_first
            && let Some(archive) = replicas.own_archive()
        {
            publish_catalog(archive.bucket(), &replicas.cluster.catalog()).await?;
        }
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
        for id in self.copied_logs {
            let (group, cluster) = (RaftGroup::Partition(id), &replicas.cluster);
            let restart = async {
                let (term, _, state) = origins.get(&group).ok_or(io::ErrorKind::InvalidData)?;
                let log = StoppedLog::open(&cluster.journal, group)?;
                if log.checkpoint_term() < *term {
                    log.restart_alone(cluster.transport.me(), *term, state.clone()).await?;
                }
                Ok(())
            };
            restart.await.map_err(|error| NodeError::disk(directory, error))?;
        }
        let failures =
            place_all(replicas, &replicas.cluster.catalog(), origins.keys().copied(), &origins)
                .await;
        let settled = match failures.into_iter().next() {
            Some((_, error)) => Err(error),
            None => disk
                .remove(&directory.join(RESTORE_FILE))
                .and_then(|()| disk.sync_directory(directory)),
        };
        settled.map_err(|error| NodeError::disk(directory, error))
    }
}
