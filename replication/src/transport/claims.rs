//! Claims, by which a node tells its peers which Raft groups it leads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Weak;

use esker_types::{NodeId, RaftGroup, Term};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::recent_changes::RecentChanges;
use crate::message::Claim;

/// The live node with the highest claim to a Raft group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    pub node: NodeId,
    pub term: Term,
    pub in_sync: Vec<NodeId>,
}

/// This node's claims, and what each peer that pings it has yet to hear.
#[derive(Default)]
pub struct Claims {
    pub own: BTreeMap<RaftGroup, Claim>,
    pub listeners: Vec<Weak<UnsentClaims>>,
    /// The latest changes, to the peers' claims too.
    pub changes: RecentChanges,
}

/// The claims that one peer has yet to hear.
#[derive(Default)]
pub struct UnsentClaims {
    pub groups: Mutex<BTreeSet<RaftGroup>>,
    pub more: Notify,
}
