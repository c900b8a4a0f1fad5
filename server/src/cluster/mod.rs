//! The catalog's Raft group. Every node has a replica of it, and three of them vote.

mod calls;
mod forming;
mod machine;
mod moves;
mod opening;
mod proposer;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::Refusal;
use esker_coordinator::catalog::{Applied, Catalog, Command, REPLICAS_DEFAULT};
use esker_host::rig::scaled;
use esker_replication::{FlushLimits, Goal, GroupId, Mesh, Policy, Replica, ReplicaId};
use esker_segment::NodeId;
use esker_segment::envelope::{pack, unpack};
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

pub use calls::{Call, call};
pub use forming::{await_settling, enter, register, watch_standing};
use machine::LevelCheck;
pub use moves::report_moves;
pub use opening::keep_open;
use proposer::{OpenReplica, Proposer, Verdict};

/// How long a command waits for a leader, and for its commit.
const COMMAND_TIME_MAX: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(10);

/// For the logs that hold only commands.
pub fn command_log() -> Policy {
    Policy {
        segment_bytes: scaled(4 << 20, 2 << 10),
        write_caching: false,
        flush_limits: FlushLimits::NONE,
    }
}

/// Why a command had no effect, or may not have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("The catalog has no leader. A majority of its voters must be up.")]
    NoLeader,
    #[error("The catalog's leader changed, so the change may or may not have been made.")]
    Unknown,
}

impl Failure {
    pub fn error(&self) -> ResponseError {
        match self {
            Failure::Refused(refusal) => refusal.error(),
            Failure::NoLeader => ResponseError::NotController,
            Failure::Unknown => ResponseError::RequestTimedOut,
        }
    }
}

pub struct Cluster {
    open: Arc<OpenReplica>,
    proposer: Proposer,
    level: Arc<LevelCheck>,
    mesh: Arc<Mesh>,
    shown: watch::Sender<Arc<Catalog>>,
    /// True from when the catalog has caught up after a start. Until then it may be old, so nothing
    /// is removed on its word, and no group's members change.
    pub is_current: watch::Sender<bool>,
}

impl Cluster {
    pub fn replica(&self) -> Arc<Replica> {
        self.open.read().0.clone()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.shown.borrow().clone()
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

    pub fn is_current(&self) -> bool {
        *self.is_current.borrow()
    }

    /// Commits `command` through the leader. This node's catalog shows it on return, unless that
    /// takes unusually long.
    pub async fn submit(&self, command: &Command) -> Result<Applied, Failure> {
        let (applied, version) = self.commit(command).await?;
        timeout_at(Instant::now() + COMMAND_TIME_MAX, self.reach(version)).await.ok();
        Ok(applied?)
    }

    pub async fn reach(&self, version: u64) {
        self.watch().wait_for(|catalog| catalog.version >= version).await.ok();
    }

    async fn commit(&self, command: &Command) -> Result<Verdict, Failure> {
        let (command, deadline) = (Bytes::from(pack(command)), Instant::now() + COMMAND_TIME_MAX);
        while Instant::now() < deadline {
            let attempt = async {
                match self.mesh.leader(GroupId::Catalog) {
                    Some(leader) if leader.node != self.mesh.me().node => {
                        let proposal = Call::Propose(command.clone());
                        call(&self.mesh, leader.node, &proposal)
                            .await
                            .unwrap_or(Err(Failure::Unknown))
                    }
                    _ => self.propose(command.clone()).await,
                }
            };
            match timeout_at(deadline + COMMAND_TIME_MAX, attempt).await {
                Ok(Err(Failure::NoLeader)) => sleep(RETRY).await,
                outcome => return outcome.unwrap_or(Err(Failure::Unknown)),
            }
        }
        Err(Failure::NoLeader)
    }

    async fn propose(&self, command: Bytes) -> Result<Verdict, Failure> {
        self.replica().leading().ok_or(Failure::NoLeader)?;
        self.proposer.propose(unpack(&command).or(Err(Failure::Unknown))?).await
    }

    /// The members that the catalog's own group should have: the lowest ids of different racks.
    pub fn goal(&self, catalog: &Catalog) -> Goal {
        let mut in_rack = BTreeMap::<&str, usize>::new();
        let ranks = catalog.nodes.iter().map(|(id, node)| {
            let rack = node.rack.as_deref().filter(|_| !node.draining);
            let earlier =
                rack.map(|rack| *in_rack.entry(rack).and_modify(|it| *it += 1).or_default());
            (node.draining, earlier.unwrap_or(0), *id)
        });
        let ranks: BTreeSet<_> = ranks.collect();
        let voters = ranks.iter().filter(|(draining, ..)| !draining).count().min(REPLICAS_DEFAULT);
        let all = members(catalog, ranks.into_iter().map(|(.., id)| id));
        let (voters, learners) = all.split_at(voters);
        Goal {
            voters: voters.to_vec(),
            learners: learners.to_vec(),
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
