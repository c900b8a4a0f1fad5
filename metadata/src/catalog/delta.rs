//! The difference between two versions of the catalog, in the form that the bucket stores.
//!
//! Unlike the log's entries, a delta holds only the final state of whatever has changed, however many
//! versions it spans.

use std::sync::Arc;

use esker_access::Access;
use esker_types::TopicId;
use esker_types::envelope::{FormatError, pack, unpack};
use serde::{Deserialize, Serialize};

use super::entry::Header;
use super::{Catalog, FeatureLevel, Placement, ReadError, RecoverableTopic, Tombstone, Topic};
use crate::settings::GroupOverrides;

/// In the lists of pairs, a key without a value has been removed.
#[derive(Serialize, Deserialize)]
struct Delta {
    version: u64,
    feature_level: FeatureLevel,
    next_producer_id: i64,
    /// The fields that do not grow with the topics, the groups or the users, if any has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cluster: Option<Catalog>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    topics: Vec<(TopicId, Option<TopicDelta>)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    recoverable: Vec<(TopicId, Option<RecoverableTopic>)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    deleted: Vec<(TopicId, Option<Tombstone>)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    group_overrides: Vec<(Arc<str>, Option<GroupOverrides>)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    access: Vec<esker_access::Edit>,
}

/// A topic that is new or has changed.
#[derive(Serialize, Deserialize)]
struct TopicDelta {
    /// Its `partitions` are those that are new, and follow the `kept` ones.
    topic: Topic,
    /// How many partitions it takes over from the earlier version.
    #[serde(default, skip_serializing_if = "is_zero")]
    kept: usize,
    /// Those of the kept partitions whose placement has changed, by index.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    moved: Vec<(usize, Placement)>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl TopicDelta {
    fn between(old: Option<&Arc<Topic>>, new: &Topic) -> TopicDelta {
        let before = old.map(|old| old.partitions.as_slice()).unwrap_or_default();
        let kept = before.len().min(new.partitions.len());
        let moved = (0..kept).filter(|&index| before[index] != new.partitions[index]);
        TopicDelta {
            topic: Topic {
                partitions: new.partitions[kept..].to_vec(),
                ..new.without_partitions()
            },
            kept,
            moved: moved.map(|index| (index, new.partitions[index].clone())).collect(),
        }
    }

    /// Returns `None` if `old` lacks a partition that the delta keeps.
    fn applied_to(self, old: Option<&Arc<Topic>>) -> Option<Topic> {
        let before = old.map(|old| old.partitions.as_slice()).unwrap_or_default();
        let (mut topic, mut partitions) = (self.topic, before.get(..self.kept)?.to_vec());
        for (index, placement) in self.moved {
            *partitions.get_mut(index)? = placement;
        }
        partitions.append(&mut topic.partitions);
        Some(Topic { partitions, ..topic })
    }
}

impl Catalog {
    /// The packed delta that leads from `base` to this catalog. There is none if `base` holds a
    /// credential that this catalog does not, because a copy of `base` must then not be kept.
    pub fn delta_from(&self, base: &Catalog) -> Option<Vec<u8>> {
        let access = self.access.edits_since(&base.access)?;
        let topics = self.topics.changes_since(&base.topics);
        let recoverable = self.recoverable.changes_since(&base.recoverable);
        let deleted = self.deleted.changes_since(&base.deleted);
        let groups = self.group_overrides.changes_since(&base.group_overrides);
        let cluster = self.cluster_fields();
        Some(pack(&Delta {
            version: self.version,
            feature_level: self.feature_level,
            next_producer_id: self.next_producer_id,
            cluster: (cluster != base.cluster_fields()).then_some(cluster),
            topics: topics
                .map(|(id, old, new)| (*id, new.map(|new| TopicDelta::between(old, new))))
                .collect(),
            recoverable: recoverable.map(|(id, _, new)| (*id, new.cloned())).collect(),
            deleted: deleted.map(|(id, _, new)| (*id, new.copied())).collect(),
            group_overrides: groups.map(|(id, _, new)| (id.clone(), new.cloned())).collect(),
            access,
        }))
    }

    /// The catalog that `delta` leads to from this one, on a node that supports levels up to
    /// `supported`.
    pub fn with_delta(&self, delta: &[u8], supported: FeatureLevel) -> Result<Catalog, ReadError> {
        unpack::<Header>(delta)?.check(supported)?;
        let delta: Delta = unpack(delta)?;
        let mut next = Catalog {
            version: delta.version,
            next_producer_id: delta.next_producer_id,
            topics: self.topics.clone(),
            recoverable: self.recoverable.clone(),
            deleted: self.deleted.clone(),
            group_overrides: self.group_overrides.clone(),
            access: self.access.clone(),
            ..delta.cluster.unwrap_or_else(|| self.cluster_fields())
        };
        // All of them go first, because one may have taken the name of another.
        for (id, _) in &delta.topics {
            next.topics.remove(*id);
        }
        for (id, change) in delta.topics {
            let Some(change) = change else { continue };
            let Some(topic) = change.applied_to(self.topics.by_id(id)).filter(|it| it.id == id)
            else {
                let fault = format!("its change to topic {id} does not fit its base");
                return Err(FormatError::Content(fault).into());
            };
            next.topics.insert(Arc::new(topic));
        }
        for (id, recoverable) in delta.recoverable {
            next.recoverable.remove(id);
            if let Some(recoverable) = recoverable {
                next.recoverable.insert(recoverable);
            }
        }
        for (id, tombstone) in delta.deleted {
            match tombstone {
                Some(tombstone) => next.deleted.insert(id, tombstone),
                None => next.deleted.remove(&id),
            };
        }
        for (id, overrides) in delta.group_overrides {
            match overrides {
                Some(overrides) => next.group_overrides.insert(id, overrides),
                None => next.group_overrides.remove(&id),
            };
        }
        for edit in delta.access {
            next.access.apply(edit);
        }
        Ok(next)
    }

    /// The catalog without the fields that a delta holds by themselves.
    fn cluster_fields(&self) -> Catalog {
        Catalog {
            version: 0,
            next_producer_id: 0,
            topics: Default::default(),
            recoverable: Default::default(),
            deleted: Default::default(),
            group_overrides: Default::default(),
            access: Access::default(),
            ..self.clone()
        }
    }
}
