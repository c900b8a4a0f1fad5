//! The ids and numbers that every stored format shares.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! name {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

name! {
    /// A record's place in its partition.
    Offset(i64)
}
name! {
    /// A Raft term.
    Term(u64)
}
name! {
    /// The broker id that clients see.
    NodeId(i32)
}
name! {
    /// Identifies a topic. A topic that is deleted and created again gets a new id.
    TopicId(Uuid)
}
name! {
    /// Chosen at random when a cluster is created.
    ClusterId(Uuid)
}

impl ClusterId {
    pub fn from_bytes(bytes: [u8; 16]) -> ClusterId {
        ClusterId(Uuid::from_bytes(bytes))
    }
}

/// One partition of the topic with this id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

impl fmt::Display for PartitionId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.topic, self.index)
    }
}

impl PartitionId {
    /// The reverse of its `Display`.
    pub fn parse(name: &str) -> Option<PartitionId> {
        let (topic, index) = name.rsplit_once('-')?;
        Some(PartitionId { topic: TopicId(topic.parse().ok()?), index: index.parse().ok()? })
    }
}

/// Names a committed transaction: its coordinator's shard, and a number that the shard counts up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitId {
    pub shard: u16,
    pub number: u64,
}

// Offsets arrive from sockets and files, so their arithmetic saturates.
impl Add<i64> for Offset {
    type Output = Offset;

    fn add(self, records: i64) -> Offset {
        Offset(self.0.saturating_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Offset) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}
