//! Tracks the load of the nodes that take replicas, and chooses the node for the next replica.

use std::collections::BTreeMap;

use esker_types::NodeId;

use crate::catalog::{Load, Node};

#[derive(Clone, Copy, Default)]
pub(super) struct Weight {
    /// The node's counts among the Raft groups that are being placed. These are compared first, so
    /// that one topic spreads evenly even over nodes that are loaded unevenly.
    pub replicas: usize,
    pub leaders: usize,
    /// The node's load in the whole cluster, which breaks ties.
    pub elsewhere: Load,
}

pub(super) struct Balancer<'a> {
    nodes: &'a BTreeMap<NodeId, Node>,
    /// Only the nodes that are not draining.
    pub open: BTreeMap<NodeId, Weight>,
}

impl<'a> Balancer<'a> {
    pub fn new(
        nodes: &'a BTreeMap<NodeId, Node>,
        placed: impl IntoIterator<Item = impl AsRef<[NodeId]>>,
    ) -> Self {
        let open = nodes.iter().filter(|(_, node)| !node.draining);
        let mut balancer =
            Self { nodes, open: open.map(|(id, _)| (*id, Weight::default())).collect() };
        placed.into_iter().for_each(|replicas| balancer.count(replicas.as_ref(), 1));
        balancer
    }

    /// Changes one Raft group's replicas, and updates the weights.
    pub fn edit(&mut self, replicas: &mut Vec<NodeId>, edit: impl FnOnce(&mut Vec<NodeId>)) {
        self.count(replicas, -1);
        edit(replicas);
        self.count(replicas, 1);
    }

    /// Adds the least loaded nodes until there are `width` replicas, or no node is left.
    pub fn widen(&mut self, replicas: &mut Vec<NodeId>, width: usize) {
        while replicas.len() < width
            && let Some(node) = self.least_loaded(replicas, None)
        {
            self.edit(replicas, |replicas| replicas.push(node));
        }
    }

    /// The best node to add to `replicas`, perhaps in place of `leaving`. A new rack counts first,
    /// and then low load.
    pub fn least_loaded(&self, replicas: &[NodeId], leaving: Option<NodeId>) -> Option<NodeId> {
        let candidates = self.open.iter().filter(|(id, _)| !replicas.contains(id));
        let least_loaded = candidates.min_by_key(|(id, weight)| {
            let leaders = (weight.leaders, weight.elsewhere.leaders);
            let as_leader = replicas.is_empty().then_some(leaders);
            let rack_mates = self.rack_mates(**id, replicas, leaving);
            (as_leader, rack_mates, weight.replicas, weight.elsewhere.replicas)
        });
        least_loaded.map(|(id, _)| *id)
    }

    /// How many of `replicas`, other than `leaving`, are in the same rack as `node`.
    pub fn rack_mates(&self, node: NodeId, replicas: &[NodeId], leaving: Option<NodeId>) -> usize {
        let rack = |id: NodeId| self.nodes.get(&id)?.rack.as_deref();
        let Some(own) = rack(node) else { return 0 };
        replicas.iter().filter(|id| Some(**id) != leaving && rack(**id) == Some(own)).count()
    }

    fn count(&mut self, replicas: &[NodeId], sign: isize) {
        for (index, id) in replicas.iter().enumerate() {
            let Some(weight) = self.open.get_mut(id) else { continue };
            weight.replicas = weight.replicas.saturating_add_signed(sign);
            weight.leaders = weight.leaders.saturating_add_signed(sign * isize::from(index == 0));
        }
    }
}
