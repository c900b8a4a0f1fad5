//! After a restore, each transaction is in all of its partitions and its group's offsets, or in none.

use std::cell::Cell;

use esker_client::{Client, OffsetQuery};
use esker_tests::{Esker, Process, StoreFault, eventually};

use crate::log::create_topic;
use crate::program::Program;
use crate::store::{Store, connect};

const TOPIC: &str = "ledger";
/// Both the transactional id and the group.
const WRITER: &str = "writer";
const PARTITIONS: [i32; 3] = [0, 1, 2];
/// More than a client gets through before it is killed.
const TRANSACTIONS: i64 = 2000;

fn value(partition: i32, number: i64) -> String {
    format!("<partition {partition}, transaction {number}>")
}

/// Each transaction writes its number to every partition, and commits it as the group's offset.
fn start_transactions(node: &Esker, first: i64) -> Process {
    let mut command =
        Program::ConfluentKafka.command("transact", &node.bootstrap(), &[TOPIC, WRITER]);
    for number in first..first + TRANSACTIONS {
        command.args(PARTITIONS.map(|index| format!("{index}:{}", value(index, number))));
        command.arg(format!("@{number}")).arg("commit");
    }
    Process::spawn(&mut command)
}

async fn last_committed(client: &Client) -> i64 {
    client.committed(WRITER).await.unwrap().get(TOPIC).map_or(0, |offsets| offsets[&0])
}

/// Returns once the bucket has all of the transactions up to `number`.
async fn publish_up_to(node: &Esker, number: i64) {
    let client = connect(node).await;
    // A transaction's markers are all written before the next transaction begins.
    eventually("the client commits", async || last_committed(&client).await > number).await;
    node.run(&["tier", "flush"]).await;
}

/// Restores, and checks that all partitions and the group end at the same transaction. Returns the
/// running node, and that transaction's number.
async fn restore_whole(store: &Store) -> (Esker, i64) {
    let restored = store.node();
    store.restore(&restored).await;
    let restored = restored.start().await;
    let client = connect(&restored).await;
    eventually("no transaction is open", async || {
        let stable = client.offsets(TOPIC, &PARTITIONS, OffsetQuery::Latest).await.unwrap();
        stable == client.offsets(TOPIC, &PARTITIONS, OffsetQuery::End).await.unwrap()
    })
    .await;
    let last = last_committed(&client).await;
    for index in PARTITIONS {
        let printed = restored.run(&["consume", TOPIC, "--partition", &index.to_string()]).await;
        let expected = Vec::from_iter((1..=last).map(|number| value(index, number)));
        assert_eq!(Vec::from_iter(printed.lines()), expected, "the group's offset is {last}");
    }
    (restored, last)
}

#[tokio::test]
async fn no_restore_tears_a_transaction() {
    let store = Store::start().await;
    let stores =
        [store.with_own_proxy().await, store.with_own_proxy().await, store.with_own_proxy().await];
    let attached = Cell::new(0usize);
    let attach = |node| stores[attached.replace(attached.get() + 1)].attach(node);
    let mut nodes = Esker::start_cluster(3, attach).await;
    nodes[0].run(&["cluster", "set", "tail.upload.interval.ms=500"]).await;
    let client = connect(&nodes[0]).await;
    create_topic(&client, TOPIC, PARTITIONS.len() as i32, &[]).await;
    let mut leaders = Vec::new();
    eventually("each partition is led from its preferred node", async || {
        let partitions = client.topic(TOPIC).await.unwrap().partitions;
        leaders = Vec::from_iter(partitions.iter().map(|partition| partition.replicas[0]));
        partitions.iter().all(|partition| partition.leader == Some(partition.replicas[0]))
    })
    .await;
    assert_ne!(leaders[0], leaders[1]);
    let writer = start_transactions(&nodes[0], 1);
    publish_up_to(&nodes[0], 5).await;

    // Partition 1's leader stops uploading, so the bucket gets only parts of later transactions.
    stores[leaders[1] as usize - 1].proxy.set(StoreFault::Down);
    let torn = last_committed(&client).await + 5;
    store.await_tail_holding(&value(0, torn + 1)).await;
    nodes.iter_mut().for_each(Esker::kill);
    drop(writer);
    let (mut restored, last) = restore_whole(&store).await;
    assert!((5..torn).contains(&last), "the restore ends at transaction {last} of {torn}");

    // The restored node is killed in mid-stream too. What the first restore aborted stays aborted.
    let writer = start_transactions(&restored, last + 1);
    publish_up_to(&restored, last + 5).await;
    // The lost cluster's tail objects have these values too, so they must be told apart by name.
    let unflushed = value(0, last_committed(&connect(&restored).await).await + 5);
    eventually("the restored node uploads a tail", async || {
        !store.keys_holding("/tails/0000000002-", &unflushed).await.is_empty()
    })
    .await;
    restored.assert_no_crash();
    restored.kill();
    drop(writer);
    let (mut restored, later) = restore_whole(&store).await;
    assert!(later >= last + 5, "the second restore ends at transaction {later}");
    restored.assert_no_crash();
}
