//! Writes dead letters, and redrives them.
//!
//! A record stays in its queue until its dead letter is committed, so a failure can duplicate a
//! dead letter but not lose one. A redrive makes the original record ready again, so no other
//! reader of its topic sees the record twice.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_api_types::Record;
use esker_api_types::queue::{Delivery, QueueCommandResponse, RECORDS_MAX};
use esker_cluster::ApiError;
use esker_coordinator::queues::{
    Disposition, Holder, Once, QueueOperation, QueueReport, QueueResponse, RecordOutcome, Redrive,
    Redriven, RunState, Source, Span,
};
use esker_host::rig::planted;
use esker_partition::{ReadRequest, partitions_of};
use esker_segment::batch::Builder;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use tokio::time::sleep;

use crate::coordinators::Coordinators;
use crate::queues::delivery::{Acquired, load};
use crate::queues::request_ids;
use crate::queues::requests::{ask_once, note, settle, spans};
use crate::queues::timestamps::stamp_ms;

/// Kafka's names, from KIP-1191.
const HEADER_PREFIX: &str = "__dlq.errors.";
const READ_BYTES_MAX: usize = 512 << 10;
const RETRY: Duration = Duration::from_secs(1);

/// Writes the queue's pending dead letters until none is left, or until an attempt fails.
pub async fn write_pending(coordinators: Arc<Coordinators>, queue: String) {
    loop {
        let outcome = write_some(&coordinators, &queue).await;
        let problem =
            outcome.as_ref().err().map(|it| format!("dead letters can't be written: {it}"));
        note(&coordinators, &queue, "letters", problem).await;
        match outcome {
            Ok(true) => {}
            Ok(false) => return,
            Err(_) => return sleep(RETRY).await,
        }
    }
}

/// Writes one round of pending dead letters, and returns whether there were any.
async fn write_some(coordinators: &Coordinators, queue: &str) -> Result<bool, ApiError> {
    let pending_spans =
        spans(coordinators, queue, QueueOperation::PendingDeadLetters(RECORDS_MAX.into())).await?;
    let (catalog, mut outcome) = (coordinators.cluster.catalog(), Ok(false));
    let name = catalog.queue_settings(queue).dead_letter_topic;
    let own: Vec<_> = partitions_of(&catalog, &catalog.queue_settings(queue).topics).collect();
    let targets: Vec<_> = partitions_of(&catalog, &name).collect();
    for acquired in load(coordinators, pending_spans, READ_BYTES_MAX, |reading| reading).await {
        let result = async {
            let record_outcome =
                if name.is_some() { RecordOutcome::DeadLettered } else { RecordOutcome::Dropped };
            if name.is_some() {
                // Whoever set the queue up has proved the right to read only the queue's own
                // topics.
                if coordinators.security.controls_access && !own.contains(&acquired.partition) {
                    let rule = "Under ACLs, a record's topic must be in queue.topics.";
                    return Err(ApiError::new(ResponseError::TopicAuthorizationFailed, rule));
                }
                let missing = || {
                    ApiError::new(ResponseError::ResourceNotFound, "Their topic does not exist.")
                };
                let index = (acquired.partition.index as usize)
                    .checked_rem(targets.len())
                    .ok_or_else(missing)?;
                let written = coordinators
                    .partitions
                    .append(
                        targets[index],
                        Vec::from_iter(dead_letter_batch(coordinators, queue, &acquired)?),
                        true,
                    )
                    .await;
                written
                    .or_else(|it| planted("dead-letter-not-awaited").then(Vec::new).ok_or(it))?;
            }
            let close = |(offsets, _)| {
                acquired.settlement(
                    offsets,
                    Holder::DeadLetterWriter,
                    Disposition::Close(Some(record_outcome)),
                )
            };
            let settlements: Vec<_> =
                acquired.found().map(close).chain(acquired.undeliverable_settlements()).collect();
            let once = request_ids::new_request(&coordinators.cluster, Source::Worker);
            Ok(!settle(coordinators, queue, once, settlements).await?.is_empty())
        };
        let result: Result<_, ApiError> = result.await;
        outcome = outcome.and_then(|earlier| Ok(result? || earlier));
    }
    outcome
}

fn dead_letter_batch(
    coordinators: &Coordinators,
    queue: &str,
    acquired: &Acquired,
) -> Result<Option<Bytes>, ApiError> {
    let (catalog, mut batch) = (coordinators.cluster.catalog(), Builder::new());
    let topic = catalog.topics.by_id(acquired.partition.topic).map_or("", |topic| &topic.name);
    for (offset, record, span) in acquired.records()? {
        let error =
            if let RunState::PendingDeadLetter { error } = &span.state { error } else { "" };
        let origin = [
            ("topic", topic.to_owned()),
            ("partition", acquired.partition.index.to_string()),
            ("offset", offset.to_string()),
            ("timestamp", record.timestamp_ms.to_string()),
            ("group", queue.to_owned()),
            ("delivery.count", span.tries.to_string()),
            ("message", error.to_owned()),
        ];
        let origin = origin.map(|(name, value)| (format!("{HEADER_PREFIX}{name}"), value));
        let own = record.headers.iter().map(|(name, value)| (&name[..], value.as_deref()));
        let own = own.filter(|(name, _)| !name.starts_with(HEADER_PREFIX.as_bytes()));
        let added = origin.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        let headers: Vec<_> = own.chain(added).collect();
        batch.push(
            coordinators.cluster.host.clock.now_ms(),
            record.key.as_deref(),
            record.value.as_deref(),
            &headers,
        );
    }
    Ok((!batch.is_empty()).then(|| batch.finish()))
}

/// Adds the original record's tries and error to `shown`. Returns `None` for another queue's dead
/// letter.
pub fn explain(queue: &str, shown: Delivery, letter: &Record) -> Option<Delivery> {
    let last_error = header(letter, "message").map(str::to_owned);
    let tries = header(letter, "delivery.count").and_then(|it| it.parse().ok()).unwrap_or(0);
    (header(letter, "group") == Some(queue)).then_some(Delivery { last_error, tries, ..shown })
}

fn header<'a>(letter: &'a Record, name: &str) -> Option<&'a str> {
    let is_it = |key: &Bytes| key.strip_prefix(HEADER_PREFIX.as_bytes()) == Some(name.as_bytes());
    str::from_utf8(letter.headers.iter().rfind(|(key, _)| is_it(key))?.1.as_ref()?).ok()
}

/// Returns the dead letters that have not been redriven or written off.
pub async fn pending(
    coordinators: &Coordinators,
    report: &QueueReport,
) -> Result<Vec<Span>, ResponseError> {
    let catalog = coordinators.cluster.catalog();
    let name = catalog.queue_settings(&report.queue).dead_letter_topic;
    let extents =
        coordinators.partitions.extents(Vec::from_iter(partitions_of(&catalog, &name))).await;
    if extents.len() < partitions_of(&catalog, &name).count() {
        return Err(ResponseError::LeaderNotAvailable);
    }
    let spans = extents.into_iter().map(|(partition, extent)| {
        let from = report.redriven.get(&partition).map_or(extent.start, |it| extent.start.max(*it));
        Span {
            partition,
            offsets: from..extent.end,
            tries: 0,
            state: RunState::PendingDeadLetter { error: "".into() },
        }
    });
    Ok(spans.filter(|span| !span.offsets.is_empty()).collect())
}

/// Redrives the oldest dead letters of one partition.
pub async fn redrive(
    coordinators: &Coordinators,
    report: &QueueReport,
    once: Once,
    count_max: usize,
) -> Result<QueueCommandResponse, ApiError> {
    let operation = QueueOperation::Redrive(plan_redrive(coordinators, report, count_max).await?);
    match ask_once(coordinators, &report.queue, once, operation).await {
        Ok(QueueResponse::Redriven(Redriven { redriven, gone, read })) => {
            Ok(QueueCommandResponse::Redriven { redriven, gone, read })
        }
        Err(ResponseError::PolicyViolation) => Err(ApiError::new(
            ResponseError::ThrottlingQuotaExceeded,
            "The queue has too much to try again already.",
        )),
        Err(ResponseError::InvalidRecordState) => Err(ApiError::new(
            ResponseError::ThrottlingQuotaExceeded,
            "Another redrive has just moved on.",
        )),
        other => Err(other.err().unwrap_or(ResponseError::CoordinatorNotAvailable).into()),
    }
}

pub async fn write_off(
    coordinators: &Coordinators,
    report: &QueueReport,
    once: Once,
) -> Result<(), ApiError> {
    let ends =
        pending(coordinators, report).await?.into_iter().map(|it| (it.partition, it.offsets.end));
    ask_once(coordinators, &report.queue, once, QueueOperation::WriteOff(ends.collect())).await?;
    Ok(())
}

/// Returns `None` if there are no dead letters.
async fn plan_redrive(
    coordinators: &Coordinators,
    report: &QueueReport,
    count_max: usize,
) -> Result<Option<Redrive>, ApiError> {
    let mut aged = Vec::new();
    for span in pending(coordinators, report).await? {
        aged.push((stamp_ms(coordinators, span.partition, span.offsets.start).await, span));
    }
    let Some((_, Span { partition: dead, offsets, .. })) = aged.into_iter().min_by_key(|it| it.0)
    else {
        return Ok(None);
    };
    let reading =
        ReadRequest { count_max, ..ReadRequest::new(Some(offsets.clone()), READ_BYTES_MAX) };
    let (letters, catalog) =
        (coordinators.partitions.read(dead, reading).await?, coordinators.cluster.catalog());
    let (mut wanted, mut gone) = (BTreeMap::<_, BTreeMap<i64, Record>>::new(), 0);
    for (_, letter) in
        letters.records()?.into_iter().filter(|(_, it)| header(it, "group") == Some(&report.queue))
    {
        let origin = || {
            let topic = catalog.topics.by_name(header(&letter, "topic")?)?.id;
            let id = PartitionId { topic, index: header(&letter, "partition")?.parse().ok()? };
            let offset = header(&letter, "offset")?.parse().ok()?;
            (0..report.partitions.get(&id)?.next).contains(&offset).then_some((id, offset))
        };
        match origin() {
            Some((id, offset)) => _ = wanted.entry(id).or_default().insert(offset, letter),
            None => gone += 1,
        }
    }
    let mut origins = Vec::new();
    for (id, letters) in wanted {
        let reading = ReadRequest::new(letters.keys().map(|it| *it..it + 1), 8 * READ_BYTES_MAX);
        // The topic may have been recreated, with other records at these offsets.
        let records = coordinators.partitions.read(id, reading).await?.records()?.into_iter();
        let same = records.filter(|(offset, it)| {
            (&it.key, &it.value) == (&letters[offset].key, &letters[offset].value)
        });
        let before = origins.len();
        origins.extend(same.map(|(offset, _)| (id, offset)));
        gone += (letters.len() - (origins.len() - before)) as i64;
    }
    let until = letters.until.clamp(offsets.start, offsets.end);
    let after = report.redriven.get(&dead).copied();
    Ok(Some(Redrive { dead, after, letters: offsets.start..until, origins, gone }))
}
