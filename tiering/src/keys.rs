//! Where each object lies under the prefix.
//!
//! | Key | Object |
//! |---|---|
//! | `owners/GENERATION` | a claim on the prefix |
//! | `doctor/ID` | what `esker doctor` writes and removes |
//! | `create-only-check` | what a node writes twice, to see the second write refused |
//! | `secrets/CLUSTER/NAME/GENERATION-VERSION` | a cluster-state document that holds secrets |
//! | `CLUSTER/heartbeats/GENERATION-CLAIM-NODE` | a node's heartbeat |
//! | `CLUSTER/state/NAME/GENERATION-VERSION` | a cluster-state document |
//! | `CLUSTER/state/NAME/GENERATION-VERSION-NUMBER-CRC.part` | a part of a large document |
//! | `CLUSTER/tails/GENERATION-NODE-ID-INDEX_BYTES` | a tail object |
//! | `CLUSTER/topics/TOPIC/PARTITION/roots/GENERATION-VERSION` | a published root |
//! | `CLUSTER/topics/TOPIC/PARTITION/data/BASE-GENERATION-TERM-ID.fragment` | a fragment |
//! | `CLUSTER/topics/TOPIC/PARTITION/data/BASE-GENERATION-TERM-ID.groupLEVEL` | an index node |
//!
//! A key is understood only if formatting what was parsed gives the same key back.

use esker_manifest::ObjectName;
use esker_types::{ClusterId, NodeId, Offset, PartitionId, Term, TopicId};
use object_store::path::Path;

use crate::Owner;

pub fn owners() -> Path {
    Path::from("owners")
}

pub fn owner(generation: u32) -> Path {
    owners().join(format!("{generation:010}"))
}

pub fn parse_owner(key: &Path) -> Option<u32> {
    key.filename()?.parse().ok().filter(|&generation| owner(generation) == *key)
}

pub fn scratch(id: u64) -> Path {
    Path::from(format!("doctor/{id:016x}"))
}

pub fn create_only_check() -> Path {
    Path::from("create-only-check")
}

/// The cluster that a folder at the top of the prefix is named after.
pub fn parse_cluster(folder: &Path) -> Option<ClusterId> {
    let cluster = ClusterId(folder.as_ref().parse().ok()?);
    (cluster.to_string() == folder.as_ref()).then_some(cluster)
}

pub fn heartbeats(cluster: ClusterId) -> Path {
    Path::from(format!("{cluster}/heartbeats"))
}

pub fn heartbeat(Owner { cluster, generation, claim_id }: Owner, node: NodeId) -> Path {
    heartbeats(cluster).join(format!("{generation:010}-{claim_id:016x}-{node}"))
}

pub fn parse_heartbeat(cluster: ClusterId, key: &Path) -> Option<(Owner, NodeId)> {
    let mut fields = key.filename()?.splitn(3, '-');
    let generation = fields.next()?.parse().ok()?;
    let claim_id = u64::from_str_radix(fields.next()?, 16).ok()?;
    let node = NodeId(fields.next()?.parse().ok()?);
    let owner = Owner { cluster, generation, claim_id };
    (heartbeat(owner, node) == *key).then_some((owner, node))
}

pub fn states(cluster: ClusterId) -> Path {
    Path::from(format!("{cluster}/state"))
}

pub fn state(cluster: ClusterId, name: &str) -> Path {
    states(cluster).join(name)
}

/// The revision of any of the cluster's documents under `state/`.
pub fn parse_state(cluster: ClusterId, key: &Path) -> Option<Revision> {
    let folder = states(cluster);
    let name = key.prefix_match(&folder)?.next()?;
    Revision::parse(&folder.clone().join(name), key)
}

pub fn secret(cluster: ClusterId, name: &str) -> Path {
    Path::from(format!("secrets/{cluster}")).join(name)
}

pub fn tails(cluster: ClusterId) -> Path {
    Path::from(format!("{cluster}/tails"))
}

/// What names a tail object. No name is ever used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TailName {
    pub generation: u32,
    /// The node that wrote it.
    pub node: NodeId,
    pub id: u64,
    /// The size of the index at its front, which a reader can therefore get with one request.
    pub index_bytes: u32,
}

impl TailName {
    pub(crate) fn key(self, cluster: ClusterId) -> Path {
        let TailName { generation, node, id, index_bytes } = self;
        tails(cluster).join(format!("{generation:010}-{node}-{id:016x}-{index_bytes}"))
    }

    pub(crate) fn parse(cluster: ClusterId, key: &Path) -> Option<TailName> {
        let mut fields = key.filename()?.split('-');
        let name = TailName {
            generation: fields.next()?.parse().ok()?,
            node: NodeId(fields.next()?.parse().ok()?),
            id: u64::from_str_radix(fields.next()?, 16).ok()?,
            index_bytes: fields.next()?.parse().ok()?,
        };
        (name.key(cluster) == *key).then_some(name)
    }
}

pub fn topics(cluster: ClusterId) -> Path {
    Path::from(format!("{cluster}/topics"))
}

pub fn topic(cluster: ClusterId, topic: TopicId) -> Path {
    topics(cluster).join(topic.to_string())
}

pub fn parse_topic(cluster: ClusterId, folder: &Path) -> Option<TopicId> {
    Some(TopicId(folder.filename()?.parse().ok()?)).filter(|id| topic(cluster, *id) == *folder)
}

/// The generation that wrote a root, a fragment or an index node of the topic.
pub fn parse_generation(cluster: ClusterId, id: TopicId, key: &Path) -> Option<u32> {
    let index = key.prefix_match(&topic(cluster, id))?.next()?.as_ref().parse().ok()?;
    let keys = PartitionKeys { cluster, partition: PartitionId { topic: id, index } };
    let of_root = Revision::parse(&keys.roots(), key).map(|revision| revision.generation);
    of_root.or(keys.parse_object(key).map(|name| name.generation))
}

/// Orders the documents of one folder. The highest is the current one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision {
    pub generation: u32,
    pub version: u64,
}

impl Revision {
    pub fn key(self, folder: &Path) -> Path {
        folder.clone().join(format!("{:010}-{:020}", self.generation, self.version))
    }

    pub fn parse(folder: &Path, key: &Path) -> Option<Revision> {
        let (generation, version) = key.filename()?.split_once('-')?;
        Some(Revision { generation: generation.parse().ok()?, version: version.parse().ok()? })
            .filter(|revision| revision.key(folder) == *key)
    }
}

/// The keys of one partition.
#[derive(Clone, Copy, Debug)]
pub struct PartitionKeys {
    pub cluster: ClusterId,
    pub partition: PartitionId,
}

impl PartitionKeys {
    pub fn folder(self) -> Path {
        topic(self.cluster, self.partition.topic).join(self.partition.index.to_string())
    }

    pub fn roots(self) -> Path {
        self.folder().join("roots")
    }

    pub fn data(self) -> Path {
        self.folder().join("data")
    }

    /// A key that sorts just before the objects that have this base offset.
    pub fn before(self, Offset(base): Offset) -> Path {
        self.data().join(format!("{base:020}"))
    }

    pub fn object(self, name: ObjectName) -> Path {
        let ObjectName { level, base_offset: Offset(base), generation, term, id } = name;
        let kind = if level == 0 { "fragment".into() } else { format!("group{level}") };
        self.data().join(format!("{base:020}-{generation}-{term}-{id:016x}.{kind}"))
    }

    pub fn parse_object(self, key: &Path) -> Option<ObjectName> {
        let (stem, kind) = key.filename()?.split_once('.')?;
        let mut fields = stem.split('-');
        let name = ObjectName {
            level: kind.strip_prefix("group").map_or(Some(0), |level| level.parse().ok())?,
            base_offset: Offset(fields.next()?.parse().ok()?),
            generation: fields.next()?.parse().ok()?,
            term: Term(fields.next()?.parse().ok()?),
            id: u64::from_str_radix(fields.next()?, 16).ok()?,
        };
        (self.object(name) == *key).then_some(name)
    }
}
