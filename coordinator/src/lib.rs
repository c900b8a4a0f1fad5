//! State machines for consumer groups, transactions and queues.
//!
//! Nothing here touches a socket, a disk or a clock. Times, ids and random bits come in as
//! arguments, so the same inputs give the same state on every replica. No input causes a panic.
//!
//! Every replica of a shard keeps a [`CoordinatorState`]. The shard's leader also runs a
//! [`Coordinator`], made from that state once every change of earlier terms has been applied. The
//! driver's part is small:
//!
//! 1. Give each request to [`Coordinator::handle`], and call [`Coordinator::tick`] when
//!    [`Coordinator::next_deadline`] comes. Each returns a [`Step`].
//! 2. Propose the step's changes, in order. Send its replies and deliver its endings once they and all
//!    earlier changes have committed. No client then sees what a failover could undo.
//! 3. If a proposal fails or leadership ends, drop the coordinator, and answer the open tickets
//!    with [`Request::error_response`] and `NOT_COORDINATOR`.
//!
//! While a coordinator lives, it answers every ticket exactly once.
//!
//! What is replicated lies in `esker_coordinator_state`. Each module here uses only those in the
//! rows below it.
//!
//! | Modules | Job |
//! |---|---|
//! | `coordinator`, `admin`, `rewind`, `error_response` | routing, and requests that span groups and queues |
//! | [`groups`], [`transactions`], [`queues`] | the three state machines, none of which uses another |
//! | [`offsets_topic`] | the groups as records of `__consumer_offsets` |
//! | `step`, `topics` | what a state machine reads, and where it puts its changes and replies |
//! | `message` | requests and responses |
//! | `deadlines`, `limits`, `wire` | timers, limits, and conversions for Kafka's messages |

mod admin;
mod coordinator;
mod deadlines;
mod error_response;
pub mod groups;
mod limits;
mod message;
pub mod offsets_topic;
pub mod queues;
mod rewind;
mod step;
mod topics;
pub mod transactions;
mod wire;

pub use coordinator::Coordinator;
pub use esker_coordinator_state::change::Change;
pub use esker_coordinator_state::commits::{Commits, PendingCommit};
pub use esker_coordinator_state::offsets::Committed;
pub use esker_coordinator_state::shard::CoordinatorState;
pub use limits::{Limits, NAME_BYTES_MAX};
pub use message::request::{Request, Response};
pub use step::{Call, Now, Step, Ticket};
pub use topics::{OFFSETS_TOPIC, OFFSETS_TOPIC_ID, ReadableTopics};
