//! Which producers a leader takes transactional batches from, and which markers.
//!
//! A producer is verified once the coordinator has said that the partition is in its transaction,
//! and stays verified until that transaction's marker. Batches and markers are proposed while the
//! verifications are locked, so the log has them in the same order. Hence no batch lands after its
//! transaction's marker, and no marker lands in a later transaction, however late either comes.
//!
//! A verification lasts for one term. A new leader asks the coordinator again.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use esker_coordinator::transactions::{Producer, TransactionMarker};
use esker_replication::{PendingProposal, ProposalError};
use esker_segment::batch::{commit_marker, end_marker};
use esker_types::Term;
use kafka_protocol::ResponseError;

use crate::partition::Partition;
use crate::verifications::{Verification, Verifications};

/// Keeps a verification's memory of markers, while the coordinator is being asked.
pub struct VerificationGuard {
    partition: Arc<Partition>,
    term: Term,
    producer_id: i64,
}

impl Partition {
    pub fn admits(&self, term: Term, producer: Producer) -> bool {
        let verifications = self.verifications.lock();
        let verification =
            verifications.by_producer.get(&producer.id).filter(|_| verifications.term == term);
        verification.is_some_and(|verification| verification.admits(producer.epoch))
    }

    pub fn propose_in_transaction(
        &self,
        term: Term,
        producer: Producer,
        batch: Bytes,
    ) -> Result<PendingProposal, ResponseError> {
        let verifications = self.verifications.lock();
        let replica = self.replica().filter(|_| verifications.term == term);
        let replica = replica.ok_or(ResponseError::NotLeaderOrFollower)?;
        match verifications
            .by_producer
            .get(&producer.id)
            .is_some_and(|verification| verification.admits(producer.epoch))
        {
            true => Ok(replica.propose_batch(term, batch)),
            false => Err(ResponseError::InvalidTxnState),
        }
    }

    pub fn guard_verification(self: &Arc<Self>, term: Term, producer_id: i64) -> VerificationGuard {
        let mut verifications = self.verifications.lock();
        if verifications.term < term {
            *verifications = Verifications { term, by_producer: BTreeMap::new() };
        }
        if verifications.term == term {
            verifications.by_producer.entry(producer_id).or_default().guards += 1;
        }
        VerificationGuard { partition: self.clone(), term, producer_id }
    }
}

impl VerificationGuard {
    /// `None` if its term is over.
    fn with_verification<T>(&self, act: impl FnOnce(&mut Verification) -> T) -> Option<T> {
        let verifications = &mut *self.partition.verifications.lock();
        verifications
            .by_producer
            .get_mut(&self.producer_id)
            .filter(|_| verifications.term == self.term)
            .map(act)
    }

    /// The serial of the transaction that this leader has taken batches for.
    pub fn serial(&self) -> Option<u64> {
        self.with_verification(|verification| verification.opened)
            .flatten()
            .map(|(_, serial)| serial)
    }

    /// Follows the coordinator's answer, unless that is out of date by now.
    pub fn open(&self, epoch: i16, serial: u64) {
        self.with_verification(|verification| {
            if serial > verification.closed
                && verification.opened.is_none_or(|(_, opened)| opened <= serial)
            {
                verification.opened = Some((epoch, serial));
            }
        });
    }

    /// Returns once the marker has committed, or at once if a later transaction has been here.
    pub async fn close(self, marker: TransactionMarker, now_ms: i64) -> Result<(), ProposalError> {
        let TransactionMarker { producer, serial, commits, commit } = marker;
        let cluster = self.partition.resources.cluster.membership.owner.cluster;
        let replica = self.partition.replica().ok_or(ProposalError::NotLeader)?;
        let is_later = |verification: &Verification| {
            verification.opened.is_some_and(|(_, opened)| opened > serial)
        };
        let proposed = self.with_verification(|verification| {
            if is_later(verification) || verification.closed > serial {
                return None;
            }
            verification.closed = serial;
            let batch = match commit {
                Some(id) => commit_marker(producer.id, producer.epoch, cluster, id, now_ms),
                None => end_marker(producer.id, producer.epoch, commits, now_ms),
            };
            Some(replica.propose_batch(self.term, batch))
        });
        let Some(receipt) = proposed.ok_or(ProposalError::NotLeader)? else { return Ok(()) };
        receipt.await?;
        // If a power cut lost an abort marker, the producer's next commit would expose the aborted
        // records.
        if !commits {
            replica.sync().await.map_err(|_| ProposalError::Unknown)?;
        }
        self.with_verification(|verification| {
            verification.opened = verification.opened.filter(|_| is_later(verification))
        });
        Ok(())
    }
}

impl Drop for VerificationGuard {
    fn drop(&mut self) {
        let mut verifications = self.partition.verifications.lock();
        if verifications.term == self.term
            && let Some(verification) = verifications.by_producer.get_mut(&self.producer_id)
        {
            verification.guards -= 1;
            if verification.guards == 0 && verification.opened.is_none() {
                verifications.by_producer.remove(&self.producer_id);
            }
        }
    }
}
