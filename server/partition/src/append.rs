//! The write path. A batch is validated, then proposed, and then waited for.
//!
//! The three steps are separate so that a caller can propose several batches in order before it
//! waits for any, and can make checks of its own between the first two.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use esker_cluster::ApiError;
use esker_coordinator::transactions::Producer;
use esker_log::Sequence;
use esker_metadata::catalog::Catalog;
use esker_metadata::settings::TopicSettings;
use esker_replication::{Outcome, PendingProposal};
use esker_segment::batch::Header;
use esker_types::NodeOption::CutOver;
use esker_types::{NodeId, Offset, PartitionId, RaftGroup, Term};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep, timeout_at};

use crate::message_ids::{IdHash, MESSAGE_IDS_MAX, has_message_id};
use crate::partition::{LEADER_WAIT, Partition, replication_error};
use crate::partitions::Partitions;
use crate::resources::Resources;
use crate::validation;

/// The least time that a batch is given to commit. Kafka's timeout is for replication alone, so
/// even a timeout of 0 lets a single node answer.
pub const COMMIT_WAIT_MIN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct AppendOptions {
    /// Until then, the batch may wait for this node to win an election.
    pub leader_deadline: Instant,
    /// Whether the batch needs the topic's `min.insync.replicas`, as well as a majority.
    pub needs_min_in_sync: bool,
    /// Whether the batch may be larger than the topic's `max.message.bytes`.
    pub ignores_size_limit: bool,
}

/// A replica's time as leader, in which no proposal is stored unless all before it are. The term
/// alone does not tell, since a replica that is opened again may resume its term.
#[derive(Clone)]
pub struct LeaderTerm(Weak<Partition>, Term);

impl LeaderTerm {
    fn new(partition: &Arc<Partition>, term: Term) -> LeaderTerm {
        LeaderTerm(Arc::downgrade(partition), term)
    }

    pub fn is(&self, other: &LeaderTerm) -> bool {
        self.0.ptr_eq(&other.0) && self.1 == other.1
    }
}

/// A batch that its topic accepts, on the node that leads its partition.
pub struct ValidBatch {
    partition: Arc<Partition>,
    term: Term,
    pub header: Header,
    batch: Bytes,
    /// It is 1 if a majority is enough.
    min_in_sync: usize,
    /// The time that the batch was stamped with, or -1.
    append_time_ms: i64,
}

/// A batch that has been handed to Raft.
pub struct Proposed {
    partition: Arc<Partition>,
    term: Term,
    receipt: PendingProposal,
    append_time_ms: i64,
    /// How many replicas must have the batch, where that is more than a majority.
    copies: Option<usize>,
}

/// A batch that is committed.
pub struct Appended {
    pub base_offset: Offset,
    /// The time that the batch was stamped with, or -1.
    pub append_time_ms: i64,
}

pub struct AppendOutcome {
    /// The partition's log start, unless Raft gave no answer in time.
    pub log_start: Option<Offset>,
    pub appended: Result<Appended, ApiError>,
}

impl Partitions {
    /// Checks a batch against its topic's settings, and recompresses it if those ask for that.
    pub async fn validate(
        &self,
        catalog: &Catalog,
        id: PartitionId,
        records: Bytes,
        options: AppendOptions,
    ) -> Result<ValidBatch, ApiError> {
        self.cluster().check_writable()?;
        let (partition, term) = self.await_leadership(catalog, id, options.leader_deadline).await?;
        let settings = partition.settings();
        // The partition's own settings may trail a cut-over that this node's catalog shows.
        if settings.is_mirrored && catalog.is_mirrored(id.topic) {
            let message = format!(
                "The topic is a mirror, and takes no writes before `esker mirror {CutOver}`."
            );
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        let mut rules = validation::rules(&self.resources, &settings);
        if options.ignores_size_limit {
            rules.size_bytes_max = usize::MAX;
        }
        let (header, batch) = validation::admit(&self.resources, records, rules).await?;
        if header.has_producer()
            && !header.is_transactional()
            && partition.state.open_transaction(header.producer_id).is_some()
        {
            let message = "The producer has a transaction open, and this batch is not part of it.";
            return Err(ApiError::new(ResponseError::InvalidTxnState, message));
        }
        let min_in_sync = if options.needs_min_in_sync { settings.min_insync_replicas } else { 1 };
        let append_time_ms = if rules.log_append_time { header.max_timestamp_ms } else { -1 };
        Ok(ValidBatch { partition, term, header, batch, min_in_sync, append_time_ms })
    }

    /// Whether a topic with these settings would accept the batch, which is not compressed.
    pub fn check_batch(&self, settings: &TopicSettings, batch: Bytes) -> Result<(), ApiError> {
        validation::check_batch(&self.resources, settings, batch)
    }

    async fn await_leadership(
        &self,
        catalog: &Catalog,
        id: PartitionId,
        deadline: Instant,
    ) -> Result<(Arc<Partition>, Term), ResponseError> {
        let cluster = self.cluster();
        if cluster.placed_version() < Some(catalog.version) && self.get(id).is_none() {
            timeout_at(deadline, cluster.await_placed(catalog.version)).await.ok();
        }
        let partition = self.get(id).ok_or(ResponseError::NotLeaderOrFollower)?;
        let term =
            partition.await_leading(deadline).await.ok_or(ResponseError::NotLeaderOrFollower)?;
        Ok((partition, term))
    }

    /// Appends batches that a node has made, in order, and gives their offsets.
    /// NOT_LEADER_OR_FOLLOWER means that none of them was stored.
    pub(crate) async fn append_here(
        &self,
        id: PartitionId,
        batches: Vec<Bytes>,
        is_dead_letter: bool,
    ) -> Result<Vec<i64>, ApiError> {
        // Dead letters are exempt from backpressure. Otherwise two queues could each wait for the
        // other to accept its dead letters.
        if !is_dead_letter {
            let held = self.resources.backpressure.check(id.topic);
            let delay = held
                .map_err(|it| ApiError { error: ResponseError::ThrottlingQuotaExceeded, ..it })?;
            if !delay.is_zero() {
                sleep(delay).await;
            }
        }
        self.check_room_for_ids(id, &batches)?;
        let catalog = self.cluster().catalog();
        let began = Instant::now();
        let options = AppendOptions {
            leader_deadline: began + LEADER_WAIT,
            needs_min_in_sync: true,
            ignores_size_limit: is_dead_letter,
        };
        let mut proposals = Vec::new();
        for batch in batches {
            let valid = self.validate(&catalog, id, batch, options).await;
            let proposed = valid.and_then(|valid| valid.propose(&catalog, None));
            let has_failed = proposed.is_err();
            proposals.push(proposed);
            if has_failed {
                break;
            }
        }
        let is_only_batch = proposals.len() == 1;
        let mut offsets = Vec::new();
        for proposed in proposals {
            let appended = match proposed {
                Ok(proposed) => proposed.committed(began + COMMIT_WAIT_MIN).await.appended,
                Err(error) => Err(error),
            };
            match appended {
                Ok(appended) => offsets.push(appended.base_offset.0),
                // Another of the batches may be stored, so the request must not be repeated.
                Err(failed)
                    if failed.error == ResponseError::NotLeaderOrFollower && !is_only_batch =>
                {
                    return Err(ApiError { error: ResponseError::RequestTimedOut, ..failed });
                }
                Err(failed) => return Err(failed),
            }
        }
        Ok(offsets)
    }

    /// Refuses all of `batches` before any is written, if their message ids do not all fit.
    fn check_room_for_ids(&self, id: PartitionId, batches: &[Bytes]) -> Result<(), ApiError> {
        let headers = batches.iter().filter_map(|batch| Header::parse(batch).ok());
        let wanted = BTreeSet::from_iter(headers.filter(has_message_id).map(|it| IdHash::of(&it)));
        if !wanted.is_empty()
            && let Some(partition) = self.get(id)
            && partition.leading().is_some()
            && !partition.state.message_ids(|ids| ids.has_room_for(&wanted))
        {
            return Err(too_many_ids(id));
        }
        Ok(())
    }
}

fn too_many_ids(id: PartitionId) -> ApiError {
    let message = format!(
        "Partition {} remembers at most {MESSAGE_IDS_MAX} record ids, each for ten minutes, and has \
         no room for these: try again later.",
        id.index
    );
    ApiError::new(ResponseError::ThrottlingQuotaExceeded, message)
}

impl ValidBatch {
    pub fn leader_term(&self) -> LeaderTerm {
        LeaderTerm::new(&self.partition, self.term)
    }

    /// Whether the leader has an earlier batch of the same producer, and so can check this one's
    /// sequence.
    pub fn is_producer_known(&self) -> bool {
        self.partition.state.knows_producer(self.term, self.header.producer_id)
    }

    /// Whether no record has ever been committed to the partition.
    pub fn is_log_new(&self) -> bool {
        self.partition.state.bounds().high_watermark == Offset(0)
    }

    /// Hands the batch to Raft. Batches enter the log in the order of these calls. For a
    /// transactional batch, `verified_in` is the term in which its transaction was verified.
    pub fn propose(
        self,
        catalog: &Catalog,
        verified_in: Option<Term>,
    ) -> Result<Proposed, ApiError> {
        let copies = self.check_in_sync(catalog)?;
        let ValidBatch { partition, term, header, batch, append_time_ms, .. } = self;
        partition.claim_room(batch.len())?;
        let receipt = match verified_in {
            Some(term) => partition.propose_in_transaction(term, producer_of(&header), batch)?,
            None if header.is_transactional() => {
                return Err(ResponseError::TransactionalIdAuthorizationFailed.into());
            }
            None => partition
                .replica()
                .ok_or(ResponseError::NotLeaderOrFollower)?
                .propose_batch(term, batch),
        };
        partition.resources.produced_bytes.inc_by(header.size_bytes as u64);
        partition.resources.produced_records.inc_by(header.record_count as u64);
        Ok(Proposed { partition, term, receipt, append_time_ms, copies })
    }

    /// Fails if too few replicas are in sync. Returns how many must have the batch, where that is
    /// more than a majority.
    fn check_in_sync(&self, catalog: &Catalog) -> Result<Option<usize>, ApiError> {
        if self.min_in_sync <= 1 {
            return Ok(None);
        }
        let id = self.partition.id;
        let replicas =
            catalog.placement(RaftGroup::Partition(id)).map_or(1, |it| it.replicas.len());
        let needed = self.min_in_sync.min(replicas);
        let in_sync =
            self.partition.resources.cluster.leader(id).map_or(0, |leader| leader.in_sync.len());
        if in_sync < needed {
            // Where no majority has room, that is the cause to name.
            if let Some(node) = self.partition.blocking_full_node() {
                return Err(disk_full(node));
            }
            let message = format!(
                "{in_sync} replica(s) are in sync, and min.insync.replicas asks for {needed}."
            );
            return Err(ApiError::new(ResponseError::NotEnoughReplicas, message));
        }
        Ok((needed > replicas / 2 + 1).then_some(needed))
    }
}

impl Proposed {
    pub fn leader_term(&self) -> LeaderTerm {
        LeaderTerm::new(&self.partition, self.term)
    }

    pub async fn committed(self, deadline: Instant) -> AppendOutcome {
        let Proposed { partition, receipt, append_time_ms, copies, .. } = self;
        let Ok(outcome) = timeout_at(deadline, receipt).await else {
            return AppendOutcome {
                log_start: None,
                appended: Err(ResponseError::RequestTimedOut.into()),
            };
        };
        let log_start = Some(partition.state.bounds().log_start);
        if outcome == Ok(Outcome::Declined(Sequence::NoRoom)) {
            return AppendOutcome { log_start, appended: Err(too_many_ids(partition.id)) };
        }
        let appended = async {
            let appended = match outcome.map_err(replication_error)? {
                Outcome::Stored(base_offset) => Appended { base_offset, append_time_ms },
                Outcome::Declined(Sequence::Repeat { base_offset, timestamp_ms }) => {
                    Appended { base_offset, append_time_ms: timestamp_ms }
                }
                Outcome::Declined(Sequence::Fenced) => {
                    return Err(ResponseError::InvalidProducerEpoch);
                }
                _ => return Err(ResponseError::OutOfOrderSequenceNumber),
            };
            if let Some((copies, replica)) = copies.zip(partition.replica()) {
                let spread = timeout_at(deadline, replica.wait_for_copies(copies)).await;
                spread
                    .map_err(|_| ResponseError::NotEnoughReplicasAfterAppend)?
                    .map_err(replication_error)?;
            }
            Ok(appended)
        };
        AppendOutcome { log_start, appended: appended.await.map_err(ApiError::from) }
    }
}

impl Partition {
    /// Fails if the partition takes no more, or if the batch would have to go to a full disk.
    pub(crate) fn claim_room(&self, size_bytes: usize) -> Result<(), ApiError> {
        let Resources { cluster, space, .. } = &*self.resources;
        if self.is_halted() {
            let message =
                format!("The partition is damaged: see the log of node {}.", cluster.id());
            return Err(ApiError::new(ResponseError::KafkaStorageError, message));
        }
        match self.blocking_full_node() {
            Some(node) => Err(disk_full(node)),
            None if space.take(size_bytes) => Ok(()),
            None => Err(disk_full(cluster.id())),
        }
    }

    /// On a leader: the node whose full disk keeps producers out. It is a follower that the majority
    /// needs, or this node, which hands the partition over if a majority has room.
    pub fn blocking_full_node(&self) -> Option<NodeId> {
        let Resources { cluster, space, .. } = &*self.resources;
        let follower = self.replica().and_then(|replica| replica.needed_full_node());
        follower.or_else(|| (space.room_bytes() <= 0).then(|| cluster.id()))
    }
}

fn disk_full(node: NodeId) -> ApiError {
    let message = format!("The disk of node {node} is full: see its log.");
    ApiError::new(ResponseError::KafkaStorageError, message)
}

pub fn producer_of(header: &Header) -> Producer {
    Producer { id: header.producer_id, epoch: header.producer_epoch }
}
