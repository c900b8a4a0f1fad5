//! Checks the responses that clients received against Esker's guarantees. A violation panics.
//!
//! The checker sees only what a user could: answers on the Kafka port, and objects in the bucket.

mod bucket;
pub mod jobs;
mod log;
pub mod members;
mod offsets_topic;
mod parts;
mod position;
pub mod table;
#[cfg(test)]
mod tests;
pub mod transactions;
pub mod undo;

use std::collections::{BTreeMap, BTreeSet};

pub use bucket::Audit;
pub use log::{Known, Log, OffsetQuery};
pub use parts::PartAudit;
pub use position::Position;

#[derive(Clone, Default)]
pub struct History {
    /// The logs of the partitions that exist for the whole run.
    pub logs: Vec<Log>,
    /// One for each consumer group.
    pub positions: Vec<Position>,
    /// One for each consumer group.
    pub offsets_topics: Vec<offsets_topic::OffsetsTopic>,
    /// Whether a topic exists, while its last change is one that was acknowledged.
    pub topics: BTreeMap<String, bool>,
    pub transactions: transactions::Transactions,
    pub table: table::Table,
    pub undo: undo::Undo,
    pub jobs: jobs::Jobs,
    pub members: members::Members,
    producer_ids: BTreeSet<i64>,
}

impl History {
    pub fn granted(&mut self, producer_id: i64) {
        assert!(self.producer_ids.insert(producer_id), "producer id {producer_id} was given twice");
    }

    /// `listed` is from a catalog that is up to date.
    pub fn listed(&self, listed: &BTreeSet<String>) {
        for (name, exists) in &self.topics {
            assert!(
                listed.contains(name) == *exists,
                "an acknowledged change to topic {name} was undone"
            );
        }
    }
}
