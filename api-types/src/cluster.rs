//! The cluster's nodes and their state, as `cluster status` and the health report show them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ClusterStatus {
    pub cluster_id: String,
    pub nodes: Vec<Node>,
    /// A count of partitions, as are `under_replicated` and `moving`.
    pub leaderless: u64,
    pub under_replicated: u64,
    pub moving: u64,
    /// Those of the catalog and the shards of groups that have no leader, such as `groups-2`.
    #[serde(default)]
    pub leaderless_coordinators: Vec<String>,
    /// Those of the catalog and the shards that have a leader, and a voter that is not in sync.
    #[serde(default)]
    pub under_replicated_coordinators: Vec<String>,
    /// A server of the first release sends neither this field nor `feature_level_held_by`.
    #[serde(default = "first_feature_level")]
    pub feature_level: u16,
    /// The nodes that support no higher level, if a higher level exists.
    #[serde(default)]
    pub feature_level_held_by: Vec<i32>,
}

fn first_feature_level() -> u16 {
    1
}

impl ClusterStatus {
    /// As in "1, held back by nodes 2, 3".
    pub fn describe_feature_level(&self) -> String {
        let ids = Vec::from_iter(self.feature_level_held_by.iter().map(i32::to_string));
        match &ids[..] {
            [] => self.feature_level.to_string(),
            [id] => format!("{}, held back by node {id}", self.feature_level),
            ids => format!("{}, held back by nodes {}", self.feature_level, ids.join(", ")),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Node {
    pub id: i32,
    /// Where Kafka clients reach it.
    pub address: String,
    pub rack: Option<String>,
    pub live: bool,
    pub draining: bool,
    pub replicas: u64,
    pub leaders: u64,
}
