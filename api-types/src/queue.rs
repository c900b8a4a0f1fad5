//! What workers and operators ask of a queue, and what they are told. HTTP and the
//! [`operator`](crate::operator) request carry the same JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most records that one command delivers, settles or redrives.
pub const RECORDS_MAX: u32 = 1000;
pub const WAIT_MS_MAX: u32 = 20_000;

/// A command for one queue. Its JSON names the command in the field `order`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[serde(tag = "order", rename_all = "snake_case", deny_unknown_fields)]
pub enum QueueCommand {
    Describe {},
    /// Shows unfinished records, or dead letters, and leases none.
    Peek {
        limit: Option<u32>,
        #[serde(default)]
        dead: bool,
    },
    Pull {
        limit: Option<u32>,
        #[serde(default)]
        wait_ms: u32,
        lease_ms: Option<u32>,
        /// The worker's name, for the limit on one worker's leases.
        worker: Option<String>,
    },
    Ack {
        leases: Vec<String>,
    },
    /// With `reject`, there is no further try.
    Nack {
        leases: Vec<String>,
        error: Option<String>,
        delay_ms: Option<u32>,
        #[serde(default)]
        reject: bool,
    },
    Extend {
        leases: Vec<String>,
        lease_ms: Option<u32>,
    },
    /// Gives records back untried.
    Release {
        leases: Vec<String>,
    },
    Pause {},
    Resume {},
    Drop {
        topic: String,
        partition: i32,
        offset: i64,
    },
    /// Drops all that is unfinished, or writes off the dead letters.
    Purge {
        #[serde(default)]
        dead: bool,
    },
    /// An empty `topics` means all of the queue's topics.
    Seek {
        to: Position,
        #[serde(default)]
        topics: Vec<String>,
    },
    Redrive {
        limit: Option<u32>,
    },
    Delete {},
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    Earliest,
    Latest,
    Offset(i64),
    /// In milliseconds since 1970.
    Time(i64),
}

/// The response to a [`QueueCommand`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum QueueCommandResponse {
    Status(Box<Status>),
    Records {
        records: Vec<Delivery>,
    },
    /// `lost` lists the leases that had ended, and so were not settled.
    Settled {
        lost: Vec<String>,
    },
    /// `gone` counts the dead letters whose records are no longer in their topic. `read` counts all
    /// the dead letters that were read.
    Redriven {
        redriven: i64,
        gone: i64,
        read: i64,
    },
    Done {},
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    /// The lease by which to settle the record. A record that is only peeked at has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<String>,
    /// `ready`, `leased`, `waiting` or `dead`.
    pub state: String,
    /// How long the lease or the wait has left.
    pub left_ms: i64,
    /// The number of tries, including this one.
    pub tries: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
    pub topic: String,
    /// As [`json_line`](crate::json_line) writes it.
    pub record: serde_json::Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub queue: String,
    /// `running`, `paused` or `probing`.
    pub state: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// The dead letters that could be redriven.
    pub dead: i64,
    /// Since the queue was made: `accepted`, `dead_lettered`, `dropped` and `skipped`.
    pub totals: BTreeMap<String, i64>,
    /// Kafka's share consumers.
    pub members: usize,
    pub partitions: Vec<PartitionStatus>,
    /// Whether every partition is counted.
    pub is_complete: bool,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    /// The lowest unfinished offset.
    pub position: i64,
    #[serde(flatten)]
    pub counts: Counts,
}

/// Counts of offsets. Some of the offsets may turn out to hold no record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub ready: i64,
    pub leased: i64,
    /// Offsets that wait for their next try, or to be written to the dead-letter topic.
    pub waiting: i64,
    /// The age of the oldest unacknowledged record.
    pub oldest_ms: Option<i64>,
}

impl Counts {
    pub fn backlog(&self) -> i64 {
        self.ready + self.leased + self.waiting
    }
}
