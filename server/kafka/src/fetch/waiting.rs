//! Reads the partitions of a fetch, and waits until its response is due.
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

use esker_host::rig::planted;
use esker_kafka_control::{MemoryShare, offsets_topic};
use esker_partition::{Records, Watcher};
use esker_protocol::fetch::Topic;
use esker_types::PartitionId;
use futures::FutureExt;
use futures::future::MaybeDone;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::slot::{Answer, Missing, Room, Slot, Totals, slots_of};
use crate::server::KafkaServer;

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
/// How long any fetch may wait for the bucket. Clients allow at least twice this for an answer.
const BUCKET_WAIT: Duration = Duration::from_secs(5);
/// The wait for the bucket when it delays an error or records from the disk. This is Kafka's
/// `remote.fetch.max.wait.ms`.
const BUCKET_WAIT_BESIDE_OTHERS: Duration = Duration::from_millis(500);

/// The limits that apply to one fetch.
pub struct FetchLimits {
    pub version: i16,
    /// When the request arrived. Its waits count from then.
    pub began: Instant,
    /// Until this time the client is over its quota for the bucket, and gets only records from the
    /// disk.
    pub bucket_throttled_until: Option<Instant>,
    /// One second's worth of the client's quota for the bucket.
    pub bucket_bytes: usize,
}

/// The fetch session that a request stands for.
#[derive(Clone, Copy)]
pub struct SessionWatch<'a> {
    pub watcher: &'a Arc<Watcher>,
    /// The session has partitions that the request leaves out.
    pub has_others: bool,
}

pub enum Outcome {
    /// There are no topics if only the quota on the bucket keeps the client from its records. That
    /// is how Kafka answers a client that it throttles.
    Answered(Option<Vec<Topic<Records>>>, Totals),
    /// These partitions of the session have changed, and the request leaves some of them out.
    OthersChanged(BTreeSet<PartitionId>),
}

pub async fn respond(
    server: &KafkaServer,
    limits: &FetchLimits,
    share: &MemoryShare,
    request: &FetchRequest,
    session: Option<SessionWatch<'_>>,
) -> Outcome {
    let deadline = limits.began + Duration::from_millis(request.max_wait_ms.max(0) as u64);
    let mut slots = slots_of(server, limits.version, request);
    let shard_changes = Arc::new(Notify::new());
    for slot in slots.iter().filter(|slot| slot.is_in_shard) {
        offsets_topic::watch(server, slot.asked, &shard_changes);
    }

    let charged_slots = slots.len().saturating_sub(UNCHARGED_SLOTS_MAX);
    let charge = server.memory.fetches.charge(charged_slots * size_of::<(Slot, FetchPartition)>());
    let may_wait = !charge.is_over_budget();
    if may_wait {
        // The charge covers a large fetch from here on, so its wait delays no other large request.
        share.release();
    }
    let has_others = session.is_some_and(|it| it.has_others);
    let mut watcher = session.map(|it| it.watcher.clone());
    let totals = loop {
        let totals = gather(server, limits, request, &mut slots, watcher.as_ref()).await;
        let now = Instant::now();
        let is_due = now >= deadline
            || totals.size_bytes >= request.min_bytes.max(0) as usize
            || slots.is_empty() && !has_others
            || slots.iter().any(|slot| slot.answer.is_final());
        let until = match is_due {
            true => wait_for_bucket_until(&slots, totals, limits, deadline),
            false => Some(deadline),
        };
        let Some(until) = until.filter(|until| may_wait && *until > now) else { break totals };
        if is_due && totals.size_bytes > 0 {
            // Wait for the reads together, so that `gather` runs once for all of them.
            let all_reads_ended =
                poll_fn(|context| poll_all_awaited_reads(&mut slots, totals.left_bytes, context));
            timeout_at(until, all_reads_ended).await.ok();
            continue;
        }
        // Watching costs a lock for each partition, so without a session it begins only now. One
        // more pass then catches what arrived meanwhile.
        let Some(watcher) = &watcher else {
            watcher = Some(Arc::default());
            continue;
        };
        let throttled_until =
            limits.bucket_throttled_until.filter(|_| is_missing(&slots, Missing::Quota));
        tokio::select! {
            biased;
            () = watcher.notified() => {}
            () = shard_changes.notified() => {}
            () = poll_fn(|context| poll_any_read(&mut slots, context)) => {}
            () = sleep_until(until.min(throttled_until.unwrap_or(until))) => {
                // A leader that has lost its majority reports no change at once.
                slots.iter_mut().for_each(|slot| slot.is_current = false);
            }
        }
        let changed = watcher.take_changes();
        let own_count = mark_changed(&mut slots, &changed);
        if has_others && own_count < changed.len() {
            return Outcome::OthersChanged(changed);
        }
    };
    server.metrics.fetched_bytes.inc_by(totals.size_bytes as u64);

    // No partition may get an empty answer that looks like a gap. Only the simulator's planted bug
    // skips this.
    if !planted("cold-fetch-answers-empty") {
        let has_something_to_send =
            totals.size_bytes > 0 || slots.iter().any(|slot| slot.answer.is_final());
        if !has_something_to_send && is_missing(&slots, Missing::Quota) {
            return Outcome::Answered(None, totals);
        }
        slots.iter_mut().for_each(|slot| slot.fail_if_like_a_gap(totals, limits.version));
    }
    let mut slots = slots.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = slots.by_ref().take(topic.partitions.len());
        let partitions = partitions.map(|slot| slot.finish(request.isolation_level == 1)).collect();
        Topic { name: topic.topic.clone(), id: topic.topic_id, partitions }
    });
    Outcome::Answered(Some(topics.collect()), totals)
}

/// Has the slots of the `changed` partitions read again, and counts them.
fn mark_changed(slots: &mut [Slot], changed: &BTreeSet<PartitionId>) -> usize {
    let has_changed =
        |slot: &&mut Slot| slot.partition.as_ref().is_ok_and(|it| changed.contains(&it.id));
    slots.iter_mut().filter(has_changed).map(|slot| slot.is_current = false).count()
}

fn is_missing(slots: &[Slot], why: Missing) -> bool {
    slots.iter().any(|slot| slot.answer.missing == Some(why))
}

/// How long an answer that is otherwise due waits for records from the bucket, if at all.
fn wait_for_bucket_until(
    slots: &[Slot],
    totals: Totals,
    limits: &FetchLimits,
    deadline: Instant,
) -> Option<Instant> {
    if totals.is_full() || planted("cold-fetch-answers-empty") {
        return None;
    }
    let awaits_a_read = slots.iter().any(Slot::is_awaited);
    if slots.iter().any(Slot::is_urgent) {
        return awaits_a_read.then(|| limits.began + BUCKET_WAIT_BESIDE_OTHERS);
    }
    if totals.size_bytes > 0 {
        return awaits_a_read.then(|| limits.began + BUCKET_WAIT);
    }
    let latest = deadline.max(limits.began + BUCKET_WAIT);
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

/// Fills in every slot's answer as things stand. Each partition that is read is given to `watcher`.
async fn gather(
    server: &KafkaServer,
    limits: &FetchLimits,
    request: &FetchRequest,
    slots: &mut [Slot<'_>],
    watcher: Option<&Arc<Watcher>>,
) -> Totals {
    let is_low_on_memory = server.memory.answers.is_spent();
    let room_bytes =
        if is_low_on_memory { LOW_MEMORY_RESPONSE_BYTES_MAX } else { RESPONSE_BYTES_MAX };
    let room_bytes = room_bytes.min(request.max_bytes.max(0) as usize);
    let [mut size_bytes, mut remote_bytes] = [0; 2];
    let is_throttled = limits
        .bucket_throttled_until
        .is_some_and(|throttled_until| throttled_until > Instant::now());
    for slot in slots {
        let limit = room_bytes
            .saturating_sub(size_bytes)
            .min(slot.asked.partition_max_bytes.max(0) as usize);
        if slot.is_current && (size_bytes == 0 || slot.answer.batches.size_bytes() <= limit) {
            size_bytes += slot.answer.batches.size_bytes();
            continue;
        }
        if let (Ok(partition), Some(watcher)) = (&slot.partition, watcher) {
            partition.state.watch(partition.id, watcher);
        }
        slot.answer = Answer::default();
        let no_remote = match is_throttled {
            true => Some(Missing::Quota),
            false => (remote_bytes >= limits.bucket_bytes).then_some(Missing::Room),
        };
        let room = Room { limit, is_first: size_bytes == 0, no_remote };
        if let Err(error) = slot.read(server, limits.version, request, room).await {
            slot.answer = Answer { error: Some(error), ..Answer::default() };
        }
        slot.is_current = watcher.is_some()
            && slot.partition.is_ok()
            && slot.remote.is_none()
            && slot.answer.missing.is_none();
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
