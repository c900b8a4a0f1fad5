//! A task of a node panics.

use esker_tests::{Esker, Minio};
use fastrand::Rng;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{FOREVER, LONG_AGO_MS, Log};
use crate::shim::Shim;

#[tokio::test]
async fn a_panic_ends_the_process_and_another_node_leads() {
    let (minio, rng) = (Minio::start().await, &mut Rng::with_seed(1));
    let shims = [Shim::build().await, Shim::build().await, Shim::build().await];
    let initial_nodes = shims.each_ref().map(|shim| shim.preload(Esker::new().on(&minio)));
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    let mut log = Log::create(&cluster.client(1).await, "events", &[FOREVER]).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    log.fill(rng, LONG_AGO_MS, 8).await;

    shims[leader as usize - 1].cause_a_panic();
    let status = cluster.node(leader).process().wait().await;
    assert_eq!(status.code(), Some(101));
    assert!(cluster.node(leader).log().contains("panicked"));

    log.client = cluster.client(others(leader)[0]).await;
    log.fill(rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
}
