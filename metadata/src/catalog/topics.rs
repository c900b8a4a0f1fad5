//! The topics, with the indexes that make a command's cost independent of the catalog's size.

use std::collections::BTreeMap;
use std::sync::Arc;

use esker_types::{NodeId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::Placement;
use crate::settings::Overrides;
use crate::shared_map::{Differences, SharedMap};
use crate::topic_name::collision_key;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: String,
    pub overrides: Overrides,
    /// Whether the store may hold some of the topic's data, even if uploads are off now.
    pub tiered_ever: bool,
    /// No replication factor was chosen for the topic, so the factor follows the size of the
    /// cluster.
    pub default_replication: bool,
    /// The replication factor that was chosen for it, before a restore put it on one node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_width: Option<usize>,
    pub partitions: Vec<Placement>,
}

impl Topic {
    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> + use<> {
        let topic = self.id;
        (0..self.partitions.len() as i32).map(move |index| PartitionId { topic, index })
    }

    pub fn partition(&self, index: i32) -> Option<&Placement> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub(super) fn without_partitions(&self) -> Topic {
        let (name, overrides) = (self.name.clone(), self.overrides.clone());
        Topic { name, overrides, partitions: Vec::new(), ..*self }
    }
}

/// One node's share of the partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// The replicas that the node runs now, including those that are moving in or out.
    pub held: usize,
    /// The replicas and preferred leaders that the node will have once all moves have ended.
    pub replicas: usize,
    pub leaders: usize,
}

/// Stored as a list of topics. A topic's `Arc` is replaced only when that topic changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Arc<Topic>>", into = "Vec<Arc<Topic>>")]
pub struct Topics {
    by_id: SharedMap<TopicId, Arc<Topic>>,
    by_name: SharedMap<Arc<str>, TopicId>,
    by_collision_key: SharedMap<Arc<str>, TopicId>,
    totals: Totals,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Totals {
    pub partitions: usize,
    loads: BTreeMap<NodeId, Load>,
}

impl Totals {
    pub fn load(&self, node: NodeId) -> Load {
        self.loads.get(&node).copied().unwrap_or_default()
    }

    /// Replaces a partition's placement in `topic`, or adds the next partition.
    pub fn place(&mut self, topic: &mut Topic, index: usize, placement: Placement) {
        self.count(&placement, 1);
        match topic.partitions.get_mut(index) {
            Some(old) => self.count(&std::mem::replace(old, placement), -1),
            None => topic.partitions.push(placement),
        }
    }

    pub fn count(&mut self, placement: &Placement, sign: isize) {
        let add = |total: &mut usize, applies: bool| {
            *total = total.saturating_add_signed(sign * isize::from(applies));
        };
        add(&mut self.partitions, true);
        for node in placement.holders() {
            let load = self.loads.entry(node).or_default();
            add(&mut load.held, true);
            add(&mut load.replicas, placement.destination().contains(&node));
            add(&mut load.leaders, placement.destination().first() == Some(&node));
            if load.held == 0 {
                self.loads.remove(&node);
            }
        }
    }
}

impl Topics {
    pub fn by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    pub fn by_name(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_id(*self.by_name.get(name)?)
    }

    /// In order of name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<Topic>> {
        self.by_name.values().map(|id| &self.by_id[id])
    }

    /// The topics that listings and patterns find, which are all but the canary's.
    pub fn listed(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.iter().filter(|topic| topic.name != crate::topic_name::CANARY)
    }

    /// The topics that are new, gone or different since `old`.
    pub fn changes_since<'a>(&'a self, old: &'a Topics) -> Differences<'a, TopicId, Arc<Topic>> {
        self.by_id.changes_since(&old.by_id)
    }

    pub fn partition_count(&self) -> usize {
        self.totals.partitions
    }

    pub fn load(&self, node: NodeId) -> Load {
        self.totals.load(node)
    }

    pub(super) fn colliding_with(&self, name: &str) -> Option<&Arc<Topic>> {
        self.by_id(*self.by_collision_key.get(collision_key(name).as_str())?)
    }

    pub(super) fn insert(&mut self, topic: Arc<Topic>) {
        // A damaged list may repeat an id, and no name may outlast its topic.
        self.remove(topic.id);
        topic.partitions.iter().for_each(|placement| self.totals.count(placement, 1));
        self.by_name.insert(topic.name.as_str().into(), topic.id);
        self.by_collision_key.insert(collision_key(&topic.name).into(), topic.id);
        self.by_id.insert(topic.id, topic);
    }

    pub(super) fn remove(&mut self, id: TopicId) -> Option<Arc<Topic>> {
        let topic = self.by_id.remove(&id)?;
        topic.partitions.iter().for_each(|placement| self.totals.count(placement, -1));
        self.by_name.remove(topic.name.as_str());
        self.by_collision_key.remove(collision_key(&topic.name).as_str());
        Some(topic)
    }

    pub(super) fn configure(&mut self, id: TopicId, overrides: Overrides, tiered_ever: bool) {
        let Some(topic) = self.by_id.get_mut(&id).map(Arc::make_mut) else { return };
        topic.tiered_ever = tiered_ever;
        topic.overrides = overrides;
    }

    pub(super) fn place(&mut self, id: TopicId, index: usize, placement: Placement) {
        if let Some(topic) = self.by_id.get_mut(&id) {
            self.totals.place(Arc::make_mut(topic), index, placement);
        }
    }
}

impl From<Vec<Arc<Topic>>> for Topics {
    fn from(list: Vec<Arc<Topic>>) -> Self {
        let mut topics = Self::default();
        list.into_iter().for_each(|topic| topics.insert(topic));
        topics
    }
}

impl From<Topics> for Vec<Arc<Topic>> {
    fn from(topics: Topics) -> Self {
        topics.by_id.values().cloned().collect()
    }
}
