//! How far a partition is compacted, and when its next pass is due.

use std::time::Duration;

use esker_manifest::{Entry, Root, Span};
use esker_types::Offset;
use serde::{Deserialize, Serialize};

/// The most passes whose tombstones are tracked separately, since each costs another pass when its
/// tombstones expire. Any further pass is merged with the last tracked pass, whose tombstones then
/// wait longer.
const TOMBSTONE_PASSES_MAX: usize = 16;

/// A topic's compaction settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compaction {
    pub dirty_ppm_min: u32,
    pub lag_ms_min: i64,
    pub lag_ms_max: i64,
    pub tombstone_ms: i64,
}

/// A partition's compaction progress. If it is lost, the partition is only compacted again from its
/// start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compacted {
    /// No key has two records below this.
    end: Offset,
    /// Tombstones and markers below this may go.
    horizon: Offset,
    /// The end offset and finishing time of each pass beyond the horizon that left tombstones or
    /// markers, oldest first.
    #[serde(rename = "burials")]
    tombstone_passes: Vec<(Offset, i64)>,
}

impl Compacted {
    pub fn is_blank(&self) -> bool {
        *self == Compacted::default()
    }

    pub fn end(&self) -> Offset {
        self.end
    }

    pub fn horizon(&self) -> Offset {
        self.horizon
    }

    /// Counts the age of every tombstone that is left from `now_ms`.
    pub fn restart_tombstone_times(&mut self, now_ms: i64) {
        self.tombstone_passes.iter_mut().for_each(|(_, at_ms)| *at_ms = now_ms);
    }

    /// The progress without the passes whose tombstones would move the horizon beyond `limit`.
    pub(super) fn with_horizon_up_to(mut self, limit: Option<Offset>) -> Compacted {
        self.tombstone_passes.retain(|(end, _)| limit.is_none_or(|limit| *end <= limit));
        self
    }

    pub(super) fn due_in_bucket(
        &self,
        root: &Root,
        rules: &Compaction,
        now_ms: i64,
    ) -> Result<(Offset, Offset), Option<Duration>> {
        let open = root.entries().last().and_then(|last| last.oldest_open_transaction);
        let span =
            |it: &Entry| Span { largest_timestamp_ms: it.retention_timestamp_ms, ..it.into() };
        let spans = Vec::from_iter(root.entries().iter().map(span));
        self.due(&spans, open.unwrap_or(root.end_offset()), rules, now_ms)
    }

    /// The end and the horizon of a pass that is due, or how long until one may be. No transaction
    /// is open below `stable_end`.
    pub fn due(
        &self,
        spans: &[Span],
        stable_end: Offset,
        rules: &Compaction,
        now_ms: i64,
    ) -> Result<(Offset, Offset), Option<Duration>> {
        let (clean, rest) = spans.split_at(spans.partition_point(|it| it.next_offset <= self.end));
        let stable = rest.iter().take_while(|it| it.base_offset.max(self.end) < stable_end);
        let after = |span: &Span, ms: i64| span.largest_timestamp_ms.saturating_add(ms);
        let is_old = |it: &&Span| rules.lag_ms_min == 0 || after(it, rules.lag_ms_min) <= now_ms;
        let dirty = &rest[..stable.clone().take_while(is_old).count()];
        let young = stable.clone().nth(dirty.len());

        let size = |spans: &[Span]| spans.iter().map(|it| u128::from(it.size_bytes)).sum::<u128>();
        let is_dirty = size(dirty) * 1_000_000
            >= (size(clean) + size(dirty)) * u128::from(rules.dirty_ppm_min);
        let overdue_ms =
            dirty.first().map(|it| if is_dirty { now_ms } else { after(it, rules.lag_ms_max) });
        let expiry_ms = |(_, at_ms): &(Offset, i64)| at_ms.saturating_add(rules.tombstone_ms);
        let times = [
            overdue_ms,
            self.tombstone_passes.first().map(expiry_ms),
            young.map(|it| after(it, rules.lag_ms_min)),
        ];
        let due_ms = times.into_iter().flatten().min().filter(|ms| *ms < i64::MAX).ok_or(None)?;
        if due_ms > now_ms {
            return Err(Some(Duration::from_millis(due_ms.abs_diff(now_ms).min(u32::MAX.into()))));
        }
        let expired = self.tombstone_passes.iter().take_while(|it| expiry_ms(it) <= now_ms).last();
        let end = dirty.last().map_or(self.end, |last| last.next_offset.min(stable_end));
        Ok((end, expired.map_or(self.horizon, |(end, _)| *end)))
    }

    /// The progress after a pass. `finished_ms` is when the pass ended, and is given only if the
    /// pass left tombstones or markers.
    pub(super) fn after(mut self, end: Offset, horizon: Offset, finished_ms: Option<i64>) -> Self {
        self.tombstone_passes.retain(|(end, _)| *end > horizon);
        if let Some(finished_ms) = finished_ms {
            // If an earlier pass has a later time, that time came from a clock that was ahead.
            self.tombstone_passes
                .iter_mut()
                .for_each(|(_, at_ms)| *at_ms = finished_ms.min(*at_ms));
            self.tombstone_passes.truncate(TOMBSTONE_PASSES_MAX - 1);
            self.tombstone_passes.push((end, finished_ms));
        }
        Compacted { end, horizon, ..self }
    }
}

#[cfg(test)]
mod tests {
    use esker_manifest::{Change, ObjectName};
    use esker_types::envelope::pack;

    use super::*;

    const RULES: Compaction = Compaction {
        dirty_ppm_min: 500_000,
        lag_ms_min: 0,
        lag_ms_max: i64::MAX,
        tombstone_ms: 500,
    };

    /// Four fragments of ten offsets, written at times 0, 100, 200 and 300.
    fn due(
        compacted: &Compacted,
        rules: Compaction,
        open: Option<i64>,
    ) -> Result<(i64, i64), Option<u128>> {
        let mut root = Root::default();
        for number in 0..4 {
            let entry = Entry {
                name: ObjectName { base_offset: Offset(10 * number), ..ObjectName::default() },
                next_offset: Offset(10 * number + 10),
                size_bytes: 100,
                retention_timestamp_ms: 100 * number,
                oldest_open_transaction: open.map(Offset),
                ..Entry::default()
            };
            root.apply(&root.edit(Change::Append(entry))).unwrap();
        }
        let due = compacted.due_in_bucket(&root, &rules, 400);
        due.map(|(end, horizon)| (end.0, horizon.0)).map_err(|it| it.map(|it| it.as_millis()))
    }

    fn until(end: i64, finished_ms: Option<i64>) -> Compacted {
        Compacted::default().after(Offset(end), Offset(0), finished_ms)
    }

    #[test]
    fn a_pass_is_due_by_ratio_or_lag_and_spares_what_is_young_or_open() {
        assert_eq!(due(&until(20, None), RULES, None), Ok((40, 0)));
        assert_eq!(due(&until(30, None), RULES, None), Err(None));
        let lag = |lag_ms_min, lag_ms_max| Compaction { lag_ms_min, lag_ms_max, ..RULES };
        assert_eq!(due(&until(30, None), lag(0, 150), None), Err(Some(50)));
        assert_eq!(due(&until(30, None), lag(0, 100), None), Ok((40, 0)));
        assert_eq!(due(&until(0, None), lag(250, i64::MAX), None), Ok((20, 0)));
        assert_eq!(due(&until(20, None), lag(250, i64::MAX), None), Err(Some(50)));
        assert_eq!(due(&until(0, None), RULES, Some(15)), Ok((15, 0)));
        assert_eq!(due(&until(15, None), RULES, Some(15)), Err(None));
    }

    #[test]
    fn tombstones_wait_from_the_pass_that_left_them() {
        let twice = until(20, Some(-100)).after(Offset(40), Offset(0), Some(300));
        assert_eq!(due(&twice, RULES, None), Ok((40, 20)));
        let once = twice.after(Offset(40), Offset(20), None);
        assert_eq!(due(&once, RULES, None), Err(Some(400)));
        assert_eq!(
            pack(&once),
            b"\x83\xa3end\x28\xa7horizon\x14\xa7burials\x91\x92\x28\xcd\x01\x2c"
        );
    }
}
