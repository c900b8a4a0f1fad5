//! Chooses the nodes for replicas and preferred leaders.
//!
//! The replicas of one Raft group go to different racks before load is considered. The catalog's
//! leader chooses the nodes for new partitions and for added replicas. The first release's entries
//! are replayed by these same rules: see `catalog/first_release.rs` before changing them. The plans
//! for a drain or a rebalance are only proposals.

mod balancer;
mod shards;
mod third_voters;
mod voters;

use std::collections::BTreeMap;

use balancer::{Balancer, Weight};
use esker_types::NodeId;
pub(super) use shards::place_shards;
pub(super) use third_voters::add_third_voters;
pub use voters::{catalog_voters, racks_prevent_five_voters};

use crate::catalog::{Catalog, Node, Placement, REPLICAS_DEFAULT, Reassignment, Topic};
use crate::{CatalogError, CatalogErrorKind};
use esker_types::RaftGroup;

pub(crate) fn default_width(nodes: &BTreeMap<NodeId, Node>) -> usize {
    nodes.values().filter(|node| !node.draining).take(REPLICAS_DEFAULT).count()
}

/// The replicas for `count` more partitions of the topic that has `siblings`.
pub(crate) fn spread(
    catalog: &Catalog,
    siblings: &[Placement],
    count: usize,
    width: usize,
) -> Vec<Vec<NodeId>> {
    let mut balancer = Balancer::new(&catalog.nodes, siblings.iter().map(Placement::destination));
    balancer.open.iter_mut().for_each(|(id, weight)| weight.elsewhere = catalog.topics.load(*id));
    let mut partitions = vec![Vec::new(); count];
    // Leaders first, so that followers fill in around all of them.
    for width in [1, width] {
        partitions.iter_mut().for_each(|replicas| balancer.widen(replicas, width));
    }
    partitions
}

/// New targets for the Raft groups that can gain replicas on `nodes`, with the preferred leaders
/// evened out. From feature level 2 on, `place_shards` replaces those of the shards.
pub(crate) fn widen<'a>(
    catalog: &'a Catalog,
    nodes: &BTreeMap<NodeId, Node>,
) -> Vec<(RaftGroup, &'a Placement, Vec<NodeId>)> {
    let open = nodes.values().filter(|node| !node.draining).count();
    let is_narrow = |(raft_group, now): &(RaftGroup, &Placement)| {
        now.destination().len() < width_wanted(catalog, *raft_group).min(open)
    };
    let mut widened = Vec::new();
    for raft_groups in by_kind(catalog.placements().filter(is_narrow)) {
        let mut targets: Vec<_> =
            raft_groups.iter().map(|(_, now)| now.destination().to_vec()).collect();
        let mut balancer = Balancer::new(nodes, &targets);
        for ((raft_group, _), target) in raft_groups.iter().zip(&mut targets) {
            balancer.widen(target, width_wanted(catalog, *raft_group));
        }
        level(&mut balancer, &mut targets, |weight| weight.leaders, move_leader);
        widened.extend(
            raft_groups
                .into_iter()
                .zip(targets)
                .map(|((raft_group, now), to)| (raft_group, now, to)),
        );
    }
    widened
}

/// The number of replicas that a Raft group grows to by itself, when there are enough nodes.
fn width_wanted(catalog: &Catalog, raft_group: RaftGroup) -> usize {
    match topic_of(catalog, raft_group) {
        Some(topic) if !topic.default_replication => topic.restored_width.unwrap_or(1),
        _ => REPLICAS_DEFAULT,
    }
}

/// A shard and a partition are different work, so each kind is evened out by itself.
fn by_kind<'a>(
    raft_groups: impl Iterator<Item = (RaftGroup, &'a Placement)>,
) -> [Vec<(RaftGroup, &'a Placement)>; 2] {
    raft_groups.partition(|(raft_group, _)| matches!(raft_group, RaftGroup::Shard(_))).into()
}

/// The moves that empty `node`.
///
/// If no other node can take a replica, a Raft group with the default replication factor loses that
/// replica. Except in a deleted topic, the plan never goes below a chosen replication factor or
/// `min.insync.replicas`.
pub fn plan_drain(catalog: &Catalog, node: NodeId) -> Result<Vec<Reassignment>, CatalogError> {
    catalog.node(node)?;
    let destinations = catalog.placements().map(|(_, placement)| placement.destination());
    let mut balancer = Balancer::new(&catalog.nodes, destinations);
    let mut plan = Vec::new();
    for (raft_group, placement) in catalog.placements() {
        let Some(index) = placement.destination().iter().position(|id| *id == node) else {
            continue;
        };
        let mut target = placement.destination().to_vec();
        let replacement = balancer.least_loaded(&target, Some(node));
        balancer.edit(&mut target, |target| drop(target.splice(index..=index, replacement)));
        let topic = topic_of(catalog, raft_group);
        let needed = |topic: &Topic| match topic.default_replication {
            _ if catalog.recoverable.by_id(topic.id).is_some() => 1,
            true => catalog.settings(topic).min_insync_replicas,
            false => placement.destination().len(),
        };
        if replacement.is_none() && target.len() < topic.map_or(1, needed) {
            let what = topic.map_or("consumer groups".into(), |it| format!("topic '{}'", it.name));
            return Err(CatalogErrorKind::InvalidReplicationFactor.because(format!(
                "Without node {node} there are too few nodes for {what}: add a node first."
            )));
        }
        plan.push(Reassignment { unit: raft_group, target: Some(target) });
    }
    Ok(plan)
}

/// The moves that empty draining nodes, add replicas to Raft groups with the default replication
/// factor, separate replicas that share a rack, and even out replicas and preferred leaders. After
/// they are applied, a second plan is empty.
pub fn plan_rebalance(catalog: &Catalog) -> Vec<Reassignment> {
    let [_, partitions] = by_kind(catalog.placements());
    shards::plan(catalog, &catalog.nodes, catalog.feature_level, &[])
        .into_iter()
        .map(|(unit, _, target)| Reassignment { unit, target: Some(target) })
        .chain(rebalance(catalog, &partitions))
        .collect()
}

fn rebalance(catalog: &Catalog, raft_groups: &[(RaftGroup, &Placement)]) -> Vec<Reassignment> {
    let mut targets: Vec<_> =
        raft_groups.iter().map(|(_, now)| now.destination().to_vec()).collect();
    let mut balancer = Balancer::new(&catalog.nodes, &targets);
    for ((raft_group, _), target) in raft_groups.iter().zip(&mut targets) {
        for index in 0..target.len() {
            if !balancer.open.contains_key(&target[index])
                && let Some(replacement) = balancer.least_loaded(target, Some(target[index]))
            {
                balancer.edit(target, |target| target[index] = replacement);
            }
        }
        balancer.widen(target, width_wanted(catalog, *raft_group));
    }
    level(&mut balancer, &mut targets, |weight| weight.replicas, move_replica);
    level(&mut balancer, &mut targets, |weight| weight.leaders, move_leader);
    let moved =
        raft_groups.iter().zip(targets).filter(|((_, now), target)| target != now.destination());
    moved
        .map(|((raft_group, _), target)| Reassignment { unit: *raft_group, target: Some(target) })
        .collect()
}

/// Whether one replica or leadership should go from a node of the first weight to the second.
type ShouldMove<'a> = &'a dyn Fn(usize, usize) -> bool;

/// Repeats `step` over all Raft groups until none improves. Moves from above the mean to below it
/// come first, so that a node does not give up what it must later take back.
fn level(
    balancer: &mut Balancer,
    targets: &mut [Vec<NodeId>],
    weigh: fn(&Weight) -> usize,
    step: fn(&mut Balancer, &mut Vec<NodeId>, ShouldMove) -> bool,
) {
    let total: usize = balancer.open.values().map(weigh).sum();
    let nodes = balancer.open.len().max(1);
    let across = |mean: usize| move |from: usize, to: usize| from > mean && to < mean;
    let rules: [ShouldMove; 3] =
        [&across(total.div_ceil(nodes)), &across(total / nodes), &|from, to| from > to + 1];
    for rule in rules {
        let mut improved = true;
        while improved {
            improved = false;
            targets.iter_mut().for_each(|target| improved |= step(balancer, target, rule));
        }
    }
}

fn move_replica(
    balancer: &mut Balancer,
    replicas: &mut Vec<NodeId>,
    should_move: ShouldMove,
) -> bool {
    let options = replicas.iter().enumerate().filter_map(|(index, &from)| {
        let to = balancer.least_loaded(replicas, Some(from))?;
        let mates = |node| balancer.rack_mates(node, replicas, Some(from));
        let racks_gained = mates(from).checked_sub(mates(to))?;
        let (heavy, light) = (balancer.open.get(&from)?.replicas, balancer.open[&to].replicas);
        (racks_gained > 0 || should_move(heavy, light)).then_some((racks_gained, heavy, index, to))
    });
    let Some((.., index, to)) = options.max() else { return false };
    balancer.edit(replicas, |replicas| replicas[index] = to);
    true
}

fn move_leader(
    balancer: &mut Balancer,
    replicas: &mut Vec<NodeId>,
    should_move: ShouldMove,
) -> bool {
    let leaders = |index: usize| Some(balancer.open.get(replicas.get(index)?)?.leaders);
    let least_loaded = (1..replicas.len()).filter_map(|index| Some((leaders(index)?, index))).min();
    let Some((light, index)) = least_loaded else { return false };
    let better = leaders(0).is_none_or(|heavy| should_move(heavy, light));
    if better {
        balancer.edit(replicas, |replicas| replicas.swap(0, index));
    }
    better
}

fn topic_of(catalog: &Catalog, raft_group: RaftGroup) -> Option<&Topic> {
    match raft_group {
        RaftGroup::Partition(id) => catalog.placed_topic(id.topic).map(|topic| &**topic),
        RaftGroup::Shard(_) | RaftGroup::Catalog => None,
    }
}
