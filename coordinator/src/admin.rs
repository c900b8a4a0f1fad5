//! ListGroups, DescribeGroups and DeleteGroups.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::groups::embedded::CONSUMER_PROTOCOL;
use crate::groups::table::Groups;
use crate::queues::table::Queues;
use crate::step::Context;
use crate::wire::{code, text};
use esker_coordinator_state::change::Change;
use esker_coordinator_state::require;

pub(crate) fn list(
    groups: &Groups,
    context: &Context,
    request: &ListGroupsRequest,
) -> ListGroupsResponse {
    let filter = |names: &[StrBytes]| {
        let names: BTreeSet<_> = names.iter().map(|it| it.trim().to_ascii_lowercase()).collect();
        move |name: &str| names.is_empty() || names.contains(&name.to_ascii_lowercase())
    };
    let (has_state, has_type) = (filter(&request.states_filter), filter(&request.types_filter));
    let groups = groups.iter().map(|group| match group.consumers {
        Some(_) => (&group.id, "consumer", CONSUMER_PROTOCOL, group.state()),
        None => (&group.id, "classic", group.protocol_type.as_str(), group.state()),
    });
    let queues =
        context.state.queues.iter().map(|(id, queue)| (id, "share", "share", queue.state()));
    let listed = groups.chain(queues).filter_map(|(id, kind, protocol_type, state)| {
        let listed = ListedGroup::default()
            .with_group_id(GroupId(text(id)))
            .with_protocol_type(text(protocol_type))
            .with_group_state(text(state))
            .with_group_type(text(kind));
        (has_state(state) && has_type(kind)).then_some(listed)
    });
    ListGroupsResponse::default().with_groups(listed.collect())
}

pub(crate) fn delete(
    groups: &mut Groups,
    queues: &mut Queues,
    context: &mut Context,
    request: &DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    delete_response(request, |id| {
        if groups.get(id).is_none() {
            return queues.delete(context, id);
        }
        groups.update(context, id, |group, context, _| {
            require(group.is_empty(), ResponseError::NonEmptyGroup)?;
            group.members = Default::default();
            group.consumers = None;
            context.record(Change::DeleteGroup { group: id.to_owned() });
            Ok(())
        })
    })
}

pub(crate) fn delete_response(
    request: &DeleteGroupsRequest,
    mut delete: impl FnMut(&str) -> Result<(), ResponseError>,
) -> DeleteGroupsResponse {
    let results = request.groups_names.iter().map(|id| {
        DeletableGroupResult::default().with_group_id(id.clone()).with_error_code(code(delete(id)))
    });
    DeleteGroupsResponse::default().with_results(results.collect())
}
