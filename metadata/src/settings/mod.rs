//! The settings of the cluster, of topics and of groups: checking them, altering them, describing
//! them and resolving them to types.

mod alteration;
mod altering;
mod broker_names;
mod cluster;
mod group;
mod inert;
mod layers;
mod overrides;
mod parse;
mod queue;
mod table;
mod topic;

pub use alteration::{Alteration, Operation};
pub use cluster::{
    AUTO_CREATE_TOPICS, CLUSTER_SETTINGS, COARSER_UNITS, ClusterOverrides, FOLLOWER_THROTTLE,
    LEADER_THROTTLE, OFFSETS_RETENTION, PRINCIPAL_MAPPING, REPLICAS_MAX, REPLICATION_FACTOR,
};
pub use group::{GroupOverrides, GroupSetting, GroupSettings};
pub use inert::INERT_SETTINGS;
pub use layers::{Defaults, Described, Layer, Source};
pub use overrides::Overrides;
pub use queue::{
    DELAY_MS, LEASE_MS, PUSH_OWNER, PUSH_SECRET, PUSH_URL, QUEUE_SETTINGS, QueueSettings, Start,
};
pub use table::{ConfigType, SETTINGS, Setting};
pub use topic::{TimestampType, TopicSettings};
