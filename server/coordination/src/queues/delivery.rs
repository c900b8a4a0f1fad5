//! From a request for work to records in hand.
//!
//! Offsets are leased unseen. Those that turn out to hold nothing to deliver are closed here, and
//! those that do not fit, or whose worker has left meanwhile, are given back untried.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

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

/// Of the records in one answer.
pub const ANSWER_BYTES_MAX: usize = 1 << 20;
/// A wait is made in pieces, so that one whose worker has left soon ends.
const SLICE: Duration = Duration::from_secs(1);
/// Even a worker that will not wait is taken past offsets that hold nothing, for this long.
const SKIPPING_MAX: Duration = Duration::from_secs(2);
/// A record that can't be read is tried again after this long.
const UNREADABLE_DELAY_MS: i64 = 1000;
const LANES_AT_ONCE_MAX: usize = 8;

pub struct AcquireRequest {
    pub request: RequestId,
    pub queue: String,
    pub worker: Arc<str>,
    pub partitions: Vec<PartitionId>,
    /// For a Kafka worker, which fetches from each node what that leads.
    pub is_local: bool,
    pub count: i64,
    pub size_bytes_max: usize,
    pub wait: Duration,
    pub lease_ms: Option<i64>,
}

/// What one partition gives.
pub struct Acquired {
    pub partition: PartitionId,
    pub spans: Vec<Span>,
    pub excerpt: Result<ReadResult, ApiError>,
}

impl Acquired {
    /// The offsets that have a record in the excerpt, each run with its span.
    pub fn found(&self) -> impl Iterator<Item = (Range<i64>, &Span)> {
        self.excerpt.iter().flat_map(|it| &it.found).flat_map(|found| {
            let from = self.spans.partition_point(|span| span.offsets.end <= found.start);
            let spans = self.spans[from..].iter().take_while(|span| span.offsets.start < found.end);
            spans.map(|span| {
                (found.start.max(span.offsets.start)..found.end.min(span.offsets.end), span)
            })
        })
    }

    pub fn records(
        &self,
    ) -> Result<impl Iterator<Item = (i64, esker_api_types::Record, &Span)>, ApiError> {
        let spans = self.found().flat_map(|(offsets, span)| offsets.map(move |_| span));
        let records = self.excerpt.as_ref().map_err(ApiError::clone)?.records()?;
        Ok(records.into_iter().zip(spans).map(|((offset, record), span)| (offset, record, span)))
    }

    pub fn size_bytes(&self) -> usize {
        self.excerpt.as_ref().map_or(0, ReadResult::size_bytes)
    }

    /// What it counts for against each quota on reads.
    pub fn taken(&self) -> BytesRead {
        self.excerpt.as_ref().map(bytes_read).unwrap_or_default()
    }

    /// `are_held` says that the caller has the leases.
    pub fn deliveries(
        &self,
        coordinators: &Coordinators,
        are_held: bool,
    ) -> Result<Vec<Delivery>, ApiError> {
        let (catalog, index) = (coordinators.cluster.catalog(), self.partition.index);
        let topic = catalog.topics.by_id(self.partition.topic).map_or("", |topic| &topic.name);
        let deliveries = self.records()?.map(|(offset, record, span)| {
            let (state, left_ms, error) = match &span.state {
                RunState::Leased { until_ms, .. } => ("leased", *until_ms, None),
                RunState::Waiting { until_ms: 0, error } => ("ready", 0, error.as_ref()),
                RunState::Waiting { until_ms, error } => ("waiting", *until_ms, error.as_ref()),
                RunState::PendingDeadLetter { error } => ("dead", 0, Some(error)),
            };
            Delivery {
                lease: are_held.then(|| format!("{topic}:{index}:{offset}:{}", span.serial())),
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

    /// Closes the offsets that have nothing to deliver.
    pub fn blanks(&self) -> impl Iterator<Item = Settlement> {
        let lists = self.excerpt.iter().flat_map(|it| {
            [
                (&it.void, None),
                (&it.stale, Some(RecordOutcome::Skipped)),
                (&it.expired, Some(RecordOutcome::Expired)),
            ]
        });
        lists.flat_map(move |(ranges, fate)| {
            ranges.iter().map(move |it| {
                self.settlement(it.clone(), Holder::Anybody, Disposition::Close(fate))
            })
        })
    }

    pub fn settlement(&self, offsets: Range<i64>, by: Holder, verdict: Disposition) -> Settlement {
        Settlement { partition: self.partition, offsets, by, disposition: verdict }
    }

    /// Gives back what is on lease from `from` on. `by` makes the holder from a lease's serial.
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

/// What a read counts for against the quotas.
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
    let lanes: Vec<_> = spans.chunk_by(|a, b| a.partition == b.partition).collect();
    let (mut parcels, mut loaded_bytes) = (Vec::new(), 0);
    // Each lane gives its first record whatever its size, so those that come too late give nothing.
    for some in lanes.chunks(LANES_AT_ONCE_MAX) {
        let more = join_all(some.iter().map(async |spans| {
            let (partition, wanted) =
                (spans[0].partition, spans.iter().map(|span| span.offsets.clone()));
            let reading =
                how(ReadRequest::new(Vec::from_iter(wanted), size_bytes_max / lanes.len()));
            let excerpt = match loaded_bytes <= size_bytes_max {
                true => coordinators.partitions.read(partition, reading).await,
                false => Ok(ReadResult::default()),
            };
            Acquired { partition, spans: spans.to_vec(), excerpt }
        }))
        .await;
        loaded_bytes += more.iter().map(Acquired::size_bytes).sum::<usize>();
        parcels.extend(more);
    }
    parcels
}

/// Each parcel has records, or an error.
pub async fn deliver(
    coordinators: &Arc<Coordinators>,
    wish: AcquireRequest,
) -> Result<Vec<Acquired>, ResponseError> {
    let ((sender, receiver), shared) = (oneshot::channel(), coordinators.clone());
    // Apart from the request, which is dropped when its client hangs up.
    coordinators.cluster.tasks.spawn(async move {
        let parcels = gather(&shared, &wish, || sender.is_closed()).await;
        if let Err(Ok(parcels)) = sender.send(parcels) {
            let returns =
                parcels.iter().flat_map(|parcel| parcel.returns(0, 0, Holder::Undelivered));
            try_settle(&shared, &wish.queue, returns.collect()).await;
        }
    });
    receiver.await.unwrap_or(Err(ResponseError::CoordinatorNotAvailable))
}

/// Gives back records that their worker may no longer read. This does not count as a try.
pub async fn withhold(coordinators: &Coordinators, queue: &str, parcels: Vec<Acquired>) {
    let returns = parcels.iter().flat_map(|parcel| parcel.returns(0, 0, Holder::Undelivered));
    try_settle(coordinators, queue, returns.collect()).await;
}

async fn gather(
    coordinators: &Coordinators,
    wish: &AcquireRequest,
    has_left: impl Fn() -> bool,
) -> Result<Vec<Acquired>, ResponseError> {
    let deadline = Instant::now() + wish.wait;
    loop {
        let ids = wish.partitions.iter().copied();
        let offers: Extents = match wish.is_local {
            true => ids
                .filter_map(|id| Some((id, coordinators.partitions.extent_here(id).ok()?)))
                .collect(),
            false => coordinators.partitions.extents(ids).await,
        };
        let wait_ms = (deadline - Instant::now()).min(SLICE).as_micros().div_ceil(1000) as i64;
        let AcquireRequest { request, count, lease_ms, .. } = *wish;
        let take = Take { request, worker: wish.worker.clone(), offers, count, wait_ms, lease_ms };
        let spans = spans(coordinators, &wish.queue, QueueOperation::Take(take)).await?;
        let deadline = if spans.is_empty() { deadline } else { deadline + SKIPPING_MAX };
        let settings = coordinators.cluster.catalog().queue_settings(&wish.queue);
        let how = |reading| ReadRequest {
            takes_compressed: wish.is_local,
            ..fresh(coordinators, &settings, reading)
        };
        let mut parcels = load(coordinators, spans, wish.size_bytes_max, how).await;
        let by: fn(u64) -> Holder = if has_left() { Holder::Undelivered } else { Holder::Lease };
        let unsent = parcels.iter().flat_map(|parcel| {
            let (from, delay_ms) =
                parcel.excerpt.as_ref().map_or((0, UNREADABLE_DELAY_MS), |it| (it.until, 0));
            parcel.blanks().chain(parcel.returns(from, delay_ms, by))
        });
        try_settle(coordinators, &wish.queue, unsent.collect()).await;
        parcels.retain(|parcel| parcel.excerpt.is_err() || parcel.found().next().is_some());
        if !parcels.is_empty() || Instant::now() >= deadline || has_left() {
            return Ok(parcels);
        }
    }
}

/// Leaves out what the queue would not deliver.
pub fn fresh(
    coordinators: &Coordinators,
    settings: &QueueSettings,
    reading: ReadRequest,
) -> ReadRequest {
    let stale_before_ms = settings
        .age_ms_max
        .map(|ms| coordinators.cluster.host.clock.expiry_ms().saturating_sub(ms));
    ReadRequest { only_committed: settings.only_committed, stale_before_ms, ..reading }
}
