//! What a node is told about itself and its cluster.

use std::path::PathBuf;

use esker_metadata::catalog::{self, FeatureLevel};
use esker_tiering::Store;
use esker_types::NodeId;

#[derive(Clone)]
pub struct ClusterConfig {
    pub data_directory: PathBuf,
    pub node_id: NodeId,
    /// The peer addresses of some nodes, as `host:port`.
    pub seeds: Vec<String>,
    /// Whether the node listens for other nodes.
    pub takes_peers: bool,
    pub store: Option<Store>,
    /// The node serves the topics of the cluster that owns the store, and writes nothing there.
    pub read_only: bool,
    pub catalog_limits: catalog::Limits,
    /// The node keeps its cluster's feature level from rising above this.
    pub feature_level_max: FeatureLevel,
}
