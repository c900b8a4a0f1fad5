//! Which processes have changed the catalog, so that two histories can be told apart.
//!
//! A node whose disk was rolled back makes the same versions again, with other changes. So a version
//! alone does not show whether a published catalog is an earlier state of this one.

use serde::{Deserialize, Serialize};

/// A bucket trails by more writers than this only after a very long outage.
const WRITERS_MAX: usize = 64;

/// A random number that a process draws when it starts.
pub type WriterId = u64;

/// Each process that has led and changed the catalog, with the first version that it made. Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct History(Vec<(u64, WriterId)>);

impl History {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn last_writer(&self) -> Option<WriterId> {
        self.0.last().map(|(_, writer)| *writer)
    }

    pub(super) fn push(&mut self, first_version: u64, writer: WriterId) {
        if self.0.len() >= WRITERS_MAX {
            self.0.remove(0);
        }
        self.0.push((first_version, writer));
    }

    /// Whether another process made `version` in `other` than in this history. `other` ends at
    /// `version`, and this history has reached it.
    pub fn has_diverged_from(&self, other: &History, version: u64) -> bool {
        let own = self.0.iter().rfind(|(first_version, _)| *first_version <= version);
        let is_forgotten = own.is_none() && self.0.len() >= WRITERS_MAX;
        !is_forgotten && own != other.0.last()
    }
}

#[cfg(test)]
mod tests {
    use esker_types::envelope::pack;

    use super::*;

    #[test]
    fn a_version_that_another_writer_made_has_diverged() {
        let published = History(vec![(1, 10)]);
        let continued = History(vec![(1, 10), (7, 20)]);
        assert!(!continued.has_diverged_from(&published, 6));
        assert!(continued.has_diverged_from(&published, 7));
        // The first release recorded no writers.
        assert!(!History(vec![(7, 20)]).has_diverged_from(&History::default(), 6));
        assert!(History(vec![(7, 20)]).has_diverged_from(&History::default(), 7));

        let mut long = published.clone();
        (7..100).for_each(|version| long.push(version, version));
        assert_eq!(long.0.len(), WRITERS_MAX);
        assert!(!long.has_diverged_from(&published, 6));
    }

    /// Spelled out from `docs/bucket.md`.
    #[test]
    fn golden_bytes() {
        assert_eq!(pack(&History(vec![(1, 10)])), b"\x91\x92\x01\x0a");
    }
}
