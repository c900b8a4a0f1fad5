//! Deleted topics that can still be recovered.
//!
//! Such a topic has no name that clients could ask for, but its partitions keep their Raft groups
//! and their placement. So recovering it changes only the catalog.

use std::sync::Arc;

use esker_types::{NodeId, TopicId};
use serde::{Deserialize, Serialize};

use super::topics::Totals;
use super::{Load, Placement, Topic};
use crate::shared_map::{Differences, SharedMap};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoverableTopic {
    pub topic: Arc<Topic>,
    /// The version of the catalog that deleted it.
    pub version: u64,
    /// A time that is not before the deletion. The catalog's leader sets it a moment afterwards.
    pub deleted_ms: Option<i64>,
}

/// Stored as a list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<RecoverableTopic>", into = "Vec<RecoverableTopic>")]
pub struct RecoverableTopics {
    by_id: SharedMap<TopicId, RecoverableTopic>,
    totals: Totals,
}

impl RecoverableTopics {
    pub fn by_id(&self, id: TopicId) -> Option<&RecoverableTopic> {
        self.by_id.get(&id)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &RecoverableTopic> {
        self.by_id.values()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// The deleted topics that are new, gone or different since `old`.
    pub fn changes_since<'a>(
        &'a self,
        old: &'a RecoverableTopics,
    ) -> Differences<'a, TopicId, RecoverableTopic> {
        self.by_id.changes_since(&old.by_id)
    }

    pub(super) fn partition_count(&self) -> usize {
        self.totals.partitions
    }

    pub(super) fn load(&self, node: NodeId) -> Load {
        self.totals.load(node)
    }

    pub(super) fn insert(&mut self, deleted: RecoverableTopic) {
        deleted.topic.partitions.iter().for_each(|placement| self.totals.count(placement, 1));
        self.by_id.insert(deleted.topic.id, deleted);
    }

    pub(super) fn remove(&mut self, id: TopicId) -> Option<Arc<Topic>> {
        let topic = self.by_id.remove(&id)?.topic;
        topic.partitions.iter().for_each(|placement| self.totals.count(placement, -1));
        Some(topic)
    }

    pub(super) fn set_deleted_ms(&mut self, id: TopicId, time_ms: i64) {
        if let Some(deleted) = self.by_id.get_mut(&id) {
            deleted.deleted_ms = Some(time_ms);
        }
    }

    pub(super) fn place(&mut self, id: TopicId, index: usize, placement: Placement) {
        if let Some(deleted) = self.by_id.get_mut(&id) {
            self.totals.place(Arc::make_mut(&mut deleted.topic), index, placement);
        }
    }
}

impl From<Vec<RecoverableTopic>> for RecoverableTopics {
    fn from(list: Vec<RecoverableTopic>) -> Self {
        let mut topics = Self::default();
        list.into_iter().for_each(|deleted| topics.insert(deleted));
        topics
    }
}

impl From<RecoverableTopics> for Vec<RecoverableTopic> {
    fn from(topics: RecoverableTopics) -> Self {
        topics.by_id.values().cloned().collect()
    }
}
