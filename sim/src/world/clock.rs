//! A node's wall clock, which can be set.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::timeline::{self, EPOCH_MS, Host};

const DAY_MS: i64 = 24 * 3600 * 1000;

thread_local! {
    /// The furthest that each host's clock has ever been behind, and ahead.
    static EXTREME_SKEWS_MS: RefCell<BTreeMap<Host, (i64, i64)>> = RefCell::default();
}

pub struct WallClock {
    host: Host,
    skew_ms: AtomicI64,
}

impl WallClock {
    pub fn new(host: Host) -> WallClock {
        WallClock { host, skew_ms: AtomicI64::new(0) }
    }

    pub fn set_skew(&self, skew_ms: i64) {
        self.skew_ms.store(skew_ms, Relaxed);
        EXTREME_SKEWS_MS.with_borrow_mut(|all| {
            let (behind_ms, ahead_ms) = all.entry(self.host).or_default();
            *behind_ms = (-skew_ms).max(*behind_ms);
            *ahead_ms = skew_ms.max(*ahead_ms);
        });
    }

    /// Sets a clock right that is wrong by more than a day. A smaller error stays.
    pub fn correct_wrong_date(&self) {
        if self.skew_ms.load(Relaxed).abs() > DAY_MS {
            self.set_skew(0);
        }
    }

    pub fn true_ms() -> i64 {
        EPOCH_MS + timeline::now() as i64
    }

    /// At most one clock has shown a later time than this.
    pub fn latest_ms() -> i64 {
        WallClock::true_ms() + second_largest(|(_, ahead_ms)| ahead_ms)
    }

    /// At most one clock has been further behind the true time than this.
    pub fn earliest_ms() -> i64 {
        WallClock::true_ms() - second_largest(|(behind_ms, _)| behind_ms)
    }
}

fn second_largest(side: fn((i64, i64)) -> i64) -> i64 {
    let mut skews_ms: Vec<i64> =
        EXTREME_SKEWS_MS.with_borrow(|all| all.values().copied().map(side).collect());
    skews_ms.sort_unstable();
    skews_ms.into_iter().nth_back(1).unwrap_or(0)
}

impl esker_host::Clock for WallClock {
    fn now_ms(&self) -> i64 {
        WallClock::true_ms() + self.skew_ms.load(Relaxed)
    }
}
