//! The switchboard cuts what it is told to and nothing else, or the partition tests would be idle.

use std::sync::Arc;

use esker_host::network::{Network, Tcp};
use esker_replication::{ReplicaId, Transport};
use esker_tests::{Port, Switchboard};
use esker_types::{ClusterId, NodeId};
use tokio::runtime::Handle;

use crate::cluster::FOUNDERS;
use crate::wait::{expect, until};

/// Waits until these are all the pairs in which the first misses the second.
async fn await_missing(meshes: &[Arc<Transport>], expected: &[(i32, i32)]) {
    until(&format!("only {expected:?} miss each other"), async || {
        let pairs = (1..).zip(meshes).flat_map(|(id, mesh)| {
            let missed = FOUNDERS.into_iter().filter(|&other| mesh.live(NodeId(other)).is_none());
            missed.map(move |other| (id, other))
        });
        expect(pairs.collect::<Vec<_>>(), |missing| missing == expected)
    })
    .await;
}

#[tokio::test]
async fn a_cut_stalls_one_direction_between_two_nodes() {
    let (mut switchboard, ports) = (Switchboard::start(), FOUNDERS.map(|_| Port::reserve()));
    let (mut meshes, mut proxies) = (Vec::new(), Vec::<String>::new());
    for (id, port) in (1..).zip(&ports) {
        let proxy = switchboard.plug(id, port.to_string());
        let me = ReplicaId { node: NodeId(id), incarnation: u32::MAX };
        let mesh = Transport::new(Arc::new(Tcp), Handle::current(), me, proxy.clone());
        mesh.set_cluster(ClusterId::default());
        tokio::spawn(mesh.clone().serve(Tcp.listen(&port.to_string()).await.unwrap()));
        (1..).zip(&proxies).for_each(|(earlier, proxy)| mesh.add_peer(NodeId(earlier), proxy));
        meshes.push(mesh);
        proxies.push(proxy);
    }
    await_missing(&meshes, &[]).await;

    switchboard.cut(1, 2);
    await_missing(&meshes, &[(1, 2), (2, 1)]).await;

    // Node 2 now hears nobody.
    switchboard.cut(3, 2);
    await_missing(&meshes, &[(1, 2), (2, 1), (2, 3), (3, 2)]).await;
    let before_bytes = switchboard.delivered_bytes(2);
    assert!(meshes[1].probe(&proxies[0]).await.is_err(), "an answer crossed the cut");
    assert!(meshes[0].probe(&proxies[1]).await.is_err(), "a hello crossed the cut");
    assert!(before_bytes > 0);
    assert_eq!(switchboard.delivered_bytes(2), before_bytes);

    switchboard.heal();
    await_missing(&meshes, &[]).await;
}
