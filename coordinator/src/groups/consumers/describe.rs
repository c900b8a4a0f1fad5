//! ConsumerGroupDescribe.

use std::collections::BTreeSet;

use esker_metadata::catalog::Catalog;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, TopicName,
};

use super::group::ConsumerGroup;
use crate::groups::table::Groups;
use crate::topics::ReadableTopics;
use crate::wire::{GROUP_OPERATIONS, by_topic, text};
use esker_coordinator_state::consumer::Assignor;
use esker_coordinator_state::require;

pub fn describe(
    groups: &Groups,
    catalog: &Catalog,
    request: &ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    response(request, |id| {
        require(!id.is_empty(), ResponseError::InvalidGroupId)?;
        let consumers = groups.get(id).and_then(|group| group.consumers.as_ref());
        let described = consumers.ok_or(ResponseError::GroupIdNotFound)?.description(catalog);
        Ok(match request.include_authorized_operations {
            true => described.with_authorized_operations(GROUP_OPERATIONS),
            false => described,
        })
    })
}

/// A group that the request names more than once is described only once.
pub fn response(
    request: &ConsumerGroupDescribeRequest,
    describe: impl Fn(&str) -> Result<DescribedGroup, ResponseError>,
) -> ConsumerGroupDescribeResponse {
    let mut seen = BTreeSet::new();
    let groups = request.group_ids.iter().filter(|id| seen.insert(id.as_str())).map(|id| {
        let error_response =
            |error: ResponseError| DescribedGroup::default().with_error_code(error.code());
        describe(id).unwrap_or_else(error_response).with_group_id(id.clone())
    });
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
}

impl ConsumerGroup {
    fn description(&self, catalog: &Catalog) -> DescribedGroup {
        let members = self.members.iter().map(|(id, member)| {
            let topics = member.subscription.topics.iter().map(|name| TopicName(text(name)));
            let pattern = member.subscription.pattern.as_deref().unwrap_or_default();
            Member::default()
                .with_member_id(text(id))
                .with_instance_id(member.profile.instance_id.as_deref().map(text))
                .with_rack_id(member.rack.as_deref().map(text))
                .with_member_epoch(member.epoch)
                .with_client_id(text(&member.profile.client_id))
                .with_client_host(text(&member.profile.client_host))
                .with_subscribed_topic_names(topics.collect())
                .with_subscribed_topic_regex(Some(text(pattern)))
                .with_assignment(assignment(catalog, member.holdings()))
                .with_target_assignment(assignment(
                    catalog,
                    self.target_assignment.target(id).iter(),
                ))
                .with_member_type(i8::from(!member.is_classic()))
        });
        let group_epoch = self.epoch.saturating_add(self.target_assignment.is_outdated.into());
        DescribedGroup::default()
            .with_group_state(text(self.state()))
            .with_group_epoch(group_epoch)
            .with_assignment_epoch(if self.members.is_empty() { group_epoch } else { self.epoch })
            .with_assignor_name(text(Assignor::elected(&self.members).name()))
            .with_members(members.collect())
    }
}

fn assignment<'a>(
    catalog: &Catalog,
    partitions: impl Iterator<Item = &'a PartitionId>,
) -> Assignment {
    let topics = by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
        let name = TopicName(text(&catalog.readable_by_id(id)?.name));
        let topic = TopicPartitions::default().with_topic_id(id.0).with_topic_name(name);
        Some(topic.with_partitions(indexes))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
