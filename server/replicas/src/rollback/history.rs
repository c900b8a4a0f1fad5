//! Tells at a start whether the disk is the one that the node last ran on, and keeps the record for
//! the next start.

use std::sync::Arc;
use std::time::Duration;

use esker_archive::TRUST_FILE;
use esker_cluster::{ClusterConfig, Host, NodeError};
use esker_replication::Transport;
use futures::future::join_all;
use tokio::time::sleep;

use crate::replicas::Replicas;
use crate::rollback::record::{DiskProgress, Origin, RecordFiles};

const INTERVAL: Duration = Duration::from_secs(1);

pub struct DiskHistory {
    files: RecordFiles,
    /// The `identity` file's origin in this process, if the system tells it.
    origin: Option<Origin>,
    is_new: bool,
    /// The disk is new, or else it is not a copy and the machine has not restarted.
    pub is_trusted: bool,
}

impl DiskHistory {
    /// Call it before the transport has any connection. `is_new` says that the disk has no log yet.
    pub fn open(
        config: &ClusterConfig,
        host: &Host,
        transport: &Transport,
        is_new: bool,
    ) -> Result<DiskHistory, NodeError> {
        let directory = &config.data_directory;
        let files = RecordFiles::open(host.disk.clone(), directory);
        let files = files.map_err(|error| NodeError::disk(directory, error))?;
        let origin = host.disk.origin(&directory.join("identity"));
        let origin = origin.map(|(mount, created_ns)| Origin { mount, created_ns });
        let both = origin.as_ref().zip(files.saved.origin.as_ref());
        let is_same = both.is_some_and(|(now, then)| now == then);
        let is_copy = both.is_some_and(|(now, then)| now.created_ns != then.created_ns);

        files.resume(transport, is_copy && !is_new && config.takes_peers);
        Ok(DiskHistory { files, origin, is_new, is_trusted: is_new || is_same })
    }
}

pub async fn keep_record(replicas: Arc<Replicas>, history: DiskHistory) {
    let cluster = &replicas.cluster;
    let DiskHistory { mut files, origin, is_new, .. } = history;
    let (mut syncs_before, mut was_rolled_back) = (cluster.journal.syncs(), false);
    loop {
        apply_trust_file(&replicas);
        let is_rolled_back = cluster.transport.is_rolled_back();
        if is_rolled_back && !was_rolled_back {
            tracing::warn!(
                "this node's disk is a copy, or is older than its peers remember: each replica \
                 takes part again once all the other replicas of its log have answered"
            );
        }
        was_rolled_back = is_rolled_back;
        if is_rolled_back && has_caught_up(&replicas).await {
            cluster.transport.end_rollback();
            tracing::info!("every replica has caught up with its peers");
        }

        let syncs = cluster.journal.syncs();
        let progress = cluster.transport.advance_progress(syncs != syncs_before);
        syncs_before = syncs;
        let mut record = DiskProgress { origin: files.saved.origin.clone(), progress };
        if record.origin != origin && (is_new || is_up_to_date(&replicas)) {
            record.origin.clone_from(&origin);
        }
        if record != files.saved {
            let mut saving = files.clone();
            match esker_host::spawn_blocking(move || saving.save(record).map(|()| saving)).await {
                Ok(Ok(saved)) => {
                    files = saved;
                    cluster.transport.progress_saved(&files.saved.progress);
                }
                // The logs report a disk that is full or failing.
                _ => tracing::debug!("the node's progress was not saved"),
            }
        }
        sleep(INTERVAL).await;
    }
}

/// Acts on the operator's [`TRUST_FILE`]. The file counts for only one start, so it is removed.
fn apply_trust_file(replicas: &Replicas) {
    let cluster = &replicas.cluster;
    let is_untrusted = replicas.archive.as_ref().is_some_and(|archive| !archive.is_disk_trusted());
    let is_waiting =
        cluster.transport.is_rolled_back() || (is_untrusted && replicas.unchecked_disk().is_some());
    if is_waiting
        && cluster.host.disk.remove(&cluster.config.data_directory.join(TRUST_FILE)).is_ok()
    {
        tracing::warn!("going on as if this node's disk was not rolled back");
        if let Some(archive) = &replicas.archive {
            archive.trust_disk();
        }
        cluster.transport.end_rollback();
    }
}

/// Whether every replica durably holds all that it may have forgotten.
async fn has_caught_up(replicas: &Replicas) -> bool {
    let open: Vec<_> = replicas.open_replicas().collect();
    if replicas.cluster.placed_version().is_none() || open.iter().any(|it| it.is_behind_peers()) {
        return false;
    }
    join_all(open.iter().map(|replica| replica.sync())).await.iter().all(Result::is_ok)
}

/// Whether neither the peers nor the bucket know of anything that this disk has forgotten.
fn is_up_to_date(replicas: &Replicas) -> bool {
    replicas.cluster.placed_version().is_some()
        && !replicas.cluster.transport.is_rolled_back()
        && replicas.archive.as_ref().is_none_or(|archive| archive.is_verified())
        && replicas.have_passed_bucket_checks()
}
