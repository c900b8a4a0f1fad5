//! What is stored of a classic group and its members.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A group whose members all have their assignments, or that has no members.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub id: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub members: BTreeMap<String, MemberAssignment>,
    pub settled_wall_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberAssignment {
    pub profile: MemberProfile,
    pub assignment: Bytes,
}

/// What a member said when it joined.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberProfile {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout_ms: u64,
    pub rebalance_timeout_ms: u64,
    /// The name and metadata of each protocol, the preferred one first. No name appears twice.
    pub protocols: Vec<(String, Bytes)>,
}

impl MemberProfile {
    pub fn protocol_names(&self) -> impl Iterator<Item = &str> {
        self.protocols.iter().map(|(name, _)| name.as_str())
    }

    pub fn metadata(&self, protocol: &str) -> Bytes {
        let found = self.protocols.iter().find(|(name, _)| name == protocol);
        found.map(|(_, metadata)| metadata.clone()).unwrap_or_default()
    }

    pub fn size_bytes(&self) -> usize {
        let protocols = self.protocols.iter();
        let protocols = protocols.map(|entry| size_of_val(entry) + entry.0.len() + entry.1.len());
        let instance = self.instance_id.as_ref().map_or(0, String::len);
        instance + self.client_id.len() + self.client_host.len() + protocols.sum::<usize>()
    }
}
