//! A consumer group with members: no partition has two owners who can both commit, a fenced member's
//! commit is refused, an acknowledged commit is not lost, and the group settles.
//!
//! A member may go on believing that it owns a partition long after it has lost it. So only commits
//! count as evidence. Once one member's commit is accepted, each other member that had been given the
//! partition before that commit was sent is fenced, until it is given the partition again.

use std::collections::{BTreeMap, BTreeSet};

pub const GROUP: &str = "members";
pub const MEMBERS: usize = 3;

/// A topic and an index.
pub type Partition = (String, i32);
/// Counts requests and answers, and so orders them.
pub type Moment = u64;

#[derive(Clone, Default)]
pub struct Members {
    moment: Moment,
    grants: Vec<Grant>,
    /// Each commits its own index as the offset.
    commits: Vec<Commit>,
    /// The epoch and the partitions of each member that has had no news since anyone last had any.
    steady: BTreeMap<usize, (i32, BTreeSet<Partition>)>,
}

/// One member's ownership of one partition, from being given it until giving it up.
#[derive(Clone)]
struct Grant {
    member_id: String,
    partition: Partition,
    given_at: Moment,
    fenced_at: Option<Moment>,
}

#[derive(Clone)]
struct Commit {
    grant: usize,
    sent_at: Moment,
    accepted_at: Option<Moment>,
    is_refused: bool,
}

impl Members {
    pub fn now(&mut self) -> Moment {
        self.moment += 1;
        self.moment
    }

    /// Returns the number of the grant.
    pub fn given(&mut self, member_id: &str, partition: Partition) -> usize {
        let (member_id, given_at) = (member_id.to_owned(), self.now());
        self.grants.push(Grant { member_id, partition, given_at, fenced_at: None });
        self.grants.len() - 1
    }

    /// The coordinator has confirmed that the member has left, and has stored that.
    pub fn left(&mut self, member_id: &str) {
        let now = self.now();
        for grant in self.grants.iter_mut().filter(|it| it.member_id == member_id) {
            grant.fenced_at.get_or_insert(now);
        }
    }

    /// Returns the offset to commit.
    pub fn propose(&mut self, grant: usize) -> i64 {
        let sent_at = self.now();
        self.commits.push(Commit { grant, sent_at, accepted_at: None, is_refused: false });
        self.commits.len() as i64 - 1
    }

    /// Says whether the committer was known to be fenced.
    pub fn refused(&mut self, offset: i64) -> bool {
        let commit = &mut self.commits[offset as usize];
        assert!(commit.accepted_at.is_none(), "offset {offset} was read, and then refused");
        commit.is_refused = true;
        self.grants[commit.grant].fenced_at.is_some()
    }

    pub fn accepted(&mut self, offset: i64) {
        let now = self.now();
        let commit = &mut self.commits[offset as usize];
        commit.accepted_at.get_or_insert(now);
        let Grant { member_id, partition, fenced_at, .. } = self.grants[commit.grant].clone();
        assert!(
            fenced_at.is_none_or(|at| commit.sent_at < at),
            "{member_id} has committed offset {offset} of {partition:?} after it was fenced"
        );
        for other in &mut self.grants {
            let is_rival = other.partition == partition && other.member_id != member_id;
            if is_rival && other.given_at < commit.sent_at {
                other.fenced_at.get_or_insert(now);
            }
        }
    }

    pub fn fetched(&mut self, partition: &Partition, offset: Option<i64>, asked_at: Moment) {
        let is_of_partition = |commit: &&Commit| self.grants[commit.grant].partition == *partition;
        // A commit that has had no answer may still arrive after any other.
        let stored_by = offset.map_or(0, |offset| {
            let commit = self.commits.get(offset as usize).filter(is_of_partition);
            let commit = commit.filter(|it| !it.is_refused);
            let commit =
                commit.unwrap_or_else(|| panic!("{partition:?} never took offset {offset}"));
            commit.accepted_at.unwrap_or(Moment::MAX)
        });
        let lost = self.commits.iter().filter(is_of_partition).any(|commit| {
            stored_by < commit.sent_at && commit.accepted_at.is_some_and(|at| at < asked_at)
        });
        assert!(!lost, "an acknowledged commit of {partition:?} is lost: its offset is {offset:?}");
        if let Some(offset) = offset {
            self.accepted(offset);
        }
    }

    /// A member has joined, left, failed or been given other partitions.
    pub fn changed(&mut self) {
        self.steady.clear();
    }

    /// A member's heartbeat has brought no news, and its commit has been accepted.
    pub fn steady(&mut self, member: usize, epoch: i32, owned: BTreeSet<Partition>) {
        self.steady.insert(member, (epoch, owned));
    }

    /// Whether all members are in one epoch, and each of `partitions` has exactly one owner.
    pub fn is_settled(&self, partitions: usize) -> bool {
        let epochs = BTreeSet::from_iter(self.steady.values().map(|(epoch, _)| epoch));
        let owned = Vec::from_iter(self.steady.values().flat_map(|(_, owned)| owned));
        self.steady.len() == MEMBERS
            && epochs.len() == 1
            && owned.len() == partitions
            && BTreeSet::from_iter(owned).len() == partitions
    }
}

#[test]
fn a_broken_promise_is_caught() {
    fn partition() -> Partition {
        ("t".to_owned(), 0)
    }
    fn commit(members: &mut Members, grant: usize) {
        let offset = members.propose(grant);
        members.accepted(offset);
    }
    fn fetch(members: &mut Members, offset: Option<i64>) {
        let asked_at = members.now();
        members.fetched(&partition(), offset, asked_at);
    }
    // Member a has committed offset 0, and then b has committed offset 1.
    let fails = |scenario: fn(&mut Members)| {
        let mut members = Members::default();
        for id in ["a", "b"] {
            let grant = members.given(id, partition());
            commit(&mut members, grant);
        }
        std::panic::catch_unwind(move || scenario(&mut members)).is_err()
    };
    assert!(!fails(|it| commit(it, 1)) && fails(|it| commit(it, 0)));
    assert!(!fails(|it| fetch(it, Some(1))));
    assert!(fails(|it| fetch(it, Some(0))) && fails(|it| fetch(it, None)));
    assert!(fails(|it| {
        it.left("b");
        commit(it, 1);
    }));
}
