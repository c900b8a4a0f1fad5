//! openraft's types and settings, and the conversions between them and ours.

use std::fmt;
use std::io;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use esker_segment::{Payload, Position};
use esker_types::Term;
use openraft::impls::leader_id_std::LeaderId;
use openraft::type_config::alias;
use openraft::vote::leader_id_std::CommittedLeaderId;
use openraft::{Config, EntryPayload, SnapshotPolicy, StepDownPolicy};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::marker::{EntryId, Marker, RaftMembers, SnapshotState};
use crate::{Outcome, ProposalError, ReplicaId};

openraft::declare_raft_types!(
    pub Types:
        D = Proposal,
        R = (),
        NodeId = ReplicaId,
        Node = (),
        LeaderId = LeaderId<u64, ReplicaId>,
);

pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Membership = openraft::Membership<ReplicaId, ()>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
pub type Snapshot = alias::SnapshotOf<Types, (Position, SnapshotState)>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;

const CENTURY_MS: u64 = 100 * 365 * 24 * 3600 * 1000;

pub static CONFIG: LazyLock<Arc<Config>> = LazyLock::new(|| {
    let config = Config {
        enable_tick: false,
        enable_heartbeat: false,
        enable_elect: false,
        // These set the leader's lease, which would lapse in a quiet Raft group and refuse its next
        // write. Nothing here reads by lease, and the transport decides when a leader is gone.
        election_timeout_min: CENTURY_MS,
        election_timeout_max: CENTURY_MS + 1,
        // With no ticks, this is only how long a ReadIndex round waits for a follower.
        heartbeat_interval: 2000,
        install_snapshot_timeout: 10_000,
        max_payload_entries: 4096,
        api_channel_size: Some(4096),
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        purge_batch_size: 1,
        removed_leader_step_down: StepDownPolicy::Never,
        // A leader sends entries before its own sync, so after a crash it may lack some that its
        // followers have. It must not write others in their place in the same term.
        enable_leader_restore: Some(false),
        // A follower with `write.caching` loses its tail in a power cut.
        allow_log_reversion: Some(true),
        backoff: "10ms 20ms 50ms 100ms 200ms 500ms".to_owned(),
        ..Config::default()
    };
    Arc::new(config.validate().expect("the settings above are valid"))
});

/// A leader that was only dormant has lost no entry, and goes on in its term.
pub static WAKING_LEADER_CONFIG: LazyLock<Arc<Config>> = LazyLock::new(|| {
    Arc::new(Config { enable_leader_restore: Some(true), ..Config::clone(&CONFIG) })
});

pub type Reply = oneshot::Sender<Result<Outcome, ProposalError>>;

/// An entry's content. On the leader it carries its proposer's reply as far as the log store, so a
/// reply that is dropped unanswered means that the entry never reached the log.
#[derive(Debug)]
pub struct Proposal {
    pub content: Content,
    pub reply: Option<Reply>,
    /// Keeps later batches from being appended directly, ahead of this proposal.
    pub pause: Option<DirectPause>,
}

/// While one of these or a clone of it lives, a replica appends nothing directly.
pub type DirectPause = Arc<()>;

#[derive(Debug)]
pub enum Content {
    Batch(Bytes),
    Command(Bytes),
    Data(Bytes),
    Roll,
    /// Stands for an entry that is in the log already: one that was appended directly, or that a
    /// waking leader probes with.
    Announcement,
}

impl fmt::Display for Proposal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.content {
            Content::Batch(bytes) | Content::Command(bytes) | Content::Data(bytes) => {
                write!(formatter, "{} bytes", bytes.len())
            }
            Content::Roll => write!(formatter, "a roll"),
            Content::Announcement => write!(formatter, "an entry that is in the log"),
        }
    }
}

pub fn leader_id(term: Term) -> CommittedLeaderId<u64> {
    CommittedLeaderId::new(term.0)
}

impl From<EntryId> for LogId {
    fn from(EntryId(term, index): EntryId) -> LogId {
        LogId::new(leader_id(term), index)
    }
}

impl From<LogId> for EntryId {
    fn from(id: LogId) -> EntryId {
        EntryId(Term(id.leader_id.term), id.index)
    }
}

pub fn log_id_before(position: Position) -> Option<LogId> {
    EntryId::before(position).map(LogId::from)
}

impl From<&Membership> for RaftMembers {
    fn from(membership: &Membership) -> RaftMembers {
        RaftMembers {
            voters: membership.get_joint_config().clone(),
            learners: membership.learner_ids().collect(),
        }
    }
}

impl From<RaftMembers> for Membership {
    fn from(members: RaftMembers) -> Membership {
        Membership::new_with_defaults(members.voters, members.learners)
    }
}

/// The last of `memberships` that comes before `position`.
pub fn membership_at(
    memberships: &[(EntryId, RaftMembers)],
    position: Position,
) -> StoredMembership {
    let found = memberships.iter().rfind(|(id, _)| id.1 < position.index).cloned();
    found.map_or_else(StoredMembership::default, |(id, members)| {
        StoredMembership::new(Some(id.into()), members.into())
    })
}

pub fn snapshot(base: Position, image: SnapshotState) -> Snapshot {
    let last_membership = membership_at(&image.memberships, base);
    let meta = SnapshotMeta { last_log_id: log_id_before(base), last_membership };
    Snapshot { meta, snapshot: (base, image) }
}

/// A stored entry, as openraft wants it.
pub fn entry(index: u64, stored: esker_segment::Entry) -> io::Result<Entry> {
    let normal = |content| EntryPayload::Normal(Proposal { content, reply: None, pause: None });
    let payload = match stored.payload {
        Payload::Batch(bytes) => normal(Content::Batch(bytes)),
        Payload::Marker(bytes) => match Marker::decode(&bytes)? {
            Marker::Blank => EntryPayload::Blank,
            Marker::Members(members) => EntryPayload::Membership(members.into()),
            Marker::Command(command) => normal(Content::Command(command)),
            Marker::Data(data) => normal(Content::Data(data)),
            Marker::Roll => normal(Content::Roll),
        },
    };
    Ok(Entry { log_id: EntryId(stored.term, index).into(), payload })
}

/// The reverse of [`entry`], with the reply that the entry carried.
pub fn stored(entry: Entry) -> (esker_segment::Entry, Option<Reply>) {
    let marker = |marker: Marker| Payload::Marker(marker.encode());
    let (payload, reply) = match entry.payload {
        EntryPayload::Blank => (marker(Marker::Blank), None),
        EntryPayload::Membership(membership) => {
            (marker(Marker::Members((&membership).into())), None)
        }
        EntryPayload::Normal(Proposal { content, reply, .. }) => match content {
            Content::Batch(bytes) => (Payload::Batch(bytes), reply),
            Content::Command(command) => (marker(Marker::Command(command)), reply),
            Content::Data(data) => (marker(Marker::Data(data)), reply),
            Content::Roll => (marker(Marker::Roll), reply),
            Content::Announcement => unreachable!("an announcement is neither stored nor sent"),
        },
    };
    (esker_segment::Entry { term: Term(entry.log_id.leader_id.term), payload }, reply)
}

/// A vote between nodes: the term, the candidate, and whether it has won.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ballot(pub Term, pub ReplicaId, pub bool);

impl From<Vote> for Ballot {
    fn from(vote: Vote) -> Ballot {
        Ballot(Term(vote.leader_id.term), vote.leader_id.voted_for, vote.committed)
    }
}

impl From<Ballot> for Vote {
    fn from(Ballot(term, candidate, committed): Ballot) -> Vote {
        Vote { committed, ..Vote::new(term.0, candidate) }
    }
}
