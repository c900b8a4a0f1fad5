//! One node's member of one Raft group.

mod append;
mod applier;
mod cached_checkpoints;
mod caching;
mod campaign;
mod core;
mod damaged;
mod direct;
mod driver;
mod flushes;
mod full_disks;
mod handle;
mod instance;
mod large_state;
mod leadership;
mod open;
mod proposals;
mod read_index;
mod repair;
mod requests;
mod settings;
mod slot;
mod stopped;
mod store;
mod survey;
#[cfg(test)]
mod testing;
mod waking;
mod withholding;

pub use damaged::DamagedReplica;
pub use handle::Replica;
pub use open::InitialState;
pub use proposals::PendingProposal;
pub use settings::{FlushLimits, TargetMembership, WritePolicy};
pub use stopped::StoppedLog;
pub use survey::{ReplicaReport, Survey};
