//! The rules that every partition's history must obey. The simulator, the cluster tests and the
//! benchmarks all check their acknowledgements and reads with this crate. It does no I/O.
//!
//! - A write is only ever seen at one offset.
//! - An offset only ever holds one write.
//! - One producer's writes are in the order in which it sent them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

/// Identifies a record or a batch. Writes sort by producer, and then in the order of sending.
pub trait Write: Clone + Ord + Display {
    /// Whether the log must keep these two writes in the order of sending.
    fn has_same_producer(&self, other: &Self) -> bool;
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation<W: Display> {
    #[error("{write} is at offset {first} and at {second}")]
    Repeated { write: W, first: i64, second: i64 },
    #[error("{new} has replaced {old} at offset {offset}")]
    Replaced { old: W, new: W, offset: i64 },
    #[error("{earlier} and {later} have changed places")]
    Reordered { earlier: W, later: W },
}

/// Where acknowledgements and reads have shown each write of one partition to be.
#[derive(Clone)]
pub struct PartitionHistory<W> {
    by_write: BTreeMap<W, Range<i64>>,
    by_offset: BTreeMap<i64, W>,
}

impl<W> Default for PartitionHistory<W> {
    fn default() -> Self {
        PartitionHistory { by_write: BTreeMap::new(), by_offset: BTreeMap::new() }
    }
}

impl<W: Write> PartitionHistory<W> {
    /// Records that a client saw `write` at `offsets`, unless that contradicts the history.
    pub fn observe(&mut self, write: W, offsets: Range<i64>) -> Result<(), Violation<W>> {
        if let Some(first) = self.offsets_of(&write) {
            return match first.start == offsets.start {
                true => Ok(()),
                false => {
                    Err(Violation::Repeated { write, first: first.start, second: offsets.start })
                }
            };
        }
        if let Some((&start, old)) = self.by_offset.range(..offsets.end).next_back()
            && self.by_write[old].end > offsets.start
        {
            let offset = start.max(offsets.start);
            return Err(Violation::Replaced { old: old.clone(), new: write, offset });
        }
        if let Some((earlier, at)) = self.by_write.range(..&write).next_back()
            && earlier.has_same_producer(&write)
            && at.start > offsets.start
        {
            return Err(Violation::Reordered { earlier: earlier.clone(), later: write });
        }
        if let Some((later, at)) = self.by_write.range((Excluded(&write), Unbounded)).next()
            && later.has_same_producer(&write)
            && at.start < offsets.start
        {
            return Err(Violation::Reordered { earlier: write, later: later.clone() });
        }
        self.by_offset.insert(offsets.start, write.clone());
        self.by_write.insert(write, offsets);
        Ok(())
    }

    pub fn offsets_of(&self, write: &W) -> Option<Range<i64>> {
        self.by_write.get(write).cloned()
    }

    /// Every write that has been seen, in order of offset.
    pub fn writes(&self) -> impl Iterator<Item = (&W, Range<i64>)> {
        self.by_offset.values().map(|write| (write, self.by_write[write].clone()))
    }

    /// Forgets the writes that start at `offset` or later, and returns how many there were.
    pub fn truncate(&mut self, offset: i64) -> usize {
        let removed = self.by_offset.split_off(&offset);
        for write in removed.values() {
            self.by_write.remove(write);
        }
        removed.len()
    }
}

#[cfg(test)]
mod tests {
    use super::Violation::{Reordered, Repeated, Replaced};
    use super::*;

    /// The first letter names the producer.
    impl Write for &str {
        fn has_same_producer(&self, other: &Self) -> bool {
            self[..1] == other[..1]
        }
    }

    fn history() -> PartitionHistory<&'static str> {
        let mut history = PartitionHistory::default();
        for (write, offsets) in [("b2", 10..13), ("a1", 20..21), ("b4", 30..31), ("b2", 10..13)] {
            history.observe(write, offsets).unwrap();
        }
        history
    }

    #[test]
    fn each_rule_is_enforced() {
        for (write, offsets, violation) in [
            ("a1", 21..22, Repeated { write: "a1", first: 20, second: 21 }),
            ("c1", 12..15, Replaced { old: "b2", new: "c1", offset: 12 }),
            ("c1", 5..11, Replaced { old: "b2", new: "c1", offset: 10 }),
            ("b3", 9..10, Reordered { earlier: "b2", later: "b3" }),
            ("b3", 31..32, Reordered { earlier: "b3", later: "b4" }),
        ] {
            assert_eq!(history().observe(write, offsets), Err(violation));
        }
    }

    #[test]
    fn truncated_offsets_can_be_used_again() {
        let mut history = history();
        assert_eq!(history.truncate(20), 2);
        assert_eq!(history.observe("b4", 20..21), Ok(()));
        assert_eq!(Vec::from_iter(history.writes()), [(&"b2", 10..13), (&"b4", 20..21)]);
    }
}
