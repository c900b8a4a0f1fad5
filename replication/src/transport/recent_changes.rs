//! The Raft groups whose claims have changed lately, for callers that would otherwise have to look up
//! the leaders of all their groups again and again.

use std::collections::VecDeque;

use esker_types::RaftGroup;

use super::state::Transport;

const CHANGES_MAX: usize = 4096;

#[derive(Default)]
pub struct RecentChanges {
    /// How many changes there have been, including those that `latest` has dropped.
    count: u64,
    latest: VecDeque<RaftGroup>,
}

impl RecentChanges {
    pub fn push(&mut self, group: RaftGroup) {
        if self.latest.len() == CHANGES_MAX {
            self.latest.pop_front();
        }
        self.latest.push_back(group);
        self.count += 1;
    }

    fn since(&self, seen_count: &mut u64, count_max: usize) -> Option<Vec<RaftGroup>> {
        let new_count = usize::try_from(self.count - *seen_count).unwrap_or(usize::MAX);
        *seen_count = self.count;
        if new_count > count_max.min(self.latest.len()) {
            return None;
        }
        Some(self.latest.range(self.latest.len() - new_count..).copied().collect())
    }
}

impl Transport {
    /// The groups whose [leader](Transport::leader), term or in-sync replicas may have changed since the
    /// last call with the same `seen_count`, which starts at 0. Returns `None` if there have been more
    /// than `count_max` changes, or more than are remembered. Any group may then have changed.
    pub fn changed_claims(&self, seen_count: &mut u64, count_max: usize) -> Option<Vec<RaftGroup>> {
        self.claims.lock().changes.since(seen_count, count_max)
    }

    /// Call this only once [`Transport::leader`] shows the changes.
    pub(super) fn record_claim_changes(&self, groups: impl Iterator<Item = RaftGroup>) {
        let mut claims = self.claims.lock();
        groups.for_each(|group| claims.changes.push(group));
    }
}

#[test]
fn a_caller_gets_each_change_once_or_hears_that_there_were_too_many() {
    let (mut changes, mut seen_count) = (RecentChanges::default(), 0);
    let [first, second] = [0, 1].map(RaftGroup::Shard);
    changes.push(first);
    assert_eq!(changes.since(&mut seen_count, 1), Some(vec![first]));
    assert_eq!(changes.since(&mut seen_count, 1), Some(vec![]));
    changes.push(first);
    changes.push(second);
    assert_eq!(changes.since(&mut seen_count, 1), None);

    (0..=CHANGES_MAX).for_each(|_| changes.push(first));
    assert_eq!(changes.since(&mut seen_count, usize::MAX), None);
    changes.push(second);
    assert_eq!(changes.since(&mut seen_count, usize::MAX), Some(vec![second]));
}
