//! Keeps this node's replicas open, whole, and where the catalog places them.
//!
//! | Module | Job |
//! |---|---|
//! | `replicas` | every replica on this node: the catalog's, the shards' and the partitions' |
//! | `placement`, `moves` | opens and removes replicas as the catalog changes, and reports finished moves |
//! | `housekeeping` | the node's one timer for its logs |
//! | `repair` | finds damage on the disk, and repairs it |
//! | `rollback` | notices a disk that has gone back to an older state |
//! | `restart` | restarts one partition that has lost its majority |
//! | `restore` | rebuilds a lost cluster from its bucket and its surviving disks |
//! | `lifecycle` | starting, becoming ready, and handing over before a stop |

mod housekeeping;
mod lifecycle;
mod moves;
mod placement;
mod repair;
mod replicas;
mod restart;
mod restore;
mod rollback;

pub use lifecycle::shut_down;
pub use replicas::Replicas;
pub use restart::survey::RestartPlan;
pub use restore::report::{Recovered, RestoreOptions, Restored};
pub use restore::run::restore;
pub use restore::state::RestoreState;
pub use rollback::history::DiskHistory;
