//! The peer proxy cuts exactly the links that it is told to. Otherwise the network partition tests
//! would prove nothing.

use std::sync::Arc;

use esker_host::network::{Network, Tcp};
use esker_replication::{ReplicaId, Transport};
use esker_tests::{PeerProxy, Port};
use esker_types::{ClusterId, NodeId};
use tokio::runtime::Handle;

use crate::cluster::INITIAL_NODES;
use crate::wait::{expect, until};

/// Waits until `expected` lists exactly the pairs in which the first node considers the second
/// dead.
async fn await_disconnected(transports: &[Arc<Transport>], expected: &[(i32, i32)]) {
    until(&format!("only {expected:?} are disconnected"), async || {
        let pairs = (1..).zip(transports).flat_map(|(id, transport)| {
            let dead =
                INITIAL_NODES.into_iter().filter(|&other| transport.live(NodeId(other)).is_none());
            dead.map(move |other| (id, other))
        });
        expect(pairs.collect::<Vec<_>>(), |disconnected| disconnected == expected)
    })
    .await;
}

#[tokio::test]
async fn a_cut_stalls_one_direction_between_two_nodes() {
    let (mut peer_proxy, ports) = (PeerProxy::start(), INITIAL_NODES.map(|_| Port::reserve()));
    let (mut transports, mut proxies) = (Vec::new(), Vec::<String>::new());
    for (id, port) in (1..).zip(&ports) {
        let proxy = peer_proxy.add_node(id, port.to_string());
        let me = ReplicaId { node: NodeId(id), incarnation: u32::MAX };
        let transport = Transport::new(
            Arc::new(Tcp),
            esker_host::Threads::only_current(),
            Handle::current(),
            me,
            proxy.clone(),
        );
        transport.set_cluster(ClusterId::default());
        tokio::spawn(transport.clone().serve(Tcp.listen(&port.to_string()).await.unwrap()));
        (1..).zip(&proxies).for_each(|(earlier, proxy)| transport.add_peer(NodeId(earlier), proxy));
        transports.push(transport);
        proxies.push(proxy);
    }
    await_disconnected(&transports, &[]).await;

    peer_proxy.cut(1, 2);
    await_disconnected(&transports, &[(1, 2), (2, 1)]).await;

    // Node 2 now receives nothing from any node.
    peer_proxy.cut(3, 2);
    await_disconnected(&transports, &[(1, 2), (2, 1), (2, 3), (3, 2)]).await;
    let before_bytes = peer_proxy.delivered_bytes(2);
    assert!(transports[1].probe(&proxies[0]).await.is_err(), "an answer crossed the cut");
    assert!(transports[0].probe(&proxies[1]).await.is_err(), "a hello crossed the cut");
    assert!(before_bytes > 0);
    assert_eq!(peer_proxy.delivered_bytes(2), before_bytes);

    peer_proxy.heal();
    await_disconnected(&transports, &[]).await;
}
