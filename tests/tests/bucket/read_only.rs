//! `esker serve --read-only` serves another cluster's bucket.

use std::ops::Range;
use std::time::Duration;

use esker_client::{NewTopic, Offsets};
use esker_tests::{Esker, Process, assert_has, eventually};

use crate::history::assert_same_lines;
use crate::log::{EARLIEST, Log};
use crate::program::Program;
use crate::quiet_session::QuietSession;
use crate::store::{Store, assert_fails_saying, connect};

const GROUP: &str = "readers";

/// A live cluster with 64 published records, and a read-only node with a proxy of its own.
async fn start() -> (Esker, Log, Esker, Store, Store) {
    let store = Store::start().await;
    let live = store.node().start().await;
    let mut log = Log::create(&connect(&live).await, "events", &[]).await;
    log.publish(64).await;
    let read_only_store = store.with_own_proxy().await;
    let read_only =
        Esker::new().flag("--read-only", &format!("--object-store={}", read_only_store.url));
    let read_only =
        read_only.variable("AWS_ENDPOINT_URL", &read_only_store.proxy.endpoint()).start().await;
    (live, log, read_only, read_only_store, store)
}

async fn assert_group_reads(read_only: &Esker, log: &Log, offsets: Range<usize>) {
    let arguments = [&log.topic, GROUP, &offsets.len().to_string()];
    let records = Program::Kcat.read("consume", &read_only.bootstrap(), &arguments).await;
    let values = records.iter().map(|record| record.content.split('\t').nth(1).unwrap());
    let values: String = values.map(|value| format!("{value}\n")).collect();
    assert_same_lines(&values, &log.lines(offsets.clone()));
    assert_eq!(records[0].offset, offsets.start as i64);
}

#[tokio::test]
async fn a_read_only_node_follows_a_live_cluster_and_keeps_its_own_groups() {
    let (mut live, mut log, mut read_only, read_only_store, store) = start().await;
    let client = connect(&read_only).await;
    assert_group_reads(&read_only, &log, 0..64).await;
    log.publish(64).await;
    assert_group_reads(&read_only, &log, 64..128).await;

    let mut later = Log::create(&log.client, "later", &[]).await;
    later.publish(32).await;
    eventually("the new topic is served", async || client.topic("later").await.is_ok()).await;
    later.through(&client).assert_reads(0..32).await;

    assert!(read_only.terminate().await.success());
    read_only.restart().await;
    let committed = client.committed(GROUP).await.unwrap();
    assert_eq!(committed.get("events"), Some(&Offsets::from([(0, 128)])), "after a restart");
    assert!(log.client.committed(GROUP).await.unwrap().is_empty(), "the live cluster has commits");
    log.publish(64).await;
    assert_group_reads(&read_only, &log, 128..192).await;

    assert_eq!(log.client.truncate("events", 0, 70).await, Ok(70));
    log.flush().await;
    let read_only_log = log.through(&client);
    read_only_log.await_offset(EARLIEST, 70).await;
    read_only_log.assert_holds_from(70).await;

    log.client.delete_topic("later").await.unwrap();
    eventually("the deleted topic has gone", async || {
        client.metadata(None).await.unwrap().topics.iter().all(|topic| topic.name != "later")
    })
    .await;
    assert_has(&read_only.run(&["topic", "list", "--deleted"]).await, "later");
    let advice =
        "is deleted: until its undo.ms is over, `esker topic recover later` brings it back";
    for (command, reason) in [
        (&["consume", "later"][..], advice),
        (&["topic", "describe", "later"][..], advice),
        (&["topic", "recover", "later"][..], "this node is read-only: run the command against"),
    ] {
        let mut command = read_only.command(command);
        let mut process = Process::spawn(command.args(["--bootstrap", &read_only.bootstrap()]));
        assert_fails_saying(&mut process, reason).await;
    }
    assert_fails_saying(&mut Process::spawn(store.command("replay").arg("later")), advice).await;

    read_only_store.assert_only_methods(&["GET", "HEAD"]);
    live.assert_quiet();
    read_only.assert_no_crash();
}

#[tokio::test]
async fn a_quiet_fetch_session_gets_the_first_records_that_a_partition_publishes() {
    let (_live, log, read_only, _read_only_store, _store) = start().await;
    let mut later = Log::create(&log.client, "later", &[]).await;
    let mut session = QuietSession::open(&read_only, "later").await;
    later.publish(32).await;
    // The first news may be a retriable error, if the store is slow.
    eventually("the session has the records", async || {
        session.await_news().await.records.is_some_and(|records| !records.is_empty())
    })
    .await;
}

#[tokio::test]
async fn a_read_only_node_refuses_every_change() {
    let (_live, log, mut read_only, read_only_store, _store) = start().await;
    let mut read_only_log = log.through(&connect(&read_only).await);
    read_only_log.assert_reads(0..64).await;

    let client = read_only_log.client.clone().with_retry_timeout(Duration::ZERO);
    let shorter = [("retention.ms".to_owned(), Some("1".to_owned()))];
    for (change, outcome) in [
        ("a produce", read_only_log.try_write(1).await),
        ("a new topic", client.create_topic("new", &NewTopic::default()).await.map(drop)),
        ("more partitions", client.grow_topic("events", 2).await.map(drop)),
        ("a setting", client.alter_settings("events", &shorter).await),
        ("a truncation", client.truncate("events", 0, 10).await.map(drop)),
        ("a deletion", client.delete_topic("events").await),
    ] {
        let is_non_retriable =
            outcome.as_ref().is_err_and(|error| error.code().is_some() && !error.is_retriable());
        assert!(
            is_non_retriable,
            "{change} got {outcome:?}, instead of a non-retriable error code"
        );
    }
    assert!(client.topic_or_create("new").await.is_err(), "a topic was made on first use");

    read_only_log.assert_holds_from(0).await;
    read_only_store.assert_only_methods(&["GET", "HEAD"]);
    read_only.assert_no_crash();
}
