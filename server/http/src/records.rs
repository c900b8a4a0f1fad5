//! Publishing records, and reading a partition.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::{Buf, Bytes};
use esker_api_types::json_line::{self, LineOut, Sent};
use esker_api_types::queue::{Position, RECORDS_MAX, WAIT_MS_MAX};
use esker_api_types::{MESSAGE_IDS_FROM, partition_of};
use esker_cluster::ApiError;
use esker_coordination::queues::delivery::{ANSWER_BYTES_MAX, bytes_read};
use esker_partition::{ReadRequest, ReadResult, message_sequence};
use esker_security::{Authorizer, RateLimit};
use esker_segment::batch::Builder;
use esker_types::PartitionId;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::backend::Backend;
use crate::body::{SMALL_BYTES_MAX, parse_json};
use crate::error::HttpError;

const PUBLISHED_MAX: usize = 10_000;
/// Writing more records than this would hold up the thread, however small they are.
const SMALL_RECORDS_MAX: usize = 1024;
/// An append takes kilobytes, where the record that asks for it can take a few bytes of a body.
const APPENDS_AT_ONCE_MAX: usize = 128;
/// Records share a batch up to this size, or to half of the topic's limit.
const BATCH_BYTES: usize = 64 << 10;
const READ_DEFAULT: u32 = 100;
const FROM_DEFAULT: &str = "earliest";

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct NewRecords<'a>(
    #[serde(borrow)]
    #[cfg_attr(test, schemars(with = "Vec<json_line::LineIn<'static>>"))]
    #[cfg_attr(test, schemars(length(max = PUBLISHED_MAX)))]
    Vec<&'a RawValue>,
);

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct WrappedRecords<'a> {
    #[serde(borrow)]
    records: NewRecords<'a>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Published {
    /// Where each record was written, in the order of the request.
    records: Vec<Place>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Place {
    partition: i32,
    offset: Option<i64>,
}

/// One record, or a list of them, alone or under `records`.
fn parse(body: &[u8], now_ms: i64) -> Result<Vec<Sent>, HttpError> {
    let whole: &RawValue = parse_json(body)?;
    let many = serde_json::from_str(whole.get())
        .or_else(|_| serde_json::from_str(whole.get()).map(|it: WrappedRecords| it.records));
    let all = many.map_or_else(|_| vec![whole], |NewRecords(all)| all);
    if all.len() > PUBLISHED_MAX {
        return Err(HttpError::invalid(format!("A request has at most {PUBLISHED_MAX} records.")));
    }
    let parsed = all.iter().zip(1..).map(|(json, number)| {
        json_line::parse_sent(json.get(), now_ms)
            .map_err(|it| HttpError::invalid(format!("Record {number}: {it:#}.")))
    });
    parsed.collect()
}

/// Refuses the list if the topic would refuse any of it, and gives the topic's limit on a batch.
fn check(backend: &Backend, topic: &str, all: &[Sent]) -> Result<usize, ApiError> {
    let catalog = backend.cluster.catalog();
    let settings =
        catalog.settings(catalog.topics.by_name(topic).ok_or(ResponseError::ResourceNotFound)?);
    for (Sent { record, .. }, number) in all.iter().zip(1..) {
        let mut alone = Builder::new();
        record.add_to(&mut alone);
        backend
            .partitions
            .check_batch(&settings, alone.finish())
            .map_err(|it| ApiError::new(it.error, format!("Record {number}: {it}")))?;
    }
    Ok(settings.max_message_bytes)
}

/// A record with an id is sent as the only batch of a producer whose id and epoch are a hash of it.
/// The producer id's 62 bits alone would let a busy partition confuse two ids about once a century.
fn producer_of(id: &str) -> (i64, i16) {
    let hash = digest(&SHA256, id.as_bytes());
    let mut bits = hash.as_ref();
    let producer_id = MESSAGE_IDS_FROM | (bits.get_u64() >> 2) as i64;
    // Epoch 0 marks a batch of the first release.
    (producer_id, (bits.get_u16() >> 1).max(1) as i16)
}

pub async fn publish(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
    Path(topic): Path<String>,
    Extension(body): Extension<Bytes>,
) -> Result<Json<Published>, HttpError> {
    let quota = backend.security.http_write_quota(&authorizer.principal)?;
    let all = parse(&body, backend.cluster.host.clock.now_ms())?;
    drop(body);
    let is_long = all.len() > SMALL_RECORDS_MAX;
    let writing = write(&backend, &authorizer, quota, &topic, all);
    backend.long_work.run_if(is_long, writing).await.map(Json)
}

async fn write(
    backend: &Backend,
    authorizer: &Authorizer,
    quota: Option<RateLimit<'_>>,
    topic: &str,
    all: Vec<Sent>,
) -> Result<Published, HttpError> {
    let width = authorizer.width(topic)?;
    let batch_bytes = BATCH_BYTES.min(check(backend, topic, &all)? / 2);
    let anywhere = (backend.cluster.host.random.u64() % width as u64) as i32;
    let sequence = message_sequence(backend.cluster.host.clock.checked_ms());
    // Each partition's batches, with whether each batch accepts more records, and the position of
    // each record.
    let (mut by_partition, mut places) = (BTreeMap::<i32, Vec<(Builder, bool)>>::new(), Vec::new());
    for Sent { partition, id, record } in &all {
        let key = record.key.as_deref().or(id.as_deref().map(str::as_bytes));
        let index =
            partition.or(key.map(|key| partition_of(key, width) as i32)).unwrap_or(anywhere);
        let batches = by_partition.entry(index).or_default();
        let has_room = |(it, is_open): &(Builder, bool)| {
            *is_open && it.size_bytes() + record.size_bytes() < batch_bytes
        };
        match id {
            Some(id) => {
                let (producer_id, epoch) = producer_of(id);
                batches.push((Builder::new().producer(producer_id, epoch, sequence), false));
            }
            None if batches.last().is_some_and(has_room) => {}
            None => batches.push((Builder::new(), true)),
        }
        let number = batches.len() - 1;
        places.push((index, number, batches[number].0.len() as i64));
        record.add_to(&mut batches[number].0);
    }
    let ids: Vec<_> = by_partition
        .keys()
        .map(|index| authorizer.partition(topic, *index))
        .collect::<Result<_, _>>()?;
    quota.map(|quota| quota.charge(all.iter().map(|it| it.record.size_bytes()).sum()));
    // The budget for bodies covers only one copy of the records while they wait for their commits.
    drop(all);
    let offsets =
        append_all(backend, ids.into_iter().zip(by_partition.into_values()).collect()).await?;
    let places = places.into_iter().map(|(index, number, place)| Place {
        partition: index,
        offset: offsets[&index].get(number).map(|base| base + place),
    });
    Ok(Published { records: places.collect() })
}

/// Returns each partition's index with the offsets of its batches. Stops at the first error.
async fn append_all(
    backend: &Backend,
    partitions: Vec<(PartitionId, Vec<(Builder, bool)>)>,
) -> Result<BTreeMap<i32, Vec<i64>>, ApiError> {
    let (mut waiting, mut running) = (partitions.into_iter(), FuturesUnordered::new());
    let mut offsets = BTreeMap::new();
    loop {
        while running.len() < APPENDS_AT_ONCE_MAX
            && let Some((id, batches)) = waiting.next()
        {
            let batches: Vec<Bytes> = batches.into_iter().map(|(it, _)| it.finish()).collect();
            running.push(
                async move { (id.index, backend.partitions.append(id, batches, false).await) },
            );
        }
        let Some((index, appended)) = running.next().await else { return Ok(offsets) };
        offsets.insert(index, appended?);
    }
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Range {
    /// `earliest`, `latest`, an offset or an RFC 3339 time.
    #[cfg_attr(test, schemars(extend("default" = FROM_DEFAULT)))]
    from: Option<String>,
    #[cfg_attr(test, schemars(range(min = 1, max = RECORDS_MAX), extend("default" = READ_DEFAULT)))]
    limit: Option<u32>,
    /// How long to wait for a record.
    #[serde(default)]
    #[cfg_attr(test, schemars(range(max = WAIT_MS_MAX)))]
    wait_ms: u32,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct RecordPage<'a> {
    records: Vec<LineOut<'a>>,
    /// The offset to go on from.
    next: i64,
}

fn position(text: &str) -> Option<Position> {
    let time = || text.replace(' ', "+").parse().ok().map(jiff::Timestamp::as_millisecond);
    match text {
        "earliest" => Some(Position::Earliest),
        "latest" => Some(Position::Latest),
        _ => text
            .parse()
            .ok()
            .filter(|it| *it >= 0)
            .map(Position::Offset)
            .or_else(|| time().map(Position::Time)),
    }
}

/// Shows only committed records.
pub async fn read(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
    path: Result<Path<(String, i32)>, PathRejection>,
    range: Result<Query<Range>, QueryRejection>,
) -> Result<Response, HttpError> {
    let (Path((topic, index)), Query(range)) =
        (path.map_err(HttpError::invalid)?, range.map_err(HttpError::invalid)?);
    let id = authorizer.partition(&topic, index)?;
    let reads = backend.security.http_read_quotas(&authorizer.principal)?;
    let from = position(range.from.as_deref().unwrap_or(FROM_DEFAULT)).ok_or_else(|| {
        HttpError::invalid("`from` is earliest, latest, an offset or an RFC 3339 time.")
    })?;
    let (from, count_max) = (
        backend.partitions.find(id, from).await?,
        range.limit.unwrap_or(READ_DEFAULT).clamp(1, RECORDS_MAX),
    );
    let known = backend.partitions.extents([id]).await.remove(&id);
    if let Some(leader) = backend
        .partitions
        .by_leader([id])
        .into_keys()
        .next()
        .filter(|_| known.is_some_and(|it| it.stable <= from))
    {
        backend
            .partitions
            .watch_at(
                leader,
                vec![(id, known)],
                authorizer.limit_wait(Duration::from_millis(range.wait_ms.min(WAIT_MS_MAX).into())),
            )
            .await;
    }
    let reading = ReadRequest::new(Some(from..i64::MAX), ANSWER_BYTES_MAX);
    let read = backend
        .partitions
        .read(id, ReadRequest { count_max: count_max as usize, only_committed: true, ..reading })
        .await?;
    reads.charge([bytes_read(&read)]);
    let is_long = read.size_bytes() > SMALL_BYTES_MAX;
    backend.long_work.run_if(is_long, async move { page(&read, index, from) }).await
}

fn page(read: &ReadResult, index: i32, from: i64) -> Result<Response, HttpError> {
    let records = read.records().map_err(ApiError::from)?;
    let ready: Vec<_> =
        records.iter().map(|(offset, it)| json_line::shown(index, *offset, it)).collect();
    Ok(Json(RecordPage { records: ready, next: read.until.max(from) }).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The producer id is the one that the first release stored.
    #[test]
    fn the_hash_of_an_id_fills_the_producer_id_and_the_epoch() {
        assert_eq!(producer_of("a"), (0x72a5_e044_b286_ef72, 0x7d61));
    }
}
