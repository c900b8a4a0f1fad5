//! Raft groups over local logs, many to a node. openraft's types stay inside this crate.
//!
//! No Raft group has a timer or a heartbeat of its own. Nodes ping each other, and each answer says
//! which Raft groups that node leads. A replica campaigns when no live node claims its Raft group,
//! and a leader serves only while its node reaches a majority. So an idle Raft group costs no CPU,
//! and a busy one can't miss a heartbeat. Pings decide only when to start an election: safety
//! depends on Raft alone. An idle partition's replicas also give up their openraft instances.

mod marker;
mod message;
mod outcome;
mod raft;
mod replica;
mod replica_id;
mod state_machine;
mod transport;

pub use message::Hello;
pub use outcome::{Outcome, ProposalError};
pub use replica::{
    DamagedReplica, FlushLimits, InitialState, PendingProposal, Replica, ReplicaReport, StoppedLog,
    Survey, TargetMembership, WritePolicy,
};
pub use replica_id::ReplicaId;
pub use state_machine::{Encoder, Installer, LargeState, StateMachine};
pub use transport::{Leader, Progress, Service, Transport};
