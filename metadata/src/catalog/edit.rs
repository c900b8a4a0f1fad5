//! The changes that the catalog's log carries.
//!
//! An edit holds a result, and applying it checks nothing and chooses nothing. So every release
//! that can read an edit reaches the same catalog by it. Edits are stored: the meaning of one never
//! changes, and a new kind needs a new [`FeatureLevel`].

use std::sync::Arc;

use esker_access::Access;
use esker_types::{NodeId, RaftGroup, TopicId};
use serde::{Deserialize, Serialize};

use super::{
    Catalog, FeatureLevel, Identity, Node, Placement, RecoverableTopic, Tombstone, Topic, WriterId,
};
use crate::settings::{ClusterOverrides, GroupOverrides, Overrides};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Edit {
    Identify(Identity),
    RaiseFeatureLevel(FeatureLevel),
    PutNode(NodeId, Node),
    RemoveNode(NodeId),
    AddTopic(Topic),
    /// Replaces a topic, or a recoverable one, with a tombstone.
    DeleteTopic(TopicId),
    /// Removes a topic and leaves no tombstone, since its objects belong to another cluster.
    DropTopic(TopicId),
    ForgetDeleted(TopicId),
    Configure {
        topic: TopicId,
        overrides: Overrides,
        tiered_ever: bool,
    },
    ConfigureGroup(Arc<str>, GroupOverrides),
    Place(RaftGroup, Placement),
    NextProducerId(i64),
    Access(esker_access::Edit),
    ReplaceAccess(Access),
    /// Comes with the first change that a process makes after another process has made one.
    ChangeWriter(WriterId),
    ConfigureCluster(ClusterOverrides),
    ConfigureNode(NodeId, ClusterOverrides),
    DeleteRecoverably(TopicId),
    SetDeletionTime(TopicId, i64),
    RecoverTopic(TopicId, String),
}

pub(super) type Edits = Vec<Edit>;

impl Catalog {
    /// Applies the edits of one command.
    pub(super) fn apply_edits(&mut self, edits: Edits) {
        self.version += u64::from(!edits.is_empty());
        edits.into_iter().for_each(|edit| self.apply_edit(edit));
    }

    fn apply_edit(&mut self, edit: Edit) {
        match edit {
            Edit::Identify(identity) => self.identity = Some(identity),
            Edit::RaiseFeatureLevel(level) => self.feature_level = level,
            Edit::PutNode(id, node) => {
                self.nodes.insert(id, node);
            }
            Edit::RemoveNode(id) => {
                self.node_overrides.remove(&id);
                self.removed.extend(self.nodes.remove(&id).map(|node| (id, node.incarnation)));
            }
            Edit::AddTopic(topic) => self.topics.insert(Arc::new(topic)),
            Edit::DeleteTopic(id) => {
                if let Some(topic) = self.topics.remove(id).or_else(|| self.recoverable.remove(id))
                {
                    let partitions = topic.partitions.len() as i32;
                    self.deleted
                        .insert(id, Tombstone { partitions, tiered_ever: topic.tiered_ever });
                }
            }
            Edit::DeleteRecoverably(id) => {
                if let Some(topic) = self.topics.remove(id) {
                    let version = self.version;
                    self.recoverable.insert(RecoverableTopic { topic, version, deleted_ms: None });
                }
            }
            Edit::SetDeletionTime(id, time_ms) => self.recoverable.set_deleted_ms(id, time_ms),
            Edit::RecoverTopic(id, name) => {
                if let Some(topic) = self.recoverable.remove(id) {
                    self.topics.insert(Arc::new(Topic { name, ..Arc::unwrap_or_clone(topic) }));
                }
            }
            Edit::DropTopic(id) => {
                self.topics.remove(id);
            }
            Edit::ForgetDeleted(id) => {
                self.deleted.remove(&id);
            }
            Edit::Configure { topic, overrides, tiered_ever } => {
                self.topics.configure(topic, overrides, tiered_ever);
            }
            Edit::ConfigureGroup(group, overrides) => {
                match overrides == GroupOverrides::default() {
                    true => self.group_overrides.remove(&group),
                    false => self.group_overrides.insert(group, overrides),
                };
            }
            Edit::Place(RaftGroup::Partition(id), placement) => {
                match self.recoverable.by_id(id.topic) {
                    Some(_) => self.recoverable.place(id.topic, id.index as usize, placement),
                    None => self.topics.place(id.topic, id.index as usize, placement),
                }
            }
            Edit::Place(RaftGroup::Shard(index), placement) => {
                match self.shards.get_mut(usize::from(index)) {
                    Some(shard) => *shard = placement,
                    None => self.shards.push(placement),
                }
            }
            // The catalog's own members follow from its nodes.
            Edit::Place(RaftGroup::Catalog, _) => {}
            Edit::ChangeWriter(writer) => self.history.push(self.version, writer),
            Edit::ConfigureCluster(overrides) => self.cluster_overrides = overrides,
            Edit::ConfigureNode(id, overrides) => {
                match overrides.is_empty() {
                    true => self.node_overrides.remove(&id),
                    false => self.node_overrides.insert(id, overrides),
                };
            }
            Edit::NextProducerId(next) => self.next_producer_id = next,
            Edit::Access(edit) => self.access.apply(edit),
            Edit::ReplaceAccess(access) => self.access = access,
        }
    }
}
