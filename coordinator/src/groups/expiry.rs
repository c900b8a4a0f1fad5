//! The expiry of committed offsets, and of groups that have none left.

use super::group::{Group, Phase};
use crate::step::Context;
use crate::topics::ReadableTopics;
use esker_coordinator_state::change::Change;

/// Drops the offsets that have been neither subscribed to nor committed for the retention time.
/// Deletes an empty group that has no offsets left.
pub(crate) fn expire(group: &Group, context: &mut Context) {
    let record = context.state.groups.get(&group.id);
    let Some(record) = record.filter(|_| !context.state.staged.contains_key(&group.id)) else {
        return;
    };
    let Some(subscribed) = group.topics(context.catalog) else { return };
    let emptied_wall_ms = match group.phase {
        _ if context.check_catalog().is_err() => return,
        _ if group.is_empty() => record.generation.settled_wall_ms,
        Phase::Empty | Phase::Stable => i64::MIN,
        Phase::Joining | Phase::Syncing => return,
    };
    let retention_ms = context.catalog.cluster_overrides.offsets_retention_ms();
    let expired = record.offsets.iter().filter(|(id, committed)| {
        let Some(topic) = context.catalog.readable_by_id(id.topic) else {
            return context.catalog.recoverable.by_id(id.topic).is_none();
        };
        let expires_wall_ms = match committed.retention_ms {
            Some(chosen_ms) => committed.wall_ms.saturating_add_unsigned(chosen_ms),
            None => {
                let used_wall_ms = committed.wall_ms.max(emptied_wall_ms);
                used_wall_ms.saturating_add_unsigned(retention_ms)
            }
        };
        expires_wall_ms <= context.now.expiry_ms && !subscribed.contains(topic.name.as_str())
    });
    let partitions: Vec<_> = expired.map(|(id, _)| *id).collect();
    if group.member_count() == 0 && partitions.len() == record.offsets.len() {
        context.record(Change::DeleteGroup { group: group.id.clone() });
    } else if !partitions.is_empty() {
        context.record(Change::DeleteOffsets { group: group.id.clone(), partitions });
    }
}
