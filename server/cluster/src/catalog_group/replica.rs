//! This node's replica of the catalog.

use std::io;
use std::sync::Arc;

use esker_host::rig::scaled;
use esker_metadata::catalog::placement::catalog_voters;
use esker_metadata::catalog::{Catalog, Command};
use esker_replication::{FlushLimits, Replica, ReplicaId, TargetMembership, WritePolicy};
use esker_types::{NodeId, Term};
use tokio::sync::watch;

use crate::catalog_group::error::CommandError;
use crate::catalog_group::machine::LevelCheck;
use crate::catalog_group::proposer::{Decision, OpenReplica, Proposer};

/// For the logs that hold only commands.
pub fn command_log() -> WritePolicy {
    WritePolicy {
        segment_bytes: scaled(4 << 20, 2 << 10),
        write_caching: false,
        flush_limits: FlushLimits::NONE,
    }
}

pub struct CatalogGroup {
    pub(crate) open: Arc<OpenReplica>,
    pub(crate) proposer: Proposer,
    pub(crate) level: Arc<LevelCheck>,

    pub(crate) shown: watch::Sender<Arc<Catalog>>,
    /// True from when the catalog has caught up after a start. Until then it may be old, so no
    /// replica is removed because of it, and no group's members change.
    pub is_current: watch::Sender<bool>,
}

impl CatalogGroup {
    pub fn replica(&self) -> Arc<Replica> {
        self.open.read().0.clone()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.shown.borrow().clone()
    }

    /// The term in which this node leads, and a catalog that has all that earlier terms have
    /// committed and nothing of a later term.
    pub fn led_catalog(&self) -> Option<(Term, Arc<Catalog>)> {
        let term = self.replica().leading()?;
        let catalog = self.catalog();
        // A replica stores a later term before it applies an entry of it, and may say that it leads
        // for a moment longer.
        let stored_term = self.replica().log().vote().unwrap_or_default().term;
        (stored_term == term).then_some((term, catalog))
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Catalog>> {
        self.shown.subscribe()
    }

    /// Returns once a restart would begin with the present catalog, or a later one.
    pub async fn checkpoint(&self) -> io::Result<()> {
        let (replica, state) = self.open.read().clone();
        if state.is_behind() {
            return Err(io::Error::other("the catalog's replica is catching up"));
        }
        replica.checkpoint().await
    }

    /// Decides and commits `command`, if this node leads.
    pub(crate) async fn propose(&self, command: Command) -> Result<Decision, CommandError> {
        self.replica().leading().ok_or(CommandError::NoLeader)?;
        self.proposer.propose(command).await
    }

    pub fn is_current(&self) -> bool {
        *self.is_current.borrow()
    }

    /// Returns once this node's catalog has `version`, or a later one.
    pub async fn await_version(&self, version: u64) {
        self.watch().wait_for(|catalog| catalog.version >= version).await.ok();
    }

    /// The members that the catalog's own group should have. A node that does not vote is a learner.
    pub fn target_membership(&self, catalog: &Catalog) -> TargetMembership {
        let voters = catalog_voters(&catalog.nodes, catalog.feature_level);
        let learners = catalog.nodes.keys().copied().filter(|id| !voters.contains(id));
        TargetMembership {
            third_voter: None,
            voters: members(catalog, voters.iter().copied()),
            learners: members(catalog, learners),
            provisional: !self.is_current(),
        }
    }
}

/// The present incarnations of `nodes`.
pub fn members(catalog: &Catalog, nodes: impl IntoIterator<Item = NodeId>) -> Vec<ReplicaId> {
    let member =
        |node| Some(ReplicaId { node, incarnation: catalog.nodes.get(&node)?.incarnation });
    nodes.into_iter().filter_map(member).collect()
}
