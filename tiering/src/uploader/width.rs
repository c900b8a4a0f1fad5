//! Decides how many uploads a node runs at once. No I/O, and no clock of its own.
//!
//! Throughput is measured in rounds. A round ends once as many of the uploads that began in it have
//! been stored as ran at once. After a round in which an upload had to wait, the width takes a step
//! and the next round shows what that step was worth:
//!
//! | The last step | Throughput | The next step |
//! |---|---|---|
//! | none | | wider |
//! | wider | rose | wider |
//! | wider | did not rise | narrower |
//! | narrower | did not fall | narrower |
//! | narrower | fell | back, and then none for a few rounds |
//!
//! A store that is overloaded halves the width at once.

use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

/// Half as many uploads again are worth running if they raise the throughput by this factor.
const GAIN_MIN: f64 = 1.15;
/// A request counts as this many bytes besides its own, so that rounds of small and large fragments
/// can be compared. A connection to S3 moves about this much in the time of an empty request.
const REQUEST_BYTES: u64 = 1 << 20;
const ROUND_UPLOADS_MIN: usize = 4;
const HELD_ROUNDS: u32 = 4;

pub struct Width {
    range: RangeInclusive<usize>,
    current: usize,
    in_flight: usize,
    /// The time that has passed, with each moment divided by the uploads then in flight. Its rise
    /// during an upload is that upload's share of the time.
    shared_time: Duration,
    shared_time_at: Instant,
    round: Round,
    /// The round before the last step, if the present round is to judge that step.
    before_step: Option<Measured>,
    rounds_to_hold: u32,
    /// The first round since the width was last halved. Uploads that began earlier met the same
    /// overload, and must not halve the width again.
    round_after_halving: u64,
}

#[derive(Default)]
struct Round {
    number: u64,
    has_waited: bool,
    in_flight_max: usize,
    stored_count: usize,
    stored_bytes: u64,
    shared_time: Duration,
}

#[derive(Clone, Copy)]
struct Measured {
    width: usize,
    /// This is less than the width if memory held uploads back.
    in_flight_max: usize,
    bytes_per_second: f64,
}

impl Measured {
    fn is_faster_than(self, other: Measured) -> bool {
        self.bytes_per_second >= other.bytes_per_second * GAIN_MIN
    }
}

/// When an upload began.
#[derive(Clone, Copy)]
pub struct Began {
    round: u64,
    shared_time: Duration,
}

#[derive(Clone, Copy)]
pub enum Outcome {
    /// A fragment of this many bytes was stored.
    Stored(u64),
    /// The request failed, or the store has asked for fewer requests.
    Overloaded,
    /// The work says nothing about the store's speed.
    Unmeasured,
}

impl Width {
    /// The width begins at the start of `range`, which must not be empty.
    pub fn new(range: RangeInclusive<usize>, now: Instant) -> Width {
        Width {
            current: *range.start(),
            range,
            in_flight: 0,
            shared_time: Duration::ZERO,
            shared_time_at: now,
            round: Round::default(),
            before_step: None,
            rounds_to_hold: 0,
            round_after_halving: 0,
        }
    }

    pub fn get(&self) -> usize {
        self.current
    }

    pub fn note_wait(&mut self) {
        self.round.has_waited = true;
    }

    pub fn begin(&mut self, now: Instant) -> Began {
        self.share_time(now);
        self.in_flight += 1;
        self.round.in_flight_max = self.round.in_flight_max.max(self.in_flight);
        Began { round: self.round.number, shared_time: self.shared_time }
    }

    pub fn end(&mut self, began: Began, outcome: Outcome, now: Instant) {
        self.share_time(now);
        self.in_flight -= 1;
        match outcome {
            Outcome::Stored(size_bytes) if began.round == self.round.number => {
                self.round.stored_count += 1;
                self.round.stored_bytes += size_bytes + REQUEST_BYTES;
                self.round.shared_time += self.shared_time - began.shared_time;
                if self.round.stored_count >= self.round.in_flight_max.max(ROUND_UPLOADS_MIN) {
                    let round = self.next_round();
                    self.step(&round);
                }
            }
            Outcome::Overloaded if began.round >= self.round_after_halving => {
                self.next_round();
                self.round_after_halving = self.round.number;
                self.set(self.current / 2);
                self.hold();
            }
            _ => {}
        }
    }

    fn share_time(&mut self, now: Instant) {
        let passed = now.saturating_duration_since(self.shared_time_at);
        self.shared_time += passed.checked_div(self.in_flight as u32).unwrap_or_default();
        self.shared_time_at = now;
    }

    /// Returns the round that has ended.
    fn next_round(&mut self) -> Round {
        let next = Round { number: self.round.number + 1, ..Round::default() };
        std::mem::replace(&mut self.round, next)
    }

    fn step(&mut self, round: &Round) {
        let before_step = self.before_step.take();
        if self.rounds_to_hold > 0 {
            self.rounds_to_hold -= 1;
            return;
        }
        if !round.has_waited {
            return;
        }
        let seconds = round.shared_time.max(Duration::from_micros(1)).as_secs_f64();
        let measured = Measured {
            width: self.current,
            in_flight_max: round.in_flight_max.min(self.current),
            bytes_per_second: round.stored_bytes as f64 / seconds,
        };
        let narrower = measured.in_flight_max * 2 / 3;
        let next = match before_step {
            Some(wide) if wide.width > measured.width && wide.is_faster_than(measured) => {
                self.set(wide.in_flight_max);
                return self.hold();
            }
            Some(wide) if wide.width > measured.width => narrower,
            Some(narrow) if !measured.is_faster_than(narrow) => narrower,
            // Only a step shows whether the store has become slower.
            _ if self.current == *self.range.end() => narrower,
            _ => self.current + self.current.div_ceil(2),
        };
        self.set(next);
        if self.current == measured.width {
            self.hold();
        } else {
            self.before_step = Some(measured);
        }
    }

    fn set(&mut self, width: usize) {
        self.current = width.clamp(*self.range.start(), *self.range.end());
    }

    fn hold(&mut self) {
        self.before_step = None;
        self.rounds_to_hold = HELD_ROUNDS;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node whose uploads go in waves. An upload that has the store to itself takes a second.
    struct Node {
        width: Width,
        now: Instant,
    }

    impl Node {
        fn new() -> Node {
            let now = Instant::now();
            Node { width: Width::new(4..=64, now), now }
        }

        /// Runs as many of `wanted` uploads as the width allows, on a store that serves `capacity`
        /// of them at full speed. Returns how many ran.
        fn wave(&mut self, wanted: usize, capacity: usize, outcome: Outcome) -> usize {
            let count = wanted.min(self.width.get());
            let uploads = Vec::from_iter((0..count).map(|_| self.width.begin(self.now)));
            if count < wanted {
                self.width.note_wait();
            }
            self.now += Duration::from_secs(1) * count.max(capacity) as u32 / capacity as u32;
            for began in uploads {
                self.width.end(began, outcome, self.now);
            }
            count
        }

        fn waves(&mut self, count: usize, wanted: usize, capacity: usize) -> Vec<usize> {
            (0..count).map(|_| self.wave(wanted, capacity, Outcome::Stored(64 << 20))).collect()
        }
    }

    #[test]
    fn uploads_widen_until_none_waits() {
        let mut node = Node::new();
        assert_eq!(node.waves(8, 20, 100), [4, 6, 9, 14, 20, 20, 20, 20]);
        assert_eq!(node.width.get(), 21);
    }

    #[test]
    fn uploads_stay_near_the_width_that_fills_the_store_and_narrow_when_it_slows() {
        let mut node = Node::new();
        let settled = node.waves(50, 1000, 21).split_off(10);
        assert!(settled.iter().all(|width| (14..=32).contains(width)), "{settled:?}");
        assert!(settled.iter().filter(|width| **width == 21).count() > 25, "{settled:?}");
        let slowed = node.waves(50, 1000, 2).split_off(25);
        assert!(slowed.iter().all(|width| *width <= 6), "{slowed:?}");
    }

    #[test]
    fn the_greatest_width_is_given_up_when_the_store_slows() {
        let mut node = Node::new();
        assert_eq!(node.waves(30, 1000, 100).into_iter().max(), Some(64));
        let slowed = node.waves(50, 1000, 2).split_off(25);
        assert!(slowed.iter().all(|width| *width <= 6), "{slowed:?}");
    }

    #[test]
    fn one_overload_halves_the_width_once_however_many_uploads_meet_it() {
        let mut node = Node::new();
        node.waves(5, 1000, 100);
        let overloaded = [(); 3].map(|()| node.wave(1000, 100, Outcome::Overloaded));
        assert_eq!(overloaded, [32, 16, 8]);
        assert_eq!(node.waves(7, 1000, 100), [4, 4, 4, 4, 4, 6, 9]);
    }
}
