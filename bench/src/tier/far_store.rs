//! MinIO behind a proxy that adds latency.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use esker_tests::{Esker, Minio, Process, StoreProxy, StoreRequest, tools};
use object_store::ObjectStore;
use object_store::aws::AmazonS3Builder;
use object_store::prefix::PrefixStore;

use crate::load::{self, Report};
use crate::servers::Servers;
use crate::table::Table;
use crate::topic::{CACHED, Topic};

pub const FIRST_BYTE: Duration = Duration::from_millis(30);
const BYTES_PER_SECOND: u64 = 40_000_000;

pub struct FarStore {
    pub proxy: StoreProxy,
    minio: Minio,
}

impl FarStore {
    /// It is as fast as MinIO until [`FarStore::recede`], so that filling it takes little time.
    pub async fn start() -> FarStore {
        FarStore::around(Minio::start().await).await
    }

    pub async fn around(minio: Minio) -> FarStore {
        FarStore { proxy: StoreProxy::start(&minio.endpoint()).await, minio }
    }

    pub fn recede(&self, table: &mut Table) {
        self.proxy.shape(FIRST_BYTE, Some(BYTES_PER_SECOND));
        table.note(format!(
            "The store takes {FIRST_BYTE:?} to the first byte, and moves {} MB/s a connection.",
            BYTES_PER_SECOND / 1_000_000
        ));
    }

    pub fn url(&self) -> String {
        self.minio.url()
    }

    /// A node on this store, which is yet to be started.
    pub fn node(&self) -> Esker {
        let node = Esker::new().flag("--object-store", &self.url());
        node.variable("AWS_ENDPOINT_URL", &self.proxy.endpoint())
    }

    /// Runs `esker restore --take-over` for a new node, which is yet to be started.
    pub async fn restore(&self) -> Esker {
        let node = self.node();
        self.run_restore(&node, &[]).await;
        node
    }

    /// The sum of the end offsets that a restore would give the partitions now. It changes nothing.
    pub async fn restorable_records(&self) -> i64 {
        let output = self.run_restore(&self.node(), &["--dry-run", "--json"]).await;
        let partitions: Vec<serde_json::Value> =
            serde_json::from_str(&output).expect("`esker restore` lists the partitions");
        partitions.iter().map(|it| it["end"].as_i64().expect("a partition has an end")).sum()
    }

    async fn run_restore(&self, node: &Esker, flags: &[&str]) -> String {
        let mut restore = node.command(&["restore", "--take-over", "--object-store", &self.url()]);
        Process::run(restore.args(flags).arg("--data-dir").arg(node.data_directory()), "").await
    }

    /// A plain S3 client for the prefix, through the proxy.
    pub fn objects(&self) -> Arc<dyn ObjectStore> {
        let url = self.url();
        let (bucket, prefix) = url.trim_start_matches("s3://").split_once('/').unwrap();
        let (access_key, secret_key) = tools::S3_KEYS;
        let s3 = AmazonS3Builder::new()
            .with_endpoint(self.proxy.endpoint())
            .with_allow_http(true)
            .with_bucket_name(bucket)
            .with_access_key_id(access_key)
            .with_secret_access_key(secret_key)
            .with_unsigned_payload(true);
        Arc::new(PrefixStore::new(s3.build().unwrap(), prefix))
    }

    /// Since the proxy was last cleared. There must be some, or the tier was not what was measured.
    pub fn fragment_reads(&self) -> Vec<StoreRequest> {
        let mut requests = self.proxy.requests();
        requests.retain(|request| request.moves_fragment("GET"));
        assert!(!requests.is_empty(), "the records were served without a read from the store");
        requests
    }
}

/// A topic that is only in the store.
pub async fn history(
    servers: &Servers,
    name: &str,
    partitions: i32,
    size: ByteSize,
) -> (Topic, Report) {
    let topic = Topic::create(servers, name, partitions, &[CACHED]).await;
    let written = load::produce(&topic, size).await;
    topic.evict().await;
    (topic, written)
}

/// Restarts a single node, so that it remembers nothing that it has read from the store.
pub async fn chill(servers: &mut Servers, topic: &Topic) {
    let status = servers.process(0).terminate().await;
    assert!(status.success(), "the node ended with {status} at SIGTERM");
    servers.restart(0).await;
    topic.await_in_sync(1).await;
}
