//! The owner object or a cluster-state document vanishes, as under an expiry rule.

use esker_client::Offsets;
use esker_tests::{Esker, Process, StoreFault, assert_has, eventually, http};

use crate::history::assert_same_lines;
use crate::log::Log;
use crate::store::{Store, assert_fails_saying, connect};

const FIRST_OWNER: &str = "owners/0000000001";

/// Deletes every key that contains `part`. At least one key must match.
async fn delete_matching(store: &Store, part: &str) {
    let keys = store.keys(part).await;
    assert!(!keys.is_empty(), "no key contains {part:?}");
    for key in keys {
        store.delete(&key).await;
    }
}

#[tokio::test]
async fn a_running_cluster_reports_and_rewrites_each_lost_object() {
    let store = Store::start().await;
    // The canary's topic would change the catalog, and so replace its lost copy.
    let mut node = store.node().flag("--canary-interval", "0s").start().await;
    let client = connect(&node).await;
    let mut log = Log::create(&client, "events", &[]).await;
    let create = ["user", "create", "ann", "--bootstrap", &node.bootstrap()];
    Process::run(&mut node.command(&create), "a password\n").await;
    log.write(32).await;
    client.commit("readers", "events", &Offsets::from([(0, 20)])).await.unwrap();
    log.flush().await;

    let parts = ["owners/", "/state/catalog/", "/state/groups-", "secrets/"];
    for part in parts {
        delete_matching(&store, part).await;
    }
    for part in parts {
        let is_report = |line: &str| line.contains(part) && line.contains("written again");
        eventually(&format!("{part} is reported"), async || node.log().lines().any(is_report))
            .await;
        assert_eq!(store.keys(part).await.len(), 1, "{part}");
    }
    let metrics = http::get(&node.http_address(), "/metrics").await.unwrap().body;
    assert_has(&metrics, "esker_store_objects_rewritten_total 4\n");
    assert_has(&node.run(&["doctor"]).await, "missing from the store");

    // A flush does not wait for the next check.
    delete_matching(&store, "/state/").await;
    log.flush().await;
    node.kill();
    let restored = store.node();
    assert_eq!(store.restore(&restored).await, [("events".to_owned(), 0, 0, 32)]);
    let restored = restored.start().await;
    let committed = connect(&restored).await.committed("readers").await.unwrap();
    assert_eq!(committed["events"][&0], 20);
    assert_has(&restored.run(&["user", "list"]).await, "ann");
}

#[tokio::test]
async fn nodes_restart_without_the_owner_object() {
    let store = Store::start().await;
    let mut nodes = Esker::start_cluster(3, |node| store.attach(node)).await;
    let mut log = Log::create(&connect(&nodes[0]).await, "events", &[]).await;
    log.publish(32).await;
    for node in &mut nodes {
        assert!(node.terminate().await.success());
        store.delete(FIRST_OWNER).await;
        node.restart().await;
        store.await_keys(FIRST_OWNER, 1).await;
    }

    // Stop every node, so that no running node can rewrite the owner object first.
    nodes.iter_mut().for_each(Esker::kill);
    store.delete(FIRST_OWNER).await;
    nodes[0].spawn();
    store.await_keys(FIRST_OWNER, 1).await;
    // A node writes its heartbeat even without a majority, so `restore` sees that it is running.
    let restored = store.node();
    let mut restore = Process::spawn(&mut store.restore_command_with_heartbeat_check(&restored));
    assert_fails_saying(&mut restore, "signs of life (node 1 ").await;
    nodes[1..].iter_mut().for_each(Esker::spawn);
    for node in &mut nodes {
        node.ready().await;
    }
    log.publish(32).await;
    log.assert_holds_from(0).await;
    assert_eq!(store.keys("owners/").await, [FIRST_OWNER]);
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_stopped_cluster_is_found_without_its_owner_object() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    let mut log = Log::create(&connect(&lost).await, "events", &[]).await;
    log.publish(32).await;
    lost.kill();
    delete_matching(&store, "owners/").await;
    // The state documents alone must identify the cluster, because a bucket from a release without
    // heartbeats has nothing else.
    for key in store.keys("/heartbeats/").await {
        store.delete(&key).await;
    }

    assert_same_lines(&store.replay(&["events"]).await, &log.lines(0..32));
    assert_has(&Process::run(&mut store.command("doctor"), "").await, "0000000001 is missing");
    let mut new_node = store.node();
    new_node.spawn();
    assert_fails_saying(new_node.process(), "holds a cluster's data").await;

    let restored = store.node();
    assert_eq!(store.restore(&restored).await, [("events".to_owned(), 0, 0, 32)]);
    let restored = restored.start().await;
    log.through(&connect(&restored).await).assert_holds_from(0).await;
}

#[tokio::test]
async fn the_old_cluster_stays_fenced_when_owner_objects_are_lost() {
    let store = Store::start().await;
    let mut old = store.node().start().await;
    let mut log = Log::create(&connect(&old).await, "events", &[]).await;
    log.publish(32).await;
    old.kill();
    let restored = store.node();
    store.restore(&restored).await;
    let mut restored = restored.start().await;
    let mut log = log.through(&connect(&restored).await);
    log.publish(32).await;
    restored.kill();

    for (owner, left) in [("owners/0000000002", 1), (FIRST_OWNER, 0)] {
        store.delete(owner).await;
        old.spawn();
        assert_fails_saying(old.process(), "taken over").await;
        assert_eq!(store.keys("owners/").await.len(), left);
    }
    restored.restart().await;
    log.publish(32).await;
    log.assert_holds_from(0).await;
    assert_eq!(store.keys("owners/").await, ["owners/0000000002"]);
    restored.assert_no_crash();
}

#[tokio::test]
async fn a_bucket_without_its_catalog_is_not_restored_as_empty() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(32).await;
    node.kill();
    delete_matching(&store, "/state/catalog/").await;

    let restored = store.node();
    let mut restore = Process::spawn(store.restore_command(&restored).arg("--skip-damaged"));
    assert_fails_saying(&mut restore, "state/catalog is missing").await;
    let mut doctor = Process::spawn(&mut store.command("doctor"));
    assert_fails_saying(&mut doctor, "1 check failed").await;
    assert_has(&doctor.stdout(), "state/catalog is missing");

    node.restart().await;
    store.await_keys("/state/catalog/", 1).await;
    assert_same_lines(&store.replay(&["events"]).await, &log.lines(0..32));
}

#[tokio::test]
async fn an_outage_is_reported_before_any_uploader_has_started() {
    let store = Store::start().await;
    let mut node = store.node().flag("--canary-interval", "0s").start().await;
    let await_report = async |node: &Esker, report: &str| {
        eventually(report, async || node.log().contains(report)).await;
        let doctor = ["doctor", "--bootstrap", &node.bootstrap()];
        let mut doctor = Process::spawn(&mut node.command(&doctor));
        assert_fails_saying(&mut doctor, "failed").await;
        assert_has(&doctor.stdout(), "can't upload");
    };
    store.proxy.set(StoreFault::Down);
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.write(8).await;
    await_report(&node, "can't publish the catalog").await;

    // A new process has logged nothing, and has not seen its store.
    node.kill();
    let reports = |node: &Esker| node.log().matches("can't confirm").count();
    let before = reports(&node);
    node.restart().await;
    eventually("the restarted node warns", async || reports(&node) > before).await;
    await_report(&node, "can't confirm that its cluster owns the store").await;

    store.proxy.set(StoreFault::None);
    eventually("the doctor finds no fault", async || {
        let doctor = ["doctor", "--bootstrap", &node.bootstrap()];
        Process::spawn(&mut node.command(&doctor)).wait().await.success()
    })
    .await;
    log.flush().await;
}
