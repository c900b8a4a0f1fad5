//! Taking over another cluster's topics, either in a restore or only to read them.

use std::sync::Arc;

use esker_access::Access;
use esker_types::{NodeId, TopicId};

use super::topic_commands::width;
use super::{
    Catalog, Edit, Edits, Identity, Node, Placement, RecoverableTopic, SHARDS, Topic, Topics,
};
use crate::CatalogError;
use crate::settings::ClusterOverrides;

/// How far a restore advances the version and the next producer id. The old cluster may have kept
/// running after it last published its catalog.
const RESTORE_GAP: u32 = u32::MAX;

impl Catalog {
    /// The catalog of a restored cluster. It starts with one node, and its Raft groups gain
    /// replicas as other nodes join.
    pub fn restored(&self, identity: Identity, id: NodeId, node: Node) -> Catalog {
        let founders = vec![(id, node.incarnation)];
        let alone = Placement { founders, ..Placement::settled(vec![id]) };
        let restore = |topic: &Arc<Topic>| {
            let chosen = width(topic).max(topic.restored_width.unwrap_or(1));
            let restored_width = (!topic.default_replication).then_some(chosen);
            Arc::new(Topic { restored_width, ..topic.placed(&alone) })
        };
        let topics = Vec::from_iter(self.topics.iter().map(restore));
        let recoverable = (self.recoverable.iter())
            .map(|deleted| RecoverableTopic { topic: restore(&deleted.topic), ..*deleted });
        let recoverable = Vec::from_iter(recoverable);
        Catalog {
            version: self.version.saturating_add(RESTORE_GAP.into()),
            identity: Some(identity),
            topics: topics.into(),
            recoverable: recoverable.into(),
            nodes: [(id, node)].into(),
            removed: [].into(),
            deleted: self.deleted.clone(),
            shards: vec![alone; SHARDS.into()],
            group_overrides: self.group_overrides.clone(),
            access: self.access.clone(),
            feature_level: self.feature_level,
            history: self.history.clone(),
            cluster_overrides: self.cluster_overrides.clone(),
            node_overrides: [].into(),
            next_producer_id: self.next_producer_id.saturating_add(RESTORE_GAP.into()),
        }
    }

    pub(super) fn follow(
        &self,
        topics: &Topics,
        changed: Option<&[TopicId]>,
        access: &Access,
        settings: &ClusterOverrides,
        node: NodeId,
    ) -> Result<Edits, CatalogError> {
        self.node(node)?;
        let alone = Placement::settled(vec![node]);
        let wanted = topics.iter().map(|topic| Arc::new(topic.placed(&alone)));
        let wanted = Topics::from(wanted.collect::<Vec<_>>());
        let replaced = match changed {
            Some(ids) => Vec::from_iter(ids.iter().filter_map(|id| self.topics.by_id(*id))),
            None => Vec::from_iter(self.topics.iter()),
        };
        let stale = replaced.into_iter().filter(|old| wanted.by_id(old.id) != Some(old));
        let fresh = wanted.iter().filter(|new| self.topics.by_id(new.id) != Some(new));
        let dropped = stale.map(|old| Edit::DropTopic(old.id));
        let added = fresh.map(|new| Edit::AddTopic(Topic::clone(new)));
        let access = (*access != self.access).then(|| Edit::ReplaceAccess(access.clone()));
        let settings =
            (*settings != self.cluster_overrides).then(|| Edit::ConfigureCluster(settings.clone()));
        Ok(dropped.chain(added).chain(access).chain(settings).collect())
    }
}

impl Topic {
    fn placed(&self, placement: &Placement) -> Topic {
        Topic { partitions: vec![placement.clone(); self.partitions.len()], ..self.clone() }
    }
}
