//! What can be asked of the catalog, and what it answers.
//!
//! The first release stored commands in its log, so their encoding can only be extended.

use std::collections::BTreeSet;
use std::ops::Range;

use esker_access::{Access, Change};
use esker_types::{NodeId, PartitionId, RaftGroup, Term, TopicId};
use serde::{Deserialize, Serialize};

use super::{Identity, Node, Restart, Topics};
use crate::CatalogError;
use crate::settings::{Alteration, ClusterOverrides};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Names the cluster, registers its first node and places the shards there.
    Found {
        identity: Identity,
        id: NodeId,
        node: Node,
    },
    /// Gives a store to a cluster that had none.
    AttachStore,
    /// Adds a node, and adds replicas to the Raft groups that had too few for lack of nodes. A
    /// known node is updated, and keeps its `draining`.
    Register {
        id: NodeId,
        node: Node,
    },
    /// Stops or resumes placing replicas on a node, and moves the shards to match.
    Drain {
        node: NodeId,
        draining: bool,
    },
    /// Forgets a node that holds nothing.
    Remove {
        node: NodeId,
    },
    /// Repeating it with the same id and name succeeds, so it can be retried.
    CreateTopic {
        id: TopicId,
        name: String,
        layout: Layout,
        settings: Vec<Alteration>,
    },
    /// The topic stays recoverable, if it has an undo period.
    DeleteTopic(TopicId),
    /// Says that a deleted topic's objects are gone.
    ForgetDeleted(TopicId),
    /// With `replace`, the alterations start from no overrides, as AlterConfigs does.
    AlterSettings {
        topic: TopicId,
        replace: bool,
        alterations: Vec<Alteration>,
    },
    AlterGroupSettings {
        group: String,
        replace: bool,
        alterations: Vec<Alteration>,
    },
    /// Grows a topic to `total` partitions. An `assignment` lists only the new ones.
    AddPartitions {
        topic: TopicId,
        total: i32,
        assignment: Option<Vec<Vec<NodeId>>>,
    },
    AllocateProducerIds {
        count: u32,
    },
    /// Starts, redirects or cancels moves. Each succeeds or fails alone.
    Reassign(Vec<Reassignment>),
    /// Ends each move whose target is still the set of voters that its Raft group's leader reached.
    Moved(Vec<Moved>),
    /// Places new partitions, third voters and shards on nodes that are not `absent`, unless that
    /// would leave fewer of them.
    Avoiding {
        absent: Vec<NodeId>,
        command: Box<Command>,
    },
    /// Replaces the topics by another cluster's, which `node` serves from that cluster's bucket.
    Follow {
        topics: Topics,
        /// If this is given, only these topics are replaced or dropped, and `topics` has no others.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        changed: Option<Vec<TopicId>>,
        node: NodeId,
        /// The other cluster's users, ACLs and quotas.
        #[serde(default, skip_serializing_if = "Access::is_empty")]
        access: Access,
        #[serde(default, skip_serializing_if = "ClusterOverrides::is_empty")]
        settings: ClusterOverrides,
    },
    Access(Change),
    /// Decides a command under the limits of the node that received it, in place of the defaults.
    Within {
        limits: Limits,
        command: Box<Command>,
    },
    AlterClusterSettings {
        replace: bool,
        alterations: Vec<Alteration>,
    },
    AlterNodeSettings {
        node: NodeId,
        replace: bool,
        alterations: Vec<Alteration>,
    },
    /// Brings a deleted topic back under this name. Repeating it succeeds.
    RecoverTopic {
        id: TopicId,
        name: String,
    },
    /// Ends a deleted topic's undo period now.
    PurgeTopic(TopicId),
    /// Gives the new deletions among `topics` their time, and ends the undo periods that are over.
    /// The two times were read from the cluster's clock after the catalog had reached `version`.
    ExpireDeleted {
        topics: BTreeSet<TopicId>,
        version: u64,
        now_ms: i64,
        expiry_ms: i64,
    },
    /// Makes the replica of `restart` a partition's only one. `last_term` is that of the partition's
    /// last restart, as of when its majority was found lost.
    RestartPartition {
        partition: PartitionId,
        last_term: Option<Term>,
        restart: Restart,
    },
    /// Moves a partition that has restarted in `term` on to those of its next replicas that are
    /// `ready`, since they have closed their old logs.
    EndRestart {
        partition: PartitionId,
        term: Term,
        ready: Vec<NodeId>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Counts deleted topics too, until their objects are gone.
    pub topics_max: usize,
    /// The limit on the partitions of all topics together, recoverable ones included.
    pub partitions_max: usize,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { topics_max: 100_000, partitions_max: 100_000 }
    }
}

/// Where a new topic's partitions go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// -1 asks for the cluster's default.
    Spread { partitions: i32, replication_factor: i16 },
    /// The replicas of each partition, by index.
    Assigned(Vec<Vec<NodeId>>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    pub unit: RaftGroup,
    /// `None` cancels, by moving back to the current replicas.
    pub target: Option<Vec<NodeId>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moved {
    pub unit: RaftGroup,
    /// The replicas, and then any third voter.
    pub replicas: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Applied {
    Done,
    TopicCreated {
        partitions: i32,
        replication_factor: i16,
    },
    ProducerIds(Range<i64>),
    /// One result for each reassignment, in order.
    Reassigned(Vec<Result<(), CatalogError>>),
}
