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
        "Bytes of the batches that were proposed, retries included",
        &monitor.partitions.resources.produced_bytes,
    )?;
    page.one(
        "produced_records",
        "Records in the batches that were proposed, retries included",
        &monitor.partitions.resources.produced_records,
    )?;
    page.one("produce_errors", "Batches that were answered with an error", &it.produce_errors)?;
    page.one(
        "produce_seconds",
        "Time from a produce request to its response",
        &it.produce_seconds,
    )?;
    page.one(
        "fetched_bytes",
        "Bytes of the batches that were sent to consumers",
        &it.fetched_bytes,
    )?;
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
        "The canary's probes of the log and of the bucket",
        paths().map(|(path, it)| ([path], it.probes.clone())),
    )?;
    page.family(
        "canary_errors",
        ["path"],
        "Canary probes that failed",
        paths().map(|(path, it)| ([path], it.errors.clone())),
    )?;
    page.one(
        "canary_publish_seconds",
        "Time from sending the canary's record to its acknowledgement",
        &it.canary_publish_seconds,
    )?;
    page.one(
        "canary_delay_seconds",
        "Time from sending the canary's record to reading it back",
        &it.canary_delay_seconds,
    )
}

pub fn health(monitor: &Monitor, vitals: &Vitals, page: &mut Page) -> fmt::Result {
    let (status, repairs) = (cluster_status(&monitor.cluster), &monitor.cluster.damage);
    page.gauge("nodes", "Members of the cluster", status.nodes.len())?;
    page.gauge(
        "live_nodes",
        "Nodes that answer, including this one",
        monitor.cluster.live_nodes(&monitor.cluster.catalog()).count(),
    )?;
    page.gauge(
        "leaderless_partitions",
        "Partitions in the cluster that have no leader, as this node sees it",
        status.leaderless,
    )?;
    page.gauge(
        "under_replicated_partitions",
        "Under-replicated partitions in the cluster, as this node sees it",
        status.under_replicated,
    )?;
    page.gauge(
        "leaderless_coordinators",
        "How many of the catalog and the shards have no leader, as this node sees it",
        status.leaderless_coordinators.len(),
    )?;
    page.gauge(
        "under_replicated_coordinators",
        "How many of the catalog and the shards are under-replicated, as this node sees it",
        status.under_replicated_coordinators.len(),
    )?;
    page.counter(
        "elections",
        "Times that this node took over as a leader",
        monitor.cluster.transport.elections(),
    )?;
    page.gauge(
        "dormant_replicas",
        "Idle replicas that have given up their Raft instances",
        monitor.cluster.transport.dormant_replicas(),
    )?;
    page.counter(
        "replica_wakes",
        "Times that a dormant replica woke",
        monitor.cluster.transport.wakes(),
    )?;
    page.counter(
        "syncs",
        "Disk syncs, each shared by all the writes that waited for it",
        monitor.cluster.journal.syncs(),
    )?;
    page.one("sync_seconds", "Time that a disk sync took", &monitor.metrics.sync_seconds)?;
    page.counter(
        "compaction_read_bytes",
        "Bytes that compaction passes have read, of records and of keys on the disk",
        monitor.partitions.resources.compaction.read_bytes(),
    )?;
    page.one("damage_found", "Times that a replica was found damaged", &repairs.found)?;
    page.one("damage_repaired", "Times that a damaged replica was repaired", &repairs.repaired)?;
    page.gauge(
        "damaged_replicas",
        "Damaged replicas that have not been repaired yet",
        vitals.damaged_replicas,
    )?;
    page.seconds(
        "clock_skew_seconds",
        "How far this machine's clock is ahead of the agreed time, or behind if negative",
        vitals.clock_skew_ms as f64,
    )?;
    page.gauge(
        "disk_used_bytes",
        "Bytes of the batches on this node's disk",
        vitals.disk_used_bytes,
    )?;
    page.gauge(
        "disk_room_bytes",
        "Disk space left until the node is full",
        monitor.partitions.resources.space.room_bytes().max(0),
    )?;
    page.gauge(
        "disk_headroom_bytes",
        "Disk space left until the node is full, once uploaded data has left the disk",
        vitals.disk_headroom_bytes,
    )?;
    let full_in_ms = vitals.disk_full_in_ms.map_or(f64::INFINITY, |ms| ms as f64);
    page.seconds(
        "disk_full_seconds",
        "Time until the disk's headroom runs out at the rate of the last five minutes, or infinity",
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
        "Bytes in the bucket, of the partitions that this node leads",
        rows.iter().map(|it| it.remote_bytes).sum::<u64>(),
    )?;
    page.gauge(
        "upload_pending_bytes",
        "Bytes that are committed and not yet uploaded",
        rows.iter().map(|it| it.pending_bytes).sum::<u64>(),
    )?;
    page.seconds(
        "upload_lag_seconds",
        "The longest wait for an upload",
        rows.iter().map(|it| it.upload_lag_ms).max().unwrap_or(0) as f64,
    )?;
    page.seconds(
        "upload_overdue_seconds",
        "The longest wait for an upload beyond its topic's `fragment.ms`",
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
    each("partition_start_offset", "the log start offset", |row| row.log_start)?;
    each("partition_end_offset", "the high watermark", |row| row.high_watermark)?;
    each("partition_tiered_offset", "the first offset that is not in the bucket", |row| {
        row.tiered_end
    })?;
    each("partition_local_bytes", "bytes on the leader's disk", |row| row.local_bytes as i64)?;
    each("partition_remote_bytes", "bytes in the bucket", |row| row.remote_bytes as i64)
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
    each("store_errors", "Requests to the object store that failed", |it| it.errors.load(Relaxed))?;
    each("store_bytes", "Bytes sent to or read from the object store", |it| {
        it.bytes.load(Relaxed)
    })?;
    page.counter(
        "store_objects_rewritten",
        "Objects that had vanished from the store, and were written again",
        counters.rewritten.load(Relaxed),
    )?;
    page.counter(
        "store_slow_downs",
        "Attempts to write that the store answered with Slow Down",
        counters.slow_downs.load(Relaxed),
    )?;
    page.gauge(
        "upload_width",
        "The number of fragments that the node may upload at once",
        archive.uploaders.width(),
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
        "Bytes that the read cache holds or has requested",
        archive.reader.cached_bytes(),
    )
}
