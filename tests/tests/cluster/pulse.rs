//! A node whose disk holds up its requests is not taken for dead, unless that goes on and on.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use esker_host::network::{Network, Tcp};
use esker_replication::{ReplicaId, Transport};
use esker_tests::{Port, eventually};
use esker_types::{ClusterId, NodeId};
use tokio::runtime::{Builder, Handle};

async fn start(id: i32, port: String, pulse: Handle) -> Arc<Transport> {
    let me = ReplicaId { node: NodeId(id), incarnation: 1 };
    let mesh = Transport::new(Arc::new(Tcp), pulse, me, port.clone());
    mesh.set_cluster(ClusterId::default());
    tokio::spawn(mesh.clone().serve(Tcp.listen(&port).await.unwrap()));
    mesh
}

#[test]
fn a_node_falls_silent_only_after_a_long_stall() {
    let runtime = || Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (requests, pulse, ports) = (runtime(), runtime(), [Port::reserve(), Port::reserve()]);
    pulse.block_on(async {
        let stalling = requests.spawn(start(1, ports[0].to_string(), Handle::current()));
        let _stalling = stalling.await.unwrap();
        let watcher = start(2, ports[1].to_string(), Handle::current()).await;
        watcher.add_peer(NodeId(1), &ports[0].to_string());
        let is_live = || watcher.live(NodeId(1)).is_some();
        eventually("the nodes have met", async || is_live()).await;

        let ((release, released), began) = (mpsc::channel::<()>(), Instant::now());
        requests.spawn(async move { released.recv() });
        eventually("the stalled node is missed", async || !is_live()).await;
        assert!(began.elapsed() > Duration::from_secs(8), "it was missed for a short stall");
        drop(release);
        eventually("it is back", async || is_live()).await;
    });
}
