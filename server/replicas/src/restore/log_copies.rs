//! Tells whether the surviving copies of one Raft log include every entry that was acknowledged.
//!
//! An acknowledged entry is on a majority of the voters. So if the copies intersect every majority, one
//! of them has the entry, and then so does the latest of them.

use std::collections::{BTreeMap, BTreeSet};

use esker_log::CatchUpTarget;
use esker_replication::ReplicaId;

#[derive(Default)]
pub struct LogCopies {
    /// The replicas whose logs could be read, each with the end that covers any entries it has lost.
    replicas: BTreeMap<ReplicaId, Option<CatchUpTarget>>,
    latest_end: Option<CatchUpTarget>,
    /// The end and the voter sets of the log that the restore uses, if that can stand alone.
    pub used: Option<(CatchUpTarget, Vec<BTreeSet<ReplicaId>>)>,
}

impl LogCopies {
    pub fn add(&mut self, replica: ReplicaId, end: CatchUpTarget, target: Option<CatchUpTarget>) {
        self.replicas.insert(replica, target);
        self.latest_end = self.latest_end.max(Some(end));
    }

    /// Whether the used log has every acknowledged entry, provided that the replicas synced before they
    /// acknowledged. The voters are the log's own, since a disk's catalog may not know of a move.
    pub fn has_all_writes(&self) -> bool {
        let Some((end, voter_sets)) = &self.used else { return false };
        let counts = |voter: &&ReplicaId| {
            self.replicas.get(*voter).is_some_and(|target| *target <= Some(*end))
        };
        let meets_every_majority =
            |voters: &BTreeSet<ReplicaId>| 2 * voters.iter().filter(counts).count() >= voters.len();
        self.latest_end == Some(*end)
            && !voter_sets.is_empty()
            && voter_sets.iter().all(meets_every_majority)
    }
}

#[cfg(test)]
mod tests {
    use esker_types::Term;

    use super::*;

    fn end(index: u64) -> CatchUpTarget {
        CatchUpTarget { term: Term(1), index }
    }

    fn copies(surviving: &[u64], voter_sets: &[&[u64]]) -> LogCopies {
        let mut copies = LogCopies::default();
        for &replica in surviving {
            copies.add(ReplicaId::from(replica), end(5), None);
        }
        let sets = voter_sets.iter().map(|set| set.iter().copied().map(ReplicaId::from).collect());
        copies.used = Some((end(5), sets.collect()));
        copies
    }

    #[test]
    fn the_copies_must_meet_every_majority_of_each_set_of_voters() {
        assert!(copies(&[1], &[&[1]]).has_all_writes());
        assert!(copies(&[1, 3], &[&[1, 2, 3]]).has_all_writes());
        assert!(!copies(&[1], &[&[1, 2, 3]]).has_all_writes());
        assert!(!copies(&[1, 4], &[&[1, 2, 3]]).has_all_writes());
        assert!(!copies(&[1, 2], &[&[1, 2, 3], &[2, 3, 4]]).has_all_writes());
        assert!(!copies(&[1], &[]).has_all_writes());
    }

    #[test]
    fn the_used_log_must_reach_each_copy_and_what_that_has_lost() {
        for (own_end, target, expected) in
            [(3, Some(end(5)), true), (3, Some(end(6)), false), (6, None, false)]
        {
            let mut copies = copies(&[1], &[&[1, 2, 3]]);
            copies.add(ReplicaId::from(2_u64), end(own_end), target);
            assert_eq!(copies.has_all_writes(), expected);
        }
    }
}
