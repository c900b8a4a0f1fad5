//! What the way back can't learn from the two logs, kept as JSON in a compacted topic on Esker.
//!
//! An entry is stored before the write that it describes. It states a fact that any run would
//! state alike, so a late or repeated entry from a killed run does no harm.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use esker_client::{Client, NewTopic, OffsetQuery, Record};
use kafka_protocol::ResponseError::TopicAlreadyExists;
use serde::{Deserialize, Serialize};

use crate::batches;
use crate::offset_map::{Anchor, OffsetMap};
use crate::reader::Reader;
use crate::topic::{Topic, TopicIds};

const TOPIC: &str = "__esker_mirror";
const BATCH_BYTES_MAX: usize = 4 << 20;
/// The cluster's defaults must neither expire the entries nor refuse them.
const SETTINGS: [(&str, &str); 3] = [
    ("cleanup.policy", "compact"),
    ("max.message.bytes", "4194304"),
    ("message.timestamp.type", "LogAppendTime"),
];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    /// Where the partition ends on each side at the cut-over. Esker's end includes any repairs.
    CutOver { kafka_end: i64, esker_end: i64 },
    /// A batch is about to be produced to Kafka.
    Batch { kafka_offsets: Range<i64>, anchors: Vec<Anchor> },
    /// A cut-over back to Kafka has succeeded.
    Returned { esker_end: i64 },
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    topic: String,
    ids: TopicIds,
    partition: i32,
    fact: Fact,
}

impl Entry {
    pub fn new(topic: &Topic, partition: i32, fact: Fact) -> Entry {
        Entry { topic: topic.name.clone(), ids: topic.ids, partition, fact }
    }

    /// Compaction keeps every entry that has anchors, and the latest of each other kind.
    fn to_record(&self) -> Result<Record> {
        let kind = match &self.fact {
            Fact::CutOver { .. } => "cut-over".to_owned(),
            Fact::Batch { anchors, .. } if anchors.is_empty() => "batch".to_owned(),
            Fact::Batch { kafka_offsets, .. } => format!("{kafka_offsets:?}"),
            Fact::Returned { .. } => "returned".to_owned(),
        };
        let key = format!("{:x}/{:x}/{}/{kind}", self.ids.esker, self.ids.kafka, self.partition);
        Ok(Record {
            timestamp_ms: jiff::Timestamp::now().as_millisecond(),
            key: Some(key.into()),
            value: Some(serde_json::to_vec(self)?.into()),
            headers: Vec::new(),
        })
    }
}

/// What the entries say of one partition. One that was never cut over starts at 0 on both sides.
#[derive(Default)]
pub struct History {
    /// From Esker, as the source, to Kafka.
    pub map: OffsetMap,
    /// The way back has produced nothing to Kafka from this offset on.
    pub planned_end: i64,
    pub returned_at: Option<i64>,
}

pub struct Journal {
    esker: Client,
    histories: RefCell<BTreeMap<(TopicIds, i32), History>>,
}

impl Journal {
    pub async fn read(esker: &Client) -> Result<Journal> {
        let journal = Journal { esker: esker.clone(), histories: RefCell::default() };
        if journal.exists().await? {
            journal.replay().await.with_context(|| format!("topic {TOPIC}"))?;
        }
        Ok(journal)
    }

    /// Must come before the first append.
    pub async fn create(&self) -> Result<()> {
        if self.exists().await? {
            return Ok(());
        }
        let settings = SETTINGS.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let new = NewTopic { partitions: Some(1), replicas: None, settings };
        match self.esker.create_topic(TOPIC, &new).await {
            Err(error) if error.code() != Some(TopicAlreadyExists) => {
                Err(error).with_context(|| format!("topic {TOPIC}"))
            }
            _ => Ok(()),
        }
    }

    pub async fn append(&self, entries: Vec<Entry>) -> Result<()> {
        let records = entries.iter().map(Entry::to_record).collect::<Result<Vec<_>>>()?;
        for indexes in batches::split(&records, BATCH_BYTES_MAX) {
            let appended = self.esker.append(TOPIC, 0, batches::build(&records[indexes]).finish());
            appended.await.with_context(|| format!("topic {TOPIC}"))?;
        }
        entries.into_iter().for_each(|entry| self.apply(entry));
        Ok(())
    }

    /// The result must be dropped before the next `await`.
    pub fn history(&self, ids: TopicIds, partition: i32) -> RefMut<'_, History> {
        RefMut::map(self.histories.borrow_mut(), |all| all.entry((ids, partition)).or_default())
    }

    async fn exists(&self) -> Result<bool> {
        Ok(self.esker.metadata(None).await?.topics.iter().any(|topic| topic.name == TOPIC))
    }

    async fn replay(&self) -> Result<()> {
        let end = self.esker.offset(TOPIC, 0, OffsetQuery::End).await?;
        let start = self.esker.offset(TOPIC, 0, OffsetQuery::Earliest).await?;
        let mut reader = Reader::new(&self.esker, TOPIC, 0, start..end);
        while let Some((offset, record)) = reader.next().await? {
            let entry = serde_json::from_slice(&record.value.unwrap_or_default());
            self.apply(entry.with_context(|| format!("offset {offset} is not the mirror's"))?);
        }
        Ok(())
    }

    fn apply(&self, entry: Entry) {
        let mut history = self.history(entry.ids, entry.partition);
        match entry.fact {
            Fact::CutOver { kafka_end, esker_end } => {
                history.map.origin =
                    Anchor { target: kafka_end, source: esker_end, is_repair: false };
            }
            Fact::Batch { kafka_offsets, anchors } => {
                history.planned_end = history.planned_end.max(kafka_offsets.end);
                history.map.insert(kafka_offsets, &anchors);
            }
            Fact::Returned { esker_end } => history.returned_at = Some(esker_end),
        }
    }
}
