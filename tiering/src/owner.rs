//! The identity under which a cluster writes to a prefix.

use esker_types::ClusterId;
use serde::{Deserialize, Serialize};

/// A claim on a prefix. The claim with the highest generation owns the prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub cluster: ClusterId,
    pub generation: u32,
    /// Tells apart two restores that race for one generation.
    pub claim_id: u64,
}

impl Owner {
    /// The first owner of an unused prefix. All nodes of the cluster make the same claim.
    pub fn founder(cluster: ClusterId) -> Owner {
        Owner { cluster, generation: 1, claim_id: 0 }
    }

    /// The owner of a cluster that is restored from this one. The cluster id stays the same,
    /// because it is part of every key.
    pub fn restored(self, random_id: u64) -> Owner {
        Owner { generation: self.generation.saturating_add(1), claim_id: random_id, ..self }
    }
}
