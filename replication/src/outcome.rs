//! What a proposer is told.

use bytes::Bytes;
use esker_log::Sequence;
use esker_types::Offset;

/// The result of a proposal. It is reported only after the entry is committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The batch is in the log, from this offset.
    Stored(Offset),
    /// The machine did not admit the batch.
    Declined(Sequence),
    /// The machine's answer to the command.
    Answered(Bytes),
    /// The data is in the entry with this Raft index.
    DataAt(u64),
}

/// Why a proposal, or a wait that needs the leadership, has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProposalError {
    /// Nothing was written.
    #[error("this node is not the leader")]
    NotLeader,
    /// The entry is in the log, and a later leader may or may not commit it.
    #[error("the leader changed before the write was confirmed")]
    Unknown,
}
