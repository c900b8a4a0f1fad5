//! The committed offsets in deleted topics that can still be recovered.

use std::collections::BTreeMap;

use esker_types::{PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::offsets::Committed;

/// One topic's offsets, by group.
pub type GroupOffsets = BTreeMap<String, Vec<(PartitionId, Committed)>>;

/// No group has these offsets, so clients see them as deleted, and a group can end without them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAsideOffsets {
    pub(crate) topics: BTreeMap<TopicId, GroupOffsets>,
    count: usize,
}

impl SetAsideOffsets {
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn topics(&self) -> impl Iterator<Item = TopicId> {
        self.topics.keys().copied()
    }

    pub fn of(&self, topic: TopicId) -> GroupOffsets {
        self.topics.get(&topic).cloned().unwrap_or_default()
    }

    pub(crate) fn insert(&mut self, group: &str, id: PartitionId, committed: Committed) {
        let offsets = self.topics.entry(id.topic).or_default().entry(group.to_owned()).or_default();
        match offsets.binary_search_by_key(&id, |(id, _)| *id) {
            Ok(index) => offsets[index].1 = committed,
            Err(index) => {
                offsets.insert(index, (id, committed));
                self.count += 1;
            }
        }
    }

    pub(crate) fn remove(&mut self, topic: TopicId) {
        let groups = self.topics.remove(&topic).unwrap_or_default();
        self.count = self.count.saturating_sub(groups.values().map(Vec::len).sum());
    }
}
