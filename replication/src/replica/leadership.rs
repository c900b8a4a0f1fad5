//! What a leader decides within its term: who is in sync, the next change of members, and whom to
//! hand over to. It takes observations and the time, and returns decisions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use esker_types::Term;
use tokio::time::Instant;

use super::settings::TargetMembership;
use super::withholding::Withholding;
use crate::ReplicaId;
use crate::marker::RaftMembers;

/// A follower is in sync while it is no further behind than this.
const LAG_MAX: Duration = Duration::from_secs(10);
/// To become a voter or the leader, a follower must be no further behind than this.
const CAUGHT_UP_LAG_MAX: Duration = Duration::from_secs(1);

pub struct Leadership {
    pub term: Term,
    pub since: Instant,
    pub withholding: Withholding,
    followers: BTreeMap<ReplicaId, Follower>,
}

struct Follower {
    live: bool,
    has_all: bool,
    /// Entries were withheld from the follower, and it has not caught up since.
    was_withheld: bool,
    /// The follower holds every entry that the leader had applied at this time.
    caught_up: Option<Instant>,
    /// The next index for the follower to reach, and when the leader had applied it.
    mark: (u64, Instant),
}

impl Follower {
    fn is_within(&self, now: Instant, lag: Duration) -> bool {
        self.live && self.caught_up.is_some_and(|then| now < then + lag)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum MembershipChange {
    AddLearners(BTreeSet<ReplicaId>),
    SetVoters(BTreeSet<ReplicaId>),
    RemoveLearners(BTreeSet<ReplicaId>),
}

impl Leadership {
    pub fn new(term: Term, now: Instant) -> Leadership {
        Leadership {
            term,
            since: now,
            withholding: Withholding::new(now),
            followers: BTreeMap::new(),
        }
    }

    /// Notes, for every member, whether it is live and how many entries it holds.
    pub fn observe(
        &mut self,
        now: Instant,
        applied: u64,
        members: impl Iterator<Item = (ReplicaId, bool, u64)>,
    ) {
        let mut old = std::mem::take(&mut self.followers);
        for (id, live, held) in members {
            let new = Follower {
                live,
                has_all: false,
                was_withheld: false,
                caught_up: None,
                mark: (applied, now),
            };
            let mut follower = old.remove(&id).unwrap_or(new);
            follower.live = live;
            follower.has_all = held >= applied && held > 0;
            if follower.has_all || (held >= follower.mark.0 && held > 0) {
                follower.caught_up = Some(if follower.has_all { now } else { follower.mark.1 });
                follower.mark = (applied, now);
            }
            let is_behind = !follower.is_within(now, CAUGHT_UP_LAG_MAX);
            follower.was_withheld = self.withholds_from(id) || (follower.was_withheld && is_behind);
            self.followers.insert(id, follower);
        }
    }

    /// Nothing is left to watch until the next entry or change of peers.
    pub fn is_idle(&self) -> bool {
        let is_sent_entries = |id: ReplicaId, it: &Follower| it.live && !self.withholds_from(id);
        self.followers.iter().all(|(&id, it)| it.has_all || !is_sent_entries(id, it))
    }

    pub fn is_in_sync(&self, id: ReplicaId, now: Instant) -> bool {
        let Some(follower) = self.followers.get(&id) else { return false };
        // A follower that catches up may fill its disk again before it gets there.
        if follower.was_withheld {
            return self.is_caught_up(id, now);
        }
        // A new leader has not yet heard from its slower followers, and must not refuse writes
        // because of that.
        let presumed = now < self.since + CAUGHT_UP_LAG_MAX;
        let is_near = follower.is_within(now, LAG_MAX) || (presumed && follower.live);
        is_near && !self.withholds_from(id)
    }

    pub fn is_caught_up(&self, id: ReplicaId, now: Instant) -> bool {
        self.keeps_pace(id, now) && !self.withholds_from(id)
    }

    /// Whether the follower would be caught up, if no entries were withheld from it.
    pub fn keeps_pace(&self, id: ReplicaId, now: Instant) -> bool {
        self.followers.get(&id).is_some_and(|it| it.is_within(now, CAUGHT_UP_LAG_MAX))
    }

    fn withholds_from(&self, id: ReplicaId) -> bool {
        self.withholding.withheld.contains(&id)
    }

    /// The next step from `members` to `target`, if one can be taken now.
    pub fn next_change(
        &self,
        members: &RaftMembers,
        target: &TargetMembership,
        now: Instant,
    ) -> Option<MembershipChange> {
        let voters: BTreeSet<_> = target.voters.iter().copied().collect();
        let wanted: BTreeSet<_> = voters.iter().chain(&target.learners).copied().collect();
        let (missing, spare) = (&wanted - &members.all(), &members.learners - &wanted);
        match &members.voters[..] {
            _ if voters.is_empty() || target.provisional => None,
            // The last leader left a change half done.
            [_, new] => Some(MembershipChange::SetVoters(new.clone())),
            _ if !missing.is_empty() => Some(MembershipChange::AddLearners(missing)),
            [old] if *old != voters => {
                let next = RaftMembers { voters: vec![voters.clone()], ..RaftMembers::default() };
                let ready = voters.difference(old).all(|&id| self.is_caught_up(id, now))
                    && next.has_quorum(|id| self.is_caught_up(id, now));
                ready.then_some(MembershipChange::SetVoters(voters))
            }
            _ => (!spare.is_empty()).then_some(MembershipChange::RemoveLearners(spare)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids<T: FromIterator<ReplicaId>>(numbers: &[u64]) -> T {
        numbers.iter().map(|&number| ReplicaId::from(number)).collect()
    }

    #[test]
    fn a_replacement_learns_before_it_votes() {
        let now = Instant::now();
        let mut leadership = Leadership::new(Term(2), now);
        let target = TargetMembership { voters: ids(&[1, 2, 4]), ..TargetMembership::default() };
        let mut members = RaftMembers { voters: vec![ids(&[1, 2, 3])], learners: ids(&[]) };
        let mut next = |members: &RaftMembers, held_by_four| {
            let seen = [(1, true, 9), (2, true, 9), (3, false, 5), (4, true, held_by_four)];
            leadership.observe(
                now,
                9,
                seen.into_iter().map(|(id, live, held)| (id.into(), live, held)),
            );
            leadership.next_change(members, &target, now)
        };
        assert_eq!(next(&members, 0), Some(MembershipChange::AddLearners(ids(&[4]))));
        members.learners = ids(&[4]);
        assert_eq!(next(&members, 8), None);
        assert_eq!(next(&members, 9), Some(MembershipChange::SetVoters(ids(&[1, 2, 4]))));
        members = RaftMembers { voters: vec![ids(&[1, 2, 4])], learners: ids(&[3]) };
        assert_eq!(next(&members, 9), Some(MembershipChange::RemoveLearners(ids(&[3]))));
        members.learners.clear();
        assert_eq!(next(&members, 9), None);
    }

    #[test]
    fn a_follower_that_was_full_is_in_sync_only_once_it_has_caught_up() {
        let (start, id) = (Instant::now(), ReplicaId::from(2u64));
        let mut leadership = Leadership::new(Term(1), start);
        let mut is_in_sync = |second: u64, held: u64, is_withheld: bool| {
            let now = start + Duration::from_secs(second);
            leadership.observe(now, second * 100, [(id, true, held)].into_iter());
            leadership.withholding.withheld = is_withheld.then_some(id).into_iter().collect();
            leadership.is_in_sync(id, now)
        };
        assert!(is_in_sync(1, 100, false));
        assert!(!is_in_sync(2, 100, true));
        assert!(!is_in_sync(3, 100, false));
        assert!(!is_in_sync(4, 250, false));
        assert!(is_in_sync(5, 500, false));
        assert!(is_in_sync(8, 500, false), "it may lag again, like any follower");
    }

    #[test]
    fn a_follower_that_keeps_pace_is_in_sync_and_one_that_stalls_is_not() {
        let start = Instant::now();
        let mut leadership = Leadership::new(Term(1), start);
        let mut now = start;
        for second in 1..=15 {
            now = start + Duration::from_secs(second);
            let seen = [(1.into(), true, second * 100 - 50), (2.into(), true, 150)];
            leadership.observe(now, second * 100, seen.into_iter());
        }
        assert_eq!([1, 2].map(|id| leadership.is_in_sync(id.into(), now)), [true, false]);
    }
}
