//! The node's time, checked against its peers' clocks, the store's and the monotonic one.
//!
//! One wrong clock could delete data in two ways. One that is ahead makes everything look old now,
//! and one that is behind stamps things with times that look old later. So the node keeps a range
//! in which the true time lies. It expires things by the start of that range, and stamps them with
//! the end.
//!
//! A running node's `host.clock` is a [`ClusterClock`].

pub mod estimate;

use std::sync::Arc;

use esker_host::rig::planted;
use esker_host::{Clock, Uptime};
use esker_types::envelope::Format;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::alternating_files::AlternatingFiles;
use crate::clock::estimate::{Estimate, TimeRange};
use crate::config::ClusterConfig;
use crate::duration::format_duration;
use crate::error::NodeError;
use crate::host::Host;

/// The node stamps with its own clock while that is this close to the others. Their readings are
/// less exact: a pong takes time to arrive, and a store tells only whole seconds.
pub const TOLERANCE_MS: i64 = 2000;
/// A clock that is further off is reported.
pub const SKEW_WARNING_MS: u64 = 60_000;
/// An operator makes this file in the data directory, to say that the machine's clock is right.
pub(crate) const TRUST_CLOCK_FILE: &str = "trust-clock";
const FORMAT: Format = Format { magic: *b"ESCK", version: 1 };

/// From this, a node knows after a restart what time it was when it stopped.
#[derive(Serialize, Deserialize)]
struct SavedTime {
    estimate: Estimate,
    /// The machine's boot id and uptime in milliseconds, when the estimate was made.
    uptime: Option<(String, u64)>,
}

pub struct ClusterClock {
    own: Arc<dyn Clock>,
    origin: Instant,
    last: Mutex<Comparison>,
    files: Mutex<AlternatingFiles>,
}

/// The outcome of one look at all clocks.
struct Comparison {
    /// Monotonic time since the origin.
    at_ms: u64,
    uptime: Option<Uptime>,
    estimate: Estimate,
    range: TimeRange,
    skew_ms: i64,
    other_clocks: usize,
    /// Another clock was heard, or the cluster has no other node.
    is_checked: bool,
}

impl ClusterClock {
    /// A node that has saved no time counts from `reached_ms`, a time that is known to have passed.
    /// With neither, it has only its own clock to start from.
    pub fn open(
        config: &ClusterConfig,
        host: &Host,
        reached_ms: Option<i64>,
    ) -> Result<Arc<ClusterClock>, NodeError> {
        let directory = &config.data_directory;
        let opened = AlternatingFiles::open(host.disk.clone(), directory, "clock", FORMAT);
        let (files, mut copies) = opened.map_err(|error| NodeError::disk(directory, error))?;
        let (own_ms, uptime) = (host.clock.now_ms(), host.clock.uptime());
        let (mut estimate, uptime_then) = match copies.pop() {
            Some(SavedTime { estimate, uptime }) => {
                (estimate, uptime.map(|(boot_id, ms)| Uptime { boot_id, ms }))
            }
            None => (Estimate::new(reached_ms.map_or(own_ms, |ms| ms.min(own_ms))), None),
        };
        let range = estimate.update(uptime_between(&uptime_then, &uptime), own_ms, &[]);
        let last = Comparison {
            at_ms: 0,
            uptime,
            estimate,
            range,
            skew_ms: skew_ms(own_ms, range),
            other_clocks: 0,
            is_checked: false,
        };
        Ok(Arc::new(ClusterClock {
            own: host.clock.clone(),
            origin: Instant::now(),
            last: Mutex::new(last),
            files: Mutex::new(files),
        }))
    }

    /// What this machine's own clock shows. Nothing may be deleted by it.
    pub fn own_ms(&self) -> i64 {
        self.own.now_ms()
    }

    /// The time to show to a party that compares it with its own clock. With no other clock to ask,
    /// this machine's is the best guess, even while it is too doubtful to delete by.
    pub fn likeliest_ms(&self) -> i64 {
        if self.other_clocks() == 0 { self.own_ms() } else { self.now_ms() }
    }

    /// How far this machine's clock is ahead of the agreed time. It is negative if it is behind.
    pub fn skew_ms(&self) -> i64 {
        self.last.lock().skew_ms
    }

    /// How many peers and stores tell their time.
    pub fn other_clocks(&self) -> usize {
        self.last.lock().other_clocks
    }

    pub async fn save(self: &Arc<Self>) {
        let this = self.clone();
        let save = move || {
            let last = this.last.lock();
            let uptime = last.uptime.clone().map(|Uptime { boot_id, ms }| (boot_id, ms));
            let saved = SavedTime { estimate: last.estimate, uptime };
            drop(last);
            this.files.lock().save(&saved)
        };
        // An older estimate only holds expiry back for longer after a restart, so the node goes on.
        if let Ok(Err(error)) = esker_host::spawn_blocking(save).await {
            tracing::debug!(%error, "can't save the time");
        }
    }

    fn monotonic_ms(&self) -> u64 {
        self.origin.elapsed().as_millis() as u64
    }

    /// Takes this machine's clock to be right. Other clocks, if there are any, still outvote it.
    pub(crate) fn trust_own(&self) {
        let mut last = self.last.lock();
        last.estimate = Estimate::new(self.own_ms());
        last.at_ms = self.monotonic_ms();
        last.uptime = self.own.uptime();
    }

    pub(crate) fn compare(&self, others_ms: &[i64], is_only_node: bool) {
        let mut last = self.last.lock();
        let (own_ms, at_ms, mut estimate) = (self.own_ms(), self.monotonic_ms(), last.estimate);
        // Monotonic time stands still while the machine is suspended, and its uptime does not.
        let uptime = self.own.uptime();
        let passed_ms = match uptime.as_ref().zip(last.uptime.as_ref()) {
            Some((now, then)) => now.ms.saturating_sub(then.ms),
            None => at_ms.saturating_sub(last.at_ms),
        };
        let range = estimate.update(passed_ms, own_ms, others_ms);
        *last = Comparison {
            at_ms,
            uptime,
            estimate,
            range,
            skew_ms: skew_ms(own_ms, range),
            other_clocks: others_ms.len(),
            is_checked: is_only_node || !others_ms.is_empty(),
        };
    }

    /// The range of the last comparison, moved on by the monotonic time since then.
    fn range(&self) -> TimeRange {
        let Comparison { at_ms, range, .. } = *self.last.lock();
        let passed_ms = self.monotonic_ms().saturating_sub(at_ms);
        TimeRange {
            earliest_ms: range.earliest_ms.saturating_add_unsigned(passed_ms),
            latest_ms: range.latest_ms.saturating_add_unsigned(passed_ms),
        }
    }
}

impl Clock for ClusterClock {
    fn now_ms(&self) -> i64 {
        let (own_ms, latest_ms) = (self.own_ms(), self.range().latest_ms);
        if own_ms.abs_diff(latest_ms) <= TOLERANCE_MS as u64 {
            return own_ms;
        }
        // The readings of other clocks are behind, and an early stamp would expire early.
        latest_ms.saturating_add(TOLERANCE_MS)
    }

    fn expiry_ms(&self) -> i64 {
        if planted("expiry-by-one-clock") {
            return self.own_ms();
        }
        // Monotonic time is counted in whole milliseconds, which can add one that has not passed.
        self.range().earliest_ms.saturating_sub(1)
    }

    fn checked_ms(&self) -> Option<i64> {
        let is_checked = self.last.lock().is_checked;
        is_checked.then(|| self.now_ms())
    }
}

/// How long a node is known to have been stopped. Across a reboot, that is no time at all.
fn uptime_between(then: &Option<Uptime>, now: &Option<Uptime>) -> u64 {
    now.as_ref().zip(then.as_ref()).and_then(|(now, then)| now.since(then)).unwrap_or(0)
}

/// The distance from the further end of the range.
fn skew_ms(own_ms: i64, range: TimeRange) -> i64 {
    let ahead_ms = own_ms.saturating_sub(range.earliest_ms);
    let behind_ms = range.latest_ms.saturating_sub(own_ms);
    if ahead_ms >= behind_ms { ahead_ms } else { -behind_ms }
}

/// As in "2h 5m ahead of".
pub fn describe_skew(skew_ms: i64) -> String {
    let direction = if skew_ms > 0 { "ahead of" } else { "behind" };
    format!("{} {direction}", format_duration(skew_ms.saturating_abs()))
}

#[cfg(test)]
mod tests {
    use esker_host::disk::MemoryDisk;
    use esker_metadata::catalog::FeatureLevel;
    use esker_types::NodeId;
    use esker_types::envelope::pack;
    use tokio::runtime::Handle;

    use super::*;

    const DAY_MS: i64 = 24 * 3600 * 1000;

    /// A time of day, a boot id and an uptime.
    struct Stopped(i64, &'static str, i64);

    impl Clock for Stopped {
        fn now_ms(&self) -> i64 {
            self.0
        }

        fn uptime(&self) -> Option<Uptime> {
            Some(Uptime { boot_id: self.1.to_owned(), ms: self.2 as u64 })
        }
    }

    /// A lone node's clock when it starts again, after a stop at time 0.
    async fn restarted(then: Stopped) -> Arc<ClusterClock> {
        let config = ClusterConfig {
            data_directory: "/data".into(),
            node_id: NodeId(1),
            seeds: Vec::new(),
            takes_peers: false,
            store: None,
            read_only: false,
            catalog_limits: Default::default(),
            feature_level_max: FeatureLevel::LATEST,
        };
        let disk = Arc::new(MemoryDisk::default());
        let open = |clock: Stopped| {
            let system = Host::system(Handle::current(), Handle::current());
            let host = Host { disk: disk.clone(), clock: Arc::new(clock), ..system };
            ClusterClock::open(&config, &host, None).unwrap()
        };
        open(Stopped(0, "first", 5)).save().await;
        open(then)
    }

    #[tokio::test]
    async fn a_clock_that_has_gone_back_is_shown_to_others_and_not_stored() {
        let clock = restarted(Stopped(-DAY_MS, "second", 5)).await;
        assert_eq!(clock.likeliest_ms(), -DAY_MS);
        assert!(clock.now_ms() >= 0);
    }

    #[tokio::test]
    async fn a_stamp_that_comes_from_other_clocks_is_not_early() {
        let clock = restarted(Stopped(-DAY_MS, "first", 5)).await;
        // It is time 0. A pong took 100 ms to arrive, and the store leaves out the milliseconds.
        clock.compare(&[-100, -999], false);
        assert!(clock.now_ms() >= 0, "stamps with {}", clock.now_ms());
    }

    #[tokio::test]
    async fn the_uptime_tells_how_long_a_node_was_stopped_unless_its_machine_rebooted() {
        assert_eq!(restarted(Stopped(DAY_MS, "first", DAY_MS + 5)).await.skew_ms(), 0);
        assert_eq!(restarted(Stopped(3 * DAY_MS, "first", DAY_MS + 5)).await.skew_ms(), 2 * DAY_MS);
        assert_eq!(restarted(Stopped(DAY_MS, "second", DAY_MS + 5)).await.skew_ms(), DAY_MS);
    }

    #[test]
    fn golden_bytes() {
        let bound = b"\x83\xa7time_ms\x05\xa7step_ms\0\xa9lasted_ms\0";
        let golden = [
            &b"\x82\xa8estimate\x82\xa8earliest"[..],
            bound,
            b"\xa6latest",
            bound,
            b"\xa6uptime\x92\xa1b\x07",
        ];
        let saved = SavedTime { estimate: Estimate::new(5), uptime: Some(("b".into(), 7)) };
        assert_eq!(pack(&saved), golden.concat());
    }
}
