//! One of three replicas is on a full disk, and the other two go on without it.

use std::time::Duration;

use esker_tests::{Esker, Process, StoreFault, assert_has, eventually, files_under};
use tokio::time::sleep;

use crate::log::Log;
use crate::store::{Store, assert_fails_saying, connect};

/// The disk limit and the segment size, in records of 1 KiB each.
const MIB: i64 = 1024;

/// Returns the log, a follower that does not come to lead it, and the other two nodes.
async fn start(store: &Store, settings: &[(&str, &str)]) -> (Log, Esker, Vec<Esker>) {
    let mut nodes = Esker::start_cluster(3, |node| store.attach(node)).await;
    let mut log = Log::create(&connect(&nodes[0]).await, "events", settings).await;
    log.write(1).await;
    let topic = log.client.topic("events").await.unwrap();
    let partition = &topic.partitions[0];
    let id = partition.replicas[1..].iter().find(|id| Some(**id) != partition.leader).unwrap();
    let follower = nodes.remove(*id as usize - 1);
    (log.through(&connect(&nodes[0]).await), follower, nodes)
}

async fn restart_with_limit(mut node: Esker) -> Esker {
    node.kill();
    node.flag("--disk-limit", "1MiB").start().await
}

async fn write_until_out_of_sync(log: &mut Log, follower: &Esker) {
    eventually("the follower is full", async || follower.log().contains("the disk is full")).await;
    log.write(MIB).await;
    eventually("the follower is out of sync", async || {
        log.write(1).await;
        log.client.topic("events").await.unwrap().partitions[0].in_sync.len() == 2
    })
    .await;
}

fn kib_on_disk(node: &Esker) -> i64 {
    let files = files_under(&node.data_directory().join("logs"));
    let segments = files.iter().filter(|(name, _)| name.ends_with(".segment"));
    segments.map(|(_, size_bytes)| size_bytes).sum::<u64>() as i64 / 1024
}

#[tokio::test]
async fn a_restore_does_not_silently_leave_out_a_full_followers_records() {
    let store = Store::start().await;
    let settings = [("remote.storage.enable", "false"), ("segment.bytes", "1048576")];
    let (mut log, follower, mut others) = start(&store, &settings).await;
    log.write(4 * MIB).await;
    eventually("the follower has the records", async || kib_on_disk(&follower) >= 4 * MIB).await;
    let mut follower = restart_with_limit(follower).await;
    write_until_out_of_sync(&mut log, &follower).await;

    // The follower learns of this only from its leader's state, and stays full.
    let (held, cut) = (kib_on_disk(&follower), 3 * MIB / 2);
    assert_eq!(log.client.truncate("events", 0, cut).await, Ok(cut));
    eventually("the follower evicts", async || kib_on_disk(&follower) < held - MIB / 2).await;
    follower.kill();
    others.iter_mut().for_each(Esker::kill);

    let restored = store.node();
    let restore = || {
        let mut command = store.restore_command(&restored);
        command.arg("--from-disk").arg(follower.data_directory());
        command
    };
    let name = "the log of partition 0 of \"events\"";
    let mut refused = Process::spawn(&mut restore());
    assert_fails_saying(&mut refused, name).await;
    assert_has(&refused.stderr(), "--skip-damaged");
    assert_eq!(store.keys("owners/").await.len(), 1, "a failed restore fenced the cluster");

    let mut skipping = Process::spawn(restore().args(["--dry-run", "--skip-damaged"]));
    assert!(skipping.wait().await.success(), "{}", skipping.stderr());
    assert_has(&skipping.stderr(), &format!("Would leave out {name}"));

    let mut whole = Process::spawn(restore().arg("--from-disk").arg(others[0].data_directory()));
    assert!(whole.wait().await.success(), "{}", whole.stderr());
    assert!(!whole.stderr().contains("Left out"), "{}", whole.stderr());
    assert_has(&whole.stderr(), &format!("The disks have {} offsets", log.end() - cut));
}

#[tokio::test]
async fn truncated_records_stay_recoverable_while_a_majority_has_room() {
    let store = Store::start().await;
    let (mut log, follower, others) = start(&store, &[]).await;
    let follower = restart_with_limit(follower).await;
    store.proxy.set(StoreFault::Down);
    log.write(2 * MIB).await;
    write_until_out_of_sync(&mut log, &follower).await;

    let end = log.end();
    assert_eq!(log.client.truncate("events", 0, end).await, Ok(end));
    // Without a majority that has room, the leader would give the records up after 10 seconds.
    sleep(Duration::from_secs(13)).await;
    store.proxy.set(StoreFault::None);
    eventually("the records are uploaded", async || {
        log.client.tier_flush(Some("events")).await.complete().is_ok()
    })
    .await;
    eventually("the follower has room, and is in sync", async || {
        log.client.topic("events").await.unwrap().partitions[0].in_sync.len() == 3
    })
    .await;
    let recovered = others[0].run(&["topic", "recover", "events"]).await;
    assert_has(&recovered, &format!("Recovered {end} offsets"));
    log.assert_holds_from(0).await;
}
