//! A group's committed position. One client commits 0, 1, 2 and so on, one at a time.

use std::collections::BTreeSet;

#[derive(Clone, Default)]
pub struct Position {
    next: i64,
    /// The highest that was acknowledged or read.
    floor: Option<i64>,
    /// These got no answer. As in Kafka, each may still arrive after a later one.
    unanswered: BTreeSet<i64>,
}

impl Position {
    pub fn propose(&mut self) -> i64 {
        self.unanswered.insert(self.next);
        self.next += 1;
        self.next - 1
    }

    pub fn answered(&mut self, position: i64, is_committed: bool) {
        self.unanswered.remove(&position);
        self.floor = self.floor.max(is_committed.then_some(position));
    }

    pub fn fetched(&mut self, position: i64) {
        assert!(position < self.next, "position {position} was never committed");
        if let Some(floor) = self.floor.filter(|_| !self.unanswered.contains(&position)) {
            assert!(position >= floor, "a committed position went back from {floor} to {position}");
        }
        self.floor = self.floor.max(Some(position));
    }
}
