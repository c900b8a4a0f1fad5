//! Converting a running group from the classic protocol to the consumer protocol, and back.

use std::collections::BTreeMap;

use esker_metadata::catalog::Catalog;
use kafka_protocol::ResponseError;

use super::group::ConsumerGroup;
use crate::groups::embedded::{self, CONSUMER_PROTOCOL};
use crate::groups::group::Group;
use crate::step::Context;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::consumer::{Consumer, Membership, Partitions, Subscription};
use esker_coordinator_state::generation::{Generation, MemberAssignment};

/// Converts the group to the consumer protocol, unless it already uses it. Its members keep their
/// partitions.
pub fn upgrade(group: &mut Group, context: &mut Context) -> Result<(), &'static str> {
    if group.consumers.is_some() {
        return Ok(());
    }
    if !group.members.assignments().is_empty() && group.protocol_type != CONSUMER_PROTOCOL {
        return Err("The group's members are not consumers.");
    }
    let members = consumers_of(group, context.catalog).ok_or(
        "The group has an assignor of its own, so it can't change protocol while it runs.",
    )?;
    let membership = Membership { epoch: group.generation.max(1), members };
    for id in membership.members.keys() {
        group.fail_waiting_requests(context, id, ResponseError::RebalanceInProgress);
    }
    let consumers = Some(ConsumerGroup::resume(&group.id, &membership, context.now.monotonic_ms));
    let vacant = Generation::default();
    *group = Group::resume(&group.id, &vacant, context.now.monotonic_ms, group.expiry_check_at);
    group.consumers = consumers;
    context.record(Change::UseConsumerProtocol { group: group.id.clone(), membership });
    Ok(())
}

fn consumers_of(group: &Group, catalog: &Catalog) -> Option<BTreeMap<String, Consumer>> {
    let (epoch, mut members) = (group.generation, BTreeMap::new());
    let (mut taken, mut claims) = (Partitions::new(), Vec::new());
    let mut take = |partitions: Partitions| {
        Vec::from_iter(partitions.into_iter().filter(|id| taken.insert(*id)).map(|id| (id, epoch)))
    };
    for (id, MemberAssignment { profile, assignment }) in group.members.assignments() {
        let subscribed = embedded::subscription(catalog, &profile.protocols.first()?.1)?;
        let consumer = Consumer {
            profile: profile.clone(),
            rack: subscribed.rack,
            subscription: Subscription { topics: subscribed.topics, pattern: None, viewer: None },
            epoch,
            previous_epoch: epoch,
            assigned: take(embedded::assignment(catalog, assignment)?).into_iter().collect(),
            ..Consumer::default()
        };
        members.insert(id.clone(), consumer);
        claims.push(subscribed.owned);
    }
    // Mid-rebalance, a cooperative member still reads what it owned when it joined.
    for (consumer, owned) in members.values_mut().zip(claims) {
        consumer.assigned.extend(take(owned));
    }
    Some(members)
}

/// Converts the group to the classic protocol, and starts a rebalance. Nothing is stored until the
/// rebalance ends, because a new coordinator that finds only classic members repeats the downgrade.
pub fn downgrade(group: &mut Group, context: &mut Context) {
    let Some(ConsumerGroup { epoch, members, .. }) = group.consumers.take() else { return };
    let assignments = members.into_iter().map(|(id, consumer)| {
        let assignment = embedded::encode_assignment(context.catalog, consumer.holdings());
        (id, MemberAssignment { profile: consumer.profile, assignment })
    });
    let mut generation = Generation { members: assignments.collect(), ..Generation::default() };
    let is_running = !generation.members.is_empty();
    if is_running {
        generation.id = epoch;
        generation.protocol_type = CONSUMER_PROTOCOL.to_owned();
    }
    *group = Group::resume(&group.id, &generation, context.now.monotonic_ms, group.expiry_check_at);
    if is_running {
        group.rebalance(context);
    }
}

/// Downgrades a group in which only classic members are left.
pub fn downgrade_if_all_classic(group: &mut Group, context: &mut Context) {
    let is_classic = |it: &ConsumerGroup| it.classic_members == it.members.len().max(1);
    if group.consumers.as_ref().is_some_and(is_classic) {
        downgrade(group, context);
    }
}
