//! What clients and participants ask of a transaction's coordinator, and what it has them do.

use std::collections::BTreeSet;

use esker_types::CommitId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::OffsetCommitRequest;
use serde::{Deserialize, Serialize};

use esker_coordinator_state::transaction::{Participant, Producer, Transaction, TransactionPhase};

/// A request to a transaction's coordinator. A `spare_id` is an unused producer id, which is taken
/// when the current id's epochs are used up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TransactionRequest {
    /// Fences every earlier producer of `id`. If `known` is given, it must be the current producer.
    Init {
        id: String,
        timeout_ms: i32,
        known: Option<Producer>,
        spare_id: i64,
    },
    /// Returns the serial of the transaction that `participants` are in. With `adds`, they are
    /// first added to it.
    Enlist {
        id: String,
        producer: Producer,
        participants: Vec<Participant>,
        adds: bool,
        /// The version of a catalog that contains the partitions.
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
    /// Returns, for each producer id, the serial of its unfinished transaction, if that transaction
    /// includes the participant.
    Serials(Vec<(i64, Participant)>),
    Describe {
        id: String,
    },
    List,
    /// The bucket has these commits whole.
    ForgetPendingCommits(BTreeSet<u64>),
    /// These commits are released.
    ForgetReplacedOffsets(BTreeSet<CommitId>),
}

impl TransactionRequest {
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Init { id, .. }
            | Self::Enlist { id, .. }
            | Self::End { id, .. }
            | Self::Finished { id, .. }
            | Self::Describe { id } => Some(id),
            Self::Serials(_)
            | Self::List
            | Self::ForgetPendingCommits(_)
            | Self::ForgetReplacedOffsets(_) => None,
        }
    }

    /// Whether the request stores nothing. No commit then proves that the node which answers is
    /// still the leader.
    pub fn only_reads(&self) -> bool {
        matches!(self, Self::Enlist { adds: false, .. } | Self::Serials(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionResponse {
    Done,
    Producer(Producer),
    Serial(u64),
    Serials(Vec<Option<u64>>),
    Described(Box<Transaction>),
    Listed(Vec<Summary>),
}

pub type TransactionResult = Result<TransactionResponse, ResponseError>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub id: String,
    pub producer_id: i64,
    pub progress: TransactionPhase,
    pub begun_wall_ms: i64,
}

/// An offset commit within a transaction. The group is already known to be a participant.
#[derive(Clone, Debug)]
pub struct Staging {
    pub commit: OffsetCommitRequest,
    pub producer_id: i64,
    pub serial: u64,
}
