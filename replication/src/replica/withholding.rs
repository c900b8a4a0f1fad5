//! Decides which followers a leader sends no entries to, because their disks are full. It does no
//! I/O: it takes observations and the time.
//!
//! The commands that free space have to commit however full the disks are. So entries are withheld
//! from a full follower only while the others can commit without it. Otherwise the follower is
//! needed, and producers are refused instead. Of several full followers, the one that lacks least is
//! needed first, since it has to take all that it lacks before anything commits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::ReplicaId;
use crate::marker::RaftMembers;

/// A follower that lacks entries, and has taken none for this long, can't stand in for a full one.
/// Its node is live, but its replica may have stopped.
const STALL_TIME: Duration = Duration::from_secs(10);
/// A new leader has yet to hear how far its followers are. For this long, it presumes that they keep
/// pace.
const PRESUMPTION_TIME: Duration = Duration::from_secs(1);

/// A member on a live node, as its leader sees it.
#[derive(Clone, Copy)]
pub struct LiveMember {
    pub id: ReplicaId,
    pub is_full: bool,
    /// It holds all that the leader had applied a moment ago.
    pub keeps_pace: bool,
    pub end_index: u64,
}

pub struct Withholding {
    since: Instant,
    pub withheld: BTreeSet<ReplicaId>,
    /// A full follower that commits can't do without.
    pub needed: Option<ReplicaId>,
    /// For each follower that is being sent entries, its end and when it got there.
    waits: BTreeMap<ReplicaId, (u64, Instant)>,
    /// The followers that have been full in this term, and since when each has room again.
    once_full: BTreeMap<ReplicaId, Option<Instant>>,
}

impl Withholding {
    pub fn new(now: Instant) -> Withholding {
        Withholding {
            since: now,
            withheld: BTreeSet::new(),
            needed: None,
            waits: BTreeMap::new(),
            once_full: BTreeMap::new(),
        }
    }

    /// When a follower that was full got room again.
    pub fn room_since(&self, id: ReplicaId) -> Option<Instant> {
        self.once_full.get(&id).copied().flatten()
    }

    pub fn decide(
        &mut self,
        now: Instant,
        members: &RaftMembers,
        leader: LiveMember,
        followers: &[LiveMember],
    ) {
        self.observe(now, leader, followers);
        let mut full = Vec::from_iter(followers.iter().filter(|it| it.is_full));
        full.sort_by_key(|it| it.end_index);
        let is_presumed = now < self.since + PRESUMPTION_TIME;
        let (mut withheld, mut needed) = (BTreeSet::new(), None);
        for candidate in full {
            let has_quorum = |counts: &dyn Fn(&LiveMember) -> bool| {
                let is_sent = |it: &&LiveMember| !withheld.contains(&it.id);
                members.has_quorum(|id| {
                    id == leader.id
                        || followers
                            .iter()
                            .find(|it| it.id == id)
                            .filter(is_sent)
                            .is_some_and(counts)
                })
            };
            let stands_in = |other: &LiveMember| {
                other.id != candidate.id
                    && !self.is_stalled(other.id, now)
                    && (is_presumed || other.keeps_pace || other.end_index >= candidate.end_index)
            };
            let is_needed = members.is_voter(candidate.id)
                && has_quorum(&|_: &LiveMember| true)
                && !has_quorum(&stands_in);
            if is_needed {
                needed = Some(candidate.id);
            } else {
                withheld.insert(candidate.id);
            }
        }
        // While producers are refused, little but commands follows. A follower that keeps pace is
        // better off with those.
        if leader.is_full || needed.is_some() {
            for follower in followers.iter().filter(|it| it.keeps_pace) {
                withheld.remove(&follower.id);
            }
        }
        self.withheld = withheld;
        self.needed = needed;
    }

    fn observe(&mut self, now: Instant, leader: LiveMember, followers: &[LiveMember]) {
        let old_waits = std::mem::take(&mut self.waits);
        let is_any_full = followers.iter().any(|it| it.is_full);
        for &LiveMember { id, is_full, end_index, .. } in followers {
            if is_full {
                self.once_full.insert(id, None);
            } else if let Some(room_since) = self.once_full.get_mut(&id) {
                room_since.get_or_insert(now);
            }
            if is_any_full && end_index < leader.end_index && !self.withheld.contains(&id) {
                let unchanged = old_waits.get(&id).filter(|(old_end, _)| *old_end == end_index);
                self.waits.insert(id, unchanged.copied().unwrap_or((end_index, now)));
            }
        }
    }

    fn is_stalled(&self, id: ReplicaId, now: Instant) -> bool {
        self.waits.get(&id).is_some_and(|(_, since)| now >= *since + STALL_TIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const END: u64 = 100;
    const FULL: bool = true;
    const ROOM: bool = false;

    /// Member 1 leads, 1 to 3 vote, and 4 learns.
    struct Group(Withholding);

    impl Group {
        fn new() -> Group {
            Group(Withholding::new(Instant::now()))
        }

        /// Each follower is its id, whether it is full, and its end. Returns those that are withheld
        /// from, and the one that is needed.
        fn decide(
            &mut self,
            second: u64,
            is_leader_full: bool,
            followers: &[(u64, bool, u64)],
        ) -> (Vec<u64>, Option<u64>) {
            let member = |&(id, is_full, end_index): &(u64, bool, u64)| LiveMember {
                id: id.into(),
                is_full,
                keeps_pace: end_index + 1 >= END,
                end_index,
            };
            let members = RaftMembers {
                voters: vec![[1u64, 2, 3].map(ReplicaId::from).into()],
                learners: [ReplicaId::from(4u64)].into(),
            };
            let now = self.0.since + Duration::from_secs(second);
            let followers = Vec::from_iter(followers.iter().map(member));
            self.0.decide(now, &members, member(&(1, is_leader_full, END)), &followers);
            (
                self.0.withheld.iter().map(|&id| u64::from(id)).collect(),
                self.0.needed.map(u64::from),
            )
        }
    }

    #[test]
    fn a_full_follower_is_sent_nothing_unless_a_commit_needs_it() {
        let decide = |followers: &[(u64, bool, u64)]| Group::new().decide(5, ROOM, followers);
        assert_eq!(decide(&[(2, ROOM, END), (3, ROOM, 7)]), (vec![], None));
        assert_eq!(decide(&[(2, FULL, END), (3, ROOM, END - 1)]), (vec![2], None));
        assert_eq!(decide(&[(2, FULL, 7)]), (vec![], Some(2)));
        assert_eq!(decide(&[(2, FULL, END), (3, ROOM, 7)]), (vec![], Some(2)));
        assert_eq!(decide(&[(2, ROOM, END), (4, FULL, 7)]), (vec![4], None));
    }

    #[test]
    fn of_two_full_followers_the_one_that_is_far_behind_is_spared() {
        let decide = |followers: &[(u64, bool, u64)]| Group::new().decide(5, FULL, followers);
        assert_eq!(decide(&[(2, FULL, END), (3, FULL, 7)]), (vec![3], Some(2)));
        assert_eq!(decide(&[(2, FULL, 7), (3, FULL, END)]), (vec![2], Some(3)));
        assert_eq!(decide(&[(2, FULL, END), (3, FULL, END)]), (vec![], Some(3)));
    }

    #[test]
    fn a_new_leader_waits_to_hear_from_the_follower_that_has_room() {
        let (mut group, followers) = (Group::new(), [(2, FULL, 50), (3, ROOM, 0)]);
        assert_eq!(group.decide(0, ROOM, &followers), (vec![2], None));
        assert_eq!(group.decide(1, ROOM, &followers), (vec![], Some(2)));
    }

    #[test]
    fn a_stalled_follower_does_not_stand_in_for_a_full_one() {
        let (mut group, followers) = (Group::new(), [(2, FULL, 7), (3, ROOM, END - 1)]);
        assert_eq!(group.decide(5, ROOM, &followers), (vec![2], None));
        assert_eq!(group.decide(15, ROOM, &followers), (vec![], Some(2)));
        assert_eq!(group.decide(16, ROOM, &[(2, FULL, 8), (3, ROOM, END)]), (vec![2], None));

        assert_eq!(group.0.room_since(2u64.into()), None);
        assert_eq!(group.decide(20, ROOM, &[(2, ROOM, 8), (3, ROOM, END)]), (vec![], None));
        assert_eq!(group.0.room_since(2u64.into()), Some(group.0.since + Duration::from_secs(20)));
    }
}
