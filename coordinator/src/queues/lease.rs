//! Leasing records to the workers that wait, first come first served.

use std::collections::{BTreeMap, BTreeSet};

use esker_host::rig::planted;
use esker_metadata::settings::{LEASE_MS, Start};
use esker_types::{PartitionId, TopicId};

use super::active::ActiveQueue;
use super::leader::Waiter;
use super::settle::{LEASE_EXPIRED, WORKER_GONE};
use crate::message::queue::{QueueResponse, Span, Take};
use crate::message::request::Response;
use crate::step::Ticket;
use esker_coordinator_state::queue::{Pull, QueueEdit, Run, RunState, partitions_of};

/// The most requests that may wait on one queue. Further requests are answered at once.
const WAITERS_MAX: usize = 10_000;

/// The partitions that have records to lease, by topic. No set is empty.
pub(super) type Ready = BTreeMap<TopicId, BTreeSet<PartitionId>>;

impl ActiveQueue<'_> {
    pub(super) fn wait(&mut self, ticket: Ticket, take: &Take) {
        for id in take.offers.keys() {
            self.open_partition(*id);
        }
        let wait_ms = if self.leader.waiters.len() < WAITERS_MAX { take.wait_ms } else { 0 };
        self.leader.asked_at_ms = Some(self.now_ms);
        self.leader.waiters.push_back(Waiter {
            ticket,
            worker: take.worker.clone(),
            offers: take.offers.keys().copied().collect(),
            request: take.request,
            count: take.count,
            lease_ms: self.lease_ms(take.lease_ms),
            until_ms: self.now_ms.saturating_add(wait_ms),
        });
    }

    pub(super) fn lease_ms(&self, asked: Option<i64>) -> i64 {
        asked.unwrap_or(self.settings.lease_ms).clamp(*LEASE_MS.start(), *LEASE_MS.end())
    }

    /// Opens a partition unless it is open. Returns `None` if it can't yet, for example because the
    /// start offset has to be looked up by time.
    pub(super) fn open_partition(&mut self, partition: PartitionId) -> Option<()> {
        if self.queue.partitions.contains_key(&partition) {
            return Some(());
        }
        let is_later =
            self.queue.widths.get(&partition.topic).is_some_and(|it| partition.index >= *it);
        let next = match self.settings.start {
            start if is_later || start == Start::Earliest => self.extents.get(&partition)?.start,
            Start::Latest => self.end_of(partition)?,
            _ => return None,
        };
        self.seek(partition, next).ok()
    }

    pub(super) fn dispatch(&mut self) {
        if self.leader.waiters.is_empty() {
            return;
        }
        let mut ready = Ready::new();
        for id in self.queue.partitions.keys().filter(|id| self.is_ready(**id)) {
            ready.entry(id.topic).or_default().insert(*id);
        }
        // A probe prefers a record that has never been tried, because the retried ones may be a few
        // that would fail anyway.
        let is_fresh = |id: &PartitionId| self.end_of(*id) > Some(self.queue.partitions[id].next);
        if self.queue.is_tripped && ready.values().flatten().any(is_fresh) {
            ready.values_mut().for_each(|partitions| partitions.retain(is_fresh));
            ready.retain(|_, partitions| !partitions.is_empty());
        }
        for waiter in std::mem::take(&mut self.leader.waiters) {
            let mut spans = self.repeat_leases(&waiter);
            if spans.is_empty() {
                spans = self.serve(&waiter, &mut ready);
            }
            match spans.is_empty() && self.now_ms < waiter.until_ms {
                true => self.leader.waiters.push_back(waiter),
                false => self
                    .replies
                    .push((waiter.ticket, Response::Queue(Ok(QueueResponse::Spans(spans))))),
            }
        }
    }

    pub(super) fn next_deadline(&self) -> Option<i64> {
        let (index, waiters) = (&self.leader.index, &self.leader.waiters);
        let partitions = self.queue.partitions.keys().take_while(|_| !waiters.is_empty());
        let retries = partitions.filter_map(|id| Some(index.soonest(*id)?.0));
        let probe = (self.queue.is_tripped && !waiters.is_empty())
            .then_some(self.leader.breaker.probe_at_ms);
        let chances = retries.chain(probe).filter(|at_ms| *at_ms > self.now_ms);
        let session = self.leader.sessions.next().map(|ms| ms as i64);
        let lease = index.leases.first().map(|(until_ms, ..)| *until_ms);
        waiters.iter().map(|it| it.until_ms).chain(chances).chain(session).chain(lease).min()
    }

    /// Renews and returns the leases that an earlier attempt at the waiter's request still holds.
    /// Their time starts again, since the worker may only now learn of them. Committing that edit
    /// also keeps a deposed leader from answering.
    fn repeat_leases(&mut self, waiter: &Waiter) -> Vec<Span> {
        let mut spans = Vec::new();
        if planted("queue-retry-acts-twice") {
            return spans;
        }
        let pull = Some(Pull { request: waiter.request, is_repeated: true });
        for (partition, first) in Vec::from_iter(self.leader.index.leased_to(waiter.request)) {
            let Run { end, tries, state } = self.queue.partitions[&partition].runs[&first].clone();
            let RunState::Leased { worker, until_ms, serial, .. } = state else { continue };
            let left_ms = waiter.lease_ms.max(until_ms - self.now_ms);
            let state =
                |until_ms| RunState::Leased { worker: worker.clone(), until_ms, serial, pull };
            let run = Run { end, tries, state: state(self.now_ms + left_ms) };
            self.edit(QueueEdit::Put { partition, first, run });
            spans.push(Span { partition, offsets: first..end, tries, state: state(left_ms) });
        }
        spans
    }

    fn serve(&mut self, waiter: &Waiter, ready: &mut Ready) -> Vec<Span> {
        let mut spans = Vec::<Span>::new();
        if ready.is_empty() {
            return spans;
        }
        let own_room =
            self.settings.worker_leased_max - self.leader.index.by_worker.get(&waiter.worker);
        let mut room = waiter.count.min(own_room).min(self.breaker_allows());
        while room > 0
            && let Some((topic, share)) = self.choose(waiter, ready, room)
            && let Some(partitions) = ready.get_mut(&topic)
            && let Some(partition) = self
                .leader
                .scheduler
                .next_partition(waiter.offers.range(partitions_of(topic)), partitions)
        {
            let is_suspect = self.is_suspect(partition);
            let span = self.lease(waiter, partition, if is_suspect { 1 } else { share });
            let count = span.as_ref().map_or(0, |it| it.offsets.end - it.offsets.start);
            self.charge(topic, count);
            room = if is_suspect { 0 } else { room - count };
            spans.extend(span);
            if count == 0 || !self.is_ready(partition) {
                partitions.remove(&partition);
                ready.retain(|_, partitions| !partitions.is_empty());
            }
        }
        if !spans.is_empty() {
            self.leader.breaker.probe_at_ms = self.now_ms + self.settings.probe_ms;
        }
        spans.sort_by_key(|span| (span.partition, span.offsets.start));
        spans
    }

    /// Whether the next run has repeatedly lost its lease or its worker. One of its records may be
    /// crashing the workers, so they are leased one at a time, and that record can't use up the
    /// tries of the rest.
    fn is_suspect(&self, partition: PartitionId) -> bool {
        let run = self
            .next_to_lease(partition)
            .and_then(|(first, ..)| self.queue.partitions[&partition].runs.get(&first));
        run.is_some_and(|run| {
            run.tries >= self.settings.tries_max / 2
                && matches!(&run.state, RunState::Waiting { error: Some(it), .. } if [LEASE_EXPIRED, WORKER_GONE].contains(&&**it))
        })
    }

    fn is_ready(&self, partition: PartitionId) -> bool {
        let has_room =
            self.leader.index.by_partition.get(&partition) < self.settings.partition_leased_max;
        has_room && self.extents.contains_key(&partition) && self.next_to_lease(partition).is_some()
    }

    /// The first offset, the end and the tries so far of the records that the partition would lease
    /// next.
    fn next_to_lease(&self, partition: PartitionId) -> Option<(i64, i64, u16)> {
        let queue_partition = self.queue.partitions.get(&partition)?;
        let due =
            self.leader.index.soonest(partition).filter(|(until_ms, _)| *until_ms <= self.now_ms);
        let retry = due.and_then(|(_, first)| {
            queue_partition.runs.get(&first).map(|it| (first, it.end, it.tries))
        });
        // The queue may have switched to `read_committed` since it tried these records.
        let retry = retry.filter(|(first, ..)| self.end_of(partition) > Some(*first));
        let end = self
            .end_of(partition)
            .map(|end| end.min(queue_partition.next.saturating_add(self.room() as i64)));
        let fresh =
            end.filter(|end| queue_partition.next < *end).map(|end| (queue_partition.next, end, 0));
        if self.queue.is_tripped { fresh.or(retry) } else { retry.or(fresh) }
    }

    fn lease(&mut self, waiter: &Waiter, partition: PartitionId, count: i64) -> Option<Span> {
        let room =
            self.settings.partition_leased_max - self.leader.index.by_partition.get(&partition);
        let (first, end, tries) = self.next_to_lease(partition)?;
        let (end, tries) =
            (end.min(first.saturating_add(count.min(room))), tries.saturating_add(1));
        // The clock outlives the queue, so a queue that is created again does not repeat its
        // serials.
        let serial = self.queue.serial.saturating_add(1).max((self.now_ms as u64) << 10);
        let pull = Some(Pull { request: waiter.request, is_repeated: false });
        let state =
            |until_ms| RunState::Leased { worker: waiter.worker.clone(), until_ms, serial, pull };
        let run = Run { end, tries, state: state(self.now_ms + waiter.lease_ms) };
        self.edit(QueueEdit::Put { partition, first, run });
        Some(Span { partition, offsets: first..end, tries, state: state(waiter.lease_ms) })
    }
}
