//! Password hashes and webhooks are stored under `secrets/`, where the readers' keys can't reach
//! them.

use std::process::Command;

use esker_tests::{Esker, Minio, Port, Process, assert_has, eventually};

use crate::history::assert_same_lines;
use crate::log::Log;
use crate::store::{Store, assert_fails_saying, connect};

const WEBHOOK_KEY: &str = "the-key-that-signs-requests";
const URL_TOKEN: &str = "a-token-in-the-address";
/// The last two are the names of fields that only users have.
const SECRETS: [&str; 4] = [WEBHOOK_KEY, URL_TOKEN, "stored_key", "server_key"];

/// A node with a user, a webhook on an empty topic, and 32 published records.
async fn node_with_secrets(store: &Store, webhook: &Port) -> (Esker, Log) {
    // The canary's topic would give the catalog a new version at any moment.
    let node = store.node().flag("--canary-interval", "0s").flag("--push-allow", "127.0.0.1");
    let node = node.variable("ESKER_PUSH_SECRET", WEBHOOK_KEY).start().await;
    let create = ["user", "create", "ann", "--bootstrap", &node.bootstrap()];
    Process::run(&mut node.command(&create), "a password\n").await;
    node.run(&["topic", "create", "jobs"]).await;
    let url = format!("http://{webhook}/{URL_TOKEN}");
    node.run(&["queue", "create", "q", "--topic", "jobs", "--push", &url]).await;
    let mut log = Log::create(&connect(&node).await, "events", &[]).await;
    log.publish(32).await;
    (node, log)
}

/// The [`SECRETS`] that occur in objects under `secrets/`, or, if `under_secrets` is false, in all
/// other objects.
async fn find_secrets(store: &Store, under_secrets: bool) -> Vec<&'static str> {
    let mut text = String::new();
    for key in store.keys("").await {
        if key.starts_with("secrets/") == under_secrets {
            text += &String::from_utf8_lossy(&store.find(&key).await.unwrap_or_default());
        }
    }
    SECRETS.into_iter().filter(|secret| text.contains(secret)).collect()
}

fn with_keys_of(mut node: Esker, command: &Command) -> Esker {
    for (name, value) in command.get_envs() {
        let (name, value) = (name.to_str().unwrap(), value.unwrap_or_default().to_str().unwrap());
        if name.starts_with("AWS_") {
            node = node.variable(name, value);
        }
    }
    node
}

/// Restores, and checks that the new cluster publishes every secret that the old one had.
async fn assert_restores_all_secrets(store: &Store) {
    let restored = store.node();
    store.restore(&restored).await;
    let restored = restored.start().await;
    restored.run(&["tier", "flush"]).await;
    let keys = store.keys("/catalog/").await;
    assert!(keys.iter().all(|key| key.contains("/0000000002-")), "{keys:?}");
    assert_eq!(find_secrets(store, true).await, SECRETS);
    assert_eq!(find_secrets(store, false).await, [""; 0]);
    assert_has(&restored.run(&["user", "list"]).await, "ann");
}

/// Lays the bucket out as releases without `secrets/` did: the whole catalog is under `state/`.
async fn move_secrets_into_the_catalog(store: &Store) {
    let (secret, public) = (store.keys("secrets/").await, store.keys("/state/catalog/").await);
    store.put(&public[0], store.get(&secret[0]).await).await;
    store.delete(&secret[0]).await;
    assert_eq!(find_secrets(store, false).await, SECRETS);
}

#[tokio::test]
async fn the_readers_policy_gives_the_records_and_no_secret() {
    let minio = Minio::start().await;
    let keys = minio.esker_with_policy("### For readers").await;
    let (store, webhook) = (Store::on_minio(minio).await, Port::reserve());
    let (mut node, log) = node_with_secrets(&store, &webhook).await;
    node.kill();
    assert_eq!(find_secrets(&store, false).await, [""; 0]);
    assert_eq!(find_secrets(&store, true).await, SECRETS);

    let reader = with_keys_of(Esker::new(), &keys);
    let mut replay = reader.command(&["replay", "--object-store", &store.url, "events"]);
    assert_same_lines(&Process::run(&mut replay, "").await, &log.lines(0..32));
    let restore = ["restore", "--dry-run", "--take-over", "--object-store", &store.url];
    assert_fails_saying(&mut Process::spawn(&mut reader.command(&restore)), "refused access").await;

    let read_only_node = || {
        let node = with_keys_of(Esker::new(), &keys).flag("--object-store", &store.url);
        node.variable("ESKER_READ_ONLY", "true")
    };
    let mut plain = read_only_node().start().await;
    log.through(&connect(&plain).await).assert_reads(0..32).await;
    plain.assert_quiet();
    let with_logins = read_only_node().secure("SASL_PLAINTEXT").start().await;
    assert_has(&with_logins.log(), "nobody can log in with a password");
    assert!(!with_logins.run(&["user", "list"]).await.contains("ann"));

    assert_restores_all_secrets(&store).await;
}

#[tokio::test]
async fn a_catalog_that_holds_its_secrets_is_replaced_and_is_restored_whole() {
    let (store, webhook) = (Store::start().await, Port::reserve());
    let (mut node, _) = node_with_secrets(&store, &webhook).await;
    node.kill();
    move_secrets_into_the_catalog(&store).await;
    node.restart().await;
    eventually("all secrets are in secrets/", async || {
        find_secrets(&store, false).await.is_empty()
    })
    .await;
    node.run(&["tier", "flush"]).await;
    assert_eq!(find_secrets(&store, true).await, SECRETS);

    node.kill();
    move_secrets_into_the_catalog(&store).await;
    assert_restores_all_secrets(&store).await;
}

#[tokio::test]
async fn lost_secrets_stop_a_restore_unless_they_are_left_out() {
    let (store, webhook) = (Store::start().await, Port::reserve());
    let (mut node, log) = node_with_secrets(&store, &webhook).await;
    node.kill();
    store.delete(&store.keys("secrets/").await[0]).await;

    let restored = store.node();
    let mut careful = Process::spawn(&mut store.restore_command(&restored));
    assert_fails_saying(&mut careful, "leave out the users and the webhooks").await;
    Process::run(store.restore_command(&restored).arg("--skip-damaged"), "").await;
    let restored = restored.start().await;
    log.through(&connect(&restored).await).assert_holds_from(0).await;
    assert!(!restored.run(&["user", "list"]).await.contains("ann"));
}

#[tokio::test]
async fn the_last_secret_is_deleted_from_the_bucket_with_its_queue() {
    let (store, webhook) = (Store::start().await, Port::reserve());
    let node = store.node().flag("--push-allow", "127.0.0.1");
    let node = node.variable("ESKER_PUSH_SECRET", WEBHOOK_KEY).start().await;
    node.run(&["topic", "create", "jobs"]).await;
    let url = format!("http://{webhook}/");
    node.run(&["queue", "create", "q", "--topic", "jobs", "--push", &url]).await;
    store.await_keys("secrets/", 1).await;
    node.run(&["queue", "delete", "q", "--yes"]).await;
    store.await_keys("secrets/", 0).await;
}
