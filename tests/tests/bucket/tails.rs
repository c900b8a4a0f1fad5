//! Records that no fragment has yet reach the bucket in tail objects.

use esker_tests::{Esker, Process, StoreFault, assert_has, eventually};

use crate::history::assert_same_lines;
use crate::log::Log;
use crate::store::{Store, assert_fails_saying, connect};

fn count_tail_uploads(store: &Store) -> usize {
    let requests = store.proxy.requests();
    requests.iter().filter(|it| it.method == "PUT" && it.path.contains("/tails/")).count()
}

#[tokio::test]
async fn readers_of_the_bucket_see_a_tail_whose_object_goes_once_a_fragment_covers_it() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(32).await;
    log.write(32).await;
    log.await_tail(&store).await;
    assert_eq!(store.fragments().await.len(), 1, "the tail became a fragment");
    let uploads = count_tail_uploads(&store);

    assert_same_lines(&store.replay(&["events"]).await, &log.lines(0..64));
    let mut read_only = store.node().variable("ESKER_READ_ONLY", "true").start().await;
    let read_only_log = log.through(&connect(&read_only).await);
    read_only_log.assert_reads(0..64).await;

    // The collector's first round comes many upload intervals later.
    log.flush().await;
    store.await_keys("/tails/", 0).await;
    assert_eq!(count_tail_uploads(&store), uploads, "an idle node uploaded a tail object");
    assert_same_lines(&store.replay(&["events"]).await, &log.lines(0..64));
    read_only_log.assert_reads(0..64).await;
    read_only.assert_no_crash();
    node.assert_quiet();
}

async fn restore_and_start(store: &Store, end: i64) -> Esker {
    let restored = store.node();
    assert_eq!(store.restore(&restored).await, [("events".to_owned(), 0, 0, end)]);
    restored.start().await
}

#[tokio::test]
async fn a_tail_continues_the_published_root_while_the_next_roots_upload_hangs() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    let client = connect(&lost).await;
    let mut log = Log::create(&client, "events", &[]).await;
    log.publish(32).await;
    lost.run(&["cluster", "set", "tail.upload.interval.ms=0"]).await;
    log.write(32).await;
    store.proxy.set(StoreFault::HoldRoots);
    store.proxy.clear();
    log.set("fragment.ms", "1000").await;
    eventually("a root's upload hangs", async || {
        store.proxy.requests().iter().any(|it| it.method == "PUT" && it.path.contains("/roots/"))
    })
    .await;

    lost.run(&["cluster", "unset", "tail.upload.interval.ms"]).await;
    log.write(32).await;
    log.await_tail(&store).await;
    assert_same_lines(&store.replay(&["events"]).await, &log.lines(0..96));
    lost.assert_no_crash();
}

#[tokio::test]
async fn a_restore_has_records_that_were_never_flushed_and_names_a_damaged_tail_object() {
    let store = Store::start().await;
    let mut lost = store.node().start().await;
    let mut log = Log::create(&connect(&lost).await, "events", &[]).await;
    log.write(64).await;
    log.await_tail(&store).await;
    lost.kill();
    assert_eq!(store.fragments().await, [""; 0]);

    let mut restored = restore_and_start(&store, 64).await;
    let mut log = log.through(&connect(&restored).await);
    log.assert_holds_from(0).await;
    log.write(32).await;
    log.await_tail(&store).await;
    log.write(32).await;
    let newest = log.await_tail(&store).await;
    restored.assert_no_crash();
    restored.kill();

    let mut bytes = store.get(&newest).await.to_vec();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    store.put(&newest, bytes.into()).await;
    let restored = store.node();
    let mut strict_restore = Process::spawn(&mut store.restore_command(&restored));
    for part in [newest.as_str(), "--skip-damaged"] {
        assert_fails_saying(&mut strict_restore, part).await;
    }
    assert_eq!(store.keys("owners/").await.len(), 2, "a failed restore fenced the cluster");
    let mut skipping = Process::spawn(store.restore_command(&restored).arg("--skip-damaged"));
    assert!(skipping.wait().await.success(), "{}", skipping.stderr());
    assert_has(&skipping.stderr(), "Left out the newest records of partition 0 of \"events\"");

    let mut restored = restored.start().await;
    let mut log = log.through(&connect(&restored).await);
    log.entries.truncate(96);
    log.publish(8).await;
    log.assert_holds_from(0).await;
    restored.run(&["tier", "verify"]).await;
    restored.assert_no_crash();
}
