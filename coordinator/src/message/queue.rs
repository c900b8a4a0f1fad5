//! What nodes ask of a queue's coordinator, and what it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use esker_types::{PartitionId, TopicId};
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use esker_coordinator_state::queue::{RecordOutcome, RequestId, RunState};
use esker_coordinator_state::queue_answers::{Redriven, Settled, Source};

/// Where a partition's records are, as its leader has said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub start: i64,
    /// No transaction is open below this.
    pub stable: i64,
    pub end: i64,
}

pub type Extents = BTreeMap<PartitionId, Extent>;

/// A request to the coordinator of queues.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum QueueRequest {
    /// Updates the extents of partitions. `None` means that the partition's leader does not answer.
    Learn(Vec<(PartitionId, Option<Extent>)>),
    /// Brings every queue of this shard up to date with its topics, and reports on each.
    Survey(u16),
    List,
    /// The name of a queue, and what is asked of it.
    Of(String, QueueOperation),
    /// Like `Of`, but a repeat does nothing, and gets the first answer again.
    Once(Once, String, QueueOperation),
    /// Asks whether a request that was sent with `Once` has been carried out.
    Recall(Once),
    /// Like `Survey`, but leaves out the idle queues. It names the partitions whose extents have just
    /// been learned.
    SurveyActive(BTreeSet<PartitionId>),
}

/// Names a request that must act only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Once {
    pub request: RequestId,
    pub source: Source,
}

/// What a request does to one queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum QueueOperation {
    Take(Take),
    Settle(Vec<Settlement>),
    /// Releases a departed worker's leases in these partitions, or with `None` in all partitions.
    Abandon {
        worker: Arc<str>,
        partitions: Option<Vec<PartitionId>>,
    },
    /// Reports on the queue, after taking in these extents of its partitions.
    Describe(Extents),
    /// The unfinished records of each partition, lowest first, up to this many.
    Peek(i64),
    /// Lists up to this many records that are waiting to be written to the dead-letter topic.
    #[serde(rename = "Dying")]
    PendingDeadLetters(i64),
    Pause(bool),
    Seek {
        offsets: Vec<(PartitionId, i64)>,
        when: When,
    },
    Forget(Vec<TopicId>),
    /// `None` is a redrive that found no dead letters. It is sent so that its answer is remembered.
    Redrive(Option<Redrive>),
    /// Gives up the dead letters below these offsets.
    WriteOff(Vec<(PartitionId, i64)>),
    /// Sets or clears the problem that blocks one named part of the queue's work.
    Note(String, Option<String>),
    Delete,
}

/// The condition under which a seek takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    Always,
    /// Only if the queue has no members.
    Vacant,
    /// Only in partitions that the queue has not opened yet.
    Unopened,
}

/// Makes the records at `origins` ready again, and marks the dead letters below the end of
/// `letters` as redriven. It fails unless the redrive position in `dead` is still `after`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redrive {
    pub dead: PartitionId,
    pub after: Option<i64>,
    pub letters: Range<i64>,
    pub origins: Vec<(PartitionId, i64)>,
    /// How many of the dead letters name a record that is no longer in its topic.
    pub gone: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Take {
    /// A repeat is given the leases that this request still holds, if there are any.
    pub request: RequestId,
    pub worker: Arc<str>,
    /// The partitions that the requesting node can deliver from.
    pub offers: Extents,
    pub count: i64,
    pub wait_ms: i64,
    /// Overrides the queue's lease duration.
    pub lease_ms: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settlement {
    pub partition: PartitionId,
    pub offsets: Range<i64>,
    pub by: Holder,
    #[serde(rename = "verdict")]
    pub disposition: Disposition,
}

/// Which of the offsets a settlement is about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Holder {
    /// The offsets that are leased to this worker.
    Worker(Arc<str>),
    /// The offsets in the lease with this serial.
    Lease(u64),
    /// Like `Lease`, but matches nothing if a repeat of the pull was also given the lease. A node
    /// uses it when its client has disconnected, because the client may have got the records from
    /// the repeat.
    Undelivered(u64),
    /// The offsets that are waiting to be written to the dead-letter topic.
    #[serde(rename = "Undertaker")]
    DeadLetterWriter,
    /// The offsets that have never been leased. The disposition must be `Close`.
    Untried,
    /// All unfinished offsets. The disposition must be `Close`.
    Anybody,
}

/// What a settlement does with its records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Disposition {
    Close(Option<RecordOutcome>),
    /// The try has failed. A delay takes the place of the queue's back-off.
    Release {
        error: Arc<str>,
        delay_ms: Option<i64>,
    },
    /// The try has failed, and the record is not to be tried again.
    Reject {
        error: Arc<str>,
    },
    /// Extends the lease to end this many milliseconds from now. `None` uses the queue's lease
    /// duration.
    Extend(Option<i64>),
    /// Gives the record back without counting a try.
    Return {
        delay_ms: i64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub partition: PartitionId,
    pub offsets: Range<i64>,
    pub tries: u16,
    /// The times in it are relative to now.
    pub state: RunState,
}

impl Span {
    /// The serial of the span's lease, or 0 if it is not leased. No lease has serial 0.
    pub fn serial(&self) -> u64 {
        if let RunState::Leased { serial, .. } = self.state { serial } else { 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueueResponse {
    Done,
    /// In order of partition and offset.
    Spans(Vec<Span>),
    Settled(Vec<Settled>),
    Reports(Vec<QueueReport>),
    Names(Vec<String>),
    Redriven(Redriven),
    Recalled(bool),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueReport {
    pub queue: String,
    pub is_paused: bool,
    pub is_tripped: bool,
    /// A worker has asked for records lately.
    pub is_in_use: bool,
    pub members: usize,
    pub tally: BTreeMap<RecordOutcome, i64>,
    pub lost: i64,
    #[serde(rename = "lanes")]
    pub partitions: BTreeMap<PartitionId, PartitionReport>,
    /// The partitions of the queue's topics that the queue has not opened yet.
    pub unopened: Vec<PartitionId>,
    pub redriven: BTreeMap<PartitionId, i64>,
    pub problems: Vec<String>,
}

/// A queue's progress in one partition. The counts are of offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionReport {
    pub start: i64,
    pub next: i64,
    /// Whether the partition's extent is known. If it is not, `ready` omits the records that have
    /// never been delivered.
    pub is_reached: bool,
    pub ready: i64,
    pub leased: i64,
    pub waiting: i64,
    #[serde(rename = "dying")]
    pub pending_dead_letters: i64,
}

impl PartitionReport {
    pub fn backlog(&self) -> i64 {
        self.ready + self.leased + self.waiting + self.pending_dead_letters
    }
}

pub type QueueResult = Result<QueueResponse, ResponseError>;
