//! Which nodes hold one Raft group.

use esker_types::NodeId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The voters. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    /// The replicas that a move in progress will end with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Vec<NodeId>>,
    /// The nodes of targets that were cancelled or replaced. The Raft group may have reached such a
    /// target before it learned of the next, so these nodes keep their data until the move ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub abandoned: Vec<NodeId>,
    /// The first Raft membership, with incarnations. The first completed move clears it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub founders: Vec<(NodeId, u32)>,
}

impl Placement {
    /// Every node that must run this Raft group, each listed once.
    pub fn holders(&self) -> impl Iterator<Item = NodeId> {
        let incoming = self.target.iter().flatten().filter(|node| !self.replicas.contains(node));
        self.replicas.iter().chain(incoming).chain(&self.abandoned).copied()
    }

    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.holders().any(|holder| holder == node)
    }

    /// The replicas once any move has ended.
    pub fn destination(&self) -> &[NodeId] {
        self.target.as_ref().unwrap_or(&self.replicas)
    }

    pub(super) fn aimed_at(&self, target: Vec<NodeId>) -> Self {
        let same_voters = target.len() == self.replicas.len()
            && target.iter().all(|node| self.replicas.contains(node));
        if same_voters && self.target.is_none() {
            // Only the preferred leader changes, which asks nothing of Raft's membership.
            return Self { replicas: target, ..self.clone() };
        }
        let dropped = |node: &NodeId| !self.replicas.contains(node) && !target.contains(node);
        let abandoned = self.holders().filter(dropped).collect();
        Self { target: Some(target), abandoned, ..self.clone() }
    }

    pub(super) fn settled(replicas: Vec<NodeId>) -> Self {
        Self { replicas, target: None, abandoned: Vec::new(), founders: Vec::new() }
    }
}
