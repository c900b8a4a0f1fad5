//! The name of a member of a Raft group.

use std::fmt;

use esker_types::NodeId;
use serde::{Deserialize, Serialize};

/// A node together with its disk. A node that loses its disk comes back as a different member,
/// since a voter that forgot its log could help to elect a leader that lacks committed entries.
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
