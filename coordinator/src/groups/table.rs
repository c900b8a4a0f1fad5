//! All the consumer groups of one shard.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;

use super::capacity::Capacity;
use super::consumers::convert;
use super::consumers::group::ConsumerGroup;
use super::expiry;
use super::group::Group;
use crate::deadlines::Deadlines;
use crate::limits::{Limits, NAME_BYTES_MAX};
use crate::step::{Context, Now};
use esker_coordinator_state::generation::Generation;
use esker_coordinator_state::require;
use esker_coordinator_state::shard::CoordinatorState;

/// A group is removed from the table while it is changed, and is then put back. That keeps the
/// totals and the deadlines correct.
#[derive(Debug, Default)]
pub(crate) struct Groups {
    by_id: BTreeMap<String, Box<Group>>,
    deadlines: Deadlines,
    members: usize,
    bytes: usize,
}

impl Groups {
    pub fn resume(state: &CoordinatorState, limits: &Limits, now: Now) -> Self {
        let mut groups = Groups::default();
        let check_at = now.monotonic_ms.saturating_add(limits.expiry_check_interval_ms);
        for (id, record) in &state.groups {
            let mut group = Group::resume(id, &record.generation, now.monotonic_ms, check_at);
            let membership = record.membership.as_ref();
            group.consumers = membership.map(|it| ConsumerGroup::resume(id, it, now.monotonic_ms));
            groups.insert(group);
        }
        groups
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.deadlines.next()
    }

    pub fn tick(&mut self, context: &mut Context) {
        let now = context.now;
        while let Some(mut group) =
            self.deadlines.due(now.monotonic_ms).and_then(|id| self.take(&id))
        {
            if let Some(consumers) = &mut group.consumers {
                consumers.tick(context);
            }
            convert::downgrade_if_all_classic(&mut group, context);
            group.tick(context);
            if group.expiry_check_at <= now.monotonic_ms {
                group.expiry_check_at =
                    context.after(context.limits.expiry_check_interval_ms.max(1));
                expiry::expire(&group, context);
            }
            self.put_back(context, group);
        }
    }

    pub fn get(&self, id: &str) -> Option<&Group> {
        self.by_id.get(id).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.by_id.values().map(Box::as_ref)
    }

    /// Creates the group if it does not exist, for the call of `update` that follows.
    pub fn open(&mut self, context: &Context, id: &str) -> Result<(), ResponseError> {
        if !self.by_id.contains_key(id) {
            require(id.len() <= NAME_BYTES_MAX, ResponseError::InvalidGroupId)?;
            require(!context.state.queues.contains_key(id), ResponseError::GroupIdNotFound)?;
            let has_room = self.by_id.len() < context.limits.shard_groups_max;
            require(has_room, ResponseError::PolicyViolation)?;
            let check_at = context.after(context.limits.expiry_check_interval_ms);
            self.insert(Group::resume(
                id,
                &Generation::default(),
                context.now.monotonic_ms,
                check_at,
            ));
        }
        Ok(())
    }

    /// Runs `act` on a group. A group that does not exist has no members, so the error for it is
    /// UNKNOWN_MEMBER_ID.
    pub fn update<T>(
        &mut self,
        context: &mut Context,
        id: &str,
        act: impl FnOnce(&mut Group, &mut Context, Capacity) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        let mut group = self.take(id).ok_or(ResponseError::UnknownMemberId)?;
        let members = context.limits.shard_members_max.saturating_sub(self.members);
        let capacity = Capacity {
            members: members.min(context.limits.group_members_max),
            bytes: context.limits.shard_bytes_max.saturating_sub(self.bytes),
        };
        let result = act(&mut group, context, capacity);
        convert::downgrade_if_all_classic(&mut group, context);
        self.put_back(context, group);
        result
    }

    fn take(&mut self, id: &str) -> Option<Box<Group>> {
        let group = self.by_id.remove(id)?;
        self.members -= group.member_count();
        self.bytes -= group.size_bytes();
        Some(group)
    }

    /// A group that has no members and no stored state is dropped.
    fn put_back(&mut self, context: &Context, group: Box<Group>) {
        let vacant = group.is_empty() && group.member_count() == 0;
        if vacant && !context.state.groups.contains_key(&group.id) {
            self.deadlines.set(&group.id, None);
        } else {
            self.insert(group);
        }
    }

    fn insert(&mut self, group: impl Into<Box<Group>>) {
        let group = group.into();
        self.members += group.member_count();
        self.bytes += group.size_bytes();
        self.deadlines.set(&group.id, Some(group.next_deadline()));
        self.by_id.insert(group.id.clone(), group);
    }
}
