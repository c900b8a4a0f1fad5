//! The store fails, and only the requests that need the store are affected.

mod cold_reads;

use std::fs;

use esker_client::check;
use esker_tests::{Minio, StoreFault, eventually};
use tempfile::TempDir;

use crate::history::EAGER_UPLOADS;
use crate::log::{EARLIEST, Log, list_offsets_request};
use crate::store::{Store, connect};

/// Records below this offset are only in the bucket when an outage begins.
const REMOTE_END: i64 = 128;

async fn write_and_evict(log: &mut Log) {
    log.write(REMOTE_END).await;
    log.evict().await;
}

async fn assert_serves_without_the_store(log: &mut Log) {
    for _ in 0..4 {
        log.try_write(32).await.expect("a produce needs no store");
    }
    log.assert_reads(REMOTE_END..log.end()).await;
    assert_eq!(log.offset(EARLIEST).await, 0, "the log's start in an outage");

    for _ in 0..2 {
        let error = log.try_fetch(0).await.expect_err("a remote fetch in an outage");
        assert!(error.is_retriable(), "a remote fetch got {error:?}");
    }
    let seek = list_offsets_request(&log.topic, 0, log.entries[5].timestamp_ms);
    let leader = log.client.leader(&log.topic, 0).await.unwrap();
    let response = leader.call(&seek.with_timeout_ms(200)).await.unwrap();
    let answer = &response.topics[0].partitions[0];
    match check(answer.error_code, None) {
        Ok(()) => assert_eq!(answer.offset, 5, "a seek by time in an outage"),
        Err(error) => assert!(error.is_retriable(), "a seek by time got {error:?}"),
    }
}

async fn assert_survives_outage(fault: StoreFault) {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[EAGER_UPLOADS]).await;
    write_and_evict(&mut log).await;

    store.proxy.clear();
    store.proxy.set(fault);
    assert_serves_without_the_store(&mut log).await;

    let outage = async {
        // A request that hangs is reported only when it times out, and there is no need to wait.
        eventually("an upload has hit the fault", async || match fault {
            StoreFault::Hang => !store.fragment_requests("PUT").is_empty(),
            _ => log.status().await.last_error.is_some(),
        })
        .await;
        let status = log.status().await;
        assert!(status.tiered_end == REMOTE_END && status.pending_bytes > 0, "{status:?}");
        store.proxy.set(StoreFault::None);
    };
    tokio::join!(log.assert_reads(0..log.end()), outage);

    log.await_uploads().await;
    eventually("the status shows that uploads have recovered", async || {
        let status = log.status().await;
        (status.published_end, status.pending_bytes, status.last_error) == (log.end(), 0, None)
    })
    .await;
    assert_eq!(node.log().matches("uploads are held up").count(), 1, "{}", node.log());
    log.evict().await;
    log.assert_holds_from(0).await;
    node.run(&["tier", "verify"]).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn the_store_is_down() {
    assert_survives_outage(StoreFault::Down).await;
}

#[tokio::test]
async fn the_store_hangs() {
    assert_survives_outage(StoreFault::Hang).await;
}

#[tokio::test]
async fn the_store_throttles() {
    assert_survives_outage(StoreFault::Throttle).await;
}

#[tokio::test]
async fn the_store_loses_replies() {
    assert_survives_outage(StoreFault::LoseReplies).await;
}

#[tokio::test]
async fn a_node_restarts_while_the_store_is_down() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[EAGER_UPLOADS]).await;
    write_and_evict(&mut log).await;

    store.proxy.set(StoreFault::Down);
    log.write(64).await;
    node.kill();
    node.restart().await;
    log.assert_reads(REMOTE_END..log.end()).await;
    assert_serves_without_the_store(&mut log).await;
    let mut newcomer = Log::create(&log.client, "newcomer", &[EAGER_UPLOADS]).await;
    newcomer.write(32).await;

    store.proxy.set(StoreFault::None);
    for log in [log, newcomer] {
        log.await_uploads().await;
        log.evict().await;
        log.assert_holds_from(0).await;
    }
    node.assert_no_crash();
}

/// Prints the keys in the file `keys` beside the script, with an expiry in two seconds.
const CREDENTIAL_PROCESS: &str = r#"
read -r access secret <"$(dirname "$0")/keys"
printf '{"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": "%s", "Expiration": "%s"}' \
    "$access" "$secret" "$(date -u -d '2 seconds' +%Y-%m-%dT%H:%M:%SZ)"
"#;

#[tokio::test]
async fn credentials_refresh_while_running() {
    let folder = TempDir::new().unwrap();
    let file = |name| folder.path().join(name).display().to_string();
    let issue = |access_key: &str| {
        fs::write(file("next"), format!("{access_key} {}\n", Minio::KEYS.1)).unwrap();
        fs::rename(file("next"), file("keys")).unwrap();
    };
    fs::write(file("issuer"), CREDENTIAL_PROCESS).unwrap();
    let profile = format!("[profile brief]\ncredential_process = sh {}\n", file("issuer"));
    fs::write(file("config"), profile).unwrap();
    issue(Minio::KEYS.0);

    let store = Store::start().await;
    // Blank variables count as unset, so the credentials come from the profile.
    let node = store.node().variable("AWS_ACCESS_KEY_ID", "").variable("AWS_SECRET_ACCESS_KEY", "");
    let node = node.variable("AWS_CONFIG_FILE", &file("config")).variable("AWS_PROFILE", "brief");
    let mut node = node.start().await;
    let mut log = Log::create(&connect(&node).await, "events", &[EAGER_UPLOADS]).await;
    log.publish(32).await;

    // The store knows one key only, so this unknown key blocks uploads until the next refresh.
    issue("unknown-key");
    eventually("uploads are refused for the new key", async || {
        log.write(1).await;
        log.status().await.last_error.is_some_and(|error| error.contains("access key"))
    })
    .await;
    assert!(store.proxy.requests().iter().any(|request| request.access_key == "unknown-key"));

    issue(Minio::KEYS.0);
    eventually("uploads resume with the valid key", async || {
        let status = log.status().await;
        status.published_end == log.end() && status.last_error.is_none()
    })
    .await;
    log.evict().await;
    log.assert_holds_from(0).await;
    assert!(!node.log().contains(Minio::KEYS.1), "the secret key is in the log");
    node.assert_no_crash();
}
