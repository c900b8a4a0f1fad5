//! Raft groups over local logs, many to a node. openraft's types stay inside this crate.
//!
//! No group has a timer or a heartbeat of its own. Nodes ping each other, and each answer says
//! which groups that node leads. A replica campaigns when no live node claims its group, and a
//! leader serves only while its node reaches a majority. So an idle group costs no CPU, and a busy
//! one can't miss a heartbeat. Those signals decide only when to try: safety is Raft's alone.

mod machine;
mod marker;
mod mesh;
mod names;
mod raft;
mod replica;

pub use machine::Machine;
pub use mesh::{Hello, Leader, Mesh, Progress, Service};
pub use names::{GroupId, ReplicaId};
pub use replica::{Fault, FlushLimits, Founding, Goal, Outcome, Policy, Receipt, Replica, Wreck};
