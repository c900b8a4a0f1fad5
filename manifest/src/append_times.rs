//! When a partition's records were appended, for those whose timestamps don't tell their age.
//!
//! A recorded time is never earlier than the true time, so it never makes a record expire early. To
//! bound the size, old marks are merged, which makes a record look younger by at most an eighth of
//! its age.

use esker_types::Offset;
use serde::{Deserialize, Serialize};

const AGE_PARTS: i64 = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppendTimes {
    /// Oldest first. Ends rise, and times never fall.
    marks: Vec<Mark>,
    /// The first batch without a timestamp after the last mark.
    unstamped: Option<Offset>,
    /// Below this offset, batches without a timestamp were not noted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    untracked_end: Option<Offset>,
}

/// Every record before `end` had been appended at `time_ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Mark {
    end: Offset,
    time_ms: i64,
    /// The first batch without a timestamp between the mark before and this one.
    unstamped: Option<Offset>,
}

impl AppendTimes {
    /// For a log that was stored without append times. The untracked range will end where the first
    /// mark ends.
    pub fn untracked() -> AppendTimes {
        AppendTimes { untracked_end: Some(Offset(i64::MAX)), ..AppendTimes::default() }
    }

    pub fn is_empty(&self) -> bool {
        *self == AppendTimes::default()
    }

    /// Notes that the batch just appended, at `offset`, has no timestamp.
    pub fn note_unstamped(&mut self, offset: Offset) {
        self.unstamped.get_or_insert(offset);
    }

    /// Records that the log holds the offsets from `start` to `end`, all appended no later than
    /// `now_ms`.
    pub fn mark(&mut self, start: Offset, end: Offset, now_ms: i64) {
        self.marks.retain(|mark| mark.end > start);
        self.untracked_end = self.untracked_end.map(|it| it.min(end)).filter(|it| *it > start);
        // A time that is still to come was taken from a clock that was ahead.
        self.marks.iter_mut().for_each(|mark| mark.time_ms = mark.time_ms.min(now_ms));
        if end <= start {
            self.unstamped = self.unstamped.filter(|offset| *offset >= end);
        } else if self.marks.last().is_none_or(|last| last.end < end) {
            self.marks.push(Mark { end, time_ms: now_ms, unstamped: self.unstamped.take() });
            self.merge_old_marks(now_ms);
        }
    }

    fn merge_old_marks(&mut self, now_ms: i64) {
        let mut index = 1;
        while let Some(&[before, merged, after]) = self.marks.get(index - 1..index + 2) {
            let width_ms = after.time_ms.saturating_sub(before.time_ms);
            if width_ms <= now_ms.saturating_sub(after.time_ms) / AGE_PARTS {
                self.marks.remove(index);
                self.marks[index].unstamped = merged.unstamped.or(after.unstamped);
            } else {
                index += 1;
            }
        }
    }

    /// When the last of the marked records had been appended.
    pub fn last_ms(&self) -> Option<i64> {
        self.marks.last().map(|mark| mark.time_ms)
    }

    /// Every batch from `from` up to this offset is known to have a timestamp. `None` means that all
    /// of them are.
    pub fn stamped_end(&self, from: Offset) -> Option<Offset> {
        if self.is_untracked_since(i64::MIN, from) {
            return Some(from);
        }
        self.first_unstamped_since(i64::MIN, from).map(|offset| offset.max(from))
    }

    /// Every record below this offset was appended before `time_ms`.
    pub fn end_before(&self, time_ms: i64) -> Offset {
        let earlier = self.marks.iter().take_while(|mark| mark.time_ms < time_ms);
        earlier.last().map_or(Offset(0), |mark| mark.end)
    }

    /// Whether the untracked range may hold a batch, at or after `from`, that has no timestamp and
    /// was appended at `time_ms` or later.
    pub fn is_untracked_since(&self, time_ms: i64, from: Offset) -> bool {
        self.untracked_end.is_some_and(|end| from.max(self.end_before(time_ms)) < end)
    }

    /// No batch from `from` up to this offset both lacks a timestamp and may have been appended at
    /// `time_ms` or later. `None` means that there is no such batch at all.
    pub(crate) fn first_unstamped_since(&self, time_ms: i64, from: Offset) -> Option<Offset> {
        let mut later = self.marks.iter().filter(|mark| mark.time_ms >= time_ms && mark.end > from);
        later.find_map(|mark| mark.unstamped).or(self.unstamped)
    }

    /// The append times of the log as if it ended at `end`.
    pub fn until(&self, end: Offset) -> AppendTimes {
        let is_inside = |offset: &Offset| *offset < end;
        let mut marks = Vec::new();
        for mark in &self.marks {
            let unstamped = mark.unstamped.filter(is_inside);
            marks.push(Mark { end: mark.end.min(end), unstamped, ..*mark });
            if mark.end >= end {
                break;
            }
        }
        AppendTimes { marks, unstamped: self.unstamped.filter(is_inside), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use esker_types::envelope::pack;

    use super::*;

    #[test]
    fn a_record_never_looks_older_than_it_is_and_the_marks_stay_few() {
        const SECONDS: i64 = 50_000;
        let mut times = AppendTimes::default();
        for second in 1..=SECONDS {
            if second == 700 {
                times.note_unstamped(Offset(second - 1));
            }
            times.mark(Offset(0), Offset(second), second * 1000);
        }
        assert!(times.marks.len() < 150, "{} marks", times.marks.len());
        for age in [1, 10, 100, 1000, 10_000, 40_000] {
            let (true_end, end) = (SECONDS - age - 1, times.end_before((SECONDS - age) * 1000).0);
            assert!((true_end - age / 7 - 1..=true_end).contains(&end), "{end} at age {age}");
        }
        assert_eq!(times.first_unstamped_since(700_000, Offset(0)), Some(Offset(699)));
        assert_eq!(times.first_unstamped_since(10_000_000, Offset(0)), None);
    }

    #[test]
    fn a_time_from_a_clock_that_was_ahead_is_corrected() {
        let mut times = AppendTimes::default();
        times.mark(Offset(0), Offset(5), 1_000_000);
        times.mark(Offset(0), Offset(5), 70);
        assert_eq!([70, 71].map(|ms| times.end_before(ms)), [Offset(0), Offset(5)]);
    }

    #[test]
    fn records_without_append_times_are_untracked_until_they_are_old_for_certain() {
        let mut times = AppendTimes::untracked();
        assert!(times.is_untracked_since(0, Offset(7)));
        times.mark(Offset(0), Offset(5), 100);
        times.mark(Offset(0), Offset(9), 200);
        let asked = [(100, 4), (101, 4), (100, 5)];
        let answers = asked.map(|(ms, from)| times.is_untracked_since(ms, Offset(from)));
        assert_eq!(answers, [true, false, false]);
    }

    #[test]
    fn golden_bytes_of_a_shorter_log() {
        let mut times = AppendTimes::default();
        times.note_unstamped(Offset(1));
        times.mark(Offset(0), Offset(5), 9);
        times.note_unstamped(Offset(5));
        times.mark(Offset(0), Offset(8), 20);
        let golden =
            b"\x82\xa5marks\x91\x83\xa3end\x03\xa7time_ms\x09\xa9unstamped\x01\xa9unstamped\xc0";
        assert_eq!(pack(&times.until(Offset(3))), golden);
    }
}
