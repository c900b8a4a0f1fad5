//! Reads both sides of a partition, and compares their committed records one by one.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use esker_client::{Client, OffsetQuery, Record};

use crate::clusters::Clusters;
use crate::offset_map::OffsetMap;
use crate::reader::Reader;
use crate::topic::Topic;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Back,
}

/// The two copies of one partition.
pub struct Copies<'a> {
    pub clusters: &'a Clusters,
    pub topic: &'a Topic,
    pub partition: i32,
    pub map: OffsetMap,
    pub direction: Direction,
}

/// The offsets to read on each side.
#[derive(Clone)]
pub struct Ranges {
    pub source: Range<i64>,
    pub target: Range<i64>,
}

#[derive(Default)]
pub struct Comparison {
    pub equal_records: u64,
    /// The records that give a compacted target the source's value for every key.
    pub repairs: Vec<Record>,
}

impl Copies<'_> {
    /// Either side may have let its oldest records expire, or have compacted some.
    pub async fn compare(&self) -> Result<Comparison> {
        let Clusters { source, target, .. } = self.clusters;
        let (source, target) = tokio::try_join!(self.log_of(source), self.log_of(target))?;
        if self.direction == Direction::Forward && target.start > source.start {
            self.clusters.reporter.notice(format!(
                "Partition {}-{}: the copy starts at offset {}, but the source at {}.",
                self.topic.name, self.partition, target.start, source.start
            ));
        }
        let logs = Ranges { source, target };
        let (equal_records, unmatched) = self.match_records(self.to_compare(&logs)).await?;
        Ok(Comparison { equal_records, repairs: self.find_repairs(&unmatched, logs).await? })
    }

    pub fn readers(&self, ranges: Ranges) -> (Reader, Reader) {
        let reader = |side, offsets| Reader::new(side, &self.topic.name, self.partition, offsets);
        (reader(&self.clusters.source, ranges.source), reader(&self.clusters.target, ranges.target))
    }

    async fn log_of(&self, side: &Client) -> Result<Range<i64>> {
        let offset = |query| side.offset(&self.topic.name, self.partition, query);
        let end = offset(OffsetQuery::End).await?;
        let stable = offset(OffsetQuery::Latest).await?;
        ensure!(
            stable >= end,
            "the transaction at offset {stable} of partition {} has no end",
            self.partition
        );
        Ok(offset(OffsetQuery::Earliest).await?..end)
    }

    fn to_compare(&self, logs: &Ranges) -> Ranges {
        let mut from = logs.source.start.max(self.map.source_position(logs.target.start));
        if self.topic.is_compacted {
            return Ranges { source: from..logs.source.end, target: logs.target.clone() };
        }
        if let Some(last) = self.clusters.options.verify_last {
            from = from.max(logs.source.end - i64::from(last));
        }
        if self.direction == Direction::Back {
            from = from.max(self.map.origin.source);
        }
        let target_from = self.map.target_position(from).max(logs.target.start);
        Ranges { source: from..logs.source.end, target: target_from..logs.target.end }
    }

    /// Returns how many records are equal, and the keys whose last record only one side has.
    async fn match_records(&self, ranges: Ranges) -> Result<(u64, BTreeSet<Bytes>)> {
        let (mut source, mut target) = self.readers(ranges);
        let (mut equal_records, mut unmatched) = (0, BTreeSet::new());
        let (mut original, mut copy) = tokio::try_join!(source.next(), target.next())?;
        loop {
            // A record that was never copied sorts before every record of the target.
            let expected_at = original.as_ref().map(|(offset, _)| self.map.target_of(*offset));
            match (&original, &copy) {
                (None, None) => return Ok((equal_records, unmatched)),
                (Some((offset, left)), Some((at, right))) if expected_at == Some(Some(*at)) => {
                    self.check(self.are_equal(left, right), *offset)?;
                    if let Some(key) = &left.key {
                        unmatched.remove(key);
                    }
                    equal_records += 1;
                    self.clusters.reporter.compared(1);
                    (original, copy) = tokio::try_join!(source.next(), target.next())?;
                }
                (_, Some((at, extra))) if expected_at.is_none_or(|it| it > Some(*at)) => {
                    self.check(self.topic.is_compacted, self.map.source_position(*at))?;
                    unmatched.extend(extra.key.clone());
                    copy = target.next().await?;
                }
                (Some((offset, missing)), _) => {
                    // Esker does not compact a topic before its cut-over.
                    let target_compacts =
                        self.topic.is_compacted && self.direction == Direction::Back;
                    self.check(target_compacts, *offset)?;
                    unmatched.extend(missing.key.clone());
                    original = source.next().await?;
                }
                (None, Some(_)) => unreachable!("such a record is an extra one"),
            }
        }
    }

    fn are_equal(&self, original: &Record, copy: &Record) -> bool {
        (self.topic.is_restamped || original.timestamp_ms == copy.timestamp_ms)
            && original.key == copy.key
            && original.value == copy.value
            && original.headers == copy.headers
    }

    fn check(&self, is_as_expected: bool, source_offset: i64) -> Result<()> {
        ensure!(
            is_as_expected,
            "the two sides differ at offset {source_offset} of partition {}: delete the topic {}, \
             and mirror again",
            self.partition,
            if self.direction == Direction::Back { "in Kafka" } else { "here" }
        );
        Ok(())
    }
}
