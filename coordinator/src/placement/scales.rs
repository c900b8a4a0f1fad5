//! Weighs the nodes that take replicas, and says which should take the next.

use std::collections::BTreeMap;

use esker_segment::NodeId;

use crate::catalog::{Load, Node};

#[derive(Clone, Copy, Default)]
pub(super) struct Weight {
    /// Among the groups being placed. These decide first, so that one topic spreads evenly even
    /// over nodes that are loaded unevenly.
    pub replicas: usize,
    pub leaders: usize,
    /// In the whole cluster, for breaking ties.
    pub elsewhere: Load,
}

pub(super) struct Scales<'a> {
    nodes: &'a BTreeMap<NodeId, Node>,
    /// Only the nodes that are not draining.
    pub open: BTreeMap<NodeId, Weight>,
}

impl<'a> Scales<'a> {
    pub fn new(
        nodes: &'a BTreeMap<NodeId, Node>,
        placed: impl IntoIterator<Item = impl AsRef<[NodeId]>>,
    ) -> Self {
        let open = nodes.iter().filter(|(_, node)| !node.draining);
        let mut scales =
            Self { nodes, open: open.map(|(id, _)| (*id, Weight::default())).collect() };
        placed.into_iter().for_each(|replicas| scales.count(replicas.as_ref(), 1));
        scales
    }

    /// Changes one group's replicas, and the weights with them.
    pub fn edit(&mut self, replicas: &mut Vec<NodeId>, edit: impl FnOnce(&mut Vec<NodeId>)) {
        self.count(replicas, -1);
        edit(replicas);
        self.count(replicas, 1);
    }

    /// Adds the lightest nodes until there are `width`, or no node is left.
    pub fn widen(&mut self, replicas: &mut Vec<NodeId>, width: usize) {
        while replicas.len() < width
            && let Some(node) = self.lightest(replicas, None)
        {
            self.edit(replicas, |replicas| replicas.push(node));
        }
    }

    /// The best node to join `replicas`, perhaps in place of one: a new rack first, then low load.
    pub fn lightest(&self, replicas: &[NodeId], leaving: Option<NodeId>) -> Option<NodeId> {
        let candidates = self.open.iter().filter(|(id, _)| !replicas.contains(id));
        let lightest = candidates.min_by_key(|(id, weight)| {
            let leaders = (weight.leaders, weight.elsewhere.leaders);
            let as_leader = replicas.is_empty().then_some(leaders);
            let rack_mates = self.rack_mates(**id, replicas, leaving);
            (as_leader, rack_mates, weight.replicas, weight.elsewhere.replicas)
        });
        lightest.map(|(id, _)| *id)
    }

    /// How many of `replicas`, but for `leaving`, would fail together with `node`.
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
