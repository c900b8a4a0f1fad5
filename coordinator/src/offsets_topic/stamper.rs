//! The leader's part: it supplies the epoch, the time and the topic names that records need, and
//! that replicas may not take from their own clocks and catalogs.
//!
//! A shard's first stamp starts its log. A shard without groups stores none.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use esker_metadata::catalog::Catalog;
use esker_types::TopicId;

use crate::step::Context;
use crate::topics::{OFFSETS_TOPIC_LEVEL, ReadableTopics};
use esker_coordinator_state::change::Change;
use esker_coordinator_state::offsets_log::{OffsetsLog, RecordStamp};
use esker_coordinator_state::shard::CoordinatorState;

#[derive(Debug)]
pub(crate) struct Stamper {
    epoch: i32,
    /// The topics whose names the log has, or `None` until the log has started.
    named: Option<BTreeSet<TopicId>>,
}

impl Stamper {
    pub fn resume(log: Option<&OffsetsLog>, epoch: i32) -> Stamper {
        Stamper { epoch, named: log.map(|log| log.topics().collect()) }
    }

    /// Forgets the names of deleted topics, and returns those topics. The caller removes their
    /// offsets before a new topic of the same name gets any.
    pub fn take_deleted_topics(&mut self, catalog: &Catalog) -> BTreeSet<TopicId> {
        let named = self.named.iter_mut();
        named.flat_map(|it| it.extract_if(.., |id| catalog.readable_by_id(*id).is_none())).collect()
    }

    /// Call this after each step. Puts a stamp before the step's changes, if they need one.
    pub fn stamp(&mut self, context: &mut Context) {
        let changes = &context.step.changes;
        let mut topics = BTreeMap::new();
        let mut name = |named: &mut BTreeSet<TopicId>, id| {
            if named.contains(&id) {
                return;
            }
            if let Some(topic) = context.catalog.readable_by_id(id) {
                named.insert(id);
                topics.insert(id, Arc::from(topic.name.as_str()));
            }
        };
        match &mut self.named {
            Some(named) if changes.iter().any(Change::concerns_groups) => {
                changes.iter().flat_map(topics_in_change).for_each(|id| name(named, id));
            }
            None if may_start(context) => {
                let named = self.named.insert(BTreeSet::new());
                topics_in_state(context.state).for_each(|id| name(named, id));
            }
            _ => return,
        }
        let (wall_ms, expiry_ms) = (context.now.wall_ms, context.now.expiry_ms);
        let stamp = RecordStamp { epoch: self.epoch, wall_ms, expiry_ms, topics };
        // The leader's own copy of the state keeps no log, so the stamp is not applied to it.
        context.step.changes.insert(0, Change::StampRecords(stamp));
    }
}

fn may_start(context: &Context) -> bool {
    context.catalog.feature_level >= OFFSETS_TOPIC_LEVEL
        && context.check_catalog().is_ok()
        && !context.state.groups.is_empty()
}

/// Staged offsets are named at once, because their transaction's marker may be handled by a leader
/// whose catalog lacks the topic.
fn topics_in_change(change: &Change) -> impl Iterator<Item = TopicId> {
    let (committed, staged) = match change {
        Change::Commit { offsets, .. } => (offsets.as_slice(), None),
        Change::Stage { staged, .. } => (&[][..], Some(&staged.offsets)),
        _ => (&[][..], None),
    };
    let staged = staged.into_iter().flat_map(BTreeMap::keys);
    committed.iter().map(|(id, _)| id).chain(staged).map(|id| id.topic)
}

fn topics_in_state(state: &CoordinatorState) -> impl Iterator<Item = TopicId> {
    let committed = state.groups.values().flat_map(|group| group.offsets.keys());
    let staged = state.staged().flat_map(|(_, _, staged)| staged.offsets.keys());
    committed.chain(staged).map(|id| id.topic)
}
