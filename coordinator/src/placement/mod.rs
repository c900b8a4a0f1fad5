//! Chooses the nodes for replicas and preferred leaders.
//!
//! Replicas of one group go to different racks before load is considered. The catalog's leader
//! chooses for new partitions and wider groups. The first release's entries are replayed by these
//! same rules: see `catalog/first_release.rs` before changing them. The plans are only proposals.

mod scales;

use std::collections::BTreeMap;

use esker_segment::NodeId;
use scales::{Scales, Weight};

use crate::catalog::{Catalog, Node, Placement, REPLICAS_DEFAULT, Reassignment, Topic, Unit};
use crate::{Reason, Refusal};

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
    let mut scales = Scales::new(&catalog.nodes, siblings.iter().map(Placement::destination));
    scales.open.iter_mut().for_each(|(id, weight)| weight.elsewhere = catalog.topics.load(*id));
    let mut partitions = vec![Vec::new(); count];
    // Leaders first, so that followers fill in around all of them.
    for width in [1, width] {
        partitions.iter_mut().for_each(|replicas| scales.widen(replicas, width));
    }
    partitions
}

/// New targets for the groups that `nodes` let grow, with the preferred leaders evened out.
pub(crate) fn widen<'a>(
    catalog: &'a Catalog,
    nodes: &BTreeMap<NodeId, Node>,
) -> Vec<(Unit, &'a Placement, Vec<NodeId>)> {
    let open = nodes.values().filter(|node| !node.draining).count();
    let is_narrow = |(unit, now): &(Unit, &Placement)| {
        now.destination().len() < width_wanted(catalog, *unit).min(open)
    };
    let mut widened = Vec::new();
    for units in by_kind(catalog.units().filter(is_narrow)) {
        let mut targets: Vec<_> = units.iter().map(|(_, now)| now.destination().to_vec()).collect();
        let mut scales = Scales::new(nodes, &targets);
        for ((unit, _), target) in units.iter().zip(&mut targets) {
            scales.widen(target, width_wanted(catalog, *unit));
        }
        level(&mut scales, &mut targets, |weight| weight.leaders, move_leader);
        widened.extend(units.into_iter().zip(targets).map(|((unit, now), to)| (unit, now, to)));
    }
    widened
}

/// What a group widens to by itself, when there are nodes for it.
fn width_wanted(catalog: &Catalog, unit: Unit) -> usize {
    match topic_of(catalog, unit) {
        Some(topic) if !topic.default_replication => topic.restored_width.unwrap_or(1),
        _ => REPLICAS_DEFAULT,
    }
}

/// A shard and a partition are different work, so each kind is evened out by itself.
fn by_kind<'a>(
    units: impl Iterator<Item = (Unit, &'a Placement)>,
) -> [Vec<(Unit, &'a Placement)>; 2] {
    units.partition(|(unit, _)| matches!(unit, Unit::Shard(_))).into()
}

/// The moves that empty `node`.
///
/// Where no other node is free to take a replica, a group of default width narrows with the
/// cluster. A chosen replication factor or `min.insync.replicas` is never undercut.
pub fn plan_drain(catalog: &Catalog, node: NodeId) -> Result<Vec<Reassignment>, Refusal> {
    catalog.node(node)?;
    let destinations = catalog.units().map(|(_, placement)| placement.destination());
    let mut scales = Scales::new(&catalog.nodes, destinations);
    let mut plan = Vec::new();
    for (unit, placement) in catalog.units() {
        let Some(index) = placement.destination().iter().position(|id| *id == node) else {
            continue;
        };
        let mut target = placement.destination().to_vec();
        let heir = scales.lightest(&target, Some(node));
        scales.edit(&mut target, |target| drop(target.splice(index..=index, heir)));
        let topic = topic_of(catalog, unit);
        let needed = |topic: &Topic| match topic.default_replication {
            true => catalog.settings(topic).min_insync_replicas,
            false => placement.destination().len(),
        };
        if heir.is_none() && target.len() < topic.map_or(1, needed) {
            let what = topic.map_or("consumer groups".into(), |it| format!("topic '{}'", it.name));
            return Err(Reason::InvalidReplicationFactor.because(format!(
                "Without node {node} there are too few nodes for {what}: add a node first."
            )));
        }
        plan.push(Reassignment { unit, target: Some(target) });
    }
    Ok(plan)
}

/// The moves that leave draining nodes, widen groups of default width, separate replicas that
/// share a rack, and even out replicas and preferred leaders. Applied, it leaves nothing to plan.
pub fn plan_rebalance(catalog: &Catalog) -> Vec<Reassignment> {
    by_kind(catalog.units()).iter().flat_map(|units| rebalance(catalog, units)).collect()
}

fn rebalance(catalog: &Catalog, units: &[(Unit, &Placement)]) -> Vec<Reassignment> {
    let mut targets: Vec<_> = units.iter().map(|(_, now)| now.destination().to_vec()).collect();
    let mut scales = Scales::new(&catalog.nodes, &targets);
    for ((unit, _), target) in units.iter().zip(&mut targets) {
        for index in 0..target.len() {
            if !scales.open.contains_key(&target[index])
                && let Some(heir) = scales.lightest(target, Some(target[index]))
            {
                scales.edit(target, |target| target[index] = heir);
            }
        }
        scales.widen(target, width_wanted(catalog, *unit));
    }
    level(&mut scales, &mut targets, |weight| weight.replicas, move_replica);
    level(&mut scales, &mut targets, |weight| weight.leaders, move_leader);
    let moved = units.iter().zip(targets).filter(|((_, now), target)| target != now.destination());
    moved.map(|((unit, _), target)| Reassignment { unit: *unit, target: Some(target) }).collect()
}

/// Whether one replica or leadership should go from a node of the first weight to the second.
type Worthwhile<'a> = &'a dyn Fn(usize, usize) -> bool;

/// Repeats `step` over all groups until none improves. Moves across the mean come first, so that a
/// node does not give up what it must later take back.
fn level(
    scales: &mut Scales,
    targets: &mut [Vec<NodeId>],
    weigh: fn(&Weight) -> usize,
    step: fn(&mut Scales, &mut Vec<NodeId>, Worthwhile) -> bool,
) {
    let total: usize = scales.open.values().map(weigh).sum();
    let nodes = scales.open.len().max(1);
    let across = |mean: usize| move |from: usize, to: usize| from > mean && to < mean;
    let rules: [Worthwhile; 3] =
        [&across(total.div_ceil(nodes)), &across(total / nodes), &|from, to| from > to + 1];
    for rule in rules {
        let mut improved = true;
        while std::mem::take(&mut improved) {
            targets.iter_mut().for_each(|target| improved |= step(scales, target, rule));
        }
    }
}

fn move_replica(scales: &mut Scales, replicas: &mut Vec<NodeId>, worthwhile: Worthwhile) -> bool {
    let options = replicas.iter().enumerate().filter_map(|(index, &from)| {
        let to = scales.lightest(replicas, Some(from))?;
        let mates = |node| scales.rack_mates(node, replicas, Some(from));
        let racks_gained = mates(from).checked_sub(mates(to))?;
        let (heavy, light) = (scales.open.get(&from)?.replicas, scales.open[&to].replicas);
        (racks_gained > 0 || worthwhile(heavy, light)).then_some((racks_gained, heavy, index, to))
    });
    let Some((.., index, to)) = options.max() else { return false };
    scales.edit(replicas, |replicas| replicas[index] = to);
    true
}

fn move_leader(scales: &mut Scales, replicas: &mut Vec<NodeId>, worthwhile: Worthwhile) -> bool {
    let leaders = |index: usize| Some(scales.open.get(replicas.get(index)?)?.leaders);
    let lightest = (1..replicas.len()).filter_map(|index| Some((leaders(index)?, index))).min();
    let Some((light, index)) = lightest else { return false };
    let better = leaders(0).is_none_or(|heavy| worthwhile(heavy, light));
    if better {
        scales.edit(replicas, |replicas| replicas.swap(0, index));
    }
    better
}

fn topic_of(catalog: &Catalog, unit: Unit) -> Option<&Topic> {
    match unit {
        Unit::Partition(id) => catalog.topics.by_id(id.topic).map(|topic| &**topic),
        Unit::Shard(_) => None,
    }
}
