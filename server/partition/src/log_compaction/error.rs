//! Why a compaction pass has ended early.

use std::io;

use esker_replication::ProposalError;
use esker_segment::batch::InvalidBatch;

pub enum PassError {
    /// The leadership or the topic's settings have changed.
    Interrupted,
    Failed(io::Error),
}

impl From<ProposalError> for PassError {
    fn from(_: ProposalError) -> PassError {
        PassError::Interrupted
    }
}

impl From<io::Error> for PassError {
    fn from(error: io::Error) -> PassError {
        PassError::Failed(error)
    }
}

impl From<InvalidBatch> for PassError {
    fn from(error: InvalidBatch) -> PassError {
        PassError::Failed(io::Error::other(error))
    }
}
