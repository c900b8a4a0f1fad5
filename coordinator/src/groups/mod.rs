//! Consumer groups, their offsets, transactions and queues, for one shard.
//!
//! Every replica of a shard keeps a [`Ledger`]. Its leader also runs a [`Coordinator`], made from
//! the ledger once everything from earlier terms has been applied. The driver's part is small:
//!
//! 1. Give each request to [`Coordinator::handle`], and call [`Coordinator::tick`] when
//!    [`Coordinator::next_deadline`] comes. Each returns a [`Step`].
//! 2. Propose the step's changes, in order. Send its replies and deliver its endings once they and all
//!    earlier changes have committed. So nobody ever sees what a failover could undo.
//! 3. If a proposal fails or leadership ends, drop the coordinator, and answer the open tickets
//!    with [`Request::refusal`] and `NOT_COORDINATOR`.
//!
//! While a coordinator lives, it answers every ticket exactly once.

mod admin;
mod consumers;
mod coordinator;
mod embedded;
mod group;
mod join;
mod ledger;
mod message;
mod offset_fetch;
mod offsets;
mod pattern;
pub mod queues;
mod roster;
mod session;
mod transactions;

use std::collections::BTreeMap;

pub use consumers::{Assignor, Consumer, Membership, Subscription};
pub use coordinator::Coordinator;
use esker_access::Actor;
use esker_segment::{PartitionId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
pub use ledger::{Change, Committed, Generation, Ledger, Profile, Seat};
pub use message::{Request, Response};
pub use pattern::Pattern;
pub use transactions::{
    Answer, Ask, Ending, Marker, Outcome, Participant, Producer, Progress, Staged, Staging,
    Summary, Transaction,
};

use crate::catalog::Catalog;

/// The longest group id, instance id or protocol name.
pub const NAME_BYTES_MAX: usize = 1024;

/// The times are Kafka's defaults.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub session_timeout_ms_min: u64,
    pub session_timeout_ms_max: u64,
    /// How long an empty group waits for more members before its first generation.
    pub initial_rebalance_delay_ms: u64,
    pub offset_retention_ms: u64,
    pub expiry_check_interval_ms: u64,
    pub offset_metadata_bytes_max: usize,
    pub group_members_max: usize,
    /// For what a group's members said on joining, and again for their assignments.
    pub group_bytes_max: usize,
    pub shard_groups_max: usize,
    pub shard_members_max: usize,
    /// For all members' subscriptions and assignments.
    pub shard_bytes_max: usize,
    pub shard_offsets_max: usize,
    pub shard_transactions_max: usize,
    /// For the partitions and groups of all unfinished transactions.
    pub shard_participants_max: usize,
    /// For a queue's lanes, runs, leased records and subscriptions together.
    pub queue_size_max: usize,
    pub shard_queue_size_max: usize,
    /// The answers that a shard remembers for each kind of sender: at least this many, and at most
    /// twice as many.
    pub shard_queue_answers_max: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            session_timeout_ms_min: 6_000,
            session_timeout_ms_max: 1_800_000,
            initial_rebalance_delay_ms: 3_000,
            offset_retention_ms: 7 * 86_400_000,
            expiry_check_interval_ms: 600_000,
            offset_metadata_bytes_max: 4096,
            group_members_max: 10_000,
            group_bytes_max: 16 << 20,
            shard_groups_max: 25_000,
            shard_members_max: 100_000,
            shard_bytes_max: 128 << 20,
            shard_offsets_max: 1_000_000,
            shard_transactions_max: 100_000,
            shard_participants_max: 250_000,
            queue_size_max: 250_000,
            shard_queue_size_max: 1_000_000,
            shard_queue_answers_max: 50_000,
        }
    }
}

/// Timeouts run on the monotonic clock. Only what outlives a leader uses the time of day.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub monotonic_ms: u64,
    /// For times that are stored. It may be ahead of the true time.
    pub wall_ms: i64,
    /// For deciding that a stored time is long enough ago. It may be behind the true time.
    pub expiry_ms: i64,
}

/// The caller's name for a request, which comes back with its reply.
pub type Ticket = u64;

/// What comes with a request.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub ticket: Ticket,
    pub version: i16,
    pub client_id: &'a str,
    /// As DescribeGroups shows it. Kafka writes `/127.0.0.1`.
    pub client_host: &'a str,
    /// Who asks, unless they may do everything.
    pub restricted: Option<&'a Actor>,
    /// Fresh for each call. A new member's id is made from it.
    pub random: u128,
}

#[derive(Debug, Default)]
#[must_use]
pub struct Step {
    pub changes: Vec<Change>,
    pub replies: Vec<(Ticket, Response)>,
    pub endings: Vec<Ending>,
}

/// A step in the making, and what it may read.
struct Turn<'a> {
    now: Now,
    limits: &'a Limits,
    catalog: &'a Catalog,
    /// Runs ahead of the replicated ledger by the changes that have yet to commit.
    ledger: &'a mut Ledger,
    step: Step,
}

impl Turn<'_> {
    fn record(&mut self, change: Change) {
        self.ledger.apply(change.clone());
        self.step.changes.push(change);
    }

    fn reply(&mut self, ticket: Ticket, response: impl Into<Response>) {
        self.step.replies.push((ticket, response.into()));
    }

    fn after(&self, delay_ms: u64) -> u64 {
        self.now.monotonic_ms.saturating_add(delay_ms)
    }

    /// A catalog older than the offsets would make their topics look deleted.
    fn check_catalog(&self) -> Result<(), ResponseError> {
        let current = self.catalog.version >= self.ledger.catalog_version;
        require(current, ResponseError::CoordinatorLoadInProgress)
    }
}

fn require(condition: bool, otherwise: ResponseError) -> Result<(), ResponseError> {
    if condition { Ok(()) } else { Err(otherwise) }
}

fn code<T>(result: Result<T, ResponseError>) -> i16 {
    result.err().map_or(0, |error| error.code())
}

fn by_topic<'a>(partitions: impl Iterator<Item = &'a PartitionId>) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.for_each(|id| topics.entry(id.topic).or_default().push(id.index));
    topics
}

fn text(string: &str) -> StrBytes {
    StrBytes::from_string(string.to_owned())
}
