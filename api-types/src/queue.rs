//! What workers and operators ask of a queue, and what they are told. HTTP and the
//! [`operator`](crate::operator) request carry the same JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most records that one command delivers, settles or redrives.
pub const RECORDS_MAX: u32 = 1000;
pub const WAIT_MS_MAX: u32 = 20_000;

/// A command for one queue. Its JSON names the command in the field `order`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
        #[cfg_attr(feature = "schema", schemars(range(min = 1, max = RECORDS_MAX)))]
        #[cfg_attr(feature = "schema", schemars(extend("default" = 1)))]
        limit: Option<u32>,
        /// How long to wait for a record.
        #[serde(default)]
        #[cfg_attr(feature = "schema", schemars(range(max = WAIT_MS_MAX)))]
        wait_ms: u32,
        /// How long the leases last, in place of the queue's setting.
        #[cfg_attr(feature = "schema", schemars(range(min = 100, max = 86_400_000)))]
        lease_ms: Option<u32>,
        /// The worker's name, for the limit on one worker's leases. The default is its address.
        worker: Option<String>,
    },
    Ack {
        #[cfg_attr(feature = "schema", schemars(length(min = 1, max = RECORDS_MAX)))]
        leases: Vec<String>,
    },
    Nack {
        #[cfg_attr(feature = "schema", schemars(length(min = 1, max = RECORDS_MAX)))]
        leases: Vec<String>,
        error: Option<String>,
        /// How long until the next try, in place of the queue's back-off.
        delay_ms: Option<u32>,
        /// There is no further try.
        #[serde(default)]
        reject: bool,
    },
    Extend {
        #[cfg_attr(feature = "schema", schemars(length(min = 1, max = RECORDS_MAX)))]
        leases: Vec<String>,
        /// How long the leases last, in place of the queue's setting.
        #[cfg_attr(feature = "schema", schemars(range(min = 100, max = 86_400_000)))]
        lease_ms: Option<u32>,
    },
    /// Gives records back untried.
    Release {
        #[cfg_attr(feature = "schema", schemars(length(min = 1, max = RECORDS_MAX)))]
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
        /// Purges the dead letters instead.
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
        #[cfg_attr(feature = "schema", schemars(range(min = 1, max = RECORDS_MAX)))]
        #[cfg_attr(feature = "schema", schemars(extend("default" = RECORDS_MAX)))]
        limit: Option<u32>,
    },
    Delete {},
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Position {
    Earliest,
    Latest,
    Offset(i64),
    /// In milliseconds since 1970.
    Time(i64),
}

/// The response to a [`QueueCommand`]. The HTTP routes name a variant by its title.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged)]
pub enum QueueCommandResponse {
    Status(Box<Status>),
    #[cfg_attr(feature = "schema", schemars(title = "Deliveries"))]
    Records {
        records: Vec<Delivery>,
    },
    #[cfg_attr(feature = "schema", schemars(title = "Settled"))]
    Settled {
        /// The leases that had ended, and that neither this request nor an earlier attempt at it
        /// settled.
        lost: Vec<String>,
    },
    #[cfg_attr(feature = "schema", schemars(title = "Redriven"))]
    Redriven {
        redriven: i64,
        /// The dead letters whose records are no longer in their topic.
        gone: i64,
        /// All the dead letters that were read.
        read: i64,
    },
    #[cfg_attr(feature = "schema", schemars(title = "Done"))]
    Done {},
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Delivery {
    /// The lease by which to settle the record. Only a pull gives one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub lease: Option<String>,
    #[cfg_attr(feature = "schema", schemars(extend("enum" = ["ready", "leased", "waiting", "dead"])))]
    pub state: String,
    /// How long the lease or the wait has left.
    pub left_ms: i64,
    /// The number of tries, including this one.
    pub tries: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub last_error: Option<String>,
    pub topic: String,
    /// The record, in the form that reading a partition gives.
    #[cfg_attr(feature = "schema", schemars(with = "crate::json_line::LineOut<'static>"))]
    pub record: serde_json::Value,
}

/// A queue and its backlog.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Queue"))]
pub struct Status {
    pub queue: String,
    #[cfg_attr(feature = "schema", schemars(extend("enum" = ["running", "paused", "probing"])))]
    pub state: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// The dead letters that could be redriven.
    pub dead: i64,
    /// Since the queue was made: `accepted`, `dead_lettered`, `dropped` and `skipped`.
    #[cfg_attr(feature = "schema", schemars(schema_with = "crate::schema::totals"))]
    pub totals: BTreeMap<String, i64>,
    /// Kafka's share consumers.
    pub members: usize,
    pub partitions: Vec<PartitionStatus>,
    /// Whether every partition is counted.
    pub is_complete: bool,
    pub problems: Vec<String>,
}

/// A queue's backlog in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Counts {
    pub ready: i64,
    pub leased: i64,
    /// Offsets that wait for their next try, or to be written to the dead-letter topic.
    pub waiting: i64,
    /// The age of the oldest unfinished record.
    pub oldest_ms: Option<i64>,
}

impl Counts {
    pub fn backlog(&self) -> i64 {
        self.ready + self.leased + self.waiting
    }
}
