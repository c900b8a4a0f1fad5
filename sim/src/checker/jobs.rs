//! A queue: no job returns once its end is confirmed, no try is forgotten, and none is lost.

use std::collections::{BTreeMap, BTreeSet};

use esker_api_types::queue::Status;

pub const QUEUE: &str = "work";
pub const TOPIC: &str = "jobs";
pub const DEAD_TOPIC: &str = "jobs.dead";
pub const PARTITIONS: i32 = 2;
pub const TRIES_MAX: u16 = 3;

/// A partition and an offset.
pub type Place = (i32, i64);

#[derive(Clone, Default)]
pub struct Jobs {
    /// Counts confirmations. A request is bound only by those from before it was sent.
    pub moment: u64,
    /// Each job comes with whether it is too old to be delivered.
    pub stored: BTreeMap<Place, bool>,
    /// How many requests to end each job have succeeded, or may have. None has 0.
    closing: BTreeMap<Place, usize>,
    closed: BTreeMap<Place, u64>,
    /// The last try that is confirmed to have failed, and when.
    failed: BTreeMap<Place, (u16, u64)>,
}

impl Jobs {
    pub fn delivered(&self, place: Place, tries: u16, asked_at: u64) {
        assert!(
            self.closed.get(&place).is_none_or(|at| *at > asked_at),
            "job {place:?} has returned after its end was confirmed"
        );
        let failed = self.failed.get(&place).filter(|(_, at)| *at <= asked_at).map_or(0, |it| it.0);
        assert!(
            (failed + 1..=TRIES_MAX).contains(&tries),
            "job {place:?} has try {tries}, after try {failed} failed"
        );
        assert!(
            self.stored.get(&place) != Some(&true),
            "job {place:?} is stale, and was delivered"
        );
    }

    pub fn asked_to_end(&mut self, places: impl IntoIterator<Item = Place>) {
        places.into_iter().for_each(|place| *self.closing.entry(place).or_default() += 1);
    }

    /// An acknowledgement was told that its lease was lost. If it has ended the job after all, the
    /// job is in the end found to be lost.
    pub fn not_ended(&mut self, place: Place) {
        self.closing.entry(place).and_modify(|requests| *requests -= 1);
        self.closing.retain(|_, requests| *requests > 0);
    }

    pub fn closed(&mut self, place: Place) {
        self.moment += 1;
        self.closed.entry(place).or_insert(self.moment);
    }

    pub fn failed(&mut self, place: Place, tries: u16) {
        self.moment += 1;
        let last = self.failed.entry(place).or_default();
        *last = (tries, self.moment).max(*last);
    }

    /// Runs the final checks, once the queue is empty. `records` is the topic's record count.
    pub fn conclude(&self, status: &Status, records: i64, letters: &BTreeSet<Place>) {
        for (place, is_stale) in &self.stored {
            assert!(
                *is_stale || self.closing.contains_key(place) || letters.contains(place),
                "job {place:?} is lost"
            );
        }
        let totals = &status.totals;
        assert_eq!(totals.values().sum::<i64>(), records, "the outcomes {totals:?} do not add up");
        assert!(totals["dead_lettered"] <= letters.len() as i64, "a dead letter is lost");
        let ended = totals["accepted"] + totals["dropped"];
        assert!(ended <= self.closing.len() as i64, "{totals:?} has ends that nobody asked for");
    }
}

#[test]
fn a_broken_promise_is_caught() {
    let fails = |scenario: fn(&mut Jobs)| {
        std::panic::catch_unwind(|| {
            let mut jobs = Jobs { stored: [((0, 0), false)].into(), ..Jobs::default() };
            jobs.failed((0, 1), 1);
            jobs.closed((0, 2));
            scenario(&mut jobs);
        })
        .is_err()
    };
    assert!(!fails(|it| it.delivered((0, 2), 1, 1)) && fails(|it| it.delivered((0, 2), 1, 2)));
    assert!(!fails(|it| it.delivered((0, 1), 2, 1)) && fails(|it| it.delivered((0, 1), 1, 1)));
}
