//! A node's wall clock, which can be set.

use std::cell::Cell;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::timeline::{self, EPOCH_MS};

thread_local!(static SKEW_MS_MAX: Cell<i64> = const { Cell::new(0) });

#[derive(Default)]
pub struct WallClock {
    skew_ms: AtomicI64,
}

impl WallClock {
    pub fn set_skew(&self, skew_ms: i64) {
        self.skew_ms.store(skew_ms, Relaxed);
        SKEW_MS_MAX.set(SKEW_MS_MAX.get().max(skew_ms));
    }

    pub fn true_ms() -> i64 {
        EPOCH_MS + timeline::now() as i64
    }

    /// No clock has shown a later time than this.
    pub fn latest_ms() -> i64 {
        WallClock::true_ms() + SKEW_MS_MAX.get()
    }
}

impl esker_host::Clock for WallClock {
    fn now_ms(&self) -> i64 {
        WallClock::true_ms() + self.skew_ms.load(Relaxed)
    }
}
