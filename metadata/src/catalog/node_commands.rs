//! Founding the cluster, and nodes joining and leaving it.

use esker_types::{NodeId, RaftGroup};

use super::{Catalog, Edit, Edits, Identity, NODES_MAX, Node, Placement, SHARDS, placement};
use crate::{CatalogError, CatalogErrorKind};

impl Catalog {
    pub(super) fn found(
        &self,
        new: Identity,
        id: NodeId,
        node: &Node,
    ) -> Result<Edits, CatalogError> {
        match self.identity {
            Some(Identity { cluster, .. }) if cluster == new.cluster => return Ok(Vec::new()),
            Some(Identity { cluster, .. }) => {
                let message = format!("This is already cluster {cluster}.");
                return Err(CatalogErrorKind::OtherCluster.because(message));
            }
            None => {}
        }
        let founders = vec![(id, node.incarnation)];
        let shard = Placement { founders, ..Placement::settled(vec![id]) };
        let mut edits = self.register(id, node)?;
        edits.push(Edit::Identify(new));
        edits.extend((0..SHARDS).map(|index| Edit::Place(RaftGroup::Shard(index), shard.clone())));
        Ok(edits)
    }

    pub(super) fn register(&self, id: NodeId, node: &Node) -> Result<Edits, CatalogError> {
        if id.0 < 0 {
            return Err(
                CatalogErrorKind::InvalidRequest.because(format!("Node id {id} is negative."))
            );
        }
        if self.removed.get(&id) == Some(&node.incarnation) {
            return Err(CatalogErrorKind::UnknownNode.because(format!(
                "Node {id} was removed from the cluster. It can join with an empty data directory."
            )));
        }
        if node.feature_level < self.feature_level {
            return Err(node.feature_level.unsupported_error(id, self.feature_level));
        }
        let known = self.nodes.get(&id);
        if known.is_none() && self.nodes.len() >= NODES_MAX {
            return Err(CatalogErrorKind::Limit
                .because(format!("A cluster has at most {NODES_MAX} nodes.")));
        }
        let draining = known.unwrap_or(node).draining;
        let mut edits = self.put_node(id, Node { draining, ..node.clone() });
        edits.extend(self.raise_level(id, Some(node.feature_level)));
        // Of all the nodes, only one that has just joined is known to be up.
        let avoided = match known {
            Some(_) => Vec::new(),
            None => Vec::from_iter(self.nodes.keys().copied()),
        };
        placement::place_shards(self, &avoided, &mut edits);
        Ok(edits)
    }

    pub(super) fn drain(&self, id: NodeId, draining: bool) -> Result<Edits, CatalogError> {
        let node = self.node(id)?;
        if draining && self.nodes.iter().all(|(other, node)| *other == id || node.draining) {
            let message = format!("Node {id} is the last one that takes replicas.");
            return Err(CatalogErrorKind::InvalidRequest.because(message));
        }
        let mut edits = self.put_node(id, Node { draining, ..node.clone() });
        placement::place_shards(self, &[], &mut edits);
        Ok(edits)
    }

    pub(super) fn remove(&self, id: NodeId) -> Result<Edits, CatalogError> {
        self.node(id)?;
        let shards = self.shards.iter().filter(|shard| shard.is_held_by(id)).count();
        match self.partitions_held_by(id) + shards {
            0 => {
                let mut edits = vec![Edit::RemoveNode(id)];
                edits.extend(self.raise_level(id, None));
                placement::place_shards(self, &[], &mut edits);
                Ok(edits)
            }
            held => Err(CatalogErrorKind::InvalidRequest
                .because(format!("Node {id} still holds {held} replica(s): drain it first."))),
        }
    }

    pub(crate) fn node(&self, id: NodeId) -> Result<&Node, CatalogError> {
        let unknown = || CatalogErrorKind::UnknownNode.because(format!("There is no node {id}."));
        self.nodes.get(&id).ok_or_else(unknown)
    }

    fn put_node(&self, id: NodeId, node: Node) -> Edits {
        let mut edits = Vec::new();
        if !self.nodes.contains_key(&id) {
            let mut nodes = self.nodes.clone();
            nodes.insert(id, node.clone());
            let widened = placement::widen(self, &nodes).into_iter();
            edits
                .extend(widened.map(|(unit, now, target)| Edit::Place(unit, now.aimed_at(target))));
        }
        edits.extend((self.nodes.get(&id) != Some(&node)).then_some(Edit::PutNode(id, node)));
        edits
    }
}
