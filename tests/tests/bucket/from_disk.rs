//! `esker restore --from-disk` adds what a surviving data directory has.

use std::fs;
use std::path::Path;

use esker_client::{OffsetQuery, Offsets};
use esker_segment::batch::Builder;
use esker_tests::{Esker, Process, StoreFault, assert_has, eventually, files_under};
use kafka_protocol::ResponseError::KafkaStorageError;
use tempfile::TempDir;

use crate::log::{LONG_AGO_MS, Log, create_topic, turn_tails_off};
use crate::program::Program;
use crate::store::{Store, assert_fails_saying, connect, holds};

const UNTIERED: (&str, &str) = ("remote.storage.enable", "false");
const COMPACTED: [(&str, &str); 4] = [
    UNTIERED,
    ("cleanup.policy", "compact"),
    ("min.cleanable.dirty.ratio", "0"),
    ("fragment.ms", "100"),
];

fn contents(directory: &Path) -> Vec<(Vec<u8>, String)> {
    let names = files_under(directory).into_iter().map(|(name, _)| name);
    names.map(|name| (fs::read(directory.join(&name)).unwrap(), name)).collect()
}

async fn put(table: &Log, rows: &[(&str, &str)]) {
    let mut builder = Builder::new();
    for (key, value) in rows {
        builder.push(LONG_AGO_MS, Some(key.as_bytes()), Some(value.as_bytes()), &[]);
    }
    table.produce(builder.finish()).await.unwrap();
}

async fn await_table(node: &Esker, values: &str) {
    let what = format!("the table has {values:?}");
    eventually(&what, async || node.run(&["consume", "table"]).await == values).await;
}

#[tokio::test]
async fn the_last_of_three_disks_gives_every_acknowledged_record() {
    let store = Store::start().await;
    let mut lost = Esker::start_cluster(3, |node| store.attach(node)).await;
    let client = connect(&lost[0]).await;
    turn_tails_off(&client).await;
    let mut tiered = Log::create(&client, "tiered", &[]).await;
    let mut untiered = Log::create(&client, "untiered", &[UNTIERED]).await;
    let table = Log::create(&client, "table", &COMPACTED).await;
    tiered.publish(64).await;
    put(&table, &[("a", "old"), ("b", "kept"), ("a", "new")]).await;
    await_table(&lost[0], "kept\nnew\n").await;

    // From here on, nothing is acknowledged unless both of the other nodes have it.
    assert!(lost[2].terminate().await.success());
    tiered.write(64).await;
    untiered.write(64).await;
    put(&table, &[("c", "last")]).await;
    client.commit("readers", "tiered", &Offsets::from([(0, 100)])).await.unwrap();

    let (restored, survivor) = (store.node(), lost[0].data_directory());
    let restore = |directory: &Path| {
        Process::spawn(store.restore_command(&restored).arg("--from-disk").arg(directory))
    };
    assert_fails_saying(&mut restore(&survivor), "is in use by a running esker").await;
    lost[..2].iter_mut().for_each(Esker::kill);
    lost[1..].iter_mut().for_each(Esker::wipe);
    let empty = TempDir::new().unwrap();
    assert_fails_saying(&mut restore(empty.path()), "is not a node's data directory").await;
    assert_eq!(files_under(empty.path()), []);
    assert_eq!(store.keys("owners/").await.len(), 1, "a failed restore fenced the cluster");

    let before = contents(&survivor);
    let mut process = restore(&survivor);
    assert!(process.wait().await.success(), "{}", process.stderr());
    assert_has(&process.stderr(), "The disks have 132 offsets beyond the store's.");
    assert!(contents(&survivor) == before, "the restore changed the surviving directory");
    let mut without_disks = Process::spawn(&mut store.restore_command(&restored));
    assert_fails_saying(&mut without_disks, "an earlier restore took from surviving disks").await;
    assert!(restore(&survivor).wait().await.success(), "a restore can be repeated");
    lost[0].wipe();

    let seed = restored.peer_address();
    let mut restored = restored.in_cluster(1, &seed).start().await;
    let client = connect(&restored).await;
    let mut logs = [tiered.through(&client), untiered.through(&client)];
    for log in &mut logs {
        log.assert_holds_from(0).await;
        log.write(32).await;
    }
    await_table(&restored, "kept\nnew\nlast\n").await;
    put(&table.through(&client), &[("b", "newer")]).await;
    restored.kill();
    restored.restart().await;

    // Two nodes join, and then serve everything without the restored one.
    let mut joined = Vec::new();
    for id in [2, 3] {
        joined.push(store.node().in_cluster(id, &seed).start().await);
    }
    eventually("every partition has three replicas in sync", async || {
        let status = client.cluster_status().await.unwrap();
        let topics = client.metadata(None).await.unwrap().topics;
        let mut partitions = topics.iter().filter(|it| !it.internal).flat_map(|it| &it.partitions);
        partitions.all(|partition| partition.in_sync.len() == 3)
            && (status.nodes.len(), status.under_replicated, status.moving) == (3, 0, 0)
    })
    .await;
    restored.assert_no_crash();
    restored.kill();
    let client = connect(&joined[0]).await;
    for log in &logs {
        log.through(&client).assert_holds_from(0).await;
    }
    await_table(&joined[0], "new\nlast\nnewer\n").await;
    assert_eq!(client.committed("readers").await.unwrap()["tiered"][&0], 100);
    joined[0].run(&["tier", "flush"]).await;
    joined[0].run(&["tier", "verify"]).await;
    joined.iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_cluster_without_a_store_is_restored_from_a_disk() {
    let storeless = || Esker::new().flag("--object-store", "none");
    let mut lost = storeless().start().await;
    let client = connect(&lost).await;
    let mut log = Log::create(&client, "events", &[]).await;
    log.write(64).await;
    client.commit("readers", "events", &Offsets::from([(0, 20)])).await.unwrap();
    lost.kill();

    let (restored, survivor) = (storeless(), lost.data_directory());
    let restore_into = |directory: &Path| {
        let mut restore = restored.command(&["restore", "--object-store", "none", "--from-disk"]);
        Process::spawn(restore.arg(&survivor).arg("--data-dir").arg(directory))
    };
    let mut diskless = Process::spawn(&mut restored.command(&["restore", "--object-store=none"]));
    assert_fails_saying(&mut diskless, "name them with --from-disk").await;
    let before = contents(&survivor);
    assert_fails_saying(&mut restore_into(&survivor.join("inside")), "is only read").await;
    let roundabout = survivor.with_file_name("new").join("..").join(survivor.file_name().unwrap());
    assert_fails_saying(&mut restore_into(&roundabout.join("inside")), "has `..` after").await;
    let mut process = restore_into(&restored.data_directory());
    assert!(process.wait().await.success(), "{}", process.stderr());
    assert!(contents(&survivor) == before, "the restore changed the surviving directory");

    let mut restored = restored.start().await;
    let mut log = log.through(&connect(&restored).await);
    log.write(32).await;
    log.assert_holds_from(0).await;
    assert_eq!(log.client.committed("readers").await.unwrap()["events"][&0], 20);
    restored.assert_no_crash();
}

/// Commits one transaction in the topic `ledger`, with `offset` for the group `writer`. Returns once
/// the group and both partitions have their markers. A record is `partition:key:value`.
async fn transact(node: &Esker, records: [&str; 2], offset: i64) {
    let mut command =
        Program::ConfluentKafka.command("transact", &node.bootstrap(), &["ledger", "writer"]);
    Process::run(command.args(records).arg(format!("@{offset}")).arg("commit"), "").await;
    let client = connect(node).await;
    eventually("the markers are written", async || {
        let stable = client.offsets("ledger", &[0, 1], OffsetQuery::Latest).await.unwrap();
        let committed = client.committed("writer").await.unwrap();
        stable == client.offsets("ledger", &[0, 1], OffsetQuery::End).await.unwrap()
            && committed.get("ledger").is_some_and(|offsets| offsets[&0] == offset)
    })
    .await;
}

/// Commits two transactions. The second stays pending, because the store goes down before it.
async fn leave_commit_pending(store: &Store, node: &Esker, settings: &[(&str, &str)]) {
    create_topic(&connect(node).await, "ledger", 2, settings).await;
    transact(node, ["0:account:first debit", "1:account:first credit"], 1).await;
    node.run(&["tier", "flush"]).await;
    store.proxy.set(StoreFault::Down);
    transact(node, ["0:account:second debit", "1:account:second credit"], 2).await;
}

async fn read_ledger(node: &Esker, partition: &str) -> String {
    node.run(&["consume", "ledger", "--partition", partition]).await
}

#[tokio::test]
async fn a_pending_commit_stands_though_one_of_its_markers_is_truncated() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    leave_commit_pending(&store, &lost, &[UNTIERED]).await;
    let (client, logs) = (connect(&lost).await, lost.data_directory().join("logs"));
    let has_segment = || {
        let mut files = files_under(&logs).into_iter().map(|(name, _)| fs::read(logs.join(name)));
        files.any(|bytes| bytes.is_ok_and(|bytes| holds(&bytes, "second debit")))
    };
    eventually("a segment has the record", async || has_segment()).await;
    let end = client.offsets("ledger", &[0], OffsetQuery::End).await.unwrap()[&0];
    assert_eq!(client.truncate("ledger", 0, end).await.unwrap(), end);
    eventually("the segment with the marker is removed", async || !has_segment()).await;
    lost.kill();
    store.proxy.set(StoreFault::None);

    let restored = store.node();
    let mut restore = store.restore_command(&restored);
    Process::run(restore.arg("--from-disk").arg(lost.data_directory()), "").await;
    let mut restored = restored.start().await;
    assert_eq!(read_ledger(&restored, "0").await, "");
    assert_eq!(read_ledger(&restored, "1").await, "first credit\nsecond credit\n");
    assert_eq!(connect(&restored).await.committed("writer").await.unwrap()["ledger"][&0], 2);
    restored.assert_no_crash();
}

/// The producer kills the node at once, which is usually before the markers are on the disk.
#[tokio::test]
async fn a_commit_stands_though_the_node_is_lost_as_soon_as_it_has_answered() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    create_topic(&connect(&lost).await, "ledger", 2, &[]).await;
    let kill = format!("kill={}", lost.process().id());
    let steps = ["ledger", "writer", "0:debit", "1:credit", "@1", "commit", &kill];
    Process::run(&mut Program::ConfluentKafka.command("transact", &lost.bootstrap(), &steps), "")
        .await;
    lost.process().wait().await;

    let restored = store.node();
    let mut restore = store.restore_command(&restored);
    Process::run(restore.arg("--from-disk").arg(lost.data_directory()), "").await;
    let mut restored = restored.start().await;
    assert_eq!(read_ledger(&restored, "0").await, "debit\n");
    assert_eq!(read_ledger(&restored, "1").await, "credit\n");
    assert_eq!(connect(&restored).await.committed("writer").await.unwrap()["ledger"][&0], 1);
    restored.assert_no_crash();
}

#[tokio::test]
async fn compaction_keeps_what_a_commit_has_replaced_until_the_commit_is_released() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let table = Log::create(&connect(&node).await, "table", &COMPACTED).await;
    put(&table, &[("a", "old")]).await;
    leave_commit_pending(&store, &node, &COMPACTED).await;
    // In the time of these passes, the ledger would have had its own.
    for value in ["one", "two", "three"] {
        put(&table, &[("a", "old"), ("a", value)]).await;
        await_table(&node, &format!("{value}\n")).await;
    }
    assert_eq!(read_ledger(&node, "0").await, "first debit\nsecond debit\n");

    store.proxy.set(StoreFault::None);
    eventually("the ledger is compacted", async || {
        read_ledger(&node, "0").await == "second debit\n"
    })
    .await;
    node.assert_no_crash();
}

#[tokio::test]
async fn a_commit_from_a_disk_stays_whole_if_the_restored_cluster_is_lost_at_once() {
    for publishes_offsets in [false, true] {
        let store = Store::start().await;
        let mut lost = store.node().start().await;
        leave_commit_pending(&store, &lost, &[]).await;
        lost.kill();
        store.proxy.set(StoreFault::None);

        // No root of the first restored cluster ever reaches the bucket.
        let without_roots = store.with_own_proxy().await;
        let first = without_roots.node();
        let mut restore = store.restore_command(&first);
        Process::run(restore.arg("--from-disk").arg(lost.data_directory()), "").await;
        without_roots.proxy.set(StoreFault::HoldRoots);
        let mut first = first.start().await;
        if publishes_offsets {
            eventually("the restored node publishes its four shards", async || {
                let keys = store.keys("/state/groups-").await;
                keys.iter().filter(|key| key.contains("/0000000002-")).count() >= 4
            })
            .await;
        }
        first.assert_no_crash();
        first.kill();

        let second = store.node();
        store.restore(&second).await;
        let mut second = second.start().await;
        assert_eq!(read_ledger(&second, "0").await, "first debit\nsecond debit\n");
        assert_eq!(read_ledger(&second, "1").await, "first credit\nsecond credit\n");
        assert_eq!(connect(&second).await.committed("writer").await.unwrap()["ledger"][&0], 2);
        second.run(&["tier", "flush"]).await;
        second.run(&["tier", "verify"]).await;
        second.assert_no_crash();
    }
}

#[tokio::test]
async fn a_commit_is_released_while_the_disk_is_full() {
    let store = Store::start().await;
    let mut node = store.node().flag("--disk-limit", "8MiB").start().await;
    let mut filler = Log::create(&connect(&node).await, "filler", &[UNTIERED]).await;
    leave_commit_pending(&store, &node, &[("fragment.ms", "100")]).await;
    transact(&node, ["0:account:third debit", "1:account:third credit"], 3).await;
    eventually("the disk is full", async || {
        filler.try_write(128).await.is_err_and(|error| error.code() == Some(KafkaStorageError))
    })
    .await;

    store.proxy.set(StoreFault::None);
    eventually("a fragment has passed the second commit's marker", async || {
        !store.keys_holding(".fragment", "third debit").await.is_empty()
    })
    .await;
    node.assert_no_crash();
}

#[tokio::test]
async fn turning_tails_off_releases_a_commit_while_the_store_is_down() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    leave_commit_pending(&store, &node, &COMPACTED).await;
    turn_tails_off(&connect(&node).await).await;
    eventually("the ledger is compacted", async || {
        read_ledger(&node, "0").await == "second debit\n"
    })
    .await;
    node.assert_no_crash();
}
