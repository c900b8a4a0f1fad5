//! Keeps the batches of a producer that a partition does not know in order.
//!
//! Such a producer may start at any sequence: it may have been forgotten, or have outlived an
//! earlier topic of the same name. So if its first batch is refused or lost, the batch behind it
//! could overtake it. A batch that may be doing so is refused with a retriable error. Clients retry
//! in the order of their sequences, so if that batch comes again with no earlier one in between,
//! it is the producer's first.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use esker_partition::LeaderTerm;
use parking_lot::Mutex;

const FIRST_BATCHES_MAX: usize = 100_000;
const SUSPECT_BATCHES_MAX: usize = 4096;

/// A producer id, a hash of the topic as the request names it, and a partition index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FirstBatchKey(i64, u64, i32);

impl FirstBatchKey {
    pub fn new(producer_id: i64, topic: impl Hash, index: i32) -> FirstBatchKey {
        FirstBatchKey(producer_id, hash(topic), index)
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Hashes of the batches that this node has lately refused as the first on their connection, so that
/// a client may reconnect before it retries. A batch that loses its slot is only refused once more.
pub struct SuspectBatches([AtomicU64; SUSPECT_BATCHES_MAX]);

impl Default for SuspectBatches {
    fn default() -> SuspectBatches {
        SuspectBatches([const { AtomicU64::new(0) }; SUSPECT_BATCHES_MAX])
    }
}

impl SuspectBatches {
    /// Returns whether the batch is new here.
    pub fn insert(&self, key: FirstBatchKey, sequence: i32) -> bool {
        let hash = hash((key, sequence));
        self.0[hash as usize % SUSPECT_BATCHES_MAX].swap(hash, Relaxed) != hash
    }
}

/// The earliest batch that a producer may yet send again.
struct FirstBatch {
    sequence: i32,
    /// `None` if the batch was refused.
    proposed_in: Option<LeaderTerm>,
    /// The sequence of the later batch that was refused last. If the producer goes back to retry,
    /// and does not begin with this batch, it has given this one up or stored it elsewhere.
    last_refused: Option<i32>,
}

/// Where a batch stands among those of its producer, which the partition does not know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    First,
    /// It is behind the first batch in the same leader's log.
    Following,
    /// An earlier batch may be missing.
    Overtaking,
}

/// The first batches of one connection. Pending responses share the map, because an entry is
/// removed when its response is ready.
#[derive(Clone, Default)]
pub struct FirstBatches(Arc<Mutex<BTreeMap<FirstBatchKey, FirstBatch>>>);

impl FirstBatches {
    /// `is_suspect` decides about a batch that does not start at sequence 0, if this connection has
    /// carried no earlier one.
    pub fn order_of(
        &self,
        key: FirstBatchKey,
        sequence: i32,
        term: &LeaderTerm,
        is_suspect: impl FnOnce() -> bool,
    ) -> Order {
        let all = self.0.lock();
        match all.get(&key).filter(|first| first.sequence <= sequence) {
            _ if sequence == 0 => Order::First,
            None => {
                if is_suspect() {
                    Order::Overtaking
                } else {
                    Order::First
                }
            }
            Some(first) if first.sequence == sequence => Order::First,
            Some(first) if first.proposed_in.as_ref().is_some_and(|it| it.is(term)) => {
                Order::Following
            }
            Some(first) if first.last_refused.is_some_and(|last| sequence <= last) => Order::First,
            Some(_) => Order::Overtaking,
        }
    }

    pub fn note_first_proposed(&self, key: FirstBatchKey, sequence: i32, term: LeaderTerm) {
        self.insert(key, FirstBatch { sequence, proposed_in: Some(term), last_refused: None });
    }

    /// Call this for any batch that is refused with a retriable error.
    pub fn note_refused(&self, key: FirstBatchKey, sequence: i32) {
        if let Some(first) = self.0.lock().get_mut(&key).filter(|it| it.sequence < sequence) {
            first.last_refused = Some(sequence);
            return;
        }
        self.insert(key, FirstBatch { sequence, proposed_in: None, last_refused: None });
    }

    /// Once any batch is stored, the partition knows the producer.
    pub fn note_stored(&self, key: FirstBatchKey) {
        self.0.lock().remove(&key);
    }

    /// The producer will not send this batch again, so later ones can't overtake it.
    pub fn note_refused_for_good(&self, key: FirstBatchKey, sequence: i32) {
        let mut all = self.0.lock();
        if all.get(&key).is_some_and(|first| first.sequence == sequence) {
            all.remove(&key);
        }
    }

    fn insert(&self, key: FirstBatchKey, batch: FirstBatch) {
        let mut all = self.0.lock();
        if all.len() < FIRST_BATCHES_MAX || all.contains_key(&key) {
            all.insert(key, batch);
        }
    }
}
