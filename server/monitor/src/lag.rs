//! How far groups and queues are behind. Each shard's leader watches its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use esker_api_types::health::{Kind, Lag, Outlook, PartitionLag};
use esker_api_types::operator::TierRow;
use esker_coordination::Shard;
use esker_coordinator::queues::{QueueRequest, QueueResponse};
use esker_types::PartitionId;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::group_selection::GroupSelection;
use crate::monitor::Monitor;
use crate::readers::{Reader, Readers, TimestampLookup, Track};
use crate::trend::Trend;

const INTERVAL: Duration = Duration::from_secs(5);
/// Finding the age of a position takes a read, perhaps from the bucket, so a round makes at most
/// this many lookups.
const LOOKUPS_MAX: usize = 32;
const LOOKS_AT_ONCE_MAX: usize = 8;
const LOOK_TIME_MAX: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Wanted {
    Totals,
    Histories,
    /// The readers of this topic, with their figures for its partitions.
    OfTopic(String),
    /// The readers of this topic, with their current positions and no other figures.
    PositionsIn(String),
    /// One reader, measured afresh, with all its figures.
    One(String),
}

/// Measures the readers of one shard, whenever this node leads it.
pub async fn run(monitor: Arc<Monitor>, index: u16) {
    loop {
        // Figures from an earlier term may be out of date by any amount.
        monitor.lags[usize::from(index)].lock().clear();
        match monitor.coordinators.led_shard(index).map(|shard| shard.replica.watch_leading()) {
            Some(mut leading) => {
                leading.mark_unchanged();
                tokio::select! {
                    biased;
                    _ = leading.changed() => {}
                    () = keep_measuring(&monitor, index) => {}
                }
                tokio::task::yield_now().await;
            }
            None => sleep(INTERVAL).await,
        }
    }
}

/// Returns once this node no longer leads the shard.
async fn keep_measuring(monitor: &Monitor, index: u16) {
    let mut selection = GroupSelection::default();
    while let Some(shard) = monitor.coordinators.led_shard(index) {
        let readers = measure(monitor, &shard, index, None, &mut selection).await;
        drop(shard);
        *monitor.lags[usize::from(index)].lock() = readers;
        sleep(INTERVAL).await;
    }
}

/// `None` if the node does not lead the shard.
pub async fn answer(monitor: &Monitor, index: u16, wanted: Wanted) -> Option<Vec<Lag>> {
    let shard = monitor.coordinators.led_shard(index)?;
    let (catalog, now_ms) = (monitor.cluster.catalog(), monitor.cluster.host.clock.now_ms());
    let shown = |reader: &Reader| {
        let has_history = matches!(wanted, Wanted::Histories | Wanted::One(_));
        let partitions = reader.tracks.iter().filter_map(|(id, track)| {
            let topic = &catalog.topics.by_id(id.topic)?.name;
            let is_wanted = matches!(&wanted, Wanted::OfTopic(name) | Wanted::PositionsIn(name) if name == topic)
                || matches!(wanted, Wanted::One(_));
            let (Track { position, records, .. }, oldest_ms) = (*track, track.oldest_ms(now_ms));
            is_wanted.then(|| PartitionLag {
                topic: topic.clone(),
                partition: id.index,
                position,
                records,
                oldest_ms,
            })
        });
        let history = if has_history { reader.trend.history() } else { Vec::new() };
        let lag = Lag { partitions: partitions.collect(), history, ..reader.lag.clone() };
        (!lag.partitions.is_empty()
            || !matches!(wanted, Wanted::OfTopic(_) | Wanted::PositionsIn(_)))
        .then_some(lag)
    };
    let mut selection = GroupSelection::default();
    Some(match &wanted {
        Wanted::One(name) => {
            let readers = measure(monitor, &shard, index, Some(name), &mut selection).await;
            readers.values().filter_map(shown).collect()
        }
        Wanted::PositionsIn(_) => {
            let readers = gather(monitor, &shard, index, None, &mut selection).await;
            readers.values().filter_map(shown).collect()
        }
        _ => monitor.lags[usize::from(index)].lock().values().filter_map(shown).collect(),
    })
}

/// The readers with their positions. A queue's tracks also count its unfinished records.
async fn gather(
    monitor: &Monitor,
    shard: &Shard,
    index: u16,
    only: Option<&str>,
    selection: &mut GroupSelection,
) -> Readers {
    let reader = |name: &str, lag: Lag, tracks| {
        let lag = Lag { name: name.to_owned(), ..lag };
        (name.to_owned(), Reader { lag, tracks, trend: Trend::default() })
    };
    let mut readers = shard.with_state(|state| {
        let names = only.map_or_else(|| selection.update(state), |name| vec![name.to_owned()]);
        let groups = names.iter().map(String::as_str).filter_map(|name| {
            let tracks: BTreeMap<_, _> = state
                .offsets(name)
                .map(|(id, it)| (*id, Track { position: it.offset.0, ..Track::default() }))
                .collect();
            if tracks.is_empty() {
                return None;
            }
            Some(reader(name, Lag { kind: Kind::Group, ..Lag::default() }, tracks))
        });
        groups.collect::<Readers>()
    });
    if shard.has_queues()
        && let Ok(QueueResponse::Reports(reports)) =
            shard.ask_queues(QueueRequest::Survey(index)).await
    {
        let dead: BTreeMap<_, _> = {
            let statuses = monitor.coordinators.queue_statuses.lock();
            statuses
                .get(&index)
                .into_iter()
                .flatten()
                .map(|it| (it.queue.clone(), it.dead))
                .collect()
        };
        for mut report in reports.into_iter().filter(|it| only.is_none_or(|name| name == it.queue))
        {
            let tracks = report.partitions.iter().map(|(id, it)| {
                (*id, Track { position: it.start, records: it.backlog(), ..Track::default() })
            });
            report.problems.extend(
                report
                    .is_tripped
                    .then(|| "nearly all of its tries fail, so it only probes".to_owned()),
            );
            report.problems.extend(report.is_paused.then(|| "it is paused".to_owned()));
            let dead = dead.get(&report.queue).copied().unwrap_or(0);
            let (kind, lost, problems) = (Kind::Queue, report.lost, report.problems);
            let lag = Lag { kind, lost, dead, problems, ..Lag::default() };
            readers.extend([reader(&report.queue, lag, tracks.collect())]);
        }
    }
    readers
}

async fn measure(
    monitor: &Monitor,
    shard: &Shard,
    index: u16,
    only: Option<&str>,
    selection: &mut GroupSelection,
) -> Readers {
    let (mut readers, catalog) =
        (gather(monitor, shard, index, only, selection).await, monitor.cluster.catalog());
    readers
        .values_mut()
        .for_each(|it| it.tracks.retain(|id, _| catalog.topics.by_id(id.topic).is_some()));
    let ids: BTreeSet<_> = readers.values().flat_map(|it| it.tracks.keys()).copied().collect();
    let topics = BTreeSet::from_iter(ids.iter().map(|id| id.topic))
        .into_iter()
        .filter_map(|id| catalog.topics.by_id(id));
    let limits = BTreeMap::from_iter(
        topics
            .map(|it| (it.id, catalog.settings(it)))
            .map(|(id, it)| (id, (it.retention_ms, it.retention_bytes))),
    );
    let weighed = Vec::from_iter(ids.iter().copied().filter(|id| limits[&id.topic].1.is_some()));
    let (extents, rows) =
        tokio::join!(monitor.partitions.extents(ids), monitor.partitions.tier_rows(weighed));

    let now_ms = monitor.cluster.host.clock.now_ms();
    for (name, reader) in &mut readers {
        let watched = monitor.lags[usize::from(index)].lock();
        reader.advance(watched.get(name).unwrap_or(&Reader::default()), &extents, now_ms);
    }
    let tracks = readers
        .values_mut()
        .flat_map(|it| &mut it.tracks)
        .filter(|(id, it)| it.needs_lookup() && extents.contains_key(id));
    let mut tracks: Vec<_> = tracks.collect();
    tracks.sort_by_key(|(_, it)| it.tried_ms);
    tracks.truncate(if only.is_some() { usize::MAX } else { LOOKUPS_MAX });
    let looks =
        Vec::from_iter(tracks.into_iter().map(|(id, track)| look(monitor, *id, track, now_ms)));
    timeout(LOOK_TIME_MAX, stream::iter(looks).buffer_unordered(LOOKS_AT_ONCE_MAX).count())
        .await
        .ok();

    // Retention goes by the earliest time that it may be, which a wrong clock does not move.
    let held_back_ms = now_ms.saturating_sub(monitor.cluster.host.clock.expiry_ms()).max(0);
    for Reader { lag, tracks, trend } in readers.values_mut() {
        for (id, track) in tracks.iter().filter(|(_, track)| track.records > 0) {
            weigh(
                lag,
                track.records,
                track.oldest_ms(now_ms),
                held_back_ms,
                limits[&id.topic],
                rows.get(id),
            );
        }
        trend.forecast(lag);
        if tracks.keys().any(|id| !extents.contains_key(id)) {
            (lag.outlook, lag.catch_up_ms) = (Outlook::Unknown, None);
        }
    }
    readers
}

async fn look(monitor: &Monitor, id: PartitionId, track: &mut Track, at_ms: i64) {
    track.tried_ms = at_ms;
    if let Ok(stamp_ms) = monitor.partitions.first_timestamp_ms(id, track.position).await {
        track.lookup = Some(TimestampLookup { offset: track.position, stamp_ms, at_ms });
    }
}

/// Takes one partition's unread records into a reader's age and danger.
fn weigh(
    lag: &mut Lag,
    records: i64,
    oldest_ms: Option<i64>,
    held_back_ms: i64,
    (limit_ms, limit_bytes): (Option<u64>, Option<u64>),
    row: Option<&TierRow>,
) {
    lag.oldest_ms = lag.oldest_ms.max(oldest_ms);
    let oldest_ms = oldest_ms.map(|ms| ms.saturating_sub(held_back_ms).max(0));
    let left_ms = oldest_ms.zip(limit_ms).map(|(ms, limit)| (limit as i64 - ms).max(0));
    lag.expires_in_ms = lag.expires_in_ms.into_iter().chain(left_ms).min();
    let unread_bytes = row.map(|row| records as f64 * row.record_bytes());
    let shares = [oldest_ms.map(|ms| ms as f64).zip(limit_ms), unread_bytes.zip(limit_bytes)];
    let shares =
        shares.into_iter().flatten().map(|(used, limit)| (used / limit.max(1) as f64).min(1.0));
    lag.retention_used = shares.fold(lag.retention_used, f64::max);
}
