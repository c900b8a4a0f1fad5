//! The catalog's stored state, and the queries on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_access::Access;
use esker_types::{ClusterId, NodeId, PartitionId, RaftGroup, TopicId};
use serde::{Deserialize, Serialize};

use super::{FeatureLevel, History, Placement, RecoverableTopics, Topic, Topics};
use crate::settings::{ClusterOverrides, Defaults, GroupOverrides, TopicSettings};
use crate::shared_map::SharedMap;
use crate::topic_name::CANARY;

/// How many Raft groups hold consumer groups.
pub const SHARDS: u16 = 4;

/// The longest id of a consumer group or a queue.
pub const GROUP_ID_BYTES_MAX: usize = 1024;
pub const NODES_MAX: usize = 256;

pub const REPLICAS_DEFAULT: usize = 3;

/// The shard that holds a consumer group. Stored state depends on it, so it can never change.
pub fn shard_of(group_id: &str) -> usize {
    crc32fast::hash(group_id.as_bytes()) as usize % usize::from(SHARDS)
}

/// A clone shares the topics, the tombstones, the groups' settings and `access` with the original.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    /// Rises with every command that changes something.
    pub version: u64,
    pub identity: Option<Identity>,
    pub nodes: BTreeMap<NodeId, Node>,
    /// The last incarnation of each removed node, which may not register again.
    pub removed: BTreeMap<NodeId, u32>,
    pub topics: Topics,
    /// Deleted topics that can't be recovered, and whose objects may still be in the store.
    pub deleted: SharedMap<TopicId, Tombstone>,
    pub shards: Vec<Placement>,
    pub next_producer_id: i64,
    #[serde(default, skip_serializing_if = "SharedMap::is_empty")]
    pub group_overrides: SharedMap<Arc<str>, GroupOverrides>,
    #[serde(default, skip_serializing_if = "Access::is_empty")]
    pub access: Access,
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub feature_level: FeatureLevel,
    #[serde(default, skip_serializing_if = "History::is_empty")]
    pub history: History,
    #[serde(default, skip_serializing_if = "ClusterOverrides::is_empty")]
    pub cluster_overrides: ClusterOverrides,
    /// The replication throttles that were given for single nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_overrides: BTreeMap<NodeId, ClusterOverrides>,
    #[serde(default, skip_serializing_if = "RecoverableTopics::is_empty")]
    pub recoverable: RecoverableTopics,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: ClusterId,
    /// Which owner of the store's prefix this cluster is.
    pub generation: u32,
    pub has_store: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// Changes when the node has lost its disk.
    pub incarnation: u32,
    pub host: String,
    pub port: u16,
    pub peer_address: Option<String>,
    pub rack: Option<String>,
    pub draining: bool,
    /// The host and port of each further listener, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub listeners: BTreeMap<String, (String, u16)>,
    /// The highest feature level that the node supported when it last started.
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub feature_level: FeatureLevel,
}

impl Node {
    /// Where the clients of a listener reach the node. The main listener has no name.
    pub fn endpoint(&self, listener: &str) -> Option<(&str, u16)> {
        match listener {
            "" => Some((&self.host, self.port)),
            name => self.listeners.get(name).map(|(host, port)| (host.as_str(), *port)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstone {
    pub partitions: i32,
    pub tiered_ever: bool,
}

impl Catalog {
    pub fn has_store(&self) -> bool {
        self.identity.is_some_and(|identity| identity.has_store)
    }

    pub fn settings(&self, topic: &Topic) -> TopicSettings {
        let settings = topic.overrides.resolve(self.defaults_for(&topic.name));
        let has_undo =
            topic.tiered_ever && topic.name != CANARY && self.feature_level >= FeatureLevel::UNDO;
        TopicSettings { undo_ms: if has_undo { settings.undo_ms } else { 0 }, ..settings }
    }

    /// How often each node uploads a tail object, if the cluster does so.
    pub fn tail_interval(&self) -> Option<Duration> {
        let is_possible = self.has_store() && self.feature_level >= FeatureLevel::TAILS;
        self.cluster_overrides.tail_interval().filter(|_| is_possible)
    }

    /// A topic that has partitions: one that exists, or a deleted one that can be recovered.
    pub fn placed_topic(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.by_id(id).or_else(|| Some(&self.recoverable.by_id(id)?.topic))
    }

    pub fn placed_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.iter().chain(self.recoverable.iter().map(|deleted| &deleted.topic))
    }

    /// How many partitions have a replica on the node.
    pub fn partitions_held_by(&self, node: NodeId) -> usize {
        self.topics.load(node).held + self.recoverable.load(node).held
    }

    pub fn defaults(&self) -> Defaults<'_> {
        Defaults { has_store: self.has_store(), cluster: Some(&self.cluster_overrides) }
    }

    /// The canary's topic takes no defaults from the cluster, because some would refuse its records.
    pub fn defaults_for(&self, topic: &str) -> Defaults<'_> {
        if topic == CANARY { Defaults::built_in(self.has_store()) } else { self.defaults() }
    }

    /// The bytes a second that the setting `name` allows a node, if it or the cluster has a limit.
    pub fn throttle(&self, node: NodeId, name: &str) -> Option<u64> {
        let own = self.node_overrides.get(&node).and_then(|overrides| overrides.get(name));
        own.or(self.cluster_overrides.get(name))?.parse().ok()
    }

    pub fn is_mirrored(&self, id: TopicId) -> bool {
        self.topics.by_id(id).is_some_and(|topic| self.settings(topic).is_mirrored)
    }

    pub fn placement(&self, unit: RaftGroup) -> Option<&Placement> {
        match unit {
            RaftGroup::Partition(id) => self.placed_topic(id.topic)?.partition(id.index),
            RaftGroup::Shard(index) => self.shards.get(usize::from(index)),
            RaftGroup::Catalog => None,
        }
    }

    /// Every Raft group that the catalog places: first the shards, and then the partitions.
    pub fn placements(&self) -> impl Iterator<Item = (RaftGroup, &Placement)> {
        let partitions = self.placed_topics().flat_map(|topic| {
            let unit = |index| RaftGroup::Partition(PartitionId { topic: topic.id, index });
            (0..).map(unit).zip(&topic.partitions)
        });
        (0..SHARDS).map(RaftGroup::Shard).zip(&self.shards).chain(partitions)
    }
}
