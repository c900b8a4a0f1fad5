//! What only the shard's leader knows of a queue. None of it is replicated.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use esker_metadata::settings::QueueSettings;
use esker_types::{PartitionId, TopicId};

use super::index::Index;
use crate::deadlines::Deadlines;
use crate::step::Ticket;
use esker_coordinator_state::queue::{Queue, RequestId};

/// What only the leader knows of a queue.
#[derive(Default)]
pub(super) struct LeaderState {
    pub index: Index,
    /// The queue's settings, and the version of the catalog that they were read from.
    pub settings: (Option<u64>, Arc<QueueSettings>),
    pub waiters: VecDeque<Waiter>,
    pub asked_at_ms: Option<i64>,
    /// The queue's `lost` count, and the time at which it last changed.
    pub loss: (i64, i64),
    pub scheduler: Scheduler,
    pub breaker: Breaker,
    pub sessions: Deadlines,
    /// The number of members, plus the number of topics that each subscribes to.
    pub subscriptions: usize,
    pub problems: BTreeMap<String, String>,
}

impl std::fmt::Debug for LeaderState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.index.fmt(formatter)
    }
}

impl LeaderState {
    /// The queue's size, as counted against the shard's limit.
    pub(super) fn size(&self, queue: &Queue) -> usize {
        let set_aside: usize = queue.set_aside.values().map(|topic| topic.size).sum();
        let leases = self.index.runs + self.index.leased as usize;
        leases + queue.partitions.len() + self.subscriptions + set_aside
    }
}

pub(super) struct Waiter {
    pub ticket: Ticket,
    pub worker: Arc<str>,
    pub offers: BTreeSet<PartitionId>,
    pub request: RequestId,
    pub count: i64,
    pub lease_ms: i64,
    pub until_ms: i64,
}

#[derive(Default)]
pub(super) struct Breaker {
    /// Whether each of the last tries failed.
    pub last: VecDeque<bool>,
    pub probe_at_ms: i64,
}

#[derive(Default)]
pub(super) struct Scheduler {
    /// How many records each topic has been served, scaled down by its weight.
    pub served: BTreeMap<TopicId, u128>,
    /// The `served` value of the last topic that was chosen. A topic that was idle for a while
    /// resumes from this value.
    pub floor: u128,
    pub round: usize,
}
