//! The messages of the peer protocol.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | length of the rest |
//! | 4 | a number that the response repeats |
//! | 4 | length of the head |
//! | n | head: a [`Request`] or [`Response`] as MessagePack with named fields |
//! | the rest | an append's entries, end to end, or a chunk of a snapshot |
//!
//! A connection opens with a [`Hello`] each way, and then speaks the lower of their versions. A new
//! field with a default needs no new version.

use std::io;

use bytes::{Buf, BufMut, Bytes};
use esker_host::network::Chunk;
use esker_log::CatchUpTarget;
use esker_segment::Position;
use esker_types::RaftGroup;
use esker_types::envelope::{pack, unpack};
use esker_types::{ClusterId, NodeId, Term};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ReplicaId;
use crate::marker::{EntryId, RaftMembers, SnapshotState};
use crate::raft::Ballot;

pub const VERSION: u16 = 2;
/// The oldest version that this release can speak.
pub const VERSION_MIN: u16 = 2;

/// How a node introduces itself. Every release must be able to read the hello of every other, so
/// that it can name a peer that it refuses. A new field therefore needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u16,
    pub version_min: u16,
    pub id: ReplicaId,
    /// None until the node has founded or joined one.
    pub cluster: Option<ClusterId>,
    /// Where its peers reach it.
    pub address: String,
    /// The highest [progress](crate::Progress) counter that it has heard from each peer.
    #[serde(default)]
    pub counters: Vec<(ReplicaId, u64)>,
    /// The number of the sender's thread that uses this connection. The receiver serves it on its
    /// own thread of that number, which runs the same Raft groups if both have as many threads.
    #[serde(default)]
    pub thread: u16,
}

/// A node's announcement that it leads a Raft group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub term: Term,
    pub in_sync: Vec<NodeId>,
}

/// Names one attempt to send a snapshot: the leader's term, and a number that its node chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotId(pub Term, pub u64);

/// The chunks that hold a snapshot's machine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SentChunks {
    pub snapshot: SnapshotId,
    pub size_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Hello(Hello),
    /// Opens a connection that carries only pings.
    #[serde(rename = "Pulse")]
    Heartbeats(Hello),
    /// Answered when the node's claims change, or after a short while.
    Ping,
    Raft(RaftGroup, ReplicaId, RaftRequest),
    /// For the node's [`Service`](crate::Service).
    Call(Bytes),
    /// Answered when the node's throttle allows one of its learners an append of this many bytes.
    Admit(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RaftRequest {
    /// Asks whether the replica is running. A leader that receives this sends its followers a
    /// heartbeat.
    #[serde(rename = "Knock")]
    Probe,
    /// Each entry is its term, whether it is a batch, and its length.
    Append {
        vote: Ballot,
        after: Option<EntryId>,
        commit: Option<EntryId>,
        entries: Vec<(Term, bool, u32)>,
    },
    Vote {
        vote: Ballot,
        last: Option<EntryId>,
        pre: bool,
    },
    /// The payload is a part of a machine that is too large for one message.
    SnapshotChunk {
        snapshot: SnapshotId,
        position: u64,
    },
    Snapshot {
        vote: Ballot,
        base: Position,
        image: SnapshotState,
        /// If this is set, the machine was sent before, and is not in `image`.
        #[serde(default)]
        chunks: Option<SentChunks>,
    },
    Transfer {
        vote: Ballot,
        to: ReplicaId,
        last: Option<EntryId>,
    },
    /// Asks for entries from an index on, of a log that reaches `until`.
    Copy {
        from: u64,
        until: Position,
    },
    /// Asks for the replica's term, log end and members, from which a damaged replica derives its
    /// catch-up target.
    #[serde(rename = "Recall")]
    GetRecoveryInfo,
    /// Asks for the highest term that the replica has seen. A dormant replica does not wake for it.
    GetTerm,
    /// Asks a follower whose disk is full for its base and its log's end.
    GetExtent,
    /// The leader's state, for a follower whose disk has no room for the entries that led to it.
    State {
        vote: Ballot,
        base: Position,
        image: SnapshotState,
        /// As in a snapshot.
        chunks: Option<SentChunks>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Hello(Hello),
    /// The claims that changed since the last pong on this connection.
    Pong {
        claims: Vec<(RaftGroup, Option<Claim>)>,
        leaving: bool,
        /// It can't serve as a leader yet.
        #[serde(default)]
        starting: bool,
        /// It has many logs to open, or campaigns that wait for others to end.
        #[serde(default)]
        has_backlog: bool,
        /// Its disk has no room for more records.
        full: bool,
        /// How much room it has. A node of the first release does not say.
        room_bytes: Option<i64>,
        /// Its saved [progress](crate::Progress) counter.
        #[serde(default)]
        counter: u64,
        /// What its machine's own clock shows.
        wall_ms: Option<i64>,
    },
    Present,
    Appended,
    Conflict,
    /// The vote that the replica holds. In answer to an append, it is a refusal, because that vote
    /// is higher than the sender's. In answer to a snapshot, it is the normal response.
    #[serde(rename = "Ballot")]
    CurrentVote(Ballot),
    Voted {
        vote: Ballot,
        last: Option<EntryId>,
        granted: bool,
    },
    Term(Term),
    Transferred,
    Admitted,
    Throttled,
    /// Each entry is its term, whether it is a batch, and its bytes.
    Copied(Vec<(Term, bool, Bytes)>),
    #[serde(rename = "Recalled")]
    RecoveryInfo(RecoveryInfo),
    Extent {
        base: Position,
        end: Position,
    },
    Called(Bytes),
    /// The node doesn't run that replica, or not yet.
    Absent,
}

/// A member's answer to [`RaftRequest::GetRecoveryInfo`].
#[derive(Debug, Serialize, Deserialize)]
pub struct RecoveryInfo {
    pub term: Term,
    pub end: Position,
    pub members: RaftMembers,
    /// The member's own catch-up target, if it has lost entries too.
    #[serde(rename = "debt")]
    pub catch_up_target: Option<CatchUpTarget>,
}

pub fn encode(number: u32, head: &impl Serialize, payloads: Vec<Bytes>) -> Vec<Chunk> {
    let head = pack(head);
    let size_bytes = 8 + head.len() + payloads.iter().map(Bytes::len).sum::<usize>();
    let mut front = Vec::with_capacity(12 + head.len());
    [size_bytes as u32, number, head.len() as u32]
        .into_iter()
        .for_each(|field| front.put_u32(field));
    front.extend(head);
    [front.into()].into_iter().chain(payloads).map(Chunk::Memory).collect()
}

pub fn decode<T: DeserializeOwned>(mut frame: Bytes) -> io::Result<(u32, T, Bytes)> {
    let (number, head_bytes) = (frame.try_get_u32()?, frame.try_get_u32()? as usize);
    let head = frame.get(..head_bytes).ok_or(io::ErrorKind::InvalidData)?;
    Ok((number, unpack(head).map_err(io::Error::other)?, frame.slice(head_bytes..)))
}
