//! The feature level, which keeps out of the logs whatever some node could not act on.
//!
//! | Level | Adds |
//! |---|---|
//! | 1 | The topic settings of the first release |
//! | 2 | All other topic settings of Kafka, and their values. Cluster settings, `__consumer_offsets`, third voters, five voters for the catalog and the shards, shards that move by themselves, catalog deltas, compaction inside a log, undo, tail objects, whole transactions in a restore, and restarts of partitions |
//!
//! Each node registers the highest level that it supports. The cluster's level rises to the lowest
//! of those, and never falls.

use std::fmt;

use esker_types::{NodeId, NodeOption};
use serde::{Deserialize, Serialize};

use crate::{CatalogError, CatalogErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FeatureLevel(pub u16);

impl FeatureLevel {
    pub const FIRST: FeatureLevel = FeatureLevel(1);
    pub const ALL_TOPIC_SETTINGS: FeatureLevel = FeatureLevel(2);
    pub const CATALOG_DELTAS: FeatureLevel = FeatureLevel(2);
    pub const CLUSTER_SETTINGS: FeatureLevel = FeatureLevel(2);
    pub const THIRD_VOTERS: FeatureLevel = FeatureLevel(2);
    pub const FIVE_VOTERS: FeatureLevel = FeatureLevel(2);
    pub const LOG_COMPACTION: FeatureLevel = FeatureLevel(2);
    pub const UNDO: FeatureLevel = FeatureLevel(2);
    pub const TAILS: FeatureLevel = FeatureLevel(2);
    pub const PARTITION_RESTARTS: FeatureLevel = FeatureLevel(2);
    /// The highest that this release supports.
    pub const LATEST: FeatureLevel = FeatureLevel::ALL_TOPIC_SETTINGS;

    pub(super) fn is_first(&self) -> bool {
        *self == FeatureLevel::FIRST
    }

    /// The error for a node that supports only this level, in a cluster that is at the level
    /// `cluster`.
    pub fn unsupported_error(self, node: NodeId, cluster: FeatureLevel) -> CatalogError {
        CatalogErrorKind::InvalidRequest.because(format!(
            "Node {node} supports feature levels up to {self}, and the cluster is at level \
             {cluster}: start the node with a release that supports that level, and without \
             {}.",
            NodeOption::MaxFeatureLevel
        ))
    }
}

/// The first release stored no level.
impl Default for FeatureLevel {
    fn default() -> FeatureLevel {
        FeatureLevel::FIRST
    }
}

impl fmt::Display for FeatureLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
