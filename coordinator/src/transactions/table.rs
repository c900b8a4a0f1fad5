//! The transactional ids of one shard: their requests and their timeouts.

use std::collections::BTreeMap;

use esker_metadata::catalog::{FeatureLevel, shard_of};
use esker_types::CommitId;
use kafka_protocol::ResponseError;

use crate::deadlines::Deadlines;
use crate::limits::NAME_BYTES_MAX;
use crate::message::request::Response;
use crate::message::transaction::{
    Summary, TransactionRequest, TransactionResponse, TransactionResult,
};
use crate::step::{Context, Now, Ticket};
use esker_coordinator_state::change::Change;
use esker_coordinator_state::require;
use esker_coordinator_state::shard::CoordinatorState;
use esker_coordinator_state::transaction::{
    Participant, Producer, Transaction, TransactionMarker, TransactionPhase,
};

/// Kafka's `transactional.id.expiration.ms`.
const IDLE_MS_MAX: u64 = 7 * 86_400_000;
/// How long a request waits for its producer's last transaction to end, before it is told to retry.
const PARKING_MS_MAX: u64 = 2_000;

/// What the leader keeps beside the replicated transactions.
#[derive(Debug, Default)]
pub(crate) struct Transactions {
    /// For each id, when its transaction times out, the id expires, or its parked request is
    /// failed.
    deadlines: Deadlines,
    parked: BTreeMap<String, (Ticket, TransactionRequest)>,
    /// The ids that are ongoing or ending, by the producer id that their participants know.
    active: BTreeMap<i64, String>,
    participant_count: usize,
}

impl Transactions {
    pub fn resume(state: &CoordinatorState, now: Now) -> Self {
        let mut transactions = Self::default();
        state.transactions.iter().for_each(|(id, it)| transactions.track(id, it, now));
        transactions
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.deadlines.next()
    }

    pub fn tick(&mut self, context: &mut Context) {
        while let Some(id) = self.deadlines.due(context.now.monotonic_ms) {
            self.deadlines.set(&id, None);
            let Some(mut transaction) = context.state.transactions.get(&id).cloned() else {
                continue;
            };
            match transaction.progress {
                TransactionPhase::Ongoing => {
                    // The producer may continue in the next epoch, unless another producer has
                    // taken over.
                    transaction.fence(Some(transaction.producer));
                    self.store(context, &id, transaction);
                }
                TransactionPhase::Ending { .. } => {
                    let Some((ticket, _)) = self.parked.remove(&id) else { continue };
                    let busy = Err(ResponseError::ConcurrentTransactions);
                    context.reply(ticket, Response::Transaction(busy));
                }
                TransactionPhase::Empty | TransactionPhase::Ended { .. } => {
                    context.record(Change::DropTransaction { id });
                }
            }
        }
    }

    pub fn handle(&mut self, context: &mut Context, ticket: Ticket, request: &TransactionRequest) {
        let outcome = self.serve(context, request);
        if let (Err(ResponseError::ConcurrentTransactions), Some(id)) = (&outcome, request.id())
            && !self.parked.contains_key(id)
        {
            self.deadlines.set(id, Some(context.after(PARKING_MS_MAX)));
            self.parked.insert(id.to_owned(), (ticket, request.clone()));
            return;
        }
        context.reply(ticket, Response::Transaction(outcome));
    }

    fn serve(&mut self, context: &mut Context, request: &TransactionRequest) -> TransactionResult {
        let is_named = |id: &str| (1..=NAME_BYTES_MAX).contains(&id.len());
        require(request.id().is_none_or(is_named), ResponseError::InvalidRequest)?;
        match *request {
            TransactionRequest::Init { ref id, timeout_ms, known, spare_id } => {
                let timeout_ms_max = context.catalog.cluster_overrides.transaction_timeout_ms_max();
                let timeout_ms = u64::try_from(timeout_ms).ok();
                let timeout_ms = timeout_ms.filter(|ms| (1..=timeout_ms_max).contains(ms));
                let timeout_ms = timeout_ms.ok_or(ResponseError::InvalidTransactionTimeout)?;
                self.init(context, id, timeout_ms, known, spare_id)
                    .map(TransactionResponse::Producer)
            }
            TransactionRequest::Enlist {
                ref id,
                producer,
                ref participants,
                adds,
                catalog_version,
            } => {
                let transaction = find(context, id)?;
                transaction.check_writer(producer)?;
                let is_new = |it: &&Participant| !transaction.participants.contains(it);
                let new: Vec<_> = participants.iter().filter(is_new).cloned().collect();
                if !new.is_empty() {
                    require(adds, ResponseError::TransactionAbortable)?;
                    self.enlist(context, id, new, catalog_version)?;
                }
                Ok(TransactionResponse::Serial(find(context, id)?.serial))
            }
            TransactionRequest::End { ref id, producer, commits, bumps, spare_id } => {
                let before = find(context, id)?;
                let mut transaction = before.clone();
                transaction.end(producer, commits, bumps)?;
                transaction.renew_if_spent(spare_id.filter(|_| bumps));
                let next = transaction.producer;
                if transaction != *before {
                    let is_decided = before.marker().is_none() && transaction.marker().is_some();
                    if commits && is_decided {
                        transaction.commit = next_commit_id(context, id);
                    }
                    self.store(context, id, transaction);
                }
                Ok(TransactionResponse::Producer(next))
            }
            TransactionRequest::Finished { ref id, serial } => self.finish(context, id, serial),
            TransactionRequest::Serials(ref claims) => {
                let serials = claims.iter().map(|(producer_id, participant)| {
                    let transaction =
                        context.state.transactions.get(self.active.get(producer_id)?)?;
                    transaction.participants.contains(participant).then_some(transaction.serial)
                });
                Ok(TransactionResponse::Serials(serials.collect()))
            }
            TransactionRequest::Describe { ref id } => {
                let found = find(context, id).or(Err(ResponseError::TransactionalIdNotFound))?;
                Ok(TransactionResponse::Described(Box::new(found.clone())))
            }
            TransactionRequest::List => {
                let all = context.state.transactions.iter().map(|(id, it)| Summary {
                    id: id.clone(),
                    producer_id: it.producer.id,
                    progress: it.progress,
                    begun_wall_ms: it.begun_wall_ms,
                });
                Ok(TransactionResponse::Listed(all.collect()))
            }
            TransactionRequest::ForgetPendingCommits(ref numbers) => {
                context.record(Change::ForgetPendingCommits(numbers.clone()));
                Ok(TransactionResponse::Done)
            }
            TransactionRequest::ForgetReplacedOffsets(ref commits) => {
                context.record(Change::ForgetReplacedOffsets(commits.clone()));
                Ok(TransactionResponse::Done)
            }
        }
    }

    fn init(
        &mut self,
        context: &mut Context,
        id: &str,
        timeout_ms: u64,
        known: Option<Producer>,
        spare_id: i64,
    ) -> Result<Producer, ResponseError> {
        let transaction = match context.state.transactions.get(id).cloned() {
            None => {
                let has_room =
                    context.state.transactions.len() < context.limits.shard_transactions_max;
                require(has_room, ResponseError::PolicyViolation)?;
                Transaction::new(Producer { id: spare_id, epoch: 0 }, timeout_ms)
            }
            Some(mut transaction) => {
                transaction.init(known, timeout_ms, spare_id)?;
                transaction
            }
        };
        let (producer, is_aborting) = (transaction.producer, transaction.marker().is_some());
        self.store(context, id, transaction);
        require(!is_aborting, ResponseError::ConcurrentTransactions).map(|()| producer)
    }

    fn enlist(
        &mut self,
        context: &mut Context,
        id: &str,
        participants: Vec<Participant>,
        catalog_version: u64,
    ) -> Result<(), ResponseError> {
        let is_named = |it: &Participant| match it {
            Participant::Group(group) => group.len() <= NAME_BYTES_MAX,
            Participant::Partition(_) => true,
        };
        require(participants.iter().all(is_named), ResponseError::InvalidGroupId)?;
        // Only a transaction's beginning waits. One that is open would hold consumers up, and time
        // out. Clients retry this error, and it does not park the request.
        let is_open = find(context, id)?.progress == TransactionPhase::Ongoing;
        let may_go_on = is_open || !context.state.commits.is_full();
        require(may_go_on, ResponseError::CoordinatorLoadInProgress)?;
        let count = self.participant_count + participants.len();
        require(count <= context.limits.shard_participants_max, ResponseError::PolicyViolation)?;
        self.untrack(find(context, id)?);
        let wall_ms = context.now.wall_ms;
        context.record(Change::AddParticipants {
            id: id.to_owned(),
            participants,
            catalog_version,
            wall_ms,
        });
        self.track(id, find(context, id)?, context.now);
        Ok(())
    }

    fn finish(&mut self, context: &mut Context, id: &str, serial: u64) -> TransactionResult {
        let mut transaction = find(context, id)?.clone();
        let marker = transaction.marker().filter(|marker| marker.serial == serial);
        let TransactionMarker { commits, .. } = marker.ok_or(ResponseError::InvalidTxnState)?;
        transaction.progress = TransactionPhase::Ended { commits };
        transaction.participants.clear();
        transaction.commit = None;
        self.store(context, id, transaction);
        if let Some((ticket, request)) = self.parked.remove(id) {
            self.handle(context, ticket, &request);
        }
        Ok(TransactionResponse::Done)
    }

    fn store(&mut self, context: &mut Context, id: &str, mut transaction: Transaction) {
        let before = context.state.transactions.get(id);
        if before.is_none_or(|it| it.marker().is_none()) {
            context.step.endings.extend(transaction.ending(id));
        }
        if let Some(before) = before {
            self.untrack(before);
        }
        transaction.changed_wall_ms = context.now.wall_ms;
        self.track(id, &transaction, context.now);
        let transaction = Box::new(transaction);
        context.record(Change::PutTransaction { id: id.to_owned(), transaction });
    }

    fn track(&mut self, id: &str, transaction: &Transaction, now: Now) {
        self.participant_count += transaction.participants.len();
        self.active.extend(transaction.active_producer_id().map(|it| (it, id.to_owned())));
        let (since_wall_ms, limit_ms) = match transaction.progress {
            TransactionPhase::Ending { .. } => {
                let is_awaited = self.parked.contains_key(id);
                return self.deadlines.set(id, self.deadlines.get(id).filter(|_| is_awaited));
            }
            TransactionPhase::Ongoing => (transaction.begun_wall_ms, transaction.timeout_ms),
            TransactionPhase::Empty | TransactionPhase::Ended { .. } => {
                (transaction.changed_wall_ms, IDLE_MS_MAX)
            }
        };
        let passed_ms = now.expiry_ms.saturating_sub(since_wall_ms).max(0) as u64;
        let deadline = now.monotonic_ms.saturating_add(limit_ms.saturating_sub(passed_ms));
        self.deadlines.set(id, Some(deadline));
    }

    fn untrack(&mut self, transaction: &Transaction) {
        self.participant_count -= transaction.participants.len();
        if let Some(producer_id) = transaction.active_producer_id() {
            self.active.remove(&producer_id);
        }
    }
}

fn next_commit_id(context: &Context, id: &str) -> Option<CommitId> {
    let (shard, number) = (shard_of(id) as u16, context.state.commits.last_number.checked_add(1)?);
    (context.catalog.feature_level >= FeatureLevel::TAILS).then_some(CommitId { shard, number })
}

fn find<'a>(context: &'a Context, id: &str) -> Result<&'a Transaction, ResponseError> {
    context.state.transactions.get(id).ok_or(ResponseError::InvalidProducerIdMapping)
}
