//! `esker replay`, on a bucket that uploaders fill with no server, so that each test decides
//! exactly when an object is written and deleted.

use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use esker_host::{Random, SystemClock};
use esker_manifest::{Edit, Retention};
use esker_metadata::catalog::{self, Catalog, Identity, Layout, Node};
use esker_segment::batch::{self, Builder};
use esker_tests::{Minio, Process, StoreFault, StoreProxy, eventually, files_under, tools};
use esker_tiering::{
    Bucket, Owner, PartitionError, Reader, Settings, Store, UploadSource, Uploader, Uploaders, View,
};
use esker_types::envelope::pack;
use esker_types::{ClusterId, NodeId, Offset, PartitionId, Term, TopicId};
use tempfile::TempDir;
use tokio::runtime::Handle;

/// A partition's committed state, and its newest batch.
struct Log(Mutex<(View, Bytes)>);

#[async_trait]
impl UploadSource for Log {
    fn view(&self) -> View {
        self.0.lock().unwrap().0.clone()
    }

    async fn read(&self, _: Offset, _: usize) -> Result<Vec<Bytes>, PartitionError> {
        Ok(vec![self.0.lock().unwrap().1.clone()])
    }

    async fn commit(
        &self,
        edit: Edit,
        _: esker_segment::OpenTransactions,
    ) -> Result<(), PartitionError> {
        Ok(Arc::make_mut(&mut self.0.lock().unwrap().0.root).apply(&edit)?)
    }

    fn state(&self, _: Offset) -> Bytes {
        Bytes::new()
    }
}

struct Leader(Arc<Log>, Uploader);

impl Leader {
    /// Publishes one fragment. Each record is stamped as many seconds after 1970 as its offset.
    async fn append(&self, values: &[&str]) {
        let (base, mut builder) = (self.0.view().committed_end, Builder::new());
        for (offset, value) in (base.0..).zip(values) {
            builder.push(offset * 1000, None, Some(value.as_bytes()), &[]);
        }
        let mut bytes = builder.finish().to_vec();
        let front = batch::stamp(base, bytes.len(), 1);
        bytes[..front.len()].copy_from_slice(&front);
        let view = View { committed_end: base + values.len() as i64, ..self.0.view() };
        *self.0.0.lock().unwrap() = (view, bytes.into());
        self.1.flush(Offset(i64::MAX)).await.unwrap();
    }

    async fn truncate(&self, start: i64) {
        self.0.0.lock().unwrap().0.log_start = Offset(start);
        self.1.flush(Offset(start)).await.unwrap();
    }
}

/// Creates a cluster with the topic `orders`, and leads its three partitions.
async fn create_cluster(store: Store) -> [Leader; 3] {
    let (cluster, topic) = (ClusterId::default(), TopicId(uuid::Uuid::from_u128(7)));
    let bucket = Bucket::new(store, Owner::founder(cluster));
    bucket.store.claim(bucket.owner).await.unwrap();
    let identity = Identity { cluster, generation: 1, has_store: true };
    let (host, draining) = ("127.0.0.1".into(), false);
    let node = Node {
        incarnation: 1,
        host,
        port: 1,
        peer_address: None,
        rack: None,
        draining,
        listeners: [].into(),
        feature_level: catalog::FeatureLevel::LATEST,
    };
    let layout = Layout::Spread { partitions: 3, replication_factor: 1 };
    let (mut state, name, settings) = (Catalog::default(), "orders".into(), Vec::new());
    state.apply(catalog::Command::Found { identity, id: NodeId(1), node }).unwrap();
    state.apply(catalog::Command::CreateTopic { id: topic, name, layout, settings }).unwrap();
    bucket.publish_state("catalog", state.version, &pack(&state)).await.unwrap();

    let reader = Reader::new(bucket, 1 << 20, Handle::current());
    let uploaders = Uploaders::new(reader, Arc::new(SystemClock), Random::seeded(1), 1);
    let settings = Settings {
        uploads_enabled: true,
        compaction: None,
        fragment_size_bytes: 1,
        fragment_age: Duration::from_secs(300),
        retention: Retention::default(),
    };
    [0, 1, 2].map(|index| {
        let (root, log_start, committed_end) = Default::default();
        let view = View {
            held_from: None,
            rewritten_end: Offset(0),
            root,
            log_start,
            committed_end,
            backlog_bytes: 0,
            undo: Default::default(),
            settings,
        };
        let log = Arc::new(Log(Mutex::new((view, Bytes::new()))));
        let (uploader, run) = uploaders.start(PartitionId { topic, index }, Term(1), log.clone());
        tokio::spawn(run);
        Leader(log, uploader)
    })
}

async fn on_directory() -> (TempDir, String, [Leader; 3]) {
    let directory = TempDir::new().unwrap();
    let leaders = create_cluster(Store::directory(directory.path()).unwrap()).await;
    let url = format!("file://{}", directory.path().display());
    (directory, url, leaders)
}

fn replay(mut esker: Command, url: &str, arguments: &str) -> Command {
    esker.args(["replay", "--object-store", url]).args(arguments.split(' '));
    esker
}

/// Runs a replay that must exit with code 1, and returns its stdout and stderr.
async fn run_failing(url: &str, arguments: &str) -> (String, String) {
    let mut process = Process::spawn(&mut replay(tools::esker(), url, arguments));
    assert_eq!(process.wait().await.code(), Some(1));
    (process.stdout(), process.stderr())
}

#[tokio::test]
async fn replay_prints_the_records_between_two_positions() {
    let (_directory, url, [first, second, _]) = on_directory().await;
    first.append(&["a", "b", "c"]).await;
    first.append(&["d", "e"]).await;
    first.append(&["f"]).await;
    first.truncate(1).await;
    second.append(&["X", "Y", "Z"]).await;
    for (arguments, expected) in [
        ("orders", "XYZbcdef"),
        ("orders --partition 1 --partition 2", "XYZ"),
        ("orders --from 0 --until 2", "XYb"),
        ("orders --from 2 --until 99", "Zcdef"),
        ("orders --from 1970-01-01T00:00:00Z --until 1970-01-01T00:00:03.5Z", "XYZbcd"),
        ("orders --from 1970-01-01T00:00:04Z", "ef"),
        ("orders --from 4 --until 2", ""),
        ("orders --from latest", ""),
    ] {
        let printed = Process::run(&mut replay(tools::esker(), &url, arguments), "").await;
        let (of_second, of_first): (Vec<_>, Vec<_>) = printed.lines().partition(|line| *line < "a");
        assert_eq!(of_second.concat() + &of_first.concat(), expected, "{arguments}");
    }
    let line = Process::run(&mut replay(tools::esker(), &url, "orders --from 5 --json"), "").await;
    let record = r#"{"partition":0,"offset":5,"timestamp":5000,"key":null,"value":"f""#;
    assert!(line.starts_with(record), "{line}");
}

#[tokio::test]
async fn replay_follows_with_read_only_keys_through_an_outage() {
    let minio = Minio::start().await;
    let [leader, ..] = create_cluster(Store::wrap(Arc::new(minio.prefix_store()), "MinIO")).await;
    leader.append(&["a", "b"]).await;
    let proxy = StoreProxy::start(&minio.endpoint()).await;
    let mut esker = minio.esker_with_policy("### For readers").await;
    esker.env("AWS_ENDPOINT_URL", proxy.endpoint());
    let arguments = "orders --partition 0 --follow --until 1970-01-01T00:00:03Z";
    let mut process = Process::spawn(&mut replay(esker, &minio.url(), arguments));
    eventually("replay has caught up", async || process.stdout() == "a\nb\n").await;
    proxy.set(StoreFault::Down);
    eventually("replay reports that it waits", async || process.stderr().contains("waits")).await;
    leader.append(&["c", "d"]).await;
    proxy.set(StoreFault::None);
    assert!(process.wait().await.success());
    assert_eq!(process.stdout(), "a\nb\nc\n");
    assert!(proxy.requests().iter().all(|request| request.method == "GET"));
}

#[tokio::test]
async fn replay_rereads_the_root_when_an_object_expires_during_the_read() {
    let (_directory, url, [leader, ..]) = on_directory().await;
    let pipe_filler = "x".repeat(2 << 20);
    for value in [&pipe_filler, "expires", "stays"] {
        leader.append(&[value]).await;
    }
    let mut esker = replay(tools::esker(), &url, "orders");
    let mut child = esker.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    leader.truncate(2).await;
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    assert!(output.stdout.ends_with(b"x\nstays\n"));
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(stderr.contains("Partition 0 now starts at 2: skipping from 1."), "{stderr}");
}

#[tokio::test]
async fn replay_stops_at_a_damaged_or_missing_object_and_names_it() {
    let (directory, url, [leader, ..]) = on_directory().await;
    for value in ["a", "b", "c"] {
        leader.append(&[value]).await;
    }
    let keys = files_under(directory.path()).into_iter().map(|(key, _)| key);
    let key = keys.filter(|key| key.ends_with(".fragment")).nth(1).unwrap();
    let assert_stops = async |cause: &str| {
        let (printed, error) = run_failing(&url, "orders").await;
        assert_eq!(printed, "a\n");
        assert!(error.contains(&format!("from offset 1: the object {key} is {cause}")), "{error}");
    };
    let file = directory.path().join(&key);
    let mut bytes = fs::read(&file).unwrap();
    bytes[100] ^= 1;
    fs::write(&file, bytes).unwrap();
    assert_stops("damaged").await;
    fs::remove_file(&file).unwrap();
    assert_stops("missing").await;
}

#[tokio::test]
async fn replay_does_not_treat_a_lost_root_or_catalog_as_empty() {
    let (directory, url, [leader, ..]) = on_directory().await;
    leader.append(&["a"]).await;
    for (folder, cause) in [("/roots/", "/roots/ is missing"), ("/catalog/", "catalog is missing")]
    {
        for (key, _) in
            files_under(directory.path()).into_iter().filter(|file| file.0.contains(folder))
        {
            fs::remove_file(directory.path().join(key)).unwrap();
        }
        let (_, error) = run_failing(&url, "orders").await;
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn replay_names_what_does_not_exist_and_creates_nothing() {
    let (directory, url, _) = on_directory().await;
    for (folder, arguments, cause) in [
        ("", "order", r#"has no topic "order" (it has orders)"#),
        ("", "orders --partition 3", "has no partition 3: it has 3 partitions"),
        ("owners", "orders", "no cluster has used"),
        ("absent", "orders", "is not a directory"),
    ] {
        let (_, error) = run_failing(&format!("{url}/{folder}"), arguments).await;
        assert!(error.contains(cause), "{error}");
    }
    assert!(!directory.path().join("absent").exists());
}
