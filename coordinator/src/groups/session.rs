//! SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest,
    SyncGroupResponse,
};

use super::capacity::Capacity;
use super::group::{Group, Phase};
use super::table::Groups;
use crate::step::{Call, Context};
use crate::wire::{code, text};
use esker_coordinator_state::require;

/// `None` means that the request waits, or has been answered with the rest of its group.
pub(crate) fn sync(
    groups: &mut Groups,
    context: &mut Context,
    call: Call,
    request: &SyncGroupRequest,
) -> Result<Option<SyncGroupResponse>, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    groups.update(context, &request.group_id, |group, context, capacity| {
        if let Some(consumers) = &mut group.consumers {
            return consumers.classic_sync(context, request).map(Some);
        }
        let id = request.member_id.as_str();
        group.check_member(id, request.group_instance_id.as_deref(), request.generation_id)?;
        let agrees = request.protocol_type.as_deref().is_none_or(|it| it == group.protocol_type)
            && request.protocol_name.as_deref().is_none_or(|it| it == group.protocol);
        require(agrees, ResponseError::InconsistentGroupProtocol)?;
        require(group.phase != Phase::Joining, ResponseError::RebalanceInProgress)?;
        group.fail_waiting_requests(context, id, ResponseError::RebalanceInProgress);
        if group.phase == Phase::Stable {
            return Ok(Some(sync_response(group, context, id)));
        }
        group.members.syncing.insert(id.to_owned(), call.ticket);
        if id == group.leader {
            assign(group, context, capacity, request);
        }
        Ok(None)
    })
}

fn assign(
    group: &mut Group,
    context: &mut Context,
    capacity: Capacity,
    request: &SyncGroupRequest,
) {
    let size_bytes: usize = request.assignments.iter().map(|it| it.assignment.len()).sum();
    if size_bytes > context.limits.group_bytes_max
        || size_bytes + group.members.size_bytes() > capacity.bytes
    {
        let leader = group.leader.clone();
        group.fail_waiting_requests(context, &leader, ResponseError::GroupMaxSizeReached);
        return group.evict(context, &leader);
    }
    let given: BTreeMap<&str, &[u8]> =
        request.assignments.iter().map(|it| (it.member_id.as_str(), &it.assignment[..])).collect();
    group.members.assign(|id| Bytes::copy_from_slice(given.get(id).copied().unwrap_or_default()));
    group.store_generation(context);
    for (id, ticket) in std::mem::take(&mut group.members.syncing) {
        let response = sync_response(group, context, &id);
        context.reply(ticket, response);
    }
}

fn sync_response(group: &mut Group, context: &Context, id: &str) -> SyncGroupResponse {
    group.members.touch(id, context.now.monotonic_ms);
    let assignment =
        group.members.assignments().get(id).map(|assigned| assigned.assignment.clone());
    SyncGroupResponse::default()
        .with_protocol_type(Some(text(&group.protocol_type)))
        .with_protocol_name(Some(text(&group.protocol)))
        .with_assignment(assignment.unwrap_or_default())
}

pub(crate) fn heartbeat(
    groups: &mut Groups,
    context: &mut Context,
    request: &HeartbeatRequest,
) -> Result<HeartbeatResponse, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    groups.update(context, &request.group_id, |group, context, capacity| {
        if let Some(consumers) = &mut group.consumers {
            return consumers.classic_heartbeat(context, capacity, request);
        }
        let id = request.member_id.as_str();
        group.check_member(id, request.group_instance_id.as_deref(), request.generation_id)?;
        group.members.touch(id, context.now.monotonic_ms);
        require(group.phase != Phase::Joining, ResponseError::RebalanceInProgress)
    })?;
    Ok(HeartbeatResponse::default())
}

pub(crate) fn leave(
    groups: &mut Groups,
    context: &mut Context,
    version: i16,
    request: &LeaveGroupRequest,
) -> Result<LeaveGroupResponse, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    let mut leave = |id: &str, instance_id: Option<&str>| {
        groups.update(context, &request.group_id, |group, context, _| {
            // An operator removes a static member by its instance id alone.
            let holder = instance_id.and_then(|instance_id| match &group.consumers {
                Some(consumers) => consumers.holder_of(instance_id),
                None => group.members.holder_of(instance_id),
            });
            let id = holder.filter(|_| id.is_empty()).map_or(id, String::as_str).to_owned();
            if let Some(consumers) = &mut group.consumers {
                consumers.identify(&id, instance_id)?;
                consumers.evict(context, &id);
                return Ok(());
            }
            if !group.members.pending.contains(&id) {
                group.members.identify(&id, instance_id)?;
            }
            group.evict(context, &id);
            Ok(())
        })
    };
    if version < 3 {
        return leave(&request.member_id, None).map(|()| LeaveGroupResponse::default());
    }
    let members = request.members.iter().map(|member| {
        MemberResponse::default()
            .with_member_id(member.member_id.clone())
            .with_group_instance_id(member.group_instance_id.clone())
            .with_error_code(code(leave(&member.member_id, member.group_instance_id.as_deref())))
    });
    Ok(LeaveGroupResponse::default().with_members(members.collect()))
}
