//! Compacted topics through a store outage, and a replica that was away.

use std::fs;

use esker_segment::batch::Builder;
use esker_tests::files_under;

use crate::checker::Record;
use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{LONG_AGO_MS, Log, NO_UNDO};
use crate::wait::{expect, until};

const EAGER_COMPACTION: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("min.cleanable.dirty.ratio", "0"),
    ("fragment.ms", "100"),
    ("delete.retention.ms", "0"),
];

async fn write(log: &Log, rows: &[(&str, Option<&str>)]) {
    let mut builder = Builder::new();
    for (key, value) in rows {
        builder.push(LONG_AGO_MS, Some(key.as_bytes()), value.map(str::as_bytes), &[]);
    }
    log.produce(builder.finish()).await.unwrap();
}

/// The topic's offsets and values. A tombstone fails the test.
async fn read(cluster: &Cluster, topic: &str) -> Vec<(i64, String)> {
    let printed = cluster.run(&["consume", topic, "--json"]).await;
    printed.lines().map(Record::from_json).map(|it| (it.offset, it.value)).collect()
}

async fn await_count(cluster: &Cluster, topic: &str, count: usize) {
    until(&format!("{topic} has {count} records"), async || {
        expect(cluster.run(&["consume", topic, "--json"]).await, |it| it.lines().count() == count)
    })
    .await;
}

#[tokio::test]
async fn a_store_outage_a_restart_and_a_failover_leave_a_compacted_topic_readable() {
    let mut cluster = Cluster::start().await;
    let settings = [&EAGER_COMPACTION[..], &[NO_UNDO]].concat();
    let log = Log::create(&cluster.client(1).await, "table", &settings).await;
    write(&log, &[("a", Some("old")), ("b", Some("kept"))]).await;
    write(&log, &[("a", Some("new"))]).await;
    await_count(&cluster, "table", 2).await;
    until("each node has a copy of the one fragment", async || {
        let copies =
            cluster.nodes.values().map(|it| files_under(&it.data_directory().join("copies")));
        let stored = cluster.minio.objects().into_iter().filter(|it| it.0.ends_with(".fragment"));
        expect((Vec::from_iter(copies), Vec::from_iter(stored)), |(copies, stored)| {
            let is_copy = |name: &str| {
                stored.len() == 1 && name.rsplit('/').next() == stored[0].0.rsplit('/').next()
            };
            copies.iter().all(|files| matches!(&files[..], [(name, 1..)] if is_copy(name)))
        })
    })
    .await;

    cluster.minio.process.kill();
    let expected = [(1, "kept".to_owned()), (2, "new".to_owned())];
    cluster.kill(&INITIAL_NODES);
    cluster.restart(&INITIAL_NODES).await;
    assert_eq!(read(&cluster, "table").await, expected);
    let leader = cluster.await_partitions("table", "has a leader", |it| it.leader.is_some()).await;
    let leader = leader[0].leader.unwrap();
    cluster.kill(&[leader]);
    assert_eq!(read(&cluster, "table").await, expected);
    cluster.nodes.remove(&leader);
    cluster.finish();
}

/// Kafka's replica would keep the value, and never see the tombstone.
#[tokio::test]
async fn a_replica_that_was_away_revives_no_deleted_key() {
    let mut cluster = Cluster::start().await;
    for (topic, is_tiered) in [("tiered", "true"), ("untiered", "false")] {
        let settings = [&EAGER_COMPACTION[..], &[("remote.storage.enable", is_tiered)]].concat();
        let mut log = Log::create(&cluster.client(1).await, topic, &settings).await;
        write(&log, &[("gone", Some("replaced")), ("gone", Some("value")), ("b", Some("kept"))])
            .await;
        await_count(&cluster, topic, 2).await;

        until("no replica's disk has the replaced value", async || {
            let directories = cluster.nodes.values().map(|it| it.data_directory().join("logs"));
            let files = directories.flat_map(|logs| {
                files_under(&logs).into_iter().flat_map(move |(name, _)| fs::read(logs.join(name)))
            });
            let holders = files.filter(|file| file.windows(8).any(|part| part == b"replaced"));
            expect(holders.count(), |count| *count == 0)
        })
        .await;

        let away = cluster.settled_leaders(topic).await[0];
        cluster.kill(&[away]);
        log.client = cluster.client(others(away)[0]).await;
        write(&log, &[("gone", None)]).await;
        await_count(&cluster, topic, 1).await;
        cluster.restart(&[away]).await;
        assert_eq!(cluster.settled_leaders(topic).await, [away]);
        assert_eq!(read(&cluster, topic).await, [(2, "kept".to_owned())], "{topic}");
    }
    cluster.finish();
}
