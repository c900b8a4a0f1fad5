//! Randomness for names and jitter. None of it is fit for secrets.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use parking_lot::Mutex;

/// A stream of random numbers. Clones draw from the same stream.
#[derive(Clone)]
pub struct Random(Arc<Mutex<fastrand::Rng>>);

impl Random {
    /// A stream that the same seed repeats.
    pub fn seeded(seed: u64) -> Random {
        Random(Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))))
    }

    /// A stream seeded by the operating system.
    pub fn system() -> Random {
        Random::seeded(RandomState::new().hash_one(()))
    }

    pub fn u64(&self) -> u64 {
        self.0.lock().u64(..)
    }

    pub fn u128(&self) -> u128 {
        self.0.lock().u128(..)
    }
}
