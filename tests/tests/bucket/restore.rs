//! `esker restore` rebuilds a cluster from its bucket.

use std::fs;

use bytes::Bytes;
use esker_client::{Client, Offsets};
use esker_segment::batch::{Batches, Builder, Compression};
use esker_tests::{Esker, Process, assert_has, eventually};
use tempfile::TempDir;

use crate::log::{Log, batch, create_topic, new_producer_id, turn_tails_off};
use crate::store::{Store, assert_fails_saying, connect, topic_folder};

/// Appends 8 records as an idempotent producer, and returns their batch.
async fn write_as(log: &mut Log, producer_id: i64, sequence: i32) -> Bytes {
    let entries = log.next_entries(8);
    let sent = batch(Builder::new().producer(producer_id, 0, sequence), &entries);
    assert_eq!(log.produce(sent.clone()).await, Ok(log.end()), "the batch of sequence {sequence}");
    log.entries.extend(entries);
    sent
}

/// The leader epoch of the last batch, which is on the disk.
async fn last_epoch(log: &Log) -> i32 {
    let fetched = log.fetch(log.end() - 1).await.unwrap();
    Batches(&fetched).next().expect("the last batch is served at once").unwrap().0.leader_epoch
}

async fn committed_offset(client: &Client, group: &str) -> Option<i64> {
    client.committed(group).await.unwrap().get("events").map(|offsets| offsets[&0])
}

#[tokio::test]
async fn a_lost_node_is_restored_to_its_published_state() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    let client = connect(&lost).await;
    turn_tails_off(&client).await;
    let mut log = Log::create(&client, "events", &[("max.message.bytes", "500000")]).await;
    create_topic(&client, "empty", 2, &[("retention.ms", "-1")]).await;
    Log::create(&client, "deleted", &[]).await.publish(8).await;
    client.delete_topic("deleted").await.unwrap();
    let settings = [client.settings("events").await, client.settings("empty").await];

    log.publish(64).await;
    let producer_id = new_producer_id(&client).await;
    let last_published = write_as(&mut log, producer_id, 0).await;
    assert_eq!(client.truncate("events", 0, 5).await, Ok(5));
    log.flush().await;

    // These records never reach the bucket, but a committed offset that points among them does.
    let mut unpublished = log.through(&client);
    unpublished.write(32).await;
    let old_epoch = last_epoch(&unpublished).await;
    for (group, offset) in [("behind", 20), ("ahead", 100)] {
        client.commit(group, "events", &Offsets::from([(0, offset)])).await.unwrap();
    }
    lost.run(&["tier", "flush", "empty"]).await;
    let unpublished_producer_id = new_producer_id(&client).await;
    lost.kill();

    let store = store.with_own_proxy().await;
    let restored = store.node();
    let recovered = [("empty", 0, 0, 0), ("empty", 1, 0, 0), ("events", 0, 5, 72)];
    let recovered = recovered.map(|(topic, index, start, end)| (topic.into(), index, start, end));
    assert_eq!(store.restore(&restored).await, recovered);
    let downloads = store.fragment_requests("GET");
    assert!(downloads.is_empty(), "the restore read fragments: {downloads:#?}");

    let mut restored = restored.start().await;
    let client = connect(&restored).await;
    let topics = client.metadata(None).await.unwrap().topics;
    let topics = topics.iter().filter(|topic| !topic.internal);
    let topics: Vec<_> =
        topics.map(|topic| (topic.name.as_str(), topic.partitions.len())).collect();
    assert_eq!(topics, [("empty", 2), ("events", 1)]);
    assert_eq!([client.settings("events").await, client.settings("empty").await], settings);
    let mut log = log.through(&client);
    log.assert_holds_from(5).await;

    assert_eq!(log.produce(last_published).await, Ok(64), "a retry must be deduplicated");
    write_as(&mut log, producer_id, 8).await;
    let (new_epoch, next_id) = (last_epoch(&log).await, new_producer_id(&client).await);
    assert!(new_epoch > old_epoch, "the leader epoch went from {old_epoch} to {new_epoch}");
    assert!(next_id > unpublished_producer_id, "producer id {next_id} may be in use");

    // The log now grows past the old committed offset. A group whose offset the restore had not
    // moved back would skip records.
    log.write(64).await;
    assert_eq!(committed_offset(&client, "behind").await, Some(20));
    assert_eq!(committed_offset(&client, "ahead").await, Some(72));

    log.evict().await;
    restored.run(&["tier", "gc"]).await;
    restored.run(&["tier", "verify"]).await;
    log.assert_holds_from(5).await;
    restored.assert_no_crash();
}

fn assert_wrote_nothing(store: &Store) {
    let requests = store.proxy.requests();
    assert!(
        !requests.is_empty() && requests.iter().all(|request| request.method == "GET"),
        "{requests:#?}"
    );
}

#[tokio::test]
async fn restore_refuses_a_running_cluster_even_when_idle() {
    let store = Store::start().await;
    let mut old = store.node().flag("--canary-interval", "0s").start().await;
    let mut log = Log::create(&connect(&old).await, "events", &[]).await;
    log.publish(64).await;

    let restore_store = store.with_own_proxy().await;
    let (restored, dry_run_target) = (restore_store.node(), restore_store.node());
    let mut refused =
        Process::spawn(&mut restore_store.restore_command_with_heartbeat_check(&restored));
    let mut dry_run = Process::spawn(
        restore_store.restore_command_with_heartbeat_check(&dry_run_target).arg("--dry-run"),
    );
    for part in ["signs of life", "node 1", "--take-over"] {
        assert_fails_saying(&mut refused, part).await;
    }
    assert!(dry_run.wait().await.success(), "{}", dry_run.stderr());
    assert_has(&dry_run.stderr(), "signs of life");
    assert_has(&dry_run.stdout(), "\"end\": 64");
    assert!(!dry_run_target.data_directory().exists(), "a dry run made its data directory");
    assert_wrote_nothing(&restore_store);
    log.publish(64).await;
    old.assert_quiet();

    old.kill();
    let printed =
        Process::run(&mut restore_store.restore_command_with_heartbeat_check(&restored), "").await;
    assert_has(&printed, "\"end\": 128");
    let restored = restored.start().await;
    log.through(&connect(&restored).await).assert_holds_from(0).await;
}

/// Follows "A recovery drill" in `docs/runbook.md`.
#[tokio::test]
async fn the_recovery_drill_neither_fences_nor_changes_the_live_cluster() {
    let store = Store::start().await;
    let mut live = store.node().start().await;
    let client = connect(&live).await;
    let mut log = Log::create(&client, "events", &[]).await;
    let (mut entries, now_ms) = (log.next_entries(8), jiff::Timestamp::now().as_millisecond());
    entries.iter_mut().for_each(|entry| entry.timestamp_ms = now_ms);
    log.append(Compression::None, entries).await;
    client.commit("readers", "events", &Offsets::from([(0, 4)])).await.unwrap();
    live.run(&["tier", "flush"]).await;
    let (owners, fragments) = (store.keys("owners/").await, store.fragments().await);

    let reader = store.with_own_proxy().await;
    let mut dry_run = Process::spawn(reader.command("restore").arg("--dry-run"));
    assert!(dry_run.wait().await.success(), "{}", dry_run.stderr());
    assert_has(&dry_run.stderr(), "signs of life");
    let replayed = reader.replay(&["events", "--from", "1 minute ago"]).await;
    assert_eq!(replayed, live.run(&["consume", "events"]).await);
    assert_wrote_nothing(&reader);

    // This stands in for `aws s3 sync`.
    let copy = TempDir::new().unwrap();
    for key in store.keys("").await {
        let Some(bytes) = store.find(&key).await else { continue };
        let path = copy.path().join(&key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    let url = format!("file://{}", copy.path().display());
    let drill = Esker::new().flag("--object-store", &url);
    let mut restore = drill.command(&["restore", "--object-store", &url, "--data-dir"]);
    Process::run(restore.arg(drill.data_directory()), "").await;
    let mut drill = drill.start().await;
    drill.run(&["tier", "verify"]).await;
    log.through(&connect(&drill).await).assert_holds_from(0).await;
    assert!(drill.terminate().await.success());

    assert_eq!(store.keys("owners/").await, owners, "the drill fenced the live cluster");
    assert_eq!(store.fragments().await, fragments);
    assert_eq!(committed_offset(&client, "readers").await, Some(4));
    log.publish(8).await;
    log.assert_holds_from(0).await;
    live.run(&["tier", "verify"]).await;
    live.assert_quiet();
}

#[tokio::test]
async fn the_old_cluster_is_fenced_even_when_idle() {
    let store = Store::start().await;
    let mut old = store.node().start().await;
    let mut log = Log::create(&connect(&old).await, "events", &[]).await;
    log.publish(64).await;

    let restored = store.node();
    store.restore(&restored).await;
    assert_fails_saying(old.process(), "taken over").await;
    old.spawn();
    assert_fails_saying(old.process(), "taken over").await;

    let mut restored = restored.start().await;
    let mut log = log.through(&connect(&restored).await);
    log.publish(64).await;
    log.assert_holds_from(0).await;
    restored.assert_no_crash();
}

#[tokio::test]
async fn one_restored_directory_grows_into_a_three_node_cluster() {
    let store = Store::start().await;
    let lost = Esker::start_cluster(3, |node| store.attach(node)).await;
    let client = connect(&lost[0]).await;
    let mut log = Log::create(&client, "events", &[]).await;
    log.write(64).await;
    client.commit("readers", "events", &Offsets::from([(0, 20)])).await.unwrap();
    log.flush().await;
    drop(lost);

    let new_nodes = [store.node(), store.node(), store.node()];
    assert_eq!(store.restore(&new_nodes[0]).await, [("events".to_owned(), 0, 0, 64)]);
    let seeds = new_nodes.each_ref().map(Esker::peer_address).join(",");
    let new_nodes = (1..).zip(new_nodes).map(|(id, restored)| restored.in_cluster(id, &seeds));
    let mut new_nodes: Vec<_> = new_nodes.collect();
    new_nodes.iter_mut().for_each(Esker::spawn);
    for restored in &mut new_nodes {
        restored.ready().await;
    }
    let client = connect(&new_nodes[1]).await;
    eventually("the partition has three replicas in sync, and nothing moves", async || {
        let status = client.cluster_status().await.unwrap();
        let topic = client.topic("events").await;
        topic.is_ok_and(|topic| topic.partitions[0].in_sync.len() == 3)
            && (status.nodes.len(), status.under_replicated, status.moving) == (3, 0, 0)
    })
    .await;

    // The records, the groups and the catalog must all survive the loss of the node that was
    // restored.
    let mut log = log.through(&client);
    log.write(32).await;
    new_nodes[0].kill();
    log.assert_holds_from(0).await;
    log.write(32).await;
    assert_eq!(committed_offset(&client, "readers").await, Some(20));
    log.set("retention.ms", "-1").await;
    new_nodes[1..].iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_damaged_root_stops_a_restore_unless_its_topic_is_left_out() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    let client = connect(&lost).await;
    Log::create(&client, "spoilt", &[]).await.publish(32).await;
    let folder = topic_folder(&store.fragments().await[0]);
    let mut log = Log::create(&client, "events", &[]).await;
    log.publish(32).await;
    lost.kill();
    let keys = store.keys(&folder).await;
    let root = keys.iter().rfind(|key| key.contains("/roots/")).unwrap();
    store.put(root, "no root".into()).await;

    let restored = store.node();
    let mut strict_restore = Process::spawn(&mut store.restore_command(&restored));
    for part in [root, "\"spoilt\"", "--skip-damaged"] {
        assert_fails_saying(&mut strict_restore, part).await;
    }
    assert_eq!(store.keys("owners/").await.len(), 1, "a failed restore fenced the cluster");
    store.delete(root).await;
    let mut strict_restore = Process::spawn(&mut store.restore_command(&restored));
    assert_fails_saying(&mut strict_restore, "partition 0 of \"spoilt\" has fragments but no root")
        .await;
    let mut dry_run =
        Process::spawn(store.restore_command(&restored).args(["--dry-run", "--skip-damaged"]));
    assert!(dry_run.wait().await.success(), "{}", dry_run.stderr());
    assert_has(&dry_run.stderr(), "Partition 0 of \"spoilt\" has fragments but no root");
    store.put(root, "no root".into()).await;
    let mut skipping_restore =
        Process::spawn(store.restore_command(&restored).arg("--skip-damaged"));
    let (status, stderr) = (skipping_restore.wait().await, skipping_restore.stderr());
    assert!(status.success() && stderr.contains("Left out topic \"spoilt\""), "{status}: {stderr}");

    let mut restored = restored.start().await;
    let client = connect(&restored).await;
    let topics = client.metadata(None).await.unwrap().topics;
    assert_eq!(
        Vec::from_iter(topics.iter().map(|topic| &topic.name)),
        ["__consumer_offsets", "events"]
    );
    log.through(&client).assert_holds_from(0).await;
    restored.run(&["tier", "gc"]).await;
    assert_eq!(store.keys(&folder).await, keys, "the skipped topic's objects were changed");
    restored.assert_no_crash();
}

#[tokio::test]
async fn mistakes_are_refused_and_take_nothing_over() {
    let store = Store::start().await;
    let mut new_node = store.node();
    let mut from_empty_prefix = Process::spawn(&mut store.restore_command(&new_node));
    assert_fails_saying(&mut from_empty_prefix, &store.url).await;
    assert_eq!(store.keys("").await, [""; 0], "a restore wrote to an unused prefix");

    let mut owner = store.node().start().await;
    let mut log = Log::create(&connect(&owner).await, "events", &[]).await;
    log.publish(32).await;
    log.write(32).await;
    assert!(owner.terminate().await.success());
    let keys = store.keys("").await;

    new_node.spawn();
    assert_fails_saying(new_node.process(), "restore").await;
    assert_eq!(new_node.process().stdout(), "", "an empty node served a used prefix");
    let mut into_used_directory = Process::spawn(&mut store.restore_command(&owner));
    assert_fails_saying(&mut into_used_directory, owner.data_directory().to_str().unwrap()).await;
    assert_eq!(store.keys("").await, keys);

    owner.restart().await;
    log.flush().await;
    log.assert_holds_from(0).await;
    owner.assert_no_crash();
}
