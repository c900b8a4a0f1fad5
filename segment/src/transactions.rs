//! Transactions as a partition's batches show them, in either tier.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::batch::{Header, is_abort};
use esker_types::Offset;

/// A consumer of committed records drops this producer's batches between the two offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: Offset,
    pub marker_offset: Offset,
}

impl AbortedTransaction {
    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.first_offset < offsets.end && offsets.start <= self.marker_offset
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTransaction {
    pub first_offset: Offset,
    pub producer_epoch: i16,
}

/// The transactions that are open at some position in a log, by producer id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OpenTransactions(pub BTreeMap<i64, OpenTransaction>);

impl OpenTransactions {
    /// Moves past one batch. Returns the transaction that it ends.
    pub fn pass(&mut self, header: &Header) -> Option<OpenTransaction> {
        if header.is_control() {
            return self.0.remove(&header.producer_id);
        }
        if header.is_transactional() {
            let (first_offset, producer_epoch) = (header.base_offset, header.producer_epoch);
            let begun = OpenTransaction { first_offset, producer_epoch };
            self.0.entry(header.producer_id).or_insert(begun);
        }
        None
    }

    /// Like [`OpenTransactions::pass`], but returns the transaction only if `batch` aborts it.
    pub fn pass_for_abort(&mut self, header: &Header, batch: &[u8]) -> Option<AbortedTransaction> {
        let first_offset = self.pass(header).filter(|_| is_abort(batch))?.first_offset;
        let (producer_id, marker_offset) = (header.producer_id, header.base_offset);
        Some(AbortedTransaction { producer_id, first_offset, marker_offset })
    }

    pub fn oldest(&self) -> Option<Offset> {
        self.0.values().map(|open| open.first_offset).min()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
