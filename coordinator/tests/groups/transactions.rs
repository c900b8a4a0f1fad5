//! The transaction coordinator, and offsets that are part of a transaction.

use esker_coordinator::transactions::*;
use esker_coordinator::*;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::JoinGroupResponse;

use crate::shard::*;

const FIRST: Producer = Producer { id: 7, epoch: 0 };

fn at(epoch: i16) -> Producer {
    Producer { epoch, ..FIRST }
}

fn init(known: Option<Producer>, spare_id: i64) -> TransactionRequest {
    TransactionRequest::Init { id: "t".into(), timeout_ms: 10_000, known, spare_id }
}

fn enlist(producer: Producer, group: &str) -> TransactionRequest {
    let participants = vec![Participant::Group(group.into())];
    TransactionRequest::Enlist {
        id: "t".into(),
        producer,
        participants,
        adds: true,
        catalog_version: 0,
    }
}

fn end(producer: Producer, commits: bool) -> TransactionRequest {
    TransactionRequest::End { id: "t".into(), producer, commits, bumps: true, spare_id: Some(8) }
}

impl Shard {
    fn outcome(&mut self, ticket: Ticket) -> Option<TransactionResult> {
        let Response::Transaction(outcome) = self.replies.remove(&ticket)? else { unreachable!() };
        Some(outcome)
    }

    fn transact(&mut self, request: TransactionRequest) -> TransactionResult {
        let ticket = self.send(0, Request::Transaction(request));
        self.outcome(ticket).expect("it is parked")
    }

    /// Does the driver's part for the one ending that is due.
    fn finish(&mut self) -> TransactionMarker {
        let [Ending { id, marker, .. }] = std::mem::take(&mut self.endings).try_into().unwrap();
        assert_eq!(
            self.transact(TransactionRequest::Finished { id, serial: marker.serial }),
            Ok(TransactionResponse::Done)
        );
        marker
    }

    fn stage(&mut self, serial: u64, offset: i64) -> Option<ResponseError> {
        self.stage_for(FIRST.id, serial, offset)
    }

    fn stage_for(&mut self, producer_id: i64, serial: u64, offset: i64) -> Option<ResponseError> {
        let commit = commit(&JoinGroupResponse::default().with_generation_id(-1), "a", offset);
        let ticket = self.send(5, Request::Stage(Staging { commit, producer_id, serial }));
        let Some(Response::OffsetCommit(it)) = self.replies.remove(&ticket) else { unreachable!() };
        error(it.topics[0].partitions[0].error_code)
    }

    /// Gives the group's offset afterwards.
    fn mark(&mut self, serial: u64, commits: bool) -> Option<i64> {
        self.send(
            0,
            Request::Mark(
                "g".into(),
                TransactionMarker { producer: FIRST, serial, commits, commit: None },
            ),
        );
        self.replicated.offsets("g").next().map(|(_, committed)| committed.offset.0)
    }
}

fn begun(limits: Limits) -> Shard {
    let mut shard = Shard::new(limits);
    assert_eq!(shard.transact(init(None, 7)), Ok(TransactionResponse::Producer(FIRST)));
    assert_eq!(shard.transact(enlist(FIRST, "g")), Ok(TransactionResponse::Serial(1)));
    shard
}

#[test]
fn a_decision_outlives_its_coordinator_and_the_next_transaction_waits_for_it() {
    let mut shard = begun(Limits::default());
    assert_eq!(shard.transact(end(FIRST, true)), Ok(TransactionResponse::Producer(at(1))));
    shard.fail_over();
    assert_eq!(shard.transact(end(FIRST, true)), Ok(TransactionResponse::Producer(at(1))));
    assert_eq!(shard.transact(end(FIRST, false)), Err(InvalidTxnState));

    let impatient = shard.send(0, Request::Transaction(enlist(at(1), "g")));
    shard.wait(60_000);
    assert_eq!(shard.outcome(impatient), Some(Err(ConcurrentTransactions)));
    let next = shard.send(0, Request::Transaction(enlist(at(1), "g")));
    assert_eq!(shard.outcome(next), None);
    let commit = Some(esker_types::CommitId { shard: 0, number: 1 });
    assert_eq!(
        shard.finish(),
        TransactionMarker { producer: at(1), serial: 1, commits: true, commit }
    );
    assert_eq!(shard.outcome(next), Some(Ok(TransactionResponse::Serial(2))));
    assert_eq!(shard.transact(end(FIRST, true)), Err(ProducerFenced));
}

#[test]
fn a_timeout_counts_from_the_start_through_a_failover_and_its_producer_may_go_on() {
    let mut shard = begun(Limits::default());
    shard.wait(6_000);
    shard.transact(enlist(FIRST, "h")).unwrap();
    shard.fail_over();
    shard.wait(3_999);
    assert_eq!(shard.endings, []);
    shard.wait(1);
    assert_eq!(
        shard.finish(),
        TransactionMarker { producer: at(1), serial: 1, commits: false, commit: None }
    );
    assert_eq!(shard.transact(end(FIRST, true)), Err(InvalidTxnState));
    assert_eq!(shard.transact(init(Some(FIRST), 8)), Ok(TransactionResponse::Producer(at(1))));

    shard.wait(7 * 86_400_000);
    assert_eq!(
        shard.transact(TransactionRequest::List),
        Ok(TransactionResponse::Listed(Vec::new()))
    );
    assert_eq!(shard.coordinator.next_deadline(), None);
}

#[test]
fn a_fenced_producer_cannot_disturb_its_successor() {
    let mut shard = begun(Limits::default());
    let successor = shard.send(0, Request::Transaction(init(None, 8)));
    assert!(!shard.finish().commits);
    assert_eq!(shard.outcome(successor), Some(Ok(TransactionResponse::Producer(at(2)))));
    shard.transact(enlist(at(2), "g")).unwrap();
    for zombie in [init(Some(FIRST), 9), enlist(FIRST, "g"), end(FIRST, false), end(at(1), false)] {
        assert_eq!(shard.transact(zombie), Err(ProducerFenced));
    }
    assert_eq!(shard.endings, []);
}

#[test]
fn the_last_epoch_leads_to_a_new_producer_id() {
    let renewed = Ok(TransactionResponse::Producer(Producer { id: 8, epoch: 0 }));
    for times_out in [false, true] {
        let (mut shard, last) = (Shard::new(Limits::default()), at(i16::MAX - 1));
        (0..i16::MAX).for_each(|_| _ = shard.transact(init(None, 7)));
        shard.transact(enlist(last, "g")).unwrap();
        shard.wait(if times_out { 10_000 } else { 0 });
        for _ in 0..2 {
            assert_eq!(shard.transact(end(last, !times_out)), renewed);
        }
        let claim = TransactionRequest::Serials(vec![(7, Participant::Group("g".into()))]);
        assert_eq!(shard.transact(claim), Ok(TransactionResponse::Serials(vec![Some(1)])));
        assert_eq!(shard.finish().producer, at(i16::MAX));
    }
}

#[test]
fn limits_are_refused_and_free_again_when_a_transaction_ends() {
    let limits =
        Limits { shard_transactions_max: 1, shard_participants_max: 1, ..Limits::default() };
    let mut shard = begun(limits);
    let other =
        TransactionRequest::Init { id: "u".into(), timeout_ms: 1, known: None, spare_id: 8 };
    assert_eq!(shard.transact(other), Err(PolicyViolation));
    assert_eq!(shard.transact(enlist(FIRST, "h")), Err(PolicyViolation));
    shard.transact(end(FIRST, true)).unwrap();
    shard.finish();
    assert_eq!(shard.transact(enlist(at(1), "h")), Ok(TransactionResponse::Serial(2)));
}

#[test]
fn with_too_many_pending_commits_an_open_transaction_commits_and_the_next_one_waits() {
    let mut shard = begun(Limits::default());
    let transactional_id = "u".to_owned();
    let commit = PendingCommit { transactional_id, participants: [].into(), catalog_version: 0 };
    let pending = (1..=100_000).map(|number| (number, commit.clone())).collect();
    shard.replicated.commits = Commits { last_number: 100_000, pending, ..Commits::default() };
    shard.fail_over();

    assert_eq!(shard.transact(enlist(FIRST, "h")), Ok(TransactionResponse::Serial(1)));
    assert_eq!(shard.transact(end(FIRST, true)), Ok(TransactionResponse::Producer(at(1))));
    shard.finish();
    assert_eq!(shard.replicated.commits.pending.len(), 100_001);
    assert_eq!(shard.transact(enlist(at(1), "g")), Err(CoordinatorLoadInProgress));

    shard.transact(TransactionRequest::ForgetPendingCommits([1, 2].into())).unwrap();
    assert_eq!(shard.transact(enlist(at(1), "g")), Ok(TransactionResponse::Serial(2)));
}

#[test]
fn staged_offsets_heed_only_their_own_marker() {
    let mut shard = Shard::new(Limits::default());
    shard.stage(2, 20);
    shard.fail_over();
    assert_eq!(shard.stage(1, 10), Some(InvalidTxnState));
    assert_eq!(
        [shard.mark(1, true), shard.mark(1, false), shard.mark(2, true)],
        [None, None, Some(20)]
    );
    // These offsets arrive after their marker.
    shard.stage(2, 21);
    assert_eq!(shard.mark(3, true), Some(20));
    shard.stage(4, 40);
    shard.ask(9, commit(&JoinGroupResponse::default().with_generation_id(-1), "a", 41));
    assert_eq!(shard.mark(4, true), Some(41));
    assert_eq!(shard.replicated.staged().count(), 0);
}

#[test]
fn of_two_transactions_the_offset_that_was_staged_later_stands() {
    let mut shard = Shard::new(Limits { shard_offsets_max: 2, ..Limits::default() });
    shard.stage_for(8, 1, 10);
    shard.wait(1);
    shard.stage(1, 20);
    assert_eq!(shard.stage_for(9, 1, 30), Some(InvalidCommitOffsetSize));
    assert_eq!(shard.mark(1, true), Some(20));
    let earlier = TransactionMarker {
        producer: Producer { id: 8, epoch: 0 },
        serial: 1,
        commits: true,
        commit: None,
    };
    shard.send(0, Request::Mark("g".into(), earlier));
    assert_eq!(shard.mark(1, true), Some(20));
    assert_eq!(shard.stage_for(9, 1, 30), None);
}

#[test]
fn the_order_of_the_log_decides_between_offsets_whatever_the_clocks_say() {
    let outsider = JoinGroupResponse::default().with_generation_id(-1);
    // The next leader's clock is behind, the same, or ahead.
    for wall_ms in [0, 1000, 2000] {
        for (plain, markers) in [(0, [8, 9]), (0, [9, 8]), (10, [8, 9]), (20, [8, 9])] {
            let mut shard = Shard::new(Limits::default());
            for (producer_id, offset, wall_ms) in [(8, 10, 1000), (9, 20, wall_ms)] {
                shard.now.wall_ms = wall_ms;
                shard.fail_over();
                if offset == plain {
                    shard.ask(9, commit(&outsider, "a", offset));
                } else {
                    assert_eq!(shard.stage_for(producer_id, 1, offset), None);
                }
            }
            for id in markers {
                let marker = TransactionMarker {
                    producer: Producer { id, epoch: 0 },
                    serial: 1,
                    commits: true,
                    commit: None,
                };
                shard.send(0, Request::Mark("g".into(), marker));
            }
            let offsets = Vec::from_iter(shard.replicated.offsets("g").map(|(_, it)| it.offset.0));
            assert_eq!(offsets, [20], "clock {wall_ms}, plain commit {plain}, markers {markers:?}");
        }
    }
}

#[test]
fn an_offset_that_was_stored_without_a_sequence_number_is_the_earlier() {
    let mut shard = Shard::new(Limits::default());
    shard.now.wall_ms = 1000;
    shard.stage_for(8, 1, 10);
    let offsets = shard.replicated.staged().next().unwrap().2.offsets.clone();
    let staged = Staged { serial: 1, offsets, ..Staged::default() };
    let mut shard = Shard::new(Limits::default());
    shard.replicated.apply(Change::Stage {
        group: "g".into(),
        producer_id: 8,
        staged,
        catalog_version: 0,
    });
    shard.fail_over();
    shard.stage(1, 20);
    assert_eq!(shard.mark(1, true), Some(20));
    assert!(shard.replicated.staged().all(|(.., staged)| staged.offsets.is_empty()));
}
