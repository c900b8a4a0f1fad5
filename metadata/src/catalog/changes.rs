//! What differs between two versions of the catalog, for whatever has to keep in step with it.
//!
//! Two versions share the topics that have not changed, so finding the others does not visit them.

use std::collections::BTreeSet;
use std::sync::Arc;

use esker_types::{PartitionId, RaftGroup, TopicId};

use super::{Catalog, Placement, Topic};

impl Catalog {
    /// Whether a topic that has not changed has the same settings as in `other`.
    pub fn has_same_defaults(&self, other: &Catalog) -> bool {
        self.feature_level == other.feature_level
            && self.has_store() == other.has_store()
            && self.cluster_overrides == other.cluster_overrides
    }

    /// The partitions that have come, gone or moved since `old`, and all partitions of each topic
    /// that has been altered, deleted or recovered.
    pub fn changed_partitions(&self, old: &Catalog) -> Vec<PartitionId> {
        let live = self.topics.changes_since(&old.topics).map(|(id, ..)| *id);
        let deleted = self.recoverable.changes_since(&old.recoverable).map(|(id, ..)| *id);
        let mut changed = Vec::new();
        for topic in BTreeSet::from_iter(live.chain(deleted)) {
            let is_altered = self.definition(topic) != old.definition(topic);
            let (before, after) = (old.partitions(topic), self.partitions(topic));
            for index in 0..before.len().max(after.len()) {
                if is_altered || before.get(index) != after.get(index) {
                    changed.push(PartitionId { topic, index: index as i32 });
                }
            }
        }
        changed
    }

    /// A topic apart from its placements, and whether it is deleted.
    fn definition(&self, id: TopicId) -> Option<(Topic, bool)> {
        Some((self.placed_topic(id)?.without_partitions(), self.recoverable.by_id(id).is_some()))
    }

    fn partitions(&self, id: TopicId) -> &[Placement] {
        self.placed_topic(id).map(|topic| topic.partitions.as_slice()).unwrap_or_default()
    }
}

/// The Raft groups whose placement meets a condition, kept up to date as the catalog changes.
#[derive(Default)]
pub struct MatchingPlacements {
    catalog: Arc<Catalog>,
    groups: BTreeSet<RaftGroup>,
}

impl MatchingPlacements {
    /// `matches` must be the same condition in every call.
    pub fn follow(&mut self, catalog: &Arc<Catalog>, matches: impl Fn(&Placement) -> bool) {
        let shard_count = catalog.shards.len().max(self.catalog.shards.len());
        let shards = (0..shard_count as u16).map(RaftGroup::Shard);
        let partitions = catalog.changed_partitions(&self.catalog);
        for group in shards.chain(partitions.into_iter().map(RaftGroup::Partition)) {
            match catalog.placement(group).is_some_and(&matches) {
                true => self.groups.insert(group),
                false => self.groups.remove(&group),
            };
        }
        self.catalog = catalog.clone();
    }

    pub fn iter(&self) -> impl Iterator<Item = (RaftGroup, &Placement)> {
        self.groups.iter().filter_map(|group| Some((*group, self.catalog.placement(*group)?)))
    }
}
