//! The topics that the catalog's last few versions have changed, so that a fetch session need not
//! read its other partitions again.
//!
//! The node keeps this for all sessions. If each kept the catalog that it last saw, idle connections
//! could hold many old catalogs in memory.

use std::collections::VecDeque;
use std::sync::Arc;

use esker_metadata::catalog::Catalog;
use esker_types::TopicId;
use parking_lot::Mutex;

const STEPS_MAX: usize = 256;
/// A step that changes more is taken to change all.
const TOPICS_PER_STEP_MAX: usize = 16;

/// A request names a topic in either way.
type NamedTopic = (TopicId, Arc<str>);

#[derive(Default)]
pub struct ChangedTopics(Mutex<Steps>);

#[derive(Default)]
struct Steps {
    latest: Arc<Catalog>,
    /// Each earlier version that was seen, with the topics in which the next one differs from it.
    earlier: VecDeque<(u64, Vec<NamedTopic>)>,
}

impl ChangedTopics {
    /// The topics that have changed from `version` to `catalog`, and perhaps some that have changed
    /// after it. Returns `None` if any topic's answers may have changed.
    pub fn since(&self, version: u64, catalog: &Arc<Catalog>) -> Option<Vec<NamedTopic>> {
        if version == catalog.version {
            return Some(Vec::new());
        }
        let mut steps = self.0.lock();
        if catalog.version > steps.latest.version {
            steps.advance(catalog);
        }
        let first = steps.earlier.iter().rposition(|(earlier, _)| *earlier == version)?;
        let mut changed = Vec::new();
        for (_, topics) in steps.earlier.range(first..) {
            changed.extend_from_slice(topics);
        }
        Some(changed)
    }
}

impl Steps {
    fn advance(&mut self, catalog: &Arc<Catalog>) {
        match differing_topics(&self.latest, catalog) {
            Some(topics) => self.earlier.push_back((self.latest.version, topics)),
            None => self.earlier.clear(),
        }
        if self.earlier.len() > STEPS_MAX {
            self.earlier.pop_front();
        }
        self.latest = catalog.clone();
    }
}

fn differing_topics(old: &Catalog, new: &Catalog) -> Option<Vec<NamedTopic>> {
    if !new.has_same_defaults(old) || new.nodes != old.nodes || new.access != old.access {
        return None;
    }
    let mut topics = Vec::new();
    for (id, before, after) in new.topics.changes_since(&old.topics) {
        // A recovery may have given the topic another name.
        for topic in before.into_iter().chain(after) {
            let named: NamedTopic = (*id, topic.name.as_str().into());
            if topics.last() != Some(&named) {
                topics.push(named);
            }
        }
        if topics.len() > TOPICS_PER_STEP_MAX {
            return None;
        }
    }
    Some(topics)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use esker_metadata::catalog::{FeatureLevel, Topic};
    use uuid::Uuid;

    use super::*;

    fn named(number: u128) -> NamedTopic {
        (TopicId(Uuid::from_u128(number)), format!("t{number}").into())
    }

    fn catalog(version: u64, numbers: Range<u128>) -> Arc<Catalog> {
        let topics = numbers.map(named).map(|(id, name)| {
            Arc::new(Topic {
                id,
                name: name.to_string(),
                overrides: Default::default(),
                tiered_ever: false,
                default_replication: false,
                restored_width: None,
                partitions: Vec::new(),
            })
        });
        Arc::new(Catalog { version, topics: Vec::from_iter(topics).into(), ..Catalog::default() })
    }

    #[test]
    fn only_the_changed_topics_are_named_unless_a_change_may_concern_all() {
        let changed = ChangedTopics::default();
        assert_eq!(changed.since(0, &catalog(1, 0..100)), None);
        assert_eq!(changed.since(1, &catalog(2, 0..101)), Some(vec![named(100)]));
        let latest = catalog(4, 1..101);
        assert_eq!(changed.since(1, &latest), Some(vec![named(100), named(0)]));
        assert_eq!(changed.since(2, &latest), Some(vec![named(0)]));
        assert_eq!(changed.since(3, &latest), None, "that version was never seen");

        let upgraded =
            Catalog { version: 5, feature_level: FeatureLevel::LATEST, ..Catalog::clone(&latest) };
        assert_eq!(changed.since(4, &Arc::new(upgraded)), None);
    }
}
