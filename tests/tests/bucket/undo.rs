//! What a deletion, retention, a truncation or compaction removes can be recovered, or purged.

use std::fs;

use esker_client::{Client, Offsets};
use esker_segment::batch::Builder;
use esker_tests::{Esker, Process, assert_has, eventually, files_under, tools};
use serde_json::Value;
use tempfile::TempDir;

use crate::log::{EARLIEST, FOREVER, LONG_AGO_MS, Log, NO_UNDO};
use crate::store::{Store, assert_fails_saying, connect, holds};

const DAY_MS: i64 = 86_400_000;

async fn assert_recover_refuses(node: &Esker, topic: &str, reason: &str) {
    let recover = ["topic", "recover", topic, "--bootstrap", &node.bootstrap()];
    assert_fails_saying(&mut Process::spawn(&mut node.command(&recover)), reason).await;
}

/// Deletes a topic with `esker`, and returns what that printed on standard error.
async fn delete(node: &Esker, topic: &str) -> String {
    let delete = ["topic", "delete", topic, "--yes", "--bootstrap", &node.bootstrap()];
    let mut process = Process::spawn(&mut node.command(&delete));
    assert!(process.wait().await.success(), "{}", process.stderr());
    assert_eq!(process.stdout(), format!("Deleted {topic}.\n"));
    process.stderr()
}

async fn topic_names(client: &Client) -> Vec<String> {
    let topics = client.metadata(None).await.unwrap().topics;
    topics.into_iter().filter(|topic| !topic.internal).map(|topic| topic.name).collect()
}

async fn position(client: &Client, topic: &str) -> Option<i64> {
    client.committed("readers").await.unwrap().get(topic).map(|offsets| offsets[&0])
}

/// The files of a node that contain `text`.
fn files_holding(node: &Esker, text: &str) -> Vec<String> {
    let directory = node.data_directory();
    let names = files_under(&directory).into_iter().map(|(name, _)| name);
    names.filter(|name| fs::read(directory.join(name)).is_ok_and(|it| holds(&it, text))).collect()
}

/// Starts a node whose audit log is in the directory that is returned with it.
async fn start_audited(store: &Store) -> (Esker, TempDir) {
    let audit = TempDir::new().unwrap();
    let node = store.node().flag("--audit-dir", audit.path().to_str().unwrap());
    (node.start().await, audit)
}

async fn await_audit_line(audit: &TempDir, detail: &str) {
    eventually(&format!("the audit log has {detail:?}"), async || {
        let files = files_under(audit.path()).into_iter();
        let text: String =
            files.map(|(name, _)| fs::read_to_string(audit.path().join(name)).unwrap()).collect();
        text.lines().any(|line| line.contains(detail) && line.contains(": done"))
    })
    .await;
}

#[tokio::test]
async fn a_deleted_topic_comes_back_whole_after_a_restart_and_after_a_restore() {
    let store = Store::start().await;
    let (mut node, audit) = start_audited(&store).await;
    let client = connect(&node).await;
    let mut log = Log::create(&client, "events", &[("max.message.bytes", "500000")]).await;
    let settings = client.settings("events").await.unwrap();
    log.publish(64).await;
    client.commit("readers", "events", &Offsets::from([(0, 70)])).await.unwrap();
    log.write(32).await;

    let remark = delete(&node, "events").await;
    assert_has(&remark, "`esker topic recover events` can bring it back until 2");
    assert_eq!(topic_names(&client).await, [""; 0]);
    assert_eq!(position(&client, "events").await, None);
    let listed = node.run(&["topic", "list", "--deleted", "--json"]).await;
    let listed: Vec<Value> = serde_json::from_str(&listed).unwrap();
    let [deleted] = &listed[..] else { panic!("the deleted topics are {listed:?}") };
    let number = |field: &str| deleted[field].as_i64().unwrap();
    assert_eq!((deleted["topic"].as_str(), number("offsets")), (Some("events"), 96));
    assert!(number("size_bytes") >= 96 * 1024, "{deleted}");
    assert_eq!(number("until_ms") - number("deleted_ms"), DAY_MS);
    assert_has(&node.run(&["tier", "status"]).await, deleted["id"].as_str().unwrap());

    node.kill();
    node.restart().await;
    let recovered = node.run(&["topic", "recover", "events"]).await;
    assert_has(&recovered, "Recovered events, with 1 partition and 96 offsets.");
    log.assert_holds_from(0).await;
    assert_eq!(client.settings("events").await.unwrap(), settings);
    assert_eq!(position(&client, "events").await, Some(70));
    assert_eq!(client.deleted_topics().await.unwrap(), []);
    await_audit_line(&audit, "RecoverTopic").await;

    // This time the name is used again, and the cluster is lost.
    log.publish(32).await;
    client.delete_topic("events").await.unwrap();
    let mut namesake = Log::create(&client, "events", &[]).await;
    namesake.write(8).await;
    Log::create(&client, "untiered", &[("remote.storage.enable", "false")]).await.write(8).await;
    node.run(&["tier", "flush"]).await;
    node.assert_no_crash();
    node.kill();
    let restored = store.node();
    let mut preview = Process::spawn(store.restore_command(&restored).arg("--dry-run"));
    assert!(preview.wait().await.success(), "{}", preview.stderr());
    assert_has(&preview.stderr(), "Deleted topic \"events\" would stay recoverable");
    assert_has(&preview.stderr(), "Partition(s) 0 of \"untiered\" would come back empty");
    let partitions = [("events".to_owned(), 0, 0, 8), ("untiered".to_owned(), 0, 0, 0)];
    assert_eq!(store.restore(&restored).await, partitions);
    let mut restored = restored.start().await;
    let client = connect(&restored).await;

    for part in ["a live topic now has the name events", "--as NAME"] {
        assert_recover_refuses(&restored, "events", part).await;
    }
    restored.run(&["topic", "recover", "events", "--as", "earlier"]).await;
    let mut log = Log { topic: "earlier".to_owned(), ..log.through(&client) };
    log.write(8).await;
    log.assert_holds_from(0).await;
    namesake.through(&client).assert_holds_from(0).await;
    assert_eq!(client.settings("earlier").await.unwrap(), settings);
    assert_eq!(position(&client, "earlier").await, Some(70));
    assert_eq!(position(&client, "events").await, None);
    restored.assert_no_crash();
}

#[tokio::test]
async fn expired_and_truncated_records_come_back_at_their_offsets() {
    let store = Store::start().await;
    let (mut node, audit) = start_audited(&store).await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(64).await;
    let fragment = store.fragments().await.remove(0);
    log.write(32).await;
    assert_recover_refuses(&node, "events", "has nothing that can be recovered").await;

    log.set("retention.ms", "1").await;
    log.await_offset(EARLIEST, 96).await;
    assert_has(&node.run(&["tier", "status", "events"]).await, "0..96");
    assert_recover_refuses(&node, "events", "would expire 96 offsets again").await;
    log.assert_holds_from(96).await;
    node.run(&["tier", "gc"]).await;
    node.kill();
    node.restart().await;
    log.set(FOREVER.0, FOREVER.1).await;
    assert_has(&node.run(&["topic", "recover", "events"]).await, "Recovered 96 offsets");
    log.assert_holds_from(0).await;
    assert!(store.fragments().await.contains(&fragment), "the records were copied");
    await_audit_line(&audit, "events: RecoverRecords").await;

    log.write(32).await;
    assert_eq!(log.client.truncate("events", 0, 100).await, Ok(100));
    log.assert_holds_from(100).await;
    assert_has(&node.run(&["topic", "recover", "events"]).await, "Recovered 100 offsets");
    log.assert_holds_from(0).await;
    assert_eq!(log.status().await.recoverable, None);
    node.run(&["tier", "verify"]).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn compaction_that_was_turned_on_by_mistake_is_taken_back() {
    let mut node = Esker::new().start().await;
    let settings = [FOREVER, ("fragment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    let log = Log::create(&connect(&node).await, "events", &settings).await;
    let mut builder = Builder::new();
    for value in ["old", "new"] {
        builder.push(LONG_AGO_MS, Some(b"key"), Some(value.as_bytes()), &[]);
    }
    log.produce(builder.finish()).await.unwrap();

    log.set("cleanup.policy", "compact").await;
    let consume = async || node.run(&["consume", "events"]).await;
    eventually("the topic is compacted", async || consume().await == "new\n").await;
    assert_has(&node.run(&["tier", "status", "events"]).await, "compaction");
    assert_recover_refuses(&node, "events", "would be compacted again").await;
    log.set("cleanup.policy", "delete").await;
    assert_has(&node.run(&["topic", "recover", "events"]).await, "what compaction had removed");
    assert_eq!(consume().await, "old\nnew\n");
    node.assert_quiet();
}

#[tokio::test]
async fn a_topic_that_is_untiered_or_has_no_undo_period_cannot_be_recovered() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    for (topic, setting) in [("untiered", ("remote.storage.enable", "false")), ("brief", NO_UNDO)] {
        let mut log = Log::create(&client, topic, &[setting]).await;
        log.write(64).await;
        node.run(&["tier", "flush"]).await;
        assert_eq!(client.undo_period(topic).await.unwrap().undo_ms, 0);
        assert_eq!(client.truncate(topic, 0, 40).await, Ok(40));
        assert_recover_refuses(&node, topic, "has nothing that can be recovered").await;
        log.assert_holds_from(40).await;
        assert_eq!(delete(&node, topic).await, "");
        assert_recover_refuses(&node, topic, "there is no topic").await;
    }
    store.await_keys("/topics/", 0).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn a_purge_erases_records_from_the_bucket_and_the_disk() {
    let store = Store::start().await;
    let (mut node, audit) = start_audited(&store).await;
    let client = connect(&node).await;
    let mut deleted = Log::create(&client, "deleted", &[]).await;
    let mut truncated = Log::create(&client, "truncated", &[]).await;
    deleted.publish(32).await;
    truncated.publish(32).await;
    // Written together, the two tails usually share an object.
    deleted.write(32).await;
    truncated.write(32).await;
    deleted.await_tail(&store).await;
    truncated.await_tail(&store).await;
    client.delete_topic("deleted").await.unwrap();
    assert_eq!(client.truncate("truncated", 0, 40).await, Ok(40));

    for topic in ["deleted", "truncated"] {
        node.run(&["topic", "purge", topic]).await;
    }
    let erased = ["deleted 0.", "deleted 63.", "truncated 0.", "truncated 39."];
    for text in erased {
        assert_eq!(store.keys_holding("", text).await, [""; 0], "{text:?} is in the bucket");
    }
    assert_recover_refuses(&node, "deleted", "there is no topic").await;
    assert_recover_refuses(&node, "truncated", "has nothing that can be recovered").await;
    truncated.assert_holds_from(40).await;
    await_audit_line(&audit, "deleted: PurgeTopic").await;
    await_audit_line(&audit, "truncated: PurgeRecords").await;
    for text in erased {
        let what = format!("{text:?} has left {:?}", files_holding(&node, text));
        eventually(&what, async || files_holding(&node, text).is_empty()).await;
    }
    node.assert_no_crash();
}

#[tokio::test]
async fn a_topic_without_undo_leaves_the_tail_objects_and_the_journal() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let mut gone = Log::create(&client, "gone", &[("undo.ms", "0")]).await;
    let mut kept = Log::create(&client, "kept", &[]).await;
    gone.write(32).await;
    kept.write(32).await;
    gone.await_tail(&store).await;
    kept.await_tail(&store).await;
    client.delete_topic("gone").await.unwrap();
    eventually("the records have left the bucket and the disk", async || {
        store.keys_holding("", "gone 0.").await.is_empty()
            && files_holding(&node, "gone 0.").is_empty()
    })
    .await;
    assert_ne!(store.keys_holding("", "kept 31.").await, [""; 0]);
    node.assert_no_crash();
}

#[tokio::test]
async fn the_demo_shows_an_undo() {
    let (scratch, mut demo) = (TempDir::new().unwrap(), tools::esker());
    demo.env("TMPDIR", scratch.path()).args(["demo", "--size", "1MiB"]);
    let output = Process::run(&mut demo, "").await;
    for part in ["RECOVERABLE UNTIL", "esker topic recover", "records are back"] {
        assert_has(&output, part);
    }
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0, "the demo left files behind");
}
