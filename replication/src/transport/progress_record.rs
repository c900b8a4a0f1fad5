//! The progress counters that a node stores. [`super::progress`] explains how they detect a
//! rollback.

use std::collections::BTreeMap;

use esker_log::CatchUpTarget;
use esker_types::{NodeId, RaftGroup};
use serde::{Deserialize, Serialize};

/// What a node keeps on its disk to detect rollbacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub counter: u64,
    /// Each peer's incarnation, and the highest counter that was heard from it.
    pub peers: BTreeMap<NodeId, (u32, u64)>,
    /// Some replicas may have forgotten votes or entries, and have not caught up yet.
    pub is_rolled_back: bool,
}

#[derive(Default)]
pub(super) struct ProgressTracker {
    pub progress: Progress,
    pub saved_counter: u64,
    /// After a rollback, what each replica that has asked its peers has to catch up with.
    pub targets: BTreeMap<RaftGroup, CatchUpTarget>,
}
