//! Tells each of a node's periodic loops which partitions have changed since its last round, so that
//! none has to look at them all.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use esker_types::PartitionId;
use parking_lot::Mutex;

#[derive(Clone, Copy)]
pub enum Loop {
    Housekeeping,
    TailUploads,
    CommitReleases,
    HangingTransactions,
}

const LOOPS: [Loop; 4] =
    [Loop::Housekeeping, Loop::TailUploads, Loop::CommitReleases, Loop::HangingTransactions];

impl Loop {
    fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// For each loop, the partitions that its next round is to visit.
#[derive(Default)]
pub(crate) struct ActiveLists([Mutex<BTreeSet<PartitionId>>; LOOPS.len()]);

impl ActiveLists {
    /// Call [`Activity::clear`] for each of them before reading its state.
    pub fn take(&self, visitor: Loop) -> BTreeSet<PartitionId> {
        std::mem::take(&mut *self.0[visitor as usize].lock())
    }

    pub fn remove(&self, id: PartitionId) {
        for list in &self.0 {
            list.lock().remove(&id);
        }
    }
}

/// The lists that one partition is on. A busy partition takes each list's lock only once a round.
#[derive(Default)]
pub(crate) struct Activity {
    bits: AtomicU8,
    lists: OnceLock<(PartitionId, Arc<ActiveLists>)>,
}

impl Activity {
    /// Puts the partition on every list. Until then, nothing is noted.
    pub fn attach(&self, id: PartitionId, lists: &Arc<ActiveLists>) {
        self.lists.get_or_init(|| (id, lists.clone()));
        self.note();
    }

    /// Call this after the change, or a round could come in between and miss it.
    pub fn note(&self) {
        for visitor in LOOPS {
            self.note_for(visitor);
        }
    }

    pub fn note_for(&self, visitor: Loop) {
        if self.bits.load(SeqCst) & visitor.bit() == 0
            && let Some((id, lists)) = self.lists.get()
        {
            self.bits.fetch_or(visitor.bit(), SeqCst);
            lists.0[visitor as usize].lock().insert(*id);
        }
    }

    pub fn clear(&self, visitor: Loop) {
        self.bits.fetch_and(!visitor.bit(), SeqCst);
    }
}

#[test]
fn each_loop_hears_of_a_change_once() {
    let id = PartitionId { topic: Default::default(), index: 0 };
    let (lists, activity) = (Arc::new(ActiveLists::default()), Activity::default());
    let visits = |visitor| {
        let taken = lists.take(visitor);
        activity.clear(visitor);
        taken.len()
    };
    activity.note();
    activity.attach(id, &lists);
    assert_eq!([LOOPS.map(visits), LOOPS.map(visits)], [[1; 4], [0; 4]]);
    activity.note_for(Loop::TailUploads);
    assert_eq!(LOOPS.map(visits), [0, 1, 0, 0]);
    activity.note();
    assert_eq!(LOOPS.map(visits), [1; 4]);
}
