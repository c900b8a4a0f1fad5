//! A fragment is damaged or goes missing.

use bytes::Bytes;
use esker_tests::{Esker, Process, eventually};
use kafka_protocol::ResponseError::KafkaStorageError;

use crate::log::{EARLIEST_LOCAL, Log};
use crate::store::{Store, assert_fails_saying, connect};

const FRAGMENT: i64 = 64;

/// Five fragments, of which the second is to be damaged, and the fourth deleted.
struct Scene {
    node: Esker,
    log: Log,
    victims: [(String, Bytes); 2],
    store: Store,
}

impl Scene {
    async fn set() -> Scene {
        let store = Store::start().await;
        let node = store.node().start().await;
        let mut log = Log::create(&connect(&node).await, "events", &[]).await;
        for _ in 0..5 {
            log.publish(FRAGMENT).await;
        }
        node.run(&["tier", "verify"]).await;
        let keys = store.fragments().await;
        assert_eq!(keys.len(), 5, "each flush makes one fragment: {keys:#?}");
        let victim = async |key: &String| (key.clone(), store.get(key).await);
        Scene { node, log, victims: [victim(&keys[1]).await, victim(&keys[3]).await], store }
    }

    async fn do_harm(&self) {
        let [(damaged, original), (missing, _)] = &self.victims;
        let mut flipped = original.to_vec();
        flipped[original.len() / 2] ^= 1;
        self.store.put(damaged, flipped.into()).await;
        self.store.delete(missing).await;
    }

    async fn assert_verify_names_the_victims(&self) {
        let arguments = ["tier", "verify", "--bootstrap", &self.node.bootstrap()];
        let mut verify = Process::spawn(&mut self.node.command(&arguments));
        assert_fails_saying(&mut verify, "2 problems").await;
        for (key, _) in &self.victims {
            assert!(verify.stdout().contains(key), "{key} is not in:\n{}", verify.stdout());
        }
    }
}

#[tokio::test]
async fn a_lost_fragment_is_named_and_never_served_or_skipped() {
    let scene = Scene::set().await;
    scene.log.evict().await;
    scene.do_harm().await;
    let Scene { node, log, victims, store } = &scene;

    for ((key, _), base) in victims.iter().zip([FRAGMENT, 3 * FRAGMENT]) {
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
    for sound in [0, 2, 4] {
        log.assert_reads(sound * FRAGMENT..(sound + 1) * FRAGMENT).await;
    }
    // No replica has the data, so the first run cannot have repaired it.
    for _ in 0..2 {
        scene.assert_verify_names_the_victims().await;
    }
    let mut replay = Process::spawn(store.command("replay").arg("events"));
    assert_fails_saying(&mut replay, &victims[0].0).await;
    let sound_lines = log.lines(0..FRAGMENT as usize);
    assert!(sound_lines.starts_with(&replay.stdout()), "`replay` went past a damaged fragment");

    // As from a backup.
    for (key, original) in victims {
        store.put(key, original.clone()).await;
    }
    node.run(&["tier", "verify"]).await;
    log.assert_holds_from(0).await;
    assert!(!node.log().contains("panicked"), "{}", node.log());
}

#[tokio::test]
async fn verify_uploads_again_what_a_replica_still_has() {
    let mut scene = Scene::set().await;
    scene.do_harm().await;

    scene.assert_verify_names_the_victims().await;
    scene.node.run(&["tier", "verify"]).await;
    for (key, original) in &scene.victims {
        assert!(scene.store.get(key).await == original, "{key} is not as it was");
    }
    scene.log.evict().await;
    scene.log.assert_holds_from(0).await;
    scene.node.assert_unharmed();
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
        log.publish(FRAGMENT).await;
    }

    // On an empty disk it starts from a snapshot, and then takes the lead back.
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
    log.assert_reads(FRAGMENT..2 * FRAGMENT).await;
    assert!(leader.log().contains(&keys[1]), "no read failed: {}", leader.log());

    store.delete(&keys[0]).await;
    let arguments = ["tier", "verify", "--bootstrap", &leader.bootstrap()];
    let mut verify = Process::spawn(&mut leader.command(&arguments));
    assert_fails_saying(&mut verify, "1 problem").await;
    assert!(verify.stdout().contains("uploaded again"), "{}", verify.stdout());

    for (key, original) in keys.iter().zip(originals) {
        assert!(store.get(key).await == original, "{key} is not as it was");
    }
    log.assert_holds_from(0).await;
    nodes.iter_mut().for_each(Esker::assert_unharmed);
}
