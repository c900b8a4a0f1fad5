//! Produces Esker's committed records to Kafka, each once.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use esker_client::{Error, Fetched, OffsetQuery, Offsets, Record};
use esker_segment::batch::Compression;
use futures::future::try_join_all;
use kafka_protocol::ResponseError::{
    DuplicateSequenceNumber, InvalidTimestamp, OutOfOrderSequenceNumber,
};
use tokio::time::{Instant, sleep};

use super::mirror::{Back, producer_at};
use super::topics::RECORD_AGE_MAX;
use crate::batches;
use crate::clusters::{TURN_INTERVAL, TURN_MAX};
use crate::conflict::Conflict;
use crate::journal::{Entry, Fact};
use crate::offset_map::Anchor;
use crate::topic::Topic;

/// Records for the end of a partition in Kafka, and the anchors that say where they came from.
pub struct Batch<'a> {
    pub records: &'a [Record],
    pub anchors: Vec<Anchor>,
    pub compression: Compression,
}

impl Back {
    /// Takes one turn. Returns whether Kafka has all that Esker had when the turn began.
    pub async fn copy(&self, topic: &Topic) -> Result<bool> {
        let (positions, ends) = self.partitions_behind(topic).await?;
        if positions.is_empty() {
            return Ok(true);
        }
        let mut consumer = self.clusters.take_consumer(topic, positions);
        let (began, mut is_caught_up) = (Instant::now(), true);
        while !consumer.positions().is_empty() && began.elapsed() < TURN_MAX {
            let pieces = match consumer.poll().await {
                // Its start has moved since the turn began, which the next turn finds.
                Err(Error::OutOfRange { partition, .. }) => {
                    is_caught_up = false;
                    consumer.unassign(partition);
                    continue;
                }
                pieces => pieces?,
            };
            let stored = try_join_all(pieces.iter().map(|it| self.copy_piece(topic, it))).await?;
            for (piece, is_stored) in pieces.iter().zip(stored) {
                is_caught_up &= is_stored;
                if !is_stored || piece.next >= ends[&piece.partition] {
                    consumer.unassign(piece.partition);
                }
            }
        }
        is_caught_up &= consumer.positions().is_empty();
        self.clusters.return_consumer(consumer);
        Ok(is_caught_up)
    }

    /// Returns false if another run's batch took these offsets first, or Kafka did not confirm it.
    ///
    /// Makes one attempt. Kafka forgets a producer by its records' timestamps, so it could store a
    /// repeated batch of old records twice. The next turn goes on from Kafka's end instead.
    pub async fn produce(&self, topic: &Topic, partition: i32, batch: Batch<'_>) -> Result<bool> {
        let Batch { records, anchors, compression } = batch;
        let origin = self.journal.history(topic.ids, partition).kafka_end();
        let from = self.journal.history(topic.ids, partition).map.end;
        let until = from + records.len() as i64;
        let fact = Fact::Batch { kafka_offsets: from..until, anchors };
        self.journal.append(vec![Entry::new(topic, partition, fact)]).await?;

        let (id, sequence) = producer_at(origin, from);
        let bytes =
            batches::build(records).compression(compression).producer(id, 0, sequence).finish();
        let size_bytes = bytes.len();
        let kafka = self.clusters.target.clone().with_retry_timeout(Duration::ZERO);
        match kafka.append(&topic.name, partition, bytes).await {
            Ok(offset) => ensure!(offset == from, Conflict::OtherWrites { partition }),
            Err(Error::Kafka {
                code: OutOfOrderSequenceNumber | DuplicateSequenceNumber, ..
            }) => {
                return Ok(false);
            }
            Err(error @ Error::Kafka { code: InvalidTimestamp, .. }) => bail!(
                "Kafka refuses a timestamp in partition {partition}: {error}. For old records, \
                 raise the topic's {RECORD_AGE_MAX} in Kafka, or before Kafka 3.6 its \
                 message.timestamp.difference.max.ms"
            ),
            Err(error) => {
                self.count_failure(topic, partition, from, error)?;
                // A batch that Kafka has taken shows in its end only once it is replicated.
                sleep(TURN_INTERVAL).await;
                return Ok(false);
            }
        }
        self.journal.history(topic.ids, partition).map.end = until;
        self.clusters.count_copied(size_bytes);
        Ok(true)
    }

    /// Fails if trying again can't help, or has not helped within the client's retry timeout.
    fn count_failure(&self, topic: &Topic, partition: i32, from: i64, error: Error) -> Result<()> {
        let mut retries = self.retries.borrow_mut();
        let retries = retries.entry((topic.ids, partition, from));
        if let Err(error) = retries.or_insert_with(|| self.clusters.target.retries()).failed(error)
        {
            // Without its type, so that the caller gives no advice that is meant for Esker.
            bail!("Kafka did not take a batch for partition {partition}: {error}");
        }
        Ok(())
    }

    /// Where to read on in each partition that is behind, and Esker's stable ends.
    async fn partitions_behind(&self, topic: &Topic) -> Result<(Offsets, Offsets)> {
        let esker = &self.clusters.source;
        let mut positions = self.positions(topic).await?;
        let ends = topic.offsets(esker, OffsetQuery::Latest).await?;
        for (&partition, position) in &positions {
            ensure!(
                *position <= ends[&partition],
                "partition {partition} is shorter in Esker than what has been copied from it: \
                 save the records that only Kafka has, delete the topic there, and mirror again"
            );
        }
        positions.retain(|partition, position| *position < ends[partition]);
        let behind = Vec::from_iter(positions.keys().copied());
        for (partition, start) in esker.offsets(&topic.name, &behind, OffsetQuery::Earliest).await?
        {
            if positions[&partition] < start {
                self.clusters.report_expired(topic, partition, positions[&partition], start);
                self.advance(topic, partition, start);
                positions.insert(partition, start);
            }
        }
        positions.retain(|partition, position| *position < ends[partition]);
        Ok((positions, ends))
    }

    /// Returns whether all of the piece is stored.
    async fn copy_piece(&self, topic: &Topic, piece: &Fetched) -> Result<bool> {
        let partition = piece.partition;
        let (offsets, records): (Vec<_>, Vec<_>) = piece.records()?.into_iter().unzip();
        // A large record may fit the topic's limit only when it is compressed.
        let mut codecs = piece.batches().filter_map(|(header, _)| header.compression().ok());
        let compression = codecs.find(|it| *it != Compression::None).unwrap_or(Compression::None);
        self.forget_position(topic, partition);
        for indexes in batches::split(&records, topic.batch_bytes_max) {
            let anchors =
                self.journal.history(topic.ids, partition).map.plan(&offsets[indexes.clone()]);
            let batch = Batch { records: &records[indexes], anchors, compression };
            if !self.produce(topic, partition, batch).await? {
                return Ok(false);
            }
        }
        self.advance(topic, partition, piece.next);
        Ok(true)
    }
}
