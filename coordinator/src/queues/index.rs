//! What a leader derives from a queue's runs, so that no request has to read them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use esker_types::{PartitionId, TopicId};
use uuid::Uuid;

use esker_coordinator_state::queue::{RequestId, Run, RunState};

#[derive(Debug, Default)]
pub(super) struct Index {
    pub runs: usize,
    /// When each lease ends, and its run.
    pub leases: BTreeSet<(i64, PartitionId, i64)>,
    /// The leased runs, by the request that they were given to.
    pub pulls: BTreeSet<(RequestId, PartitionId, i64)>,
    /// Each partition's waiting runs, by when they become ready.
    pub waiting: BTreeSet<(PartitionId, i64, i64)>,
    pub pending_dead_letters: BTreeSet<(PartitionId, i64)>,
    /// The records on lease: all, and by worker, topic and partition.
    pub leased: i64,
    pub by_worker: Counts<Arc<str>>,
    pub by_topic: Counts<TopicId>,
    pub by_partition: Counts<PartitionId>,
}

#[derive(Debug)]
pub(super) struct Counts<K>(BTreeMap<K, i64>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Counts(BTreeMap::new())
    }
}

impl<K: Ord + Clone> Counts<K> {
    pub fn get(&self, key: &K) -> i64 {
        self.0.get(key).copied().unwrap_or(0)
    }

    fn add(&mut self, key: &K, more: i64) {
        match self.get(key) + more {
            0 => self.0.remove(key),
            count => self.0.insert(key.clone(), count),
        };
    }
}

fn toggle<T: Ord>(set: &mut BTreeSet<T>, item: T, is_in: bool) {
    _ = if is_in { set.insert(item) } else { set.remove(&item) };
}

impl Index {
    pub fn update(&mut self, partition: PartitionId, first: i64, run: &Run, is_added: bool) {
        self.runs = if is_added { self.runs + 1 } else { self.runs - 1 };
        match &run.state {
            RunState::Leased { worker, until_ms, pull, .. } => {
                if let Some(pull) = pull {
                    toggle(&mut self.pulls, (pull.request, partition, first), is_added);
                }
                toggle(&mut self.leases, (*until_ms, partition, first), is_added);
                let more = if is_added { run.end - first } else { first - run.end };
                self.leased += more;
                self.by_worker.add(worker, more);
                self.by_topic.add(&partition.topic, more);
                self.by_partition.add(&partition, more);
            }
            RunState::Waiting { until_ms, .. } => {
                toggle(&mut self.waiting, (partition, *until_ms, first), is_added)
            }
            RunState::PendingDeadLetter { .. } => {
                toggle(&mut self.pending_dead_letters, (partition, first), is_added)
            }
        }
    }

    /// The partition and first offset of each run that is on lease to `request`, in order.
    pub fn leased_to(&self, request: RequestId) -> impl Iterator<Item = (PartitionId, i64)> {
        let lowest = PartitionId { topic: TopicId(Uuid::nil()), index: i32::MIN };
        let runs = self.pulls.range((request, lowest, i64::MIN)..);
        runs.take_while(move |run| run.0 == request).map(|&(_, id, first)| (id, first))
    }

    /// When the partition's next waiting run becomes ready, and that run's first offset.
    pub fn soonest(&self, partition: PartitionId) -> Option<(i64, i64)> {
        let next = self.waiting.range((partition, i64::MIN, i64::MIN)..).next();
        next.filter(|(of, ..)| *of == partition).map(|(_, until_ms, first)| (*until_ms, *first))
    }
}
