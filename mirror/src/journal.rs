//! What the way back can't learn from the two logs, kept as JSON in a compacted topic on Esker.
//!
//! An entry is stored before the write that it describes. It states a fact that any run would
//! state alike, so a late or repeated entry from a killed run does no harm.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use esker_client::{Client, NewTopic, OffsetQuery, Record};
use esker_metadata::topic_name::MIRROR_JOURNAL as TOPIC;
use kafka_protocol::ResponseError::TopicAlreadyExists;
use serde::{Deserialize, Serialize};

use crate::batches;
use crate::offset_map::{Anchor, OffsetMap};
use crate::reader::Reader;
use crate::topic::{Topic, TopicIds, has_override};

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
    /// The topic has been made again in a Kafka that has no topic ids. Earlier facts are void.
    Recreated,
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
            Fact::Recreated => "recreated".to_owned(),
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

impl History {
    /// Where Kafka's partition ended at the cut-over.
    pub fn kafka_end(&self) -> i64 {
        self.map.origin.target
    }

    /// Where Esker's partition ended at the cut-over, after any repairs.
    pub fn esker_end(&self) -> i64 {
        self.map.origin.source
    }
}

pub struct Journal {
    esker: Client,
    replayed_end: Cell<i64>,
    histories: RefCell<BTreeMap<(TopicIds, i32), History>>,
}

impl Journal {
    pub async fn read(esker: &Client) -> Result<Journal> {
        let journal = Journal {
            esker: esker.clone(),
            replayed_end: Cell::new(0),
            histories: RefCell::default(),
        };
        journal.catch_up().await?;
        Ok(journal)
    }

    /// Takes in the entries that other runs have added.
    pub async fn catch_up(&self) -> Result<()> {
        if self.exists().await? {
            self.replay().await.with_context(|| format!("topic {TOPIC}"))?;
        }
        Ok(())
    }

    /// Must come before the first append.
    pub async fn create(&self) -> Result<()> {
        if !self.exists().await? {
            let settings = SETTINGS.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
            let new = NewTopic { partitions: Some(1), replicas: None, settings };
            match self.esker.create_topic(TOPIC, &new).await {
                // A node that is catching up has not listed it.
                Err(error) if error.code() == Some(TopicAlreadyExists) => {}
                created => return created.map(drop).with_context(|| format!("topic {TOPIC}")),
            }
        }
        self.adopt().await.with_context(|| format!("topic {TOPIC}"))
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

    /// How far Kafka's partition can have come without writes from others, if any entry says.
    pub fn accounted_end(&self, ids: TopicIds, partition: i32) -> Option<i64> {
        let histories = self.histories.borrow();
        histories.get(&(ids, partition)).map(|it| it.kafka_end().max(it.planned_end))
    }

    /// Someone else may have created the topic, with other settings.
    async fn adopt(&self) -> Result<()> {
        let present = self.esker.settings(TOPIC).await?;
        if !SETTINGS.iter().all(|(name, value)| has_override(&present, name, value)) {
            let changes = SETTINGS.map(|(name, value)| (name.to_owned(), Some(value.to_owned())));
            self.esker.alter_settings(TOPIC, &changes).await?;
        }
        self.replay().await
    }

    async fn exists(&self) -> Result<bool> {
        Ok(self.esker.metadata(None).await?.topics.iter().any(|topic| topic.name == TOPIC))
    }

    async fn replay(&self) -> Result<()> {
        let end = self.esker.offset(TOPIC, 0, OffsetQuery::End).await?;
        let start = self.esker.offset(TOPIC, 0, OffsetQuery::Earliest).await?;
        let mut reader =
            Reader::new(&self.esker, TOPIC, 0, start.max(self.replayed_end.get())..end);
        while let Some((offset, record)) = reader.next().await? {
            let entry = serde_json::from_slice(&record.value.unwrap_or_default());
            self.apply(entry.with_context(|| format!("offset {offset} is not the mirror's"))?);
        }
        self.replayed_end.set(end);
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
            Fact::Recreated => *history = History::default(),
        }
    }
}
