//! SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest,
    SyncGroupResponse,
};

use super::coordinator::{Groups, Room};
use super::group::{Group, Phase};
use super::{Call, Turn, code, require, text};

/// `None` means that the request waits, or has been answered with the rest of its group.
pub(super) fn sync(
    groups: &mut Groups,
    turn: &mut Turn,
    call: Call,
    request: &SyncGroupRequest,
) -> Result<Option<SyncGroupResponse>, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    groups.visit(turn, &request.group_id, |group, turn, room| {
        if let Some(consumers) = &mut group.consumers {
            return consumers.classic_sync(turn, request).map(Some);
        }
        let id = request.member_id.as_str();
        group.check_member(id, request.group_instance_id.as_deref(), request.generation_id)?;
        let agrees = request.protocol_type.as_deref().is_none_or(|it| it == group.protocol_type)
            && request.protocol_name.as_deref().is_none_or(|it| it == group.protocol);
        require(agrees, ResponseError::InconsistentGroupProtocol)?;
        require(group.phase != Phase::Joining, ResponseError::RebalanceInProgress)?;
        group.dismiss(turn, id, ResponseError::RebalanceInProgress);
        if group.phase == Phase::Stable {
            return Ok(Some(hand_over(group, turn, id)));
        }
        group.roster.syncing.insert(id.to_owned(), call.ticket);
        if id == group.leader {
            assign(group, turn, room, request);
        }
        Ok(None)
    })
}

fn assign(group: &mut Group, turn: &mut Turn, room: Room, request: &SyncGroupRequest) {
    let size_bytes: usize = request.assignments.iter().map(|it| it.assignment.len()).sum();
    if size_bytes > turn.limits.group_bytes_max
        || size_bytes + group.roster.size_bytes() > room.bytes
    {
        let leader = group.leader.clone();
        group.dismiss(turn, &leader, ResponseError::GroupMaxSizeReached);
        return group.expel(turn, &leader);
    }
    let given: BTreeMap<&str, &[u8]> =
        request.assignments.iter().map(|it| (it.member_id.as_str(), &it.assignment[..])).collect();
    group.roster.assign(|id| Bytes::copy_from_slice(given.get(id).copied().unwrap_or_default()));
    group.settle(turn);
    for (id, ticket) in std::mem::take(&mut group.roster.syncing) {
        let response = hand_over(group, turn, &id);
        turn.reply(ticket, response);
    }
}

fn hand_over(group: &mut Group, turn: &Turn, id: &str) -> SyncGroupResponse {
    group.roster.touch(id, turn.now.monotonic_ms);
    let assignment = group.roster.seats().get(id).map(|seat| seat.assignment.clone());
    SyncGroupResponse::default()
        .with_protocol_type(Some(text(&group.protocol_type)))
        .with_protocol_name(Some(text(&group.protocol)))
        .with_assignment(assignment.unwrap_or_default())
}

pub(super) fn sync_refusal(error: ResponseError) -> SyncGroupResponse {
    SyncGroupResponse::default().with_error_code(error.code())
}

pub(super) fn heartbeat(
    groups: &mut Groups,
    turn: &mut Turn,
    request: &HeartbeatRequest,
) -> Result<HeartbeatResponse, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    groups.visit(turn, &request.group_id, |group, turn, room| {
        if let Some(consumers) = &mut group.consumers {
            return consumers.classic_heartbeat(turn, room, request);
        }
        let id = request.member_id.as_str();
        group.check_member(id, request.group_instance_id.as_deref(), request.generation_id)?;
        group.roster.touch(id, turn.now.monotonic_ms);
        require(group.phase != Phase::Joining, ResponseError::RebalanceInProgress)
    })?;
    Ok(HeartbeatResponse::default())
}

pub(super) fn leave(
    groups: &mut Groups,
    turn: &mut Turn,
    version: i16,
    request: &LeaveGroupRequest,
) -> Result<LeaveGroupResponse, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    let mut leave = |id: &str, instance_id: Option<&str>| {
        groups.visit(turn, &request.group_id, |group, turn, _| {
            // An operator removes a static member by its instance id alone.
            let holder = instance_id.and_then(|instance_id| match &group.consumers {
                Some(consumers) => consumers.holder_of(instance_id),
                None => group.roster.holder_of(instance_id),
            });
            let id = holder.filter(|_| id.is_empty()).map_or(id, String::as_str).to_owned();
            if let Some(consumers) = &mut group.consumers {
                consumers.identify(&id, instance_id)?;
                consumers.expel(turn, &id);
                return Ok(());
            }
            if !group.roster.pending.contains(&id) {
                group.roster.identify(&id, instance_id)?;
            }
            group.expel(turn, &id);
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
