//! What groups and their members are called.

use std::fmt;
use std::path::PathBuf;

use esker_segment::{NodeId, PartitionId};
use serde::{Deserialize, Serialize};

/// One Raft group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum GroupId {
    Catalog,
    Shard(u16),
    Partition(PartitionId),
}

impl GroupId {
    /// Where a node keeps its replica, under the data directory.
    pub fn directory(self) -> PathBuf {
        ["logs", &self.to_string()].iter().collect()
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            GroupId::Catalog => write!(formatter, "catalog"),
            GroupId::Shard(index) => write!(formatter, "groups-{index}"),
            GroupId::Partition(partition) => partition.fmt(formatter),
        }
    }
}

/// A node with one disk. A node that loses its disk comes back as another member, since a voter
/// that forgot its log could help to elect a leader that lacks committed entries.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(from = "u64", into = "u64")]
pub struct ReplicaId {
    pub node: NodeId,
    pub incarnation: u32,
}

impl From<ReplicaId> for u64 {
    fn from(id: ReplicaId) -> u64 {
        u64::from(id.node.0 as u32) << 32 | u64::from(id.incarnation)
    }
}

impl From<u64> for ReplicaId {
    fn from(bits: u64) -> ReplicaId {
        ReplicaId { node: NodeId((bits >> 32) as i32), incarnation: bits as u32 }
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{:08x}", self.node, self.incarnation)
    }
}
