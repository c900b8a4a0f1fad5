//! A queue's times and tries, on a clock that the test moves.

use std::collections::BTreeMap;

use esker_coordinator::queues::{
    Disposition, Extent, Holder, Once, QueueOperation, QueueReport, QueueRequest, QueueResponse,
    QueueResult, RequestId, Settled, Settlement, Source, Span, Take,
};
use esker_coordinator::{Limits, Request, Response};
use esker_metadata::catalog::{Command, shard_of};
use esker_metadata::settings::Alteration;
use esker_types::{Offset, PartitionId};
use kafka_protocol::ResponseError;

use crate::shard::{Shard, topic_id};

fn partition() -> PartitionId {
    PartitionId { topic: topic_id(1), index: 0 }
}

fn configure(shard: &mut Shard, settings: &[(&str, &str)]) {
    let common = [
        ("queue.topics", "a"),
        ("share.auto.offset.reset", "earliest"),
        ("errors.deadletterqueue.topic.name", "b"),
    ];
    let alterations = BTreeMap::from_iter(common.iter().chain(settings).copied())
        .into_iter()
        .map(|(name, value)| Alteration::set(name, Some(value)))
        .collect();
    shard
        .catalog
        .apply(Command::AlterGroupSettings { group: "q".into(), replace: false, alterations })
        .unwrap();
}

fn run(shard: &mut Shard, operation: QueueOperation) -> QueueResult {
    ask(shard, QueueRequest::Of("q".into(), operation))
}

fn ask(shard: &mut Shard, request: QueueRequest) -> QueueResult {
    let ticket = shard.send(0, Request::Queue(request));
    let Some(Response::Queue(outcome)) = shard.replies.remove(&ticket) else { panic!("no answer") };
    outcome
}

fn request(number: u128) -> RequestId {
    RequestId(uuid::Uuid::from_u128(number))
}

/// Asks for one of `end` records.
fn pull(shard: &mut Shard, request: RequestId, end: i64) -> Option<Span> {
    let offers = [(partition(), Extent { start: 0, stable: end, end })].into();
    let take = Take { request, worker: "w".into(), offers, count: 1, wait_ms: 0, lease_ms: None };
    let Ok(QueueResponse::Spans(mut spans)) = run(shard, QueueOperation::Take(take)) else {
        panic!("refused")
    };
    spans.pop()
}

/// The try that the queue's one record is delivered for, if it is.
fn take(shard: &mut Shard) -> Option<u16> {
    pull(shard, request(shard.changes as u128 + 1), 1).map(|span| span.tries)
}

fn fail(shard: &mut Shard) -> QueueResult {
    let (by, disposition) =
        (Holder::Worker("w".into()), Disposition::Release { error: "e".into(), delay_ms: None });
    run(
        shard,
        QueueOperation::Settle(vec![Settlement {
            partition: partition(),
            offsets: 0..1,
            by,
            disposition,
        }]),
    )
}

#[test]
fn each_back_off_is_kept_to_the_millisecond_across_failovers() {
    let shard = &mut Shard::new(Limits::default());
    configure(shard, &[("queue.backoff.ms", "5000,10000"), ("share.delivery.count.limit", "4")]);
    assert_eq!(take(shard), Some(1));
    for (tries, backoff_ms) in [(2, 5000), (3, 10_000), (4, 10_000)] {
        fail(shard).unwrap();
        shard.wait(backoff_ms - 1);
        shard.fail_over();
        assert_eq!(take(shard), None);
        shard.wait(1);
        assert_eq!(take(shard), Some(tries));
    }
    fail(shard).unwrap();
    shard.wait(60_000);
    assert_eq!(take(shard), None);
}

#[test]
fn a_coordinator_whose_catalog_is_behind_drops_no_record() {
    let shard = &mut Shard::new(Limits::default());
    let old = shard.catalog.clone();
    configure(shard, &[("share.delivery.count.limit", "9")]);
    for tries in 1..=5 {
        shard.wait(30_000);
        assert_eq!(take(shard), Some(tries));
    }
    let current = std::mem::replace(&mut shard.catalog, old);
    shard.fail_over();
    assert_eq!(fail(shard), Err(ResponseError::CoordinatorLoadInProgress));
    shard.wait(60_000);
    shard.catalog = current;
    assert_eq!(take(shard), Some(6));
}

#[test]
fn a_loss_to_retention_is_warned_of_for_an_hour() {
    let shard = &mut Shard::new(Limits::default());
    configure(shard, &[]);
    assert_eq!(take(shard), Some(1));
    let lost = |shard: &mut Shard, start| {
        let extents = [(partition(), Extent { start, stable: 99, end: 99 })].into();
        let Ok(QueueResponse::Reports(reports)) = run(shard, QueueOperation::Describe(extents))
        else {
            panic!("refused")
        };
        reports[0].lost
    };
    assert_eq!(lost(shard, 1), 0, "one offset may be a marker");
    assert_eq!(lost(shard, 8), 7);
    shard.wait(3_599_999);
    assert_eq!(lost(shard, 8), 7);
    shard.wait(1);
    assert_eq!(lost(shard, 8), 0);
    configure(shard, &[("queue.topics", "c")]);
    assert_eq!(lost(shard, 50), 0, "it no longer draws from that topic");
}

fn give_back(span: &Span, by: fn(u64) -> Holder) -> QueueOperation {
    let (offsets, disposition) = (span.offsets.clone(), Disposition::Return { delay_ms: 0 });
    QueueOperation::Settle(vec![Settlement {
        partition: partition(),
        offsets,
        by: by(span.serial()),
        disposition,
    }])
}

#[test]
fn a_repeated_pull_gets_the_same_lease_anew_and_the_first_attempt_cannot_give_it_back() {
    let shard = &mut Shard::new(Limits::default());
    configure(shard, &[]);
    let first = pull(shard, request(1), 9).unwrap();
    shard.wait(29_999);
    shard.fail_over();
    let repeat = pull(shard, request(1), 9).unwrap();
    assert_eq!((&repeat.offsets, repeat.tries, repeat.serial()), (&(0..1), 1, first.serial()));
    let settled = |outcome| Ok(QueueResponse::Settled(vec![outcome]));
    assert_eq!(run(shard, give_back(&first, Holder::Undelivered)), settled(Settled::NotHeld));
    shard.wait(29_999);
    let other = pull(shard, request(2), 9).unwrap();
    assert_eq!(other.offsets, 1..2);
    assert_eq!(run(shard, give_back(&other, Holder::Undelivered)), settled(Settled::Done));
    assert_eq!(run(shard, give_back(&repeat, Holder::Lease)), settled(Settled::Done));
}

#[test]
fn answers_are_kept_for_ten_minutes_and_workers_evict_only_their_own() {
    let shard = &mut Shard::new(Limits { shard_queue_answers_max: 2, ..Limits::default() });
    configure(shard, &[]);
    let once = |number, source| Once { request: request(number), source };
    let is_known = |shard: &mut Shard, once| {
        ask(shard, QueueRequest::Recall(once)) == Ok(QueueResponse::Recalled(true))
    };
    let resume = once(0, Source::Operator);
    ask(shard, QueueRequest::Once(resume, "q".into(), QueueOperation::Pause(false))).unwrap();
    for number in 1..=5 {
        let operation = give_back(&pull(shard, request(number), 1).unwrap(), Holder::Lease);
        for _ in 0..2 {
            let answer = ask(
                shard,
                QueueRequest::Once(once(number, Source::Worker), "q".into(), operation.clone()),
            );
            assert_eq!(answer, Ok(QueueResponse::Settled(vec![Settled::Done])));
            shard.fail_over();
        }
    }
    let known = (1..=5).filter(|number| is_known(shard, once(*number, Source::Worker)));
    assert_eq!(Vec::from_iter(known), [3, 4, 5]);
    shard.wait(600_000);
    assert!(is_known(shard, resume));
    shard.wait(600_000);
    assert!(!is_known(shard, resume) && !is_known(shard, once(5, Source::Worker)));
    assert_eq!(shard.coordinator.next_deadline(), None);
}

#[test]
fn an_operator_is_refused_before_an_answer_is_forgotten_early() {
    let shard = &mut Shard::new(Limits { shard_queue_answers_max: 2, ..Limits::default() });
    configure(shard, &[]);
    let once = |number| Once { request: request(number), source: Source::Operator };
    let pause = |shard: &mut Shard, number, is_paused| {
        ask(shard, QueueRequest::Once(once(number), "q".into(), QueueOperation::Pause(is_paused)))
    };
    assert_eq!(pause(shard, 1, true), Ok(QueueResponse::Done));
    assert_eq!(pause(shard, 2, false), Ok(QueueResponse::Done));
    assert_eq!(pause(shard, 3, true), Err(ResponseError::ThrottlingQuotaExceeded));
    assert_eq!(pause(shard, 1, true), Ok(QueueResponse::Done));
    assert!(pull(shard, request(4), 1).is_some(), "the refusal or the repeat paused the queue");
    shard.wait(600_000);
    assert_eq!(pause(shard, 3, true), Ok(QueueResponse::Done));
    assert_eq!(ask(shard, QueueRequest::Recall(once(1))), Ok(QueueResponse::Recalled(true)));
}

#[test]
fn a_rewind_delivers_the_reused_offsets_and_keeps_earlier_leases() {
    let shard = &mut Shard::new(Limits::default());
    configure(shard, &[]);
    for number in 1..=3 {
        pull(shard, request(number), 3).unwrap();
    }
    shard.send(0, Request::Rewind(partition(), Offset(1)));
    shard.fail_over();
    assert!(pull(shard, request(4), 1).is_none());
    let reused = pull(shard, request(5), 2).unwrap();
    assert_eq!((reused.offsets, reused.tries), (1..2, 1));
    assert_eq!(fail(shard).unwrap(), QueueResponse::Settled(vec![Settled::Done]));
}

/// Tells the coordinator where the partition ends, and surveys all queues.
fn survey_all(shard: &mut Shard, end: i64) {
    let extent = Extent { start: 0, stable: end, end };
    ask(shard, QueueRequest::Learn(vec![(partition(), Some(extent))])).unwrap();
    ask(shard, QueueRequest::Survey(shard_of("q") as u16)).unwrap();
}

/// The queue's report, if a survey of the active queues visits it.
fn survey_active(shard: &mut Shard, learned: &[PartitionId]) -> Option<QueueReport> {
    let request = QueueRequest::SurveyActive(learned.iter().copied().collect());
    let Ok(QueueResponse::Reports(mut reports)) = ask(shard, request) else { panic!("refused") };
    reports.pop()
}

#[test]
fn an_idle_queue_is_left_out_of_the_frequent_survey_until_it_has_work() {
    let shard = &mut Shard::new(Limits::default());
    configure(shard, &[("share.delivery.count.limit", "2")]);
    survey_all(shard, 1);
    survey_active(shard, &[]);
    survey_all(shard, 1);
    assert_eq!(survey_active(shard, &[]), None, "a backlog alone is no work");

    for tries in 1..=2 {
        assert_eq!(take(shard), Some(tries));
        assert!(survey_active(shard, &[]).unwrap().is_in_use);
        shard.wait(10_000);
        assert!(!survey_active(shard, &[]).unwrap().is_in_use);
        assert_eq!(survey_active(shard, &[]), None);
        // The lease ends, although no worker asks.
        shard.wait(50_000);
    }
    let dead_letters = |shard: &mut Shard| {
        survey_active(shard, &[]).map(|it| it.partitions[&partition()].pending_dead_letters)
    };
    assert_eq!([dead_letters(shard), dead_letters(shard)], [Some(1); 2]);
    shard.fail_over();
    survey_all(shard, 1);
    assert_eq!(dead_letters(shard), Some(1));
}

#[test]
fn a_queue_with_a_backlog_limit_is_never_idle() {
    let shard = &mut Shard::new(Limits::default());
    configure(shard, &[("queue.backlog.max", "5")]);
    survey_all(shard, 0);
    for _ in 0..3 {
        assert!(survey_active(shard, &[]).is_some());
    }
}

#[test]
fn the_frequent_survey_opens_no_partition_at_an_old_end() {
    let shard = &mut Shard::new(Limits::default());
    configure(shard, &[("share.auto.offset.reset", "latest")]);
    survey_all(shard, 1);
    run(shard, QueueOperation::Delete).unwrap();
    assert_eq!(survey_active(shard, &[]).unwrap().unopened, [partition()]);
    let extent = Extent { start: 0, stable: 7, end: 7 };
    ask(shard, QueueRequest::Learn(vec![(partition(), Some(extent))])).unwrap();
    assert_eq!(survey_active(shard, &[partition()]).unwrap().partitions[&partition()].next, 7);
}
