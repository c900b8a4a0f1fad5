use esker_log::Producers;
use esker_segment::batch::Builder;
use esker_types::envelope::{pack, unpack};

use super::*;

const ORIGIN_MS: i64 = 1_800_000_000_000;

struct Fixed(i64);

impl Clock for Fixed {
    fn now_ms(&self) -> i64 {
        self.0
    }
}

/// The batch of id `number`, published `second` seconds after the origin. Its offset is `number`.
fn header(number: i64, second: i64) -> Header {
    // The order of the hashes is not that of the log.
    let hash = (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 2;
    Header {
        base_offset: Offset(number),
        size_bytes: 70,
        leader_epoch: 1,
        crc: 0,
        attributes: 0,
        last_offset_delta: 0,
        base_timestamp_ms: 0,
        max_timestamp_ms: 0,
        producer_id: MESSAGE_IDS_FROM | hash as i64,
        producer_epoch: 1,
        base_sequence: message_sequence(Some(ORIGIN_MS + second * 1000)),
        record_count: 1,
    }
}

fn repeat(number: i64) -> Sequence {
    Sequence::Repeat { base_offset: Offset(number), timestamp_ms: -1 }
}

/// A replica whose clocks the test moves.
struct Replica {
    ids: MessageIds,
    origin: Instant,
    second: i64,
    /// How far the wall clock is ahead.
    skew_ms: i64,
}

impl Replica {
    fn new(count_max: usize) -> Replica {
        let ids = MessageIds { count_max, ..MessageIds::default() };
        Replica { ids, origin: Instant::now(), second: 0, skew_ms: 0 }
    }

    fn now_ms(&self) -> i64 {
        ORIGIN_MS + self.second * 1000 + self.skew_ms
    }

    fn expire(&mut self) {
        let (clock, passed) = (Fixed(self.now_ms()), Duration::from_secs(self.second as u64));
        self.ids.expire(&clock, self.origin + passed);
    }

    fn apply(&mut self, header: &Header) {
        let now_ms = self.now_ms();
        self.ids.record(header, now_ms);
        self.expire();
    }

    fn publish(&mut self, number: i64) -> Sequence {
        let header = header(number, self.second);
        self.expire();
        let sequence = self.ids.admit(&header);
        if sequence == Sequence::Next {
            self.apply(&header);
        }
        sequence
    }

    fn restart(&mut self) {
        let restored: MessageIds = unpack(&pack(&self.ids)).unwrap();
        self.ids = MessageIds { count_max: self.ids.count_max, ..restored };
    }
}

/// The rate and the limit are both a thousandth of the real ones.
#[test]
fn the_window_holds_at_the_promised_rate_across_restarts() {
    let mut replica = Replica::new(MESSAGE_IDS_MAX / 1000);
    for second in 0..4000 {
        replica.second = second;
        assert_eq!(replica.publish(second), Sequence::Next, "at {second} s");
        if second % 700 == 699 {
            replica.restart();
        }
        let oldest = (second - 600).max(0);
        assert_eq!(replica.publish(oldest), repeat(oldest), "at {second} s");
    }
    assert!(pack(&replica.ids).len() < 22 * replica.ids.count());
}

#[test]
fn a_full_table_refuses_new_ids_and_forgets_none() {
    let mut replica = Replica::new(10);
    (0..9).for_each(|number| assert_eq!(replica.publish(number), Sequence::Next));
    let hashes = |numbers: [i64; 2]| BTreeSet::from(numbers.map(|it| IdHash::of(&header(it, 0))));
    assert!(replica.ids.has_room_for(&hashes([0, 9])));
    assert!(!replica.ids.has_room_for(&hashes([9, 10])));
    // An id that is not committed yet takes room too.
    assert_eq!(replica.ids.admit(&header(9, 0)), Sequence::Next);
    assert_eq!([9, 10].map(|number| replica.publish(number)), [repeat(9), Sequence::NoRoom]);
    replica.apply(&header(9, 0));

    replica.second = 600;
    assert_eq!([0, 10].map(|number| replica.publish(number)), [repeat(0), Sequence::NoRoom]);
    replica.second = 601;
    assert_eq!([0, 10].map(|number| replica.publish(number)), [Sequence::Next; 2]);
}

#[test]
fn ids_whose_hashes_differ_only_in_the_epoch_are_both_written() {
    let with_epoch = |producer_epoch: i16| Header {
        base_offset: Offset(producer_epoch.into()),
        producer_epoch,
        ..header(0, 0)
    };
    let mut replica = Replica::new(10);
    for epoch in [3, 1, 2] {
        assert_eq!(replica.ids.admit(&with_epoch(epoch)), Sequence::Next);
        replica.apply(&with_epoch(epoch));
    }
    replica.restart();
    let answers = [1, 2, 3, 4].map(|epoch| replica.ids.admit(&with_epoch(epoch)));
    assert_eq!(answers, [repeat(1), repeat(2), repeat(3), Sequence::Next]);
}

#[test]
fn an_id_that_was_only_admitted_is_unknown_in_a_later_term() {
    let mut ids = MessageIds::default();
    assert_eq!(ids.admit(&header(0, 0)), Sequence::Next);
    assert_eq!(ids.admit(&Header { leader_epoch: 2, ..header(0, 0) }), Sequence::Next);
}

#[test]
fn a_follower_that_has_caught_up_on_an_hour_has_the_window_and_room() {
    let mut follower = Replica::new(1000);
    follower.second = 3600;
    for second in 0..3600 {
        follower.apply(&header(second, second));
        assert!(follower.ids.count() < 1100);
    }
    for second in 3600..4300 {
        follower.second = second;
        assert_eq!(follower.publish(second), Sequence::Next, "at {second} s");
        assert_eq!(follower.publish(second - 600), repeat(second - 600), "at {second} s");
    }
}

#[test]
fn a_wrong_wall_clock_neither_shortens_the_window_nor_keeps_ids_for_ever() {
    for skew_ms in [-900_000, 900_000] {
        let mut replica = Replica::new(10);
        assert_eq!(replica.publish(0), Sequence::Next);
        (replica.second, replica.skew_ms) = (600, skew_ms);
        assert_eq!(replica.publish(0), repeat(0));
        replica.second = 601;
        assert_eq!(replica.publish(0), Sequence::Next);
    }
}

#[test]
fn an_id_from_long_before_a_restart_is_forgotten_at_once() {
    let mut replica = Replica::new(10);
    assert_eq!(replica.publish(0), Sequence::Next);
    replica.restart();
    replica.second = 3600;
    assert_eq!(replica.publish(0), Sequence::Next);
}

#[test]
fn the_ids_of_the_first_release_are_kept() {
    let mut batch = Builder::new().producer(MESSAGE_IDS_FROM + 7, 0, 0);
    batch.push(42, None, None, &[]);
    let header = Header { base_offset: Offset(5), ..Header::parse(&batch.finish()).unwrap() };
    let mut producers = Producers::default();
    producers.record(&header, 99, 1);
    let mut ids: MessageIds = unpack(&pack(&producers)).unwrap();
    let retry = Header { producer_epoch: 9, ..header };
    assert_eq!(ids.admit(&retry), repeat(5));

    // Spelled out from `docs/formats.md`.
    let golden = b"\x81\xa4runs\x91\x92\x63\xc4\x13\xff\x40\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\0\0\x05";
    assert_eq!(pack(&ids), golden);
    assert_eq!(unpack::<MessageIds>(golden).unwrap().admit(&retry), repeat(5));
}
