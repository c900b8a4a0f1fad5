//! Bounds the elections that a node runs at once, and tracks which nodes have more to do.
//!
//! A node that starts thousands of campaigns together answers none of them in time. Each is then
//! repeated in a new term, and the other voters join in. So campaigns wait for a slot, and the other
//! voters hold theirs back while some voter's node has a backlog: logs that it has yet to open, or
//! campaigns that it has yet to run.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use esker_host::rig::scaled;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::state::Transport;
use crate::ReplicaId;

/// Enough to share each sync widely, and few enough that all end well within a second.
const CAMPAIGNS_MAX: usize = 256;
const TRANSFERS_MAX: usize = 128;
/// A leader keeps its slot until it is dormant again, which takes at least a second.
const CATCH_UPS_MAX: usize = 1024;
/// A node that opens this many logs at once probably has more waiting.
const BACKLOGGED_OPENINGS_MIN: usize = 16;

pub struct Backlog {
    pub campaigns: Arc<Semaphore>,
    /// Transfers of leadership have slots of their own, because nothing is unavailable while they wait.
    pub transfers: Arc<Semaphore>,
    /// For dormant leaders that wake only because a follower lags. These are no part of the backlog.
    pub catch_ups: Arc<Semaphore>,
    openings: AtomicUsize,
    seen_at: Mutex<Option<Instant>>,
    openings_seen_at: Mutex<Option<Instant>>,
}

/// Counts a log as being opened, until it is dropped.
pub struct Opening<'a>(&'a Backlog);

impl Backlog {
    pub fn new() -> Backlog {
        Backlog {
            campaigns: Arc::new(Semaphore::new(scaled(CAMPAIGNS_MAX, 3))),
            transfers: Arc::new(Semaphore::new(scaled(TRANSFERS_MAX, 2))),
            catch_ups: Arc::new(Semaphore::new(scaled(CATCH_UPS_MAX, 3))),
            openings: AtomicUsize::new(0),
            seen_at: Mutex::default(),
            openings_seen_at: Mutex::default(),
        }
    }

    pub fn count_opening(&self) -> Opening<'_> {
        self.openings.fetch_add(1, Relaxed);
        Opening(self)
    }

    pub fn exists(&self) -> bool {
        let exists = self.opens_many_logs() || self.campaigns.available_permits() == 0;
        if exists {
            *self.seen_at.lock() = Some(Instant::now());
        }
        exists
    }

    fn last_seen(&self) -> Option<Instant> {
        self.exists();
        *self.seen_at.lock()
    }

    fn opens_many_logs(&self) -> bool {
        let opens_many = self.openings.load(Relaxed) >= scaled(BACKLOGGED_OPENINGS_MIN, 4);
        if opens_many {
            *self.openings_seen_at.lock() = Some(Instant::now());
        }
        opens_many
    }

    fn openings_last_seen(&self) -> Option<Instant> {
        self.opens_many_logs();
        *self.openings_seen_at.lock()
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.0.openings.fetch_sub(1, Relaxed);
    }
}

impl Transport {
    /// When this node or a live peer last had a backlog of logs to open or of campaigns to run.
    pub fn last_backlog(&self) -> Option<Instant> {
        let peers = self.peers.read();
        let theirs = peers.values().filter_map(|peer| peer.session.as_ref()?.backlog_at).max();
        theirs.max(self.backlog.last_seen())
    }

    pub(crate) fn last_backlog_of(&self, id: ReplicaId) -> Option<Instant> {
        match id == self.me {
            true => self.backlog.last_seen(),
            false => self.session(id, |session| session.backlog_at).flatten(),
        }
    }

    /// When this node last had many logs to open, or when a peer that is still starting connected.
    pub(crate) fn last_start_activity_of(&self, id: ReplicaId) -> Option<Instant> {
        match id == self.me {
            true => self.backlog.openings_last_seen(),
            false => self.live_since(id).filter(|_| self.is_starting(id)),
        }
    }
}
