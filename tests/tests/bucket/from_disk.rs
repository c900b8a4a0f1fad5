//! `esker restore --from-disk` adds what a surviving data directory has.

use std::fs;
use std::path::Path;

use esker_client::Offsets;
use esker_segment::batch::Builder;
use esker_tests::{Esker, Process, assert_has, eventually, files_under};
use tempfile::TempDir;

use crate::log::{LONG_AGO_MS, Log, turn_tails_off};
use crate::store::{Store, assert_fails_saying, connect};

const UNTIERED: (&str, &str) = ("remote.storage.enable", "false");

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
    let compacted = [
        UNTIERED,
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0"),
        ("fragment.ms", "100"),
    ];
    let table = Log::create(&client, "table", &compacted).await;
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
        let mut restore = restored.command(&["restore", "--from-disk"]);
        Process::spawn(restore.arg(&survivor).arg("--data-dir").arg(directory))
    };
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
