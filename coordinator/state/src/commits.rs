//! The committed transactions that a restore could still find incomplete.
//!
//! A shard plays two parts. As a coordinator, it numbers each commit, and lists it as pending until
//! all of its participants have their markers in the bucket. As a participant, it keeps the offsets
//! that a commit has replaced until that commit is released, so that a restore can put them back.
//!
//! A commit is released once the bucket has a state of its coordinator that no longer lists it.
//!
//! Both lists grow while the store is down. A restore needs every entry, so none is ever dropped to
//! make room. Instead, a coordinator begins no transaction while it has too many pending commits.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use esker_host::rig::scaled;
use esker_types::{CommitId, PartitionId};
use serde::{Deserialize, Serialize};

use crate::offsets::Committed;
use crate::transaction::{Participant, Transaction};

/// The transactions that are open at this length may still commit, and add one entry each.
const PENDING_MAX: usize = 100_000;
/// A shard that goes on from an older state skips this many numbers, which may have been used.
const NUMBER_LEAP: u64 = 1 << 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commits {
    /// The number of the shard's latest commit.
    pub last_number: u64,
    pub pending: BTreeMap<u64, PendingCommit>,
    /// In the order of their markers.
    pub replaced: VecDeque<ReplacedOffsets>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingCommit {
    pub transactional_id: String,
    pub participants: BTreeSet<Participant>,
    /// A partition that is missing from the catalog at this version or later has been deleted.
    pub catalog_version: u64,
}

/// What a group had committed before one transaction's marker. `None` is no offset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplacedOffsets {
    pub commit: CommitId,
    pub group: String,
    pub offsets: Vec<(PartitionId, Option<Committed>)>,
}

impl Commits {
    pub fn is_blank(&self) -> bool {
        self.last_number == 0 && self.replaced.is_empty()
    }

    /// Whether new transactions must wait until some pending commits are forgotten.
    pub fn is_full(&self) -> bool {
        self.pending.len() >= scaled(PENDING_MAX, 16)
    }

    pub fn is_pending_or_unknown(&self, number: u64) -> bool {
        number > self.last_number || self.pending.contains_key(&number)
    }

    /// The pending commits that are whole, by `is_whole`, as are all earlier ones of the same
    /// transactional id. A later transaction may go on from the offsets that an earlier one
    /// committed, so it can't stand without it.
    pub fn whole_prefixes(&self, is_whole: impl Fn(u64, &PendingCommit) -> bool) -> BTreeSet<u64> {
        let (mut whole, mut stopped) = (BTreeSet::new(), BTreeSet::new());
        for (&number, commit) in &self.pending {
            if !stopped.contains(&commit.transactional_id) && is_whole(number, commit) {
                whole.insert(number);
            } else {
                stopped.insert(&commit.transactional_id);
            }
        }
        whole
    }

    /// Lists the transaction's commit, if it has just been decided.
    pub(crate) fn note_decision(&mut self, id: &str, transaction: &Transaction) {
        let Some(commit) = transaction.commit.filter(|it| it.number > self.last_number) else {
            return;
        };
        self.last_number = commit.number;
        let pending = PendingCommit {
            transactional_id: id.to_owned(),
            participants: transaction.participants.clone(),
            catalog_version: transaction.catalog_version,
        };
        self.pending.insert(commit.number, pending);
    }

    pub(crate) fn note_replaced(&mut self, replaced: ReplacedOffsets) {
        self.replaced.push_back(replaced);
    }

    /// The first number that is safe to go on from, after a state that may be older than `known`.
    pub fn number_after_loss(&self, known: u64) -> u64 {
        self.last_number.max(known).saturating_add(NUMBER_LEAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_keeps_what_the_pending_commits_of_several_coordinators_have_replaced() {
        let mut commits = Commits::default();
        for number in 1..=PENDING_MAX as u64 {
            for shard in [0, 1] {
                let commit = CommitId { shard, number };
                let (group, offsets) = (String::new(), Vec::new());
                commits.note_replaced(ReplacedOffsets { commit, group, offsets });
            }
        }
        assert_eq!(commits.replaced.len(), 2 * PENDING_MAX);
    }
}
