//! Which partitions take part in each round of housekeeping, and the sums of their sizes. It does no
//! I/O. A round comes every second, and costs what its partitions do.

use std::collections::{BTreeMap, BTreeSet};

use esker_types::PartitionId;

use crate::space::Pressure;

/// A partition takes part in this many rounds after each change.
const ACTIVE_ROUNDS: u64 = 10;
/// After those, this many rounds pass between its turns if something may soon be due.
const SHORT_STRIDE: u64 = 5;
/// This many pass if nothing is.
pub const LONG_STRIDE: u64 = 60;
/// A clock that gains or loses this much may have made anything due.
const CLOCK_JUMP_MS_MIN: u64 = 5000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub used_bytes: u64,
    /// The part that could leave the disk, because the bucket has it.
    pub spare_bytes: u64,
}

struct Entry {
    due: u64,
    changed_in: u64,
    /// Spreads the turns of idle partitions evenly over the rounds.
    phase: u64,
    sizes: Sizes,
}

#[derive(Default)]
pub struct Rounds {
    number: u64,
    added: u64,
    entries: BTreeMap<PartitionId, Entry>,
    queue: BTreeSet<(u64, PartitionId)>,
    /// What the logs take that a starting node has yet to open. It is part of `total`.
    unopened_bytes: BTreeMap<PartitionId, u64>,
    total: Sizes,
    pressure: Option<Pressure>,
    clock_offsets_ms: [i64; 2],
}

impl Rounds {
    pub fn add(&mut self, id: PartitionId) {
        self.remove(id);
        self.added += 1;
        let (due, phase) = (self.number + 1, self.added);
        let used_bytes = self.unopened_bytes.remove(&id).unwrap_or(0);
        let sizes = Sizes { used_bytes, spare_bytes: 0 };
        self.entries.insert(id, Entry { due, changed_in: due, phase, sizes });
        self.queue.insert((due, id));
    }

    /// Counts partitions that have not been added, until their first turns or the next call.
    pub fn set_unopened(&mut self, used_bytes: BTreeMap<PartitionId, u64>) {
        self.total.used_bytes -= self.unopened_bytes.values().sum::<u64>();
        self.total.used_bytes += used_bytes.values().sum::<u64>();
        self.unopened_bytes = used_bytes;
    }

    pub fn remove(&mut self, id: PartitionId) {
        self.set_sizes(id, Sizes::default());
        if let Some(entry) = self.entries.remove(&id) {
            self.queue.remove(&(entry.due, id));
        }
    }

    /// Begins a round, and returns its partitions. Call [`Rounds::end_turn`] for each.
    /// `clock_offsets_ms` are the clocks that decide expiry, less the monotonic time.
    pub fn begin(
        &mut self,
        changed: impl IntoIterator<Item = PartitionId>,
        clock_offsets_ms: [i64; 2],
    ) -> BTreeSet<PartitionId> {
        self.number += 1;
        let queued = self.queue.iter().take_while(|(round, _)| *round <= self.number);
        let mut due = BTreeSet::from_iter(queued.map(|(_, id)| *id));
        for id in changed {
            if let Some(entry) = self.entries.get_mut(&id) {
                entry.changed_in = self.number;
                due.insert(id);
            }
        }

        let has_jumped = |(old, new): (&i64, i64)| old.abs_diff(new) >= CLOCK_JUMP_MS_MIN;
        if self.clock_offsets_ms.iter().zip(clock_offsets_ms).any(has_jumped) {
            self.clock_offsets_ms = clock_offsets_ms;
            due.extend(self.entries.keys());
        }
        due
    }

    /// Adds every partition that uses the disk to `due`, if the pressure has risen. It must be the
    /// pressure that this round's turns will find, or they could pass up the only turn that it brings.
    pub fn note_pressure(&mut self, pressure: Pressure, due: &mut BTreeSet<PartitionId>) {
        if self.pressure.replace(pressure).is_some_and(|old| old < pressure) {
            let holders = self.entries.iter().filter(|(_, entry)| entry.sizes.used_bytes > 0);
            due.extend(holders.map(|(id, _)| id));
        }
    }

    pub fn is_active(&self, id: PartitionId) -> bool {
        self.entries.get(&id).is_some_and(|entry| self.number < entry.changed_in + ACTIVE_ROUNDS)
    }

    pub fn end_turn(&mut self, id: PartitionId, may_soon_be_due: bool) {
        let is_active = self.is_active(id);
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let stride = match (is_active, may_soon_be_due) {
            (true, _) => 1,
            (false, true) => SHORT_STRIDE,
            (false, false) => LONG_STRIDE,
        };
        self.queue.remove(&(entry.due, id));
        entry.due = self.number + stride - (self.number + entry.phase) % stride;
        self.queue.insert((entry.due, id));
    }

    pub fn set_sizes(&mut self, id: PartitionId, sizes: Sizes) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let (old, total) = (std::mem::replace(&mut entry.sizes, sizes), &mut self.total);
        total.used_bytes = total.used_bytes - old.used_bytes + sizes.used_bytes;
        total.spare_bytes = total.spare_bytes - old.spare_bytes + sizes.spare_bytes;
    }

    /// Each partition counts with its size at its last turn.
    pub fn total(&self) -> Sizes {
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: i32 = 600;

    fn id(index: i32) -> PartitionId {
        PartitionId { topic: Default::default(), index }
    }

    /// Runs a round in which only partition 0 may soon be due.
    fn run(rounds: &mut Rounds, changed: &[i32], pressure: Pressure, ahead_ms: i64) -> Vec<i32> {
        let mut due = rounds.begin(changed.iter().copied().map(id), [0, ahead_ms]);
        rounds.note_pressure(pressure, &mut due);
        due.iter().for_each(|it| rounds.end_turn(*it, it.index == 0));
        due.iter().map(|it| it.index).collect()
    }

    fn idle() -> Rounds {
        let mut rounds = Rounds::default();
        (0..COUNT).for_each(|index| rounds.add(id(index)));
        for _ in 0..=ACTIVE_ROUNDS {
            assert_eq!(run(&mut rounds, &[], Pressure::None, 0).len(), COUNT as usize);
        }
        rounds
    }

    #[test]
    fn a_round_has_what_changed_what_may_be_due_and_a_sixtieth_of_the_rest() {
        let (mut rounds, mut turns) = (idle(), [0; COUNT as usize]);
        for _ in 0..LONG_STRIDE {
            let due = run(&mut rounds, &[1], Pressure::None, 0);
            assert!(due.len() <= 12, "{due:?}");
            due.into_iter().for_each(|index| turns[index as usize] += 1);
        }
        assert_eq!(turns[..2], [12, 60]);
        assert!(turns[2..].iter().all(|count| *count == 1));
    }

    #[test]
    fn a_log_counts_once_before_and_after_it_is_opened() {
        let mut rounds = Rounds::default();
        rounds.set_unopened(BTreeMap::from([(id(0), 100), (id(1), 20)]));
        rounds.add(id(0));
        assert_eq!(rounds.total().used_bytes, 120);
        rounds.set_sizes(id(0), Sizes { used_bytes: 90, spare_bytes: 0 });
        assert_eq!(rounds.total().used_bytes, 110);
        rounds.set_unopened(BTreeMap::new());
        assert_eq!(rounds.total().used_bytes, 90);
    }

    #[test]
    fn a_jump_of_the_clock_or_a_rise_in_pressure_brings_one_more_turn() {
        let mut rounds = idle();
        assert_eq!(run(&mut rounds, &[], Pressure::None, 60_000).len(), COUNT as usize);
        assert!(run(&mut rounds, &[], Pressure::None, 60_001).len() <= 11);

        let sizes = Sizes { used_bytes: 10, spare_bytes: 3 };
        (0..100).for_each(|index| rounds.set_sizes(id(index), sizes));
        assert!((100..=110).contains(&run(&mut rounds, &[], Pressure::Tight, 60_000).len()));
        assert!(run(&mut rounds, &[], Pressure::Tight, 60_000).len() <= 11);
        rounds.remove(id(5));
        assert_eq!(rounds.total(), Sizes { used_bytes: 990, spare_bytes: 297 });
    }
}
