//! What a shard's leader does for its queues unasked. It makes a round a few times a second, and
//! starts a task for whatever is due.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use esker_api_types::queue::Position;
use esker_coordinator::queues::{
    Disposition, Holder, QueueOperation, QueueReport, QueueRequest, QueueResponse, RecordOutcome,
    Settlement, When,
};
use esker_metadata::settings::{QueueSettings, Start};
use esker_partition::Hold;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::coordinators::Coordinators;
use crate::queues::requests::{ask, try_settle};
use crate::queues::timestamps::stamp_ms;
use crate::queues::{backpressure, dead_letters, feed, push, status};
use crate::shard::{Shard, shard_for};

const ROUND: Duration = Duration::from_millis(250);
/// However often a round is asked for.
const REST_MIN: Duration = Duration::from_millis(10);
/// Between two looks at the records' age.
const SLOW_ROUND: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Duty {
    Open,
    Skip,
    Bury,
    Push,
    Measure,
}

/// At most one for each queue and duty.
#[derive(Default)]
struct Tasks(BTreeMap<(String, Duty), AbortOnDropHandle<()>>);

impl Tasks {
    fn start<F>(&mut self, queue: &str, duty: Duty, is_due: bool, task: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if is_due {
            let entry = self.0.entry((queue.to_owned(), duty));
            entry.or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(task())));
        }
    }
}

/// Runs for as long as the node leads the shard.
pub async fn run(coordinators: &Arc<Coordinators>, shard: &Shard, index: u16) {
    shard.watch.followed.lock().clear();
    let (watched, wanted) = watch::channel(feed::Watched::new());
    let rounds = async {
        let (mut tasks, mut partitions, mut was_holding) =
            (Tasks::default(), BTreeSet::new(), false);
        loop {
            let is_configured = || {
                coordinators.cluster.catalog().configured_queues().any(|it| shard_for(it) == index)
            };
            if !shard.has_queues() && !is_configured() && partitions.is_empty() {
                coordinators.queue_statuses.lock().remove(&index);
                rest(shard, 4 * ROUND).await;
                continue;
            }
            let extents = coordinators.partitions.extents(partitions.clone()).await;
            let news = partitions.iter().map(|id| (*id, extents.get(id).copied()));
            shard.tell_queues(QueueRequest::Learn(news.collect())).await;
            if let Ok(QueueResponse::Reports(reports)) =
                shard.ask_queues(QueueRequest::Survey(index)).await
            {
                let lanes = |it: &QueueReport| {
                    it.partitions.keys().chain(&it.unopened).copied().collect::<Vec<_>>()
                };
                partitions = reports.iter().flat_map(lanes).collect();
                let used = Vec::from_iter(reports.iter().filter(|it| it.is_in_use));
                *shard.watch.followed.lock() = used.iter().map(|it| it.queue.clone()).collect();
                let in_use = coordinators
                    .partitions
                    .by_leader(BTreeSet::from_iter(used.into_iter().flat_map(lanes)));
                watched.send_if_modified(|old| std::mem::replace(old, in_use) != *old);
                let held = attend(coordinators, index, reports, &mut tasks);
                if std::mem::replace(&mut was_holding, !held.is_empty()) || was_holding {
                    backpressure::announce(coordinators, index, held).await;
                }
            }
            rest(shard, ROUND).await;
        }
    };
    tokio::join!(rounds, feed::run(coordinators, shard, wanted));
}

async fn rest(shard: &Shard, time: Duration) {
    sleep(REST_MIN).await;
    timeout(time - REST_MIN, shard.watch.wanted.notified()).await.ok();
}

/// Starts what is due, and says whose producers are to be held back.
fn attend(
    coordinators: &Arc<Coordinators>,
    shard: u16,
    reports: Vec<QueueReport>,
    tasks: &mut Tasks,
) -> Vec<Hold> {
    tasks.0.retain(|_, task| !task.is_finished());
    let (catalog, mut held) = (coordinators.cluster.catalog(), Vec::new());
    let names = || reports.iter().map(|report| report.queue.clone()).collect();
    tasks.start("", Duty::Measure, true, || measure(coordinators.clone(), shard, names()));
    for report in reports {
        let (queue, settings) = (&report.queue, catalog.queue_settings(&report.queue));
        let backlog = report.partitions.values().map(|lane| lane.backlog()).sum();
        held.extend(backpressure::holds_of(&catalog, &settings, backlog));
        let has_dying = report.partitions.values().any(|lane| lane.pending_dead_letters > 0);
        tasks.start(queue, Duty::Bury, has_dying, || {
            dead_letters::bury(coordinators.clone(), queue.clone())
        });
        let pushes = settings.push_url.is_some();
        tasks.start(queue, Duty::Push, pushes, || {
            push::worker::run(coordinators.clone(), queue.clone())
        });
        let may_be_stale = settings.age_ms_max.is_some() && backlog > 0;
        tasks.start(queue, Duty::Skip, may_be_stale, || {
            skip(coordinators.clone(), report.clone(), settings.clone())
        });
        if let Start::AgoMs(ms) = settings.start {
            tasks.start(queue, Duty::Open, !report.unopened.is_empty(), || {
                open(coordinators.clone(), report.clone(), ms)
            });
        }
    }
    held
}

/// Opens the lanes that begin at a time.
async fn open(coordinators: Arc<Coordinators>, report: QueueReport, ago_ms: i64) {
    let (then, mut offsets) = (
        Position::Time(coordinators.cluster.host.clock.expiry_ms().saturating_sub(ago_ms)),
        Vec::new(),
    );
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

async fn measure(coordinators: Arc<Coordinators>, shard: u16, queues: Vec<String>) {
    let mut statuses = Vec::new();
    for queue in queues {
        statuses.extend(status::describe(&coordinators, &queue).await);
    }
    coordinators.queue_statuses.lock().insert(shard, statuses);
    sleep(SLOW_ROUND).await;
}
