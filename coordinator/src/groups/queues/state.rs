//! What a shard replicates of a queue.
//!
//! A lane is the queue's view of one partition. Its records from `next` on have never been
//! delivered. Below that, the runs hold all that is unfinished, and the rest is done with. So a
//! backlog costs nothing, and a record that waits holds up no other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use esker_segment::{Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::ask::RequestId;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub lanes: BTreeMap<PartitionId, Lane>,
    /// How many partitions each topic had when the queue began on it. Later ones are read whole.
    pub widths: BTreeMap<TopicId, i32>,
    pub members: BTreeMap<String, Member>,
    /// The highest that a member has had.
    pub epoch: i32,
    pub is_paused: bool,
    /// It has paused itself, and probes.
    pub is_tripped: bool,
    pub tally: BTreeMap<Fate, i64>,
    /// The dead letters below these offsets have been sent back, or written off.
    pub redriven: BTreeMap<PartitionId, i64>,
    /// The serial of its last lease.
    pub serial: u64,
    /// The records that have expired, and that it still warns of.
    pub lost: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lane {
    pub next: i64,
    /// By first offset. They never overlap.
    pub runs: BTreeMap<i64, Run>,
}

/// Neighbouring offsets that have fared alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub end: i64,
    pub tries: u16,
    pub state: State,
}

/// Times are on the queues' own clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Leased {
        worker: Arc<str>,
        until_ms: i64,
        /// No two leases of a record have the same, so a stale verdict can't end a later one.
        serial: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pull: Option<Pull>,
    },
    /// It is ready from that time.
    Waiting { until_ms: i64, error: Option<Arc<str>> },
    /// It has had its last try, and is yet to be in the dead-letter topic.
    Dying { error: Arc<str> },
}

/// The request that a lease was given to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    pub request: RequestId,
    /// More than one attempt at the request has been given the lease.
    pub is_repeated: bool,
}

impl State {
    pub const READY: State = State::Waiting { until_ms: 0, error: None };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fate {
    Accepted,
    DeadLettered,
    /// By an operator, or for want of a dead-letter topic.
    Dropped,
    /// It was too old for the queue.
    Skipped,
    /// It left its topic unfinished.
    Expired,
}

/// A worker that speaks Kafka's protocol. Each is assigned every partition of its topics.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub topics: Vec<String>,
    /// How many partitions of each.
    pub assigned: BTreeMap<TopicId, i32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    /// Opens a lane, or starts it afresh.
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
    /// Offsets that hold no record have no fate.
    Close {
        partition: PartitionId,
        offsets: Range<i64>,
        fate: Option<Fate>,
    },
    Seat(String, Option<Member>),
    Pause(bool),
    Trip(bool),
    Redriven(PartitionId, i64),
    ForgetLoss,
}

/// Is told of each run that comes (`true`) or goes, with its partition and first offset.
pub trait Witness: FnMut(PartitionId, i64, &Run, bool) {}

impl<T: FnMut(PartitionId, i64, &Run, bool)> Witness for T {}

impl Queue {
    pub fn apply(&mut self, edit: Edit, witness: &mut impl Witness) {
        match edit {
            Edit::Seek { partition, next, width } => {
                self.widths.entry(partition.topic).or_insert(width);
                self.lost = 0;
                let old = self.lanes.insert(partition, Lane { next, runs: BTreeMap::new() });
                old.iter()
                    .flat_map(|it| &it.runs)
                    .for_each(|(at, it)| witness(partition, *at, it, false));
            }
            Edit::Forget(topic) => {
                self.widths.remove(&topic);
                self.redriven.retain(|id, _| id.topic != topic);
                for (id, lane) in self.lanes.extract_if(partitions_of(topic), |_, _| true) {
                    lane.runs.iter().for_each(|(first, run)| witness(id, *first, run, false));
                }
            }
            Edit::Put { partition, first, run } => {
                let Some(lane) = self.lanes.get_mut(&partition) else { return };
                if let State::Leased { serial, .. } = run.state {
                    self.serial = self.serial.max(serial);
                }
                lane.clear(partition, first..run.end, witness);
                lane.insert(partition, first, run, witness);
            }
            Edit::Close { partition, offsets, fate } => {
                let Some(lane) = self.lanes.get_mut(&partition) else { return };
                let count = lane.clear(partition, offsets, witness);
                if let Some(tally) = fate.map(|fate| self.tally.entry(fate).or_default()) {
                    *tally = tally.saturating_add(count);
                }
                // One that has done everything may rest on a transaction's marker.
                if fate == Some(Fate::Expired) && count > 1 {
                    self.lost = self.lost.saturating_add(count);
                }
            }
            Edit::ForgetLoss => self.lost = 0,
            Edit::Seat(id, Some(member)) => {
                self.epoch = self.epoch.max(member.epoch);
                self.members.insert(id, member);
            }
            Edit::Seat(id, None) => _ = self.members.remove(&id),
            Edit::Pause(is_paused) => self.is_paused = is_paused,
            Edit::Trip(is_tripped) => self.is_tripped = is_tripped,
            Edit::Redriven(partition, end) => _ = self.redriven.insert(partition, end),
        }
    }

    /// Fits it to a restored cluster, and says whether it had to be moved back. A dead letter
    /// that was lost with its topic's tail can't be made again.
    pub fn rewind(&mut self, end_of: &impl Fn(PartitionId) -> Option<Offset>) -> bool {
        self.members.clear();
        for (id, end) in &mut self.redriven {
            *end = end_of(*id).map_or(*end, |restored| restored.0.min(*end));
        }
        let mut has_moved = false;
        for (id, lane) in &mut self.lanes {
            if let Some(Offset(end)) = end_of(*id).filter(|end| end.0 < lane.next) {
                lane.clear(*id, end..lane.next, &mut |_, _, _: &Run, _| {});
                (lane.next, has_moved) = (end, true);
            }
        }
        has_moved
    }
}

pub fn partitions_of(topic: TopicId) -> Range<PartitionId> {
    PartitionId { topic, index: 0 }..PartitionId { topic, index: i32::MAX }
}

impl Lane {
    /// The lowest offset that is not done with.
    pub fn start(&self) -> i64 {
        self.runs.first_key_value().map_or(self.next, |(first, _)| *first)
    }

    /// The runs that have any of `offsets`, each with the part that it has.
    pub fn within(&self, offsets: Range<i64>) -> impl Iterator<Item = (Range<i64>, &Run)> {
        let Range { start, end } = offsets;
        let from = self.runs.range(..=start).next_back().map_or(start, |(first, _)| *first);
        let parts = self.runs.range(from..).take_while(move |(first, _)| **first < end);
        let parts = parts.map(move |(first, run)| (start.max(*first)..end.min(run.end), run));
        parts.filter(|(part, _)| !part.is_empty())
    }

    /// Leaves `offsets` done with, and says how many were not.
    fn clear(&mut self, id: PartitionId, offsets: Range<i64>, witness: &mut impl Witness) -> i64 {
        if offsets.end > self.next {
            let fresh = Run { end: offsets.end, tries: 0, state: State::READY };
            self.insert(id, self.next, fresh, witness);
            self.next = offsets.end;
        }
        let mut count = 0;
        while let Some(part) = { self.within(offsets.clone()).next().map(|(part, _)| part) }
            && let Some((&first, _)) = self.runs.range(..=part.start).next_back()
            && let Some(run) = self.runs.remove(&first)
        {
            witness(id, first, &run, false);
            self.insert(id, first, Run { end: part.start, ..run.clone() }, witness);
            self.insert(id, part.end, run, witness);
            count += part.end - part.start;
        }
        count
    }

    fn insert(&mut self, id: PartitionId, first: i64, run: Run, witness: &mut impl Witness) {
        if first < run.end {
            witness(id, first, &run, true);
            self.runs.insert(first, run);
        }
    }
}
