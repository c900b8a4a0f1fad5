//! DescribeGroups.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse};

use super::group::{Group, Phase};
use super::table::Groups;
use crate::wire::{GROUP_OPERATIONS, text};

pub(crate) fn describe(
    groups: &Groups,
    version: i16,
    request: &DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    describe_response(request, |id| {
        let dead = DescribedGroup::default().with_group_state(text("Dead"));
        let described = match groups.get(id).filter(|group| group.consumers.is_none()) {
            Some(group) => description(group),
            None if version < 6 => dead,
            None => {
                return dead
                    .with_error_code(ResponseError::GroupIdNotFound.code())
                    .with_error_message(Some(text(&format!("There is no classic group {id}."))));
            }
        };
        match request.include_authorized_operations {
            true => described.with_authorized_operations(GROUP_OPERATIONS),
            false => described,
        }
    })
}

pub(crate) fn describe_error(
    request: &DescribeGroupsRequest,
    error: ResponseError,
) -> DescribeGroupsResponse {
    describe_response(request, |_| DescribedGroup::default().with_error_code(error.code()))
}

/// A group that the request names more than once is described only once.
fn describe_response(
    request: &DescribeGroupsRequest,
    describe: impl Fn(&str) -> DescribedGroup,
) -> DescribeGroupsResponse {
    let mut seen = BTreeSet::new();
    let ids = request.groups.iter().filter(|id| seen.insert(id.as_str()));
    let groups = ids.map(|id| describe(id).with_group_id(id.clone()));
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

fn description(group: &Group) -> DescribedGroup {
    // During a rebalance the protocol is undecided, and the assignments are those of the last
    // generation.
    let stable = group.phase == Phase::Stable;
    let members = group.members.assignments().iter().map(|(id, assigned)| {
        let member = DescribedGroupMember::default()
            .with_member_id(text(id))
            .with_group_instance_id(assigned.profile.instance_id.as_deref().map(text))
            .with_client_id(text(&assigned.profile.client_id))
            .with_client_host(text(&assigned.profile.client_host))
            .with_member_assignment(assigned.assignment.clone());
        match stable {
            true => member.with_member_metadata(assigned.profile.metadata(&group.protocol)),
            false => member,
        }
    });
    DescribedGroup::default()
        .with_group_state(text(group.state()))
        .with_protocol_type(text(&group.protocol_type))
        .with_protocol_data(text(if stable { &group.protocol } else { "" }))
        .with_members(members.collect())
}
