//! The committed transactions that a restore could still find incomplete.
//!
//! A shard plays two parts. As a coordinator, it numbers each commit, and lists it as pending until
//! all of its participants have their markers in the bucket. As a participant, it keeps the offsets
//! that a commit has replaced until that commit is released, so that a restore can put them back.
//!
//! A commit is released once the bucket has a state of its coordinator that no longer lists it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use esker_types::{CommitId, PartitionId};
use serde::{Deserialize, Serialize};

use crate::offsets::Committed;
use crate::transaction::{Participant, Transaction};

/// Both lists grow while the store is down. Beyond this length, each drops its oldest entry.
const LISTED_MAX: usize = 100_000;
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
        if self.pending.len() > LISTED_MAX {
            self.pending.pop_first();
        }
    }

    pub(crate) fn note_replaced(&mut self, replaced: ReplacedOffsets) {
        self.replaced.push_back(replaced);
        if self.replaced.len() > LISTED_MAX {
            self.replaced.pop_front();
        }
    }

    /// The first number that is safe to go on from, after a state that may be older than `known`.
    pub fn number_after_loss(&self, known: u64) -> u64 {
        self.last_number.max(known).saturating_add(NUMBER_LEAP)
    }
}
