//! The steps of a retreat from Esker to Kafka.

use esker_client::{Client, OffsetQuery, Positions, Record};
use esker_tests::{assert_has, eventually};

use super::{Migration, assert_refuses, cut_over, put, read, spawn_mirror, table, transact, write};
use crate::log::create_topic;

const TRANSACTIONS_PER_KILL: usize = 10;

pub async fn fill_esker(Migration { esker, .. }: &Migration) {
    esker.grow_topic("events", 4).await.unwrap();
    write(esker, "events", 50).await.unwrap();
    put(esker, "events", "late", None).await;
    let settings = [("retention.ms", "123456789"), ("write.caching", "true")];
    create_topic(esker, "later", 1, &settings).await;
    write(esker, "later", 10).await.unwrap();
    esker.truncate("later", 0, 4).await.unwrap();
    // Kafka would refuse every record if it got this limit first.
    let limit = [("message.timestamp.before.max.ms".to_owned(), Some("0".to_owned()))];
    esker.alter_settings("later", &limit).await.unwrap();
    create_topic(esker, "stamped", 1, &[("message.timestamp.type", "LogAppendTime")]).await;
    write(esker, "stamped", 3).await.unwrap();
    write(esker, "table", 20).await.unwrap();
    eventually("compaction has left gaps", async || read(esker, "table", 0).await.len() == 7).await;
}

/// Each run is killed as soon as Kafka has a part of its backlog.
pub async fn mirror_through_kills(Migration { kafka, kafka_address, node, .. }: &Migration) {
    for run in 0..4 {
        let steps = (0..TRANSACTIONS_PER_KILL).map(|it| format!("0:{run}.{it} commit 0:no abort"));
        transact(&node.bootstrap(), &steps.collect::<Vec<_>>().join(" ")).await;
        let end = async || kafka.offset("payments", 0, OffsetQuery::End).await.unwrap();
        let before = end().await;
        let mut mirror = spawn_mirror(node, kafka_address, &["--back", "--topic", "payments"]);
        eventually("Kafka has new records", async || {
            mirror.assert_running();
            end().await > before
        })
        .await;
        mirror.kill();
    }
}

pub async fn refuse_other_writes(Migration { kafka, kafka_address, node, esker }: &Migration) {
    let spawn = || spawn_mirror(node, kafka_address, &["--back", "--topic", "purged"]);
    let reason = "topic purged: partition 0 in Kafka has taken writes that Esker does not have";
    let end = async || kafka.offset("purged", 0, OffsetQuery::End).await.unwrap();
    // This group has stayed on Kafka, and is further on there.
    let ahead = positions(&[("purged", 6)]);
    kafka.commit_positions("ahead", &ahead).await.unwrap();
    esker.commit_positions("ahead", &positions(&[("purged", 5)])).await.unwrap();
    let running = spawn();
    write(esker, "purged", 2).await.unwrap();
    let position = positions(&[("purged", 7)]);
    esker.commit_positions("auditors", &position).await.unwrap();
    eventually("the records and the group have gone back", async || {
        kafka.positions("auditors").await.unwrap() == position
    })
    .await;
    assert_eq!(kafka.positions("ahead").await.unwrap(), ahead);
    put(kafka, "purged", "stray", Some("x")).await;
    assert_refuses(running, reason).await;

    // The stray record is found although Esker is as long, and even after it has expired.
    write(esker, "purged", 1).await.unwrap();
    assert_refuses(spawn(), reason).await;
    kafka.truncate("purged", 0, 8).await.unwrap();
    assert_refuses(spawn(), reason).await;
    assert_eq!(end().await, 8);

    kafka.delete_topic("purged").await.unwrap();
    eventually("Kafka has deleted the topic", async || kafka.topic("purged").await.is_err()).await;
}

pub async fn cut_over_and_compare(migration: &Migration) {
    let Migration { kafka, kafka_address, node, esker } = migration;
    // One group stands at a record, and the other at the end, after markers and aborted records.
    let payments = read(esker, "payments", 0).await;
    let end = esker.offset("payments", 0, OffsetQuery::End).await.unwrap();
    let halfway = [("payments", payments[25].0), ("later", 6), ("events", 5)];
    esker.commit_positions("halfway", &positions(&halfway)).await.unwrap();
    esker.commit_positions("done", &positions(&[("payments", end)])).await.unwrap();
    assert_eq!(table(kafka, "accounts", 0).await["bob"].as_deref(), Some("open"));

    let done = cut_over(node, kafka_address, &["--back"]).await;
    assert_has(&done.stdout(), "Cut over 7 topics");
    assert_has(&done.stdout(), &format!("Point the clients back to {kafka_address}."));
    for notice in [
        "Topic later: skipped write.caching=true.",
        "Topic later: set message.timestamp.before.max.ms=0 in Kafka.",
        "Offsets 0 to 4 of later-0 left the source uncopied.",
        "Topic stamped has LogAppendTime",
        "has deleted: \"bob\".",
    ] {
        assert_has(&done.stderr(), notice);
    }
    assert_same_records(kafka, esker).await;
    let retention = kafka.settings("later").await.unwrap().remove("retention.ms").unwrap();
    assert_eq!(retention.value.unwrap(), "123456789");

    let copies = read(kafka, "payments", 0).await;
    assert_eq!(copies.len(), 2 + 4 * TRANSACTIONS_PER_KILL);
    assert!(copies[25].0 < payments[25].0);
    let halfway = [("payments", copies[25].0), ("later", 2), ("events", 5)];
    assert_eq!(kafka.positions("halfway").await.unwrap(), positions(&halfway));
    let end = kafka.offset("payments", 0, OffsetQuery::End).await.unwrap();
    assert_eq!(kafka.positions("done").await.unwrap(), positions(&[("payments", end)]));

    // Once the clients are back on Kafka, another run leaves their records and positions alone.
    transact(kafka_address, "0:home commit").await;
    let moved = positions(&[("payments", end + 1)]);
    kafka.commit_positions("done", &moved).await.unwrap();
    let again = cut_over(node, kafka_address, &["--back"]).await;
    assert_has(&again.stderr(), "Topic payments has gone back already.");
    assert_eq!(kafka.positions("done").await.unwrap(), moved);
}

async fn assert_same_records(kafka: &Client, esker: &Client) {
    for partition in 0..4 {
        let originals = read(esker, "events", partition).await;
        assert_eq!(read(kafka, "events", partition).await, originals);
    }
    for (topic, partition) in [("payments", 0), ("payments", 1), ("later", 0), ("purged", 0)] {
        let records = async |side| -> Vec<Record> {
            read(side, topic, partition).await.into_iter().map(|(_, record)| record).collect()
        };
        assert_eq!(records(kafka).await, records(esker).await, "{topic}-{partition}");
    }
    for topic in ["table", "accounts", "stamped"] {
        let values = async |side| {
            let mut values = table(side, topic, 0).await;
            values.retain(|_, value| value.is_some());
            values
        };
        assert_eq!(values(kafka).await, values(esker).await, "{topic}");
    }
}

/// A group's positions in partition 0 of some topics.
fn positions(offsets: &[(&str, i64)]) -> Positions {
    let position = |&(topic, offset): &(&str, i64)| ((topic.into(), 0), (offset, "a note".into()));
    offsets.iter().map(position).collect()
}
