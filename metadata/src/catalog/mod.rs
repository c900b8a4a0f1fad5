//! The replicated state of the cluster: its nodes, its topics, and where every Raft group lives.
//!
//! The leader decides a command, reading only, into a list of edits that cannot fail. So a refused
//! command changes nothing, and a dry run is the same code as the real one. The log carries the
//! edits, so replicas of different releases reach the same catalog.

mod changes;
mod cluster_commands;
mod command;
mod decide;
mod delta;
mod edit;
mod entry;
mod feature_level;
mod first_release;
mod group_commands;
mod history;
mod level_checks;
mod moves;
mod node_commands;
pub mod placement;
mod recoverable;
mod replicas;
mod restarts;
mod restore;
mod rules;
mod state;
mod topic_commands;
mod topics;
mod undo_commands;
mod undo_deadlines;

pub use changes::MatchingPlacements;
pub use command::{Applied, Command, Layout, Limits, Moved, Reassignment};
use edit::{Edit, Edits};
pub use entry::{Proposal, ReadError};
pub use feature_level::FeatureLevel;
pub use history::{History, WriterId};
pub use recoverable::{RecoverableTopic, RecoverableTopics};
pub use replicas::{Placement, Restart};
use rules::Rules;
pub use state::{
    Catalog, GROUP_ID_BYTES_MAX, Identity, NODES_MAX, Node, REPLICAS_DEFAULT, SHARDS, Tombstone,
    shard_of,
};
pub use topics::{Load, Topic, Topics};
pub use undo_deadlines::UndoDeadlines;

pub use crate::settings::REPLICAS_MAX;
