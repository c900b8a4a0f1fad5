//! Which offset of the source each offset of the target holds, in one partition.
//!
//! Kafka gives produced records consecutive offsets. So the two sides drift apart at every offset
//! of the source that has no committed record, and an anchor notes each such place.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// From `target` up to the next anchor, the target holds the source's offsets from `source` on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    pub target: i64,
    pub source: i64,
    /// The target holds a cut-over's repairs instead, written when the source ended at `source`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_repair: bool,
}

#[derive(Clone, Debug, Default)]
pub struct OffsetMap {
    /// Where each side ended at the cut-over. Earlier records have the same offsets on both.
    pub origin: Anchor,
    /// In order. Those from `end` on are for batches that were planned and not stored.
    anchors: Vec<Anchor>,
    /// Where the target ends.
    pub end: i64,
}

impl OffsetMap {
    /// The map of two sides that have the same offsets, and end at `end`.
    pub fn identity(end: i64) -> OffsetMap {
        let origin = Anchor { target: end, source: end, is_repair: false };
        OffsetMap { origin, anchors: Vec::new(), end }
    }

    /// The anchors for a batch of these source offsets at the target's end. There are none if the
    /// map already says the same.
    pub fn plan(&self, sources: &[i64]) -> Vec<Anchor> {
        let pairs = || (self.end..).zip(sources.iter().copied());
        if pairs().all(|(target, source)| self.source_of(target) == Some(source)) {
            return Vec::new();
        }
        let all = pairs().map(|(target, source)| Anchor { target, source, is_repair: false });
        let mut anchors: Vec<_> = all.collect();
        anchors.dedup_by_key(|anchor| anchor.source - anchor.target);
        anchors
    }

    /// Takes in the plan for a batch at `targets`. Taking it in again later changes nothing.
    pub fn insert(&mut self, targets: Range<i64>, anchors: &[Anchor]) {
        if !anchors.is_empty() {
            let replaced = self.count_below(targets.start)..self.count_below(targets.end);
            self.anchors.splice(replaced, anchors.iter().copied());
        }
    }

    /// Where a reader of the source goes on, if it has read all that the target has below `target`.
    pub fn source_position(&self, target: i64) -> i64 {
        if target < self.origin.target {
            return target;
        }
        let anchor = self.last_below(target);
        anchor.source + if anchor.is_repair { 0 } else { target - anchor.target }
    }

    /// Where a reader of the target goes on, if it has read all that the source has below `source`.
    pub fn target_position(&self, source: i64) -> i64 {
        if source <= self.origin.source {
            return source.min(self.origin.target);
        }
        let stored = &self.anchors[..self.count_below(self.end)];
        let (before, after) = stored.split_at(stored.partition_point(|it| it.source < source));
        let anchor = before.last().unwrap_or(&self.origin);
        let limit = after.first().map_or(self.end, |next| next.target);
        match anchor.is_repair {
            true => limit,
            false => limit.min(anchor.target.saturating_add(source - anchor.source)),
        }
    }

    /// `None` if the source's record at this offset was not copied.
    pub fn target_of(&self, source: i64) -> Option<i64> {
        if source < self.origin.source {
            return (source < self.origin.target).then_some(source);
        }
        let target = self.target_position(source + 1) - 1;
        (target >= self.origin.target && self.source_of(target) == Some(source)).then_some(target)
    }

    fn source_of(&self, target: i64) -> Option<i64> {
        let anchor = self.last_below(target + 1);
        (!anchor.is_repair).then_some(anchor.source + target - anchor.target)
    }

    fn last_below(&self, target: i64) -> &Anchor {
        self.anchors[..self.count_below(target)].last().unwrap_or(&self.origin)
    }

    fn count_below(&self, target: i64) -> usize {
        self.anchors.partition_point(|anchor| anchor.target < target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plans a batch, and returns the plan.
    fn plan(map: &mut OffsetMap, sources: &[i64]) -> (Range<i64>, Vec<Anchor>) {
        let (targets, anchors) = (map.end..map.end + sources.len() as i64, map.plan(sources));
        map.insert(targets.clone(), &anchors);
        (targets, anchors)
    }

    #[test]
    fn every_pattern_of_gaps_is_translated_after_lost_and_repeated_plans() {
        let offsets_in =
            |bits: u32| Vec::from_iter((12..18).filter(|it| bits >> (it - 12) & 1 == 1));
        for (lost, copied) in (0..64).flat_map(|lost| (0..64).map(move |copied| (lost, copied))) {
            let mut map = OffsetMap::identity(10);
            map.origin.source = 12;
            plan(&mut map, &offsets_in(lost));
            let (copied, mut plans) = (offsets_in(copied), Vec::new());
            for batch in copied.chunks(2) {
                plans.push(plan(&mut map, batch));
                map.end += batch.len() as i64;
                assert_eq!(map.source_position(map.end), batch[batch.len() - 1] + 1);
            }
            if let Some((targets, anchors)) = plans.first() {
                map.insert(targets.clone(), anchors);
            }
            for source in 0..20 {
                let below = copied.iter().filter(|it| **it < source).count() as i64;
                let position = source.min(10) + below;
                assert_eq!(map.target_position(source), position);
                let is_copied = source < 10 || copied.contains(&source);
                assert_eq!(map.target_of(source), is_copied.then_some(position));
            }
        }
    }

    #[test]
    fn a_reader_at_the_end_of_the_source_gets_the_repairs() {
        let mut map = OffsetMap::default();
        assert_eq!(plan(&mut map, &[0, 1]).1, []);
        map.insert(2..5, &[Anchor { target: 2, source: 3, is_repair: true }]);
        map.end = 5;
        assert_eq!((map.target_position(3), map.source_position(5)), (2, 3));
        plan(&mut map, &[3]);
        map.end = 6;
        assert_eq!([1, 2, 3].map(|it| map.target_of(it)), [Some(1), None, Some(5)]);
    }
}
