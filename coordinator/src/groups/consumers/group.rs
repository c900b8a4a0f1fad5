//! One group of the consumer protocol: its members, their sessions and their reconciliation.

use std::collections::BTreeMap;

use esker_host::rig::planted;
use esker_metadata::catalog::Catalog;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;

use super::target_assignment::TargetAssignment;
use crate::deadlines::Deadlines;
use crate::groups::capacity::Capacity;
use crate::groups::name_counts::NameCounts;
use crate::step::Context;
use crate::topics::ReadableTopics;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::consumer::{Consumer, Membership, Partitions, STATIC_LEAVE_EPOCH};
use esker_coordinator_state::require;

/// The most patterns in a group. Each is matched against every topic whenever the targets are
/// computed.
const PATTERNS_MAX: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct ConsumerGroup {
    pub group: String,
    /// The group epoch. It rises with each target assignment that differs from the last.
    pub epoch: i32,
    pub members: BTreeMap<String, Consumer>,
    pub target_assignment: TargetAssignment,
    /// Member ids by instance id.
    pub instances: BTreeMap<String, String>,
    /// The partitions that some member is assigned, or has yet to revoke.
    pub held: Partitions,
    pub patterns: NameCounts,
    pub classic_protocols: NameCounts,
    pub classic_members: usize,
    pub member_bytes: usize,
    pub sessions: Deadlines,
    /// When each member must have revoked, joined or synced, as it was told to.
    pub rebalance_deadlines: Deadlines,
}

/// What a member's request says about the member.
pub(super) struct MemberUpdate<'a> {
    pub id: &'a str,
    /// The member's id until now. It differs from `id` when a static member has restarted.
    pub former_id: &'a str,
    pub consumer: Consumer,
    /// The partitions that the member says it owns, or `None` if the request omits them.
    pub owned: Option<Partitions>,
}

impl ConsumerGroup {
    /// Members carry on as they were, each with a full session to find the new coordinator.
    pub fn resume(group: &str, stored: &Membership, now_ms: u64) -> Self {
        let (group, epoch, target_assignment) =
            (group.to_owned(), stored.epoch, TargetAssignment::as_held(&stored.members));
        let mut consumers = Self { group, epoch, target_assignment, ..Self::default() };
        for (id, consumer) in &stored.members {
            consumers.insert_member(id, consumer.clone());
            if !planted("sessions-not-resumed") {
                consumers.touch(id, now_ms);
            }
            if !consumer.revoking.is_empty() {
                consumers.start_rebalance_timer(id, now_ms);
            }
        }
        consumers
    }

    pub fn member_count(&self) -> usize {
        self.members.len()
    }

    pub fn size_bytes(&self) -> usize {
        self.member_bytes + self.target_assignment.size_bytes()
    }

    /// Kafka's name for the group's state.
    pub fn state(&self) -> &'static str {
        if self.members.is_empty() {
            "Empty"
        } else if self.target_assignment.is_outdated {
            "Assigning"
        } else if self.members.keys().all(|id| self.is_reconciled(id)) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    /// The names of the topics that the members read.
    pub fn topics<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = &'a str> {
        let named = self.members.values().flat_map(|it| &it.subscription.topics);
        let matched =
            self.target_assignment.partitions().filter_map(|id| catalog.readable_by_id(id.topic));
        named.chain(matched.map(|topic| &topic.name)).map(String::as_str)
    }

    pub fn holder_of(&self, instance_id: &str) -> Option<&String> {
        self.instances.get(instance_id)
    }

    pub fn identify(
        &self,
        id: &str,
        instance_id: Option<&str>,
    ) -> Result<&Consumer, ResponseError> {
        if let Some(instance_id) = instance_id {
            let holder = self.holder_of(instance_id).ok_or(ResponseError::UnknownMemberId)?;
            require(holder == id, ResponseError::FencedInstanceId)?;
        }
        self.members.get(id).ok_or(ResponseError::UnknownMemberId)
    }

    /// If a member is told to revoke more partitions just as it has revoked some, it stays in its
    /// epoch. The revoked partitions may have a new owner by then, so the epoch alone does not
    /// fence the member's commits.
    pub fn check_commit(
        &self,
        member: &Consumer,
        epoch: i32,
        partitions: &[PartitionId],
    ) -> Result<(), ResponseError> {
        if !member.revoking.is_empty() {
            let is_anothers = |id: &PartitionId| {
                !member.holds(*id)
                    && (self.held.contains(id) || self.target_assignment.contains(*id))
            };
            require(!partitions.iter().any(is_anothers), member.stale_error())?;
        }
        member.check_commit(epoch, partitions.iter().copied())
    }

    pub fn next_deadline(&self) -> Option<u64> {
        [self.sessions.next(), self.rebalance_deadlines.next()].into_iter().flatten().min()
    }

    pub fn tick(&mut self, context: &mut Context) {
        let now_ms = context.now.monotonic_ms;
        while let Some(id) =
            self.sessions.due(now_ms).or_else(|| self.rebalance_deadlines.due(now_ms))
        {
            self.evict(context, &id);
        }
    }

    pub fn evict(&mut self, context: &mut Context, id: &str) {
        self.forget(context, id);
        self.target_assignment.drop_member(id);
    }

    /// The update for a member that joins. It may be new, already known, or a static member that
    /// has restarted.
    pub(super) fn update_for_join<'a>(
        &self,
        id: &'a str,
        former_id: Option<&'a str>,
    ) -> Result<MemberUpdate<'a>, ResponseError> {
        let former_id = former_id.unwrap_or(id);
        let mut consumer = self.members.get(former_id).cloned().unwrap_or_default();
        if former_id != id {
            require(!self.members.contains_key(id), ResponseError::FencedInstanceId)?;
        }
        if former_id != id || consumer.epoch == STATIC_LEAVE_EPOCH {
            consumer.epoch = 0;
            consumer.previous_epoch = 0;
        }
        Ok(MemberUpdate { id, former_id, consumer, owned: Some(Partitions::new()) })
    }

    /// Applies an update, and moves its member towards its target. Returns whether the member's
    /// assignment has changed.
    pub(super) fn apply_update(
        &mut self,
        context: &mut Context,
        capacity: Capacity,
        member_update: MemberUpdate,
    ) -> Result<bool, ResponseError> {
        let MemberUpdate { id, former_id, mut consumer, owned } = member_update;
        let before = self.members.get(former_id).cloned();
        self.check_capacity(context, capacity, before.as_ref(), &consumer)?;
        if former_id != id {
            self.forget(context, former_id);
            self.target_assignment.rename(former_id, id);
        }
        self.target_assignment.is_outdated |=
            before.as_ref().is_none_or(|it| !it.asks_the_same(&consumer));
        self.insert_member(id, consumer.clone());
        let revised = self.revise_targets(context, capacity);
        self.remove_member(id);
        if before.is_none() {
            revised?;
        }
        consumer.reconcile(
            self.epoch,
            self.target_assignment.target(id),
            owned.as_ref(),
            &self.held,
        );
        let before = before.unwrap_or_default();
        let has_moved = !before.assigned.keys().eq(consumer.assigned.keys());
        let (was_revoking, is_revoking) = (&before.revoking, &consumer.revoking);
        let (revocation_changed, must_revoke) =
            (was_revoking != is_revoking, !is_revoking.is_empty());
        match former_id != id || before != consumer {
            true => self.store(context, id, consumer),
            false => self.insert_member(id, consumer),
        }
        self.touch(id, context.now.monotonic_ms);
        if revocation_changed || !must_revoke {
            self.rebalance_deadlines.set(id, None);
        }
        if must_revoke {
            self.start_rebalance_timer(id, context.now.monotonic_ms);
        }
        revised.map(|()| has_moved)
    }

    pub(super) fn check_capacity(
        &self,
        context: &Context,
        capacity: Capacity,
        old: Option<&Consumer>,
        new: &Consumer,
    ) -> Result<(), ResponseError> {
        let growth = new.size_bytes().saturating_sub(old.map_or(0, Consumer::size_bytes));
        let has_member_room = old.is_some() || self.members.len() < capacity.members;
        let fits = growth == 0
            || self.member_bytes + growth <= context.limits.group_bytes_max
                && self.size_bytes() + growth <= capacity.bytes;
        let mut pattern = new.subscription.pattern.iter();
        let has_pattern = pattern.all(|it| self.patterns.count(it) > 0)
            || self.patterns.distinct() < PATTERNS_MAX;
        require(has_member_room && fits && has_pattern, ResponseError::GroupMaxSizeReached)
    }

    /// Computes a new target assignment, if one is due.
    pub(super) fn revise_targets(
        &mut self,
        context: &mut Context,
        capacity: Capacity,
    ) -> Result<(), ResponseError> {
        if !self.target_assignment.is_due(context) {
            return Ok(());
        }
        let capacity_bytes = capacity.bytes.saturating_sub(self.member_bytes);
        if self.target_assignment.revise(context, &self.members, capacity_bytes)? {
            self.epoch = self.epoch.saturating_add(1);
            let (group, catalog_version) = (self.group.clone(), context.catalog.version);
            context.record(Change::SetGroupEpoch { group, epoch: self.epoch, catalog_version });
        }
        Ok(())
    }

    /// Whether a member is assigned exactly its target.
    pub(super) fn is_reconciled(&self, id: &str) -> bool {
        // A member that is in the group epoch is assigned only partitions of its target, so
        // comparing the counts is enough.
        self.members.get(id).is_some_and(|member| {
            member.epoch == self.epoch
                && member.assigned.len() == self.target_assignment.target(id).len()
        })
    }

    pub(super) fn touch(&mut self, id: &str, now_ms: u64) {
        let timeout_ms = self.members.get(id).map(|it| it.profile.session_timeout_ms);
        self.sessions.set(id, timeout_ms.map(|ms| now_ms.saturating_add(ms)));
    }

    /// Starts a member's rebalance timeout, unless that is running.
    pub(super) fn start_rebalance_timer(&mut self, id: &str, now_ms: u64) {
        let timeout_ms = self.members.get(id).map(|it| it.profile.rebalance_timeout_ms);
        let deadline =
            self.rebalance_deadlines.get(id).or(timeout_ms.map(|ms| now_ms.saturating_add(ms)));
        self.rebalance_deadlines.set(id, deadline);
    }

    pub(super) fn store(&mut self, context: &mut Context, id: &str, consumer: Consumer) {
        self.insert_member(id, consumer.clone());
        let (group, id) = (self.group.clone(), id.to_owned());
        context.record(Change::PutConsumer { group, id, consumer: Box::new(consumer) });
    }

    pub(super) fn forget(&mut self, context: &mut Context, id: &str) {
        self.remove_member(id);
        self.sessions.set(id, None);
        self.rebalance_deadlines.set(id, None);
        let (group, id) = (self.group.clone(), id.to_owned());
        context.record(Change::DropConsumer { group, id, wall_ms: context.now.wall_ms });
    }

    pub(super) fn insert_member(&mut self, id: &str, consumer: Consumer) {
        self.remove_member(id);
        self.instances.extend(consumer.profile.instance_id.clone().map(|it| (it, id.to_owned())));
        self.held.extend(consumer.holdings());
        self.patterns.add(consumer.subscription.pattern.as_deref());
        self.classic_protocols.add(consumer.profile.protocol_names());
        self.classic_members += usize::from(consumer.is_classic());
        self.member_bytes += consumer.size_bytes();
        self.members.insert(id.to_owned(), consumer);
    }

    pub(super) fn remove_member(&mut self, id: &str) {
        let Some(consumer) = self.members.remove(id) else { return };
        if let Some(instance_id) = &consumer.profile.instance_id {
            self.instances.remove(instance_id);
        }
        consumer.holdings().for_each(|partition| _ = self.held.remove(partition));
        self.patterns.subtract(consumer.subscription.pattern.as_deref());
        self.classic_protocols.subtract(consumer.profile.protocol_names());
        self.classic_members -= usize::from(consumer.is_classic());
        self.member_bytes -= consumer.size_bytes();
    }
}
