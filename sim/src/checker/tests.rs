//! Tests each rule with a history that violates only that rule.

use std::panic::{AssertUnwindSafe, catch_unwind};

use esker_segment::batch::{Builder, stamp};
use esker_types::Offset;

use super::*;
use crate::clock::WallClock;
use crate::topic::Topic;

/// Sends a batch of one record, stamped `age_ms` ago. Returns it as it would be served.
fn send(log: &mut Log, age_ms: i64, (offset, epoch): (i64, i32)) -> Vec<u8> {
    let (number, time) = (log.next_number(), WallClock::true_ms() - age_ms);
    let mut builder = Builder::new().producer(7, 0, number as i32);
    builder.push(time, Some(&[number as u8]), None, &[]);
    let batch = builder.finish();
    log.sending(&batch, vec![time]);
    [&stamp(Offset(offset), batch.len(), epoch), &batch[16..]].concat()
}

/// Records that are 3, 1 and 2 seconds old, in epochs 1, 1 and 2, of which the first has expired.
fn sound() -> (Log, Vec<Vec<u8>>) {
    let mut log = Log::new(Topic { retention_ms: Some(2500), ..Topic::default() }, 0);
    let batches = [(3000, (0, 1)), (1000, (1, 1)), (2000, (2, 2))];
    let batches = batches.map(|(age_ms, place)| send(&mut log, age_ms, place));
    assert_eq!(log.fetched(0, 3, &batches.concat()), 3);
    log.earliest(log.known, 1);
    log.answered(seek(1500, Some((1, WallClock::true_ms() - 1000))));
    log.answered(OffsetQuery::EndOfEpoch { epoch: 1, before: log.known, end: 2 });
    log.conclude();
    (log, batches.into())
}

fn seek(age_ms: i64, found: Option<(i64, i64)>) -> OffsetQuery {
    OffsetQuery::Seek { time: Some(WallClock::true_ms() - age_ms), held: 1..3, found }
}

#[track_caller]
fn assert_refused<T>(expected: &str, history: impl FnOnce(&mut Log, &[Vec<u8>]) -> T) {
    let (mut log, batches) = sound();
    let judged = catch_unwind(AssertUnwindSafe(|| {
        history(&mut log, &batches);
        log.conclude();
    }));
    let reason = judged.expect_err("it was accepted").downcast::<String>().unwrap();
    assert!(reason.contains(expected), "{reason}");
}

#[test]
fn records_are_neither_lost_nor_repeated_nor_reordered() {
    assert_refused("at offset 1 and at 3", |log, _| log.stored(1, 3));
    assert_refused("batch 3 has replaced batch 2", |log, _| {
        send(log, 0, (2, 2));
        log.stored(3, 2);
    });
    assert_refused("changed places", |log, _| {
        send(log, 0, (4, 2));
        send(log, 0, (3, 2));
        log.stored(3, 4);
        log.stored(4, 3);
    });
    assert_refused("was sent when the end was 9", |log, _| {
        log.latest(log.known, 9, 2);
        send(log, 0, (3, 2));
        log.stored(3, 3);
    });
    assert_refused("gave 2..3", |log, batches| log.fetched(1, 3, &batches[2]));
    assert_refused("no records and no error", |log, _| log.fetched(1, 3, &[]));
}

#[test]
fn only_what_was_sent_and_committed_is_read() {
    assert_refused("before its commit", |log, batches| log.fetched(2, 2, &batches[2]));
    assert_refused("damaged bytes", |log, batches| log.fetched(2, 3, &batches[2][..65]));
    assert_refused("nobody sent", |log, _| log.fetched(3, 4, &send(&mut log.clone(), 0, (3, 2))));
    assert_refused("was refused", |log, _| {
        let batch = send(log, 0, (3, 2));
        log.refused(3);
        log.fetched(3, 4, &batch)
    });
}

#[test]
fn bounds_and_epochs_never_go_back() {
    assert_refused("the start went back", |log, _| log.earliest(log.known, 0));
    assert_refused("the end went back", |log, _| log.latest(log.known, 2, 2));
    assert_refused("the epoch went back", |log, _| log.latest(log.known, 3, 1));
    assert_refused("the epoch goes back", |log, _| {
        let batch = send(log, 0, (3, 1));
        log.fetched(3, 4, &batch)
    });
}

#[test]
fn records_leave_only_when_they_are_due() {
    assert_refused("before their time", |log, _| log.expired(2));
    assert_refused("before their time", |log, batches| {
        log.topic.retention_bytes = Some(batches[2].len() as u64 + 1);
        log.expired(2);
    });
}

#[test]
fn questions_are_held_against_a_scan() {
    let second_best = Some((2, WallClock::true_ms() - 2000));
    assert_refused("a plain scan", |log, _| log.answered(seek(2000, second_best)));
    assert_refused("a plain scan", |log, _| log.answered(seek(1000, None)));
    for end in [1, 3] {
        assert_refused("a plain scan", |log, _| {
            log.answered(OffsetQuery::EndOfEpoch { epoch: 1, before: log.known, end })
        });
    }
}

#[test]
fn a_restore_keeps_what_was_flushed() {
    assert_refused("the end went back from 3 to 2", |log, _| {
        log.flushed = 3;
        log.restore();
        log.latest(log.known, 2, 100_002);
    });
}

#[test]
#[should_panic = "went back from 2 to 1"]
fn a_position_goes_back_only_to_a_commit_that_got_no_answer() {
    let mut position = Position::default();
    let [late, first, second] = [(); 3].map(|()| position.propose());
    position.answered(first, true);
    position.answered(second, true);
    position.fetched(late);
    position.fetched(first);
}
