//! A node's wall clock, which can be set.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use esker_host::Uptime;

use crate::timeline::{self, EPOCH_MS, Host};

thread_local! {
    /// Every skew that each host's clock has had.
    static SKEWS_MS: RefCell<BTreeMap<Host, Vec<i64>>> = RefCell::default();
}

pub struct WallClock {
    host: Host,
    skew_ms: AtomicI64,
    boots: AtomicU64,
}

impl WallClock {
    pub fn new(host: Host) -> WallClock {
        WallClock { host, skew_ms: AtomicI64::new(0), boots: AtomicU64::new(0) }
    }

    pub fn reboot(&self) {
        self.boots.fetch_add(1, Relaxed);
    }

    pub fn set_skew(&self, skew_ms: i64) {
        self.skew_ms.store(skew_ms, Relaxed);
        SKEWS_MS.with_borrow_mut(|all| all.entry(self.host).or_default().push(skew_ms));
    }

    pub fn true_ms() -> i64 {
        EPOCH_MS + timeline::now() as i64
    }

    /// No node has had reason to believe in a later time than this.
    pub fn latest_ms() -> i64 {
        WallClock::true_ms() + credible_skew_ms(1)
    }

    /// No node has had reason to believe in a time further behind the true one than this.
    pub fn credible_lag_ms() -> i64 {
        credible_skew_ms(-1)
    }
}

/// The largest skew in one direction that two hosts have had, or that one host may have had for
/// longer than the skew is large. A node with no other clock to ask accepts such a step.
fn credible_skew_ms(direction: i64) -> i64 {
    SKEWS_MS.with_borrow(|all| {
        let sizes_ms =
            |skews_ms: &Vec<i64>| Vec::from_iter(skews_ms.iter().map(|ms| ms * direction));
        let mut largest_ms =
            Vec::from_iter(all.values().flat_map(|it| sizes_ms(it).into_iter().max()));
        largest_ms.sort_unstable();
        let shared_ms = largest_ms.into_iter().nth_back(1);
        let outlasted_ms =
            all.values().flat_map(sizes_ms).filter(|ms| *ms <= timeline::now() as i64);
        outlasted_ms.chain(shared_ms).fold(0, i64::max)
    })
}

impl esker_host::Clock for WallClock {
    fn now_ms(&self) -> i64 {
        WallClock::true_ms() + self.skew_ms.load(Relaxed)
    }

    fn uptime(&self) -> Option<Uptime> {
        Some(Uptime { boot_id: self.boots.load(Relaxed).to_string(), ms: timeline::now() })
    }
}
