//! The background work that a shard's leader does for its queues. The leader makes a round a few
//! times a second, and starts a task for whatever is due. A round visits only the active queues. It
//! visits the idle ones too every few seconds, and after the catalog has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use esker_api_types::queue::Position;
use esker_coordinator::queues::{
    Disposition, Holder, QueueOperation, QueueReport, QueueRequest, QueueResponse, RecordOutcome,
    Settlement, When,
};
use esker_metadata::settings::{QueueSettings, Start};
use esker_partition::TopicBackpressure;
use esker_types::PartitionId;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::coordinators::Coordinators;
use crate::queues::requests::{ask, try_settle};
use crate::queues::timestamps::stamp_ms;
use crate::queues::{backpressure, dead_letters, feed, push, status};
use crate::shard::{Shard, shard_for};

const ROUND: Duration = Duration::from_millis(250);
/// The shortest pause between rounds, however often a round is requested.
const REST_MIN: Duration = Duration::from_millis(10);
/// The pause between two checks of the records' age, and between two surveys of the idle queues.
const SLOW_ROUND: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TaskKind {
    Open,
    Skip,
    DeadLetters,
    Push,
    Measure,
}

/// The running tasks. Each queue has at most one task of each kind.
#[derive(Default)]
struct Tasks(BTreeMap<(String, TaskKind), AbortOnDropHandle<()>>);

impl Tasks {
    fn start<F>(&mut self, queue: &str, kind: TaskKind, is_due: bool, task: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if is_due {
            let entry = self.0.entry((queue.to_owned(), kind));
            entry.or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(task())));
        }
    }
}

/// Runs for as long as the node leads the shard.
pub async fn run(coordinators: &Arc<Coordinators>, shard: &Shard, index: u16) {
    shard.watch.followed.lock().clear();
    let (watched, wanted) = watch::channel(feed::Watched::new());
    let rounds = async {
        let mut tasks = Tasks::default();
        // The partitions of all queues, and those of the active ones.
        let (mut partitions, mut active) = (BTreeSet::new(), BTreeSet::new());
        let mut names = BTreeSet::new();
        // When all queues were last surveyed, and the catalog's version by then.
        let mut surveyed: Option<(Instant, u64)> = None;
        let mut was_holding = false;
        loop {
            let version = coordinators.cluster.catalog().version;
            let surveys_all =
                surveyed.is_none_or(|(at, seen)| seen != version || at.elapsed() >= SLOW_ROUND);
            let is_configured = || {
                coordinators.cluster.catalog().configured_queues().any(|it| shard_for(it) == index)
            };
            let may_have_queues =
                shard.has_queues() || !partitions.is_empty() || (surveys_all && is_configured());
            if !may_have_queues {
                if surveys_all {
                    surveyed = Some((Instant::now(), version));
                }
                coordinators.queue_statuses.lock().remove(&index);
                rest(shard, 4 * ROUND).await;
                continue;
            }
            let learned = if surveys_all { partitions.clone() } else { active.clone() };
            learn_extents(coordinators, shard, &learned).await;
            if surveys_all
                && let Ok(QueueResponse::Reports(reports)) =
                    shard.ask_queues(QueueRequest::Survey(index)).await
            {
                partitions = reports.iter().flat_map(partition_ids).collect();
                names = reports.iter().map(|it| it.queue.clone()).collect();
                // The next round learns the extents of any new partitions.
                surveyed = partitions.is_subset(&learned).then(|| (Instant::now(), version));
            }
            if let Ok(QueueResponse::Reports(reports)) =
                shard.ask_queues(QueueRequest::SurveyActive(learned)).await
            {
                active = reports.iter().flat_map(partition_ids).collect();
                partitions.extend(active.iter().copied());
                names.extend(reports.iter().map(|it| it.queue.clone()));
                let used = Vec::from_iter(reports.iter().filter(|it| it.is_in_use));
                *shard.watch.followed.lock() = used.iter().map(|it| it.queue.clone()).collect();
                let in_use = coordinators
                    .partitions
                    .by_leader(BTreeSet::from_iter(used.into_iter().flat_map(partition_ids)));
                watched.send_if_modified(|old| {
                    let is_changed = *old != in_use;
                    *old = in_use;
                    is_changed
                });
                let held = start_due_tasks(coordinators, reports, &mut tasks);
                tasks.start("", TaskKind::Measure, true, || {
                    measure(coordinators.clone(), index, names.clone())
                });
                let is_holding = !held.is_empty();
                if is_holding || was_holding {
                    backpressure::announce(coordinators, index, held).await;
                }
                was_holding = is_holding;
            }
            rest(shard, ROUND).await;
        }
    };
    tokio::join!(rounds, feed::run(coordinators, shard, wanted));
}

fn partition_ids(report: &QueueReport) -> Vec<PartitionId> {
    report.partitions.keys().chain(&report.unopened).copied().collect()
}

async fn learn_extents(coordinators: &Coordinators, shard: &Shard, ids: &BTreeSet<PartitionId>) {
    if !ids.is_empty() {
        let extents = coordinators.partitions.extents(ids.clone()).await;
        let news = Vec::from_iter(ids.iter().map(|id| (*id, extents.get(id).copied())));
        shard.tell_queues(QueueRequest::Learn(news)).await;
    }
}

async fn rest(shard: &Shard, time: Duration) {
    sleep(REST_MIN).await;
    timeout(time - REST_MIN, shard.watch.wanted.notified()).await.ok();
}

/// Starts the tasks that are due, and returns the backpressure to apply to producers.
fn start_due_tasks(
    coordinators: &Arc<Coordinators>,
    reports: Vec<QueueReport>,
    tasks: &mut Tasks,
) -> Vec<TopicBackpressure> {
    tasks.0.retain(|_, task| !task.is_finished());
    let (catalog, mut held) = (coordinators.cluster.catalog(), Vec::new());
    for report in reports {
        let (queue, settings) = (&report.queue, catalog.queue_settings(&report.queue));
        let backlog = report.partitions.values().map(|partition| partition.backlog()).sum();
        held.extend(backpressure::backpressure_of(&catalog, &settings, backlog));
        let has_dead_letters =
            report.partitions.values().any(|partition| partition.pending_dead_letters > 0);
        tasks.start(queue, TaskKind::DeadLetters, has_dead_letters, || {
            dead_letters::write_pending(coordinators.clone(), queue.clone())
        });
        let pushes = settings.push_url.is_some();
        tasks.start(queue, TaskKind::Push, pushes, || {
            push::worker::run(coordinators.clone(), queue.clone())
        });
        let may_be_stale = settings.age_ms_max.is_some() && backlog > 0;
        tasks.start(queue, TaskKind::Skip, may_be_stale, || {
            skip(coordinators.clone(), report.clone(), settings.clone())
        });
        if let Start::AgoMs(ms) = settings.start {
            tasks.start(queue, TaskKind::Open, !report.unopened.is_empty(), || {
                open(coordinators.clone(), report.clone(), ms)
            });
        }
    }
    held
}

/// Sets the starting offsets of the partitions whose start is given as a time.
async fn open(coordinators: Arc<Coordinators>, report: QueueReport, ago_ms: i64) {
    let then = Position::Time(coordinators.cluster.host.clock.expiry_ms().saturating_sub(ago_ms));
    let mut offsets = Vec::new();
    for id in report.unopened {
        offsets
            .extend(coordinators.partitions.find(id, then).await.ok().map(|offset| (id, offset)));
    }
    ask(&coordinators, &report.queue, QueueOperation::Seek { offsets, when: When::Unopened })
        .await
        .ok();
}

/// Passes over the stale front of each lane's backlog in one step, without reading it.
async fn skip(coordinators: Arc<Coordinators>, report: QueueReport, settings: QueueSettings) {
    let then = coordinators
        .cluster
        .host
        .clock
        .expiry_ms()
        .saturating_sub(settings.age_ms_max.unwrap_or(i64::MAX));
    for (partition, lane) in report.partitions.into_iter().filter(|(_, lane)| lane.ready > 0) {
        if stamp_ms(&coordinators, partition, lane.next).await.is_some_and(|ms| ms < then)
            && let Ok(end) = coordinators.partitions.end_of_old(partition, lane.next, then).await
            && end > lane.next
        {
            let (by, verdict) = (Holder::Untried, Disposition::Close(Some(RecordOutcome::Skipped)));
            let stale = Settlement { partition, offsets: lane.next..end, by, disposition: verdict };
            try_settle(&coordinators, &report.queue, vec![stale]).await;
        }
    }
    sleep(SLOW_ROUND).await;
}

async fn measure(coordinators: Arc<Coordinators>, shard: u16, queues: BTreeSet<String>) {
    let mut statuses = Vec::new();
    for queue in queues {
        statuses.extend(status::sample(&coordinators, &queue).await);
    }
    coordinators.queue_statuses.lock().insert(shard, statuses);
    sleep(SLOW_ROUND).await;
}
