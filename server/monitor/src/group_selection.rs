//! Which of a shard's groups have their lag watched: those that have committed most recently.
//!
//! A shard can hold a million offsets, and takes no commits while they are read. So most rounds rank
//! only the groups that are watched already, and those with new records in `__consumer_offsets`.

use std::collections::BTreeSet;

use esker_coordinator::CoordinatorState;
use esker_types::Offset;

const GROUPS_MAX: usize = 1000;
const POSITIONS_MAX: usize = 50_000;
/// Ranking all groups lets idle ones take the places of those that were deleted.
const ROUNDS_BETWEEN_FULL_SCANS: u32 = 60;

/// It holds for one leader's term.
#[derive(Default)]
pub struct GroupSelection {
    names: Vec<String>,
    /// The end of the shard's offsets log at the last round.
    log_end: Offset,
    rounds_until_full_scan: u32,
}

impl GroupSelection {
    /// Returns the groups to watch in this round, the latest to commit first.
    pub fn update(&mut self, state: &CoordinatorState) -> Vec<String> {
        let mut ranked = Vec::new();
        for name in self.candidates(state) {
            let last_commit_ms = state.offsets(name).map(|(_, it)| it.wall_ms).max();
            ranked.extend(last_commit_ms.map(|ms| (ms, name)));
        }
        ranked.sort();
        let (mut names, mut position_count) = (Vec::new(), 0);
        for (_, name) in ranked.into_iter().rev().take(GROUPS_MAX) {
            if position_count >= POSITIONS_MAX {
                break;
            }
            position_count += state.offsets(name).count();
            names.push(name.to_owned());
        }
        self.names.clone_from(&names);
        self.log_end = state.offsets_log.as_ref().map_or(Offset(0), |log| log.end());
        self.rounds_until_full_scan =
            self.rounds_until_full_scan.checked_sub(1).unwrap_or(ROUNDS_BETWEEN_FULL_SCANS);
        names
    }

    /// The groups whose offsets this round reads.
    fn candidates<'a>(&'a self, state: &'a CoordinatorState) -> BTreeSet<&'a str> {
        match &state.offsets_log {
            Some(log) if self.rounds_until_full_scan > 0 => {
                let changed = log.entries_from(self.log_end).map(|(_, entry, _)| &*entry.group);
                changed.chain(self.names.iter().map(String::as_str)).collect()
            }
            _ => state.groups().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use esker_coordinator::{Change, Committed};
    use esker_coordinator_state::offsets_log::RecordStamp;
    use esker_types::{PartitionId, TopicId};

    use super::*;

    fn commit(state: &mut CoordinatorState, group: &str, wall_ms: i64) {
        let id = PartitionId { topic: TopicId::default(), index: 0 };
        let committed = Committed {
            offset: Offset(1),
            leader_epoch: 0,
            metadata: "".into(),
            wall_ms,
            retention_ms: None,
        };
        let (group, offsets) = (group.to_owned(), vec![(id, committed)]);
        state.apply(Change::Commit { group, catalog_version: 0, offsets });
    }

    #[test]
    fn a_round_reads_only_the_groups_that_are_watched_or_have_changed() {
        let (mut state, mut selection) = (CoordinatorState::default(), GroupSelection::default());
        let mut stamp =
            RecordStamp { epoch: 1, wall_ms: 0, expiry_ms: 0, topics: Default::default() };
        stamp.topics.insert(TopicId::default(), "events".into());
        state.apply(Change::StampRecords(stamp));
        for number in 0..3000_i64 {
            commit(&mut state, &number.to_string(), number);
        }
        let ranked_afresh = |state: &CoordinatorState| GroupSelection::default().update(state);
        let latest = Vec::from_iter((2000..3000_i64).rev().map(|number| number.to_string()));
        assert_eq!(selection.update(&state), latest);
        assert_eq!(selection.candidates(&state).len(), GROUPS_MAX);

        commit(&mut state, "7", 3000);
        commit(&mut state, "new", 3001);
        assert_eq!(selection.candidates(&state).len(), GROUPS_MAX + 2);
        assert_eq!(selection.update(&state), ranked_afresh(&state));

        state.apply(Change::DeleteGroup { group: "new".to_owned() });
        assert_eq!(selection.update(&state)[0], "7");
        for _ in 0..ROUNDS_BETWEEN_FULL_SCANS {
            selection.update(&state);
        }
        assert_eq!(selection.update(&state), ranked_afresh(&state));
    }
}
