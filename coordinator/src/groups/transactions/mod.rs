//! Transactions, for the transactional ids of one shard.
//!
//! Empty → Ongoing → Ending → Ended → Ongoing … The change to Ending is the decision. Once it has
//! committed, the driver takes an [`Ending`] to every participant, however long that takes, and then
//! says [`Ask::Finished`]. A new coordinator takes up the endings that it finds.
//!
//! Each transaction of an id has the next serial number. A participant learns it before it takes
//! the first write, so it can tell that transaction's marker from an earlier one that comes late.

mod ask;
pub(super) mod staging;
mod transaction;

use std::collections::BTreeMap;

pub use ask::{Answer, Ask, Ending, Marker, Outcome, Summary};
use kafka_protocol::ResponseError;
pub use staging::{Staged, Staging};
pub use transaction::{Participant, Producer, Progress, Transaction};

use super::roster::Deadlines;
use super::{Change, Ledger, NAME_BYTES_MAX, Now, Response, Ticket, Turn, require};

/// Kafka's `transaction.max.timeout.ms` and `transactional.id.expiration.ms`.
const TIMEOUT_MS_MAX: u64 = 900_000;
const IDLE_MS_MAX: u64 = 7 * 86_400_000;
/// How long a request waits for its producer's last transaction to end, before it is told to retry.
const PARKING_MS_MAX: u64 = 2_000;

/// What the leader keeps beside the ledger's transactions.
#[derive(Debug, Default)]
pub(super) struct Transactions {
    /// When each times out, expires, or gives up on its parked request.
    deadlines: Deadlines,
    parked: BTreeMap<String, (Ticket, Ask)>,
    /// The ids that are ongoing or ending, by the producer id that their participants know.
    active: BTreeMap<i64, String>,
    participant_count: usize,
}

impl Transactions {
    pub fn resume(ledger: &Ledger, now: Now) -> Self {
        let mut transactions = Self::default();
        ledger.transactions.iter().for_each(|(id, it)| transactions.enter(id, it, now));
        transactions
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.deadlines.next()
    }

    pub fn tick(&mut self, turn: &mut Turn) {
        while let Some(id) = self.deadlines.due(turn.now.monotonic_ms) {
            self.deadlines.set(&id, None);
            let Some(mut transaction) = turn.ledger.transactions.get(&id).cloned() else {
                continue;
            };
            match transaction.progress {
                Progress::Ongoing => {
                    // Its producer may go on in the next epoch, unless another has taken over.
                    transaction.fence(Some(transaction.producer));
                    self.store(turn, &id, transaction);
                }
                Progress::Ending { .. } => {
                    let Some((ticket, _)) = self.parked.remove(&id) else { continue };
                    let busy = Err(ResponseError::ConcurrentTransactions);
                    turn.reply(ticket, Response::Transaction(busy));
                }
                Progress::Empty | Progress::Ended { .. } => {
                    turn.record(Change::DropTransaction { id });
                }
            }
        }
    }

    pub fn handle(&mut self, turn: &mut Turn, ticket: Ticket, ask: &Ask) {
        let outcome = self.serve(turn, ask);
        if let (Err(ResponseError::ConcurrentTransactions), Some(id)) = (&outcome, ask.id())
            && !self.parked.contains_key(id)
        {
            self.deadlines.set(id, Some(turn.after(PARKING_MS_MAX)));
            self.parked.insert(id.to_owned(), (ticket, ask.clone()));
            return;
        }
        turn.reply(ticket, Response::Transaction(outcome));
    }

    fn serve(&mut self, turn: &mut Turn, ask: &Ask) -> Outcome {
        let is_named = |id: &str| (1..=NAME_BYTES_MAX).contains(&id.len());
        require(ask.id().is_none_or(is_named), ResponseError::InvalidRequest)?;
        match *ask {
            Ask::Init { ref id, timeout_ms, known, spare_id } => {
                let timeout_ms = u64::try_from(timeout_ms).ok();
                let timeout_ms = timeout_ms.filter(|ms| (1..=TIMEOUT_MS_MAX).contains(ms));
                let timeout_ms = timeout_ms.ok_or(ResponseError::InvalidTransactionTimeout)?;
                self.init(turn, id, timeout_ms, known, spare_id).map(Answer::Producer)
            }
            Ask::Enlist { ref id, producer, ref participants, adds, catalog_version } => {
                let transaction = find(turn, id)?;
                transaction.check_writer(producer)?;
                let is_new = |it: &&Participant| !transaction.participants.contains(it);
                let new: Vec<_> = participants.iter().filter(is_new).cloned().collect();
                if !new.is_empty() {
                    require(adds, ResponseError::TransactionAbortable)?;
                    self.enlist(turn, id, new, catalog_version)?;
                }
                Ok(Answer::Serial(find(turn, id)?.serial))
            }
            Ask::End { ref id, producer, commits, bumps, spare_id } => {
                let before = find(turn, id)?;
                let mut transaction = before.clone();
                transaction.end(producer, commits, bumps)?;
                transaction.renew_if_spent(spare_id.filter(|_| bumps));
                let next = transaction.producer;
                if transaction != *before {
                    self.store(turn, id, transaction);
                }
                Ok(Answer::Producer(next))
            }
            Ask::Finished { ref id, serial } => self.finish(turn, id, serial),
            Ask::Serials(ref claims) => {
                let serials = claims.iter().map(|(producer_id, participant)| {
                    let transaction =
                        turn.ledger.transactions.get(self.active.get(producer_id)?)?;
                    transaction.participants.contains(participant).then_some(transaction.serial)
                });
                Ok(Answer::Serials(serials.collect()))
            }
            Ask::Describe { ref id } => {
                let found = find(turn, id).or(Err(ResponseError::TransactionalIdNotFound))?;
                Ok(Answer::Described(Box::new(found.clone())))
            }
            Ask::List => {
                let all = turn.ledger.transactions.iter().map(|(id, it)| Summary {
                    id: id.clone(),
                    producer_id: it.producer.id,
                    progress: it.progress,
                    begun_wall_ms: it.begun_wall_ms,
                });
                Ok(Answer::Listed(all.collect()))
            }
        }
    }

    fn init(
        &mut self,
        turn: &mut Turn,
        id: &str,
        timeout_ms: u64,
        known: Option<Producer>,
        spare_id: i64,
    ) -> Result<Producer, ResponseError> {
        let transaction = match turn.ledger.transactions.get(id).cloned() {
            None => {
                let has_room = turn.ledger.transactions.len() < turn.limits.shard_transactions_max;
                require(has_room, ResponseError::PolicyViolation)?;
                Transaction::new(Producer { id: spare_id, epoch: 0 }, timeout_ms)
            }
            Some(mut transaction) => {
                transaction.init(known, timeout_ms, spare_id)?;
                transaction
            }
        };
        let (producer, is_aborting) = (transaction.producer, transaction.marker().is_some());
        self.store(turn, id, transaction);
        require(!is_aborting, ResponseError::ConcurrentTransactions).map(|()| producer)
    }

    fn enlist(
        &mut self,
        turn: &mut Turn,
        id: &str,
        participants: Vec<Participant>,
        catalog_version: u64,
    ) -> Result<(), ResponseError> {
        let is_named = |it: &Participant| match it {
            Participant::Group(group) => group.len() <= NAME_BYTES_MAX,
            Participant::Partition(_) => true,
        };
        require(participants.iter().all(is_named), ResponseError::InvalidGroupId)?;
        let count = self.participant_count + participants.len();
        require(count <= turn.limits.shard_participants_max, ResponseError::PolicyViolation)?;
        self.leave(find(turn, id)?);
        let wall_ms = turn.now.wall_ms;
        turn.record(Change::Enlist { id: id.to_owned(), participants, catalog_version, wall_ms });
        self.enter(id, find(turn, id)?, turn.now);
        Ok(())
    }

    fn finish(&mut self, turn: &mut Turn, id: &str, serial: u64) -> Outcome {
        let mut transaction = find(turn, id)?.clone();
        let marker = transaction.marker().filter(|marker| marker.serial == serial);
        let Marker { commits, .. } = marker.ok_or(ResponseError::InvalidTxnState)?;
        transaction.progress = Progress::Ended { commits };
        transaction.participants.clear();
        self.store(turn, id, transaction);
        if let Some((ticket, ask)) = self.parked.remove(id) {
            self.handle(turn, ticket, &ask);
        }
        Ok(Answer::Done)
    }

    fn store(&mut self, turn: &mut Turn, id: &str, mut transaction: Transaction) {
        let before = turn.ledger.transactions.get(id);
        if before.is_none_or(|it| it.marker().is_none()) {
            turn.step.endings.extend(transaction.ending(id));
        }
        before.into_iter().for_each(|before| self.leave(before));
        transaction.changed_wall_ms = turn.now.wall_ms;
        self.enter(id, &transaction, turn.now);
        let transaction = Box::new(transaction);
        turn.record(Change::PutTransaction { id: id.to_owned(), transaction });
    }

    fn enter(&mut self, id: &str, transaction: &Transaction, now: Now) {
        self.participant_count += transaction.participants.len();
        self.active.extend(transaction.active_producer_id().map(|it| (it, id.to_owned())));
        let (since_wall_ms, limit_ms) = match transaction.progress {
            Progress::Ending { .. } => {
                let is_awaited = self.parked.contains_key(id);
                return self.deadlines.set(id, self.deadlines.get(id).filter(|_| is_awaited));
            }
            Progress::Ongoing => (transaction.begun_wall_ms, transaction.timeout_ms),
            Progress::Empty | Progress::Ended { .. } => (transaction.changed_wall_ms, IDLE_MS_MAX),
        };
        let passed_ms = now.expiry_ms.saturating_sub(since_wall_ms).max(0) as u64;
        let deadline = now.monotonic_ms.saturating_add(limit_ms.saturating_sub(passed_ms));
        self.deadlines.set(id, Some(deadline));
    }

    fn leave(&mut self, transaction: &Transaction) {
        self.participant_count -= transaction.participants.len();
        transaction.active_producer_id().map(|producer_id| self.active.remove(&producer_id));
    }
}

fn find<'a>(turn: &'a Turn, id: &str) -> Result<&'a Transaction, ResponseError> {
    turn.ledger.transactions.get(id).ok_or(ResponseError::InvalidProducerIdMapping)
}
