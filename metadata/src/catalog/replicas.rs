//! Which nodes hold one Raft group.

use esker_types::{NodeId, Term};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// The replicas that clients see. The first is the preferred leader.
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
    /// Two voters have no majority once either is lost, so a partition with two replicas gets a
    /// third voter. It holds a full copy, and clients do not see it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub third_voter: Option<NodeId>,
    /// The third voter that a move in progress will end with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_third_voter: Option<NodeId>,
    /// The last time that the partition was restarted after the loss of its majority.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<Box<Restart>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restart {
    /// The partition goes on in this term. A log that has not seen it is from before the restart.
    pub term: Term,
    /// Until the restart has ended: the node and incarnation that goes on alone.
    pub replica: Option<(NodeId, u32)>,
    /// Until then, the replicas that the partition is to move to afterwards.
    pub next_replicas: Vec<NodeId>,
}

impl Placement {
    /// Every node that must run this Raft group, each listed once.
    pub fn holders(&self) -> impl Iterator<Item = NodeId> {
        let incoming = self.destination_voters().filter(|node| !self.is_voter(*node));
        self.voters().chain(incoming).chain(self.abandoned.iter().copied())
    }

    pub fn voters(&self) -> impl Iterator<Item = NodeId> {
        self.replicas.iter().copied().chain(self.third_voter)
    }

    fn is_voter(&self, node: NodeId) -> bool {
        self.voters().any(|voter| voter == node)
    }

    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.holders().any(|holder| holder == node)
    }

    /// The replicas once any move has ended.
    pub fn destination(&self) -> &[NodeId] {
        self.target.as_ref().unwrap_or(&self.replicas)
    }

    pub fn destination_third_voter(&self) -> Option<NodeId> {
        if self.target.is_some() { self.target_third_voter } else { self.third_voter }
    }

    pub fn destination_voters(&self) -> impl Iterator<Item = NodeId> {
        self.destination().iter().copied().chain(self.destination_third_voter())
    }

    /// Starts or redirects a move. The third voter stays if the new replicas can use it.
    pub(super) fn aimed_at(&self, target: Vec<NodeId>) -> Self {
        let is_useful = |node: &NodeId| target.len() == 2 && !target.contains(node);
        let third_voter = self.destination_third_voter().filter(is_useful);
        self.aimed_with(target, third_voter)
    }

    pub(super) fn aimed_with(&self, target: Vec<NodeId>, third_voter: Option<NodeId>) -> Self {
        let voters = Vec::from_iter(target.iter().copied().chain(third_voter));
        let same_voters =
            voters.len() == self.voters().count() && voters.iter().all(|node| self.is_voter(*node));
        if same_voters && self.target.is_none() {
            // Only the voters' roles change, which asks nothing of Raft's membership.
            return Self { replicas: target, third_voter, ..self.clone() };
        }
        let dropped = |node: &NodeId| !self.is_voter(*node) && !voters.contains(node);
        let abandoned = self.holders().filter(dropped).collect();
        Self { target: Some(target), target_third_voter: third_voter, abandoned, ..self.clone() }
    }

    /// The placement once any move has ended.
    pub(super) fn arrived(&self) -> Self {
        let third_voter = self.destination_third_voter();
        Self {
            third_voter,
            restart: self.restart.clone(),
            ..Self::settled(self.destination().to_vec())
        }
    }

    pub(super) fn settled(replicas: Vec<NodeId>) -> Self {
        Self {
            replicas,
            target: None,
            abandoned: Vec::new(),
            founders: Vec::new(),
            third_voter: None,
            target_third_voter: None,
            restart: None,
        }
    }
}
