//! One group, and a classic one's way from generation to generation.
//!
//! Empty → Joining → Syncing → Stable. Any change of members goes back to Joining, which ends in
//! Empty if nobody is left. JoinGroup requests wait only in Joining, and SyncGroup requests only in
//! Syncing. Each of those phases has a deadline, so no request waits for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use bytes::Bytes;
use esker_metadata::catalog::Catalog;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::JoinGroupResponse;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;

use super::consumers::group::ConsumerGroup;
use super::embedded::{self, CONSUMER_PROTOCOL};
use super::members::Members;
use super::responses::{join_error, sync_error};
use crate::step::Context;
use crate::wire::text;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::generation::{Generation, MemberAssignment};
use esker_coordinator_state::require;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Empty,
    Joining,
    Syncing,
    Stable,
}

/// The wait that lets the members of a new group start together, and rebalance once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InitialDelay {
    pub has_new_member: bool,
    ends_by: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Group {
    pub id: String,
    /// While this is set, the group uses the consumer protocol, and its classic fields are empty.
    pub consumers: Option<ConsumerGroup>,
    pub phase: Phase,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub members: Members,
    pub initial_delay: Option<InitialDelay>,
    /// The member id that the replicated state has for each instance id.
    pub recorded_instances: BTreeMap<String, String>,
    pub expiry_check_at: u64,
    /// When the members that have not joined, or have not synced, are removed.
    phase_deadline: Option<u64>,
}

impl Group {
    /// Members carry on as they were, each with a full session to find the new coordinator.
    pub fn resume(id: &str, stored: &Generation, now_ms: u64, expiry_check_at: u64) -> Self {
        let mut members = Members::default();
        for (id, assigned) in &stored.members {
            members.insert_member(id, assigned.clone());
            members.touch(id, now_ms);
        }
        Self {
            id: id.to_owned(),
            phase: if stored.members.is_empty() { Phase::Empty } else { Phase::Stable },
            generation: stored.id,
            protocol_type: stored.protocol_type.clone(),
            protocol: stored.protocol.clone(),
            leader: stored.leader.clone(),
            recorded_instances: instances(stored),
            members,
            expiry_check_at,
            ..Self::default()
        }
    }

    /// Kafka's name for the phase.
    pub fn state(&self) -> &'static str {
        if let Some(consumers) = &self.consumers {
            return consumers.state();
        }
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Joining => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub fn is_empty(&self) -> bool {
        self.phase == Phase::Empty && self.consumers.iter().all(|it| it.member_count() == 0)
    }

    pub fn member_count(&self) -> usize {
        self.consumers.as_ref().map_or(self.members.member_count(), ConsumerGroup::member_count)
    }

    pub fn size_bytes(&self) -> usize {
        self.consumers.as_ref().map_or(self.members.size_bytes(), ConsumerGroup::size_bytes)
    }

    /// The topics that the members subscribe to. Their offsets neither expire nor can be deleted.
    /// `None` means that the members' metadata can't be parsed, so any topic may be in use.
    pub fn topics<'a>(&'a self, catalog: &'a Catalog) -> Option<BTreeSet<&'a str>> {
        let mut topics: BTreeSet<_> =
            self.consumers.iter().flat_map(|it| it.topics(catalog)).collect();
        for assigned in self.members.assignments().values() {
            if self.protocol_type != CONSUMER_PROTOCOL {
                return None;
            }
            for (_, metadata) in &assigned.profile.protocols {
                topics.extend(embedded::topics(&mut &metadata[..])?);
            }
        }
        Some(topics)
    }

    pub fn check_member(
        &self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<(), ResponseError> {
        self.members.identify(id, instance_id)?;
        require(generation == self.generation, ResponseError::IllegalGeneration)
    }

    pub fn next_deadline(&self) -> u64 {
        let of_consumers = self.consumers.as_ref().and_then(ConsumerGroup::next_deadline);
        let others = [self.phase_deadline, self.members.sessions.next(), of_consumers];
        others.into_iter().flatten().fold(self.expiry_check_at, u64::min)
    }

    pub fn tick(&mut self, context: &mut Context) {
        let now_ms = context.now.monotonic_ms;
        while let Some(id) = self.members.sessions.due(now_ms) {
            self.evict(context, &id);
        }
        if self.phase_deadline.is_none_or(|deadline| deadline > now_ms) {
            return;
        }
        self.phase_deadline = None;
        match (self.phase, self.initial_delay) {
            (_, Some(InitialDelay { has_new_member: true, ends_by })) if now_ms < ends_by => {
                self.start_initial_delay(context, ends_by);
            }
            (Phase::Joining, _) => self.end_joining(context),
            _ => take(&mut self.members.unsynced).iter().for_each(|id| self.evict(context, id)),
        }
    }

    /// Removes a member or a pending id, and moves on without it.
    pub fn evict(&mut self, context: &mut Context, id: &str) {
        self.fail_waiting_requests(context, id, ResponseError::UnknownMemberId);
        self.members.pending.remove(id);
        if self.members.remove_member(id).is_some() || self.phase == Phase::Joining {
            self.rebalance(context);
        }
    }

    /// Fails the waiting requests of member `id`, and stops waiting for that member.
    pub fn fail_waiting_requests(&mut self, context: &mut Context, id: &str, error: ResponseError) {
        if let Some((ticket, version)) = self.members.joining.remove(id) {
            context.reply(ticket, join_error(version, id, error));
        }
        if let Some(ticket) = self.members.syncing.remove(id) {
            context.reply(ticket, sync_error(error));
        }
        self.members.unsynced.remove(id);
        self.members.sessions.set(id, None);
    }

    /// Starts a rebalance unless one is under way. Ends the join phase if every member has joined.
    pub fn rebalance(&mut self, context: &mut Context) {
        if self.phase != Phase::Joining {
            for (id, ticket) in take(&mut self.members.syncing) {
                context.reply(ticket, sync_error(ResponseError::RebalanceInProgress));
                self.members.touch(&id, context.now.monotonic_ms);
            }
            self.members.unsynced.clear();
            let deadline = context.after(self.members.rebalance_timeout_ms());
            self.phase_deadline = Some(deadline);
            if self.phase == Phase::Empty && context.limits.initial_rebalance_delay_ms > 0 {
                self.start_initial_delay(context, deadline);
            }
            self.phase = Phase::Joining;
        }
        if self.initial_delay.is_none() && self.members.joining.len() == self.members.member_count()
        {
            self.end_joining(context);
        }
    }

    /// Stores the generation as it stands.
    pub fn store_generation(&mut self, context: &mut Context) {
        let generation = Generation {
            id: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            members: self.members.assignments().clone(),
            settled_wall_ms: context.now.wall_ms,
        };
        self.phase = if generation.members.is_empty() { Phase::Empty } else { Phase::Stable };
        self.recorded_instances = instances(&generation);
        context.record(Change::PutGeneration { group: self.id.clone(), generation });
    }

    fn start_initial_delay(&mut self, context: &Context, ends_by: u64) {
        self.initial_delay = Some(InitialDelay { has_new_member: false, ends_by });
        self.phase_deadline =
            Some(context.after(context.limits.initial_rebalance_delay_ms).min(ends_by));
    }

    fn remove_absent_members(&mut self) {
        // A static member stays in the group until its session ends, whether or not it joins.
        let absent = self.members.assignments().iter().filter(|(id, assigned)| {
            assigned.profile.instance_id.is_none() && !self.members.joining.contains_key(*id)
        });
        for id in absent.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.members.remove_member(&id);
            self.members.sessions.set(&id, None);
        }
    }

    fn end_joining(&mut self, context: &mut Context) {
        self.initial_delay = None;
        self.remove_absent_members();
        let timeout_ms = self.members.rebalance_timeout_ms();
        if self.members.joining.is_empty() && !self.members.assignments().is_empty() {
            // No member has joined, so there is no leader yet. The minimum keeps a timeout of zero
            // from causing a busy loop.
            self.phase_deadline = Some(context.after(timeout_ms.max(1_000)));
            return;
        }
        if !self.members.joining.contains_key(&self.leader) {
            self.leader = self.members.joining.keys().next().cloned().unwrap_or_default();
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.members.elect_protocol().to_owned();
        if self.members.assignments().is_empty() {
            self.phase_deadline = None;
            return self.store_generation(context);
        }
        self.phase = Phase::Syncing;
        self.phase_deadline = Some(context.after(timeout_ms));
        self.members.assign(|_| Bytes::new());
        self.members.unsynced = self.members.assignments().keys().cloned().collect();
        for (id, (ticket, _)) in take(&mut self.members.joining) {
            context.reply(ticket, join_response(self, &id));
            self.members.touch(&id, context.now.monotonic_ms);
        }
    }
}

fn instances(generation: &Generation) -> BTreeMap<String, String> {
    let members = generation.members.iter();
    members
        .filter_map(|(id, assigned)| Some((assigned.profile.instance_id.clone()?, id.clone())))
        .collect()
}

/// The response tells a member its generation. The leader's response also lists the members.
pub(crate) fn join_response(group: &Group, id: &str) -> JoinGroupResponse {
    let member = |(id, assigned): (&String, &MemberAssignment)| {
        JoinGroupResponseMember::default()
            .with_member_id(text(id))
            .with_group_instance_id(assigned.profile.instance_id.as_deref().map(text))
            .with_metadata(assigned.profile.metadata(&group.protocol))
    };
    let members =
        (id == group.leader).then(|| group.members.assignments().iter().map(member).collect());
    JoinGroupResponse::default()
        .with_generation_id(group.generation)
        .with_protocol_type(Some(text(&group.protocol_type)))
        .with_protocol_name(Some(text(&group.protocol)))
        .with_leader(text(&group.leader))
        .with_member_id(text(id))
        .with_members(members.unwrap_or_default())
}
