//! What a partition has removed and can still bring back, and since when. No I/O, and no clock.
//!
//! The manifest keeps the objects. This is the replicated record that tells its uploader how many.

use esker_manifest::FUTURE_MS_MAX;
use esker_types::Offset;
use serde::{Deserialize, Serialize};

/// Beyond this many trims, the two that are closest in time count as one, with the later time.
const TRIMS_MAX: usize = 64;
/// The time of a trim that a leader made before its clock had been checked.
pub(crate) const UNKNOWN_MS: i64 = i64::MAX;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removals {
    /// Rises with every change, so that an update which was based on an older state is ignored.
    serial: u64,
    /// Oldest first. Each reaches to the next one's start, and the last to the log start.
    trims: Vec<Trim>,
    compaction: CompactionUndo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Trim {
    /// The log start before the trim.
    start: Offset,
    time_ms: i64,
    /// How far compaction had come. The records that it had yet to remove were trimmed with the rest.
    compacted_end: Offset,
}

/// Compaction can be taken back only for a while after it was turned on. Otherwise a compacted
/// topic would keep every record that it has ever had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum CompactionUndo {
    #[default]
    NotStarted,
    /// The time at which a leader first saw that the manifest has originals.
    Since(i64),
    Ended,
}

/// What a leader decides an update by.
#[derive(Clone, Copy)]
pub(crate) struct UndoInputs {
    pub undo_ms: u64,
    pub now_ms: i64,
    pub expiry_ms: i64,
    pub compacts: bool,
    pub has_originals: bool,
}

impl Removals {
    pub fn is_blank(&self) -> bool {
        *self == Removals::default()
    }

    /// How far back the log start can be moved, if at all.
    pub fn start(&self) -> Option<Offset> {
        self.trims.first().map(|trim| trim.start)
    }

    /// See [`esker_tiering::Undo::horizon_max`].
    pub(crate) fn horizon_max(&self) -> Option<Offset> {
        self.trims.iter().map(|trim| trim.compacted_end).min()
    }

    pub(crate) fn keeps_originals(&self) -> bool {
        self.compaction != CompactionUndo::Ended
    }

    /// When the record at `offset` was trimmed, if it is below the log start and recoverable.
    pub(crate) fn trimmed_ms(&self, offset: Offset) -> Option<i64> {
        self.trims.iter().rfind(|trim| trim.start <= offset).map(|trim| trim.time_ms)
    }

    /// The times of all removals that can be taken back.
    pub(crate) fn times_ms(&self, has_originals: bool) -> Vec<i64> {
        let compacted_ms = match self.compaction {
            CompactionUndo::NotStarted => Some(UNKNOWN_MS),
            CompactionUndo::Since(time_ms) => Some(time_ms),
            CompactionUndo::Ended => None,
        };
        let trimmed_ms = self.trims.iter().map(|trim| trim.time_ms);
        trimmed_ms.chain(compacted_ms.filter(|_| has_originals)).collect()
    }

    /// Records that the log start has moved on from `start`.
    pub(crate) fn add_trim(&mut self, start: Offset, time_ms: i64, compacted_end: Offset) {
        self.serial += 1;
        self.trims.push(Trim { start, time_ms, compacted_end });
        if self.trims.len() > TRIMS_MAX {
            // A merged trim may stand for any time since the trim before it, and that is how much
            // longer its records can be kept.
            let width_ms = |index: &usize| {
                self.trims[index + 1].time_ms.abs_diff(self.trims[index - 1].time_ms)
            };
            let index = (1..TRIMS_MAX).min_by_key(width_ms).unwrap_or(1);
            let later = self.trims.remove(index + 1);
            let merged = &mut self.trims[index];
            merged.time_ms = merged.time_ms.max(later.time_ms);
            merged.compacted_end = merged.compacted_end.min(later.compacted_end);
        }
    }

    /// Makes every trim final.
    pub(crate) fn forget_trims(&mut self) {
        self.serial += u64::from(!self.trims.is_empty());
        self.trims.clear();
    }

    pub(crate) fn purge(&mut self) {
        *self = Removals {
            serial: self.serial + 1,
            trims: Vec::new(),
            compaction: CompactionUndo::Ended,
        };
    }

    /// Records that the log starts at `start` again, and that compaction begins anew.
    pub(crate) fn recover(&mut self, start: Offset) {
        self.serial += 1;
        self.trims.retain(|trim| trim.start < start);
        self.trims.iter_mut().for_each(|trim| trim.compacted_end = Offset(0));
    }

    /// The record for a log that starts at `start`, as a published root may while it catches up.
    pub(crate) fn until(mut self, start: Offset) -> Removals {
        self.trims.retain(|trim| trim.start < start);
        self
    }

    /// Applies the result of [`Removals::update`] or [`Removals::without_trims`].
    pub(crate) fn replace(&mut self, next: Removals) {
        if next.serial == self.serial + 1 {
            *self = next;
        }
    }

    pub(crate) fn without_trims(&self) -> Removals {
        Removals { serial: self.serial + 1, trims: Vec::new(), ..*self }
    }

    /// The next state, if any undo period has begun or ended.
    pub(crate) fn update(&self, inputs: UndoInputs) -> Option<Removals> {
        let UndoInputs { undo_ms, now_ms, expiry_ms, compacts, has_originals } = inputs;
        let has_ended = |ms: i64| undo_ms == 0 || ms.saturating_add_unsigned(undo_ms) <= expiry_ms;
        // A time that is far ahead is unknown, or came from a clock that was wrong.
        let corrected =
            |ms: i64| if ms > now_ms.saturating_add(FUTURE_MS_MAX) { now_ms } else { ms };
        let kept = self.trims.iter().skip_while(|trim| has_ended(trim.time_ms));
        let trims = kept.map(|trim| Trim { time_ms: corrected(trim.time_ms), ..*trim }).collect();
        let compaction = match self.compaction {
            _ if !compacts && !has_originals => CompactionUndo::NotStarted,
            CompactionUndo::NotStarted if has_originals => CompactionUndo::Since(now_ms),
            CompactionUndo::Since(ms) if has_ended(ms) => CompactionUndo::Ended,
            CompactionUndo::Since(ms) => CompactionUndo::Since(corrected(ms)),
            unchanged => unchanged,
        };
        let next = Removals { serial: self.serial, trims, compaction };
        (next != *self).then_some(Removals { serial: self.serial + 1, ..next })
    }
}

#[cfg(test)]
mod tests {
    use esker_types::envelope::pack;

    use super::*;

    const DAY_MS: i64 = 86_400_000;

    fn at(time_ms: i64) -> UndoInputs {
        let (now_ms, expiry_ms, undo_ms) = (time_ms, time_ms, DAY_MS as u64);
        UndoInputs { undo_ms, now_ms, expiry_ms, compacts: false, has_originals: false }
    }

    fn update(removals: &mut Removals, inputs: UndoInputs) {
        removals.update(inputs).into_iter().for_each(|next| removals.replace(next));
    }

    #[test]
    fn every_trim_is_kept_for_its_period_and_little_longer() {
        let mut removals = Removals::default();
        for minute in 0..5000 {
            removals.add_trim(Offset(minute), minute * 60_000, Offset(0));
            update(&mut removals, at(minute * 60_000));
            let oldest_due = (minute - 1439).max(0);
            let start = removals.start().unwrap().0;
            assert!((oldest_due - 60..=oldest_due).contains(&start), "{start} at minute {minute}");
            assert!(removals.trims.len() <= TRIMS_MAX);
        }
    }

    #[test]
    fn an_update_that_missed_a_trim_is_ignored() {
        let mut removals = Removals::default();
        removals.add_trim(Offset(0), 0, Offset(0));
        let stale = removals.update(at(DAY_MS)).unwrap();
        removals.recover(Offset(0));
        removals.add_trim(Offset(0), DAY_MS, Offset(0));
        removals.replace(stale);
        assert_eq!(removals.start(), Some(Offset(0)));
    }

    #[test]
    fn an_unknown_time_counts_from_when_a_leader_sees_it() {
        let mut removals = Removals::default();
        removals.add_trim(Offset(0), UNKNOWN_MS, Offset(0));
        for (time_ms, start) in [(5, Some(0)), (DAY_MS + 4, Some(0)), (DAY_MS + 5, None)] {
            update(&mut removals, at(time_ms));
            assert_eq!(removals.start(), start.map(Offset));
        }
    }

    #[test]
    fn compaction_can_be_taken_back_once_each_time_that_it_is_turned_on() {
        let mut removals = Removals::default();
        let steps = [
            (0, true, false, true),
            (DAY_MS, true, true, true),
            (2 * DAY_MS - 1, true, true, true),
            (2 * DAY_MS, true, true, false),
            (3 * DAY_MS, false, true, false),
            (3 * DAY_MS, true, false, false),
            (3 * DAY_MS, false, false, true),
        ];
        for (time_ms, compacts, has_originals, keeps) in steps {
            update(&mut removals, UndoInputs { compacts, has_originals, ..at(time_ms) });
            assert_eq!(removals.keeps_originals(), keeps, "at {time_ms}");
        }
    }

    /// Spelled out from `docs/bucket.md`.
    #[test]
    fn golden_bytes() {
        let mut removals = Removals::default();
        removals.add_trim(Offset(3), 9, Offset(2));
        update(&mut removals, UndoInputs { has_originals: true, ..at(10) });
        let golden = [
            &b"\x83\xa6serial\x02\xa5trims\x91\x83\xa5start\x03\xa7time_ms\x09"[..],
            b"\xadcompacted_end\x02\xaacompaction\x81\xa5Since\x0a",
        ];
        assert_eq!(pack(&removals), golden.concat());
    }
}
