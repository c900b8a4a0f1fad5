//! Notices a disk that has gone back to an older state, as when a volume's snapshot is put back.
//!
//! | Who knows more | How the node finds out | What it does |
//! |---|---|---|
//! | Its peers | They remember its [`Progress`](esker_replication::Progress) | Each replica asks its peers before it votes, and catches up |
//! | Only the bucket | `check` | It goes on from the bucket's end, or exits |

mod check;
mod record;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use esker_replication::Mesh;
use esker_segment::{Offset, PartitionId, Term};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

pub use check::{BucketCheck, await_checks, check_partition, check_shard, has_passed, may_serve};
use record::{Origin, Record, RecordFiles};

use crate::node::Node;
use crate::{Config, Error, Host};

const INTERVAL: Duration = Duration::from_secs(1);
const LISTINGS_IN_FLIGHT_MAX: usize = 64;
/// An operator makes this file in the data directory, to say that the disk was not rolled back.
const CONSENT: &str = "trust-disk";

pub struct Rollback {
    catalog: BucketCheck,
    /// The `identity` file's origin in this process, if the system tells it.
    origin: Option<Origin>,
    /// The data directory is not a copy, and the machine has not restarted, or else the operator
    /// vouches for the disk. The node may then serve before the store has answered.
    is_trusted: AtomicBool,
    /// Why the last listing failed, until one succeeds.
    store_error: watch::Sender<Option<String>>,
    listings: Semaphore,
    /// Where the partitions that are behind the bucket go on from when they are opened again.
    restarts: Mutex<BTreeMap<PartitionId, (Term, Offset, Bytes)>>,
    files: Mutex<Option<RecordFiles>>,
}

impl Rollback {
    /// Call it before the mesh has any connection. `is_new` says that the disk has no log yet.
    pub fn open(
        config: &Config,
        host: &Host,
        mesh: &Mesh,
        is_new: bool,
    ) -> Result<Rollback, Error> {
        let directory = &config.data_directory;
        let files = RecordFiles::open(host.disk.clone(), directory);
        let files = files.map_err(|error| Error::disk(directory, error))?;
        let origin = host.disk.origin(&directory.join("identity"));
        let origin = origin.map(|(mount, created_ns)| Origin { mount, created_ns });
        let both = origin.as_ref().zip(files.saved.origin.as_ref());
        let is_same = both.is_some_and(|(now, then)| now == then);
        let is_copy = both.is_some_and(|(now, then)| now.created_ns != then.created_ns);

        let mut progress = files.saved.progress.clone();
        progress.is_rolled_back |= is_copy && !is_new && config.peer_listen.is_some();
        mesh.resume_progress(progress);
        Ok(Rollback {
            catalog: BucketCheck::new(true),
            origin,
            is_trusted: AtomicBool::new(is_new || is_same),
            store_error: watch::Sender::new(None),
            listings: Semaphore::new(LISTINGS_IN_FLIGHT_MAX),
            restarts: Mutex::default(),
            files: Mutex::new(Some(files)),
        })
    }

    /// The term, offset and state from which a partition's log has to start again, if it has to.
    pub fn take_restart(&self, id: PartitionId) -> Option<(Term, Offset, Bytes)> {
        self.restarts.lock().remove(&id)
    }
}

/// Starts the catalog's check, and the saving of progress. Call it before anything is proposed.
pub fn start(node: &Arc<Node>, is_new: bool) {
    check::start(node);
    if let Some(files) = node.rollback.files.lock().take() {
        node.spawn(keep_record(node.clone(), files, is_new));
    }
}

/// What `esker doctor` should say while the disk has not been compared with the bucket.
pub fn trouble(node: &Node) -> Option<String> {
    let error = node.rollback.store_error.borrow().clone()?;
    let message =
        format!("its disk has not been compared with the store since it started: {error}");
    (!check::have_all_passed(node)).then_some(message)
}

fn is_trusted(node: &Node) -> bool {
    node.rollback.is_trusted.load(Relaxed) && !node.mesh.is_rolled_back()
}

async fn keep_record(node: Arc<Node>, mut files: RecordFiles, is_new: bool) {
    let (mut syncs_before, mut was_rolled_back) = (node.journal.syncs(), false);
    loop {
        take_consent(&node);
        let is_rolled_back = node.mesh.is_rolled_back();
        if is_rolled_back && !was_rolled_back {
            tracing::warn!(
                "this node's disk is a copy, or is older than its peers remember: each replica \
                 takes part again once all the other replicas of its log have answered"
            );
        }
        was_rolled_back = is_rolled_back;
        if is_rolled_back && has_caught_up(&node).await {
            node.mesh.end_rollback();
            tracing::info!("every replica has caught up with its peers");
        }

        let syncs = node.journal.syncs();
        let progress = node.mesh.advance_progress(syncs != syncs_before);
        syncs_before = syncs;
        let mut record = Record { origin: files.saved.origin.clone(), progress };
        if record.origin != node.rollback.origin && (is_new || is_up_to_date(&node)) {
            record.origin.clone_from(&node.rollback.origin);
        }
        if record != files.saved {
            let mut saving = files.clone();
            match esker_host::spawn_blocking(move || saving.save(record).map(|()| saving)).await {
                Ok(Ok(saved)) => {
                    files = saved;
                    node.mesh.progress_saved(&files.saved.progress);
                }
                // The logs report a disk that is full or failing.
                _ => tracing::debug!("the node's progress was not saved"),
            }
        }
        sleep(INTERVAL).await;
    }
}

/// Consent is for one start, so the file is removed.
fn take_consent(node: &Node) {
    let is_waiting = node.mesh.is_rolled_back() || (!is_trusted(node) && trouble(node).is_some());
    if is_waiting && node.host.disk.remove(&node.config.data_directory.join(CONSENT)).is_ok() {
        tracing::warn!("going on as if this node's disk was not rolled back");
        node.rollback.is_trusted.store(true, Relaxed);
        node.mesh.end_rollback();
    }
}

/// Whether every replica durably holds all that it may have forgotten.
async fn has_caught_up(node: &Node) -> bool {
    let replicas: Vec<_> = node.open_replicas().collect();
    if node.replicas.version().is_none() || replicas.iter().any(|it| it.is_behind_peers()) {
        return false;
    }
    join_all(replicas.iter().map(|replica| replica.sync())).await.iter().all(Result::is_ok)
}

/// Whether neither the peers nor the bucket know of anything that this disk has forgotten.
fn is_up_to_date(node: &Node) -> bool {
    node.replicas.version().is_some()
        && !node.mesh.is_rolled_back()
        && node.archive.as_ref().is_none_or(|archive| archive.is_verified())
        && check::have_all_passed(node)
}
