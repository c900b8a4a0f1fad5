//! Leasing records to the workers that wait, first come first served.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use esker_host::rig::planted;
use esker_segment::{PartitionId, TopicId};

use super::Visit;
use super::ask::{Answer, RequestId, Span, Take};
use super::settle::{DESERTED, LAPSED};
use super::state::{Edit, Pull, Run, State, partitions_of};
use crate::groups::{Response, Ticket};
use crate::settings::{LEASE_MS, Start};

/// Those beyond are answered at once.
const WAITERS_MAX: usize = 10_000;

pub(super) struct Waiter {
    pub ticket: Ticket,
    pub worker: Arc<str>,
    pub offers: BTreeSet<PartitionId>,
    request: RequestId,
    count: i64,
    lease_ms: i64,
    until_ms: i64,
}

/// The partitions that have something to lease, by topic. None is empty.
pub(super) type Ready = BTreeMap<TopicId, BTreeSet<PartitionId>>;

impl Visit<'_> {
    pub(super) fn wait(&mut self, ticket: Ticket, take: &Take) {
        take.offers.keys().for_each(|id| _ = self.open_lane(*id));
        let wait_ms = if self.desk.waiters.len() < WAITERS_MAX { take.wait_ms } else { 0 };
        self.desk.asked_at_ms = Some(self.now_ms);
        self.desk.waiters.push_back(Waiter {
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

    /// Opens it if need be, unless where it starts has to be looked up by time.
    pub(super) fn open_lane(&mut self, partition: PartitionId) -> Option<()> {
        if self.queue.lanes.contains_key(&partition) {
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
        if self.desk.waiters.is_empty() {
            return;
        }
        let mut ready = Ready::new();
        for id in self.queue.lanes.keys().filter(|id| self.is_ready(**id)) {
            ready.entry(id.topic).or_default().insert(*id);
        }
        // A probe is not to be one of a few records that would fail anyway.
        let is_fresh = |id: &PartitionId| self.end_of(*id) > Some(self.queue.lanes[id].next);
        if self.queue.is_tripped && ready.values().flatten().any(is_fresh) {
            ready.values_mut().for_each(|lanes| lanes.retain(is_fresh));
            ready.retain(|_, lanes| !lanes.is_empty());
        }
        for waiter in std::mem::take(&mut self.desk.waiters) {
            let mut spans = self.repeat_leases(&waiter);
            if spans.is_empty() {
                spans = self.serve(&waiter, &mut ready);
            }
            match spans.is_empty() && self.now_ms < waiter.until_ms {
                true => self.desk.waiters.push_back(waiter),
                false => {
                    self.replies.push((waiter.ticket, Response::Queue(Ok(Answer::Spans(spans)))))
                }
            }
        }
    }

    pub(super) fn next_deadline(&self) -> Option<i64> {
        let (index, waiters) = (&self.desk.index, &self.desk.waiters);
        let lanes = self.queue.lanes.keys().take_while(|_| !waiters.is_empty());
        let retries = lanes.filter_map(|id| Some(index.soonest(*id)?.0));
        let probe =
            (self.queue.is_tripped && !waiters.is_empty()).then_some(self.desk.breaker.probe_at_ms);
        let chances = retries.chain(probe).filter(|at_ms| *at_ms > self.now_ms);
        let session = self.desk.sessions.next().map(|ms| ms as i64);
        let lease = index.leases.first().map(|(until_ms, ..)| *until_ms);
        waiters.iter().map(|it| it.until_ms).chain(chances).chain(session).chain(lease).min()
    }

    /// The leases that an earlier attempt at the waiter's request was given, and that still hold.
    /// Their time starts again, since the worker may only now hear of them. That edit also keeps a
    /// deposed leader from answering.
    fn repeat_leases(&mut self, waiter: &Waiter) -> Vec<Span> {
        let mut spans = Vec::new();
        if planted("queue-retry-acts-twice") {
            return spans;
        }
        let pull = Some(Pull { request: waiter.request, is_repeated: true });
        for (partition, first) in Vec::from_iter(self.desk.index.leased_to(waiter.request)) {
            let Run { end, tries, state } = self.queue.lanes[&partition].runs[&first].clone();
            let State::Leased { worker, until_ms, serial, .. } = state else { continue };
            let left_ms = waiter.lease_ms.max(until_ms - self.now_ms);
            let state = |until_ms| State::Leased { worker: worker.clone(), until_ms, serial, pull };
            let run = Run { end, tries, state: state(self.now_ms + left_ms) };
            self.edit(Edit::Put { partition, first, run });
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
            self.settings.worker_leased_max - self.desk.index.by_worker.get(&waiter.worker);
        let mut room = waiter.count.min(own_room).min(self.breaker_allows());
        while room > 0
            && let Some((topic, share)) = self.choose(waiter, ready, room)
            && let Some(lanes) = ready.get_mut(&topic)
            && let Some(partition) =
                self.desk.turns.next_lane(waiter.offers.range(partitions_of(topic)), lanes)
        {
            let is_suspect = self.is_suspect(partition);
            let span = self.lease(waiter, partition, if is_suspect { 1 } else { share });
            let count = span.as_ref().map_or(0, |it| it.offsets.end - it.offsets.start);
            self.charge(topic, count);
            room = if is_suspect { 0 } else { room - count };
            spans.extend(span);
            if count == 0 || !self.is_ready(partition) {
                lanes.remove(&partition);
                ready.retain(|_, lanes| !lanes.is_empty());
            }
        }
        if !spans.is_empty() {
            self.desk.breaker.probe_at_ms = self.now_ms + self.settings.probe_ms;
        }
        spans.sort_by_key(|span| (span.partition, span.offsets.start));
        spans
    }

    /// One of a run that keeps killing its workers may be the cause. They go out singly, so that it
    /// does not use up the tries of the rest.
    fn is_suspect(&self, partition: PartitionId) -> bool {
        let run = self
            .next_up(partition)
            .and_then(|(first, ..)| self.queue.lanes[&partition].runs.get(&first));
        run.is_some_and(|run| {
            run.tries >= self.settings.tries_max / 2
                && matches!(&run.state, State::Waiting { error: Some(it), .. } if [LAPSED, DESERTED].contains(&&**it))
        })
    }

    fn is_ready(&self, partition: PartitionId) -> bool {
        let has_room =
            self.desk.index.by_partition.get(&partition) < self.settings.partition_leased_max;
        has_room && self.extents.contains_key(&partition) && self.next_up(partition).is_some()
    }

    /// The first offset, the end and the tries so far of what the lane would lease next.
    fn next_up(&self, partition: PartitionId) -> Option<(i64, i64, u16)> {
        let lane = self.queue.lanes.get(&partition)?;
        let due =
            self.desk.index.soonest(partition).filter(|(until_ms, _)| *until_ms <= self.now_ms);
        let retry =
            due.and_then(|(_, first)| lane.runs.get(&first).map(|it| (first, it.end, it.tries)));
        // The queue may have turned to committed records since it tried these.
        let retry = retry.filter(|(first, ..)| self.end_of(partition) > Some(*first));
        let end =
            self.end_of(partition).map(|end| end.min(lane.next.saturating_add(self.room() as i64)));
        let fresh = end.filter(|end| lane.next < *end).map(|end| (lane.next, end, 0));
        if self.queue.is_tripped { fresh.or(retry) } else { retry.or(fresh) }
    }

    fn lease(&mut self, waiter: &Waiter, partition: PartitionId, count: i64) -> Option<Span> {
        let room =
            self.settings.partition_leased_max - self.desk.index.by_partition.get(&partition);
        let (first, end, tries) = self.next_up(partition)?;
        let (end, tries) =
            (end.min(first.saturating_add(count.min(room))), tries.saturating_add(1));
        // The clock outlives the queue, so one that is made again does not repeat its serials.
        let serial = self.queue.serial.saturating_add(1).max((self.now_ms as u64) << 10);
        let pull = Some(Pull { request: waiter.request, is_repeated: false });
        let state =
            |until_ms| State::Leased { worker: waiter.worker.clone(), until_ms, serial, pull };
        let run = Run { end, tries, state: state(self.now_ms + waiter.lease_ms) };
        self.edit(Edit::Put { partition, first, run });
        Some(Span { partition, offsets: first..end, tries, state: state(waiter.lease_ms) })
    }
}
