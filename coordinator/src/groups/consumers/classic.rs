//! Classic members of a group that uses the consumer protocol, as during a rolling upgrade. None of
//! them is a leader. Each is told to rejoin whenever its heartbeat finds that it can move towards
//! its target. A member's generation is its member epoch.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse,
};

use super::group::ConsumerGroup;
use crate::groups::capacity::Capacity;
use crate::groups::embedded::{self, CONSUMER_PROTOCOL};
use crate::groups::responses::{join_error, new_member_id};
use crate::limits::NAME_BYTES_MAX;
use crate::step::{Call, Context};
use crate::wire::text;
use esker_coordinator_state::consumer::{Consumer, Subscription};
use esker_coordinator_state::generation::MemberProfile;
use esker_coordinator_state::require;

impl ConsumerGroup {
    pub fn classic_join(
        &mut self,
        context: &mut Context,
        capacity: Capacity,
        call: Call,
        request: &JoinGroupRequest,
        profile: MemberProfile,
    ) -> Result<JoinGroupResponse, ResponseError> {
        context.check_catalog()?;
        require(request.member_id.len() <= NAME_BYTES_MAX, ResponseError::UnknownMemberId)?;
        // The group must be able to go back to the classic protocol.
        let is_shared = |name| self.classic_protocols.count(name) == self.classic_members;
        let fits = request.protocol_type.as_str() == CONSUMER_PROTOCOL
            && profile.protocol_names().any(is_shared);
        let first = profile.protocols.first().filter(|_| fits);
        let (protocol, subscribed) = first
            .and_then(|(name, bytes)| {
                Some((text(name), embedded::subscription(context.catalog, bytes)?))
            })
            .ok_or(ResponseError::InconsistentGroupProtocol)?;

        let instance_id = profile.instance_id.as_deref();
        let id = match request.member_id.as_str() {
            "" => new_member_id(call, instance_id),
            id if instance_id.is_some() => self.identify(id, instance_id).map(|_| id.to_owned())?,
            id => id.to_owned(),
        };
        if request.member_id.is_empty() && instance_id.is_none() && call.version >= 4 {
            return Ok(join_error(call.version, &id, ResponseError::MemberIdRequired));
        }
        let holder = instance_id.and_then(|it| self.holder_of(it)).cloned();
        let mut member_update = self.update_for_join(&id, holder.as_deref())?;
        let subscription = Subscription { topics: subscribed.topics, pattern: None, viewer: None };
        member_update.consumer = Consumer {
            profile,
            subscription,
            rack: subscribed.rack,
            assignor: None,
            ..member_update.consumer
        };
        member_update.owned = Some(subscribed.owned);
        self.apply_update(context, capacity, member_update)?;
        self.start_rebalance_timer(&id, context.now.monotonic_ms);
        Ok(JoinGroupResponse::default()
            .with_generation_id(self.identify(&id, None)?.epoch)
            .with_protocol_type(Some(text(CONSUMER_PROTOCOL)))
            .with_protocol_name(Some(protocol))
            .with_member_id(text(&id)))
    }

    pub fn classic_sync(
        &mut self,
        context: &mut Context,
        request: &SyncGroupRequest,
    ) -> Result<SyncGroupResponse, ResponseError> {
        context.check_catalog()?;
        let (id, instance_id) = (request.member_id.as_str(), request.group_instance_id.as_deref());
        let member = self.classic_member(id, instance_id, request.generation_id)?;
        let protocol = member.profile.protocol_names().next();
        let agrees = request.protocol_type.as_deref().is_none_or(|it| it == CONSUMER_PROTOCOL)
            && request.protocol_name.as_deref().is_none_or(|it| Some(it) == protocol);
        require(agrees, ResponseError::InconsistentGroupProtocol)?;
        let is_revoking = !member.revoking.is_empty();
        require(member.epoch == self.epoch || is_revoking, ResponseError::RebalanceInProgress)?;
        let response = SyncGroupResponse::default()
            .with_protocol_type(Some(text(CONSUMER_PROTOCOL)))
            .with_protocol_name(protocol.map(text))
            .with_assignment(embedded::encode_assignment(context.catalog, member.assigned.keys()));
        if !is_revoking {
            self.rebalance_deadlines.set(id, None);
        }
        self.touch(id, context.now.monotonic_ms);
        Ok(response)
    }

    pub fn classic_heartbeat(
        &mut self,
        context: &mut Context,
        capacity: Capacity,
        request: &HeartbeatRequest,
    ) -> Result<(), ResponseError> {
        let (id, instance_id) = (request.member_id.as_str(), request.group_instance_id.as_deref());
        self.classic_member(id, instance_id, request.generation_id)?;
        self.touch(id, context.now.monotonic_ms);
        if context.check_catalog().is_ok() {
            self.revise_targets(context, capacity)?;
        }
        let member = self.identify(id, None)?;
        // An eager member stops consuming when it rejoins, so it is told to rejoin only once all
        // the partitions that it lacks are free.
        let mut lacking =
            self.target_assignment.target(id).iter().filter(|it| !member.assigned.contains_key(it));
        let has_step = member.epoch != self.epoch
            || !self.is_reconciled(id) && lacking.all(|it| !self.held.contains(it));
        if has_step {
            self.start_rebalance_timer(id, context.now.monotonic_ms);
        }
        require(!has_step, ResponseError::RebalanceInProgress)
    }

    fn classic_member(
        &self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<&Consumer, ResponseError> {
        let member = self.identify(id, instance_id)?;
        require(member.is_classic(), ResponseError::UnknownMemberId)?;
        require(member.epoch == generation, ResponseError::IllegalGeneration)?;
        Ok(member)
    }
}
