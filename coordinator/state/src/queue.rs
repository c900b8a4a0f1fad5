//! What a shard replicates of a queue.
//!
//! The queue keeps a [`QueuePartition`] for each partition. The records from `next` on have never
//! been delivered. Below `next`, the runs hold every unfinished record, and all other records are
//! finished. So a backlog takes no memory, and a record that waits for a retry blocks no other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use esker_types::{Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    #[serde(rename = "lanes")]
    pub partitions: BTreeMap<PartitionId, QueuePartition>,
    /// How many partitions each topic had when the queue first read it. Partitions that are added
    /// later are read from their start.
    pub widths: BTreeMap<TopicId, i32>,
    pub members: BTreeMap<String, ShareMember>,
    /// The highest epoch that any member has had.
    pub epoch: i32,
    pub is_paused: bool,
    /// The circuit breaker has paused the queue, which now leases only probes.
    pub is_tripped: bool,
    pub tally: BTreeMap<RecordOutcome, i64>,
    /// The dead letters below these offsets have been sent back, or written off.
    pub redriven: BTreeMap<PartitionId, i64>,
    /// The serial of its last lease.
    pub serial: u64,
    /// How many records retention deleted unfinished, for as long as the queue warns of them.
    pub lost: i64,
    /// What the queue had of each deleted topic that can still be recovered.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub set_aside: BTreeMap<TopicId, QueueTopic>,
}

/// One topic's part of [`Queue::partitions`], [`Queue::widths`] and [`Queue::redriven`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueTopic {
    partitions: BTreeMap<PartitionId, QueuePartition>,
    width: Option<i32>,
    redriven: BTreeMap<PartitionId, i64>,
    /// Its partitions and runs, which still count towards the queue's limit.
    pub size: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuePartition {
    pub next: i64,
    /// The runs, by first offset. They never overlap.
    pub runs: BTreeMap<i64, Run>,
}

/// Consecutive offsets that have the same state and the same number of tries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub end: i64,
    pub tries: u16,
    pub state: RunState,
}

/// Times are on the queues' own clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunState {
    Leased {
        worker: Arc<str>,
        until_ms: i64,
        /// No two leases of a record have the same serial, so a stale settlement can't end a later
        /// lease.
        serial: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pull: Option<Pull>,
    },
    /// The run is ready to be leased from `until_ms` on.
    Waiting { until_ms: i64, error: Option<Arc<str>> },
    /// The run has had its last try, and has yet to be written to the dead-letter topic.
    #[serde(rename = "Dying")]
    PendingDeadLetter { error: Arc<str> },
}

/// The request that a lease was given to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    pub request: RequestId,
    /// More than one attempt at the request has been given the lease.
    pub is_repeated: bool,
}

impl RunState {
    pub const READY: RunState = RunState::Waiting { until_ms: 0, error: None };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RecordOutcome {
    Accepted,
    DeadLettered,
    /// An operator dropped the record, or the queue has no dead-letter topic.
    Dropped,
    /// The record was older than `queue.max.age.ms`.
    Skipped,
    /// The record was deleted from its topic before it was finished.
    Expired,
}

/// A worker that speaks Kafka's protocol. Each is assigned every partition of its topics.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShareMember {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub topics: Vec<String>,
    /// The partition count of each assigned topic.
    pub assigned: BTreeMap<TopicId, i32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueEdit {
    /// Opens a partition, or resets it.
    Seek {
        partition: PartitionId,
        next: i64,
        width: i32,
    },
    Forget(TopicId),
    Put {
        partition: PartitionId,
        first: i64,
        run: Run,
    },
    /// Finishes the offsets. `fate` is `None` for offsets that hold no record.
    Close {
        partition: PartitionId,
        offsets: Range<i64>,
        fate: Option<RecordOutcome>,
    },
    #[serde(rename = "Seat")]
    SetMember(String, Option<ShareMember>),
    Pause(bool),
    Trip(bool),
    Redriven(PartitionId, i64),
    ForgetLoss,
    /// Like `Forget`, but `Resume` takes it back. Both need feature level 2.
    SetAside(TopicId),
    Resume(TopicId),
}

/// A callback for each run that is added (`true`) or removed, with its partition and first offset.
pub trait RunObserver: FnMut(PartitionId, i64, &Run, bool) {}

impl<T: FnMut(PartitionId, i64, &Run, bool)> RunObserver for T {}

impl Queue {
    /// Kafka's name for the state.
    pub fn state(&self) -> &'static str {
        if self.members.is_empty() { "Empty" } else { "Stable" }
    }

    pub fn apply(&mut self, edit: QueueEdit, observer: &mut impl RunObserver) {
        match edit {
            QueueEdit::Seek { partition, next, width } => {
                self.widths.entry(partition.topic).or_insert(width);
                self.lost = 0;
                let old = self
                    .partitions
                    .insert(partition, QueuePartition { next, runs: BTreeMap::new() });
                old.iter()
                    .flat_map(|it| &it.runs)
                    .for_each(|(at, it)| observer(partition, *at, it, false));
            }
            QueueEdit::Forget(topic) => {
                self.take_topic(topic, observer);
                self.set_aside.remove(&topic);
            }
            QueueEdit::SetAside(topic) => {
                let taken = self.take_topic(topic, observer);
                self.set_aside.insert(topic, taken);
            }
            QueueEdit::Resume(topic) => {
                let Some(taken) = self.set_aside.remove(&topic) else { return };
                observe_runs(&taken.partitions, true, observer);
                self.partitions.extend(taken.partitions);
                self.widths.extend(taken.width.map(|width| (topic, width)));
                self.redriven.extend(taken.redriven);
            }
            QueueEdit::Put { partition, first, run } => {
                let Some(queue_partition) = self.partitions.get_mut(&partition) else { return };
                if let RunState::Leased { serial, .. } = run.state {
                    self.serial = self.serial.max(serial);
                }
                queue_partition.clear(partition, first..run.end, observer);
                queue_partition.insert(partition, first, run, observer);
            }
            QueueEdit::Close { partition, offsets, fate } => {
                let Some(queue_partition) = self.partitions.get_mut(&partition) else { return };
                let count = queue_partition.clear(partition, offsets, observer);
                if let Some(tally) = fate.map(|fate| self.tally.entry(fate).or_default()) {
                    *tally = tally.saturating_add(count);
                }
                // A single expired offset is not counted as lost, because a queue that has finished
                // every record may be positioned on a transaction marker.
                if fate == Some(RecordOutcome::Expired) && count > 1 {
                    self.lost = self.lost.saturating_add(count);
                }
            }
            QueueEdit::ForgetLoss => self.lost = 0,
            QueueEdit::SetMember(id, Some(member)) => {
                self.epoch = self.epoch.max(member.epoch);
                self.members.insert(id, member);
            }
            QueueEdit::SetMember(id, None) => _ = self.members.remove(&id),
            QueueEdit::Pause(is_paused) => self.is_paused = is_paused,
            QueueEdit::Trip(is_tripped) => self.is_tripped = is_tripped,
            QueueEdit::Redriven(partition, end) => _ = self.redriven.insert(partition, end),
        }
    }

    fn take_topic(&mut self, topic: TopicId, observer: &mut impl RunObserver) -> QueueTopic {
        let partitions: BTreeMap<_, _> =
            self.partitions.extract_if(partitions_of(topic), |_, _| true).collect();
        observe_runs(&partitions, false, observer);
        QueueTopic {
            size: partitions.values().map(|it| 1 + it.runs.len()).sum(),
            partitions,
            width: self.widths.remove(&topic),
            redriven: self.redriven.extract_if(partitions_of(topic), |_, _| true).collect(),
        }
    }

    /// Adapts the queue to a restored cluster, and returns whether it had to be moved back.
    pub fn rewind(&mut self, end_of: &impl Fn(PartitionId) -> Option<Offset>) -> bool {
        self.members.clear();
        for topic in self.set_aside.values_mut() {
            rewind(&mut topic.partitions, &mut topic.redriven, end_of);
        }
        rewind(&mut self.partitions, &mut self.redriven, end_of)
    }
}

fn observe_runs(
    partitions: &BTreeMap<PartitionId, QueuePartition>,
    is_added: bool,
    observer: &mut impl RunObserver,
) {
    for (id, queue_partition) in partitions {
        queue_partition.runs.iter().for_each(|(first, run)| observer(*id, *first, run, is_added));
    }
}

/// A dead letter that was lost with the tail of its topic can't be written again.
fn rewind(
    partitions: &mut BTreeMap<PartitionId, QueuePartition>,
    redriven: &mut BTreeMap<PartitionId, i64>,
    end_of: &impl Fn(PartitionId) -> Option<Offset>,
) -> bool {
    for (id, end) in redriven {
        *end = end_of(*id).map_or(*end, |restored| restored.0.min(*end));
    }
    let mut has_moved = false;
    for (id, queue_partition) in partitions {
        if let Some(Offset(end)) = end_of(*id).filter(|end| end.0 < queue_partition.next) {
            queue_partition.clear(*id, end..queue_partition.next, &mut |_, _, _: &Run, _| {});
            queue_partition.next = end;
            has_moved = true;
        }
    }
    has_moved
}

pub fn partitions_of(topic: TopicId) -> Range<PartitionId> {
    PartitionId { topic, index: 0 }..PartitionId { topic, index: i32::MAX }
}

impl QueuePartition {
    /// The lowest unfinished offset.
    pub fn start(&self) -> i64 {
        self.runs.first_key_value().map_or(self.next, |(first, _)| *first)
    }

    /// The runs that overlap `offsets`, each with the range of the overlap.
    pub fn within(&self, offsets: Range<i64>) -> impl Iterator<Item = (Range<i64>, &Run)> {
        let Range { start, end } = offsets;
        let from = self.runs.range(..=start).next_back().map_or(start, |(first, _)| *first);
        let parts = self.runs.range(from..).take_while(move |(first, _)| **first < end);
        let parts = parts.map(move |(first, run)| (start.max(*first)..end.min(run.end), run));
        parts.filter(|(part, _)| !part.is_empty())
    }

    /// Marks `offsets` as finished, and returns how many of them were unfinished.
    fn clear(
        &mut self,
        id: PartitionId,
        offsets: Range<i64>,
        observer: &mut impl RunObserver,
    ) -> i64 {
        if offsets.end > self.next {
            let fresh = Run { end: offsets.end, tries: 0, state: RunState::READY };
            self.insert(id, self.next, fresh, observer);
            self.next = offsets.end;
        }
        let mut count = 0;
        while let Some(part) = { self.within(offsets.clone()).next().map(|(part, _)| part) }
            && let Some((&first, _)) = self.runs.range(..=part.start).next_back()
            && let Some(run) = self.runs.remove(&first)
        {
            observer(id, first, &run, false);
            self.insert(id, first, Run { end: part.start, ..run.clone() }, observer);
            self.insert(id, part.end, run, observer);
            count += part.end - part.start;
        }
        count
    }

    fn insert(&mut self, id: PartitionId, first: i64, run: Run, observer: &mut impl RunObserver) {
        if first < run.end {
            observer(id, first, &run, true);
            self.runs.insert(first, run);
        }
    }
}

/// A request's id. It is the same in every attempt at one request, and differs between requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestId(pub Uuid);
