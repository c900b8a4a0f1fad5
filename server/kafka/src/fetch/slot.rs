//! One partition of a fetch: reading it, and its part of the response.

use std::sync::Arc;

use esker_cluster::TopicRef;
use esker_kafka_control::offsets_topic;
use esker_partition::{Batches, Partition, Read, Records};
use esker_protocol::fetch;
use esker_types::{NodeId, Offset};
use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone, maybe_done};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;

use super::replica::choose_replica;
use crate::server::KafkaServer;

/// The first version whose clients know KAFKA_STORAGE_ERROR.
const STORAGE_ERROR_VERSION: i16 = 6;
/// A response with less room left than this may have no room for another batch.
const USUAL_BATCH_BYTES_MAX: usize = 1 << 20;

type Remote = MaybeDone<BoxFuture<'static, Result<Batches, ResponseError>>>;

/// One partition of a request.
pub struct Slot<'a> {
    pub asked: &'a FetchPartition,
    pub partition: Result<Arc<Partition>, ResponseError>,
    /// The partition belongs to `__consumer_offsets`. Its shard serves it, and `partition` is an
    /// error.
    pub is_in_shard: bool,
    /// The leader has confirmed its leadership, which it must do before it returns
    /// OFFSET_OUT_OF_RANGE.
    pub is_confirmed: bool,
    /// `answer` stands until the partition reports a change.
    pub is_current: bool,
    pub remote: Option<Remote>,
    pub answer: Answer,
}

/// One partition's part of the response.
#[derive(Default)]
pub struct Answer {
    /// The log start, the last stable offset and the high watermark.
    pub bounds: Option<[Offset; 3]>,
    pub batches: Batches,
    pub error: Option<ResponseError>,
    pub redirect: Option<NodeId>,
    /// The response has records, and the log has more that do not fit or have not been read yet.
    pub leaves_more: bool,
    pub missing: Option<Missing>,
}

/// Why an answer has no records, although the log has some at the offset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    /// The records do not fit.
    Room,
    /// The read from the bucket is under way.
    Read,
    /// The records are in the bucket, and the client is over its quota for reads from the bucket.
    Quota,
}

/// The totals over all partitions of a response.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub size_bytes: usize,
    /// What is charged to the quota on the bucket.
    pub remote_bytes: usize,
    pub left_bytes: usize,
}

impl Totals {
    /// Whether a client has to expect that partitions were left out for lack of room.
    pub fn is_full(self) -> bool {
        // The size so far serves as an estimate of the next batch, so an empty response is never
        // full.
        let likely_batch_bytes = self.size_bytes.min(USUAL_BATCH_BYTES_MAX);
        self.left_bytes < likely_batch_bytes
    }
}

impl Answer {
    /// Whether the response should be sent now, without waiting for more records.
    pub fn is_final(&self) -> bool {
        self.error.is_some() || self.redirect.is_some() || self.leaves_more
    }
}

/// The room that is left for one slot. The first slot with records may exceed the limit by one
/// batch.
pub struct Room {
    pub limit: usize,
    pub is_first: bool,
    /// Why no read from the bucket may begin.
    pub no_remote: Option<Missing>,
}

pub fn slots_of<'a>(
    server: &KafkaServer,
    version: i16,
    request: &'a FetchRequest,
) -> Vec<Slot<'a>> {
    let catalog = &server.cluster.catalog();
    let mut slots = Vec::new();
    for topic in &request.topics {
        let named = TopicRef::either(version >= 13, topic.topic_id, &topic.topic);
        let is_in_shard = offsets_topic::is_named(catalog, named);
        slots.extend(topic.partitions.iter().map(|asked| Slot {
            asked,
            partition: server.partitions.look_up(catalog, named, asked.partition),
            is_in_shard,
            is_confirmed: false,
            is_current: false,
            remote: None,
            answer: Answer::default(),
        }));
    }
    slots
}

impl Slot<'_> {
    pub async fn read(
        &mut self,
        server: &KafkaServer,
        version: i16,
        request: &FetchRequest,
        Room { limit, is_first, no_remote }: Room,
    ) -> Result<(), ResponseError> {
        if self.is_in_shard {
            let (end, batches) = offsets_topic::read(server, self.asked, limit, is_first).await?;
            // Waiting for `min_bytes` would encode the same records again after every commit.
            let leaves_more = self.asked.fetch_offset < end.0;
            let bounds = Some([Offset(0), end, end]);
            self.answer = Answer { bounds, batches, leaves_more, ..Answer::default() };
            return Ok(());
        }
        let (rack, min_bytes) = (request.rack_id.as_str(), request.min_bytes.max(0) as usize);
        let partition = self.partition.as_ref().map_err(|error| *error)?;
        let (offset, epoch) = (Offset(self.asked.fetch_offset), self.asked.current_leader_epoch);
        let (leads, redirect) = choose_replica(server, partition, version, epoch, rack)?;
        let (limit, is_first) = if redirect.is_some() { (0, false) } else { (limit, is_first) };
        let only_stable = request.isolation_level == 1;
        partition.load_into_page_cache(offset, limit, is_first, only_stable).await;
        let (bounds, read) = loop {
            match partition.read(offset, limit, is_first, only_stable) {
                (bounds, Ok(Read::Outside))
                    if offset > bounds.high_watermark && !self.is_confirmed =>
                {
                    // A follower can't tell a wrong offset from one that it has yet to hear of.
                    leads.then_some(()).ok_or(ResponseError::NotLeaderOrFollower)?;
                    partition.confirm().await?;
                    self.is_confirmed = true;
                }
                (bounds, read) => break (bounds, read?),
            }
        };
        let is_remote = matches!(read, Read::Remote(_));
        let (batches, why_empty) = match read {
            Read::Outside => return Err(ResponseError::OffsetOutOfRange),
            Read::Local(batches) => (batches, Missing::Room),
            Read::Remote(read) => match no_remote {
                Some(why) if self.remote.is_none() => (Batches::default(), why),
                _ => {
                    let remote = self.remote.get_or_insert_with(|| maybe_done(read));
                    take_remote(remote, partition, if is_first { usize::MAX } else { limit })?
                }
            },
        };
        let size_bytes = batches.size_bytes();
        let leaves_more = size_bytes > 0
            && (is_remote
                || size_bytes < min_bytes && partition.bytes_from(offset) > size_bytes as u64);
        let end = if only_stable { bounds.last_stable } else { bounds.high_watermark };
        let missing = (size_bytes == 0 && offset < end && redirect.is_none()).then_some(why_empty);
        let bounds = Some([bounds.log_start, bounds.last_stable, bounds.high_watermark]);
        self.answer = Answer { bounds, batches, error: None, redirect, leaves_more, missing };
        Ok(())
    }

    /// Whether other partitions' answers wait for this one's read from the bucket. They stop doing
    /// so while its reads are overdue, so that a store that hangs delays them only once.
    pub fn is_awaited(&self) -> bool {
        self.answer.missing == Some(Missing::Read)
            && self.partition.as_ref().is_ok_and(|partition| !partition.is_bucket_read_overdue())
    }

    /// Whether the answer has an error, a redirection or records from the disk.
    pub fn is_urgent(&self) -> bool {
        let is_from_disk = self.remote.is_none() && self.answer.batches.size_bytes() > 0;
        is_from_disk || self.answer.error.is_some() || self.answer.redirect.is_some()
    }

    /// Puts a retriable error in place of an empty answer that lack of room does not explain.
    pub fn fail_if_like_a_gap(&mut self, totals: Totals, version: i16) {
        let Some(missing) = self.answer.missing else { return };
        if totals.is_full() || (missing == Missing::Room && totals.size_bytes > 0) {
            return;
        }
        if let (Missing::Read, Ok(partition)) = (missing, &self.partition) {
            partition.set_bucket_read_overdue(true);
        }
        // Java's consumer treats REQUEST_TIMED_OUT in a fetch as fatal.
        let error = match version >= STORAGE_ERROR_VERSION {
            true => ResponseError::KafkaStorageError,
            false => ResponseError::NotLeaderOrFollower,
        };
        self.answer = Answer { error: Some(error), ..Answer::default() };
    }

    pub fn finish(self, read_committed: bool) -> fetch::Partition<Records> {
        let Answer { bounds, batches, error, redirect, .. } = self.answer;
        let [log_start, last_stable, end] = bounds.map_or([-1; 3], |all| all.map(|it| it.0));
        // As in Kafka, the list of aborted transactions is empty for a partition that was not
        // found, and null after any other error or for a `read_uncommitted` fetch.
        let lists_aborted = if error.is_some() { self.partition.is_err() } else { read_committed };
        let aborted = batches.aborted.iter().map(|it| (it.producer_id, it.first_offset.0));
        fetch::Partition {
            index: self.asked.partition,
            error_code: error.map_or(0, |error| error.code()),
            high_watermark: end,
            last_stable_offset: last_stable,
            log_start_offset: log_start,
            aborted: lists_aborted.then(|| aborted.collect()),
            preferred_read_replica: redirect.map_or(-1, |node| node.0),
            records: batches.runs,
        }
    }
}

/// Returns the batches of a read from the bucket if it has ended and they fit `limit_bytes`, and
/// otherwise no batches and the reason.
fn take_remote(
    remote: &mut Remote,
    partition: &Partition,
    limit_bytes: usize,
) -> Result<(Batches, Missing), ResponseError> {
    remote.now_or_never();
    match remote {
        MaybeDone::Future(_) => Ok((Batches::default(), Missing::Read)),
        MaybeDone::Done(Err(error)) => Err(*error),
        MaybeDone::Done(Ok(batches)) => {
            partition.set_bucket_read_overdue(false);
            if batches.size_bytes() > limit_bytes {
                return Ok((Batches::default(), Missing::Room));
            }
            let runs = batches.runs.iter().map(|run| Records(run.0.clone())).collect();
            Ok((Batches { runs, aborted: batches.aborted.clone() }, Missing::Room))
        }
        MaybeDone::Gone => Ok((Batches::default(), Missing::Room)),
    }
}
