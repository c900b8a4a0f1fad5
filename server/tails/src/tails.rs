//! What the writer, the collector and the tracking of commits share, and the pace at which they run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_archive::Archive;
use esker_cluster::{Cluster, PeerCall};
use esker_coordination::Coordinators;
use esker_host::rig::scaled;
use esker_partition::Partitions;
use esker_tiering::TailName;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::coverage::Uncovered;
use crate::{collector, commits, coverage, writer};

/// The pace of a cluster that uploads no tails, which still has pending commits to forget.
const INTERVAL_WITHOUT_TAILS: Duration = Duration::from_secs(3);
/// The pace while an operator waits for a flush.
const HURRIED_INTERVAL: Duration = Duration::from_millis(50);
const HURRY_TIME: Duration = Duration::from_secs(1);

pub struct Tails {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) archive: Option<Arc<Archive>>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) coordinators: Arc<Coordinators>,
    /// The objects that this node is to delete.
    pub(crate) objects: Mutex<BTreeMap<TailName, Uncovered>>,
    hurried_until: watch::Sender<Instant>,
}

/// Asks a node to run its rounds without their pauses for a moment.
#[derive(Serialize, Deserialize)]
struct Hurry;

impl PeerCall for Hurry {
    const NAME: &str = "hurry-tails";
    type Response = ();
}

impl Tails {
    /// Registers the peer calls. Nothing runs yet.
    pub fn new(
        cluster: Arc<Cluster>,
        archive: Option<Arc<Archive>>,
        partitions: Arc<Partitions>,
        coordinators: Arc<Coordinators>,
    ) -> Arc<Tails> {
        let (objects, hurried_until) = (Mutex::default(), watch::Sender::new(Instant::now()));
        let tails =
            Arc::new(Tails { cluster, archive, partitions, coordinators, objects, hurried_until });
        tails.cluster.peers.register(&tails, |tails, Hurry| async move {
            tails.hurried_until.send_replace(Instant::now() + HURRY_TIME);
        });
        commits::register_calls(&tails);
        coverage::register_calls(&tails);
        tails
    }

    /// Starts the background work. The catalog must be current.
    pub fn start(self: &Arc<Self>) {
        if self.cluster.config.read_only {
            return;
        }
        let tasks = &self.cluster.tasks;
        tasks.spawn_in_background(commits::run(self.clone()));
        if let Some(archive) = &self.archive {
            tasks.spawn_in_background(writer::run(self.clone(), archive.clone()));
            tasks.spawn_in_background(collector::run(self.clone(), archive.clone()));
        }
    }

    /// Runs `flush`. For as long as markers are held back here, all nodes hurry to release them.
    pub async fn hurrying<T>(&self, flush: impl Future<Output = T>) -> T {
        let hurry = async {
            loop {
                let holds_markers = self.partitions.all().iter().any(|partition| {
                    let bounds = partition.state.bounds();
                    partition.leading().is_some()
                        && bounds.last_commit_marker >= Some(bounds.root.end_offset())
                });
                let catalog = self.cluster.catalog();
                let nodes = self.cluster.live_nodes(&catalog).filter(|_| holds_markers);
                let calls = Vec::from_iter(nodes.map(|(id, _)| self.cluster.peers.call(id, Hurry)));
                let _ =
                    tokio::join!(timeout(HURRY_TIME / 2, join_all(calls)), sleep(HURRY_TIME / 2));
            }
        };
        tokio::select! {
            biased;
            outcome = flush => outcome,
            never = hurry => never,
        }
    }

    /// The time between two tail objects.
    pub(crate) fn interval(&self) -> Duration {
        let interval = self.cluster.catalog().tail_interval().unwrap_or(INTERVAL_WITHOUT_TAILS);
        scaled(interval, interval / 10)
    }

    /// Waits until `1 / parts` of an interval has passed since `began`, or only for a moment if this
    /// node is asked to hurry.
    pub(crate) async fn pause(&self, began: Instant, parts: u32) {
        let due = async {
            // A change of the interval takes effect at once.
            let mut catalogs = self.cluster.catalog_group.watch();
            while timeout_at(began + self.interval() / parts, catalogs.changed()).await.is_ok() {}
        };
        let mut hurried_until = self.hurried_until.subscribe();
        let hurried = async {
            hurried_until.wait_for(|until| Instant::now() < *until).await.ok();
            sleep(HURRIED_INTERVAL).await;
        };
        tokio::select! {
            biased;
            () = due => {}
            () = hurried => {}
        }
    }
}
