//! Decides what time it is from clocks of which any one may be wrong. No I/O.
//!
//! The answer is a range. With other clocks to compare, a majority has reached its start, and a
//! majority has not passed its end. Of two clocks, both are needed for a majority.
//!
//! With no other clock, the range moves on with the machine's uptime. If the node's own clock jumps,
//! or shows a later time after a reboot, the range stretches to hold both times. A step of up to
//! [`STEP_MS_MAX`] is accepted once it has lasted for as long as it is large. Only the operator can
//! accept a larger one.

use serde::{Deserialize, Serialize};

/// Enough for a reboot, whose length only the wall clock can tell.
pub const STEP_MS_MAX: u64 = 15 * 60 * 1000;

/// The true time lies between these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeRange {
    pub earliest_ms: i64,
    pub latest_ms: i64,
}

/// The two ends of the range, as they are carried from one reading to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Estimate {
    earliest: Bound,
    latest: Bound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Bound {
    time_ms: i64,
    /// A step of the node's own clock, away from `time_ms`, that is not accepted yet.
    step_ms: i64,
    /// How long the node has run since that step.
    lasted_ms: u64,
}

impl Estimate {
    /// For a node that has never read a clock before, or whose operator vouches for its clock.
    pub fn new(own_ms: i64) -> Estimate {
        Estimate { earliest: Bound::at(own_ms), latest: Bound::at(own_ms) }
    }

    /// Takes in what the clocks show, `passed_ms` of monotonic time after the last call.
    pub fn update(&mut self, passed_ms: u64, own_ms: i64, others_ms: &[i64]) -> TimeRange {
        if others_ms.is_empty() {
            self.earliest.follow(passed_ms, own_ms);
            self.latest.follow(passed_ms, own_ms);
            return TimeRange {
                earliest_ms: self.earliest.time_ms.min(own_ms),
                latest_ms: self.latest.time_ms.max(own_ms),
            };
        }
        let mut times_ms = [others_ms, &[own_ms]].concat();
        times_ms.sort_unstable();
        let majority = times_ms.len() / 2 + 1;
        let earliest_ms = times_ms[times_ms.len() - majority];
        let latest_ms = times_ms[majority - 1];
        *self = Estimate { earliest: Bound::at(earliest_ms), latest: Bound::at(latest_ms) };
        TimeRange { earliest_ms, latest_ms }
    }
}

impl Bound {
    fn at(time_ms: i64) -> Bound {
        Bound { time_ms, step_ms: 0, lasted_ms: 0 }
    }

    fn follow(&mut self, passed_ms: u64, own_ms: i64) {
        self.time_ms = self.time_ms.saturating_add_unsigned(passed_ms);
        self.lasted_ms = self.lasted_ms.saturating_add(passed_ms);
        // Whatever part of the step the clock has taken back is forgotten.
        let lead_ms = own_ms.saturating_sub(self.time_ms);
        self.step_ms = self.step_ms.clamp(lead_ms.min(0), lead_ms.max(0));
        if self.step_ms.unsigned_abs() <= self.lasted_ms.min(STEP_MS_MAX) {
            self.time_ms = self.time_ms.saturating_add(self.step_ms);
            // A further step waits for its own turn.
            self.step_ms = own_ms.saturating_sub(self.time_ms);
            self.lasted_ms = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * 3600 * 1000;
    const YEAR: i64 = 365 * DAY;

    /// A node whose clock was right at time 0.
    struct Node {
        estimate: Estimate,
        true_ms: i64,
    }

    impl Node {
        fn new() -> Node {
            Node { estimate: Estimate::new(0), true_ms: 0 }
        }

        /// The clocks and the answer are given as their distances from the true time.
        fn after(&mut self, passed_ms: i64, own_ms: i64, others_ms: &[i64]) -> (i64, i64) {
            self.true_ms += passed_ms;
            let others_ms = Vec::from_iter(others_ms.iter().map(|ms| ms + self.true_ms));
            let range = self.estimate.update(passed_ms as u64, own_ms + self.true_ms, &others_ms);
            (range.earliest_ms - self.true_ms, range.latest_ms - self.true_ms)
        }
    }

    #[test]
    fn one_wrong_clock_never_moves_the_range_off_the_true_time() {
        for wrong in [YEAR, -YEAR] {
            let both = (wrong.min(0), wrong.max(0));
            assert_eq!(Node::new().after(1, wrong, &[]), both);
            assert_eq!(Node::new().after(1, wrong, &[0]), both);
            assert_eq!(Node::new().after(1, 0, &[wrong]), both);
            for others in [&[0, 0][..], &[0, 0, 0]] {
                assert_eq!(Node::new().after(1, wrong, others), (0, 0));
            }
            assert_eq!(Node::new().after(1, 0, &[wrong, 0]), (0, 0));

            // The other clocks fall silent.
            let mut node = Node::new();
            node.after(1, wrong, &[0]);
            assert_eq!([1, DAY / 2].map(|ms| node.after(ms, wrong, &[])), [both; 2]);
        }
    }

    #[test]
    fn a_lone_node_accepts_a_small_step_once_it_has_lasted() {
        let mut node = Node::new();
        assert_eq!([1, 4999].map(|ms| node.after(ms, 5000, &[])), [(0, 5000); 2]);
        // A large step does not get in with the small one before it.
        assert_eq!([1, DAY].map(|ms| node.after(ms, YEAR, &[])), [(5000, YEAR); 2]);
    }

    #[test]
    fn a_lone_node_never_accepts_a_large_step() {
        for step in [STEP_MS_MAX as i64 + 1, DAY, YEAR, -YEAR] {
            let mut node = Node::new();
            let ranges = [1, DAY, YEAR, 10 * YEAR].map(|ms| node.after(ms, step, &[]));
            assert_eq!(ranges, [(step.min(0), step.max(0)); 4]);
        }
    }

    #[test]
    fn a_step_that_is_taken_back_leaves_no_trace() {
        let mut node = Node::new();
        assert_eq!([1, DAY - 1].map(|ms| node.after(ms, YEAR, &[])), [(0, YEAR); 2]);
        assert_eq!(node.after(1, 0, &[]), (0, 0));
        assert_eq!([1, DAY - 1].map(|ms| node.after(ms, YEAR, &[])), [(0, YEAR); 2]);
    }
}
