//! Keeps comparing the node's clock with its peers' and the store's.

use std::sync::Arc;
use std::time::Duration;

use esker_tiering::Store;
use tokio::time::{sleep, timeout};

use crate::clock::{SKEW_WARNING_MS, describe_skew};
use crate::cluster::Cluster;

const COMPARE_INTERVAL: Duration = Duration::from_secs(1);

const SAVE_INTERVAL: Duration = Duration::from_secs(10);

/// Compares the clocks once, and then keeps doing so in the background.
pub async fn start_clock_checks(cluster: &Arc<Cluster>) {
    compare(cluster);
    cluster.clock.save().await;
    cluster.tasks.spawn(keep_comparing(cluster.clone()));
    let clock = cluster.clock.clone();
    cluster.tasks.spawn(async move {
        loop {
            sleep(SAVE_INTERVAL).await;
            clock.save().await;
        }
    });
}

async fn keep_comparing(cluster: Arc<Cluster>) {
    let (mut peers, mut has_warned) = (cluster.transport.watch(), false);
    loop {
        compare(&cluster);
        let skew_ms = cluster.clock.skew_ms();
        // A lone node finds a step after every stop, which is no reason for a warning in its log.
        let disagrees =
            skew_ms.unsigned_abs() > SKEW_WARNING_MS && cluster.clock.other_clocks() > 0;
        if disagrees && !has_warned {
            tracing::warn!(
                "this machine's clock is {} its peers' or the store's: set the wrong one",
                describe_skew(skew_ms)
            );
        }
        has_warned = disagrees;
        // A peer that has just connected may give this node the lead, so its clock counts at once.
        timeout(COMPARE_INTERVAL, peers.changed()).await.ok();
    }
}

fn compare(cluster: &Cluster) {
    let mut others_ms = cluster.transport.peer_times_ms();
    others_ms.extend(cluster.config.store.as_ref().and_then(Store::time_ms));
    let is_only_node = cluster.catalog().nodes.keys().eq([&cluster.id()]);
    cluster.clock.compare(&others_ms, is_only_node);
}
