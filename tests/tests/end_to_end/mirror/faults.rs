//! Sources that differ from their copies, or lose records. An Esker node stands in for Kafka.

use bytes::Bytes;
use esker_api_types::operator::Copy;
use esker_client::{Client, Consumer, OffsetQuery};
use esker_segment::batch::{Builder, end_marker};
use esker_tests::{Esker, Process, assert_has, eventually};

use super::{assert_refuses, consume_sorted, cut_over, put, spawn_mirror, table, transact, write};
use crate::log::create_topic;

#[tokio::test]
async fn a_cut_over_finds_a_copy_that_differs() {
    let (source, mut node) = tokio::join!(Esker::new().start(), Esker::new().start());
    for side in [&source, &node] {
        let client = Client::connect(&side.bootstrap()).await.unwrap();
        create_topic(&client, "events", 1, &[]).await;
        let produce = ["produce", "events", "--bootstrap", &side.bootstrap()];
        Process::run(&mut side.command(&produce), &side.bootstrap()).await;
    }
    assert_refuses(spawn_mirror(&node, &source.bootstrap(), &[]), "is not a mirror").await;
    node.run(&["topic", "alter", "events", "--set", "mirror.enable=true"]).await;
    assert_refuses(spawn_mirror(&node, &source.bootstrap(), &["--cut-over"]), "differ at offset 0")
        .await;
    assert_refuses(spawn_mirror(&node, &node.bootstrap(), &[]), "the same cluster").await;
    assert_refuses(spawn_mirror(&node, &source.bootstrap(), &["--topic", "typo"]), "no topic")
        .await;
    let internal = ["--back", "--topic", "__consumer_offsets"];
    assert_refuses(spawn_mirror(&node, &source.bootstrap(), &internal), "is internal").await;

    let client = Client::connect(&node.bootstrap()).await.unwrap();
    client.truncate("events", 0, 1).await.unwrap();
    let notices = cut_over(&node, &source.bootstrap(), &[]).await.stderr();
    assert_has(&notices, "events-0: the copy starts at offset 1, but the source at 0.");
    node.assert_quiet();
}

#[tokio::test]
async fn mirroring_continues_when_the_source_deletes_records_and_topics() {
    let (source, mut node) = tokio::join!(Esker::new().start(), Esker::new().start());
    let (from, to) = (source.bootstrap(), node.bootstrap());
    let (source_client, target_client) =
        (Client::connect(&from).await.unwrap(), Client::connect(&to).await.unwrap());
    for (topic, partitions) in [("payments", 1), ("wide", 200), ("doomed", 1)] {
        create_topic(&source_client, topic, partitions, &[]).await;
    }
    write(&source_client, "wide", 20).await.unwrap();
    for (index, end) in
        source_client.offsets("wide", &Vec::from_iter(0..200), OffsetQuery::End).await.unwrap()
    {
        source_client.truncate("wide", index, (end - 1).max(0)).await.unwrap();
    }
    // Make a copy that ends inside a transaction, as a stopped mirror may leave behind.
    transact(&from, "0:undone abort").await;
    let mut reader = Consumer::new(&source_client, "payments", [(0, 0)].into()).with_fetch_bytes(1);
    let first = loop {
        if let Some(fetched) = reader.poll().await.unwrap().pop() {
            break fetched.bytes;
        }
    };
    create_topic(&target_client, "payments", 1, &[("mirror.enable", "true")]).await;
    let copy = Copy { topic: "payments".into(), partition: 0, from: 0, until: 1, log_start: None };
    assert_eq!(target_client.copy(copy, first).await, Ok(1));
    source_client.truncate("payments", 0, 2).await.unwrap();
    transact(&from, "0:kept commit").await;

    let mut running = spawn_mirror(&node, &from, &[]);
    eventually("the mirror has started", async || running.stderr().contains("Mirroring 3 topics"))
        .await;
    assert!(running.stderr().contains("Offsets 1 to 2 of payments-0 left the source uncopied."));
    source_client.delete_topic("doomed").await.unwrap();
    eventually("the mirror reports the deleted topic", async || {
        running.stderr().contains("no longer has topic doomed")
    })
    .await;
    running.assert_running();
    running.kill();

    tokio::select! {
        stopped = write(&source_client, "wide", u32::MAX) => panic!("{stopped:?}"),
        () = assert_refuses(spawn_mirror(&node, &from, &["--cut-over"]), "stop its producers") => {}
    }
    assert!(spawn_mirror(&node, &from, &["--cut-over"]).wait().await.success());
    assert_eq!(node.run(&["consume", "payments"]).await, "kept\n");
    assert_eq!(consume_sorted(&to, "wide").await, consume_sorted(&from, "wide").await);
    // A late write to the source is found although the copy has grown as much.
    for client in [&target_client, &source_client] {
        put(client, "wide", "late", Some("x")).await;
    }
    assert_refuses(spawn_mirror(&node, &from, &["--cut-over"]), "the source has more since").await;
    node.assert_quiet();
}

/// A batch of one record, in a transaction if it has a producer.
fn batch(key: &str, value: &str, producer_id: Option<i64>) -> Bytes {
    let mut builder = match producer_id {
        Some(id) => Builder::new().producer(id, 0, 0).transactional(),
        None => Builder::new(),
    };
    builder.push(1, Some(key.as_bytes()), Some(value.as_bytes()), &[]);
    builder.finish()
}

/// Writes the batches of a partition of `accounts`, each at its offset.
async fn lay_out(client: &Client, partition: i32, batches: &[(i64, &Bytes)]) {
    let placed = batches.iter().map(|(offset, it)| [&offset.to_be_bytes(), &it[8..]].concat());
    let until = batches[batches.len() - 1].0 + 1;
    let copy = Copy { topic: "accounts".into(), partition, from: 0, until, log_start: None };
    assert_eq!(client.copy(copy, placed.flatten().collect()).await, Ok(until));
}

#[tokio::test]
async fn a_cut_over_repairs_transactions_whose_markers_were_compacted_away() {
    let (source, mut node) = tokio::join!(Esker::new().start(), Esker::new().start());
    let (from, to) = (source.bootstrap(), node.bootstrap());
    let (source_client, target_client) =
        (Client::connect(&from).await.unwrap(), Client::connect(&to).await.unwrap());
    for client in [&source_client, &target_client] {
        let settings = [("mirror.enable", "true"), ("cleanup.policy", "compact")];
        create_topic(client, "accounts", 2, &settings).await;
    }
    // Each copy stopped inside a transaction, which the source then aborted and compacted away. In
    // partition 1, the producer's next marker commits that transaction in the copy.
    let (kept, undone) = (batch("ann", "kept", None), batch("ann", "undone", Some(7)));
    for partition in [0, 1] {
        lay_out(&target_client, partition, &[(0, &kept), (1, &undone)]).await;
    }
    lay_out(&source_client, 0, &[(0, &kept), (3, &batch("bob", "later", None))]).await;
    let (later, commit) = (batch("bob", "later", Some(7)), end_marker(7, 0, true, 1));
    lay_out(&source_client, 1, &[(0, &kept), (3, &later), (4, &commit)]).await;

    let notices = cut_over(&node, &from, &["--verify-last", "1"]).await.stderr();
    assert_has(&notices, "Partition accounts-0: aborted the transaction at offset 1");
    assert_has(&notices, "accounts-1: wrote the source's values again");
    assert_has(&notices, ": \"ann\".");
    for partition in [0, 1] {
        let copy = table(&target_client, "accounts", partition).await;
        assert_eq!(copy, table(&source_client, "accounts", partition).await);
        assert_eq!(copy["ann"].as_deref(), Some("kept"));
    }

    // This is the state of a cut-over that was killed between its repairs and its last step.
    node.run(&["topic", "alter", "accounts", "--set", "mirror.enable=true"]).await;
    assert!(!cut_over(&node, &from, &[]).await.stderr().contains("Partition"));
    let ends = target_client.offsets("accounts", &[0, 1], OffsetQuery::End).await;
    assert_eq!(ends, Ok([(0, 5), (1, 6)].into()));
    node.assert_quiet();
}
