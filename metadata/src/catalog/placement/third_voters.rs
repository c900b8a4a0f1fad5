//! Gives each partition with two replicas a third voter, wherever a node can take one.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use esker_types::{NodeId, RaftGroup};

use super::balancer::Balancer;
use crate::catalog::{Catalog, Edit, Edits, FeatureLevel, Node, Placement};

/// Completes a command's edits. If they change which nodes take replicas, the third voters of all
/// other partitions are chosen again too. The `absent` nodes keep the third voters that they have,
/// and get no more.
pub(in crate::catalog) fn add_third_voters(
    catalog: &Catalog,
    absent: &[NodeId],
    edits: &mut Edits,
) {
    let (mut level, mut nodes) = (catalog.feature_level, Cow::Borrowed(&catalog.nodes));
    let mut affects_all = false;
    for edit in edits.iter() {
        match edit {
            Edit::RaiseFeatureLevel(raised) => (level, affects_all) = (*raised, true),
            Edit::PutNode(id, node) => {
                let old = nodes.to_mut().insert(*id, node.clone());
                affects_all |= old.is_none_or(|old| old.draining != node.draining);
            }
            Edit::RemoveNode(id) => _ = nodes.to_mut().remove(id),
            _ => {}
        }
    }
    if level < FeatureLevel::THIRD_VOTERS {
        return;
    }
    let (mut chooser, mut placed) = (Chooser::new(catalog, &nodes, absent), BTreeSet::new());
    for edit in edits.iter_mut() {
        match edit {
            Edit::AddTopic(topic) => {
                topic.partitions.iter_mut().for_each(|it| chooser.complete_new(it))
            }
            Edit::Place(group @ RaftGroup::Partition(_), placement) => {
                placed.insert(*group);
                if catalog.placement(*group).is_none() {
                    chooser.complete_new(placement);
                } else if let Some(moved) = chooser.move_for(placement) {
                    *placement = moved;
                }
            }
            _ => {}
        }
    }
    if affects_all {
        let others = catalog.placements().filter(|(group, _)| {
            matches!(group, RaftGroup::Partition(_)) && !placed.contains(group)
        });
        edits.extend(
            others.filter_map(|(group, now)| Some(Edit::Place(group, chooser.move_for(now)?))),
        );
    }
}

struct Chooser<'a> {
    nodes: &'a BTreeMap<NodeId, Node>,
    balancer: Balancer<'a>,
}

impl<'a> Chooser<'a> {
    fn new(catalog: &Catalog, nodes: &'a BTreeMap<NodeId, Node>, absent: &[NodeId]) -> Chooser<'a> {
        let mut balancer = Balancer::new(nodes, Vec::<Vec<NodeId>>::new());
        balancer.open.retain(|id, _| !absent.contains(id));
        balancer.open.iter_mut().for_each(|(id, it)| it.replicas = catalog.topics.load(*id).held);
        Chooser { nodes, balancer }
    }

    /// Makes the third voter one of a new partition's founders.
    fn complete_new(&mut self, placement: &mut Placement) {
        if placement.third_voter.is_none() {
            placement.third_voter = self.choose(placement);
            let founder = placement.third_voter.map(|id| (id, self.nodes[&id].incarnation));
            placement.founders.extend(founder);
        }
    }

    /// The move that gives an existing partition its third voter, unless it has the right one.
    fn move_for(&mut self, placement: &Placement) -> Option<Placement> {
        let chosen = self.choose(placement);
        (chosen != placement.destination_third_voter())
            .then(|| placement.aimed_with(placement.destination().to_vec(), chosen))
    }

    /// Prefers a node that has the partition's records already.
    fn choose(&mut self, placement: &Placement) -> Option<NodeId> {
        let replicas = Some(placement.destination()).filter(|replicas| replicas.len() == 2)?;
        let mut holders =
            placement.destination_third_voter().into_iter().chain(placement.holders());
        let holder = holders.find(|id| {
            self.nodes.get(id).is_some_and(|node| !node.draining) && !replicas.contains(id)
        });
        holder.or_else(|| {
            let chosen = self.balancer.least_loaded(replicas, None)?;
            self.balancer.open.get_mut(&chosen)?.replicas += 1;
            Some(chosen)
        })
    }
}
