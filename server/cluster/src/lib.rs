//! This node as a member of its cluster. Every other part of the server is built on a [`Cluster`].
//!
//! | Module | Job |
//! |---|---|
//! | `identity`, `joining`, `registration` | which node this is, and how it founds or joins a cluster |
//! | `catalog_group`, `commands`, `lookup` | the catalog's Raft group, changing the catalog, and reading it |
//! | `offsets_topic` | refuses changes to `__consumer_offsets` |
//! | `peers`, `leader_calls` | typed calls to other nodes, and to a Raft group's leader |
//! | `clock`, `clock_checks` | the time, checked against other clocks |
//! | `host`, `tasks` | what the node runs on, and its background tasks |
//! | `damage` | which of this node's replicas are damaged |

mod alternating_files;
mod api_error;
mod catalog_group;
mod clock;
mod clock_checks;
mod cluster;
mod commands;
mod config;
mod damage;
mod duration;
mod error;
mod host;
mod identity;
mod joining;
mod leader_calls;
mod lookup;
mod offsets_topic;
mod opening;
mod peers;
mod registration;
mod seeds;
mod tasks;

pub use alternating_files::AlternatingFiles;
pub use api_error::ApiError;
pub use catalog_group::error::CommandError;
pub use catalog_group::machine::replay_catalog;
pub use catalog_group::opening::REOPEN_DELAY;
pub use catalog_group::replica::{command_log, members};
pub use clock::{ClusterClock, SKEW_WARNING_MS, TOLERANCE_MS, describe_skew};
pub use clock_checks::start_clock_checks;
pub use cluster::Cluster;
pub use commands::CatalogVersion;
pub use config::ClusterConfig;
pub use duration::format_duration;
pub use error::{NodeError, error_chain};
pub use host::Host;
pub use identity::{
    ClusterMembership, IdentityFile, RESTORE_FILE, has_unclaimed_logs, peer_cluster_id,
};
pub use joining::enter_cluster;
pub use leader_calls::{HandOver, LeaderCall, LeaderCallError};
pub use lookup::TopicRef;
pub use opening::JoinedNode;
pub use peers::{PeerCall, Peers};
pub use registration::{exit_if_removed, register_node};
pub use tasks::Tasks;
