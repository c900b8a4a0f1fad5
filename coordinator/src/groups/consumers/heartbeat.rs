//! ConsumerGroupHeartbeat, by which a member joins, follows its target and leaves.

use esker_types::{PartitionId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest as Request, ConsumerGroupHeartbeatResponse as Response,
};

use super::convert;
use super::group::{ConsumerGroup, MemberUpdate};
use crate::groups::capacity::Capacity;
use crate::groups::pattern::Pattern;
use crate::groups::table::Groups;
use crate::limits::NAME_BYTES_MAX;
use crate::step::{Call, Context};
use crate::wire::{by_topic, text};
use esker_coordinator_state::consumer::{Assignor, Consumer, Partitions, STATIC_LEAVE_EPOCH};
use esker_coordinator_state::require;

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
/// A member that waits for partitions sends heartbeats this many times as often, to get them
/// sooner.
const HEARTBEAT_SPEEDUP: u64 = 10;

pub fn heartbeat(
    groups: &mut Groups,
    context: &mut Context,
    call: Call,
    request: &Request,
) -> Result<Response, ResponseError> {
    if let Err((error, message)) = check(call.version, request) {
        return Ok(error_response(error).with_error_message(Some(text(&message))));
    }
    context.check_catalog()?;
    if request.member_epoch == JOINING {
        groups.open(context, &request.group_id)?;
    }
    groups.get(&request.group_id).ok_or(ResponseError::GroupIdNotFound)?;
    groups.update(context, &request.group_id, |group, context, capacity| {
        if request.member_epoch == JOINING
            && let Err(message) = convert::upgrade(group, context)
        {
            let error_response = error_response(ResponseError::GroupIdNotFound);
            return Ok(error_response.with_error_message(Some(text(message))));
        }
        let consumers = group.consumers.as_mut().ok_or(ResponseError::GroupIdNotFound)?;
        match request.member_epoch {
            LEAVING | STATIC_LEAVE_EPOCH => consumers.leave(context, request),
            _ => consumers.heartbeat(context, capacity, call, request),
        }
    })
}

pub fn error_response(error: ResponseError) -> Response {
    Response::default().with_error_code(error.code())
}

fn check(version: i16, request: &Request) -> Result<(), (ResponseError, String)> {
    let joins = request.member_epoch == JOINING;
    let names = [&request.instance_id, &request.rack_id].into_iter().flatten();
    let subscribes =
        request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let rules = [
        (!request.group_id.trim().is_empty(), "The group id is empty."),
        (!request.member_id.trim().is_empty() || joins && version == 0, "The member id is empty."),
        (names.clone().all(|it| !it.trim().is_empty()), "The instance id or the rack is empty."),
        (
            names.chain([&request.member_id]).all(|it| it.len() <= NAME_BYTES_MAX),
            "The member id, the instance id or the rack is longer than 1,024 bytes.",
        ),
        (request.member_epoch >= STATIC_LEAVE_EPOCH, "The member epoch is below -2."),
        (
            request.member_epoch != STATIC_LEAVE_EPOCH || request.instance_id.is_some(),
            "Only a member with an instance id can leave for a while.",
        ),
        (!joins || request.rebalance_timeout_ms >= 0, "Joining needs a rebalance timeout."),
        (!joins || subscribes, "Joining needs topics or a pattern."),
        (
            !joins || request.topic_partitions.as_ref().is_some_and(Vec::is_empty),
            "Joining needs an empty list of partitions.",
        ),
    ];
    if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
        return Err((ResponseError::InvalidRequest, (*rule).to_owned()));
    }
    if let Some(name) = request.server_assignor.as_deref()
        && Assignor::named(name).is_none()
    {
        let message = format!("There is no assignor {name:.100}. Use uniform or range.");
        return Err((ResponseError::UnsupportedAssignor, message));
    }
    let pattern = request.subscribed_topic_regex.as_deref().map(Pattern::new).transpose();
    pattern.map(drop).map_err(|message| (ResponseError::InvalidRegularExpression, message))
}

impl ConsumerGroup {
    fn leave(
        &mut self,
        context: &mut Context,
        request: &Request,
    ) -> Result<Response, ResponseError> {
        let id = request.member_id.as_str();
        let consumer = self.identify(id, request.instance_id.as_deref())?;
        if request.member_epoch == STATIC_LEAVE_EPOCH {
            let away =
                Consumer { epoch: STATIC_LEAVE_EPOCH, revoking: [].into(), ..consumer.clone() };
            self.store(context, id, away);
            self.rebalance_deadlines.set(id, None);
        } else {
            self.evict(context, id);
        }
        let response = Response::default().with_member_id(Some(text(id)));
        Ok(response.with_member_epoch(request.member_epoch))
    }

    fn heartbeat(
        &mut self,
        context: &mut Context,
        capacity: Capacity,
        call: Call,
        request: &Request,
    ) -> Result<Response, ResponseError> {
        let id = match request.member_id.as_str() {
            "" => uuid::Uuid::from_u128(call.random).to_string(),
            id => id.to_owned(),
        };
        let settings = context.catalog.group_settings(&self.group);
        let mut has_moved = false;
        if self.is_routine(context, request, settings.session_timeout_ms)? {
            self.touch(&id, context.now.monotonic_ms);
        } else {
            let holder = request.instance_id.as_deref().and_then(|it| self.holder_of(it)).cloned();
            let mut member_update = self.member_update(&id, holder.as_deref(), request)?;
            update(&mut member_update.consumer, call, request);
            member_update.consumer.profile.session_timeout_ms = settings.session_timeout_ms;
            has_moved = self.apply_update(context, capacity, member_update)?;
        }

        let consumer = self.identify(&id, None)?;
        // A client sends every field when it joins, and after a request has failed.
        let is_full = request.rebalance_timeout_ms >= 0
            && request.topic_partitions.is_some()
            && (request.subscribed_topic_names.is_some()
                || request.subscribed_topic_regex.is_some());
        let waits = consumer.revoking.is_empty()
            && (self.target_assignment.is_outdated || !self.is_reconciled(&id));
        let interval_ms =
            settings.heartbeat_interval_ms / if waits { HEARTBEAT_SPEEDUP } else { 1 };
        Ok(Response::default()
            .with_member_id(Some(text(&id)))
            .with_member_epoch(consumer.epoch)
            .with_heartbeat_interval_ms(interval_ms as i32)
            .with_assignment((is_full || has_moved).then(|| assignment(consumer))))
    }

    /// Whether neither the member nor the coordinator has a change to report. Nearly every
    /// heartbeat is routine.
    fn is_routine(
        &self,
        context: &Context,
        request: &Request,
        session_timeout_ms: u64,
    ) -> Result<bool, ResponseError> {
        if request.member_epoch == JOINING {
            return Ok(false);
        }
        let consumer = self.identify(&request.member_id, request.instance_id.as_deref())?;
        Ok(request.member_epoch == consumer.epoch
            && request.rebalance_timeout_ms < 0
            && request.subscribed_topic_names.is_none()
            && request.subscribed_topic_regex.is_none()
            && request.server_assignor.is_none()
            && consumer.profile.session_timeout_ms == session_timeout_ms
            && self.is_reconciled(&request.member_id)
            && !self.target_assignment.is_due(context))
    }

    /// `holder` is the member that has the request's instance id.
    fn member_update<'a>(
        &self,
        id: &'a str,
        holder: Option<&'a str>,
        request: &Request,
    ) -> Result<MemberUpdate<'a>, ResponseError> {
        if request.member_epoch == JOINING {
            let other = holder.filter(|holder| *holder != id).and_then(|it| self.members.get(it));
            let is_released =
                other.is_none_or(|it| it.epoch == STATIC_LEAVE_EPOCH || it.is_classic());
            require(is_released, ResponseError::UnreleasedInstanceId)?;
            return self.update_for_join(id, holder);
        }
        let consumer = self.identify(id, None)?.clone();
        let owned = request.topic_partitions.as_ref().map(|topics| {
            let partitions = topics.iter().flat_map(|it| {
                it.partitions
                    .iter()
                    .map(|&index| PartitionId { topic: TopicId(it.topic_id), index })
            });
            partitions.collect::<Partitions>()
        });
        // The response that raised the member's epoch may have been lost.
        let has_missed_one = request.member_epoch == consumer.previous_epoch
            && consumer.epoch != STATIC_LEAVE_EPOCH
            && owned
                .as_ref()
                .is_some_and(|it| it.iter().all(|it| consumer.assigned.contains_key(it)));
        let is_current = request.member_epoch == consumer.epoch;
        require(is_current || has_missed_one, ResponseError::FencedMemberEpoch)?;
        Ok(MemberUpdate { id, former_id: id, consumer, owned })
    }
}

/// Copies the request's fields into the member. A field that the request omits keeps its value.
fn update(consumer: &mut Consumer, call: Call, request: &Request) {
    let Consumer { profile, subscription, .. } = consumer;
    profile.client_id = call.client_id.to_owned();
    profile.client_host = call.client_host.to_owned();
    profile.protocols.clear();
    if let Some(instance_id) = &request.instance_id {
        profile.instance_id = Some(instance_id.to_string());
    }
    if let Ok(timeout_ms) = request.rebalance_timeout_ms.try_into() {
        profile.rebalance_timeout_ms = timeout_ms;
    }
    if let Some(topics) = &request.subscribed_topic_names {
        subscription.topics = topics.iter().map(|name| name.to_string()).collect();
    }
    if let Some(pattern) = &request.subscribed_topic_regex {
        subscription.pattern = (!pattern.is_empty()).then(|| pattern.to_string());
        subscription.viewer = call.restricted.filter(|_| !pattern.is_empty()).cloned();
    }
    if let Some(rack) = &request.rack_id {
        consumer.rack = Some(rack.to_string());
    }
    if let Some(name) = &request.server_assignor {
        consumer.assignor = Assignor::named(name);
    }
}

fn assignment(consumer: &Consumer) -> Assignment {
    let topics = by_topic(consumer.assigned.keys()).into_iter().map(|(topic, indexes)| {
        TopicPartitions::default().with_topic_id(topic.0).with_partitions(indexes)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
