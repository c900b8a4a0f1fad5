//! JoinGroup, versions 0 to 9.

use std::collections::BTreeSet;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::capacity::Capacity;
use super::consumers::convert;
use super::group::{Group, Phase, join_response};
use super::responses::{join_error, new_member_id};
use super::table::Groups;
use crate::limits::NAME_BYTES_MAX;
use crate::step::{Call, Context};
use crate::wire::text;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::generation::{MemberAssignment, MemberProfile};
use esker_coordinator_state::require;

/// A new member that has waited this long has given up, so it should be assigned no partitions.
const NEWCOMER_WAIT_MS_MAX: u64 = 300_000;

/// `None` means that the request waits, or has been answered with the rest of its group.
pub(crate) fn join(
    groups: &mut Groups,
    context: &mut Context,
    call: Call,
    request: &JoinGroupRequest,
) -> Result<Option<JoinGroupResponse>, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    let profile = profile(context, call, request)?;
    if request.member_id.is_empty() {
        let is_queue = context.state.queues.contains_key(request.group_id.as_str());
        require(!is_queue, ResponseError::InconsistentGroupProtocol)?;
        groups.open(context, &request.group_id)?;
    }
    groups.update(context, &request.group_id, |group, context, capacity| {
        match &mut group.consumers {
            Some(consumers) if consumers.member_count() > 0 => {
                return consumers.classic_join(context, capacity, call, request, profile).map(Some);
            }
            Some(_) if !request.member_id.is_empty() => return Err(ResponseError::UnknownMemberId),
            _ => convert::downgrade(group, context),
        }
        let same_type = group.members.assignments().is_empty()
            || group.protocol_type == request.protocol_type.as_str();
        let compatible = same_type && group.members.preferred_protocol(&profile).is_some();
        require(
            compatible && !request.protocol_type.is_empty(),
            ResponseError::InconsistentGroupProtocol,
        )?;
        Join { group, context, capacity, call, protocol_type: &request.protocol_type }
            .run(&request.member_id, profile)
    })
}

fn profile(
    context: &Context,
    call: Call,
    request: &JoinGroupRequest,
) -> Result<MemberProfile, ResponseError> {
    let allowed = context.limits.session_timeout_ms_min..=context.limits.session_timeout_ms_max;
    let session = u64::try_from(request.session_timeout_ms).ok().filter(|ms| allowed.contains(ms));
    let session_timeout_ms = session.ok_or(ResponseError::InvalidSessionTimeout)?;
    let names = request.protocols.iter().map(|protocol| &protocol.name);
    let mut names = names.chain(&request.group_instance_id).chain([&request.protocol_type]);
    require(names.all(|name| name.len() <= NAME_BYTES_MAX), ResponseError::InvalidRequest)?;
    let mut seen = BTreeSet::new();
    let protocols = request.protocols.iter().filter(|protocol| seen.insert(protocol.name.as_str()));
    Ok(MemberProfile {
        instance_id: request.group_instance_id.as_deref().map(str::to_owned),
        client_id: call.client_id.to_owned(),
        client_host: call.client_host.to_owned(),
        session_timeout_ms,
        // Version 0 has no rebalance timeout, which decodes as -1.
        rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().unwrap_or(session_timeout_ms),
        // Copied, so that a few kept bytes do not pin a network buffer.
        protocols: protocols
            .map(|it| (it.name.to_string(), Bytes::copy_from_slice(&it.metadata)))
            .collect(),
    })
}

struct Join<'a, 'context> {
    group: &'a mut Group,
    context: &'a mut Context<'context>,
    capacity: Capacity,
    call: Call<'a>,
    protocol_type: &'a str,
}

type JoinResult = Result<Option<JoinGroupResponse>, ResponseError>;

impl Join<'_, '_> {
    fn run(self, id: &str, profile: MemberProfile) -> JoinResult {
        let members = &self.group.members;
        let instance_id = profile.instance_id.as_deref();
        if instance_id.is_none() && members.pending.contains(id) {
            return self.admit(id, profile);
        }
        if !id.is_empty() {
            let assigned = members.identify(id, instance_id)?.clone();
            return self.rejoin(id, assigned, profile);
        }
        let id = new_member_id(self.call, instance_id);
        if let Some(old_id) = instance_id.and_then(|instance_id| members.holder_of(instance_id)) {
            let (old_id, assigned) = (old_id.clone(), members.identify(old_id, None)?.clone());
            return self.replace(&old_id, assigned, &id, profile);
        }
        require(
            members.member_count() < self.capacity.members,
            ResponseError::GroupMaxSizeReached,
        )?;
        if instance_id.is_some() || self.call.version < 4 {
            return self.admit(&id, profile);
        }
        self.group.members.sessions.set(&id, Some(self.context.after(profile.session_timeout_ms)));
        self.group.members.pending.insert(id.clone());
        Ok(Some(join_error(self.call.version, &id, ResponseError::MemberIdRequired)))
    }

    fn admit(mut self, id: &str, profile: MemberProfile) -> JoinResult {
        self.check_capacity(None, &profile)?;
        if self.group.members.assignments().is_empty() {
            self.group.protocol_type = self.protocol_type.to_owned();
            self.group.leader = id.to_owned();
        }
        if let Some(initial_delay) = &mut self.group.initial_delay {
            initial_delay.has_new_member = true;
        }
        self.record_instance(id, &profile);
        self.group.members.pending.remove(id);
        self.group
            .members
            .insert_member(id, MemberAssignment { profile, assignment: Bytes::new() });
        let give_up_at = self.context.after(NEWCOMER_WAIT_MS_MAX);
        self.wait(id, Some(give_up_at))
    }

    fn rejoin(self, id: &str, assigned: MemberAssignment, profile: MemberProfile) -> JoinResult {
        // A member that rejoins with the same protocols has only lost the response. But the leader
        // of a stable group rejoins to ask for a rebalance, for example when a topic has grown.
        let repeats = match self.group.phase {
            Phase::Syncing => true,
            Phase::Stable => self.group.leader != id,
            Phase::Empty | Phase::Joining => false,
        };
        if repeats && assigned.profile.protocols == profile.protocols {
            self.group.members.touch(id, self.context.now.monotonic_ms);
            return Ok(Some(join_response(self.group, id)));
        }
        self.check_capacity(Some(&assigned), &profile)?;
        let profile = MemberProfile { instance_id: assigned.profile.instance_id, ..profile };
        self.group.fail_waiting_requests(self.context, id, ResponseError::RebalanceInProgress);
        self.group
            .members
            .insert_member(id, MemberAssignment { profile, assignment: assigned.assignment });
        self.wait(id, None)
    }

    /// Replaces a static member that has restarted. Its old member id is fenced, and the other
    /// members need not rebalance.
    fn replace(
        mut self,
        old_id: &str,
        assigned: MemberAssignment,
        id: &str,
        profile: MemberProfile,
    ) -> JoinResult {
        self.check_capacity(Some(&assigned), &profile)?;
        self.record_instance(id, &profile);
        let same_votes = assigned.profile.protocol_names().eq(profile.protocol_names());
        let group = &mut *self.group;
        group.fail_waiting_requests(self.context, old_id, ResponseError::FencedInstanceId);
        group.members.remove_member(old_id);
        group.members.insert_member(id, MemberAssignment { profile, ..assigned });
        let leads = group.leader == old_id;
        if leads {
            group.leader = id.to_owned();
        }
        if group.phase != Phase::Stable
            || !(same_votes || group.members.elect_protocol() == group.protocol)
        {
            return self.wait(id, None);
        }
        group.members.touch(id, self.context.now.monotonic_ms);
        let response = join_response(group, id);
        // The leader must not assign again. Before version 9, the only way to stop it is to say
        // that it is not the leader.
        Ok(Some(match leads {
            true if self.call.version >= 9 => response.with_skip_assignment(true),
            true => response.with_leader(text(old_id)).with_members(Vec::new()),
            false => response,
        }))
    }

    /// Stores a static member's new id. If the replicated state kept the old id, a failover would
    /// fence the running member.
    fn record_instance(&mut self, id: &str, profile: &MemberProfile) {
        let Some(instance_id) = &profile.instance_id else { return };
        let Some(recorded) = self.group.recorded_instances.get_mut(instance_id) else { return };
        self.context.record(Change::ReplaceStaticMember {
            old_id: std::mem::replace(recorded, id.to_owned()),
            new_id: id.to_owned(),
            group: self.group.id.clone(),
            profile: profile.clone(),
        });
    }

    fn check_capacity(
        &self,
        old: Option<&MemberAssignment>,
        new: &MemberProfile,
    ) -> Result<(), ResponseError> {
        let growth = new.size_bytes().saturating_sub(old.map_or(0, |it| it.profile.size_bytes()));
        let members = &self.group.members;
        let fits = members.profile_bytes() + growth <= self.context.limits.group_bytes_max
            && members.size_bytes() + growth <= self.capacity.bytes;
        require(fits, ResponseError::GroupMaxSizeReached)
    }

    fn wait(self, id: &str, give_up_at: Option<u64>) -> JoinResult {
        self.group.members.joining.insert(id.to_owned(), (self.call.ticket, self.call.version));
        self.group.members.sessions.set(id, give_up_at);
        self.group.rebalance(self.context);
        Ok(None)
    }
}
