//! All the queues of one shard, and the routing of requests to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use esker_metadata::catalog::Catalog;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;

use super::active::ActiveQueue;
use super::leader::LeaderState;
use crate::deadlines::Deadlines;
use crate::limits::NAME_BYTES_MAX;
use crate::message::queue::{
    Extent, Extents, Once, QueueOperation, QueueRequest, QueueResponse, Take, When,
};
use crate::message::request::Response;
use crate::step::{Context, Now, Ticket};
use esker_coordinator_state::change::Change;
use esker_coordinator_state::queue_answers::Source;
use esker_coordinator_state::require;
use esker_coordinator_state::shard::CoordinatorState;

const CATALOG_WAIT_MS: u64 = 100;

/// Says whether a consumer group has the name. A queue can't then take that name.
pub(crate) type IsGroup<'a> = &'a dyn Fn(&str) -> bool;

#[derive(Debug, Default)]
pub(crate) struct Queues {
    pub(super) leaders: BTreeMap<String, LeaderState>,
    pub(super) extents: Extents,
    /// The queues that have workers waiting.
    pub(super) with_waiters: BTreeSet<String>,
    /// The queues that were not idle at their last survey, or have changed or been used since.
    pub(super) active: BTreeSet<String>,
    pub(super) deadlines: Deadlines,
    /// When each table of remembered answers begins its next generation, in monotonic time.
    pub(super) rotations: BTreeMap<Source, u64>,
    /// Adding this to monotonic time gives the queues' clock. That clock starts from the wall
    /// clock, but never behind the last leader's, and it does not jump.
    pub(super) clock_base_ms: i64,
    /// The sum of the sizes of all queues.
    pub(super) size: usize,
}

impl Queues {
    pub fn resume(state: &CoordinatorState, catalog: &Catalog, now: Now) -> Queues {
        let clock_ms = now.expiry_ms.max(state.queue_clock_ms).max(0);
        let mut queues =
            Queues { clock_base_ms: clock_ms - now.monotonic_ms as i64, ..Queues::default() };
        queues.rotations = Self::first_rotations(state, now.monotonic_ms);
        for (name, queue) in &state.queues {
            let mut leader = LeaderState::default();
            for (id, queue_partition) in &queue.partitions {
                queue_partition
                    .runs
                    .iter()
                    .for_each(|(first, run)| leader.index.update(*id, *first, run, true));
            }
            let until_ms = clock_ms + catalog.queue_settings(name).session_timeout_ms;
            for (id, member) in &queue.members {
                leader.subscriptions += 1 + member.topics.len();
                leader.sessions.set(id, Some(until_ms as u64));
            }
            queues.size += leader.size(queue);
            queues.leaders.insert(name.clone(), leader);
            queues.deadlines.set(name, Some(now.monotonic_ms));
        }
        queues
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.rotations.values().copied().chain(self.deadlines.next()).min()
    }

    pub fn tick(&mut self, context: &mut Context) {
        self.expire_answers(context);
        while let Some(name) = self.deadlines.due(context.now.monotonic_ms) {
            if self.update(context, &name, |_| Ok(())).is_err() {
                self.deadlines.set(&name, Some(context.now.monotonic_ms + CATALOG_WAIT_MS));
            }
        }
    }

    /// Returns `None` when a worker's request is left waiting.
    pub fn handle(
        &mut self,
        is_group: IsGroup,
        context: &mut Context,
        ticket: Ticket,
        request: &QueueRequest,
    ) -> Result<Option<QueueResponse>, ResponseError> {
        match request {
            QueueRequest::Of(name, operation) => {
                self.run(is_group, context, ticket, name, operation)
            }
            QueueRequest::Once(once, name, operation) => {
                self.run_once(is_group, context, ticket, once, name, operation)
            }
            QueueRequest::Recall(once) => {
                Ok(Some(QueueResponse::Recalled(Self::recall(context.state, *once).is_some())))
            }
            QueueRequest::Learn(news) => {
                self.learn_extents(context, news)?;
                Ok(Some(QueueResponse::Done))
            }
            QueueRequest::Survey(shard) => {
                self.survey(is_group, context, (*shard).into()).map(Some)
            }
            QueueRequest::SurveyActive(learned) => {
                self.survey_active(is_group, context, learned).map(Some)
            }
            QueueRequest::List => {
                Ok(Some(QueueResponse::Names(self.leaders.keys().cloned().collect())))
            }
        }
    }

    /// Stores the extents, and serves the waiting workers of the queues that read those partitions.
    fn learn_extents(
        &mut self,
        context: &mut Context,
        news: &[(PartitionId, Option<Extent>)],
    ) -> Result<(), ResponseError> {
        for &(id, extent) in news {
            match extent {
                Some(extent) => self.extents.insert(id, extent),
                None => self.extents.remove(&id),
            };
        }
        let has_update = |name: &&String| {
            context
                .state
                .queues
                .get(*name)
                .is_some_and(|it| news.iter().any(|(id, _)| it.partitions.contains_key(id)))
        };
        for name in Vec::from_iter(self.with_waiters.iter().filter(has_update).cloned()) {
            self.update(context, &name, |_| Ok(()))?;
        }
        Ok(())
    }

    /// Runs an operation and remembers its answer, or repeats the answer that it has had before.
    fn run_once(
        &mut self,
        is_group: IsGroup,
        context: &mut Context,
        ticket: Ticket,
        once: &Once,
        name: &str,
        operation: &QueueOperation,
    ) -> Result<Option<QueueResponse>, ResponseError> {
        if let Some(answer) = Self::recall(context.state, *once) {
            return Ok(Some(answer));
        }
        let has_room = Self::has_room_for_answer(context, once.source);
        require(has_room, ResponseError::ThrottlingQuotaExceeded)?;
        let changes_before = context.step.changes.len();
        let answer = self.run(is_group, context, ticket, name, operation)?;
        // A worker's request that has changed nothing can safely run again. An operator's
        // can't: a purge of an empty queue would later find records to drop.
        let has_acted = context.step.changes.len() > changes_before;
        if let Some(answer) = &answer
            && (has_acted || once.source == Source::Operator)
        {
            self.remember(context, *once, answer);
        }
        Ok(answer)
    }

    fn run(
        &mut self,
        is_group: IsGroup,
        context: &mut Context,
        ticket: Ticket,
        name: &str,
        operation: &QueueOperation,
    ) -> Result<Option<QueueResponse>, ResponseError> {
        if let QueueOperation::Take(Take { offers: extents, .. })
        | QueueOperation::Describe(extents) = operation
        {
            extents.iter().for_each(|(id, extent)| self.merge_extent(*id, *extent));
        }
        context.check_catalog()?;
        let is_configured = || !context.catalog.queue_settings(name).topics.is_empty();
        let creates_queue =
            matches!(operation, QueueOperation::Seek { when: When::Always | When::Vacant, .. });
        if !self.leaders.contains_key(name) && (creates_queue || is_configured()) {
            self.open(is_group, context, name)?;
        }
        match operation {
            QueueOperation::Delete => {
                self.delete(context, name).map(|()| Some(QueueResponse::Done))
            }
            QueueOperation::Take(take) => self.update(context, name, |it| {
                it.wait(ticket, take);
                Ok(None)
            }),
            operation => self.update(context, name, |it| it.run(operation).map(Some)),
        }
    }

    pub fn delete(&mut self, context: &mut Context, name: &str) -> Result<(), ResponseError> {
        let queue = context.state.queues.get(name).ok_or(ResponseError::GroupIdNotFound)?;
        require(queue.members.is_empty(), ResponseError::NonEmptyGroup)?;
        let leader = self.leaders.remove(name).unwrap_or_default();
        self.size -= leader.size(queue);
        self.with_waiters.remove(name);
        // A queue whose settings name its topics is created again by the next survey.
        match context.catalog.queue_settings(name).topics.is_empty() {
            true => self.active.remove(name),
            false => self.active.insert(name.to_owned()),
        };
        self.deadlines.set(name, None);
        for waiter in leader.waiters {
            context.reply(waiter.ticket, Response::Queue(Err(ResponseError::GroupIdNotFound)));
        }
        context.record(Change::DeleteGroup { group: name.to_owned() });
        Ok(())
    }

    /// Has every queue forget the partition's offsets from `end` on.
    pub fn rewind(
        &mut self,
        context: &mut Context,
        partition: PartitionId,
        end: i64,
    ) -> Result<(), ResponseError> {
        self.extents.remove(&partition);
        for name in Vec::from_iter(self.leaders.keys().cloned()) {
            self.update(context, &name, |it| it.rewind(partition, end))?;
        }
        Ok(())
    }

    /// Keeps the higher of each offset, because a requester's extent may be older than the known
    /// one.
    fn merge_extent(&mut self, id: PartitionId, Extent { start, stable, end }: Extent) {
        let known = self.extents.entry(id).or_default();
        *known = Extent {
            start: start.max(known.start),
            stable: stable.max(known.stable),
            end: end.max(known.end),
        };
    }

    /// Creates the queue unless it exists. A queue can't have the name of a consumer group.
    pub(super) fn open(
        &mut self,
        is_group: IsGroup,
        context: &mut Context,
        name: &str,
    ) -> Result<(), ResponseError> {
        if !self.leaders.contains_key(name) {
            require((1..=NAME_BYTES_MAX).contains(&name.len()), ResponseError::InvalidGroupId)?;
            require(!is_group(name), ResponseError::GroupIdNotFound)?;
            require(
                self.leaders.len() < context.limits.shard_groups_max,
                ResponseError::PolicyViolation,
            )?;
            self.leaders.insert(name.to_owned(), LeaderState::default());
            context.record(Change::Queue {
                queue: name.to_owned(),
                clock_ms: 0,
                catalog_version: 0,
                edits: Vec::new(),
            });
        }
        Ok(())
    }

    /// Expires overdue members and leases, runs `act`, and then serves the waiting workers.
    pub(super) fn update<T>(
        &mut self,
        context: &mut Context,
        name: &str,
        act: impl FnOnce(&mut ActiveQueue) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        // A node that has just started may not know the settings yet, and the defaults drop records.
        context.check_catalog()?;
        let found = self.leaders.get_mut(name).zip(context.state.queues.get_mut(name));
        let (leader, queue) = found.ok_or(ResponseError::GroupIdNotFound)?;
        let catalog = context.catalog;
        if leader.settings.0 != Some(catalog.version) {
            leader.settings = (Some(catalog.version), Arc::new(catalog.queue_settings(name)));
        }
        self.size -= leader.size(queue);
        let now_ms = self.clock_base_ms + context.now.monotonic_ms as i64;
        let size_max = context.limits.shard_queue_size_max.saturating_sub(self.size);
        let mut queue_view = ActiveQueue {
            name,
            settings: leader.settings.1.clone(),
            leader,
            queue,
            extents: &self.extents,
            catalog,
            now_ms,
            size_max: size_max.min(context.limits.queue_size_max),
            members_max: context.limits.group_members_max,
            edits: Vec::new(),
            replies: &mut context.step.replies,
        };
        queue_view.follow_set_aside();
        queue_view.expire_members();
        queue_view.expire_leases();
        let outcome = act(&mut queue_view);
        queue_view.dispatch();
        let deadline_ms =
            queue_view.next_deadline().map(|at| at.max(now_ms + 1) - self.clock_base_ms);
        let is_active = queue_view.is_in_use() || !queue_view.edits.is_empty();
        let ActiveQueue { leader, queue, edits, .. } = queue_view;
        if is_active && !self.active.contains(name) {
            self.active.insert(name.to_owned());
        }
        self.size += leader.size(queue);
        self.deadlines.set(name, deadline_ms.map(|ms| ms as u64));
        match leader.waiters.is_empty() {
            true => self.with_waiters.remove(name),
            false => self.with_waiters.insert(name.to_owned()),
        };
        if !edits.is_empty() {
            // The edits have already been applied to the leader's state, so `Context::record` is
            // not used.
            context.state.queue_clock_ms = now_ms;
            let catalog_version = catalog.version;
            context.state.catalog_version = context.state.catalog_version.max(catalog_version);
            context.step.changes.push(Change::Queue {
                queue: name.to_owned(),
                clock_ms: now_ms,
                catalog_version,
                edits,
            });
        }
        outcome
    }
}
