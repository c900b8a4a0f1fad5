//! One replica's local log, and the journal that makes all of a node's logs durable.
//!
//! In Raft indexes, and so in offsets, a log keeps
//!
//! ```text
//! start <= checkpoint.base <= checkpoint.applied <= durable <= end
//! ```
//!
//! Entries before `start` were evicted, those before `base` may be, and those before `applied` are
//! committed. A crash at any moment loses only entries past `durable`, and only as a suffix. A
//! log that has lost more than that does not open.

mod cached_checkpoint;
mod closed_size;
mod damaged;
mod epochs;
mod files;
mod journal;
mod log;
#[cfg(test)]
mod model;
mod producers;
mod read;
mod recover;
mod removal;
mod snapshot_file;
mod state;
mod transactions;
mod unreadable;
mod verify;
mod watermark;

pub use damaged::DamagedLog;
pub use epochs::Epochs;
pub use journal::Journal;
pub use log::Log;
pub use producers::{Producer, Producers, Sequence};
pub use read::{Found, Summary};
pub use snapshot_file::{SnapshotFile, SnapshotReader, SnapshotWriter};
pub use state::{CatchUpTarget, Checkpoint, Vote};
pub use transactions::Transactions;
