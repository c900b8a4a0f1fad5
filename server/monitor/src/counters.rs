//! The metrics that requests and probes update. All other metrics are read at the scrape.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use esker_protocol::SERVED;
use kafka_protocol::messages::ApiKey;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

pub struct Metrics {
    pub connections: Gauge,
    pub malformed_requests: Counter,
    pub produce_errors: Counter,
    pub produce_seconds: Histogram,
    pub fetched_bytes: Counter,
    pub throttled_seconds: Counter<f64, AtomicU64>,
    pub sync_seconds: Histogram,
    /// The total time of the syncs, which the histogram does not expose.
    pub sync_micros: Counter,
    /// By the path that is probed.
    pub canary: BTreeMap<&'static str, Probes>,
    pub canary_publish_seconds: Histogram,
    pub canary_delay_seconds: Histogram,
    pub(crate) requests: BTreeMap<i16, Counter>,
}

#[derive(Default)]
pub struct Probes {
    pub probes: Counter,
    pub errors: Counter,
}

impl Default for Metrics {
    fn default() -> Metrics {
        let times = || Histogram::new(exponential_buckets(0.000_125, 2.0, 16));
        Metrics {
            connections: Gauge::default(),
            malformed_requests: Counter::default(),
            produce_errors: Counter::default(),
            produce_seconds: times(),
            fetched_bytes: Counter::default(),
            throttled_seconds: Counter::default(),
            sync_seconds: times(),
            sync_micros: Counter::default(),
            canary: ["log", "bucket"].map(|path| (path, Probes::default())).into(),
            canary_publish_seconds: times(),
            canary_delay_seconds: times(),
            requests: SERVED.iter().map(|api| (api.key as i16, Counter::default())).collect(),
        }
    }
}

impl Metrics {
    pub fn sync_observer(&self) -> impl Fn(Duration) + Send + Sync + 'static {
        let (seconds, micros) = (self.sync_seconds.clone(), self.sync_micros.clone());
        move |time| {
            seconds.observe(time.as_secs_f64());
            micros.inc_by(time.as_micros() as u64);
        }
    }

    pub fn count_request(&self, api: ApiKey) {
        self.requests.get(&(api as i16)).map(Counter::inc);
    }
}
