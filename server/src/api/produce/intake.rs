//! One batch's way into its partition: checked, proposed, and waited for.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::catalog::{Catalog, Unit};
use esker_log::Sequence;
use esker_replication::{Outcome, Receipt};
use esker_segment::batch::{Compression, Header};
use esker_segment::{Offset, PartitionId, Term};
use futures::future::OptionFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use tokio::time::{Instant, sleep, timeout_at};

use super::admit::{admit, rules};
use super::starts::{Start, Tenure};
use crate::api::transactions::entry::{Entries, producer_of};
use crate::api::{Problem, verdict};
use crate::node::Node;
use crate::partition::{LEADER_WAIT, Partition, error_of};

/// Kafka's timeout is for replication alone, so even one of 0 lets a single node answer.
pub const TIMEOUT_MIN: Duration = Duration::from_secs(5);

pub struct Proposed {
    partition: Arc<Partition>,
    term: Term,
    receipt: Receipt,
    /// The time that the batch was stamped with, or -1.
    append_time_ms: i64,
    /// How many replicas must have the batch, where that is more than a majority.
    copies: Option<usize>,
}

impl Proposed {
    pub fn tenure(&self) -> Tenure {
        Tenure::new(&self.partition, self.term)
    }
}

/// What all of a request's batches share.
pub struct Context<'a> {
    pub node: &'a Node,
    pub catalog: Arc<Catalog>,
    pub version: i16,
    pub acks: i16,
    pub leader_deadline: Instant,
    /// `None` if the request names no transactional id.
    pub entries: Option<Entries>,
    /// Whether the topic's limit on a batch's size is waived.
    pub takes_any_size: bool,
}

/// Stores batches that a node has made, in order, and gives their offsets. NOT_LEADER_OR_FOLLOWER
/// means that none was stored.
pub async fn append(
    node: &Node,
    id: PartitionId,
    batches: Vec<Bytes>,
    is_dead_letter: bool,
) -> Result<Vec<i64>, Problem> {
    // Two queues may each wait for the other's letters to be taken.
    if !is_dead_letter {
        let held = node.queues.holds.check(id.topic);
        let delay =
            held.map_err(|it| Problem { error: ResponseError::ThrottlingQuotaExceeded, ..it })?;
        OptionFuture::from((!delay.is_zero()).then(|| sleep(delay))).await;
    }
    let (catalog, began) = (node.catalog(), Instant::now());
    let (leader_deadline, takes_any_size) = (began + LEADER_WAIT, is_dead_letter);
    let context = Context {
        node,
        catalog,
        version: i16::MAX,
        acks: -1,
        leader_deadline,
        entries: None,
        takes_any_size,
    };
    let (mut proposals, mut offsets) = (Vec::new(), Vec::new());
    for batch in batches {
        if proposals.push_mut(propose(&context, Ok(id), batch, None).await).is_err() {
            break;
        }
    }
    let is_alone = proposals.len() == 1;
    for proposed in proposals {
        let answer = conclude(proposed, began + TIMEOUT_MIN).await;
        let error = match ResponseError::try_from_code(answer.error_code) {
            None => {
                offsets.push(answer.base_offset);
                continue;
            }
            Some(ResponseError::NotLeaderOrFollower) if !is_alone => ResponseError::RequestTimedOut,
            Some(error) => error,
        };
        return Err(Problem { error, message: answer.error_message.map(|it| it.to_string()) });
    }
    Ok(offsets)
}

/// `follows` is the first batch of the same producer, if that is not known to be stored.
pub async fn propose(
    context: &Context<'_>,
    id: Result<PartitionId, ResponseError>,
    records: Bytes,
    follows: Option<Start>,
) -> Result<Proposed, Problem> {
    let Context { node, ref catalog, version, acks, leader_deadline, ref entries, takes_any_size } =
        *context;
    let id = id?;
    if !(-1..=1).contains(&acks) {
        return Err(ResponseError::InvalidRequiredAcks.into());
    }
    node.check_writable()?;
    if node.replicas.version() < Some(catalog.version) && node.replicas.partition(id).is_none() {
        timeout_at(leader_deadline, node.replicas.reach(catalog.version)).await.ok();
    }
    let partition = node.replicas.partition(id).ok_or(ResponseError::NotLeaderOrFollower)?;
    let term = partition.await_leading(node, leader_deadline).await;
    let (term, replica) =
        term.zip(partition.replica()).ok_or(ResponseError::NotLeaderOrFollower)?;

    let settings = partition.settings();
    // The partition's own settings may trail a cut-over that this node's catalog shows.
    if settings.is_mirrored && catalog.is_mirrored(id.topic) {
        let message =
            "The topic is a mirror, and takes no writes before `esker mirror --cut-over`.";
        return Err(Problem::new(ResponseError::PolicyViolation, message));
    }
    let mut rules = rules(node, &settings);
    if takes_any_size {
        rules.size_bytes_max = usize::MAX;
    }
    let is_zstd = Header::parse(&records).is_ok_and(|it| it.compression() == Ok(Compression::Zstd));
    let (header, batch) = admit(node, records, rules).await?;
    if version < 7 && is_zstd {
        return Err(Problem::new(
            ResponseError::UnsupportedCompressionType,
            "zstd needs Produce version 7.",
        ));
    }
    let entered = match (header.is_transactional(), entries) {
        (true, None) => return Err(ResponseError::TransactionalIdAuthorizationFailed.into()),
        (true, Some(entries)) => {
            Some(entries.get(&id).ok_or(ResponseError::NotLeaderOrFollower)?.clone()?)
        }
        _ if header.has_producer()
            && partition.ledger.open_transaction(header.producer_id).is_some() =>
        {
            let message = "The producer has a transaction open, and this batch is not part of it.";
            return Err(Problem::new(ResponseError::InvalidTxnState, message));
        }
        _ => None,
    };
    let may_overtake = follows.is_some_and(|first| match first {
        Start::Refused => true,
        Start::Proposed(tenure) => !tenure.is(&Tenure::new(&partition, term)),
    });
    if may_overtake && !partition.ledger.knows_producer(term, header.producer_id) {
        return Err(ResponseError::OutOfOrderSequenceNumber.into());
    }

    let mut copies = None;
    if acks == -1 && settings.min_insync_replicas > 1 {
        let width = catalog.placement(Unit::Partition(id)).map_or(1, |it| it.replicas.len());
        let needed = settings.min_insync_replicas.min(width);
        let in_sync = node.leader(id).map_or(0, |leader| leader.in_sync.len());
        if in_sync < needed {
            let message = format!(
                "{in_sync} replica(s) are in sync, and min.insync.replicas asks for {needed}."
            );
            return Err(Problem::new(ResponseError::NotEnoughReplicas, message));
        }
        copies = Some(needed).filter(|needed| *needed > width / 2 + 1);
    }
    claim_room(node, catalog, &partition, batch.len())?;
    let receipt = match entered {
        Some(term) => partition.propose_in_transaction(term, producer_of(&header), batch)?,
        None => replica.propose_batch(term, batch),
    };
    node.metrics.produced_bytes.inc_by(header.size_bytes as u64);
    node.metrics.produced_records.inc_by(header.record_count as u64);
    let append_time_ms = if rules.log_append_time { header.max_timestamp_ms } else { -1 };
    Ok(Proposed { partition, term, receipt, append_time_ms, copies })
}

/// Fails if the partition, or the disk of any of its replicas, takes no more.
pub fn claim_room(
    node: &Node,
    catalog: &Catalog,
    partition: &Partition,
    size_bytes: usize,
) -> Result<(), Problem> {
    let placement = || catalog.placement(Unit::Partition(partition.id));
    if partition.is_halted() {
        let message = format!("The partition is damaged: see the log of node {}.", node.id());
        return Err(Problem::new(ResponseError::KafkaStorageError, message));
    }
    let full = node
        .mesh
        .full_peers()
        .into_iter()
        .find(|peer| placement().is_some_and(|it| it.is_held_by(*peer)));
    if let Some(full) = full.or_else(|| (!node.space.take(size_bytes)).then(|| node.id())) {
        let message = format!("The disk of node {full} is full: see its log.");
        return Err(Problem::new(ResponseError::KafkaStorageError, message));
    }
    Ok(())
}

pub async fn conclude(
    proposed: Result<Proposed, Problem>,
    deadline: Instant,
) -> PartitionProduceResponse {
    let mut answer = PartitionProduceResponse::default().with_base_offset(-1);
    let stored = async {
        let Proposed { partition, receipt, append_time_ms, copies, .. } = proposed?;
        let outcome =
            timeout_at(deadline, receipt).await.map_err(|_| ResponseError::RequestTimedOut)?;
        answer.log_start_offset = partition.ledger.bounds().log_start.0;
        let stored: (Offset, i64) = match outcome.map_err(error_of)? {
            Outcome::Stored(offset) => (offset, append_time_ms),
            Outcome::Declined(Sequence::Repeat { base_offset, timestamp_ms }) => {
                (base_offset, timestamp_ms)
            }
            Outcome::Declined(Sequence::Fenced) => {
                return Err(ResponseError::InvalidProducerEpoch.into());
            }
            _ => return Err(ResponseError::OutOfOrderSequenceNumber.into()),
        };
        if let Some((copies, replica)) = copies.zip(partition.replica()) {
            let spread = timeout_at(deadline, replica.spread_to(copies)).await;
            spread.map_err(|_| ResponseError::NotEnoughReplicasAfterAppend)?.map_err(error_of)?;
        }
        Ok::<_, Problem>(stored)
    };
    let stored = stored.await;
    (answer.error_code, answer.error_message) = verdict(&stored);
    if let Ok((offset, time_ms)) = stored {
        (answer.base_offset, answer.log_append_time_ms) = (offset.0, time_ms);
    }
    answer
}
