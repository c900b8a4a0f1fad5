//! What clients and participants ask of a transaction's coordinator, and what it has them do.

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::{Participant, Producer, Progress, Transaction};

/// A `spare_id` is a producer id that nobody has, to take when an id's epochs are used up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ask {
    /// Fences every earlier producer of `id`. With `known`, only if that is the present one.
    Init {
        id: String,
        timeout_ms: i32,
        known: Option<Producer>,
        spare_id: i64,
    },
    /// Gives the serial of the transaction that `participants` are in. With `adds` they join it.
    Enlist {
        id: String,
        producer: Producer,
        participants: Vec<Participant>,
        adds: bool,
        /// Of a catalog that has the partitions.
        catalog_version: u64,
    },
    /// With `bumps`, as in the newer protocol, the producer goes on in a new epoch.
    End {
        id: String,
        producer: Producer,
        commits: bool,
        bumps: bool,
        spare_id: Option<i64>,
    },
    /// Every participant has its marker.
    Finished {
        id: String,
        serial: u64,
    },
    /// For each producer id, the serial of its unfinished transaction, if that has the participant.
    Serials(Vec<(i64, Participant)>),
    Describe {
        id: String,
    },
    List,
}

impl Ask {
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Init { id, .. }
            | Self::Enlist { id, .. }
            | Self::End { id, .. }
            | Self::Finished { id, .. }
            | Self::Describe { id } => Some(id),
            Self::Serials(_) | Self::List => None,
        }
    }

    /// It stores nothing, so no commit shows that whoever answers still leads.
    pub fn only_reads(&self) -> bool {
        matches!(self, Self::Enlist { adds: false, .. } | Self::Serials(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Producer(Producer),
    Serial(u64),
    Serials(Vec<Option<u64>>),
    Described(Box<Transaction>),
    Listed(Vec<Summary>),
}

pub type Outcome = Result<Answer, ResponseError>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub id: String,
    pub producer_id: i64,
    pub progress: Progress,
    pub begun_wall_ms: i64,
}

/// How one transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    pub producer: Producer,
    pub serial: u64,
    pub commits: bool,
}

/// A marker, and all who must get it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub id: String,
    pub marker: Marker,
    pub participants: Vec<Participant>,
    /// A partition that is missing from this catalog, or a later one, is deleted and needs none.
    pub catalog_version: u64,
}
