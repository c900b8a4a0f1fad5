//! A mirror from Esker to Kafka, and how far it has come.
//!
//! Its producer id and sequence numbers follow from Kafka's offsets, so every run uses the same
//! ones. Kafka therefore refuses a batch that a killed run has already sent. And if a partition's
//! last batch has the sequence number that its offset calls for, nobody else has written there.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use esker_client::{Error, OffsetQuery, Offsets, Retries};
use futures::future::try_join_all;

use crate::clusters::Clusters;
use crate::conflict::Conflict;
use crate::journal::Journal;
use crate::topic::{Topic, TopicIds};

/// Kafka hands out ids from 0 up, and `esker load` takes its own from 2^61 up.
const PRODUCER_IDS_FROM: i64 = 1 << 60;

pub struct Back {
    pub clusters: Clusters,
    pub journal: Journal,
    /// The next offset to read from Esker, in the partitions whose end in Kafka has been checked.
    positions: RefCell<BTreeMap<(TopicIds, i32), i64>>,
    /// The topics whose settings this run has copied.
    pub configured: RefCell<BTreeSet<TopicIds>>,
    /// The failed attempts to produce, by topic, partition and offset in Kafka.
    pub retries: RefCell<BTreeMap<(TopicIds, i32, i64), Retries>>,
}

/// The producer id and the sequence number for `offset`, in a partition that ended at `origin` in
/// Kafka at the cut-over.
pub fn producer_at(origin: i64, offset: i64) -> (i64, i32) {
    (PRODUCER_IDS_FROM + origin, (offset - origin) as i32 & i32::MAX)
}

impl Back {
    pub fn new(clusters: Clusters, journal: Journal) -> Back {
        Back {
            clusters,
            journal,
            positions: RefCell::default(),
            configured: RefCell::default(),
            retries: RefCell::default(),
        }
    }

    /// The next offset to read from each of Esker's partitions. Fails if Kafka has other writes.
    pub async fn positions(&self, topic: &Topic) -> Result<Offsets> {
        let ends = topic.offsets(&self.clusters.target, OffsetQuery::End).await?;
        let positions = ends.into_iter().map(async |(partition, end)| {
            anyhow::Ok((partition, self.position(topic, partition, end).await?))
        });
        Ok(try_join_all(positions).await?.into_iter().collect())
    }

    pub fn advance(&self, topic: &Topic, partition: i32, position: i64) {
        self.positions.borrow_mut().insert((topic.ids, partition), position);
    }

    /// Makes the next turn start from Kafka's end.
    pub fn forget_position(&self, topic: &Topic, partition: i32) {
        self.positions.borrow_mut().remove(&(topic.ids, partition));
    }

    /// The offsets that Esker has and that are not copied yet.
    pub async fn lag(&self, topic: &Topic) -> Result<i64> {
        let positions = self.positions(topic).await?;
        let ends = topic.offsets(&self.clusters.source, OffsetQuery::End).await?;
        Ok(ends.iter().map(|(partition, end)| end - positions[partition]).sum())
    }

    pub fn translation(&self) -> impl Fn(&Topic, i32, i64) -> i64 {
        |topic, partition, offset| {
            self.journal.history(topic.ids, partition).map.target_position(offset)
        }
    }

    async fn position(&self, topic: &Topic, partition: i32, kafka_end: i64) -> Result<i64> {
        let known = self.positions.borrow().get(&(topic.ids, partition)).copied();
        if let Some(position) = known
            && self.journal.history(topic.ids, partition).map.end == kafka_end
        {
            return Ok(position);
        }
        self.check_no_other_writes(topic, partition, kafka_end).await?;
        let map = &mut self.journal.history(topic.ids, partition).map;
        map.end = kafka_end;
        let position = map.source_position(kafka_end);
        self.advance(topic, partition, position);
        Ok(position)
    }

    async fn check_no_other_writes(&self, topic: &Topic, partition: i32, end: i64) -> Result<()> {
        let origin = self.journal.history(topic.ids, partition).kafka_end();
        let planned_end = self.journal.history(topic.ids, partition).planned_end;
        ensure!(
            end >= origin,
            "partition {partition} in Kafka is shorter than at the cut-over: delete the topic in \
             Kafka, and mirror again"
        );
        if end == origin {
            return Ok(());
        }
        let last = match self.clusters.target.batch_header(&topic.name, partition, end - 1).await {
            // All its records have expired, so only the journal can tell.
            Err(Error::OutOfRange { .. }) => None,
            last => last?,
        };
        let is_own = last.is_none_or(|last| {
            (last.producer_id, last.base_sequence) == producer_at(origin, last.base_offset.0)
        });
        ensure!(is_own, Conflict::OtherWrites { partition });
        match last {
            _ if end <= planned_end => Ok(()),
            None => bail!(Conflict::OtherWrites { partition }),
            Some(_) => bail!(
                "partition {partition} in Kafka has records that this run can't account for: stop \
                 any other mirror, and run this one again"
            ),
        }
    }
}
