//! The state that the uploaders of a node share, and the state that one uploader's loops share.

use std::sync::Arc;
use std::time::Duration;

use esker_host::{Backoff, Clock, Random};
use esker_types::Term;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};

use super::handle::Signals;
use super::outage::Outage;
use super::partition::UploadSource;
use super::permits::UploadPermits;
use crate::reader::Objects;
use crate::{Bucket, Reader};

pub const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

/// The reader, the clock and the limits that all of a node's uploaders share.
pub struct NodeContext {
    pub reader: Reader,
    pub clock: Arc<dyn Clock>,
    pub random: Random,
    /// Permits to write a fragment.
    pub uploads: UploadPermits,
    /// Permits for small requests to the store: to publish, to fold, or to check a root or the
    /// owner.
    pub small_requests: Semaphore,
    pub sweeps: Semaphore,
    pub passes: Arc<Semaphore>,
    pub outage: Outage,
}

/// What an uploader's loops share.
pub struct Context {
    pub node: Arc<NodeContext>,
    pub partition: Arc<dyn UploadSource>,
    pub objects: Objects,
    pub term: Term,
    /// Object ids count up from this random id, so a sweep can tell which objects may still be
    /// uploading.
    pub first_id: u64,
    pub signals: Arc<Signals>,
}

impl Context {
    pub fn bucket(&self) -> &Bucket {
        self.node.reader.bucket()
    }

    /// Never returns on a leader that has been deposed.
    pub(super) async fn await_confirmation(&self) {
        let mut backoff = BACKOFF;
        while self.partition.confirm().await.is_err() {
            sleep(backoff.next_random_delay(&self.node.random)).await;
        }
    }

    /// Waits for a change, for the time `until`, or for a backlog of `backlog_bytes`.
    pub(super) async fn wait(
        &self,
        mut changes: watch::Receiver<()>,
        until: Option<Instant>,
        backlog_bytes: Option<u64>,
    ) {
        if let Some(backlog_bytes) = backlog_bytes {
            self.signals.wake_at_backlog(backlog_bytes);
            // A log that can't be read overstates its backlog, so the offsets must show it too.
            let view = self.partition.view();
            if view.backlog_bytes >= backlog_bytes && view.uploadable_end() > view.root.end_offset()
            {
                return tokio::task::yield_now().await;
            }
        }
        match until {
            Some(until) => drop(tokio::time::timeout_at(until, changes.changed()).await),
            None => drop(changes.changed().await),
        }
    }
}
