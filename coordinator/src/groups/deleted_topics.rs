//! The committed offsets of a topic that is deleted, and perhaps recovered.

use std::collections::BTreeSet;

use esker_host::rig::planted;
use esker_metadata::catalog::Catalog;
use esker_types::TopicId;

use super::table::Groups;
use crate::step::Context;
use crate::topics::ReadableTopics;
use esker_coordinator_state::change::Change;

/// Whether a topic has been deleted since `old`, or a deleted one has been recovered or has gone for
/// good. No other change to the catalog is a reason to look through a shard's topics.
pub(crate) fn any_since(catalog: &Catalog, old: &Catalog) -> bool {
    catalog.topics.changes_since(&old.topics).any(|(.., new)| new.is_none())
        || catalog.recoverable.changes_since(&old.recoverable).any(|(.., new)| new.is_none())
        || (old.offsets_topic().is_some() && catalog.offsets_topic().is_none())
}

/// Takes the offsets in these deleted topics from their groups.
pub(crate) fn remove_offsets(context: &mut Context, topics: BTreeSet<TopicId>) {
    let catalog = context.catalog;
    let is_recoverable =
        |id: &TopicId| catalog.recoverable.by_id(*id).is_some() && !planted("undo-drops-offsets");
    let (topics, gone): (BTreeSet<_>, BTreeSet<_>) = topics.into_iter().partition(is_recoverable);
    if !topics.is_empty() {
        context.record(Change::SetAsideOffsets { topics, catalog_version: catalog.version });
    }
    if !gone.is_empty() {
        context.record(Change::DeleteTopics(gone));
    }
}

/// Gives the offsets in recovered topics back to their groups, and forgets the offsets in topics
/// that can no longer be recovered. The catalog must be current.
pub(crate) fn follow_set_aside(groups: &mut Groups, context: &mut Context) {
    let catalog = context.catalog;
    let topics = context.state.set_aside.topics();
    for topic in Vec::from_iter(topics.filter(|id| catalog.recoverable.by_id(*id).is_none())) {
        if catalog.topics.by_id(topic).is_some() {
            give_back(groups, context, topic);
        }
        context.record(Change::ForgetSetAside { topic, catalog_version: catalog.version });
    }
}

const COMMIT_OFFSETS_MAX: usize = 1000;

fn give_back(groups: &mut Groups, context: &mut Context, topic: TopicId) {
    for (group, mut offsets) in context.state.set_aside.of(topic) {
        // A queue may have taken the group's name.
        if groups.open(context, &group).is_err() {
            continue;
        }
        for (id, committed) in &mut offsets {
            // A transaction may have committed a later offset while the topic was deleted.
            if let Some(later) = context.state.committed(&group, *id) {
                committed.clone_from(later);
            }
            // The time for which the topic was deleted does not count towards the offset's expiry.
            committed.wall_ms = context.now.wall_ms;
        }
        // A step can be divided into commands only between its changes.
        for offsets in offsets.chunks(COMMIT_OFFSETS_MAX) {
            let (group, catalog_version) = (group.clone(), context.catalog.version);
            context.record(Change::Commit { group, catalog_version, offsets: offsets.to_vec() });
        }
    }
}
