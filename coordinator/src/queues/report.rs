//! Reports on queues, and the upkeep that is done with each regular report.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use esker_metadata::catalog::{Topic, shard_of};
use esker_types::PartitionId;

use super::active::ActiveQueue;
use super::table::{IsGroup, Queues};
use crate::message::queue::{
    Disposition, Holder, PartitionReport, QueueReport, QueueResponse, QueueResult, Settlement, Span,
};
use crate::step::Context;
use esker_coordinator_state::queue::{QueueEdit, QueuePartition, RecordOutcome, Run, RunState};

/// A queue is in use for this long after a worker has asked.
const USE_MS: i64 = 10_000;
/// How long a queue keeps warning of records that retention deleted, counted from the latest loss.
const LOSS_MS: i64 = 3_600_000;

impl Queues {
    pub(super) fn survey(
        &mut self,
        is_group: IsGroup,
        context: &mut Context,
        shard: usize,
    ) -> QueueResult {
        context.check_catalog()?;
        let catalog = context.catalog;
        for name in catalog.configured_queues().filter(|name| shard_of(name) == shard) {
            self.open(is_group, context, name).ok();
        }
        let (names, mut reports) = (Vec::from_iter(self.leaders.keys().cloned()), Vec::new());
        for name in names {
            let (is_idle, report) = self.update(context, &name, |it| {
                it.follow_topics();
                let report = it.report();
                Ok((it.is_idle(&report), report))
            })?;
            if !is_idle {
                self.active.insert(name);
            }
            reports.push(report);
        }
        let in_use = reports.iter().flat_map(|it| it.partitions.keys().chain(&it.unopened));
        let in_use: BTreeSet<_> = in_use.collect();
        self.extents.retain(|id, _| in_use.contains(id));
        Ok(QueueResponse::Reports(reports))
    }

    /// Reports on each active queue, and for the last time on each that has become idle.
    pub(super) fn survey_active(
        &mut self,
        is_group: IsGroup,
        context: &mut Context,
        learned: &BTreeSet<PartitionId>,
    ) -> QueueResult {
        context.check_catalog()?;
        let mut reports = Vec::new();
        for name in self.active.clone() {
            if !self.leaders.contains_key(&name) {
                let is_configured = !context.catalog.queue_settings(&name).topics.is_empty();
                if !is_configured || self.open(is_group, context, &name).is_err() {
                    self.active.remove(&name);
                    continue;
                }
            }
            let (is_idle, report) = self.update(context, &name, |it| {
                // An extent that was learned for an idle queue can be seconds old, and a partition
                // that is opened at its end would then start too early.
                if it.unopened().iter().all(|id| learned.contains(id)) {
                    it.follow_topics();
                }
                let report = it.report();
                Ok((it.is_idle(&report), report))
            })?;
            if is_idle {
                self.active.remove(&name);
            }
            reports.push(report);
        }
        Ok(QueueResponse::Reports(reports))
    }
}

impl ActiveQueue<'_> {
    pub(super) fn is_in_use(&self) -> bool {
        self.leader.asked_at_ms.is_some_and(|at_ms| self.now_ms < at_ms + USE_MS)
    }

    /// Whether the queue's upkeep can wait. Leases and back-offs have deadlines of their own.
    fn is_idle(&self, report: &QueueReport) -> bool {
        let has_backlog = report.partitions.values().any(|partition| partition.backlog() > 0);
        let may_skip_records = has_backlog && self.settings.age_ms_max.is_some();
        !report.is_in_use
            && !may_skip_records
            && report.unopened.is_empty()
            && self.leader.index.pending_dead_letters.is_empty()
            // Each round makes sure that a webhook's worker runs.
            && self.settings.push_url.is_none()
            // Producers can take a queue past its limit without any worker.
            && self.settings.backlog_max.is_none()
    }

    /// Follows topics that are made, grown, trimmed and deleted.
    pub(super) fn follow_topics(&mut self) {
        let topics =
            self.queue.widths.keys().copied().chain(self.queue.redriven.keys().map(|it| it.topic));
        let deleted: BTreeSet<_> =
            topics.filter(|id| self.catalog.topics.by_id(*id).is_none()).collect();
        for topic in deleted {
            if self.catalog.recoverable.by_id(topic).is_some() {
                self.leader.scheduler.forget(topic);
                self.edit(QueueEdit::SetAside(topic));
            } else {
                self.forget(topic);
            }
        }
        self.unopened().into_iter().for_each(|id| _ = self.open_partition(id));
        self.close_expired();
        self.age_loss_warning();
        if self.settings.breaker_percent.is_none() {
            self.reset_breaker();
        }
    }

    /// Resumes the topics that were recovered, and forgets those that no longer can be. This comes
    /// before anything else, which could open a recovered partition at its end.
    pub(super) fn follow_set_aside(&mut self) {
        let topics = self.queue.set_aside.keys().copied();
        for topic in
            Vec::from_iter(topics.filter(|id| self.catalog.recoverable.by_id(*id).is_none()))
        {
            match self.catalog.topics.by_id(topic) {
                Some(_) => self.edit(QueueEdit::Resume(topic)),
                None => self.edit(QueueEdit::Forget(topic)),
            }
        }
    }

    /// Finishes the records that retention has deleted from the queue's partitions.
    fn close_expired(&mut self) {
        let is_drawn_from = self.drawn_from();
        let expired = self.queue.partitions.iter().filter_map(|(id, queue_partition)| {
            let offsets = queue_partition.start()..self.extents.get(id)?.start;
            let disposition =
                Disposition::Close(is_drawn_from(id).then_some(RecordOutcome::Expired));
            (!offsets.is_empty()).then_some(Settlement {
                partition: *id,
                offsets,
                by: Holder::Anybody,
                disposition,
            })
        });
        expired.collect::<Vec<_>>().iter().for_each(|it| _ = self.settle(it));
    }

    /// Clears the warning of lost records once none has been lost for `LOSS_MS`.
    fn age_loss_warning(&mut self) {
        match self.leader.loss {
            (lost, _) if lost != self.queue.lost => {
                self.leader.loss = (self.queue.lost, self.now_ms)
            }
            (1.., since_ms) if self.now_ms >= since_ms + LOSS_MS => {
                self.leader.loss = (0, self.now_ms);
                self.edit(QueueEdit::ForgetLoss);
            }
            _ => {}
        }
    }

    /// The topics that the queue's settings or its members name.
    fn topics(&self) -> impl Iterator<Item = &Topic> {
        let subscribed = self.queue.members.values().flat_map(|member| &member.topics);
        let names: BTreeSet<_> = subscribed.chain(&self.settings.topics).collect();
        names.into_iter().filter_map(|name| self.catalog.topics.by_name(name).map(|it| &**it))
    }

    fn unopened(&self) -> Vec<PartitionId> {
        let all = self.topics().flat_map(|it| it.partition_ids());
        all.filter(|id| !self.queue.partitions.contains_key(id)).collect()
    }

    /// A topic that was removed from `queue.topics` keeps its position, but does not count as
    /// backlog.
    fn drawn_from(&self) -> impl Fn(&PartitionId) -> bool + use<> {
        let named: BTreeSet<_> = self.topics().map(|topic| topic.id).collect();
        let takes_any = self.settings.topics.is_empty();
        move |id| takes_any || named.contains(&id.topic)
    }

    pub(super) fn report(&self) -> QueueReport {
        let is_drawn_from = self.drawn_from();
        let partitions = self.queue.partitions.iter().filter(|(id, _)| is_drawn_from(id));
        let partitions: BTreeMap<_, _> = partitions
            .map(|(id, queue_partition)| (*id, self.count(*id, queue_partition)))
            .collect();
        let backlog: i64 = partitions.values().map(PartitionReport::backlog).sum();
        let is_missing = |name: &String| self.catalog.topics.by_name(name).is_none();
        // The warnings name no topic, because a principal that may describe the queue may not be
        // allowed to see its topics.
        let warnings = [
            (self.settings.topics.iter().any(is_missing), "one of its topics does not exist"),
            (
                self.settings.is_over_budget(backlog),
                "it is past queue.backlog.max, and holds producers back",
            ),
        ];
        let warnings = warnings.into_iter().filter(|it| it.0).map(|it| it.1.to_owned());
        QueueReport {
            queue: self.name.to_owned(),
            is_paused: self.queue.is_paused,
            is_tripped: self.queue.is_tripped,
            is_in_use: self.is_in_use(),
            members: self.queue.members.len(),
            tally: self.queue.tally.clone(),
            lost: self.queue.lost,
            partitions,
            unopened: self.unopened(),
            redriven: self.queue.redriven.clone(),
            problems: self.leader.problems.values().cloned().chain(warnings).collect(),
        }
    }

    fn count(&self, id: PartitionId, queue_partition: &QueuePartition) -> PartitionReport {
        let end = self.end_of(id);
        let ready = end.map_or(0, |end| (end - queue_partition.next).max(0));
        let (start, next, is_reached) =
            (queue_partition.start(), queue_partition.next, end.is_some());
        let mut report =
            PartitionReport { start, next, is_reached, ready, ..PartitionReport::default() };
        for (first, run) in &queue_partition.runs {
            *match run.state {
                RunState::Leased { .. } => &mut report.leased,
                RunState::Waiting { until_ms, .. } if until_ms <= self.now_ms => &mut report.ready,
                RunState::Waiting { .. } => &mut report.waiting,
                RunState::PendingDeadLetter { .. } => &mut report.pending_dead_letters,
            } += run.end - first;
        }
        report
    }

    pub(super) fn peek(&self, count: i64) -> Vec<Span> {
        let partitions = self.queue.partitions.iter().flat_map(|(id, queue_partition)| {
            let runs = queue_partition.runs.iter().map(|(first, run)| (*id, *first, run.clone()));
            let fresh = self.end_of(*id).map(|end| Run { end, tries: 0, state: RunState::READY });
            self.spans(runs.chain(fresh.map(|run| (*id, queue_partition.next, run))), count)
        });
        partitions.collect()
    }

    pub(super) fn pending_dead_letters(&self, count: i64) -> Vec<Span> {
        let reached = self
            .leader
            .index
            .pending_dead_letters
            .iter()
            .filter(|(id, _)| self.extents.contains_key(id));
        self.spans(
            reached.map(|(id, first)| (*id, *first, self.queue.partitions[id].runs[first].clone())),
            count,
        )
    }

    /// The first `count` offsets of some runs.
    fn spans(
        &self,
        runs: impl Iterator<Item = (PartitionId, i64, Run)>,
        mut count: i64,
    ) -> Vec<Span> {
        let spans = runs.map_while(|(partition, first, Run { end, tries, mut state })| {
            let offsets: Range<i64> = first..end.min(first.saturating_add(count));
            count -= offsets.end - offsets.start;
            if let RunState::Leased { until_ms, .. } | RunState::Waiting { until_ms, .. } =
                &mut state
            {
                *until_ms = (*until_ms - self.now_ms).max(0);
            }
            (!offsets.is_empty()).then_some(Span { partition, offsets, tries, state })
        });
        spans.collect()
    }
}
