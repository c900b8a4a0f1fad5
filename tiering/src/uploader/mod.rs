//! One uploader for each partition that a node leads.
//!
//! It is two loops in one future, so that neither waits for the other: `work` edits and publishes
//! the manifest, and `sweep` removes orphans. The partition moves its own log start.

mod compact;
mod context;
mod edits;
mod handle;
mod lost_root;
mod outage;
mod partition;
mod permits;
mod plan;
mod sweep;
mod width;
mod work;

use std::sync::Arc;

use esker_host::rig::scaled;
use esker_host::{Clock, Random};
use esker_types::{PartitionId, Term};
use tokio::sync::Semaphore;

pub use compact::{
    AbortedTransactions, Cleaned, Cleaner, Compacted, Compaction, KeyIndex, Workspace,
};
use context::{Context, NodeContext};
pub use handle::{Status, SweepReport, Uploader};
pub use partition::{PartitionError, Settings, Undo, UploadSource, View};
pub use permits::UploadLimits;
use permits::UploadPermits;

use crate::Reader;

const SWEEPS_IN_FLIGHT_MAX: usize = 4;
/// The most compaction passes at once. Each holds an offset map and a fragment in memory.
const PASSES_MAX: usize = 2;
/// The most small requests at once.
const REQUESTS_IN_FLIGHT_MAX: usize = 64;

/// Makes a node's uploaders, and holds the limits that they share. Cheap to clone.
#[derive(Clone)]
pub struct Uploaders {
    node: Arc<NodeContext>,
    fan_out: usize,
}

impl Uploaders {
    /// Uploaders whose limit on uploads in flight never changes.
    pub fn new(
        reader: Reader,
        clock: Arc<dyn Clock>,
        random: Random,
        in_flight_max: usize,
    ) -> Uploaders {
        let limits =
            UploadLimits { in_flight_min: in_flight_max, in_flight_max, ..UploadLimits::default() };
        Uploaders::with_limits(reader, clock, random, limits)
    }

    pub fn with_limits(
        reader: Reader,
        clock: Arc<dyn Clock>,
        random: Random,
        limits: UploadLimits,
    ) -> Uploaders {
        let uploads = UploadPermits::new(reader.bucket().store.clone(), limits);
        let node = NodeContext {
            reader,
            clock,
            random,
            uploads,
            small_requests: Semaphore::new(REQUESTS_IN_FLIGHT_MAX),
            sweeps: Semaphore::new(SWEEPS_IN_FLIGHT_MAX),
            passes: Arc::new(Semaphore::new(PASSES_MAX)),
            outage: outage::Outage::default(),
        };
        Uploaders { node: Arc::new(node), fan_out: scaled(esker_manifest::FAN_OUT, 3) }
    }

    /// Makes smaller index nodes, so that a test gets a deep tree from little data.
    pub fn with_fan_out(self, fan_out: usize) -> Uploaders {
        Uploaders { fan_out: fan_out.max(2), ..self }
    }

    /// How many uploads of fragments may run at once now.
    pub fn width(&self) -> usize {
        self.node.uploads.width()
    }

    /// An uploader's handle, and its future: spawn that, and abort it when the term ends.
    ///
    /// Call this only once the leader has applied an entry that it proposed after the last uploader
    /// ended. Otherwise an earlier edit could still commit, and name an object that was swept.
    pub fn start(
        &self,
        id: PartitionId,
        term: Term,
        partition: Arc<dyn UploadSource>,
    ) -> (Uploader, impl Future<Output = ()> + Send + use<>) {
        let (uploader, requests, sweeps) = Uploader::new();
        let planner = plan::Planner::new(self.fan_out, partition.inherited_end());
        let context = Context {
            node: self.node.clone(),
            partition,
            objects: self.node.reader.objects(id),
            term,
            first_id: self.node.random.u64(),
            signals: uploader.signals.clone(),
        };
        let run = async move {
            tokio::join!(
                biased;
                work::run(&context, planner, requests),
                sweep::run(&context, sweeps),
            );
        };
        (uploader, run)
    }
}
