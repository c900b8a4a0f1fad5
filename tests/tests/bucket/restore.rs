//! `esker restore` rebuilds a cluster from its bucket.

use bytes::Bytes;
use esker_client::{Client, Offsets};
use esker_segment::batch::{Batches, Builder};
use esker_tests::{Esker, Process, assert_has, eventually};

use crate::log::{Log, batch, create_topic, new_producer_id};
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

async fn position(client: &Client, group: &str) -> Option<i64> {
    client.committed(group).await.unwrap().get("events").map(|offsets| offsets[&0])
}

#[tokio::test]
async fn a_lost_node_comes_back_as_it_was_published() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    let client = connect(&lost).await;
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

    // These records never reach the bucket, but a position among them does.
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
    let heir = store.node();
    let recovered = [("empty", 0, 0, 0), ("empty", 1, 0, 0), ("events", 0, 5, 72)];
    let recovered = recovered.map(|(topic, index, start, end)| (topic.into(), index, start, end));
    assert_eq!(store.restore(&heir).await, recovered);
    let downloads = store.fragment_requests("GET");
    assert!(downloads.is_empty(), "the restore read fragments: {downloads:#?}");

    let mut heir = heir.start().await;
    let client = connect(&heir).await;
    let topics = client.metadata(None).await.unwrap().topics;
    let topics = topics.iter().filter(|topic| !topic.internal);
    let topics: Vec<_> = topics.map(|it| (it.name.as_str(), it.partitions.len())).collect();
    assert_eq!(topics, [("empty", 2), ("events", 1)]);
    assert_eq!([client.settings("events").await, client.settings("empty").await], settings);
    let mut log = log.through(&client);
    log.assert_holds_from(5).await;

    assert_eq!(log.produce(last_published).await, Ok(64), "a retry is known for what it is");
    write_as(&mut log, producer_id, 8).await;
    let (new_epoch, next_id) = (last_epoch(&log).await, new_producer_id(&client).await);
    assert!(new_epoch > old_epoch, "the leader epoch went from {old_epoch} to {new_epoch}");
    assert!(next_id > unpublished_producer_id, "producer id {next_id} may be in use");

    // With the log past the old position, a group that was not moved would skip records.
    log.write(64).await;
    assert_eq!(position(&client, "behind").await, Some(20));
    assert_eq!(position(&client, "ahead").await, Some(72));

    log.evict().await;
    heir.run(&["tier", "gc"]).await;
    heir.run(&["tier", "verify"]).await;
    log.assert_holds_from(5).await;
    heir.assert_unharmed();
}

fn assert_wrote_nothing(store: &Store) {
    let requests = store.proxy.requests();
    assert!(!requests.is_empty() && requests.iter().all(|it| it.method == "GET"), "{requests:#?}");
}

#[tokio::test]
async fn a_cluster_is_refused_while_it_runs_even_when_idle() {
    let store = Store::start().await;
    let mut old = store.node().flag("--canary-interval", "0s").start().await;
    let mut log = Log::create(&connect(&old).await, "events", &[]).await;
    log.publish(64).await;

    let view = store.with_own_proxy().await;
    let (heir, rehearsal) = (view.node(), view.node());
    let mut refused = Process::spawn(&mut view.watchful_restore_command(&heir));
    let mut dry = Process::spawn(view.watchful_restore_command(&rehearsal).arg("--dry-run"));
    for part in ["signs of life", "node 1", "--take-over"] {
        assert_fails_saying(&mut refused, part).await;
    }
    assert!(dry.wait().await.success(), "{}", dry.stderr());
    assert_has(&dry.stderr(), "signs of life");
    assert_has(&dry.stdout(), "\"end\": 64");
    assert!(!rehearsal.data_directory().exists(), "a dry run made its data directory");
    assert_wrote_nothing(&view);
    log.publish(64).await;
    old.assert_quiet();

    old.kill();
    let printed = Process::run(&mut view.watchful_restore_command(&heir), "").await;
    assert_has(&printed, "\"end\": 128");
    let heir = heir.start().await;
    log.through(&connect(&heir).await).assert_holds_from(0).await;
}

#[tokio::test]
async fn the_old_cluster_is_fenced_even_when_idle() {
    let store = Store::start().await;
    let mut old = store.node().start().await;
    let mut log = Log::create(&connect(&old).await, "events", &[]).await;
    log.publish(64).await;

    let heir = store.node();
    store.restore(&heir).await;
    assert_fails_saying(old.process(), "taken over").await;
    old.spawn();
    assert_fails_saying(old.process(), "taken over").await;

    let mut heir = heir.start().await;
    let mut log = log.through(&connect(&heir).await);
    log.publish(64).await;
    log.assert_holds_from(0).await;
    heir.assert_unharmed();
}

#[tokio::test]
async fn three_nodes_grow_back_from_one_directory() {
    let store = Store::start().await;
    let lost = Esker::start_cluster(3, |node| store.attach(node)).await;
    let client = connect(&lost[0]).await;
    let mut log = Log::create(&client, "events", &[]).await;
    log.write(64).await;
    client.commit("readers", "events", &Offsets::from([(0, 20)])).await.unwrap();
    log.flush().await;
    drop(lost);

    let heirs = [store.node(), store.node(), store.node()];
    assert_eq!(store.restore(&heirs[0]).await, [("events".to_owned(), 0, 0, 64)]);
    let seeds = heirs.each_ref().map(Esker::peer_address).join(",");
    let heirs = (1..).zip(heirs).map(|(id, heir)| heir.in_cluster(id, &seeds));
    let mut heirs: Vec<_> = heirs.collect();
    heirs.iter_mut().for_each(Esker::spawn);
    for heir in &mut heirs {
        heir.ready().await;
    }
    let client = connect(&heirs[1]).await;
    eventually("the partition has three replicas in sync, and nothing moves", async || {
        let status = client.cluster_status().await.unwrap();
        let topic = client.topic("events").await;
        topic.is_ok_and(|topic| topic.partitions[0].in_sync.len() == 3)
            && (status.nodes.len(), status.under_replicated, status.moving) == (3, 0, 0)
    })
    .await;

    // The records, the groups and the catalog must all outlive the node that was restored.
    let mut log = log.through(&client);
    log.write(32).await;
    heirs[0].kill();
    log.assert_holds_from(0).await;
    log.write(32).await;
    assert_eq!(position(&client, "readers").await, Some(20));
    log.set("retention.ms", "-1").await;
    heirs[1..].iter_mut().for_each(Esker::assert_unharmed);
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

    let heir = store.node();
    let mut careful = Process::spawn(&mut store.restore_command(&heir));
    for part in [root, "\"spoilt\"", "--skip-damaged"] {
        assert_fails_saying(&mut careful, part).await;
    }
    assert_eq!(store.keys("owners/").await.len(), 1, "a restore that failed has fenced");
    store.delete(root).await;
    let mut careful = Process::spawn(&mut store.restore_command(&heir));
    assert_fails_saying(&mut careful, "partition 0 of \"spoilt\" has fragments but no root").await;
    let mut dry =
        Process::spawn(store.restore_command(&heir).args(["--dry-run", "--skip-damaged"]));
    assert!(dry.wait().await.success(), "{}", dry.stderr());
    assert_has(&dry.stderr(), "Partition 0 of \"spoilt\" has fragments but no root");
    store.put(root, "no root".into()).await;
    let mut resigned = Process::spawn(store.restore_command(&heir).arg("--skip-damaged"));
    let (status, said) = (resigned.wait().await, resigned.stderr());
    assert!(status.success() && said.contains("Left out topic \"spoilt\""), "{status}: {said}");

    let mut heir = heir.start().await;
    let client = connect(&heir).await;
    let topics = client.metadata(None).await.unwrap().topics;
    assert_eq!(Vec::from_iter(topics.iter().map(|topic| &topic.name)), ["events"]);
    log.through(&client).assert_holds_from(0).await;
    heir.run(&["tier", "gc"]).await;
    assert_eq!(store.keys(&folder).await, keys, "what might be salvaged has been touched");
    heir.assert_unharmed();
}

#[tokio::test]
async fn mistakes_are_refused_and_take_nothing_over() {
    let store = Store::start().await;
    let mut stranger = store.node();
    let mut of_nothing = Process::spawn(&mut store.restore_command(&stranger));
    assert_fails_saying(&mut of_nothing, &store.url).await;
    assert_eq!(store.keys("").await, [""; 0], "a restore wrote to an unused prefix");

    let mut owner = store.node().start().await;
    let mut log = Log::create(&connect(&owner).await, "events", &[]).await;
    log.publish(32).await;
    log.write(32).await;
    assert!(owner.terminate().await.success());
    let keys = store.keys("").await;

    stranger.spawn();
    assert_fails_saying(stranger.process(), "restore").await;
    assert_eq!(stranger.process().stdout(), "", "an empty node served a used prefix");
    let mut over_data = Process::spawn(&mut store.restore_command(&owner));
    assert_fails_saying(&mut over_data, owner.data_directory().to_str().unwrap()).await;
    assert_eq!(store.keys("").await, keys);

    owner.restart().await;
    log.flush().await;
    log.assert_holds_from(0).await;
    owner.assert_unharmed();
}
