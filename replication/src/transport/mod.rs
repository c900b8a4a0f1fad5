//! This node's view of the others: who is live, who leads what, and the connections to them.
//!
//! A node dials each peer once for pings, once for control, and for bulk data once for each of up
//! to 16 threads, however many Raft groups they share. A peer is live only while this node's own
//! pings come back, so it is reachable both ways.

mod backlog;
mod claims;
mod connection;
mod handlers;
mod heartbeat;
mod heartbeat_runtime;
mod inbound;
mod peer;
mod progress;
mod progress_record;
mod raft_network;
mod recent_changes;
mod room;
mod session;
mod snapshot_chunks;
mod state;
mod throttle;
mod version;

pub use claims::Leader;
pub use handlers::{LocalReplica, Service};
pub use progress_record::Progress;
pub use raft_network::{PeerClient, RaftNetwork};
pub(crate) use session::thread_number;
pub use state::Transport;
