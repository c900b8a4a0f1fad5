//! A fragment is damaged or goes missing.

use bytes::Bytes;
use esker_tests::{Esker, Process, eventually};
use kafka_protocol::ResponseError::KafkaStorageError;

use crate::log::{EARLIEST_LOCAL, Log};
use crate::store::{Store, assert_fails_saying, connect};

const FRAGMENT_RECORDS: i64 = 64;

/// Five fragments, of which the second is to be damaged, and the fourth deleted.
struct Fixture {
    node: Esker,
    log: Log,
    originals: [(String, Bytes); 2],
    store: Store,
}

impl Fixture {
    async fn start() -> Fixture {
        let store = Store::start().await;
        let node = store.node().start().await;
        let mut log = Log::create(&connect(&node).await, "events", &[]).await;
        for _ in 0..5 {
            log.publish(FRAGMENT_RECORDS).await;
        }
        node.run(&["tier", "verify"]).await;
        let keys = store.fragments().await;
        assert_eq!(keys.len(), 5, "each flush makes one fragment: {keys:#?}");
        let with_content = async |key: &String| (key.clone(), store.get(key).await);
        Fixture {
            node,
            log,
            originals: [with_content(&keys[1]).await, with_content(&keys[3]).await],
            store,
        }
    }

    async fn damage_and_delete(&self) {
        let [(damaged, original), (missing, _)] = &self.originals;
        let mut flipped = original.to_vec();
        flipped[original.len() / 2] ^= 1;
        self.store.put(damaged, flipped.into()).await;
        self.store.delete(missing).await;
    }

    async fn assert_verify_names_both_fragments(&self) {
        let arguments = ["tier", "verify", "--bootstrap", &self.node.bootstrap()];
        let mut verify = Process::spawn(&mut self.node.command(&arguments));
        assert_fails_saying(&mut verify, "2 problems").await;
        for (key, _) in &self.originals {
            assert!(verify.stdout().contains(key), "{key} is not in:\n{}", verify.stdout());
        }
    }
}

#[tokio::test]
async fn a_lost_fragment_is_named_and_never_served_or_skipped() {
    let fixture = Fixture::start().await;
    fixture.log.evict().await;
    fixture.damage_and_delete().await;
    let Fixture { node, log, originals, store } = &fixture;

    for ((key, _), base) in originals.iter().zip([FRAGMENT_RECORDS, 3 * FRAGMENT_RECORDS]) {
        eventually(&format!("a fetch of {key} fails"), async || match log.try_fetch(base).await {
            Ok(records) => {
                assert!(records.is_empty(), "a fetch of {key} got records");
                false
            }
            Err(error) => {
                assert_eq!(error.code(), Some(KafkaStorageError), "{key} gave {error:?}");
                true
            }
        })
        .await;
        eventually(&format!("the log names {key}"), async || node.log().contains(key)).await;
    }
    for intact in [0, 2, 4] {
        log.assert_reads(intact * FRAGMENT_RECORDS..(intact + 1) * FRAGMENT_RECORDS).await;
    }
    // No replica has the data, so the first run cannot have repaired it.
    for _ in 0..2 {
        fixture.assert_verify_names_both_fragments().await;
    }
    let mut replay = Process::spawn(store.command("replay").arg("events"));
    assert_fails_saying(&mut replay, &originals[0].0).await;
    let intact_lines = log.lines(0..FRAGMENT_RECORDS as usize);
    assert!(intact_lines.starts_with(&replay.stdout()), "`replay` went past a damaged fragment");

    // Put the originals back, as an operator would from a backup.
    for (key, original) in originals {
        store.put(key, original.clone()).await;
    }
    node.run(&["tier", "verify"]).await;
    log.assert_holds_from(0).await;
    assert!(!node.log().contains("panicked"), "{}", node.log());
}

#[tokio::test]
async fn verify_uploads_again_what_a_replica_still_has() {
    let mut fixture = Fixture::start().await;
    fixture.damage_and_delete().await;

    fixture.assert_verify_names_both_fragments().await;
    fixture.node.run(&["tier", "verify"]).await;
    for (key, original) in &fixture.originals {
        assert!(fixture.store.get(key).await == original, "{key} differs from the original");
    }
    fixture.log.evict().await;
    fixture.log.assert_holds_from(0).await;
    fixture.node.assert_no_crash();
}

#[tokio::test]
async fn a_leader_without_a_copy_repairs_from_a_follower() {
    let store = Store::start().await;
    let mut nodes = Esker::start_cluster(3, |node| store.attach(node)).await;
    let client = connect(&nodes[0]).await;
    let mut log = Log::create(&client, "events", &[]).await;
    let partition = async || client.topic("events").await.unwrap().partitions.remove(0);
    let preferred = partition().await.replicas[0];
    for _ in 0..2 {
        log.publish(FRAGMENT_RECORDS).await;
    }

    // With an empty disk, the preferred leader starts from a snapshot, and then becomes leader
    // again.
    let leader = &mut nodes[preferred as usize - 1];
    leader.kill();
    leader.wipe();
    leader.restart().await;
    eventually("the leader has none of the records", async || {
        partition().await.leader == Some(preferred)
            && log.through(&client).offset(EARLIEST_LOCAL).await == log.end()
    })
    .await;
    let keys = store.fragments().await;
    let originals = [store.get(&keys[0]).await, store.get(&keys[1]).await];

    store.delete(&keys[1]).await;
    log.assert_reads(FRAGMENT_RECORDS..2 * FRAGMENT_RECORDS).await;
    assert!(leader.log().contains(&keys[1]), "no read failed: {}", leader.log());

    store.delete(&keys[0]).await;
    let arguments = ["tier", "verify", "--bootstrap", &leader.bootstrap()];
    let mut verify = Process::spawn(&mut leader.command(&arguments));
    assert_fails_saying(&mut verify, "1 problem").await;
    assert!(verify.stdout().contains("uploaded again"), "{}", verify.stdout());

    for (key, original) in keys.iter().zip(originals) {
        assert!(store.get(key).await == original, "{key} differs from the original");
    }
    log.assert_holds_from(0).await;
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}
