//! Tells from what its surviving replicas say whether a Raft group can still elect a leader.

use std::collections::BTreeMap;

use esker_log::CatchUpTarget;
use esker_types::{Offset, Term};
use serde::{Deserialize, Serialize};

use super::handle::Replica;
use crate::ReplicaId;
use crate::message::{RecoveryInfo, Response};

/// What one replica knows.
#[derive(Serialize, Deserialize)]
pub struct ReplicaReport {
    id: ReplicaId,
    info: RecoveryInfo,
    /// Its log has every entry that its state reflects, so the Raft group could go on from it.
    can_stand_alone: bool,
    /// It does not campaign until a leader has sent it those entries.
    lacks_committed_entries: bool,
}

/// What the replicas know together.
#[derive(Debug, PartialEq, Eq)]
pub struct Survey {
    /// The replica with the latest log that can stand alone, and where that ends. `None` if no such
    /// log has an entry.
    pub best: Option<(ReplicaId, Offset)>,
    pub has_majority: bool,
    pub highest_term: Term,
}

impl Replica {
    /// `None` if the replica has stopped, or its members are just changing.
    pub async fn report(&self) -> Option<ReplicaReport> {
        match self.recovery_info().await? {
            Response::RecoveryInfo(info) => {
                let can_stand_alone = !self.core.state.lock().is_state_ahead_of(info.end);
                let (id, lacks_committed_entries) =
                    (self.transport.me(), self.lacks_committed_entries());
                Some(ReplicaReport { id, info, can_stand_alone, lacks_committed_entries })
            }
            _ => None,
        }
    }
}

impl Survey {
    pub fn of(reports: Vec<ReplicaReport>) -> Survey {
        let infos = BTreeMap::from_iter(reports.iter().map(|it| (it.id, &it.info)));
        let mut by_end = Vec::from_iter(reports.iter().filter(|it| it.info.end.index > 0));
        by_end.sort_by_key(|it| (CatchUpTarget::from(it.info.end), it.id));
        let candidate = by_end.iter().rfind(|it| !it.lacks_committed_entries);
        let has_majority = candidate.is_some_and(|ReplicaReport { info: latest, .. }| {
            // A replica votes only for a log that is as late as its own, and has what it has lost.
            let end = CatchUpTarget::from(latest.end);
            let would_vote = |info: &&RecoveryInfo| {
                CatchUpTarget::from(info.end) <= end && info.catch_up_target <= Some(end)
            };
            latest.members.has_quorum(|id| infos.get(&id).is_some_and(would_vote))
        });
        let best = by_end.iter().rfind(|it| it.can_stand_alone);
        let highest_term = infos.values().map(|info| info.term).max().unwrap_or_default();
        Survey { best: best.map(|it| (it.id, it.info.end.offset)), has_majority, highest_term }
    }
}

#[cfg(test)]
mod tests {
    use esker_segment::Position;
    use esker_types::NodeId;

    use super::*;
    use crate::marker::RaftMembers;

    fn id(node: i32, incarnation: u32) -> ReplicaId {
        ReplicaId { node: NodeId(node), incarnation }
    }

    fn report(id: ReplicaId, index: u64, lost_index: Option<u64>) -> ReplicaReport {
        let voters = vec![(1..=3).map(|node| self::id(node, 0)).collect()];
        let info = RecoveryInfo {
            term: Term(2),
            end: Position { index, term: Term(1), offset: Offset(10 * index as i64) },
            members: RaftMembers { voters, ..RaftMembers::default() },
            catch_up_target: lost_index.map(|index| CatchUpTarget { term: Term(1), index }),
        };
        ReplicaReport { id, info, can_stand_alone: true, lacks_committed_entries: false }
    }

    #[test]
    fn a_replica_whose_state_is_ahead_of_its_log_votes_but_is_no_survivor() {
        let ahead = || ReplicaReport { can_stand_alone: false, ..report(id(1, 0), 5, None) };
        assert_eq!(Survey::of(vec![ahead()]).best, None);
        let survey = Survey::of(vec![ahead(), report(id(2, 0), 3, None)]);
        assert_eq!((survey.best, survey.has_majority), (Some((id(2, 0), Offset(30))), true));
    }

    #[test]
    fn a_replica_that_lacks_committed_entries_votes_but_is_no_candidate() {
        let with_other_at = |index| {
            let lacking = ReplicaReport {
                can_stand_alone: false,
                lacks_committed_entries: true,
                ..report(id(1, 0), 5, None)
            };
            Survey::of(vec![lacking, report(id(2, 0), index, None)]).has_majority
        };
        assert_eq!([3, 5, 9].map(with_other_at), [false, true, true]);
    }

    #[test]
    fn only_the_disks_that_the_members_had_make_a_majority() {
        let with = |second| Survey::of(vec![report(id(1, 0), 5, None), second]);
        let best = Some((id(1, 0), Offset(50)));
        let lagging = with(report(id(2, 0), 3, None));
        assert_eq!(lagging, Survey { best, has_majority: true, highest_term: Term(2) });
        assert!(!with(report(id(2, 1), 0, None)).has_majority);
        assert!(with(report(id(2, 0), 0, Some(5))).has_majority);
        assert!(!with(report(id(2, 0), 0, Some(6))).has_majority);
        assert_eq!(Survey::of(vec![report(id(2, 1), 0, None)]).best, None);
    }
}
