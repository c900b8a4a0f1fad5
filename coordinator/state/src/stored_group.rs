//! What is stored of one consumer group.

use std::collections::BTreeMap;

use esker_types::PartitionId;
use serde::{Deserialize, Serialize};

use crate::consumer::Membership;
use crate::generation::Generation;
use crate::offsets::Committed;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredGroup {
    pub generation: Generation,
    /// The key has the topic's id, so that a topic that is created again inherits no offsets.
    pub offsets: BTreeMap<PartitionId, Committed>,
    /// Set for a group of the consumer protocol. Of `generation`, such a group uses only
    /// `settled_wall_ms`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub membership: Option<Membership>,
}
