//! Five nodes that lose any two keep serving groups, transactions and topic changes.

use std::collections::BTreeSet;

use esker_client::{Member, NewTopic, Offsets, Partition};
use esker_metadata::catalog::{SHARDS, shard_of};
use esker_tests::Esker;

use crate::cluster::Cluster;
use crate::transactional_producer::TransactionalProducer;
use crate::wait::{expect, until};

/// The topic that [`TransactionalProducer`] writes to.
const LEDGER: &str = "ledger";
/// Its partitions show the shards' replicas and leaders.
const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// One name in each shard, for groups and for transactional ids.
const NAMES: [&str; 4] = ["mail", "audit", "orders", "search"];

fn five_replicas() -> NewTopic {
    let settings = vec![("retention.ms".to_owned(), "-1".to_owned())];
    NewTopic { partitions: Some(1), replicas: Some(5), settings }
}

async fn five_nodes() -> Cluster {
    let mut cluster = Cluster::start().await;
    cluster.join(4, Esker::new()).await;
    cluster.join(5, Esker::new()).await;
    cluster
}

/// Waits until each shard has `count` replicas in sync, and a leader that leads no other shard.
async fn await_shards(cluster: &Cluster, count: usize) {
    let is_in_sync = |it: &Partition| it.replicas.len() == count && it.in_sync.len() == count;
    cluster.await_partitions(OFFSETS_TOPIC, &format!("has {count} replicas"), is_in_sync).await;
    let leaders = cluster.settled_leaders(OFFSETS_TOPIC).await;
    assert_eq!(BTreeSet::from_iter(&leaders).len(), NAMES.len(), "the leaders are {leaders:?}");
}

/// Uses the catalog and every shard, through node `id`. Rounds count from 1.
async fn assert_serves(cluster: &Cluster, id: i32, round: i64) {
    assert!(NAMES.into_iter().map(shard_of).eq(0..usize::from(SHARDS)));
    let client = cluster.client(id).await;
    let topic = format!("round-{round}");
    client.create_topic(&topic, &five_replicas()).await.unwrap();
    let change = ("retention.ms".to_owned(), Some("86400000".to_owned()));
    client.alter_settings(&topic, &[change]).await.unwrap();

    for (index, group) in NAMES.into_iter().enumerate() {
        let mut member = Member::join(&client, group, LEDGER).await.unwrap();
        let last_round = (round > 1).then_some(2 * round - 2);
        assert_eq!(member.committed().await.unwrap().get(&0).copied(), last_round, "{group}");
        assert!(member.commit(&Offsets::from([(0, 2 * round - 1)])).await.unwrap(), "{group}");
        member.leave().await.unwrap();

        // Another shard coordinates the transaction.
        let transactional_id = NAMES[(index + 1) % NAMES.len()];
        let mut producer = TransactionalProducer::start(&client, transactional_id).await;
        producer.write(&format!("{round} {group}")).await;
        producer.stage_offset(group, LEDGER, 2 * round).await;
        producer.commit().await;
        until(&format!("{group} has the offset that the transaction committed"), async || {
            let committed = client.committed(group).await.unwrap();
            expect(committed, |it| it[LEDGER][&0] == 2 * round)
        })
        .await;
    }

    let written = (1..=round).flat_map(|it| NAMES.map(|group| format!("{it} {group}\n")));
    let written: String = written.collect();
    until("every transaction is readable", async || {
        expect(cluster.nodes[&id].run(&["consume", LEDGER]).await, |read| *read == written)
    })
    .await;
}

#[tokio::test]
async fn any_two_may_be_lost() {
    let mut cluster = five_nodes().await;
    cluster.client(1).await.create_topic(LEDGER, &five_replicas()).await.unwrap();
    // Node 1 has founded the catalog, and leads it in the first round.
    for (round, (lost, survivor)) in (1..).zip([([1, 2], 3), ([4, 5], 2), ([1, 3], 5)]) {
        await_shards(&cluster, 5).await;
        cluster.kill(&lost);
        assert_serves(&cluster, survivor, round).await;
        cluster.restart(&lost).await;
    }
    cluster.finish();
}

#[tokio::test]
async fn the_voters_shrink_when_a_node_is_removed_and_grow_when_another_joins() {
    let mut cluster = five_nodes().await;
    await_shards(&cluster, 5).await;
    cluster.run(&["cluster", "remove", "1", "--yes"]).await;
    cluster.nodes.remove(&1);
    cluster.await_health().await;
    await_shards(&cluster, 3).await;

    cluster.join(6, Esker::new()).await;
    await_shards(&cluster, 5).await;
    cluster.client(6).await.create_topic(LEDGER, &five_replicas()).await.unwrap();
    cluster.kill(&[2, 4]);
    assert_serves(&cluster, 6, 1).await;
    cluster.restart(&[2, 4]).await;
    cluster.finish();
}
