//! What all partitions on a node share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use esker_archive::Archive;
use esker_cluster::Cluster;
use esker_host::LongWork;
use esker_tiering::{LocalCopies, Workspace};
use esker_types::{Offset, PartitionId, Term};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Semaphore;

use crate::backpressure::Backpressure;
use crate::inflating::Inflating;
use crate::space::Space;

const RETENTION_SEARCHES_MAX: usize = 16;
const LOG_COMPACTIONS_MAX: usize = 2;
const DOWNLOADS_MAX: usize = 4;

#[derive(Clone, Copy)]
pub struct PartitionConfig {
    pub disk_limit_bytes: Option<u64>,
    /// How many idempotent producers each partition remembers.
    pub producers_max: usize,
    /// The largest size of a batch after decompression.
    pub inflated_bytes_max: usize,
    /// The memory for batches that have been recompressed, and are not yet committed.
    pub recompressed_bytes_max: usize,
    /// How many keys a compaction pass holds in memory.
    pub compaction_keys_max: usize,
}

pub struct Resources {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) archive: Option<Arc<Archive>>,
    pub config: PartitionConfig,
    pub space: Space,
    pub backpressure: Backpressure,
    pub(crate) inflating: Inflating,
    /// Runs searches by time, which read the disk and decompress a batch.
    pub(crate) time_searches: LongWork,
    /// One permit for each byte of [`PartitionConfig::recompressed_bytes_max`].
    pub(crate) recompressed: Arc<Semaphore>,
    /// Permits to search inside a segment or a fragment for what has expired.
    pub(crate) retention_searches: Semaphore,
    /// Permits for a compaction pass inside a log. Each holds an offset map in memory.
    pub(crate) log_compactions: Arc<Semaphore>,
    pub compaction: Arc<Workspace>,
    /// Permits to copy a fragment to the disk.
    pub(crate) downloads: Semaphore,
    /// For each partition that is behind the bucket, the term, offset and state with which it
    /// restarts when it is next opened.
    pub(crate) pending_restarts: Mutex<BTreeMap<PartitionId, (Term, Offset, Bytes)>>,
    /// Records have been purged or their topic is gone, and the journal may still have copies.
    pub has_purged: AtomicBool,
    pub produced_bytes: Counter,
    pub produced_records: Counter,
}

impl Resources {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        archive: Option<Arc<Archive>>,
        config: PartitionConfig,
    ) -> Resources {
        let compaction = Workspace::open(
            cluster.host.disk.clone(),
            cluster.config.data_directory.join("compaction"),
            cluster.host.random.clone(),
            config.compaction_keys_max,
        );
        let threads = cluster.host.threads.all().len();
        Resources {
            cluster,
            archive,
            config,
            space: Space::default(),
            backpressure: Backpressure::default(),
            inflating: Inflating::new(threads),
            time_searches: LongWork::new(threads),
            recompressed: Arc::new(Semaphore::new(config.recompressed_bytes_max)),
            retention_searches: Semaphore::new(RETENTION_SEARCHES_MAX),
            log_compactions: Arc::new(Semaphore::new(LOG_COMPACTIONS_MAX)),
            compaction,
            downloads: Semaphore::new(DOWNLOADS_MAX),
            pending_restarts: Mutex::default(),
            has_purged: AtomicBool::new(false),
            produced_bytes: Counter::default(),
            produced_records: Counter::default(),
        }
    }

    pub(crate) fn copies(&self) -> Option<&LocalCopies> {
        self.archive.as_ref()?.reader.copies()
    }
}
