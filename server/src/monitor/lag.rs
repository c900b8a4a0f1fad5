//! How far groups and queues are behind. Each shard's leader watches its own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use esker_coordinator::groups::queues::ask::{Answer, Ask, Extents};
use esker_schema::health::{Kind, Lag, Outlook, PartitionLag};
use esker_schema::operator::TierRow;
use esker_segment::PartitionId;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::trend::Trend;
use crate::node::Node;
use crate::shard::Shard;

const INTERVAL: Duration = Duration::from_secs(5);
/// Of one shard's groups, those that have committed last are watched, up to these limits.
const GROUPS_MAX: usize = 1000;
const POSITIONS_MAX: usize = 50_000;
/// The age of a position takes a read, perhaps from the bucket. So a round makes only so many.
const LOOKS_MAX: usize = 32;
const LOOKS_AT_ONCE_MAX: usize = 8;
const LOOK_TIME_MAX: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Wanted {
    Totals,
    Histories,
    /// Those that read it, with its partitions.
    OfTopic(String),
    /// The same, as they stand now, but with no figure other than their positions.
    PositionsIn(String),
    /// Measured afresh, with everything.
    One(String),
}

pub type Readers = BTreeMap<String, Reader>;

#[derive(Clone, Default)]
pub struct Reader {
    /// Without its history and partitions.
    pub lag: Lag,
    tracks: BTreeMap<PartitionId, Track>,
    trend: Trend,
}

/// A reader in one partition.
#[derive(Clone, Copy, Default)]
struct Track {
    position: i64,
    end: i64,
    records: i64,
    sighting: Option<Sighting>,
    /// When a look was last begun, so that those which hang do not keep the rest from their turns.
    tried_ms: i64,
}

/// The first record from an offset on.
#[derive(Clone, Copy)]
struct Sighting {
    offset: i64,
    /// `None` if there was only a transaction's marker, or the like.
    stamp_ms: Option<i64>,
    at_ms: i64,
}

impl Track {
    fn needs_look(&self) -> bool {
        self.records > 0
            && self.sighting.is_none_or(|it| it.offset != self.position || it.stamp_ms.is_none())
    }

    /// If it has moved since the last look, it is taken to be as far behind as then.
    fn oldest_ms(&self, now_ms: i64) -> Option<i64> {
        let Sighting { offset, stamp_ms, at_ms } = self.sighting?;
        let until_ms = if offset == self.position { now_ms } else { at_ms };
        stamp_ms.map_or(Some(0), |ms| (ms >= 0).then(|| until_ms.saturating_sub(ms).max(0)))
    }
}

/// Runs for as long as the node leads the shard.
pub async fn run(node: &Node, shard: &Shard, index: u16) {
    let watched = &node.monitor.lags[usize::from(index)];
    watched.lock().clear();
    loop {
        sleep(INTERVAL).await;
        let readers = measure(node, shard, index, None).await;
        *watched.lock() = readers;
    }
}

/// `None` if the node does not lead the shard.
pub async fn answer(node: &Node, index: u16, wanted: Wanted) -> Option<Vec<Lag>> {
    let shard = node.replicas.led_shard(index)?;
    let (catalog, now_ms) = (node.catalog(), node.host.clock.now_ms());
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
    Some(match &wanted {
        Wanted::One(name) => {
            measure(node, &shard, index, Some(name)).await.values().filter_map(shown).collect()
        }
        Wanted::PositionsIn(_) => {
            gather(node, &shard, index, None).await.values().filter_map(shown).collect()
        }
        _ => node.monitor.lags[usize::from(index)].lock().values().filter_map(shown).collect(),
    })
}

/// The readers with their positions. A queue's tracks also count its unfinished records.
async fn gather(node: &Node, shard: &Shard, index: u16, only: Option<&str>) -> Readers {
    let reader = |name: &str, lag: Lag, tracks| {
        let lag = Lag { name: name.to_owned(), ..lag };
        (name.to_owned(), Reader { lag, tracks, trend: Trend::default() })
    };
    let mut readers = shard.with_ledger(|ledger| {
        let last_commit_ms = |name| ledger.offsets(name).map(|(_, it)| it.wall_ms).max();
        let names = only.map_or_else(|| ledger.groups().collect(), |name| vec![name]);
        let mut names = Vec::from_iter(
            names.into_iter().filter_map(|name| Some((last_commit_ms(name)?, name))),
        );
        names.sort();
        let mut count = 0;
        let groups = names.into_iter().rev().take(GROUPS_MAX).map_while(|(_, name)| {
            let tracks = ledger
                .offsets(name)
                .map(|(id, it)| (*id, Track { position: it.offset.0, ..Track::default() }));
            let tracks: BTreeMap<_, _> = (count < POSITIONS_MAX).then(|| tracks.collect())?;
            count += tracks.len();
            Some(reader(name, Lag { kind: Kind::Group, ..Lag::default() }, tracks))
        });
        groups.collect::<Readers>()
    });
    if shard.has_queues()
        && let Ok(Answer::Reports(reports)) = shard.ask_queues(Ask::Survey(index)).await
    {
        let dead: BTreeMap<_, _> = {
            let statuses = node.queues.statuses.lock();
            statuses
                .get(&index)
                .into_iter()
                .flatten()
                .map(|it| (it.queue.clone(), it.dead))
                .collect()
        };
        for mut report in reports.into_iter().filter(|it| only.is_none_or(|name| name == it.queue))
        {
            let tracks = report.lanes.iter().map(|(id, it)| {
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

async fn measure(node: &Node, shard: &Shard, index: u16, only: Option<&str>) -> Readers {
    let (mut readers, catalog) = (gather(node, shard, index, only).await, node.catalog());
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
    let (extents, rows) = tokio::join!(node.extents(ids), node.rows(weighed));

    let now_ms = node.host.clock.now_ms();
    for (name, reader) in &mut readers {
        let watched = node.monitor.lags[usize::from(index)].lock();
        reader.advance(watched.get(name).unwrap_or(&Reader::default()), &extents, now_ms);
    }
    let tracks = readers
        .values_mut()
        .flat_map(|it| &mut it.tracks)
        .filter(|(id, it)| it.needs_look() && extents.contains_key(id));
    let mut tracks: Vec<_> = tracks.collect();
    tracks.sort_by_key(|(_, it)| it.tried_ms);
    tracks.truncate(if only.is_some() { usize::MAX } else { LOOKS_MAX });
    let looks =
        Vec::from_iter(tracks.into_iter().map(|(id, track)| look(node, *id, track, now_ms)));
    timeout(LOOK_TIME_MAX, stream::iter(looks).buffer_unordered(LOOKS_AT_ONCE_MAX).count())
        .await
        .ok();

    for Reader { lag, tracks, trend } in readers.values_mut() {
        for (id, track) in tracks.iter().filter(|(_, track)| track.records > 0) {
            weigh(lag, track.records, track.oldest_ms(now_ms), limits[&id.topic], rows.get(id));
        }
        trend.forecast(lag);
        if tracks.keys().any(|id| !extents.contains_key(id)) {
            (lag.outlook, lag.catch_up_ms) = (Outlook::Unknown, None);
        }
    }
    readers
}

async fn look(node: &Node, id: PartitionId, track: &mut Track, at_ms: i64) {
    track.tried_ms = at_ms;
    if let Ok(stamp_ms) = node.first_stamp_ms(id, track.position).await {
        track.sighting = Some(Sighting { offset: track.position, stamp_ms, at_ms });
    }
}

impl Reader {
    /// A partition whose leader has not answered is taken to end where it did.
    fn advance(&mut self, before: &Reader, extents: &Extents, now_ms: i64) {
        let (mut arrived, mut done) = (0_i64, 0_i64);
        for (id, track) in &mut self.tracks {
            let (old, extent) = (before.tracks.get(id), extents.get(id));
            track.end = extent
                .map(|it| it.stable)
                .or(old.map(|it| it.end))
                .unwrap_or(track.position)
                .max(0);
            let start = extent.map_or(0, |it| it.start);
            if self.lag.kind == Kind::Group {
                // One that has read everything may rest on a transaction's marker.
                let lost = Some(start - track.position.clamp(0, start)).filter(|lost| *lost > 1);
                self.lag.lost = self.lag.lost.saturating_add(lost.unwrap_or(0));
                track.records = (track.end - track.position.max(start)).max(0);
            }
            track.sighting = old.and_then(|it| it.sighting).filter(|_| track.records > 0);
            self.lag.records = self.lag.records.saturating_add(track.records);
            if let Some(old) = old {
                track.tried_ms = old.tried_ms;
                arrived = arrived.saturating_add((track.end - old.end).max(0));
                let passed = (track.end - old.end).saturating_add(old.records - track.records);
                // What retention took is not done.
                let is_still = self.lag.kind == Kind::Group && track.position == old.position;
                done = done.saturating_add(if is_still { 0 } else { passed.max(0) });
            }
        }
        if self.lag.kind == Kind::Queue {
            done = (done - (self.lag.lost - before.lag.lost).max(0)).max(0);
        }
        self.trend = before.trend.clone();
        self.trend.add(now_ms, self.lag.records, arrived, done);
    }
}

/// Takes one partition's unread records into a reader's age and danger.
fn weigh(
    lag: &mut Lag,
    records: i64,
    oldest_ms: Option<i64>,
    (limit_ms, limit_bytes): (Option<u64>, Option<u64>),
    row: Option<&TierRow>,
) {
    lag.oldest_ms = lag.oldest_ms.max(oldest_ms);
    let left_ms = oldest_ms.zip(limit_ms).map(|(ms, limit)| (limit as i64 - ms).max(0));
    lag.expires_in_ms = lag.expires_in_ms.into_iter().chain(left_ms).min();
    let unread_bytes = row.map(|row| records as f64 * row.record_bytes());
    let shares = [oldest_ms.map(|ms| ms as f64).zip(limit_ms), unread_bytes.zip(limit_bytes)];
    let shares =
        shares.into_iter().flatten().map(|(used, limit)| (used / limit.max(1) as f64).min(1.0));
    lag.retention_used = shares.fold(lag.retention_used, f64::max);
}
