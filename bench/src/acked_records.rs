//! Writes unique records, and checks that every acknowledged record is at its offset.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use esker_client::{Consumer, Offsets};
use esker_segment::batch::Builder;
use esker_tests::PATIENCE;
use futures::future::join_all;

use crate::machine::now_ms;
use crate::topic::Topic;

const RETRY_PAUSE: Duration = Duration::from_millis(25);
const ACKS_ALL: i16 = -1;

/// Values, by partition and offset.
#[derive(Default)]
pub struct AckedRecords(BTreeMap<(i32, i64), Bytes>);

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
        let (began, turn) = (Instant::now(), self.0.len());
        let mut pending: BTreeSet<_> = partitions.iter().copied().collect();
        loop {
            let attempts = pending.iter().map(|&partition| async move {
                let value = Bytes::from(format!("record {turn} of partition {partition}"));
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
                    Err(error) if error.is_retriable() && began.elapsed() < PATIENCE => {}
                    answer => {
                        let offset = topic.expect(&format!("write to {partition} of"), answer);
                        let earlier = self.0.insert((partition, offset), value);
                        assert!(earlier.is_none(), "{name}-{partition} gave out {offset} twice");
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
        let mut unseen = self.0.clone();
        unseen.retain(|(partition, _), _| partitions.contains(partition));
        let mut firsts = Offsets::new();
        for &(partition, offset) in unseen.keys() {
            firsts.entry(partition).or_insert(offset);
        }
        let mut consumer = Consumer::new(&topic.client, &topic.name, firsts);
        let (began, name) = (Instant::now(), &topic.name);
        while let Some(place) = unseen.keys().next() {
            assert!(began.elapsed() < PATIENCE, "{name} never gave (partition, offset) {place:?}");
            for fetched in topic.expect("read", consumer.poll().await) {
                let partition = fetched.partition;
                for (offset, record) in topic.expect("decode", fetched.records()) {
                    if let Some(value) = unseen.remove(&(partition, offset)) {
                        assert_eq!(record.value, Some(value), "{name}-{partition} at {offset}");
                    }
                }
                match unseen.range((partition, 0)..(partition + 1, 0)).next() {
                    Some((&(_, offset), _)) => consumer.seek(partition, offset),
                    None => consumer.unassign(partition),
                }
            }
        }
    }
}
