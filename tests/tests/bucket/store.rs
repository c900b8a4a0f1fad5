//! A prefix in an S3 server. Esker reaches the server through a proxy. The test reaches it
//! directly.

use std::any::Any;
use std::process::Command;
use std::rc::Rc;

use bytes::Bytes;
use esker_client::Client;
use esker_tests::{Esker, Minio, Process, Seaweed, StoreProxy, StoreRequest, WAIT_LIMIT};
use esker_tests::{eventually, tools};
use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use serde_json::Value;

pub struct Store {
    pub proxy: StoreProxy,
    pub url: String,
    objects: PrefixStore<AmazonS3>,
    server_endpoint: String,
    server: Rc<dyn Any>,
}

impl Store {
    pub async fn start() -> Store {
        Store::on_minio(Minio::start().await).await
    }

    pub async fn on_minio(minio: Minio) -> Store {
        Store::open(minio.url(), minio.endpoint(), Rc::new(minio)).await
    }

    pub async fn on_seaweed(seaweed: Seaweed) -> Store {
        Store::open(seaweed.url(), seaweed.endpoint(), Rc::new(seaweed)).await
    }

    /// The same prefix behind a new proxy, so that one program's requests are recorded separately.
    pub async fn with_own_proxy(&self) -> Store {
        Store::open(self.url.clone(), self.server_endpoint.clone(), self.server.clone()).await
    }

    async fn open(url: String, server_endpoint: String, server: Rc<dyn Any>) -> Store {
        let (bucket, prefix) = url.trim_start_matches("s3://").split_once('/').unwrap();
        let s3 = AmazonS3Builder::new()
            .with_endpoint(&server_endpoint)
            .with_allow_http(true)
            .with_bucket_name(bucket)
            .with_access_key_id(Minio::KEYS.0)
            .with_secret_access_key(Minio::KEYS.1);
        let objects = PrefixStore::new(s3.build().unwrap(), prefix);
        let proxy = StoreProxy::start(&server_endpoint).await;
        Store { proxy, url, objects, server_endpoint, server }
    }

    pub fn attach(&self, node: Esker) -> Esker {
        node.flag("--object-store", &self.url).variable("AWS_ENDPOINT_URL", &self.proxy.endpoint())
    }

    /// A node that is yet to be started.
    pub fn node(&self) -> Esker {
        self.attach(Esker::new())
    }

    /// A command of `esker` that needs no server.
    pub fn command(&self, name: &str) -> Command {
        let mut command = tools::esker();
        command.env("AWS_ENDPOINT_URL", self.proxy.endpoint());
        command.args([name, "--object-store", &self.url]);
        command
    }

    pub async fn replay(&self, arguments: &[&str]) -> String {
        Process::run(self.command("replay").args(arguments), "").await
    }

    /// A restore that does not spend 20 seconds checking for the heartbeats of a running cluster.
    pub fn restore_command(&self, target: &Esker) -> Command {
        let mut command = self.restore_command_with_heartbeat_check(target);
        command.arg("--take-over");
        command
    }

    pub fn restore_command_with_heartbeat_check(&self, target: &Esker) -> Command {
        let mut command = self.command("restore");
        command.args(["--json", "--data-dir"]).arg(target.data_directory());
        command
    }

    /// Restores into the directory of `target`, and returns the topic, partition, start and end of
    /// each recovered partition, in order.
    pub async fn restore(&self, target: &Esker) -> Vec<(String, i64, i64, i64)> {
        let printed = Process::run(&mut self.restore_command(target), "").await;
        let row = |row: &Value| {
            let [partition, start, end] =
                ["partition", "start", "end"].map(|field| row[field].as_i64());
            Some((row["topic"].as_str()?.to_owned(), partition?, start?, end?))
        };
        let rows = serde_json::from_str::<Vec<Value>>(&printed).ok();
        let rows = rows.and_then(|rows| rows.iter().map(row).collect::<Option<Vec<_>>>());
        let mut rows = rows.unwrap_or_else(|| panic!("`restore --json` printed {printed}"));
        rows.sort();
        rows
    }

    /// The keys under the prefix that contain `part`, in order.
    pub async fn keys(&self, part: &str) -> Vec<String> {
        let listed = self.objects.list(None).map_ok(|object| object.location.to_string());
        let mut keys: Vec<_> = listed.try_collect().await.unwrap();
        keys.retain(|key| key.contains(part));
        keys.sort();
        keys
    }

    /// The keys that contain `part`, and whose objects contain `text`.
    pub async fn keys_holding(&self, part: &str, text: &str) -> Vec<String> {
        let mut holding = Vec::new();
        for key in self.keys(part).await {
            if self.find(&key).await.is_some_and(|bytes| holds(&bytes, text)) {
                holding.push(key);
            }
        }
        holding
    }

    /// Waits until a tail object contains `text`, and returns the object's key.
    pub async fn await_tail_holding(&self, text: &str) -> String {
        let mut found = None;
        eventually(&format!("a tail object has {text:?}"), async || {
            found = self.keys_holding("/tails/", text).await.pop();
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    /// A partition's fragments are in order of offset.
    pub async fn fragments(&self) -> Vec<String> {
        self.keys(".fragment").await
    }

    pub async fn await_keys(&self, part: &str, count: usize) {
        let what = format!("the bucket has {count} keys with {part:?} in them");
        eventually(&what, async || self.keys(part).await.len() == count).await;
    }

    pub async fn get(&self, key: &str) -> Bytes {
        self.objects.get(&key.into()).await.unwrap().bytes().await.unwrap()
    }

    /// `None` if the object was deleted since it was listed.
    pub async fn find(&self, key: &str) -> Option<Bytes> {
        match self.objects.get(&key.into()).await {
            Err(object_store::Error::NotFound { .. }) => None,
            found => Some(found.unwrap().bytes().await.unwrap()),
        }
    }

    pub async fn put(&self, key: &str, bytes: Bytes) {
        self.objects.put(&key.into(), bytes.into()).await.unwrap();
    }

    pub async fn delete(&self, key: &str) {
        self.objects.delete(&key.into()).await.unwrap();
    }

    /// The proxy's requests of `method` for fragments.
    pub fn fragment_requests(&self, method: &str) -> Vec<StoreRequest> {
        self.proxy.requests().into_iter().filter(|each| each.moves_fragment(method)).collect()
    }

    pub fn assert_only_methods(&self, methods: &[&str]) {
        assert!(!self.fragment_requests("GET").is_empty(), "no fragment came through the proxy");
        for StoreRequest { method, path, .. } in self.proxy.requests() {
            assert!(methods.contains(&method.as_str()), "the store was sent {method} {path}");
        }
    }
}

pub fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

/// The folder of the topic that `key` belongs to.
pub fn topic_folder(key: &str) -> String {
    key.split_inclusive('/').take(3).collect()
}

pub async fn connect(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
}

/// Waits for `process` to exit with code 1, and checks that its stderr says `part`.
pub async fn assert_fails_saying(process: &mut Process, part: &str) {
    let (status, stderr) = (process.wait().await, process.stderr());
    assert_eq!(status.code(), Some(1), "{status}, after: {stderr}");
    assert!(stderr.contains(part), "{part:?} is not in {stderr:?}");
}
