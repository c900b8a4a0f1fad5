//! ShareGroupHeartbeat and ShareGroupDescribe. Every member is assigned all partitions of its topics,
//! so nothing is ever rebalanced, and an idle worker can take any record.

use std::collections::{BTreeMap, BTreeSet};

use esker_metadata::catalog::Catalog;
use esker_metadata::topic_name;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::share_group_describe_response::DescribedGroup;
use kafka_protocol::messages::share_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{
    ShareGroupDescribeRequest, ShareGroupDescribeResponse, ShareGroupHeartbeatRequest as Request,
    ShareGroupHeartbeatResponse as Response, TopicName, share_group_describe_response as described,
};

use super::active::ActiveQueue;
use super::table::{IsGroup, Queues};
use crate::limits::NAME_BYTES_MAX;
use crate::step::{Call, Context};
use crate::wire::{GROUP_OPERATIONS, text};
use esker_coordinator_state::queue::{Queue, QueueEdit, ShareMember};
use esker_coordinator_state::require;

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
/// A member sends heartbeats this many times as often while some of its topics do not exist.
const HEARTBEAT_SPEEDUP: i64 = 10;

pub fn error_response(error: ResponseError) -> Response {
    Response::default().with_error_code(error.code())
}

fn broken_rule(request: &Request) -> Option<&'static str> {
    let subscribes = request.subscribed_topic_names.as_ref().is_some_and(|it| !it.is_empty());
    let is_name = |name: &str| !name.trim().is_empty() && name.len() <= NAME_BYTES_MAX;
    let mut names = [&request.group_id.0, &request.member_id].into_iter().chain(&request.rack_id);
    let rules = [
        (
            names.all(|it| is_name(it)),
            "The group id, the member id and a rack have 1 to 1,024 bytes.",
        ),
        (request.member_epoch >= LEAVING, "The member epoch is below -1."),
        (request.member_epoch != JOINING || subscribes, "Joining needs topics."),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule)
}

impl Queues {
    pub fn heartbeat(
        &mut self,
        is_group: IsGroup,
        context: &mut Context,
        call: Call,
        request: &Request,
    ) -> Result<Response, ResponseError> {
        if let Some(rule) = broken_rule(request) {
            return Ok(
                error_response(ResponseError::InvalidRequest).with_error_message(Some(text(rule)))
            );
        }
        context.check_catalog()?;
        if request.member_epoch == JOINING {
            self.open(is_group, context, &request.group_id)?;
        }
        self.update(context, &request.group_id, |queue_view| queue_view.heartbeat(call, request))
    }
}

impl ActiveQueue<'_> {
    fn heartbeat(&mut self, call: Call, request: &Request) -> Result<Response, ResponseError> {
        let (id, epoch) = (request.member_id.as_str(), request.member_epoch);
        let response = Response::default().with_member_id(Some(text(id)));
        let old = self.queue.members.get(id);
        require(old.is_some() || epoch == JOINING, ResponseError::UnknownMemberId)?;
        let mut new = old.cloned().unwrap_or_default();
        if epoch == LEAVING {
            // The member keeps its leases, since its last acknowledgements may be on their way.
            // Closing its share sessions releases the rest.
            self.set_member(id, None);
            return Ok(response.with_member_epoch(LEAVING));
        }
        require(
            [JOINING, new.epoch, new.previous_epoch].contains(&epoch),
            ResponseError::FencedMemberEpoch,
        )?;
        self.update_member(&mut new, call, request);
        if old.is_none_or(|old| old.assigned != new.assigned) {
            new.previous_epoch = new.epoch;
            new.epoch = self.queue.epoch.saturating_add(1);
        }
        if old != Some(&new) {
            let has_member_room = old.is_some() || self.queue.members.len() < self.members_max;
            let grows = old.is_none_or(|old| old.topics.len() < new.topics.len());
            require(
                has_member_room && (!grows || new.topics.len() < self.room()),
                ResponseError::GroupMaxSizeReached,
            )?;
            self.set_member(id, Some(new.clone()));
        }
        self.leader.sessions.set(id, Some((self.now_ms + self.settings.session_timeout_ms) as u64));

        let topics = new.assigned.iter().map(|(topic, count)| {
            TopicPartitions::default().with_topic_id(topic.0).with_partitions((0..*count).collect())
        });
        let has_update = epoch != new.epoch || request.subscribed_topic_names.is_some();
        let speedup = if new.assigned.len() < new.topics.len() { HEARTBEAT_SPEEDUP } else { 1 };
        Ok(response
            .with_member_epoch(new.epoch)
            .with_heartbeat_interval_ms((self.settings.heartbeat_interval_ms / speedup) as i32)
            .with_assignment(
                has_update.then(|| Assignment::default().with_topic_partitions(topics.collect())),
            ))
    }

    /// Copies a heartbeat's fields into a member, and assigns the member its topics' partitions.
    fn update_member(&self, new: &mut ShareMember, call: Call, request: &Request) {
        new.client_id = call.client_id.to_owned();
        new.client_host = call.client_host.to_owned();
        new.client_id.truncate(new.client_id.floor_char_boundary(NAME_BYTES_MAX));
        if let Some(rack) = request.rack_id.as_deref() {
            new.rack = Some(rack.to_owned());
        }
        if let Some(names) = &request.subscribed_topic_names {
            let names = names.iter().filter(|name| topic_name::check(name).is_ok());
            new.topics =
                BTreeSet::from_iter(names.map(|name| name.to_string())).into_iter().collect();
        }
        let topics = new.topics.iter().filter_map(|name| self.catalog.topics.by_name(name));
        new.assigned = topics.map(|topic| (topic.id, topic.partitions.len() as i32)).collect();
    }

    pub(crate) fn expire_members(&mut self) {
        while let Some(id) = self.leader.sessions.due(self.now_ms as u64) {
            self.set_member(&id, None);
            self.abandon(&id.into(), None);
        }
    }

    fn set_member(&mut self, id: &str, member: Option<ShareMember>) {
        let size = |member: Option<&ShareMember>| member.map_or(0, |it| 1 + it.topics.len());
        self.leader.subscriptions += size(member.as_ref());
        self.leader.subscriptions -= size(self.queue.members.get(id));
        self.leader.sessions.set(id, None);
        self.edit(QueueEdit::SetMember(id.to_owned(), member));
    }
}

/// A group that the request names more than once is described only once.
pub fn describe(
    source: Result<(&BTreeMap<String, Queue>, &Catalog), ResponseError>,
    request: &ShareGroupDescribeRequest,
) -> ShareGroupDescribeResponse {
    let mut seen = BTreeSet::new();
    let groups = request.group_ids.iter().filter(|id| seen.insert(id.as_str())).map(|id| {
        let described = source.and_then(|(queues, catalog)| {
            require(!id.is_empty(), ResponseError::InvalidGroupId)?;
            let queue = queues.get(id.as_str()).ok_or(ResponseError::GroupIdNotFound)?;
            let operations =
                if request.include_authorized_operations { GROUP_OPERATIONS } else { i32::MIN };
            Ok(description(queue, catalog).with_authorized_operations(operations))
        });
        let error_response =
            |error: ResponseError| DescribedGroup::default().with_error_code(error.code());
        described.unwrap_or_else(error_response).with_group_id(id.clone())
    });
    ShareGroupDescribeResponse::default().with_groups(groups.collect())
}

fn description(queue: &Queue, catalog: &Catalog) -> DescribedGroup {
    let members = queue.members.iter().map(|(id, member)| {
        let topics = member.assigned.iter().filter_map(|(id, count)| {
            let name = TopicName(text(&catalog.topics.by_id(*id)?.name));
            let topic = described::TopicPartitions::default().with_topic_id(id.0);
            Some(topic.with_topic_name(name).with_partitions((0..*count).collect()))
        });
        described::Member::default()
            .with_member_id(text(id))
            .with_rack_id(member.rack.as_deref().map(text))
            .with_member_epoch(member.epoch)
            .with_client_id(text(&member.client_id))
            .with_client_host(text(&member.client_host))
            .with_subscribed_topic_names(
                member.topics.iter().map(|it| TopicName(text(it))).collect(),
            )
            .with_assignment(
                described::Assignment::default().with_topic_partitions(topics.collect()),
            )
    });
    DescribedGroup::default()
        .with_group_state(text(queue.state()))
        .with_group_epoch(queue.epoch)
        .with_assignment_epoch(queue.epoch)
        .with_assignor_name(text("simple"))
        .with_members(members.collect())
}
