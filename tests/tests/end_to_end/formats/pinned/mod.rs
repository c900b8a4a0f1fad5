//! This build reads everything that a cluster of an earlier release stored.
//!
//! A pinned release is a directory of `tests/fixtures`, written by that release's own binary:
//!
//! | Path | Holds |
//! |---|---|
//! | `node-1` to `node-3` | The data directories of three nodes that were killed with `kill -9` |
//! | `bucket` | Their object store |
//! | `topics.json` | Each topic's replicas and settings, as the release described them last |
//! | `ports.json` | The ports of the nodes' peer listeners, and of the webhook |
//!
//! `write.rs` describes the data. To pin one more release, run the following, and add the new
//! directory to [`RELEASES`]. A pinned directory never changes.
//!
//! ```sh
//! ESKER_BINARY=/path/to/esker ESKER_PIN=NAME cargo test --test end_to_end pinned::the_writer
//! ```

mod check;
mod transactional_producer;
mod write;

use std::fs;
use std::path::{Path, PathBuf};

use esker_client::Client;
use esker_metadata::catalog::FeatureLevel;
use esker_tests::{Esker, Port, Process, WAIT_LIMIT, eventually, files_under, http, tools};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use check::Source;

const RELEASES: [&str; 1] = ["release-b122445"];

const PASSWORD: &str = "a-pinned-password";
const WEBHOOK_KEY: &str = "a-pinned-webhook-key";

fn fixture(name: &str) -> PathBuf {
    tools::source("fixtures").join(name)
}

fn copy_files(from: &Path, to: &Path) {
    for (name, _) in files_under(from) {
        fs::create_dir_all(to.join(&name).parent().unwrap()).unwrap();
        fs::copy(from.join(&name), to.join(&name)).unwrap();
    }
}

/// A scratch copy of a fixture's bucket, or an empty bucket.
struct Bucket(TempDir);

impl Bucket {
    fn empty() -> Bucket {
        Bucket(TempDir::new().unwrap())
    }

    fn of(fixture: &Path) -> Bucket {
        let bucket = Bucket::empty();
        copy_files(&fixture.join("bucket"), bucket.0.path());
        bucket
    }

    fn url(&self) -> String {
        format!("file://{}", self.0.path().display())
    }

    /// Waits until the webhook's key and the password hashes are stored under `secrets/`, and
    /// nowhere else.
    async fn await_secrets_stored_separately(&self) {
        eventually("the secrets are only under secrets/", async || {
            [WEBHOOK_KEY, "stored_key"].into_iter().all(|secret| {
                let mut files_with_secret = files_under(self.0.path());
                files_with_secret.retain(|(name, _)| {
                    let bytes = fs::read(self.0.path().join(name)).unwrap_or_default();
                    String::from_utf8_lossy(&bytes).contains(secret)
                });
                !files_with_secret.is_empty()
                    && files_with_secret.iter().all(|(name, _)| name.starts_with("secrets/"))
            })
        })
        .await;
    }

    /// A node that is yet to be started. Its second listener requires SASL.
    fn node(&self) -> Esker {
        let node = Esker::new().flag("--object-store", &self.url());
        node.flag("--push-allow", "127.0.0.1").secure("SASL_PLAINTEXT")
    }
}

/// The ports that a fixture's nodes connect to. A test reserves them all, so that its nodes can't
/// reach another test's processes.
struct Ports {
    peers: Vec<Port>,
    webhook: Port,
}

impl Ports {
    fn reserve() -> Ports {
        Ports { peers: Vec::from_iter((0..3).map(|_| Port::reserve())), webhook: Port::reserve() }
    }

    /// Call this before reserving any other port, or two tests could wait for each other.
    async fn of(fixture: &Path) -> Ports {
        let stored = fs::read(fixture.join("ports.json")).unwrap();
        let (numbers, webhook): (Vec<u16>, u16) = serde_json::from_slice(&stored).unwrap();
        let mut peers = Vec::new();
        for number in numbers {
            peers.push(Port::wait_for(number).await);
        }
        Ports { peers, webhook: Port::wait_for(webhook).await }
    }

    fn save(&self, fixture: &Path) {
        let peers = Vec::from_iter(self.peers.iter().map(|port| port.address().port()));
        let stored = json!([peers, self.webhook.address().port()]);
        fs::write(fixture.join("ports.json"), format!("{stored}\n")).unwrap();
    }
}

/// Starts three nodes, on the data directories of `fixture` or else on empty ones.
async fn start_nodes(fixture: Option<&Path>, bucket: &Bucket, ports: &Ports) -> Vec<Esker> {
    let seeds = Vec::from_iter(ports.peers.iter().map(Port::to_string)).join(",");
    let mut nodes = Vec::new();
    for (id, port) in (1..).zip(&ports.peers) {
        let node = bucket.node().flag("--node-id", &format!("{id}"));
        if let Some(fixture) = fixture {
            copy_files(&fixture.join(format!("node-{id}")), &node.data_directory());
        }
        nodes.push(node.flag("--peer-listen", &port.to_string()).flag("--seeds", &seeds));
    }
    nodes.iter_mut().for_each(Esker::spawn);
    for node in &mut nodes {
        node.ready().await;
    }
    // Until the new ports are known, a node could direct a client to a Kafka port that was in use
    // when the fixture was written.
    for node in &nodes {
        eventually("every node knows the new ports", async || {
            let status = http::get(&node.http_address(), "/v1/cluster").await.unwrap().body;
            nodes.iter().all(|other| status.contains(&other.bootstrap()))
        })
        .await;
    }
    nodes
}

async fn client(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
}

async fn esker(node: &Esker, line: &str) -> String {
    node.run(&Vec::from_iter(line.split_whitespace())).await
}

/// Sends a request to a queue over HTTP, and retries while the queue has no coordinator yet.
async fn post(node: &Esker, path: &str, body: Value) -> Value {
    let (address, path, body) = (node.http_address(), format!("/v1/{path}"), body.to_string());
    let mut answer = None;
    eventually(&path, async || {
        let response = http::send(&address, "POST", &path, &[], body.as_bytes()).await.unwrap();
        answer.insert(response).status != 503
    })
    .await;
    let answer = answer.unwrap();
    assert_eq!(answer.status, 200, "{path}: {}", answer.body);
    answer.json()
}

/// Leases `count` records of the queue `work`.
async fn pull(node: &Esker, count: usize) -> Vec<Value> {
    let mut leased = Vec::new();
    eventually(&format!("{count} records are delivered"), async || {
        let request = json!({"limit": count - leased.len(), "wait_ms": 1000});
        let answer = post(node, "queues/work/pull", request).await;
        leased.extend(answer["records"].as_array().unwrap().clone());
        leased.len() == count
    })
    .await;
    leased
}

/// Each topic's replicas by partition, and the settings that were given for it.
async fn describe_topics(client: &Client) -> Value {
    let mut topics = Map::new();
    let listed = client.metadata(None).await.unwrap().topics;
    for topic in listed.iter().filter(|topic| !topic.internal) {
        let settings = client.settings(&topic.name).await.unwrap().into_iter();
        let given = settings.filter(|(_, setting)| setting.overridden);
        let settings = Map::from_iter(given.map(|(name, setting)| (name, json!(setting.value))));
        let replicas = Vec::from_iter(topic.partitions.iter().map(|it| &it.replicas));
        topics.insert(topic.name.clone(), json!({"replicas": replicas, "settings": settings}));
    }
    topics.into()
}

fn described_topics(fixture: &Path) -> Value {
    serde_json::from_slice(&fs::read(fixture.join("topics.json")).unwrap()).unwrap()
}

async fn assert_opens_intact(fixture: &Path) {
    let (ports, bucket) = (Ports::of(fixture).await, Bucket::of(fixture));
    let mut nodes = start_nodes(Some(fixture), &bucket, &ports).await;
    for node in &nodes {
        assert_eq!(describe_topics(&client(node).await).await, described_topics(fixture));
    }
    eventually("the feature level has risen", async || {
        let status = client(&nodes[0]).await.cluster_status().await.unwrap();
        status.feature_level == FeatureLevel::LATEST.0
    })
    .await;
    bucket.await_secrets_stored_separately().await;
    check::everything(&nodes[0], &ports.webhook, Source::Disks).await;
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_released_cluster_opens_intact() {
    for release in RELEASES {
        assert_opens_intact(&fixture(release)).await;
    }
}

#[tokio::test]
async fn a_released_bucket_is_restored_intact() {
    for release in RELEASES {
        let ports = Ports::of(&fixture(release)).await;
        let bucket = Bucket::of(&fixture(release));
        let node = bucket.node();
        let mut restore = node.command(&[
            "restore",
            "--take-over",
            "--object-store",
            &bucket.url(),
            "--data-dir",
        ]);
        Process::run(restore.arg(node.data_directory()), "").await;
        let mut node = node.start().await;

        let found = describe_topics(&client(&node).await).await;
        let described = described_topics(&fixture(release));
        for topic in write::PUBLISHED_TOPICS {
            let partitions = |topics: &Value| topics[topic]["replicas"].as_array().unwrap().len();
            assert_eq!(partitions(&found), partitions(&described), "{topic}");
            assert_eq!(found[topic]["settings"], described[topic]["settings"], "{topic}");
        }
        bucket.await_secrets_stored_separately().await;
        check::everything(&node, &ports.webhook, Source::Bucket).await;
        node.assert_no_crash();
    }
}

#[tokio::test]
async fn a_released_bucket_is_replayed() {
    for release in RELEASES {
        let bucket = Bucket::of(&fixture(release));
        check::records(Source::Bucket, async |arguments| {
            let mut replay = tools::esker();
            replay.args(["replay", "--object-store", &bucket.url()]);
            Process::run(replay.args(arguments.split_whitespace()), "").await
        })
        .await;
    }
}

/// Whether `word` is in any file under `directory` whose path has that `start` and `end`.
fn mentions(directory: &Path, start: &str, end: &str, word: &str) -> bool {
    let names = files_under(directory).into_iter().map(|(name, _)| name);
    names.filter(|name| name.starts_with(start) && name.ends_with(end)).any(|name| {
        let bytes = fs::read(directory.join(name)).unwrap();
        bytes.windows(word.len()).any(|window| window == word.as_bytes())
    })
}

/// If a fixture's checkpoints held everything, the fixture would not test how a later release
/// replays a log.
#[test]
fn a_released_cluster_has_entries_past_its_checkpoints() {
    for (release, node) in RELEASES.iter().flat_map(|it| (1..=3).map(move |node| (it, node))) {
        let logs = fixture(release).join(format!("node-{node}/logs"));
        let mentions = |log, extension, word| mentions(&logs, log, extension, word);
        for (log, early, late) in [
            ("catalog", "events", "late-topic"),
            ("catalog", "ann", "late-user"),
            ("groups", "audit", "late-group"),
        ] {
            assert!(mentions(log, ".state", early), "{log} of node {node} has no checkpoint");
            assert!(mentions(log, ".segment", late), "{log} of node {node} lacks {late}");
            assert!(!mentions(log, ".state", late), "{log} of node {node} checkpointed {late}");
        }
    }
}

/// The first release appended these requests to the catalog's log, and each replica then refused to
/// apply them.
#[test]
fn the_first_release_refused_what_later_ones_accept() {
    let log = fixture(RELEASES[0]).join("node-1/logs/catalog");
    for word in ["late-lz4", "flush.ms", "no.such.setting"] {
        assert!(mentions(&log, "", ".segment", word), "the catalog's log lacks {word}");
    }
    let topics = described_topics(&fixture(RELEASES[0]));
    assert_eq!(topics.get("late-lz4"), None);
    assert_eq!(topics["late-topic"]["settings"], json!({"retention.ms": "-1"}));
}

/// Checks that `write.rs` still works, so that it can pin the next release. With `ESKER_PIN`, the
/// test saves the cluster as a fixture.
#[tokio::test]
async fn the_writer_makes_a_cluster_that_opens_intact() {
    let scratch = TempDir::new().unwrap();
    let directory =
        std::env::var("ESKER_PIN").map_or(scratch.path().join("new"), |it| fixture(&it));
    assert!(!directory.exists(), "{} is pinned already", directory.display());
    write::cluster(&directory).await;
    assert_opens_intact(&directory).await;
}
