//! Heartbeats, by which `esker restore` learns that a cluster is still running.
//!
//! Each node overwrites one object of its own, an `ESKH` envelope around eight random bytes. A
//! watcher only asks whether an object changes while it waits on its own monotonic clock. It
//! compares no timestamps, so no wall clock can make a running cluster look stopped.

use std::collections::BTreeSet;
use std::time::Duration;

use esker_host::Random;
use esker_types::NodeId;
use esker_types::envelope::Format;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use tokio::time::{Instant, sleep, timeout};

use crate::error::Result;
use crate::store::REPORTED_KEYS_MAX;
use crate::{Bucket, Error, keys};

const FORMAT: Format = Format { magic: *b"ESKH", version: 1 };
const INTERVAL: Duration = Duration::from_secs(5);
/// A write that hangs is abandoned early enough for the next write to finish within [`SILENCE`].
const WRITE_TIME_MAX: Duration = Duration::from_secs(8);
/// A cluster counts as stopped once nothing has changed for this long.
const SILENCE: Duration = Duration::from_secs(20);
const WATCH_TIME_MAX: Duration = Duration::from_secs(29);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

impl Bucket {
    /// Writes the node's heartbeat at once, and then every few seconds. It never returns.
    pub async fn send_heartbeats(&self, node: NodeId, random: &Random) {
        let key = keys::heartbeat(self.owner, node);
        let folder = keys::heartbeats(self.owner.cluster);
        self.store.clear_staging(&folder, |staged| *staged == key).await.ok();
        loop {
            let mut bytes = Vec::new();
            FORMAT.wrap(&[&random.u64().to_be_bytes()], &mut bytes);
            let write = timeout(WRITE_TIME_MAX, self.store.put(&key, bytes.into()));
            // The uploaders report an outage, and the store's counters show each failure.
            let (_written, ()) = tokio::join!(write, sleep(INTERVAL));
        }
    }

    /// Watches the heartbeats and the cluster-state documents, and writes nothing. Describes the
    /// first change, or returns `None` if the cluster has been silent for 20 seconds. If the store
    /// is too slow to tell within 30 seconds, that is an error.
    pub async fn watch_for_activity(&self) -> Result<Option<String>> {
        let watch = async {
            let before = self.list_activity().await?;
            let silent_at = Instant::now() + SILENCE;
            loop {
                sleep(WATCH_INTERVAL).await;
                let is_last = Instant::now() >= silent_at;
                let now = self.list_activity().await?;
                if let Some((key, _)) = now.difference(&before).next() {
                    return Ok(Some(match keys::parse_heartbeat(self.owner.cluster, key) {
                        Some((_, node)) => format!("node {node} has just written its heartbeat"),
                        None => format!("{key} has just been published"),
                    }));
                }
                if is_last {
                    return Ok(None);
                }
            }
        };
        timeout(WATCH_TIME_MAX, watch).await.unwrap_or_else(|_| Err(self.too_slow_error()))
    }

    /// Watches for long enough to see two heartbeats, and returns the first of `nodes` that writes one.
    pub async fn find_running_node(&self, nodes: &[NodeId]) -> Result<Option<NodeId>> {
        let watch = async {
            let before = self.list_activity().await?;
            sleep(2 * INTERVAL).await;
            let now = self.list_activity().await?;
            let written = now.difference(&before);
            let mut writers =
                written.filter_map(|it| keys::parse_heartbeat(self.owner.cluster, &it.0));
            Ok(writers.find(|(_, node)| nodes.contains(node)).map(|(_, node)| node))
        };
        timeout(WATCH_TIME_MAX, watch).await.unwrap_or_else(|_| Err(self.too_slow_error()))
    }

    fn too_slow_error(&self) -> Error {
        Error::Unavailable(format!(
            "{} answers too slowly to tell whether its cluster is running: check the store and the \
             network to it",
            self.store
        ))
    }

    /// Each object's key, with a tag that changes when it is written. Tries again in an outage.
    async fn list_activity(&self) -> Result<BTreeSet<(Path, String)>> {
        let cluster = self.owner.cluster;
        loop {
            let heartbeats = self.store.list(&keys::heartbeats(cluster));
            let listed = heartbeats.chain(self.store.list(&keys::states(cluster)));
            let tagged = listed.take(REPORTED_KEYS_MAX).map_ok(|object| {
                let tag = object.e_tag.unwrap_or_else(|| object.last_modified.to_string());
                (object.location, tag)
            });
            match tagged.try_collect().await {
                Err(Error::Unavailable(_)) => sleep(WATCH_INTERVAL).await,
                outcome => return outcome,
            }
        }
    }
}
