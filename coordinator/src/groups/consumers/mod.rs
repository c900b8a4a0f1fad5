//! Groups of the consumer protocol, in which the coordinator assigns the partitions and no member
//! waits for a rebalance.
//!
//! The target assignment gives each member a target. Each heartbeat moves one member towards its
//! target: the member first revokes what it must, and then gains the partitions that no other
//! member owns. So a partition has at most one owner, whatever the targets say. For that reason
//! only ownership is stored, and a new coordinator computes new targets from it.

mod assignors;
mod classic;
pub(crate) mod convert;
pub(crate) mod describe;
pub(crate) mod group;
pub(crate) mod heartbeat;
mod target_assignment;
