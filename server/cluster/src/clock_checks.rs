//! Keeps comparing the node's clock with its peers' and the store's.

use std::sync::Arc;
use std::time::Duration;

use esker_tiering::Store;
use tokio::time::{sleep, timeout};

use crate::clock::estimate::STEP_MS_MAX;
use crate::clock::{SKEW_WARNING_MS, TRUST_CLOCK_FILE, describe_skew};
use crate::cluster::Cluster;

const COMPARE_INTERVAL: Duration = Duration::from_secs(1);

const SAVE_INTERVAL: Duration = Duration::from_secs(10);

/// Compares the clocks once, and then keeps doing so in the background.
pub async fn start_clock_checks(cluster: &Arc<Cluster>) {
    apply_trust_file(cluster).await;
    compare(cluster);
    cluster.clock.save().await;
    cluster.tasks.spawn(keep_comparing(cluster.clone()));
    cluster.tasks.spawn(keep_saving(cluster.clone()));
}

async fn keep_saving(cluster: Arc<Cluster>) {
    let mut has_warned = false;
    loop {
        sleep(SAVE_INTERVAL).await;
        apply_trust_file(&cluster).await;
        cluster.clock.save().await;
        // By now, any peers and the store have had time to tell their time.
        let skew_ms = cluster.clock.skew_ms();
        let needs_operator =
            skew_ms.unsigned_abs() > STEP_MS_MAX && cluster.clock.other_clocks() == 0;
        if needs_operator && !has_warned {
            tracing::warn!(
                "this machine's clock is {} the time that the node has counted, and there is no \
                 other clock to ask, so it expires by the earlier time and stamps by the later. If \
                 the clock is right, make the file {}",
                describe_skew(skew_ms),
                cluster.config.data_directory.join(TRUST_CLOCK_FILE).display()
            );
        }
        has_warned = needs_operator;
    }
}

/// Acts on the operator's [`TRUST_CLOCK_FILE`]. The file vouches only for the present time, so it is
/// removed.
async fn apply_trust_file(cluster: &Cluster) {
    let path = cluster.config.data_directory.join(TRUST_CLOCK_FILE);
    let disk = cluster.host.disk.clone();
    if let Ok(Ok(())) = esker_host::spawn_blocking(move || disk.remove(&path)).await {
        tracing::warn!("going on as if this machine's clock is right");
        cluster.clock.trust_own();
        compare(cluster);
    }
}

async fn keep_comparing(cluster: Arc<Cluster>) {
    let (mut peers, mut has_warned) = (cluster.transport.watch(), false);
    loop {
        compare(&cluster);
        let skew_ms = cluster.clock.skew_ms();
        // A lone node finds a step after every reboot, which is no reason for a warning in its log.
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
