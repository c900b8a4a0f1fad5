//! The metrics of one node: its clients, its logs and its store.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use esker_api_types::health::Vitals;
use esker_api_types::operator::TierRow;
use esker_partition::tier_row;
use esker_protocol::SERVED;
use esker_tiering::{Counters, OperationCounters};
use esker_types::NodeOption::PartitionMetrics;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::cluster_status::cluster_status;
use crate::metrics::page::Page;
use crate::monitor::Monitor;

pub fn clients(monitor: &Monitor, page: &mut Page) -> fmt::Result {
    let it = &monitor.metrics;
    page.one("connections", "Open client connections", &it.connections)?;
    let requests = SERVED
        .iter()
        .map(|api| ([format!("{:?}", api.key)], it.requests[&(api.key as i16)].clone()));
    page.family("requests", ["api"], "Kafka requests", requests)?;
    page.one(
        "malformed_requests",
        "Requests that closed their connection",
        &it.malformed_requests,
    )?;
    page.one(
        "produced_bytes",
        "Of the batches that were proposed, retries included",
        &monitor.partitions.resources.produced_bytes,
    )?;
    page.one(
        "produced_records",
        "In those batches",
        &monitor.partitions.resources.produced_records,
    )?;
    page.one("produce_errors", "Batches that were answered with an error", &it.produce_errors)?;
    page.one("produce_seconds", "From a produce request to its answer", &it.produce_seconds)?;
    page.one("fetched_bytes", "Of the batches sent to consumers", &it.fetched_bytes)?;
    page.one(
        "failed_logins",
        "Passwords and tokens that were refused",
        &monitor.security.failed_logins,
    )?;
    page.one("denials", "Operations that the ACLs did not allow", &monitor.security.denials)?;
    page.one("throttled_seconds", "Pauses that quotas imposed", &it.throttled_seconds)
}

pub fn canary(monitor: &Monitor, page: &mut Page) -> fmt::Result {
    let (it, paths) = (&monitor.metrics, || monitor.metrics.canary.iter());
    page.family(
        "canary_probes",
        ["path"],
        "The canary's tries of the log and of the bucket",
        paths().map(|(path, it)| ([path], it.probes.clone())),
    )?;
    page.family(
        "canary_errors",
        ["path"],
        "Those that failed",
        paths().map(|(path, it)| ([path], it.errors.clone())),
    )?;
    page.one(
        "canary_publish_seconds",
        "From sending its record to the acknowledgement",
        &it.canary_publish_seconds,
    )?;
    page.one(
        "canary_delay_seconds",
        "From sending its record to having read it",
        &it.canary_delay_seconds,
    )
}

pub fn health(monitor: &Monitor, vitals: &Vitals, page: &mut Page) -> fmt::Result {
    let (status, repairs) = (cluster_status(&monitor.cluster), &monitor.cluster.damage);
    page.gauge("nodes", "Members of the cluster", status.nodes.len())?;
    page.gauge(
        "live_nodes",
        "Those that answer, this one included",
        monitor.cluster.live_nodes(&monitor.cluster.catalog()).count(),
    )?;
    page.gauge("leaderless_partitions", "In the cluster, as this node sees it", status.leaderless)?;
    page.gauge(
        "under_replicated_partitions",
        "In the cluster, as this node sees it",
        status.under_replicated,
    )?;
    page.counter(
        "elections",
        "Times that this node took over as a leader",
        monitor.cluster.transport.elections(),
    )?;
    page.counter("syncs", "Disk syncs, each for all who waited", monitor.cluster.journal.syncs())?;
    page.one("sync_seconds", "How long they took", &monitor.metrics.sync_seconds)?;
    page.one("damage_found", "Times that a replica was found damaged", &repairs.found)?;
    page.one("damage_repaired", "Times that one was made whole", &repairs.repaired)?;
    page.gauge("damaged_replicas", "Those that are not whole yet", vitals.damaged_replicas)?;
    page.seconds(
        "clock_skew_seconds",
        "How far this machine's clock is ahead of the agreed time, or behind if negative",
        vitals.clock_skew_ms as f64,
    )?;
    page.gauge("disk_used_bytes", "Of the batches on this disk", vitals.disk_used_bytes)?;
    page.gauge(
        "disk_room_bytes",
        "Left until producers are refused",
        monitor.partitions.resources.space.room_bytes().max(0),
    )?;
    page.gauge(
        "disk_headroom_bytes",
        "The same, once what is uploaded has left the disk",
        vitals.disk_headroom_bytes,
    )?;
    let full_in_ms = vitals.disk_full_in_ms.map_or(f64::INFINITY, |ms| ms as f64);
    page.seconds(
        "disk_full_seconds",
        "When the headroom runs out at the rate of the last five minutes, or infinity",
        full_in_ms,
    )
}

pub fn partitions(monitor: &Monitor, vitals: &Vitals, page: &mut Page) -> fmt::Result {
    let (catalog, partitions) = (monitor.cluster.catalog(), monitor.partitions.all());
    let led = partitions.iter().filter(|partition| partition.leading().is_some());
    let rows: Vec<_> =
        led.filter_map(|it| Some(tier_row(&catalog.topics.by_id(it.id.topic)?.name, it))).collect();
    page.gauge("replicas", "Partitions that this node holds", partitions.len())?;
    page.gauge("leaders", "Partitions that this node leads", rows.len())?;
    page.gauge(
        "remote_bytes",
        "In the bucket, of the partitions led",
        rows.iter().map(|it| it.remote_bytes).sum::<u64>(),
    )?;
    page.gauge(
        "upload_pending_bytes",
        "Committed and not yet uploaded",
        rows.iter().map(|it| it.pending_bytes).sum::<u64>(),
    )?;
    page.seconds(
        "upload_lag_seconds",
        "The longest wait for an upload",
        rows.iter().map(|it| it.upload_lag_ms).max().unwrap_or(0) as f64,
    )?;
    page.seconds(
        "upload_overdue_seconds",
        "The longest wait beyond a topic's `fragment.ms`",
        vitals.upload_overdue_ms as f64,
    )?;

    let rows = if monitor.config.partition_metrics { &rows[..] } else { &[] };
    let mut each = |name, help, value: fn(&TierRow) -> i64| {
        let series = rows.iter().map(|row| {
            ([row.topic.clone(), row.partition.to_string()], ConstGauge::new(value(row)))
        });
        page.family(
            name,
            ["topic", "partition"],
            &format!("With `{PartitionMetrics}`: {help}"),
            series,
        )
    };
    each("partition_start_offset", "the log start", |row| row.log_start)?;
    each("partition_end_offset", "the high watermark", |row| row.high_watermark)?;
    each("partition_tiered_offset", "the first offset that is not in the bucket", |row| {
        row.tiered_end
    })?;
    each("partition_local_bytes", "on the leader's disk", |row| row.local_bytes as i64)?;
    each("partition_remote_bytes", "in the bucket", |row| row.remote_bytes as i64)
}

pub fn store(monitor: &Monitor, page: &mut Page) -> fmt::Result {
    let Some(archive) = &monitor.archive else { return Ok(()) };
    let counters: &Counters = archive.bucket().store.counters();
    let mut each = |name, help, value: fn(&OperationCounters) -> u64| {
        page.family(
            name,
            ["operation"],
            help,
            counters.operations().map(|(kind, it)| ([kind], ConstCounter::new(value(it)))),
        )
    };
    each("store_requests", "Requests to the object store", |it| it.requests.load(Relaxed))?;
    each("store_errors", "Those that failed", |it| it.errors.load(Relaxed))?;
    each("store_bytes", "Sent to or read from the object store", |it| it.bytes.load(Relaxed))?;
    page.counter(
        "store_objects_rewritten",
        "Objects that had vanished from the store, and were written again",
        counters.rewritten.load(Relaxed),
    )?;
    page.counter("store_hedges", "Slow reads that were sent again", counters.hedges.load(Relaxed))?;
    page.counter(
        "read_cache_hits",
        "Remote reads answered from memory",
        counters.cache_hits.load(Relaxed),
    )?;
    page.counter(
        "read_cache_misses",
        "Remote reads that waited for the store",
        counters.cache_misses.load(Relaxed),
    )?;
    page.gauge(
        "read_cache_bytes",
        "What the read cache holds or has sent for",
        archive.reader.cached_bytes(),
    )
}
