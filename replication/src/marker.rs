//! What this crate stores: the entries that are not batches, and a checkpoint's state.
//!
//! A marker's payload starts with its kind:
//!
//! | Kind | The rest |
//! |---|---|
//! | 0, blank | nothing |
//! | 1, membership | [`RaftMembers`] as MessagePack |
//! | 2, command | the machine's own bytes |
//! | 3, data | bytes that the log only stores, and the machine never sees |
//! | 4, roll | nothing. Every replica starts a new segment with this entry |

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;
use esker_segment::{Payload, Position};
use esker_types::Term;
use esker_types::envelope::{pack, unpack};
use serde::{Deserialize, Serialize};

use crate::ReplicaId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Marker {
    Blank,
    Members(RaftMembers),
    Command(Bytes),
    Data(Bytes),
    Roll,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaftMembers {
    /// One set, or two while the voters change.
    pub voters: Vec<BTreeSet<ReplicaId>>,
    pub learners: BTreeSet<ReplicaId>,
}

impl RaftMembers {
    /// Whether `id` is the only voter, and there is no learner.
    pub fn is_only(&self, id: ReplicaId) -> bool {
        self.learners.is_empty() && matches!(&self.voters[..], [set] if set.iter().eq([&id]))
    }

    pub fn is_voter(&self, id: ReplicaId) -> bool {
        self.voters.iter().any(|voters| voters.contains(&id))
    }

    pub fn all(&self) -> BTreeSet<ReplicaId> {
        self.voters.iter().flatten().chain(&self.learners).copied().collect()
    }

    /// Whether the replicas for which `counts` is true are a majority of every set of voters.
    pub fn has_quorum(&self, counts: impl Fn(ReplicaId) -> bool) -> bool {
        let majority =
            |set: &BTreeSet<_>| 2 * set.iter().filter(|&&id| counts(id)).count() > set.len();
        !self.voters.is_empty() && self.voters.iter().all(majority)
    }
}

impl Marker {
    pub fn is_members(payload: &Payload) -> bool {
        matches!(payload, Payload::Marker(bytes) if bytes.starts_with(&[1]))
    }

    pub fn is_blank(payload: &Payload) -> bool {
        matches!(payload, Payload::Marker(bytes) if bytes[..] == [0])
    }

    pub fn is_command(payload: &Payload) -> bool {
        matches!(payload, Payload::Marker(bytes) if bytes.starts_with(&[2]))
    }

    pub fn is_roll(payload: &Payload) -> bool {
        matches!(payload, Payload::Marker(bytes) if bytes[..] == [4])
    }

    /// The content of a data marker, without a copy.
    pub fn data(payload: &Payload) -> Option<Bytes> {
        match payload {
            Payload::Marker(bytes) if bytes.starts_with(&[3]) => Some(bytes.slice(1..)),
            _ => None,
        }
    }

    pub fn encode(&self) -> Bytes {
        match self {
            Marker::Blank => Bytes::from_static(&[0]),
            Marker::Members(members) => [&[1], &pack(members)[..]].concat().into(),
            Marker::Command(command) => [&[2], &command[..]].concat().into(),
            Marker::Data(data) => [&[3], &data[..]].concat().into(),
            Marker::Roll => Bytes::from_static(&[4]),
        }
    }

    /// Copies what it keeps, so that a marker never holds on to a network buffer.
    pub fn decode(payload: &[u8]) -> io::Result<Marker> {
        match payload {
            [0] => Ok(Marker::Blank),
            [1, members @ ..] => Ok(Marker::Members(unpack(members).map_err(io::Error::other)?)),
            [2, command @ ..] => Ok(Marker::Command(Bytes::copy_from_slice(command))),
            [3, data @ ..] => Ok(Marker::Data(Bytes::copy_from_slice(data))),
            [4] => Ok(Marker::Roll),
            _ => Err(io::Error::other("an entry is of an unknown kind: upgrade Esker")),
        }
    }
}

/// Names an entry. A later entry of the same history always compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId(pub Term, pub u64);

impl EntryId {
    /// The entry that ends at `position`.
    pub fn before(position: Position) -> Option<EntryId> {
        Some(EntryId(position.term, position.index.checked_sub(1)?))
    }

    /// Whether this entry has a later term than `other`, but not a higher index. No log holds both.
    pub fn displaces(self, other: EntryId) -> bool {
        self.0 > other.0 && self.1 <= other.1
    }
}

/// A machine's state with what Raft needs beside it. It serves as checkpoint and as snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotState {
    /// The membership in force at the base, and those applied since.
    pub memberships: Vec<(EntryId, RaftMembers)>,
    /// The last entry that `machine` reflects.
    pub through: Option<EntryId>,
    pub machine: Bytes,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes() {
        let members = RaftMembers {
            voters: vec![[1 << 32 | 7].map(ReplicaId::from).into()],
            learners: [].into(),
        };
        let stored: &[u8] = b"\x01\x82\xa6voters\x91\x91\xcf\0\0\0\x01\0\0\0\x07\xa8learners\x90";
        let command = Marker::Command(Bytes::from_static(b"x"));
        let data = Marker::Data(Bytes::from_static(b"y"));
        for (marker, bytes) in [
            (Marker::Members(members), stored),
            (Marker::Blank, b"\0"),
            (command, b"\x02x"),
            (data, b"\x03y"),
            (Marker::Roll, b"\x04"),
        ] {
            assert_eq!(marker.encode(), bytes);
            assert_eq!(Marker::decode(bytes).unwrap(), marker);
        }
        assert!(Marker::decode(b"\x05").is_err());
    }
}
