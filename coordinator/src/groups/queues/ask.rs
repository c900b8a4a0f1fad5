//! What nodes ask of a queue's coordinator, and what it answers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use esker_segment::{PartitionId, TopicId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::state::{Fate, State};

/// Where a partition's records are, as its leader has said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub start: i64,
    /// No transaction is open below this.
    pub stable: i64,
    pub end: i64,
}

pub type Extents = BTreeMap<PartitionId, Extent>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ask {
    /// News of partitions. `None` is one whose leader does not answer.
    Learn(Vec<(PartitionId, Option<Extent>)>),
    /// Tidies every queue of this shard, and reports on them.
    Survey(u16),
    List,
    /// The name of a queue, and what is asked of it.
    Of(String, Errand),
    /// Like `Of`, but a repeat does nothing, and gets the first answer again.
    Once(Once, String, Errand),
    /// Whether such a request has been carried out.
    Recall(Once),
}

/// It is the same in every attempt at one request, and differs between requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestId(pub Uuid);

/// Names a request that must act only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Once {
    pub request: RequestId,
    pub source: Source,
}

/// Each has its own table of answers, so that busy workers can't evict the answer to a purge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    Worker,
    Operator,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Errand {
    Take(Take),
    Settle(Vec<Settlement>),
    /// A worker has gone from these partitions, or from all.
    Abandon {
        worker: Arc<str>,
        partitions: Option<Vec<PartitionId>>,
    },
    /// With news of its partitions.
    Describe(Extents),
    /// The unfinished records of each partition, lowest first, up to this many.
    Peek(i64),
    /// Those that are to go to the dead-letter topic, up to this many.
    Dying(i64),
    Pause(bool),
    Seek {
        offsets: Vec<(PartitionId, i64)>,
        when: When,
    },
    Forget(Vec<TopicId>),
    /// `None` is a redrive that found no letters. It is sent so that its answer is remembered.
    Redrive(Option<Redrive>),
    /// Gives up the dead letters below these offsets.
    WriteOff(Vec<(PartitionId, i64)>),
    /// What keeps one part of the queue's work from going on, if anything.
    Note(String, Option<String>),
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    Always,
    /// Only if the queue has no members.
    Vacant,
    /// Only lanes that are not open yet.
    Unopened,
}

/// Makes `origins` ready again, and counts the dead letters below the end of `letters` as sent back,
/// provided that they were so far counted up to `after`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redrive {
    pub dead: PartitionId,
    pub after: Option<i64>,
    pub letters: Range<i64>,
    pub origins: Vec<(PartitionId, i64)>,
    /// How many of the letters name a record that has left its topic.
    pub gone: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redriven {
    /// The records that were made ready.
    pub redriven: i64,
    pub gone: i64,
    /// The offsets of the dead-letter topic that were passed.
    pub read: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Take {
    /// A repeat is given the leases that this request still holds, if there are any.
    pub request: RequestId,
    pub worker: Arc<str>,
    /// The partitions that the asker can deliver from.
    pub offers: Extents,
    pub count: i64,
    pub wait_ms: i64,
    /// In place of the queue's.
    pub lease_ms: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settlement {
    pub partition: PartitionId,
    pub offsets: Range<i64>,
    pub by: Holder,
    pub verdict: Verdict,
}

/// Which of the offsets a settlement is about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Holder {
    /// Those that are on lease to this worker.
    Worker(Arc<str>),
    /// Those that are on the lease with this serial.
    Lease(u64),
    /// Like `Lease`, unless a repeat of the pull was given the lease too. For an asker whose own
    /// client has left: the client may have got the records from the repeat.
    Undelivered(u64),
    /// Those that are dying.
    Undertaker,
    /// Those that have never been leased. The verdict must be `Close`.
    Untried,
    /// All that are unfinished. The verdict must be `Close`.
    Anybody,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Verdict {
    Close(Option<Fate>),
    /// The try has failed. A delay takes the place of the queue's back-off.
    Release {
        error: Arc<str>,
        delay_ms: Option<i64>,
    },
    /// No further try is of use.
    Reject {
        error: Arc<str>,
    },
    /// From now, by this much or by the queue's lease.
    Extend(Option<i64>),
    /// It was not tried after all.
    Return {
        delay_ms: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Settled {
    Done,
    /// Those that were not held are below all that is unfinished.
    Late,
    NotHeld,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub partition: PartitionId,
    pub offsets: Range<i64>,
    pub tries: u16,
    /// With times counted from now.
    pub state: State,
}

impl Span {
    /// That of its lease. No lease has 0.
    pub fn serial(&self) -> u64 {
        if let State::Leased { serial, .. } = self.state { serial } else { 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    /// In order of partition and offset.
    Spans(Vec<Span>),
    Settled(Vec<Settled>),
    Reports(Vec<Report>),
    Names(Vec<String>),
    Redriven(Redriven),
    Recalled(bool),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub queue: String,
    pub is_paused: bool,
    pub is_tripped: bool,
    /// A worker has asked for records lately.
    pub is_in_use: bool,
    pub members: usize,
    pub tally: BTreeMap<Fate, i64>,
    pub lost: i64,
    pub lanes: BTreeMap<PartitionId, LaneReport>,
    /// Partitions of its topics that it has no lane for yet.
    pub unopened: Vec<PartitionId>,
    pub redriven: BTreeMap<PartitionId, i64>,
    pub problems: Vec<String>,
}

/// Counts are of offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneReport {
    pub start: i64,
    pub next: i64,
    /// Without it, `ready` lacks what has never been delivered.
    pub is_reached: bool,
    pub ready: i64,
    pub leased: i64,
    pub waiting: i64,
    pub dying: i64,
}

impl LaneReport {
    pub fn backlog(&self) -> i64 {
        self.ready + self.leased + self.waiting + self.dying
    }
}
