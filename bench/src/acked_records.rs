//! Writes unique records, and checks that every acknowledged record is at its offset.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use bytes::Bytes;
use esker_client::{Consumer, Offsets};
use esker_history::{PartitionHistory, Write};
use esker_segment::batch::Builder;
use esker_tests::WAIT_LIMIT;
use futures::future::join_all;

use crate::machine::now_ms;
use crate::topic::Topic;

const RETRY_PAUSE: Duration = Duration::from_millis(25);
const ACKS_ALL: i16 = -1;

/// The value of a record, which no other record has.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Value(Bytes);

impl Write for Value {
    /// The writer is not idempotent, so Kafka promises it no order.
    fn has_same_producer(&self, _: &Value) -> bool {
        false
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.0)
    }
}

#[derive(Clone, Default)]
pub struct AckedRecords {
    partitions: BTreeMap<i32, PartitionHistory<Value>>,
    rounds: u64,
}

impl AckedRecords {
    /// Writes a record to every partition, which also starts each partition's followers.
    pub async fn open(topic: &Topic) -> AckedRecords {
        let mut acked = AckedRecords::default();
        acked.write(topic, &topic.partitions).await;
        acked
    }

    /// Returns once each of `partitions` has acknowledged a record. Like a stock producer, it asks
    /// for metadata once for all the writes that failed.
    pub async fn write(&mut self, topic: &Topic, partitions: &[i32]) {
        let Topic { name, client, .. } = topic;
        self.rounds += 1;
        let (began, round) = (Instant::now(), self.rounds);
        let mut pending: BTreeSet<_> = partitions.iter().copied().collect();
        loop {
            let attempts = pending.iter().map(|&partition| async move {
                let value = Bytes::from(format!("record {round} of partition {partition}"));
                let mut batch = Builder::new();
                batch.push(now_ms(), None, Some(&value), &[]);
                let answer = async {
                    let leader = client.leader(name, partition).await?;
                    leader.produce(name, partition, ACKS_ALL, batch.finish()).await?.await
                };
                (partition, answer.await, value)
            });
            for (partition, answer, value) in join_all(attempts).await {
                match answer {
                    Err(error) if error.is_retriable() && began.elapsed() < WAIT_LIMIT => {}
                    answer => {
                        let offset = topic.expect(&format!("write to {partition} of"), answer);
                        self.observe(topic, partition, offset, value);
                        pending.remove(&partition);
                    }
                }
            }
            if pending.is_empty() {
                return;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
            topic.describe().await;
        }
    }

    /// Reads back what `partitions` acknowledged.
    pub async fn check(&self, topic: &Topic, partitions: &[i32]) {
        let (mut history, mut unseen) = (self.clone(), BTreeSet::new());
        for (&partition, acked) in self.partitions.iter().filter(|it| partitions.contains(it.0)) {
            unseen.extend(acked.writes().map(|(_, offsets)| (partition, offsets.start)));
        }
        let mut firsts = Offsets::new();
        for &(partition, offset) in &unseen {
            firsts.entry(partition).or_insert(offset);
        }
        let mut consumer = Consumer::new(&topic.client, &topic.name, firsts);
        let (began, name) = (Instant::now(), &topic.name);
        while let Some(place) = unseen.first() {
            assert!(
                began.elapsed() < WAIT_LIMIT,
                "{name} never gave (partition, offset) {place:?}"
            );
            for fetched in topic.expect("read", consumer.poll().await) {
                let partition = fetched.partition;
                for (offset, record) in topic.expect("decode", fetched.records()) {
                    if unseen.remove(&(partition, offset)) {
                        history.observe(topic, partition, offset, record.value.unwrap_or_default());
                    }
                }
                match unseen.range((partition, 0)..(partition + 1, 0)).next() {
                    Some(&(_, offset)) => consumer.seek(partition, offset),
                    None => consumer.unassign(partition),
                }
            }
        }
    }

    fn observe(&mut self, topic: &Topic, partition: i32, offset: i64, value: Bytes) {
        let history = self.partitions.entry(partition).or_default();
        if let Err(violation) = history.observe(Value(value), offset..offset + 1) {
            panic!("{}-{partition}: {violation}", topic.name);
        }
    }
}
