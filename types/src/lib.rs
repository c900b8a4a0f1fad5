//! What every other crate shares: ids, offsets, and the envelope around small stored structures.

pub mod envelope;
mod ids;
mod node_option;
mod raft_group;

pub use ids::{ClusterId, CommitId, NodeId, Offset, PartitionId, Term, TopicId};
pub use node_option::NodeOption;
pub use raft_group::RaftGroup;
