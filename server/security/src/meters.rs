//! The meters that rate limits are enforced with.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::Duration;

use esker_access::quota::{BURST, Meter};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Clients choose their own ids, so the meters are limited. Beyond the limit, new clients share one
/// meter.
const METERS_MAX: usize = 100_000;

pub struct Meters {
    start: Instant,
    /// The meters, and the time when idle meters were last dropped.
    all: Mutex<(BTreeMap<u64, Meter>, Duration)>,
}

impl Default for Meters {
    fn default() -> Meters {
        Meters { start: Instant::now(), all: Mutex::default() }
    }
}

impl Meters {
    /// All limits with the same `key` share one meter.
    pub fn limit(&self, key: impl Hash, per_second: u64) -> RateLimit<'_> {
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        RateLimit { meters: self, key, per_second }
    }
}

/// One meter, and the rate that it is held to.
#[derive(Clone, Copy)]
pub struct RateLimit<'a> {
    meters: &'a Meters,
    key: u64,
    pub per_second: u64,
}

impl RateLimit<'_> {
    /// Takes `amount`, and says how long to wait before taking more.
    pub fn charge(self, amount: usize) -> Duration {
        let now = self.meters.start.elapsed();
        let (meters, swept_at) = &mut *self.meters.all.lock();
        if now > *swept_at + BURST {
            meters.retain(|_, meter| !meter.is_idle(now));
            *swept_at = now;
        }
        let has_room = meters.len() < METERS_MAX || meters.contains_key(&self.key);
        let meter = meters.entry(if has_room { self.key } else { self.per_second }).or_default();
        meter.charge(now, amount, self.per_second)
    }

    /// How long to wait before taking more.
    pub fn throttle_time(self) -> Duration {
        self.charge(0)
    }
}
