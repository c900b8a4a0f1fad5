//! Replicas spread over racks, and consumers read from their own rack.

use esker_api_types::operator::Operation;
use esker_client::{NewTopic, check, text};
use esker_tests::{Esker, Minio};
use fastrand::Rng;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{FOREVER, LONG_AGO_MS, Log, create_topic, fetch_request};
use crate::wait::{expect, until};

const NO_PREFERENCE: i32 = -1;

fn rack(id: i32) -> String {
    format!("rack-{id}")
}

/// Waits until a consumer in `rack` is either redirected to `preferred`, or given records.
async fn await_answer(cluster: &Cluster, log: &Log, id: i32, rack: &str, preferred: i32) {
    let node = cluster.connection(id).await;
    let request = fetch_request(&log.topic, 0, 0).with_rack_id(text(rack)).with_max_wait_ms(200);
    let expected = (preferred, preferred == NO_PREFERENCE);
    let what = format!("node {id} gives {rack:?} a (preferred replica, records) of {expected:?}");
    until(&what, async || {
        let answer = node.call(&request).await.unwrap().responses.remove(0).partitions.remove(0);
        check(answer.error_code, None).map_err(|error| error.to_string())?;
        let has_records = answer.records.is_some_and(|records| !records.is_empty());
        expect((answer.preferred_read_replica.0, has_records), |found| *found == expected)
    })
    .await;
}

#[tokio::test]
async fn fetches_and_replica_placement_are_rack_aware() {
    let minio = Minio::start().await;
    let initial_nodes = INITIAL_NODES.map(|id| Esker::new().on(&minio).flag("--rack", &rack(id)));
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    let mut log = Log::create(&cluster.client(1).await, "events", &[FOREVER]).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 8).await;

    for follower in others(leader) {
        await_answer(&cluster, &log, leader, &rack(follower), follower).await;
        await_answer(&cluster, &log, follower, &rack(follower), NO_PREFERENCE).await;
    }
    for rack in [&rack(leader), "no-such-rack", ""] {
        await_answer(&cluster, &log, leader, rack, NO_PREFERENCE).await;
    }

    // No consumer is redirected to a follower that is out of sync.
    let [absent, _] = others(leader);
    cluster.kill(&[absent]);
    await_answer(&cluster, &log, leader, &rack(absent), NO_PREFERENCE).await;
    cluster.restart(&[absent]).await;

    cluster.join(4, Esker::new().flag("--rack", &rack(1))).await;
    let client = cluster.client(4).await;
    create_topic(&client, "spread", 4, &[]).await;
    for mut partition in client.topic("spread").await.unwrap().partitions {
        partition.replicas.sort();
        let is_spread = matches!(partition.replicas[..], [1, 2, 3] | [2, 3, 4]);
        assert!(is_spread, "nodes 1 and 4 share a rack: {partition:?}");
    }
    let racks = cluster.await_health().await.nodes.into_iter().map(|node| node.rack);
    assert_eq!(racks.collect::<Vec<_>>(), [1, 2, 3, 1].map(|id| Some(rack(id))));
    cluster.finish();
}

#[tokio::test]
async fn topics_can_be_created_while_the_rack_of_the_two_lowest_ids_is_down() {
    let minio = Minio::start().await;
    let initial_nodes = ["a", "a", "b"].map(|rack| Esker::new().on(&minio).flag("--rack", rack));
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    cluster.join(4, Esker::new().flag("--rack", "c")).await;
    let client = cluster.client(3).await;
    let with_replicas =
        |replicas| NewTopic { partitions: Some(4), replicas: Some(replicas), settings: vec![] };
    client.create_topic("lone", &with_replicas(1)).await.unwrap();

    cluster.kill(&[1, 2]);
    for id in [3, 4] {
        let client = cluster.client(id).await;
        until(&format!("node {id} sees that rack a is down"), async || {
            let nodes = client.cluster_status().await.unwrap().nodes;
            expect(nodes, |nodes| nodes.iter().all(|node| node.live == (node.id > 2)))
        })
        .await;
    }
    for mut partition in client.create_topic("later", &with_replicas(2)).await.unwrap().partitions {
        partition.replicas.sort();
        assert_eq!(partition.replicas, [3, 4], "a new topic should avoid dead nodes");
    }

    let error = client.start_moves(&Operation::Drain { node: 1 }).await.unwrap_err();
    assert!(error.to_string().contains("of \"lone\" has no leader"), "{error}");
    assert!(!error.is_retriable(), "waiting can't help: {error}");
    assert!(client.cluster_status().await.unwrap().nodes.iter().all(|node| !node.draining));
    cluster.nodes.retain(|id, _| *id > 2);
    cluster.finish();
}
