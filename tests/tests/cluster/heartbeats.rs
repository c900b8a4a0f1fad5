//! A node whose requests are blocked on its disk is not considered dead, unless the stall is long.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use esker_host::network::{Network, Tcp};
use esker_replication::{ReplicaId, Transport};
use esker_tests::{Port, eventually};
use esker_types::{ClusterId, NodeId};
use tokio::runtime::{Builder, Handle};

async fn start(id: i32, port: String, heartbeats: Handle) -> Arc<Transport> {
    let me = ReplicaId { node: NodeId(id), incarnation: 1 };
    let transport = Transport::new(
        Arc::new(Tcp),
        esker_host::Threads::only_current(),
        heartbeats,
        me,
        port.clone(),
    );
    transport.set_cluster(ClusterId::default());
    tokio::spawn(transport.clone().serve(Tcp.listen(&port).await.unwrap()));
    transport
}

#[test]
fn a_node_stops_its_heartbeats_only_after_a_long_stall() {
    let runtime = || Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (requests, heartbeats, ports) = (runtime(), runtime(), [Port::reserve(), Port::reserve()]);
    heartbeats.block_on(async {
        let stalling = requests.spawn(start(1, ports[0].to_string(), Handle::current()));
        let _stalling = stalling.await.unwrap();
        let watcher = start(2, ports[1].to_string(), Handle::current()).await;
        watcher.add_peer(NodeId(1), &ports[0].to_string());
        let is_live = || watcher.live(NodeId(1)).is_some();
        eventually("the nodes are connected", async || is_live()).await;

        let ((release, released), began) = (mpsc::channel::<()>(), Instant::now());
        requests.spawn(async move { released.recv() });
        eventually("the stalled node is considered dead", async || !is_live()).await;
        assert!(began.elapsed() > Duration::from_secs(8), "the node was considered dead too soon");
        drop(release);
        eventually("the stalled node is live again", async || is_live()).await;
    });
}
