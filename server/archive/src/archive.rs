//! The bucket, and what this node has seen of it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use esker_cluster::{Cluster, NodeError};
use esker_tiering::{Bucket, LocalCopies, Reader, UploadLimits, Uploaders};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::Instant;

use crate::bucket_check::BucketCheck;
use crate::claim::ClaimedStore;
use crate::failures::Failures;
use crate::ownership;
use crate::publish_catalog::TermWriter;

const LISTINGS_IN_FLIGHT_MAX: usize = 64;

pub struct Archive {
    pub(crate) cluster: Arc<Cluster>,

    pub reader: Reader,
    pub uploaders: Uploaders,
    /// The node has seen its cluster's claim in its own store, and has seen that store refuse a
    /// create-only write. Until then it uploads and evicts nothing.
    pub(crate) verified: watch::Sender<bool>,
    /// When to look for older copies of the catalog that have landed since this node last published it.
    pub(crate) catalog_sweep_at: Mutex<Option<Instant>>,
    /// The version of the catalog that its leader last said was published.
    pub(crate) catalog_seen: Mutex<u64>,
    pub(crate) catalog_writer: Mutex<TermWriter>,
    pub(crate) ownership_failures: Failures,
    pub(crate) catalog_failures: Failures,
    pub tail_failures: Failures,
    /// Whether this node's catalog has all that the published one has.
    pub catalog_check: BucketCheck,
    /// The data directory is not a copy, and the machine has not restarted, or else the operator
    /// vouches for the disk. The node may then serve before the store has answered.
    pub(crate) is_disk_trusted: AtomicBool,
    /// Why the last listing for a [`BucketCheck`] failed, until one succeeds.
    pub(crate) listing_error: watch::Sender<Option<String>>,
    pub(crate) listings: Semaphore,
}

impl Archive {
    pub fn new(
        cluster: Arc<Cluster>,
        store: ClaimedStore,
        read_cache_bytes: u64,
        upload_bytes_max: u64,
        is_disk_trusted: bool,
    ) -> Arc<Archive> {
        let host = &cluster.host;
        // The rest is for the buffers of the connections that fill the cache, and for replies.
        let cache_bytes = read_cache_bytes / 3 * 2;
        let data_directory = &cluster.config.data_directory;
        let copies = (!cluster.config.read_only && !store.bucket.store.is_inside(data_directory))
            .then(|| LocalCopies::open(host.disk.clone(), data_directory.join("copies")));
        let reader =
            Reader::with_copies(store.bucket, cache_bytes, host.background.clone(), copies);
        let uploaders = Uploaders::with_limits(
            reader.clone(),
            host.clock.clone(),
            host.random.clone(),
            UploadLimits { memory_bytes: upload_bytes_max, ..UploadLimits::default() },
        );
        Arc::new(Archive {
            cluster,
            reader,
            uploaders,
            verified: watch::Sender::new(store.is_verified),
            catalog_sweep_at: Mutex::default(),
            catalog_seen: Mutex::new(0),
            catalog_writer: Mutex::default(),
            ownership_failures: Failures::default(),
            catalog_failures: Failures::default(),
            tail_failures: Failures::default(),
            catalog_check: BucketCheck::new(true),
            is_disk_trusted: AtomicBool::new(is_disk_trusted),
            listing_error: watch::Sender::new(None),
            listings: Semaphore::new(LISTINGS_IN_FLIGHT_MAX),
        })
    }

    pub fn bucket(&self) -> &Bucket {
        self.reader.bucket()
    }

    pub fn is_verified(&self) -> bool {
        *self.verified.borrow()
    }

    /// What keeps failing, apart from the uploaders' own requests.
    pub fn error(&self) -> Option<String> {
        let all = [&self.ownership_failures, &self.catalog_failures, &self.tail_failures];
        all.into_iter().find_map(Failures::report)
    }

    pub async fn verified(&self) {
        self.verified.subscribe().wait_for(|verified| *verified).await.ok();
    }

    /// Returns only once the store has turned out to be unfit, or not to be this cluster's.
    pub(crate) async fn guard(&self) -> NodeError {
        let failures = &self.ownership_failures;
        if !self.is_verified() {
            if let Err(error) = ownership::await_verified(self.bucket(), failures).await {
                return error;
            }
            self.verified.send_replace(true);
        }
        ownership::guard(self.bucket(), failures).await
    }
}
