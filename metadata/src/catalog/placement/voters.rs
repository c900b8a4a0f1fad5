//! How many nodes vote on the catalog and on each shard, and which nodes vote on the catalog.

use std::collections::BTreeMap;

use esker_types::NodeId;

use crate::catalog::{FeatureLevel, Node, REPLICAS_DEFAULT};

/// Five voters survive the loss of two. Four would survive no more than three do.
const VOTERS_MAX: usize = 5;

/// The voters of the catalog, with its preferred leader first: the lowest ids of different racks.
/// Each shard has equally many.
pub fn catalog_voters(nodes: &BTreeMap<NodeId, Node>, level: FeatureLevel) -> Vec<NodeId> {
    let (ids, racks): (Vec<_>, Vec<_>) = open_racks(nodes).unzip();
    let has_five = level >= FeatureLevel::FIVE_VOTERS
        && ids.len() >= VOTERS_MAX
        && !racks_prevent_five_voters(&racks);
    let count = if has_five { VOTERS_MAX } else { REPLICAS_DEFAULT };
    let mut ranked = Vec::from_iter(ranks_in_rack(&racks).into_iter().zip(ids));
    ranked.sort_unstable();
    ranked.into_iter().take(count).map(|(_, id)| id).collect()
}

/// Whether five voters on nodes with these racks would stop with one rack, where three would not.
/// That is so if there are five nodes or more in three racks, of which two have only one node.
pub fn racks_prevent_five_voters(racks: &[Option<&str>]) -> bool {
    let ranks = ranks_in_rack(racks);
    let voters_with = |per_rack: usize| ranks.iter().filter(|rank| **rank < per_rack).count();
    racks.len() >= VOTERS_MAX
        && voters_with(REPLICAS_DEFAULT / 2) >= REPLICAS_DEFAULT
        && voters_with(VOTERS_MAX / 2) < VOTERS_MAX
}

/// The nodes that take replicas, with their racks.
pub(super) fn open_racks(
    nodes: &BTreeMap<NodeId, Node>,
) -> impl Iterator<Item = (NodeId, Option<&str>)> {
    let open = nodes.iter().filter(|(_, node)| !node.draining);
    open.map(|(id, node)| (*id, node.rack.as_deref()))
}

/// For each node, how many of the nodes before it are in its rack. A node without a rack shares
/// none.
fn ranks_in_rack(racks: &[Option<&str>]) -> Vec<usize> {
    let mut last_ranks = BTreeMap::<&str, usize>::new();
    let mut ranks = Vec::new();
    for rack in racks {
        ranks.push(match *rack {
            Some(rack) => *last_ranks.entry(rack).and_modify(|rank| *rank += 1).or_default(),
            None => 0,
        });
    }
    ranks
}
