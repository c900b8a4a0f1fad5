//! A queue's status, as operators see it.

use std::collections::BTreeSet;

use esker_api_types::queue::{Counts, PartitionStatus, Status};
use esker_coordinator::queues::{
    Extents, QueueOperation, QueueReport, QueueRequest, QueueResponse, RecordOutcome,
};
use esker_metadata::catalog::SHARDS;
use esker_partition::partitions_of;
use esker_types::PartitionId;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use kafka_protocol::ResponseError;

use crate::coordinators::Coordinators;
use crate::queues::dead_letters;
use crate::queues::requests::{ask, ask_shard};
use crate::queues::timestamps::stamp_ms;

const LOOKS_AT_ONCE_MAX: usize = 16;

pub async fn names(coordinators: &Coordinators) -> Result<BTreeSet<String>, ResponseError> {
    let mut all =
        BTreeSet::from_iter(coordinators.cluster.catalog().configured_queues().map(str::to_owned));
    for shard in 0..SHARDS {
        if let QueueResponse::Names(names) =
            ask_shard(coordinators, shard, QueueRequest::List).await?
        {
            all.extend(names);
        }
    }
    Ok(all)
}

/// The report counts every record that was committed before the call, in the topics that the
/// queue's settings name. For a queue that is not in use, that holds for its other topics too.
pub async fn report(
    coordinators: &Coordinators,
    queue: &str,
) -> Result<QueueReport, ResponseError> {
    let (mut report, mut extents) = report_own_topics(coordinators, queue).await?;
    if report.is_in_use {
        return Ok(report);
    }
    // What the coordinator knows of an idle queue's partitions can be seconds old.
    let mut others = Vec::from_iter(report.partitions.keys().copied());
    others.retain(|id| !extents.contains_key(id));
    let more = coordinators.partitions.extents(others).await;
    if !more.is_empty() {
        report = report_with(coordinators, queue, more.clone()).await?;
        extents.extend(more);
    }
    for (id, partition) in &mut report.partitions {
        partition.is_reached &= extents.contains_key(id);
    }
    Ok(report)
}

/// Looks up only the partitions of the topics that the queue's settings name, and returns their
/// extents too.
async fn report_own_topics(
    coordinators: &Coordinators,
    queue: &str,
) -> Result<(QueueReport, Extents), ResponseError> {
    let catalog = coordinators.cluster.catalog();
    let ids = Vec::from_iter(partitions_of(&catalog, &catalog.queue_settings(queue).topics));
    let extents = coordinators.partitions.extents(ids).await;
    Ok((report_with(coordinators, queue, extents.clone()).await?, extents))
}

fn report_with<'a>(
    coordinators: &'a Coordinators,
    queue: &'a str,
    extents: Extents,
) -> BoxFuture<'a, Result<QueueReport, ResponseError>> {
    Box::pin(async move {
        match ask(coordinators, queue, QueueOperation::Describe(extents)).await? {
            QueueResponse::Reports(mut reports) => reports.pop(),
            _ => None,
        }
        .ok_or(ResponseError::CoordinatorNotAvailable)
    })
}

pub async fn describe(coordinators: &Coordinators, queue: &str) -> Result<Status, ResponseError> {
    let report = report(coordinators, queue).await?;
    Ok(status_of(coordinators, queue, report).await)
}

/// Like [`describe`], but cheaper. The counts of other topics than the queue's own can be seconds old.
pub async fn sample(coordinators: &Coordinators, queue: &str) -> Result<Status, ResponseError> {
    let (report, _) = report_own_topics(coordinators, queue).await?;
    Ok(status_of(coordinators, queue, report).await)
}

async fn status_of(coordinators: &Coordinators, queue: &str, report: QueueReport) -> Status {
    let catalog = coordinators.cluster.catalog();
    let name = |id: PartitionId| {
        catalog.topics.by_id(id.topic).map(|it| it.name.clone()).unwrap_or_default()
    };
    let statuses = report.partitions.clone().into_iter().map(|(id, partition)| async move {
        let is_late = partition.is_reached && partition.backlog() > 0;
        let oldest_ms =
            if is_late { age_ms(coordinators, id, partition.start).await } else { None };
        let counts = Counts {
            ready: partition.ready,
            leased: partition.leased,
            waiting: partition.waiting + partition.pending_dead_letters,
            oldest_ms,
        };
        PartitionStatus { topic: name(id), partition: id.index, position: partition.start, counts }
    });
    let statuses: Vec<_> = statuses.collect();
    let mut partitions: Vec<_> = stream::iter(statuses).buffered(LOOKS_AT_ONCE_MAX).collect().await;
    partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    let counts =
        partitions.iter().fold(Counts::default(), |sum, PartitionStatus { counts: it, .. }| {
            Counts {
                ready: sum.ready + it.ready,
                leased: sum.leased + it.leased,
                waiting: sum.waiting + it.waiting,
                oldest_ms: sum.oldest_ms.max(it.oldest_ms),
            }
        });
    let tally = |fate| report.tally.get(&fate).copied().unwrap_or(0);
    let totals = [
        ("accepted", tally(RecordOutcome::Accepted)),
        ("dead_lettered", tally(RecordOutcome::DeadLettered)),
        ("dropped", tally(RecordOutcome::Dropped)),
        ("skipped", tally(RecordOutcome::Skipped).saturating_add(tally(RecordOutcome::Expired))),
    ];
    let letters = dead_letters::pending(coordinators, &report).await;
    let uncounted = report.partitions.values().filter(|partition| !partition.is_reached).count()
        + report.unopened.len()
        + usize::from(letters.is_err());
    let uncounted = (uncounted > 0).then(|| {
        format!("{uncounted} partition(s) are not counted, as their leaders have yet to answer")
    });
    let state = match (report.is_paused, report.is_tripped) {
        (true, _) => "paused",
        (_, true) => "probing",
        _ => "running",
    };
    Status {
        queue: queue.to_owned(),
        state: state.to_owned(),
        counts,
        dead: letters.iter().flatten().map(|it| it.offsets.end - it.offsets.start).sum(),
        totals: totals.map(|(name, total)| (name.to_owned(), total)).into(),
        members: report.members,
        partitions,
        is_complete: uncounted.is_none(),
        problems: report.problems.into_iter().chain(uncounted).collect(),
    }
}

async fn age_ms(coordinators: &Coordinators, id: PartitionId, offset: i64) -> Option<i64> {
    stamp_ms(coordinators, id, offset)
        .await
        .map(|ms| coordinators.cluster.host.clock.now_ms().saturating_sub(ms).max(0))
}
