//! A topic with two replicas survives the loss of any one of three nodes.

use esker_client::{NewTopic, Partition};
use fastrand::Rng;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{LONG_AGO_MS, Log};

#[tokio::test]
async fn any_node_may_be_lost_and_clients_see_two_replicas() {
    let (mut cluster, mut rng) = (Cluster::start().await, Rng::with_seed(1));
    let client = cluster.client(1).await;
    let settings = vec![("retention.ms".to_owned(), "-1".to_owned())];
    let pair = NewTopic { partitions: Some(1), replicas: Some(2), settings };
    let replicas = client.create_topic("pair", &pair).await.unwrap().partitions.remove(0).replicas;
    assert_eq!(replicas.len(), 2);
    let mut log = Log { client, topic: "pair".to_owned(), entries: Vec::new() };

    for lost in INITIAL_NODES {
        cluster.kill(&[lost]);
        let left = Vec::from_iter(replicas.iter().copied().filter(|id| *id != lost));
        let is_led_by_a_replica = |it: &Partition| {
            it.replicas == replicas
                && it.in_sync == left
                && it.leader.is_some_and(|id| left.contains(&id))
        };
        cluster.await_partitions("pair", "is led by a replica", is_led_by_a_replica).await;
        log.client = cluster.client(others(lost)[0]).await;
        log.fill(&mut rng, LONG_AGO_MS, 8).await;
        cluster.restart(&[lost]).await;
    }
    log.assert_holds_from(0).await;
    cluster.finish();
}
