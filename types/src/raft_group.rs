//! The name of a Raft group.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::PartitionId;

/// One Raft group. A shard holds some of the consumer groups, transactions and queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum RaftGroup {
    Catalog,
    Shard(u16),
    Partition(PartitionId),
}

impl RaftGroup {
    /// Where a node keeps its replica, under the data directory.
    pub fn directory(self) -> PathBuf {
        ["logs", &self.to_string()].iter().collect()
    }
}

impl fmt::Display for RaftGroup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            RaftGroup::Catalog => write!(formatter, "catalog"),
            RaftGroup::Shard(index) => write!(formatter, "groups-{index}"),
            RaftGroup::Partition(partition) => partition.fmt(formatter),
        }
    }
}
