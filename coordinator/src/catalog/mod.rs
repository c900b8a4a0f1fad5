//! The replicated state of the cluster: its nodes, its topics, and where every Raft group lives.
//!
//! The leader decides a command, reading only, into a list of edits that cannot fail. So a refused
//! command changes nothing, and a dry run is the same code as the real one. The log carries the
//! edits, so replicas of different releases reach the same catalog.

mod command;
mod edit;
mod entry;
mod feature_level;
mod first_release;
mod group_commands;
mod inherit;
mod moves;
mod node_commands;
mod replicas;
mod topic_commands;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use command::{Applied, Command, Layout, Limits, Moved, Reassignment, Unit};
use edit::{Edit, Edits};
pub use entry::{Proposal, ReadError};
use esker_access::{Access, Change};
use esker_segment::{ClusterId, NodeId, PartitionId, TopicId};
pub use feature_level::FeatureLevel;
pub use replicas::Placement;
use serde::{Deserialize, Serialize};
pub use topics::{Load, Topic, Topics};

use crate::settings::{Alteration, GroupOverrides, Overrides, TopicSettings};
use crate::{Reason, Refusal};

/// How many Raft groups hold consumer groups.
pub const SHARDS: u16 = 4;
pub const NODES_MAX: usize = 256;
pub const REPLICAS_MAX: usize = 9;
pub const REPLICAS_DEFAULT: usize = 3;

/// The shard that holds a consumer group. Stored state depends on it, so it can never change.
pub fn shard_of(group_id: &str) -> usize {
    crc32fast::hash(group_id.as_bytes()) as usize % usize::from(SHARDS)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    /// Rises with every command that changes something.
    pub version: u64,
    pub identity: Option<Identity>,
    pub nodes: BTreeMap<NodeId, Node>,
    /// The last incarnation of each removed node, which may not register again.
    pub removed: BTreeMap<NodeId, u32>,
    pub topics: Topics,
    /// Deleted topics whose objects may still be in the store.
    pub deleted: BTreeMap<TopicId, Tombstone>,
    pub shards: Vec<Placement>,
    pub next_producer_id: i64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub group_overrides: Arc<BTreeMap<Arc<str>, GroupOverrides>>,
    #[serde(default, skip_serializing_if = "Access::is_empty")]
    pub access: Access,
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub feature_level: FeatureLevel,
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
    /// The highest that the node supported when it last started.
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

/// What commands are decided by. An entry of the first release is replayed by that release's rules.
#[derive(Clone, Copy)]
struct Rules {
    limits: Limits,
    /// The last argument says whether the cluster has a store.
    alter_topic: fn(&Overrides, &[Alteration], bool) -> Result<Overrides, Refusal>,
    alter_group: fn(GroupOverrides, &[Alteration]) -> Result<GroupOverrides, Refusal>,
}

impl Rules {
    fn current() -> Rules {
        Rules {
            limits: Limits::default(),
            alter_topic: Overrides::altered,
            alter_group: GroupOverrides::altered,
        }
    }
}

impl Catalog {
    /// Decides a command and applies it at once. A replicated catalog takes a [`Proposal`] instead.
    pub fn apply(&mut self, command: Command) -> Result<Applied, Refusal> {
        let (applied, edits) = self.decide(&command, Rules::current())?;
        self.apply_edits(edits);
        Ok(applied)
    }

    /// What [`Catalog::apply`] would answer.
    pub fn check(&self, command: &Command) -> Result<Applied, Refusal> {
        Ok(self.decide(command, Rules::current())?.0)
    }

    pub fn has_store(&self) -> bool {
        self.identity.is_some_and(|identity| identity.has_store)
    }

    pub fn settings(&self, topic: &Topic) -> TopicSettings {
        topic.overrides.resolve(self.has_store())
    }

    pub fn is_mirrored(&self, id: TopicId) -> bool {
        self.topics.by_id(id).is_some_and(|topic| self.settings(topic).is_mirrored)
    }

    pub fn placement(&self, unit: Unit) -> Option<&Placement> {
        match unit {
            Unit::Partition(id) => self.topics.by_id(id.topic)?.partition(id.index),
            Unit::Shard(index) => self.shards.get(usize::from(index)),
        }
    }

    /// Every Raft group: the shards, then the partitions.
    pub fn units(&self) -> impl Iterator<Item = (Unit, &Placement)> {
        let partitions = self.topics.iter().flat_map(|topic| {
            let unit = |index| Unit::Partition(PartitionId { topic: topic.id, index });
            (0..).map(unit).zip(&topic.partitions)
        });
        (0..SHARDS).map(Unit::Shard).zip(&self.shards).chain(partitions)
    }

    fn decide(&self, command: &Command, rules: Rules) -> Result<(Applied, Edits), Refusal> {
        let (applied, edits) = self.decide_at_any_level(command, rules)?;
        self.check_feature_level(&edits)?;
        Ok((applied, edits))
    }

    fn decide_at_any_level(
        &self,
        command: &Command,
        rules: Rules,
    ) -> Result<(Applied, Edits), Refusal> {
        let edits = match (command, self.identity) {
            (Command::Found { identity, id, node }, _) => self.found(*identity, *id, node)?,
            (_, None) => return Err(Reason::NotFounded.because("The cluster is still forming.")),
            (Command::AttachStore, Some(identity)) => self.attach_store(identity),
            (Command::Register { id, node }, _) => self.register(*id, node)?,
            (Command::Drain { node, draining }, _) => self.drain(*node, *draining)?,
            (Command::Remove { node }, _) => self.remove(*node)?,
            (Command::CreateTopic { id, name, layout, settings }, _) => {
                return self.create_topic(*id, name, layout, settings, rules);
            }
            (Command::DeleteTopic(id), _) => vec![Edit::DeleteTopic(self.topic(*id)?.id)],
            (Command::ForgetDeleted(id), _) => {
                Vec::from_iter(self.deleted.contains_key(id).then_some(Edit::ForgetDeleted(*id)))
            }
            (Command::AlterSettings { topic, replace, alterations }, _) => {
                self.alter_settings(self.topic(*topic)?, *replace, alterations, rules)?
            }
            (Command::AlterGroupSettings { group, replace, alterations }, _) => {
                self.alter_group_settings(group, *replace, alterations, rules)?
            }
            (Command::AddPartitions { topic, total, assignment }, _) => self.add_partitions(
                self.topic(*topic)?,
                *total,
                assignment.as_deref(),
                rules.limits,
            )?,
            (Command::AllocateProducerIds { count }, _) => return self.producer_ids(*count),
            (Command::Reassign(reassignments), _) => return Ok(self.reassign(reassignments)),
            (Command::Moved(moves), _) => self.end_moves(moves),
            (Command::Avoiding { absent, command }, _) => {
                return self.avoiding(absent, command, rules);
            }
            (Command::Within { limits, command }, _) => {
                return self.decide(command, Rules { limits: *limits, ..rules });
            }
            (Command::Follow { topics, node, access }, _) => self.follow(topics, access, *node)?,
            (Command::Access(change), _) => self.change_access(change)?,
        };
        Ok((Applied::Done, edits))
    }

    /// As if `absent` took no replicas.
    pub fn without(&self, absent: &[NodeId]) -> Catalog {
        let mut catalog = self.clone();
        catalog.nodes.iter_mut().for_each(|(id, node)| node.draining |= absent.contains(id));
        catalog
    }

    fn avoiding(
        &self,
        absent: &[NodeId],
        command: &Command,
        rules: Rules,
    ) -> Result<(Applied, Edits), Refusal> {
        if !matches!(command, Command::CreateTopic { .. } | Command::AddPartitions { .. }) {
            return Err(Reason::InvalidRequest.because("The command places nothing."));
        }
        let width = |(_, edits): &(Applied, Edits)| match edits.first()? {
            Edit::AddTopic(topic) => Some(topic.partitions.first()?.replicas.len()),
            Edit::Place(_, placement) => Some(placement.replicas.len()),
            _ => None,
        };
        let (anywhere, apart) =
            (self.decide(command, rules)?, self.without(absent).decide(command, rules));
        Ok(apart.ok().filter(|apart| width(apart) == width(&anywhere)).unwrap_or(anywhere))
    }

    fn attach_store(&self, identity: Identity) -> Edits {
        if identity.has_store {
            return Vec::new();
        }
        let now_tiered = self.topics.iter().filter(|it| it.overrides.resolve(true).remote_storage);
        let mut edits = vec![Edit::Identify(Identity { has_store: true, ..identity })];
        edits.extend(now_tiered.map(|topic| Edit::Configure {
            topic: topic.id,
            overrides: topic.overrides.clone(),
            tiered_ever: true,
        }));
        edits
    }

    fn change_access(&self, change: &Change) -> Result<Edits, Refusal> {
        let changed = self.access.changed(change, self.version);
        if changed.map_err(|rule| Reason::Limit.because(rule))? == self.access {
            return Ok(Vec::new());
        }
        Ok(self.access.edits(change, self.version).into_iter().map(Edit::Access).collect())
    }

    fn producer_ids(&self, count: u32) -> Result<(Applied, Edits), Refusal> {
        let end = self.next_producer_id.checked_add(count.into());
        let end = end.ok_or_else(|| Reason::Limit.because("No producer ids are left."))?;
        Ok((Applied::ProducerIds(self.next_producer_id..end), vec![Edit::NextProducerId(end)]))
    }
}
