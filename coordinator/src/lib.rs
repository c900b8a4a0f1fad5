//! State machines for the cluster catalog and consumer groups.
//!
//! Nothing here touches a socket, a disk or a clock: times, ids and random bits come in as
//! arguments, so the same inputs give the same state on every replica. No input panics.

pub mod catalog;
pub mod groups;
pub mod placement;
mod refusal;
pub mod settings;
pub mod topic_name;

pub use refusal::{Reason, Refusal};
