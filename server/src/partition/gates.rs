//! Which producers a leader takes transactional batches from, and which markers.
//!
//! A producer's gate opens when the coordinator has said that the partition is in its transaction,
//! and closes with that transaction's marker. Batches and markers are proposed with the gates
//! locked, so the log has them in the same order. Hence no batch lands after its transaction's
//! marker, and no marker lands in a later transaction, however late either comes.
//!
//! Gates last for one term. A new leader asks again.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use esker_coordinator::groups::{Marker, Producer};
use esker_replication::{Fault, Receipt};
use esker_segment::Term;
use esker_segment::batch::end_marker;
use kafka_protocol::ResponseError;

use super::Partition;

#[derive(Default)]
pub(super) struct Gates {
    term: Term,
    by_producer: BTreeMap<i64, Gate>,
}

#[derive(Default)]
struct Gate {
    /// The epoch and serial that it was last opened for, until that one's marker has committed.
    opened: Option<(i16, u64)>,
    /// The highest serial whose marker has come.
    closed: u64,
    watches: usize,
}

impl Gate {
    fn admits(&self, epoch: i16) -> bool {
        self.opened.is_some_and(|(opened, serial)| opened == epoch && serial > self.closed)
    }
}

/// Keeps a gate's memory of markers, while the coordinator is being asked.
pub struct Watch {
    partition: Arc<Partition>,
    term: Term,
    producer_id: i64,
}

impl Partition {
    pub fn admits(&self, term: Term, producer: Producer) -> bool {
        let gates = self.gates.lock();
        let gate = gates.by_producer.get(&producer.id).filter(|_| gates.term == term);
        gate.is_some_and(|gate| gate.admits(producer.epoch))
    }

    pub fn propose_in_transaction(
        &self,
        term: Term,
        producer: Producer,
        batch: Bytes,
    ) -> Result<Receipt, ResponseError> {
        let gates = self.gates.lock();
        let replica = self.replica().filter(|_| gates.term == term);
        let replica = replica.ok_or(ResponseError::NotLeaderOrFollower)?;
        match gates.by_producer.get(&producer.id).is_some_and(|gate| gate.admits(producer.epoch)) {
            true => Ok(replica.propose_batch(term, batch)),
            false => Err(ResponseError::InvalidTxnState),
        }
    }

    pub fn watch_producer(self: &Arc<Self>, term: Term, producer_id: i64) -> Watch {
        let mut gates = self.gates.lock();
        if gates.term < term {
            *gates = Gates { term, by_producer: BTreeMap::new() };
        }
        if gates.term == term {
            gates.by_producer.entry(producer_id).or_default().watches += 1;
        }
        Watch { partition: self.clone(), term, producer_id }
    }
}

impl Watch {
    /// `None` if its term is over.
    fn with_gate<T>(&self, act: impl FnOnce(&mut Gate) -> T) -> Option<T> {
        let gates = &mut *self.partition.gates.lock();
        gates.by_producer.get_mut(&self.producer_id).filter(|_| gates.term == self.term).map(act)
    }

    /// Of the transaction that this leader has taken batches for.
    pub fn serial(&self) -> Option<u64> {
        self.with_gate(|gate| gate.opened).flatten().map(|(_, serial)| serial)
    }

    /// Follows the coordinator's answer, unless that is out of date by now.
    pub fn open(&self, epoch: i16, serial: u64) {
        self.with_gate(|gate| {
            if serial > gate.closed && gate.opened.is_none_or(|(_, opened)| opened <= serial) {
                gate.opened = Some((epoch, serial));
            }
        });
    }

    /// Returns once the marker has committed, or at once if a later transaction has been here.
    pub async fn close(self, marker: Marker, now_ms: i64) -> Result<(), Fault> {
        let Marker { producer, serial, commits } = marker;
        let replica = self.partition.replica().ok_or(Fault::NotLeader)?;
        let is_later = |gate: &Gate| gate.opened.is_some_and(|(_, opened)| opened > serial);
        let proposed = self.with_gate(|gate| {
            if is_later(gate) || gate.closed > serial {
                return None;
            }
            gate.closed = serial;
            let batch = end_marker(producer.id, producer.epoch, commits, now_ms);
            Some(replica.propose_batch(self.term, batch))
        });
        let Some(receipt) = proposed.ok_or(Fault::NotLeader)? else { return Ok(()) };
        receipt.await?;
        // Were a power cut to take an abort, the producer's next commit would show its records.
        if !commits {
            replica.sync().await.map_err(|_| Fault::Unknown)?;
        }
        self.with_gate(|gate| gate.opened = gate.opened.filter(|_| is_later(gate)));
        Ok(())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut gates = self.partition.gates.lock();
        if gates.term == self.term
            && let Some(gate) = gates.by_producer.get_mut(&self.producer_id)
        {
            gate.watches -= 1;
            if gate.watches == 0 && gate.opened.is_none() {
                gates.by_producer.remove(&self.producer_id);
            }
        }
    }
}
