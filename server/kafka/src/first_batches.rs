//! Keeps a new producer's batches in order. A partition lets an unknown producer start at any
//! sequence, so if its first batch is refused or lost, the one behind it could overtake it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use esker_partition::LeaderTerm;
use parking_lot::Mutex;

const FIRST_BATCHES_MAX: usize = 100_000;

/// A producer id, a hash of the topic as the request names it, and a partition index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FirstBatchKey(i64, u64, i32);

impl FirstBatchKey {
    pub fn new(producer_id: i64, topic: impl Hash, index: i32) -> FirstBatchKey {
        FirstBatchKey(
            producer_id,
            BuildHasherDefault::<DefaultHasher>::new().hash_one(topic),
            index,
        )
    }
}

/// A first batch that its producer may yet send again.
#[derive(Clone)]
pub enum FirstBatch {
    Refused,
    Proposed(LeaderTerm),
}

/// The first batches of one connection. Pending responses share the map, because an entry is
/// removed when its response is ready.
#[derive(Clone, Default)]
pub struct FirstBatches(Arc<Mutex<BTreeMap<FirstBatchKey, FirstBatch>>>);

impl FirstBatches {
    pub fn get(&self, key: FirstBatchKey) -> Option<FirstBatch> {
        self.0.lock().get(&key).cloned()
    }

    pub fn note(&self, key: FirstBatchKey, batch: FirstBatch) {
        let mut all = self.0.lock();
        if all.len() < FIRST_BATCHES_MAX || all.contains_key(&key) {
            all.insert(key, batch);
        }
    }

    /// Call this once the batch is stored, or has been refused for good.
    pub fn forget(&self, key: FirstBatchKey) {
        self.0.lock().remove(&key);
    }
}
