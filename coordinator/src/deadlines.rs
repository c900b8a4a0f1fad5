//! A set of named timers.

use std::collections::{BTreeMap, BTreeSet};

/// Names in order of when each falls due.
#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    by_name: BTreeMap<String, u64>,
    by_time: BTreeSet<(u64, String)>,
}

impl Deadlines {
    pub fn set(&mut self, name: &str, deadline: Option<u64>) {
        if self.by_name.get(name).copied() == deadline {
            return;
        }
        if let Some((name, old)) = self.by_name.remove_entry(name) {
            self.by_time.remove(&(old, name));
        }
        if let Some(deadline) = deadline {
            self.by_name.insert(name.to_owned(), deadline);
            self.by_time.insert((deadline, name.to_owned()));
        }
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.by_name.get(name).copied()
    }

    pub fn next(&self) -> Option<u64> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    pub fn due(&self, now_ms: u64) -> Option<String> {
        self.by_time.first().filter(|(at, _)| *at <= now_ms).map(|(_, name)| name.clone())
    }
}
