//! Fetch. There are no fetch sessions, and only consumers fetch.
//!
//! Some clients take an answer without records, below the high watermark, for a gap in the log, and
//! step over the offset. So a fetch waits for its reads from the bucket, whatever its `min_bytes`
//! and `max_wait_ms`. If a read takes too long, its partition gets a retriable error. The read
//! continues in the background, and the next fetch finds its result.
//!
//! The exception is a fetch of many partitions while the memory budget for waiting fetches is used
//! up. Such a fetch does not wait at all, and gets the retriable error at once.
//!
//! As in Kafka, a partition gets no records and no error if other partitions' records have taken the
//! room. Every client that fetches several partitions at once has to expect that.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use esker_cluster::TopicRef;
use esker_host::network::Chunk;
use esker_host::rig::planted;
use esker_metadata::catalog::Catalog;
use esker_partition::{Batches, Partition, Read, Records, check_epoch};
use esker_protocol::Responder;
use esker_protocol::fetch::{self, Response, Topic};
use esker_security::BytesRead;
use esker_types::{NodeId, Offset, RaftGroup};
use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone, maybe_done};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::api::offsets_topic;
use crate::broker::Broker;
use crate::session::{Caller, Pause};

/// Kafka's `fetch.max.bytes`.
const RESPONSE_BYTES_MAX: usize = 55 << 20;
/// The size limit of a response while unread responses have used up their memory budget.
const LOW_MEMORY_RESPONSE_BYTES_MAX: usize = 256 << 10;
/// This many partitions of each fetch are not charged to the memory budget for waiting fetches. A
/// fetch with no more partitions than that may therefore always wait.
const UNCHARGED_SLOTS_MAX: usize = 64;
/// The most that an unfinished read from the bucket is charged to a quota.
const PENDING_READ_BYTES_MAX: usize = 1 << 20;
/// The least that such a read is charged. The store is read even if the client asks for few bytes
/// or none, so a small limit must not make reads free.
const PENDING_READ_BYTES_MIN: usize = PENDING_READ_BYTES_MAX / 16;
/// The first version whose clients may read from a follower.
const FOLLOWER_VERSION: i16 = 11;
/// The first version whose clients know KAFKA_STORAGE_ERROR.
const STORAGE_ERROR_VERSION: i16 = 6;
/// How long any fetch may wait for the bucket. Clients allow at least twice this for an answer.
const BUCKET_WAIT: Duration = Duration::from_secs(5);
/// The wait for the bucket when it delays an error or records from the disk. This is Kafka's
/// `remote.fetch.max.wait.ms`.
const BUCKET_WAIT_BESIDE_OTHERS: Duration = Duration::from_millis(500);
/// A response with less room left than this may have no room for another batch.
const USUAL_BATCH_BYTES_MAX: usize = 1 << 20;
/// The pause that is asked of a client whose quota on the bucket leaves it nothing. It is short,
/// because the client may still read what is on the disk.
const BUCKET_THROTTLE_MS: i32 = 10;

type Remote = MaybeDone<BoxFuture<'static, Result<Batches, ResponseError>>>;

/// One partition of a request.
struct Slot<'a> {
    asked: &'a FetchPartition,
    partition: Result<Arc<Partition>, ResponseError>,
    /// The partition belongs to `__consumer_offsets`. Its shard serves it, and `partition` is an
    /// error.
    is_in_shard: bool,
    /// The leader has confirmed its leadership, which it must do before it returns
    /// OFFSET_OUT_OF_RANGE.
    is_confirmed: bool,
    remote: Option<Remote>,
    answer: Answer,
}

/// One partition's part of the response.
#[derive(Default)]
struct Answer {
    /// The log start, the last stable offset and the high watermark.
    bounds: Option<[Offset; 3]>,
    batches: Batches,
    error: Option<ResponseError>,
    redirect: Option<NodeId>,
    /// The response has records, and the log has more that do not fit or have not been read yet.
    leaves_more: bool,
    missing: Option<Missing>,
}

/// Why an answer has no records, although the log has some at the offset.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    /// The records do not fit.
    Room,
    /// The read from the bucket is under way.
    Read,
    /// The records are in the bucket, and the client is over its quota for reads from the bucket.
    Quota,
}

/// The totals over all partitions of a response.
#[derive(Clone, Copy, Default)]
struct Totals {
    size_bytes: usize,
    /// What is charged to the quota on the bucket.
    remote_bytes: usize,
    left_bytes: usize,
}

impl Totals {
    /// Whether a client has to expect that partitions were left out for lack of room.
    fn is_full(self) -> bool {
        // The size so far serves as an estimate of the next batch, so an empty response is never
        // full.
        let likely_batch_bytes = self.size_bytes.min(USUAL_BATCH_BYTES_MAX);
        self.left_bytes < likely_batch_bytes
    }
}

impl Answer {
    /// Whether the response should be sent now, without waiting for more records.
    fn is_final(&self) -> bool {
        self.error.is_some() || self.redirect.is_some() || self.leaves_more
    }
}

/// The limits that apply to one fetch.
struct FetchLimits {
    version: i16,
    /// Until this time the client is over its quota for the bucket, and gets only records from the
    /// disk.
    bucket_throttled_until: Option<Instant>,
    /// One second's worth of the client's quota for the bucket.
    bucket_bytes: usize,
}

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    pause: &Pause,
    mut request: FetchRequest,
) -> Response<Records> {
    let mut response = Response { throttle_time_ms: 0, error_code: 0, topics: Vec::new() };
    if request.session_epoch > 0 {
        return Response { error_code: ResponseError::FetchSessionIdNotFound.code(), ..response };
    }
    let reads = broker.security.read_quotas(&caller.principal, &caller.client_id);
    let [mut throttle, bucket_throttle] =
        [reads.all, reads.bucket].map(|it| it.map(|it| it.throttle_time()).unwrap_or_default());
    // As in Kafka, a client that is over its quota is told so at once, and gets no records.
    if throttle.is_zero() {
        if let Some(quota) = reads.all {
            request.max_bytes =
                request.max_bytes.min(quota.per_second.try_into().unwrap_or(i32::MAX));
        }
        let limits = FetchLimits {
            version: caller.version,
            bucket_throttled_until: (!bucket_throttle.is_zero())
                .then(|| Instant::now() + bucket_throttle),
            bucket_bytes: reads.bucket.map_or(usize::MAX, |it| it.per_second as usize),
        };
        let (topics, totals) = respond(broker, &limits, &request).await;
        match topics {
            Some(topics) => response.topics = topics,
            None => response.throttle_time_ms = BUCKET_THROTTLE_MS,
        }
        let taken = BytesRead { all_bytes: totals.size_bytes, bucket_bytes: totals.remote_bytes };
        throttle = reads.charge([taken]);
    }
    if !throttle.is_zero() {
        response.throttle_time_ms = pause.impose(broker, throttle);
    }
    response
}

pub fn reply(responder: Responder, response: Response<Records>) -> Vec<Chunk> {
    let chunks = responder.encode_fetch(response).into_iter().map(|chunk| match chunk {
        fetch::Chunk::Bytes(bytes) => Chunk::Memory(bytes),
        fetch::Chunk::Records(Records(chunk)) => chunk,
    });
    chunks.collect()
}

/// Returns no topics if only the quota on the bucket keeps the client from its records. That is how
/// Kafka answers a client that it throttles.
async fn respond(
    broker: &Broker,
    limits: &FetchLimits,
    request: &FetchRequest,
) -> (Option<Vec<Topic<Records>>>, Totals) {
    let began = Instant::now();
    let deadline = began + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let mut slots = slots_of(broker, limits.version, request);

    let charged_slots = slots.len().saturating_sub(UNCHARGED_SLOTS_MAX);
    let charge = broker.memory.fetches.charge(charged_slots * size_of::<(Slot, FetchPartition)>());
    let may_wait = !charge.is_over_budget();
    // Notified when the state of any of the partitions changes.
    let mut watcher: Option<Arc<Notify>> = None;
    let totals = loop {
        let totals = gather(broker, limits, request, &mut slots).await;
        let now = Instant::now();
        let is_due = now >= deadline
            || totals.size_bytes >= request.min_bytes.max(0) as usize
            || slots.is_empty()
            || slots.iter().any(|slot| slot.answer.is_final());
        let until = match is_due {
            true => wait_for_bucket_until(&slots, totals, limits, began, deadline),
            false => Some(deadline),
        };
        let Some(until) = until.filter(|until| may_wait && *until > now) else { break totals };
        if is_due && totals.size_bytes > 0 {
            // Wait for the reads together. Calling `gather` as each read ends would read the other
            // partitions' records again every time.
            let all_reads_ended =
                poll_fn(|context| poll_all_awaited_reads(&mut slots, totals.left_bytes, context));
            timeout_at(until, all_reads_ended).await.ok();
            continue;
        }
        // Watching costs a lock for each partition, so it begins only now. One more pass then
        // catches what arrived meanwhile.
        let Some(watcher) = &watcher else {
            let watcher = watcher.insert(Arc::default());
            slots.iter().flat_map(|slot| &slot.partition).for_each(|it| it.state.watch(watcher));
            for slot in slots.iter().filter(|slot| slot.is_in_shard) {
                offsets_topic::watch(broker, slot.asked, watcher);
            }
            continue;
        };
        let throttled_until =
            limits.bucket_throttled_until.filter(|_| is_missing(&slots, Missing::Quota));
        let any_read_ended = poll_fn(|context| poll_any_read(&mut slots, context));
        let notified = std::pin::pin!(watcher.notified());
        let change = futures::future::select(notified, any_read_ended).map(drop);
        timeout_at(until.min(throttled_until.unwrap_or(until)), change).await.ok();
    };
    broker.metrics.fetched_bytes.inc_by(totals.size_bytes as u64);

    // No partition may get an empty answer that looks like a gap. Only the simulator's planted bug
    // skips this.
    if !planted("cold-fetch-answers-empty") {
        let has_something_to_send =
            totals.size_bytes > 0 || slots.iter().any(|slot| slot.answer.is_final());
        if !has_something_to_send && is_missing(&slots, Missing::Quota) {
            return (None, totals);
        }
        slots.iter_mut().for_each(|slot| slot.fail_if_like_a_gap(totals, limits.version));
    }
    let mut slots = slots.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = slots.by_ref().take(topic.partitions.len());
        let partitions = partitions.map(|slot| slot.finish(request.isolation_level == 1)).collect();
        Topic { name: topic.topic.clone(), id: topic.topic_id, partitions }
    });
    (Some(topics.collect()), totals)
}

fn slots_of<'a>(broker: &Broker, version: i16, request: &'a FetchRequest) -> Vec<Slot<'a>> {
    let catalog = &broker.cluster.catalog();
    let (mut slots, mut shards) = (Vec::new(), BTreeSet::new());
    for topic in &request.topics {
        let named = TopicRef::either(version >= 13, topic.topic_id, &topic.topic);
        let is_offsets_topic = offsets_topic::is_named(catalog, named);
        slots.extend(topic.partitions.iter().map(|asked| Slot {
            asked,
            partition: broker.partitions.look_up(catalog, named, asked.partition),
            // A shard encodes a record to learn whether it fits, so a request may name it only once.
            is_in_shard: is_offsets_topic && shards.insert(asked.partition),
            is_confirmed: false,
            remote: None,
            answer: Answer::default(),
        }));
    }
    slots
}

fn is_missing(slots: &[Slot], why: Missing) -> bool {
    slots.iter().any(|slot| slot.answer.missing == Some(why))
}

/// How long an answer that is otherwise due waits for records from the bucket, if at all.
fn wait_for_bucket_until(
    slots: &[Slot],
    totals: Totals,
    limits: &FetchLimits,
    began: Instant,
    deadline: Instant,
) -> Option<Instant> {
    if totals.is_full() || planted("cold-fetch-answers-empty") {
        return None;
    }
    let awaits_a_read = slots.iter().any(Slot::is_awaited);
    if slots.iter().any(Slot::is_urgent) {
        return awaits_a_read.then(|| began + BUCKET_WAIT_BESIDE_OTHERS);
    }
    if totals.size_bytes > 0 {
        return awaits_a_read.then(|| began + BUCKET_WAIT);
    }
    let latest = deadline.max(began + BUCKET_WAIT);
    if is_missing(slots, Missing::Read) {
        return Some(latest);
    }
    let throttled_until =
        limits.bucket_throttled_until.filter(|_| is_missing(slots, Missing::Quota))?;
    // If the throttle ends within `max_wait_ms`, a read starts then, and needs time to finish.
    Some(if throttled_until < deadline { latest } else { deadline })
}

/// Is ready when all awaited reads from the bucket have ended, or have brought `room_bytes`.
fn poll_all_awaited_reads(
    slots: &mut [Slot],
    room_bytes: usize,
    context: &mut Context,
) -> Poll<()> {
    let (mut is_pending, mut arrived_bytes) = (false, 0);
    for remote in slots.iter_mut().filter(|it| it.is_awaited()).flat_map(|it| &mut it.remote) {
        is_pending |= remote.poll_unpin(context).is_pending();
        if let MaybeDone::Done(Ok(batches)) = remote {
            arrived_bytes += batches.size_bytes();
        }
    }
    if is_pending && arrived_bytes <= room_bytes { Poll::Pending } else { Poll::Ready(()) }
}

/// Is ready when a read from the bucket ends.
fn poll_any_read(slots: &mut [Slot], context: &mut Context) -> Poll<()> {
    let remotes = slots.iter_mut().filter_map(|slot| slot.remote.as_mut());
    let mut waiting = remotes.filter(|remote| matches!(remote, MaybeDone::Future(_)));
    if waiting.any(|remote| remote.poll_unpin(context).is_ready()) {
        Poll::Ready(())
    } else {
        Poll::Pending
    }
}

/// Fills in every slot's answer as things stand.
async fn gather(
    broker: &Broker,
    limits: &FetchLimits,
    request: &FetchRequest,
    slots: &mut [Slot<'_>],
) -> Totals {
    let is_low_on_memory = broker.memory.answers.is_spent();
    let room_bytes =
        if is_low_on_memory { LOW_MEMORY_RESPONSE_BYTES_MAX } else { RESPONSE_BYTES_MAX };
    let room_bytes = room_bytes.min(request.max_bytes.max(0) as usize);
    let [mut size_bytes, mut remote_bytes] = [0; 2];
    let is_throttled = limits
        .bucket_throttled_until
        .is_some_and(|throttled_until| throttled_until > Instant::now());
    for slot in slots {
        slot.answer = Answer::default();
        let limit = room_bytes
            .saturating_sub(size_bytes)
            .min(slot.asked.partition_max_bytes.max(0) as usize);
        let no_remote = match is_throttled {
            true => Some(Missing::Quota),
            false => (remote_bytes >= limits.bucket_bytes).then_some(Missing::Room),
        };
        let room = Room { limit, is_first: size_bytes == 0, no_remote };
        if let Err(error) = slot.read(broker, limits.version, request, room).await {
            slot.answer = Answer { error: Some(error), ..Answer::default() };
        }
        size_bytes += slot.answer.batches.size_bytes();
        remote_bytes += match slot.remote {
            // The read continues whether or not the client comes back for its result.
            Some(MaybeDone::Future(_)) => {
                limit.clamp(PENDING_READ_BYTES_MIN, PENDING_READ_BYTES_MAX)
            }
            Some(_) => slot.answer.batches.size_bytes(),
            None => 0,
        };
    }
    Totals { size_bytes, remote_bytes, left_bytes: room_bytes.saturating_sub(size_bytes) }
}

/// The room that is left for one slot. The first slot with records may exceed the limit by one
/// batch.
struct Room {
    limit: usize,
    is_first: bool,
    /// Why no read from the bucket may begin.
    no_remote: Option<Missing>,
}

impl Slot<'_> {
    async fn read(
        &mut self,
        broker: &Broker,
        version: i16,
        request: &FetchRequest,
        Room { limit, is_first, no_remote }: Room,
    ) -> Result<(), ResponseError> {
        if self.is_in_shard {
            let (end, batches) = offsets_topic::read(broker, self.asked, limit, is_first).await?;
            // Waiting for `min_bytes` would encode the same records again after every commit.
            let leaves_more = self.asked.fetch_offset < end.0;
            let bounds = Some([Offset(0), end, end]);
            self.answer = Answer { bounds, batches, leaves_more, ..Answer::default() };
            return Ok(());
        }
        let (rack, min_bytes) = (request.rack_id.as_str(), request.min_bytes.max(0) as usize);
        let partition = self.partition.as_ref().map_err(|error| *error)?;
        let (offset, epoch) = (Offset(self.asked.fetch_offset), self.asked.current_leader_epoch);
        let (leads, redirect) = choose_replica(broker, partition, version, epoch, rack)?;
        let (limit, is_first) = if redirect.is_some() { (0, false) } else { (limit, is_first) };
        let (bounds, read) = loop {
            match partition.read(offset, limit, is_first, request.isolation_level == 1) {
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
        let end =
            if request.isolation_level == 1 { bounds.last_stable } else { bounds.high_watermark };
        let missing = (size_bytes == 0 && offset < end && redirect.is_none()).then_some(why_empty);
        let bounds = Some([bounds.log_start, bounds.last_stable, bounds.high_watermark]);
        self.answer = Answer { bounds, batches, error: None, redirect, leaves_more, missing };
        Ok(())
    }

    /// Whether other partitions' answers wait for this one's read from the bucket. They stop doing
    /// so while its reads are overdue, so that a store that hangs delays them only once.
    fn is_awaited(&self) -> bool {
        self.answer.missing == Some(Missing::Read)
            && self.partition.as_ref().is_ok_and(|partition| !partition.is_bucket_read_overdue())
    }

    /// Whether the answer has an error, a redirection or records from the disk.
    fn is_urgent(&self) -> bool {
        let is_from_disk = self.remote.is_none() && self.answer.batches.size_bytes() > 0;
        is_from_disk || self.answer.error.is_some() || self.answer.redirect.is_some()
    }

    /// Puts a retriable error in place of an empty answer that lack of room does not explain.
    fn fail_if_like_a_gap(&mut self, totals: Totals, version: i16) {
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

    fn finish(self, read_committed: bool) -> fetch::Partition<Records> {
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

/// Checks that this replica may serve the fetch. Returns whether it is the leader, and the follower
/// that the client should read from instead.
fn choose_replica(
    broker: &Broker,
    partition: &Partition,
    version: i16,
    epoch: i32,
    rack: &str,
) -> Result<(bool, Option<NodeId>), ResponseError> {
    // Compacted topics are read only from the leader. Otherwise a follower that lags could serve an
    // old value, and the tombstone that deletes it could be compacted away before the consumer
    // reaches it. The consumer would then keep the value for ever.
    let may_follow = || version >= FOLLOWER_VERSION && !partition.settings().compacts;
    match partition.check_leader(epoch) {
        Ok(()) if !rack.is_empty() && may_follow() => {
            Ok((true, nearest(broker, &broker.cluster.catalog(), partition, rack)))
        }
        Ok(()) => Ok((true, None)),
        Err(ResponseError::NotLeaderOrFollower) if may_follow() => {
            check_follower(broker, partition, epoch).map(|()| (false, None))
        }
        Err(error) => Err(error),
    }
}

/// A follower serves only while a leader counts it as in sync.
fn check_follower(broker: &Broker, partition: &Partition, epoch: i32) -> Result<(), ResponseError> {
    let leader = broker
        .cluster
        .leader(partition.id)
        .filter(|it| it.node != broker.cluster.id() && it.in_sync.contains(&broker.cluster.id()));
    let is_open = broker.partitions.get(partition.id).is_some();
    check_epoch(leader.filter(|_| is_open).ok_or(ResponseError::NotLeaderOrFollower)?.term, epoch)
}

/// An in-sync follower in the consumer's rack, unless the leader is there too.
fn nearest(
    broker: &Broker,
    catalog: &Catalog,
    partition: &Partition,
    rack: &str,
) -> Option<NodeId> {
    let is_near =
        |id: &NodeId| catalog.nodes.get(id).is_some_and(|it| it.rack.as_deref() == Some(rack));
    // A client follows a redirection only to one of the replicas that it knows.
    let replicas = &catalog.placement(RaftGroup::Partition(partition.id))?.replicas;
    let leader = broker.cluster.leader(partition.id).filter(|leader| !is_near(&leader.node))?;
    leader.in_sync.into_iter().find(|id| is_near(id) && replicas.contains(id))
}
