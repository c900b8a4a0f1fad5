//! Gives the shards as many voters as the catalog has, spread over the racks and the nodes.
//!
//! A shard is small, so it moves whenever the nodes change, and does not wait for a rebalance.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use esker_types::{NodeId, RaftGroup};

use super::balancer::Balancer;
use super::voters::{catalog_voters, open_racks};
use crate::catalog::{Catalog, Edit, Edits, FeatureLevel, Node, Placement};

/// Completes a command's edits. If they change the feature level, which nodes take replicas or
/// those nodes' racks, the shards are placed again, in place of any moves that `edits` gives them.
///
/// A move can't end while a new voter is down, so the `avoided` nodes get a replica only if no
/// other node can take it.
pub(in crate::catalog) fn place_shards(catalog: &Catalog, avoided: &[NodeId], edits: &mut Edits) {
    let (mut level, mut nodes) = (catalog.feature_level, catalog.nodes.clone());
    for edit in edits.iter() {
        match edit {
            Edit::RaiseFeatureLevel(raised) => level = *raised,
            Edit::PutNode(id, node) => _ = nodes.insert(*id, node.clone()),
            Edit::RemoveNode(id) => _ = nodes.remove(id),
            _ => {}
        }
    }
    let is_unchanged =
        level == catalog.feature_level && open_racks(&nodes).eq(open_racks(&catalog.nodes));
    if is_unchanged || level < FeatureLevel::FIVE_VOTERS {
        return;
    }
    edits.retain(|edit| !matches!(edit, Edit::Place(RaftGroup::Shard(_), _)));
    for (shard, now, target) in plan(catalog, &nodes, level, avoided) {
        edits.push(Edit::Place(shard, now.aimed_at(target)));
    }
}

/// New targets for the shards that should move. After they are applied, a second plan is empty.
pub(super) fn plan<'a>(
    catalog: &'a Catalog,
    nodes: &BTreeMap<NodeId, Node>,
    level: FeatureLevel,
    avoided: &[NodeId],
) -> Vec<(RaftGroup, &'a Placement, Vec<NodeId>)> {
    let catalog_voters = catalog_voters(nodes, level);
    if catalog_voters.is_empty() {
        return Vec::new();
    }
    let mut targets = Vec::from_iter(catalog.shards.iter().map(|it| it.destination().to_vec()));
    let mut planner = Planner { balancer: Balancer::new(nodes, &targets), catalog_voters, avoided };
    targets.iter_mut().for_each(|target| planner.resize(target));
    while planner.move_replica(&mut targets) {}
    while planner.move_leader(&mut targets) {}
    let shards = (0..).map(RaftGroup::Shard).zip(&catalog.shards).zip(targets);
    let shards = shards.map(|((shard, now), target)| (shard, now, target));
    shards.filter(|(_, now, target)| target.as_slice() != now.destination()).collect()
}

/// A node's work as a replica, or as a leader. The fields are compared in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Work {
    shards: usize,
    leads_catalog: bool,
    votes_on_catalog: bool,
}

impl Work {
    /// Whether the work is more even once `other` has taken over one shard.
    fn should_give_to(self, other: Work) -> bool {
        Work { shards: other.shards + 1, ..other } < self
    }
}

struct Planner<'a> {
    balancer: Balancer<'a>,
    catalog_voters: Vec<NodeId>,
    avoided: &'a [NodeId],
}

impl Planner<'_> {
    /// Takes a shard off the draining nodes, and gives it as many replicas as the catalog has
    /// voters.
    fn resize(&mut self, target: &mut Vec<NodeId>) {
        let width = self.catalog_voters.len();
        let mut next = target.clone();
        next.retain(|id| self.balancer.open.contains_key(id));
        while next.len() > width {
            let spare = next.iter().copied().max_by_key(|&id| {
                let rack_mates = self.balancer.rack_mates(id, &next, Some(id));
                (rack_mates, self.avoided.contains(&id), self.held_by(id))
            });
            next.retain(|id| Some(*id) != spare);
        }
        while next.len() < width {
            let best = self.nodes_outside(&next).into_iter().min_by_key(|&id| {
                let rack_mates = self.balancer.rack_mates(id, &next, None);
                (self.avoided.contains(&id), rack_mates, self.held_by(id))
            });
            let Some(best) = best else { break };
            next.push(best);
        }
        self.balancer.edit(target, |target| *target = next);
    }

    /// Makes the move that best separates racks, or else best evens out the replicas. Returns
    /// whether there was one.
    fn move_replica(&mut self, targets: &mut [Vec<NodeId>]) -> bool {
        let mut options = Vec::new();
        for (shard, replicas) in targets.iter().enumerate() {
            let mut takers = self.nodes_outside(replicas);
            takers.retain(|id| !self.avoided.contains(id));
            for (index, &from) in replicas.iter().enumerate() {
                let mates = |id| self.balancer.rack_mates(id, replicas, Some(from));
                for &to in &takers {
                    let Some(racks_gained) = mates(from).checked_sub(mates(to)) else { continue };
                    let (heavy, light) = (self.held_by(from), self.held_by(to));
                    if racks_gained > 0 || heavy.should_give_to(light) {
                        // By `index`, a follower moves rather than a leader.
                        options.push((racks_gained, heavy, Reverse(light), index, shard, to));
                    }
                }
            }
        }
        let Some((.., index, shard, to)) = options.into_iter().max() else { return false };
        self.balancer.edit(&mut targets[shard], |replicas| replicas[index] = to);
        true
    }

    /// Makes the change of preferred leader that best evens out the leaders. Returns whether there
    /// was one.
    fn move_leader(&mut self, targets: &mut [Vec<NodeId>]) -> bool {
        let mut options = Vec::new();
        for (shard, replicas) in targets.iter().enumerate() {
            for (index, &to) in replicas.iter().enumerate().skip(1) {
                let (heavy, light) = (self.led_by(replicas[0]), self.led_by(to));
                if heavy.should_give_to(light) {
                    options.push((heavy, Reverse(light), index, shard));
                }
            }
        }
        let Some((.., index, shard)) = options.into_iter().max() else { return false };
        self.balancer.edit(&mut targets[shard], |replicas| replicas.swap(0, index));
        true
    }

    fn nodes_outside(&self, replicas: &[NodeId]) -> Vec<NodeId> {
        self.balancer.open.keys().copied().filter(|id| !replicas.contains(id)).collect()
    }

    fn held_by(&self, node: NodeId) -> Work {
        self.work(node, self.balancer.open.get(&node).map_or(0, |weight| weight.replicas))
    }

    fn led_by(&self, node: NodeId) -> Work {
        self.work(node, self.balancer.open.get(&node).map_or(0, |weight| weight.leaders))
    }

    fn work(&self, node: NodeId, shards: usize) -> Work {
        Work {
            shards,
            leads_catalog: self.catalog_voters.first() == Some(&node),
            votes_on_catalog: self.catalog_voters.contains(&node),
        }
    }
}
