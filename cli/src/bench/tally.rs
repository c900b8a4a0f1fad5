//! Counts what a run did, and reports it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::time::Instant;

use crate::output::size;
use crate::progress::{Progress, Unit};

pub struct Tally {
    report: Report,
    latencies: Latencies,
    start: Instant,
    last_answer: Instant,
    last_answers: BTreeMap<i32, Instant>,
    progress: Progress,
}

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(skip)]
    verb: &'static str,
    /// Of whole batches, as they cross the wire.
    pub bytes: u64,
    pub records: u64,
    seconds: f64,
    mib_per_second: f64,
    records_per_second: f64,
    latency_ms: Percentiles,
    /// From when a batch was due until a consumer had it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_to_end_ms: Option<Percentiles>,
    /// Between two answers, from any partitions.
    longest_gap_ms: f64,
    /// Between two answers from one partition, which is what a failover stalls.
    longest_partition_gap_ms: f64,
    pub errors: u64,
    last_error: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    pub max: f64,
}

/// In microseconds.
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Latencies {
        Latencies(Histogram::new(3).expect("three digits are allowed"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.record(latency.as_micros() as u64).expect("the histogram grows");
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1000.0;
        let [p50, p90, p99, p999, max] = [0.5, 0.9, 0.99, 0.999, 1.0].map(at);
        Percentiles { p50, p90, p99, p999, max }
    }
}

impl Tally {
    /// Starts the clock.
    pub fn start(doing: &'static str, total_bytes: Option<u64>) -> Tally {
        let start = Instant::now();
        Tally {
            report: Report::default(),
            latencies: Latencies::default(),
            start,
            last_answer: start,
            last_answers: BTreeMap::new(),
            progress: Progress::start(doing, Unit::Bytes, total_bytes),
        }
    }

    pub fn answered(&mut self, partition: i32, due: Instant, bytes: u64, records: u64) {
        let (now, report) = (Instant::now(), &mut self.report);
        report.bytes += bytes;
        report.records += records;
        self.latencies.record(now - due);
        let gap = now - std::mem::replace(&mut self.last_answer, now);
        report.longest_gap_ms = report.longest_gap_ms.max(milliseconds(gap));
        let gap = now - self.last_answers.insert(partition, now).unwrap_or(self.start);
        report.longest_partition_gap_ms = report.longest_partition_gap_ms.max(milliseconds(gap));
        self.progress.advance(bytes);
    }

    pub fn failed(&mut self, error: &esker_client::Error) {
        self.report.errors += 1;
        self.report.last_error = Some(error.to_string());
    }

    pub fn finish(self, verb: &'static str) -> Report {
        let seconds = self.start.elapsed().as_secs_f64();
        Report {
            verb,
            seconds,
            mib_per_second: self.report.bytes as f64 / f64::from(1 << 20) / seconds,
            records_per_second: self.report.records as f64 / seconds,
            latency_ms: self.latencies.percentiles(),
            ..self.report
        }
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

impl fmt::Display for Percentiles {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Percentiles { p50, p99, p999, max, .. } = self;
        write!(out, "p50 {p50:.2} ms, p99 {p99:.2} ms, p99.9 {p999:.2} ms, max {max:.2} ms")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { verb, records, seconds, mib_per_second, records_per_second, .. } = self;
        writeln!(out, "{verb} {records} records, {}, in {seconds:.2} s", size(self.bytes))?;
        writeln!(out, "  rate     {mib_per_second:.1} MiB/s, {records_per_second:.0} records/s")?;
        writeln!(out, "  latency  {}", self.latency_ms)?;
        (self.end_to_end_ms.iter()).try_for_each(|read| writeln!(out, "  to read  {read}"))?;
        let (gap, partition_gap) = (self.longest_gap_ms, self.longest_partition_gap_ms);
        write!(out, "  gaps     up to {gap:.1} ms, or {partition_gap:.1} ms in one partition")?;
        (self.last_error.iter())
            .try_for_each(|last| write!(out, "\n  errors   {}, lastly: {last}", self.errors))
    }
}
