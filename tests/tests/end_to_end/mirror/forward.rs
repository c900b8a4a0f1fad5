//! The steps of a migration from Kafka to Esker.

use std::time::Duration;

use esker_client::{OffsetQuery, Positions};
use esker_tests::{Process, assert_has, eventually};
use kafka_protocol::ResponseError;

use super::{
    Migration, assert_refuses, consume_sorted, cut_over, put, spawn_mirror, table, transact, write,
};
use crate::log::create_topic;
use crate::program::Program;

const COMPACTED: [(&str, &str); 5] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "100"),
    ("min.cleanable.dirty.ratio", "0"),
    ("delete.retention.ms", "0"),
    ("flush.ms", "1000"),
];

pub async fn fill_kafka(Migration { kafka, kafka_address, .. }: &Migration) {
    create_topic(kafka, "events", 2, &[]).await;
    create_topic(kafka, "purged", 1, &[]).await;
    // The limit makes the way back send many batches.
    create_topic(kafka, "payments", 2, &[("max.message.bytes", "100")]).await;
    for topic in ["table", "accounts"] {
        create_topic(kafka, topic, 1, &COMPACTED).await;
    }
    for key in ["ann", "bob", "eve"] {
        put(kafka, "accounts", key, Some("open")).await;
    }
    write(kafka, "events", 100).await.unwrap();
    write(kafka, "purged", 5).await.unwrap();
    kafka.truncate("events", 0, 3).await.unwrap();
    kafka.truncate("purged", 0, 5).await.unwrap();
    eventually("the table has gaps", async || {
        write(kafka, "table", 20).await.unwrap();
        let end = kafka.offset("table", 0, OffsetQuery::End).await.unwrap();
        consume_sorted(kafka_address, "table").await.len() < end as usize
    })
    .await;
    transact(kafka_address, "0:a 1:b commit 0:undone abort 1:open").await;
}

/// Mirroring resumes where it stopped, whether the mirror or the target node is interrupted.
pub async fn mirror_through_kills(Migration { kafka, kafka_address, node, esker }: &mut Migration) {
    let mut first = spawn_mirror(node, kafka_address, &[]);
    write(kafka, "events", 100).await.unwrap();
    eventually("the mirror has started", async || first.stderr().contains("Mirroring 5 topics"))
        .await;
    assert_eq!(esker.settings("table").await.unwrap()["flush.ms"].value.as_deref(), Some("1000"));
    // What a cut-over will leave out is named at the start, and nothing is copied yet.
    assert_has(&first.stderr(), "skipped request_percentage=50");
    assert!(esker.quotas().await.unwrap().is_empty());
    first.kill();
    let mut second = spawn_mirror(node, kafka_address, &[]);
    eventually("the mirror has connected", async || second.stderr().contains("skipped")).await;
    kafka.grow_topic("events", 3).await.unwrap();
    tokio::join!(async { write(kafka, "events", 300).await.unwrap() }, async {
        node.kill();
        node.restart().await;
    });
    write(kafka, "table", 20).await.unwrap();
    let position = Positions::from([(("events".to_owned(), 1), (9, "a note".to_owned()))]);
    kafka.commit_positions("readers", &position).await.unwrap();
    eventually("the group is copied", async || {
        esker.positions("readers").await.unwrap() == position
    })
    .await;
    second.assert_running();
    second.kill();
}

/// Returns the cut-over's standard error.
pub async fn cut_over_once_transactions_end(migration: &Migration) -> String {
    let Migration { kafka, kafka_address, node, esker } = migration;
    let early = spawn_mirror(node, kafka_address, &["--cut-over"]);
    assert_refuses(early, "let their transactions end").await;
    let refused = write(&esker.clone().with_retry_timeout(Duration::ZERO), "events", 1).await;
    assert_eq!(refused.unwrap_err().code(), Some(ResponseError::PolicyViolation));
    transact(kafka_address, "1:c commit").await;
    eventually("no transaction is open", async || {
        let ends = async |query| kafka.offsets("payments", &[0, 1], query).await.unwrap();
        ends(OffsetQuery::Latest).await == ends(OffsetQuery::End).await
    })
    .await;
    assert_eq!(table(esker, "accounts", 0).await["ann"].as_deref(), Some("open"));
    let done = cut_over(node, kafka_address, &[]).await;
    assert_has(&done.stdout(), "Cut over 5 topics and 1 group");
    done.stderr()
}

pub async fn assert_copied(migration: &Migration, notices: &str) {
    let Migration { kafka, kafka_address, node, esker } = migration;
    let esker_address = node.bootstrap();
    for topic in ["events", "payments", "purged"] {
        let copy = consume_sorted(&esker_address, topic).await;
        assert_eq!(copy, consume_sorted(kafka_address, topic).await);
        for query in [OffsetQuery::Earliest, OffsetQuery::End] {
            assert_eq!(esker.offset(topic, 0, query).await, kafka.offset(topic, 0, query).await);
        }
    }
    assert_eq!(consume_sorted(&esker_address, "payments").await.len(), 3);
    let retention = esker.settings("events").await.unwrap().remove("retention.ms").unwrap();
    assert_eq!(retention.value.unwrap(), "3600000000");

    assert_has(notices, "accounts-0: wrote tombstones for these keys");
    assert_has(notices, "has deleted: \"ann\".");
    let mut accounts = table(esker, "accounts", 0).await;
    accounts.retain(|_, value| value.is_some());
    assert_eq!(accounts, table(kafka, "accounts", 0).await);

    // After the cut-over the topic is no longer a mirror, so Esker compacts it fully.
    eventually("compaction leaves one record for each key", async || {
        consume_sorted(&esker_address, "table").await.len() == 7
    })
    .await;
    let rows = consume_sorted(kafka_address, "table").await;
    assert!(consume_sorted(&esker_address, "table").await.iter().all(|row| rows.contains(row)));
    let rows = Program::Java.read("consume", &esker_address, &["table", "new", "7"]).await;
    assert_eq!(rows.len(), 7);
}

pub async fn assert_later_runs_change_nothing(migration: &Migration) {
    let Migration { kafka_address, node, esker, .. } = migration;
    // Esker now hands out producer ids that the source has already used.
    transact(&node.bootstrap(), "0:d 1:e commit").await;
    write(esker, "events", 10).await.unwrap();
    let again = cut_over(node, kafka_address, &[]).await;
    assert_has(&again.stderr(), "Topic events is cut over already.");

    let reversed = ["mirror", "--from", &node.bootstrap(), "--bootstrap", kafka_address];
    let mut reversed = Process::spawn(&mut node.command(&reversed));
    assert_eq!(reversed.wait().await.code(), Some(1));
    let stderr = reversed.stderr();
    assert!(stderr.contains("The target is not Esker") && !stderr.contains("delete"), "{stderr}");
}
