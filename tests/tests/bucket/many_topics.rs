//! A catalog that is large enough to be published as a full copy and deltas.

use esker_client::NewTopic;
use esker_tests::{Esker, Process, assert_has, eventually};

use crate::history::assert_same_lines;
use crate::log::Log;
use crate::store::{Store, assert_fails_saying, connect};

const CATALOG: &str = "/state/catalog/";
/// With their long names, these take about 25 KB of the catalog.
const FILLERS: usize = 60;

async fn node_with_large_catalog(store: &Store) -> Esker {
    // The canary's topic would give the catalog a new version at any moment.
    let node = store.node().flag("--canary-interval", "0s").start().await;
    let client = connect(&node).await;
    let settings = vec![("remote.storage.enable".to_owned(), "false".to_owned())];
    let untiered = NewTopic { settings, ..NewTopic::default() };
    for number in 0..FILLERS {
        client.create_topic(&format!("filler-{number:0>240}"), &untiered).await.unwrap();
    }
    node
}

/// A new process begins with a full copy, so the next changes are sure to be deltas.
async fn restart_with_full_copy(node: &mut Esker, store: &Store) -> String {
    assert!(node.terminate().await.success());
    node.restart().await;
    node.run(&["tier", "flush"]).await;
    let key = store.keys(CATALOG).await.remove(0);
    assert!(store.get(&key).await.len() > 20_000);
    key
}

#[tokio::test]
async fn a_new_topic_is_published_as_a_delta_that_every_reader_applies() {
    let store = Store::start().await;
    let mut node = node_with_large_catalog(&store).await;
    let full_copy = restart_with_full_copy(&mut node, &store).await;
    let read_only = store.node().variable("ESKER_READ_ONLY", "true").start().await;
    let (client, reader) = (connect(&node).await, connect(&read_only).await);

    store.proxy.clear();
    for number in 0..8 {
        Log::create(&client, &format!("small-{number}"), &[]).await.publish(1).await;
    }
    client.delete_topic("small-0").await.unwrap();
    let mut log = Log::create(&client, "events", &[]).await;
    log.publish(32).await;
    eventually("the read-only node has the last topic", async || {
        reader.topic("events").await.is_ok()
    })
    .await;
    log.through(&reader).assert_reads(0..32).await;
    let topics = reader.metadata(None).await.unwrap().topics;
    assert_eq!(topics.iter().filter(|it| !it.internal).count(), FILLERS + 8);

    let (mut uploaded, mut downloaded) = (0, 0);
    for request in store.proxy.requests().iter().filter(|it| it.path.contains(CATALOG)) {
        match request.method.as_str() {
            "PUT" => uploaded += request.header("content-length").unwrap().parse::<u64>().unwrap(),
            "GET" if !request.path.contains('?') => downloaded += request.response_bytes,
            _ => {}
        }
    }
    // That is less than a single full copy.
    assert!((1..20_000).contains(&uploaded), "{uploaded} bytes were uploaded");
    assert!((1..20_000).contains(&downloaded), "{downloaded} bytes were downloaded");
    assert_eq!(store.keys(CATALOG).await[0], full_copy);

    node.kill();
    assert_same_lines(&store.replay(&["events"]).await, &log.lines(0..32));
    let restored = store.node();
    assert!(store.restore(&restored).await.contains(&("events".to_owned(), 0, 0, 32)));
    let restored = restored.start().await;
    assert_has(&restored.run(&["topic", "list", "--deleted"]).await, "small-0");
}

#[tokio::test]
async fn a_lost_full_copy_is_an_error_for_readers_until_the_cluster_has_replaced_it() {
    let store = Store::start().await;
    let mut node = node_with_large_catalog(&store).await;
    let full_copy = restart_with_full_copy(&mut node, &store).await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(32).await;
    node.kill();
    store.delete(&full_copy).await;

    let (restored, is_missing) = (store.node(), format!("{full_copy} is missing"));
    let mut restore = Process::spawn(store.restore_command(&restored).arg("--skip-damaged"));
    assert_fails_saying(&mut restore, &is_missing).await;
    assert_fails_saying(&mut Process::spawn(store.command("replay").arg("events")), &is_missing)
        .await;

    node.restart().await;
    node.run(&["tier", "flush"]).await;
    assert_same_lines(&store.replay(&["events"]).await, &log.lines(0..32));
}

#[tokio::test]
async fn a_restore_notices_that_the_delta_with_a_topic_is_lost() {
    let store = Store::start().await;
    let mut node = node_with_large_catalog(&store).await;
    let full_copy = restart_with_full_copy(&mut node, &store).await;
    Log::create(&connect(&node).await, "events", &[]).await.publish(32).await;
    node.kill();
    for key in store.keys(CATALOG).await.iter().filter(|key| **key != full_copy) {
        store.delete(key).await;
    }

    let restored = store.node();
    let mut restore = Process::spawn(&mut store.restore_command(&restored));
    assert_fails_saying(&mut restore, "its newest delta seems to be lost").await;
    Process::run(store.restore_command(&restored).arg("--skip-damaged"), "").await;
}

#[tokio::test]
async fn a_deleted_user_does_not_stay_in_the_base_of_a_delta() {
    let store = Store::start().await;
    let node = node_with_large_catalog(&store).await;
    for user in ["first-user", "second-user"] {
        let create = ["user", "create", user, "--bootstrap", &node.bootstrap()];
        Process::run(&mut node.command(&create), "a password\n").await;
        node.run(&["tier", "flush"]).await;
    }
    assert!(store.keys("secrets/").await.len() > 1, "the second user is not in a delta");
    assert_eq!(store.keys_holding(CATALOG, "stored_key").await, [""; 0]);

    node.run(&["user", "delete", "first-user", "--yes"]).await;
    node.run(&["tier", "flush"]).await;
    assert_eq!(store.keys_holding("secrets/", "first-user").await, [""; 0]);
    assert_eq!(store.keys_holding("secrets/", "second-user").await.len(), 1);
}
