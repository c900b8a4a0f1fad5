//! The node's one cache of index nodes, footers and blocks.
//!
//! Space is reserved before a request is sent, so cached and loading pieces together stay within
//! the budget. The exception is a piece that is larger than the budget, which is admitted alone.
//! Each load runs as its own task, and all readers of the piece share it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_manifest::{Entry, ObjectName};
use esker_types::PartitionId;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, timeout};

use crate::error::Result;
use crate::fragment::Footer;

/// A piece that nobody has asked for in this long is evicted.
pub const IDLE_MAX: Duration = Duration::from_secs(10);
/// A failure is kept for the next fetch to see, and so that retries do not hammer the store.
const FAILURE_KEPT: Duration = Duration::from_millis(500);
/// A loaded piece that is still unread is safe from eviction for this long, because its consumer
/// may be between two fetches.
const UNREAD_KEPT: Duration = Duration::from_secs(1);
/// The most pieces that may be loading at once, however small they are.
const LOADS_MAX: usize = 8192;
/// What a slot costs beside its content.
const SLOT_BYTES: u64 = 512;

/// The bytes of an object that start at `position`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub partition: PartitionId,
    pub name: ObjectName,
    pub position: u64,
}

/// Verified content.
#[derive(Clone)]
pub enum Piece {
    IndexNode(Arc<[Entry]>),
    /// A small fragment comes whole, in one request.
    Footer(Arc<Footer>, Option<Bytes>),
    Block(Bytes),
}

pub type Load = BoxFuture<'static, Result<Piece>>;
type Promise = Arc<SetOnce<Result<Piece>>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// A read is waiting for the piece. The read waits for space, and may evict pieces that have
    /// been read or have stayed unread for too long.
    Now,
    /// The piece is being prefetched. It may evict only pieces that have been read.
    Soon,
}

struct Slot {
    promise: Promise,
    size_bytes: u64,
    wanted_at: Instant,
    /// The slot's key in `Slots::order`, once its piece has loaded.
    rank: Rank,
}

/// The eviction order, lowest first. Read pieces go before unread pieces, and then the least
/// recently wanted goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    unread: bool,
    tick: u64,
}

#[derive(Default)]
struct Slots {
    by_key: BTreeMap<Key, Slot>,
    /// The loaded pieces. A piece that is still loading can't be evicted.
    order: BTreeMap<Rank, Key>,
    size_bytes: u64,
    tick: u64,
    /// Whether the task that evicts idle slots is running. The task ends when the cache is empty.
    is_evictor_running: bool,
}

pub struct Cache {
    budget_bytes: u64,
    runtime: Handle,
    slots: Mutex<Slots>,
    /// Fires when a piece is read, which lets it be evicted.
    piece_read: Notify,
}

impl Slots {
    fn remove(&mut self, key: &Key) -> Option<Slot> {
        let slot = self.by_key.remove(key)?;
        self.order.remove(&slot.rank);
        self.size_bytes -= slot.size_bytes;
        Some(slot)
    }

    fn insert(&mut self, key: Key, promise: Promise, size_bytes: u64, unread: bool) {
        self.tick += 1;
        let rank = Rank { unread, tick: self.tick };
        self.size_bytes += size_bytes;
        if promise.initialized() {
            self.order.insert(rank, key);
        }
        self.by_key.insert(key, Slot { promise, size_bytes, wanted_at: Instant::now(), rank });
    }

    /// Marks the piece as the most recently wanted, and returns its promise. If `reads` is set and
    /// the piece has loaded, it is also marked as read.
    fn touch(&mut self, key: Key, reads: bool) -> Option<Promise> {
        let Slot { promise, size_bytes, rank, .. } = self.remove(&key)?;
        let unread = rank.unread && !(reads && promise.initialized());
        self.insert(key, promise.clone(), size_bytes, unread);
        Some(promise)
    }

    /// Evicts until at most `size_bytes_max` are held. Says whether that could be done.
    fn shrink(&mut self, size_bytes_max: u64, need: Need) -> bool {
        while self.size_bytes > size_bytes_max {
            let Some((rank, &key)) = self.order.first_key_value() else { return false };
            let is_abandoned = || self.by_key[&key].wanted_at.elapsed() >= UNREAD_KEPT;
            if rank.unread && !(need == Need::Now && is_abandoned()) {
                return false;
            }
            self.remove(&key);
        }
        true
    }
}

impl Cache {
    pub fn new(budget_bytes: u64, runtime: Handle) -> Arc<Cache> {
        Arc::new(Cache {
            budget_bytes,
            runtime,
            slots: Mutex::default(),
            piece_read: Notify::new(),
        })
    }

    pub fn size_bytes(&self) -> u64 {
        self.slots.lock().size_bytes
    }

    /// Resolves on its first poll if the piece is cached.
    pub async fn get(
        self: &Arc<Self>,
        key: Key,
        size_bytes: u64,
        load: impl Fn() -> Load,
    ) -> Result<Piece> {
        loop {
            let piece_read = self.piece_read.notified();
            if let Some(promise) = self.start(key, size_bytes, Need::Now, &load) {
                let piece = promise.wait().await.clone();
                self.peek(key);
                return piece;
            }
            timeout(UNREAD_KEPT / 4, piece_read).await.ok();
        }
    }

    /// Returns the piece if it is cached, and marks it as read.
    pub fn peek(&self, key: Key) -> Option<Piece> {
        let promise = self.slots.lock().touch(key, true)?;
        let piece = promise.get()?;
        self.piece_read.notify_waiters();
        piece.clone().ok()
    }

    /// Finds the piece or starts to load it. Returns `None` if the cache has no room for it.
    pub fn start(
        self: &Arc<Self>,
        key: Key,
        size_bytes: u64,
        need: Need,
        load: impl FnOnce() -> Load,
    ) -> Option<Promise> {
        let mut slots = self.slots.lock();
        if let Some(promise) = slots.touch(key, false) {
            return Some(promise);
        }
        let size_bytes = size_bytes.saturating_add(SLOT_BYTES);
        let loads = slots.by_key.len() - slots.order.len();
        if loads >= LOADS_MAX || !slots.shrink(self.budget_bytes.saturating_sub(size_bytes), need) {
            return None;
        }
        let promise = Promise::default();
        slots.insert(key, promise.clone(), size_bytes, true);
        let needs_evictor = !slots.is_evictor_running;
        slots.is_evictor_running = true;
        drop(slots);
        self.runtime.spawn(self.clone().fill(key, promise.clone(), load()));
        if needs_evictor {
            self.runtime.spawn(self.clone().evict_idle().boxed());
        }
        Some(promise)
    }

    async fn fill(self: Arc<Self>, key: Key, promise: Promise, load: Load) {
        let outcome = load.await;
        let failed = outcome.is_err();
        // This task is the promise's only writer.
        let _ = promise.set(outcome);
        self.slots.lock().touch(key, false);
        if failed {
            tokio::time::sleep(FAILURE_KEPT).await;
            let mut slots = self.slots.lock();
            if slots.by_key.get(&key).is_some_and(|slot| Arc::ptr_eq(&slot.promise, &promise)) {
                slots.remove(&key);
            }
        }
    }

    async fn evict_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(IDLE_MAX / 4).await;
            let mut slots = self.slots.lock();
            let is_idle =
                |slot: &Slot| slot.promise.initialized() && slot.wanted_at.elapsed() >= IDLE_MAX;
            let idle = slots.by_key.iter().filter(|(_, slot)| is_idle(slot));
            for key in idle.map(|(key, _)| *key).collect::<Vec<_>>() {
                slots.remove(&key);
            }
            if slots.by_key.is_empty() {
                slots.is_evictor_running = false;
                return;
            }
        }
    }
}
