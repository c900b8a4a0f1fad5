//! Transactions, for the transactional ids of one shard.
//!
//! Empty → Ongoing → Ending → Ended → Ongoing … The change to Ending is the decision. Once it has
//! committed, the driver takes an [`Ending`] to every participant, however long that takes, and then
//! says [`TransactionRequest::Finished`]. A new coordinator resumes the endings that
//! it finds.
//!
//! Each transaction of an id has the next serial number. A participant learns it before it takes
//! the first write, so it can tell that transaction's marker from an earlier one that comes late.

pub(crate) mod table;

pub use crate::message::transaction::{
    Staging, Summary, TransactionRequest, TransactionResponse, TransactionResult,
};
pub use esker_coordinator_state::offsets::Staged;
pub use esker_coordinator_state::transaction::{
    Ending, Participant, Producer, Transaction, TransactionMarker, TransactionPhase,
};
