//! Acquires records for a worker: leases offsets, and then reads their records.
//!
//! Offsets are leased before they are read. Offsets that turn out to hold nothing to deliver are
//! closed here. Records that do not fit, or whose worker has left meanwhile, are returned without
//! counting a try.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use esker_api_types::Record;
use esker_api_types::json_line;
use esker_api_types::queue::Delivery;
use esker_cluster::ApiError;
use esker_coordinator::queues::{
    Disposition, Extents, Holder, QueueOperation, RecordOutcome, RequestId, RunState, Settlement,
    Span, Take,
};
use esker_metadata::settings::QueueSettings;
use esker_partition::{ReadRequest, ReadResult};
use esker_security::BytesRead;
use esker_types::PartitionId;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::coordinators::Coordinators;
use crate::queues::requests::{spans, try_settle};

/// The limit on the size of the records in one response.
pub const ANSWER_BYTES_MAX: usize = 1 << 20;
/// A long wait is made in slices, so that it ends soon after its worker has left.
const SLICE: Duration = Duration::from_secs(1);
/// Offsets that hold nothing are skipped for up to this long, even for a worker that does not want
/// to wait.
const SKIPPING_MAX: Duration = Duration::from_secs(2);
/// A record that can't be read is tried again after this long.
const UNREADABLE_DELAY_MS: i64 = 1000;
const PARTITIONS_AT_ONCE_MAX: usize = 8;

pub struct AcquireRequest {
    pub request: RequestId,
    pub queue: String,
    pub worker: Arc<str>,
    pub partitions: Vec<PartitionId>,
    /// A Kafka worker fetches from each node only the partitions that the node leads, and can take
    /// compressed batches.
    pub is_kafka_worker: bool,
    pub count: i64,
    pub size_bytes_max: usize,
    pub wait: Duration,
    pub lease_ms: Option<i64>,
}

/// The records that were acquired from one partition.
pub struct Acquired {
    pub partition: PartitionId,
    pub spans: Vec<Span>,
    pub read: Result<ReadResult, ApiError>,
}

impl Acquired {
    /// Returns the ranges of offsets for which a record was read, each with its span.
    pub fn found(&self) -> impl Iterator<Item = (Range<i64>, &Span)> {
        self.read.iter().flat_map(|it| &it.found).flat_map(|found| {
            let from = self.spans.partition_point(|span| span.offsets.end <= found.start);
            let spans = self.spans[from..].iter().take_while(|span| span.offsets.start < found.end);
            spans.map(|span| {
                (found.start.max(span.offsets.start)..found.end.min(span.offsets.end), span)
            })
        })
    }

    pub fn records(&self) -> Result<impl Iterator<Item = (i64, Record, &Span)>, ApiError> {
        let spans = self.found().flat_map(|(offsets, span)| offsets.map(move |_| span));
        let records = self.read.as_ref().map_err(ApiError::clone)?.records()?;
        Ok(records.into_iter().zip(spans).map(|((offset, record), span)| (offset, record, span)))
    }

    pub fn size_bytes(&self) -> usize {
        self.read.as_ref().map_or(0, ReadResult::size_bytes)
    }

    /// Returns the bytes to charge to each read quota.
    pub fn bytes_read(&self) -> BytesRead {
        self.read.as_ref().map(bytes_read).unwrap_or_default()
    }

    /// Returns the records in their JSON form. `includes_leases` is set for a pull, whose client
    /// acknowledges by lease. A peek holds no leases, and a webhook is not shown them.
    pub fn deliveries(
        &self,
        coordinators: &Coordinators,
        includes_leases: bool,
    ) -> Result<Vec<Delivery>, ApiError> {
        let (catalog, index) = (coordinators.cluster.catalog(), self.partition.index);
        let topic = catalog.topics.by_id(self.partition.topic).map_or("", |topic| &topic.name);
        let deliveries = self.records()?.map(|(offset, record, span)| {
            // In a span, `until_ms` is relative to now, so it is the time that is left.
            let (state, left_ms, error) = match &span.state {
                RunState::Leased { until_ms, .. } => ("leased", *until_ms, None),
                RunState::Waiting { until_ms: 0, error } => ("ready", 0, error.as_ref()),
                RunState::Waiting { until_ms, error } => ("waiting", *until_ms, error.as_ref()),
                RunState::PendingDeadLetter { error } => ("dead", 0, Some(error)),
            };
            Delivery {
                lease: includes_leases
                    .then(|| format!("{topic}:{index}:{offset}:{}", span.serial())),
                state: state.to_owned(),
                left_ms,
                tries: span.tries,
                last_error: error.map(ToString::to_string),
                topic: topic.to_owned(),
                record: serde_json::json!(json_line::shown(index, offset, &record)),
            }
        });
        Ok(deliveries.collect())
    }

    /// Returns the settlements that close the offsets with nothing to deliver.
    pub fn undeliverable_settlements(&self) -> impl Iterator<Item = Settlement> {
        let lists = self.read.iter().flat_map(|it| {
            [
                // The offset holds no record, or an aborted one.
                (&it.void, None),
                // The record is older than the queue's maximum age.
                (&it.stale, Some(RecordOutcome::Skipped)),
                // The offset is below the log start.
                (&it.expired, Some(RecordOutcome::Expired)),
            ]
        });
        lists.flat_map(move |(ranges, outcome)| {
            ranges.iter().map(move |it| {
                self.settlement(it.clone(), Holder::Anybody, Disposition::Close(outcome))
            })
        })
    }

    pub fn settlement(
        &self,
        offsets: Range<i64>,
        by: Holder,
        disposition: Disposition,
    ) -> Settlement {
        Settlement { partition: self.partition, offsets, by, disposition }
    }

    /// Like [`Acquired::returns`], for all the leased offsets and with no delay.
    pub fn return_all(&self, by: fn(u64) -> Holder) -> impl Iterator<Item = Settlement> {
        let (from, delay_ms) = (0, 0);
        self.returns(from, delay_ms, by)
    }

    /// Returns the leased offsets at or after `from` to the queue. `by` makes the holder from a
    /// lease's serial.
    pub fn returns(
        &self,
        from: i64,
        delay_ms: i64,
        by: fn(u64) -> Holder,
    ) -> impl Iterator<Item = Settlement> {
        let rests = self
            .spans
            .iter()
            .map(move |it| (it.offsets.start.max(from)..it.offsets.end, it.serial()));
        let rests = rests.filter(|(offsets, _)| !offsets.is_empty());
        rests.map(move |(offsets, serial)| {
            self.settlement(offsets, by(serial), Disposition::Return { delay_ms })
        })
    }
}

/// Returns the bytes that a read charges to the quotas.
pub fn bytes_read(read: &ReadResult) -> BytesRead {
    BytesRead { all_bytes: read.size_bytes(), bucket_bytes: read.bucket_bytes }
}

/// Reads the records of `spans`, which are in order, within about `size_bytes_max` in all.
pub async fn load(
    coordinators: &Coordinators,
    spans: Vec<Span>,
    size_bytes_max: usize,
    how: impl Fn(ReadRequest) -> ReadRequest,
) -> Vec<Acquired> {
    let by_partition: Vec<_> = spans.chunk_by(|a, b| a.partition == b.partition).collect();
    let (mut acquisitions, mut loaded_bytes) = (Vec::new(), 0);
    // A read returns its first record whatever its size, so partitions are not read once the limit
    // is passed.
    for some in by_partition.chunks(PARTITIONS_AT_ONCE_MAX) {
        let more = join_all(some.iter().map(async |spans| {
            let (partition, wanted) =
                (spans[0].partition, spans.iter().map(|span| span.offsets.clone()));
            let reading =
                how(ReadRequest::new(Vec::from_iter(wanted), size_bytes_max / by_partition.len()));
            let read = match loaded_bytes <= size_bytes_max {
                true => coordinators.partitions.read(partition, reading).await,
                false => Ok(ReadResult::default()),
            };
            Acquired { partition, spans: spans.to_vec(), read }
        }))
        .await;
        loaded_bytes += more.iter().map(Acquired::size_bytes).sum::<usize>();
        acquisitions.extend(more);
    }
    acquisitions
}

/// Leases and reads records. Each element of the result has records or an error.
pub async fn deliver(
    coordinators: &Arc<Coordinators>,
    acquire: AcquireRequest,
) -> Result<Vec<Acquired>, ResponseError> {
    let ((sender, receiver), shared) = (oneshot::channel(), coordinators.clone());
    // This runs in its own task, because the request is dropped when its client disconnects.
    coordinators.cluster.tasks.spawn(async move {
        let acquisitions = gather(&shared, &acquire, || sender.is_closed()).await;
        // The client has left. `Undelivered` selects the leases that no repeat of its pull shares.
        if let Err(Ok(acquisitions)) = sender.send(acquisitions) {
            let returns =
                acquisitions.iter().flat_map(|acquired| acquired.return_all(Holder::Undelivered));
            try_settle(&shared, &acquire.queue, returns.collect()).await;
        }
    });
    receiver.await.unwrap_or(Err(ResponseError::CoordinatorNotAvailable))
}

/// Gives back records that their worker may no longer read. This does not count as a try.
pub async fn withhold(coordinators: &Coordinators, queue: &str, acquisitions: Vec<Acquired>) {
    let returns = acquisitions.iter().flat_map(|acquired| acquired.return_all(Holder::Undelivered));
    try_settle(coordinators, queue, returns.collect()).await;
}

async fn gather(
    coordinators: &Coordinators,
    acquire: &AcquireRequest,
    has_left: impl Fn() -> bool,
) -> Result<Vec<Acquired>, ResponseError> {
    check_settings_are_current(coordinators)?;
    let deadline = Instant::now() + acquire.wait;
    loop {
        let ids = acquire.partitions.iter().copied();
        // The coordinator sees no records, so it is told where each partition starts and ends.
        let offers: Extents = match acquire.is_kafka_worker {
            true => ids
                .filter_map(|id| Some((id, coordinators.partitions.extent_here(id).ok()?)))
                .collect(),
            false => coordinators.partitions.extents(ids).await,
        };
        let wait_ms = (deadline - Instant::now()).min(SLICE).as_micros().div_ceil(1000) as i64;
        let AcquireRequest { request, count, lease_ms, .. } = *acquire;
        let take =
            Take { request, worker: acquire.worker.clone(), offers, count, wait_ms, lease_ms };
        let spans = spans(coordinators, &acquire.queue, QueueOperation::Take(take)).await?;
        let give_up_at = if spans.is_empty() { deadline } else { deadline + SKIPPING_MAX };
        let settings = coordinators.cluster.catalog().queue_settings(&acquire.queue);
        let how = |reading| ReadRequest {
            takes_compressed: acquire.is_kafka_worker,
            ..with_queue_filters(coordinators, &settings, reading)
        };
        let mut acquisitions = load(coordinators, spans, acquire.size_bytes_max, how).await;
        // A client that has left may have repeated its pull, and got the same lease with these
        // records. `Undelivered` leaves such a lease alone.
        let by: fn(u64) -> Holder = if has_left() { Holder::Undelivered } else { Holder::Lease };
        let unsent = acquisitions.iter().flat_map(|acquired| {
            let (from, delay_ms) =
                acquired.read.as_ref().map_or((0, UNREADABLE_DELAY_MS), |it| (it.until, 0));
            acquired.undeliverable_settlements().chain(acquired.returns(from, delay_ms, by))
        });
        try_settle(coordinators, &acquire.queue, unsent.collect()).await;
        acquisitions.retain(|acquired| acquired.read.is_err() || acquired.found().next().is_some());
        if !acquisitions.is_empty() || Instant::now() >= give_up_at || has_left() {
            return Ok(acquisitions);
        }
    }
}

/// A node that has just started may have a catalog that lacks a queue's isolation level, maximum
/// age or dead letter topic.
pub fn check_settings_are_current(coordinators: &Coordinators) -> Result<(), ResponseError> {
    coordinators.cluster.is_current().then_some(()).ok_or(ResponseError::CoordinatorLoadInProgress)
}

/// Applies the queue's isolation level and maximum age to a read, so that it leaves out the records
/// that the queue would not deliver.
pub fn with_queue_filters(
    coordinators: &Coordinators,
    settings: &QueueSettings,
    reading: ReadRequest,
) -> ReadRequest {
    let stale_before_ms = settings
        .age_ms_max
        .map(|ms| coordinators.cluster.host.clock.expiry_ms().saturating_sub(ms));
    ReadRequest { only_committed: settings.only_committed, stale_before_ms, ..reading }
}
