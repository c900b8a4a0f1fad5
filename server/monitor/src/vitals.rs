//! A node's own figures, over the last few minutes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_api_types::health::Vitals;
use tokio::time::{Instant, sleep};

use crate::monitor::Monitor;
use crate::samples::Sample;

const INTERVAL: Duration = Duration::from_secs(10);
const SAMPLES_MAX: usize = 30;
/// A shorter burst of writes says nothing about when the disk will be full.
const FORECAST_TIME_MIN: Duration = Duration::from_secs(60);

fn sample(monitor: &Monitor) -> Sample {
    let counters = monitor.archive.as_ref().map(|it| it.bucket().store.counters());
    let operations = || counters.iter().flat_map(|it| it.operations()).map(|(_, it)| it);
    let spare_bytes = monitor.partitions.spare_bytes();
    Sample {
        at: Instant::now(),
        headroom_bytes: spare_bytes
            .saturating_add_signed(monitor.partitions.resources.space.room_bytes()),
        in_bytes: monitor.partitions.resources.produced_bytes.get(),
        out_bytes: monitor.metrics.fetched_bytes.get(),
        elections: monitor.cluster.transport.elections(),
        syncs: monitor.cluster.journal.syncs(),
        sync_micros: monitor.metrics.sync_micros.get(),
        store_requests: operations().map(|it| it.requests.load(Relaxed)).sum(),
        store_errors: operations().map(|it| it.errors.load(Relaxed)).sum(),
        cache_hits: counters.map_or(0, |it| it.cache_hits.load(Relaxed)),
        cache_misses: counters.map_or(0, |it| it.cache_misses.load(Relaxed)),
    }
}

pub async fn run(monitor: Arc<Monitor>) {
    loop {
        let sample = sample(&monitor);
        {
            let samples = &mut *monitor.samples.lock();
            samples.drain(..samples.len().saturating_sub(SAMPLES_MAX - 1));
            samples.push_back(sample);
        }
        sleep(INTERVAL).await;
    }
}

fn full_in_ms(before_bytes: u64, now_bytes: u64, time: Duration) -> Option<i64> {
    let lost_bytes = before_bytes
        .checked_sub(now_bytes)
        .filter(|lost| *lost > 0 && time >= FORECAST_TIME_MIN)?;
    Some((now_bytes as f64 / lost_bytes as f64 * time.as_millis() as f64) as i64)
}

fn count_partitions_without_room(monitor: &Monitor) -> u64 {
    let blocked =
        monitor.partitions.all().into_iter().filter(|it| it.blocking_full_node().is_some());
    blocked.filter(|it| it.leading().is_some()).count() as u64
}

pub fn measure(monitor: &Monitor) -> Vitals {
    let now = sample(monitor);
    let then = monitor.samples.lock().front().copied().unwrap_or(now);
    let rise = |figure: fn(&Sample) -> u64| figure(&now).saturating_sub(figure(&then));
    let (time, syncs) = (now.at - then.at, rise(|it| it.syncs));
    let mut vitals = Vitals {
        node: monitor.cluster.id().0,
        version: env!("CARGO_PKG_VERSION").to_owned(),
        in_bytes_per_second: rise(|it| it.in_bytes) as f64 / time.as_secs_f64().max(1.0),
        out_bytes_per_second: rise(|it| it.out_bytes) as f64 / time.as_secs_f64().max(1.0),
        elections: rise(|it| it.elections),
        sync_ms: (syncs > 0).then(|| rise(|it| it.sync_micros) as f64 / syncs as f64 / 1000.0),
        disk_used_bytes: monitor.partitions.resources.space.used_bytes.load(Relaxed),
        is_full: monitor.partitions.resources.space.room_bytes() <= 0,
        partitions_without_room: count_partitions_without_room(monitor),
        disk_headroom_bytes: now.headroom_bytes,
        disk_full_in_ms: full_in_ms(then.headroom_bytes, now.headroom_bytes, time),
        damaged_replicas: monitor.cluster.damage.damaged_replicas() as u64,
        store_requests: rise(|it| it.store_requests),
        store_errors: rise(|it| it.store_errors),
        rewritten_object: (monitor.archive.as_ref())
            .and_then(|archive| archive.bucket().store.counters().recently_rewritten()),
        cache_hits: rise(|it| it.cache_hits),
        cache_misses: rise(|it| it.cache_misses),
        clock_skew_ms: monitor.cluster.clock.skew_ms(),
        other_clocks: monitor.cluster.clock.other_clocks() as u64,
        canary: monitor.config.canary.as_ref().map(|_| monitor.canary.lock().clone()),
        ..Vitals::default()
    };
    for partition in monitor.partitions.all().into_iter().filter(|it| it.settings().remote_storage)
    {
        let Some(status) = partition.state.uploader().map(|it| it.status()) else { continue };
        let overdue_ms =
            (status.lag.as_millis() as u64).saturating_sub(partition.settings().fragment_ms);
        vitals.upload_pending_bytes += partition.backlog_bytes();
        vitals.upload_overdue_ms = vitals.upload_overdue_ms.max(overdue_ms);
        vitals.upload_error =
            vitals.upload_error.or_else(|| status.last_error.map(|it| it.to_string()));
    }
    vitals.upload_error = vitals.upload_error.or_else(&monitor.unchecked_disk);
    vitals.upload_error = vitals.upload_error.or_else(|| monitor.archive.as_ref()?.error());
    vitals
}

#[test]
fn the_disk_forecast_follows_the_fill_rate() {
    let minutes = |count: u64| Duration::from_secs(60 * count);
    assert_eq!(full_in_ms(1100, 1000, minutes(2)), Some(20 * 60_000));
    assert_eq!(
        [
            full_in_ms(900, 1000, minutes(2)),
            full_in_ms(5, 5, minutes(2)),
            full_in_ms(9, 1, minutes(0))
        ],
        [None; 3]
    );
}
