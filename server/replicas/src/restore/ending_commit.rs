//! A commit that was decided, and whose markers were still being written when the cluster was lost.
//!
//! The producer is answered before the markers are written, so such a commit may be acknowledged. The
//! restore writes the missing markers itself. The restored cluster, and any later restore, then find
//! the commit like any other that stands.

use esker_coordination::shard_for;
use esker_coordinator::transactions::{Participant, TransactionMarker};
use esker_coordinator::{Change, CoordinatorState};
use esker_types::{CommitId, RaftGroup};

pub struct EndingCommit {
    pub marker: TransactionMarker,
    pub decided_wall_ms: i64,
    /// The participants that lack the marker.
    pub unmarked: Vec<Participant>,
}

impl EndingCommit {
    /// Returns `commit` if `coordinator` is still ending it, and it is safe to finish.
    ///
    /// A marker proves that the transaction's data has arrived before it. Without the marker, the
    /// participant's log must be known to have all acknowledged writes. So must the coordinator's:
    /// otherwise its decision may have been overruled, or the producer may have begun a later
    /// transaction, which the marker would then commit.
    pub fn find(
        commit: CommitId,
        coordinator: &CoordinatorState,
        lacks_marker: impl Fn(&Participant) -> bool,
        has_all_writes: impl Fn(RaftGroup) -> bool,
    ) -> Option<EndingCommit> {
        let pending = coordinator.commits.pending.get(&commit.number)?;
        let transaction = coordinator.transactions.get(&pending.transactional_id)?;
        let marker = transaction.marker().filter(|it| it.commit == Some(commit))?;
        let unmarked =
            Vec::from_iter(pending.participants.iter().filter(|it| lacks_marker(it)).cloned());
        let has_data = |participant: &Participant| match participant {
            Participant::Partition(id) => has_all_writes(RaftGroup::Partition(*id)),
            Participant::Group(group) => has_all_writes(RaftGroup::Shard(shard_for(group))),
        };
        let is_safe =
            has_all_writes(RaftGroup::Shard(commit.shard)) && unmarked.iter().all(has_data);
        let decided_wall_ms = transaction.changed_wall_ms;
        is_safe.then_some(EndingCommit { marker, decided_wall_ms, unmarked })
    }

    /// Commits the offsets that the transaction has staged for `group`. Returns whether it had any.
    pub fn commit_offsets(&self, group: &str, shard: &mut CoordinatorState) -> bool {
        let producer_id = self.marker.producer.id;
        let staged = shard.staged.get(group).and_then(|all| all.get(&producer_id));
        let has_offsets = staged.is_some_and(|it| it.serial == self.marker.serial);
        if has_offsets {
            shard.apply(Change::Unstage { group: group.to_owned(), producer_id, commits: true });
        }
        has_offsets
    }
}

#[cfg(test)]
mod tests {
    use esker_coordinator::transactions::{Producer, Staged, Transaction};
    use esker_types::{PartitionId, TopicId};

    use super::*;

    const PRODUCER: Producer = Producer { id: 7, epoch: 0 };

    /// Its coordinator is not in the group's shard.
    fn commit() -> CommitId {
        CommitId { shard: shard_for("readers") ^ 1, number: 1 }
    }

    fn partition() -> PartitionId {
        PartitionId { topic: TopicId::default(), index: 0 }
    }

    fn decided() -> CoordinatorState {
        let participants =
            vec![Participant::Partition(partition()), Participant::Group("readers".to_owned())];
        let mut transaction = Transaction::new(PRODUCER, 1000);
        transaction.enlist(participants, 0, 0);
        transaction.end(PRODUCER, true, false).unwrap();
        transaction.commit = Some(commit());
        let mut state = CoordinatorState::default();
        let (id, transaction) = ("writer".to_owned(), Box::new(transaction));
        state.apply(Change::PutTransaction { id, transaction });
        state
    }

    #[test]
    fn a_commit_without_markers_stands_only_if_every_log_has_all_writes() {
        let state = decided();
        let ending = EndingCommit::find(commit(), &state, |_| true, |_| true).unwrap();
        assert_eq!(ending.unmarked.len(), 2);
        for doubtful in [
            RaftGroup::Partition(partition()),
            RaftGroup::Shard(shard_for("readers")),
            RaftGroup::Shard(commit().shard),
        ] {
            assert!(EndingCommit::find(commit(), &state, |_| true, |it| it != doubtful).is_none());
        }
        let is_coordinator = |group: RaftGroup| group == RaftGroup::Shard(commit().shard);
        assert!(EndingCommit::find(commit(), &state, |_| false, is_coordinator).is_some());
    }

    #[test]
    fn a_commit_is_not_finished_again_once_its_producer_has_gone_on() {
        let mut state = decided();
        let transaction = state.transactions.get_mut("writer").unwrap();
        transaction.commit = Some(CommitId { number: 2, ..commit() });
        assert!(EndingCommit::find(commit(), &state, |_| true, |_| true).is_none());
    }

    #[test]
    fn only_the_offsets_of_its_own_transaction_are_committed() {
        let ending = EndingCommit::find(commit(), &decided(), |_| true, |_| true).unwrap();
        for (serial, is_own) in [(1, true), (2, false)] {
            let mut shard = CoordinatorState::default();
            shard.apply(Change::Stage {
                group: "readers".to_owned(),
                producer_id: PRODUCER.id,
                staged: Staged { serial, ..Staged::default() },
                catalog_version: 0,
            });
            assert_eq!(ending.commit_offsets("readers", &mut shard), is_own);
            assert_eq!(shard.staged.is_empty(), is_own);
        }
    }
}
