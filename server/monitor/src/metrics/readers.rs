//! The metrics of groups and queues. Each is reported by the node that coordinates it.

use std::fmt;

use esker_api_types::health::{Lag, Outlook};
use esker_api_types::queue::{Counts, Status};
use esker_metadata::catalog::SHARDS;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::metrics::page::Page;
use crate::monitor::Monitor;

fn led_shards(monitor: &Monitor) -> impl Iterator<Item = u16> {
    (0..SHARDS).filter(|shard| monitor.coordinators.led_shard(*shard).is_some())
}

fn seconds(ms: i64) -> f64 {
    ms as f64 / 1000.0
}

pub fn lags(monitor: &Monitor, page: &mut Page) -> fmt::Result {
    let shards =
        Vec::from_iter(led_shards(monitor).map(|shard| monitor.lags[usize::from(shard)].lock()));
    let mut each = |name, help, value: fn(&Lag) -> Option<f64>| {
        let lags = shards.iter().flat_map(|it| it.values()).map(|it| &it.lag);
        page.family(
            name,
            ["kind", "name"],
            help,
            lags.filter_map(|it| {
                Some(([it.kind.as_ref(), it.name.as_str()], ConstGauge::new(value(it)?)))
            }),
        )
    };
    each("lag_records", "Records that a group or a queue has yet to finish", |it| {
        Some(it.records as f64)
    })?;
    each(
        "lag_seconds",
        "The age of the oldest record that a group or a queue has yet to finish",
        |it| it.oldest_ms.or((it.records == 0).then_some(0)).map(seconds),
    )?;
    each(
        "lag_in_records_per_second",
        "The rate at which records arrived for a group or a queue in the last minute",
        |it| it.in_per_second,
    )?;
    each(
        "lag_out_records_per_second",
        "The rate at which a group or a queue finished records in the last minute",
        |it| it.out_per_second,
    )?;
    each(
        "lag_catch_up_seconds",
        "Time until a group or a queue has caught up, or infinity",
        |it| {
            it.catch_up_ms.map(seconds).or((it.outlook == Outlook::Never).then_some(f64::INFINITY))
        },
    )?;
    each(
        "lag_retention_ratio",
        "How close a group or a queue is to losing unread records to retention, which happens at 1",
        |it| Some(it.retention_used),
    )?;
    each("lag_lost_records", "Records that were deleted before a group read them", |it| {
        Some(it.lost as f64)
    })
}

pub fn queues(monitor: &Monitor, page: &mut Page) -> fmt::Result {
    let statuses = monitor.coordinators.queue_statuses.lock();
    let all: Vec<&Status> =
        led_shards(monitor).filter_map(|shard| statuses.get(&shard)).flatten().collect();
    let records = all.iter().flat_map(|it| {
        let Counts { ready, leased, waiting, .. } = it.counts;
        [("ready", ready), ("leased", leased), ("waiting", waiting), ("dead", it.dead)]
            .map(|(state, count)| ([it.queue.as_str(), state], ConstGauge::new(count)))
    });
    page.family(
        "queue_records",
        ["queue", "state"],
        "Ready, leased, waiting and dead records",
        records,
    )?;
    let finished = all.iter().flat_map(|it| {
        it.totals.iter().map(|(fate, count)| ([&it.queue, fate], ConstCounter::new(*count as u64)))
    });
    page.family(
        "queue_finished",
        ["queue", "fate"],
        "Accepted, dead-lettered, dropped and skipped records",
        finished,
    )?;
    let mut each = |name, help, value: fn(&Status) -> f64| {
        page.family(
            name,
            ["queue"],
            help,
            all.iter().map(|it| ([&it.queue], ConstGauge::new(value(it)))),
        )
    };
    each("queue_oldest_seconds", "The age of the oldest unacknowledged record", |it| {
        seconds(it.counts.oldest_ms.unwrap_or(0))
    })?;
    each("queue_paused", "Whether the queue is paused or probing", |it| {
        (it.state != "running").into()
    })?;
    each(
        "queue_problems",
        "Problems that hold the queue up, as `esker queue describe` lists them",
        |it| it.problems.len() as f64,
    )
}
