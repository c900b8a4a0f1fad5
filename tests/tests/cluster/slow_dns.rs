//! Nodes know each other by host name, and DNS is slow.

use esker_client::Client;
use esker_tests::{Esker, Minio, WAIT_LIMIT, eventually};
use fastrand::Rng;

use crate::log::{FOREVER, LONG_AGO_MS, Log};
use crate::shim::Shim;

#[tokio::test]
async fn a_restarted_node_joins_when_look_ups_take_two_seconds() {
    let (minio, shim) = (Minio::start().await, Shim::build().await);
    let nodes = [(); 3].map(|()| shim.preload(Esker::new().on(&minio)));
    let names = nodes.each_ref().map(|node| node.peer_address().replace("127.0.0.1", "peer.test"));
    let named = nodes.into_iter().zip(&names).zip(1..).map(|((node, name), id)| {
        node.in_cluster(id, &names.join(",")).flag("--peer-advertise", name)
    });
    let mut nodes: Vec<_> = named.collect();
    nodes.iter_mut().for_each(Esker::spawn);
    for node in &mut nodes {
        node.ready().await;
    }
    let client =
        Client::connect(&nodes[0].bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let mut log = Log::create(&client, "events", &[FOREVER]).await;

    shim.slow_down_dns();
    nodes[2].kill();
    nodes[2].restart().await;
    eventually("the first node sees all three", async || {
        client.cluster_status().await.is_ok_and(|status| status.nodes.iter().all(|node| node.live))
    })
    .await;

    // The restarted node is now needed for a majority.
    nodes[1].kill();
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
}
