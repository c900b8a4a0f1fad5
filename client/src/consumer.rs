//! Reads assigned partitions of one topic, with one fetch under way to each leader.

use std::collections::BTreeMap;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::time::{Instant, sleep_until};

use crate::{Client, Error, Fetched, Offsets, Result, Retries, check, text};

const WAIT_MS_MAX: i32 = 250;
const PARTITION_BYTES_MAX: i32 = 1 << 20;
const FETCH_BYTES_MAX: i32 = 32 << 20;

/// Reads only committed records: it waits at an open transaction, and leaves aborted ones out.
pub struct Consumer {
    client: Client,
    topic: String,
    partition_bytes_max: i32,
    positions: Offsets,
    /// The partitions whose last fetch failed, and when to try each again.
    failing: BTreeMap<i32, (Retries, Instant)>,
    /// What is being asked of each broker.
    asked: BTreeMap<i32, Offsets>,
    fetches: FuturesUnordered<BoxFuture<'static, (i32, Result<Vec<PartitionData>>)>>,
    rounds: usize,
}

impl Consumer {
    pub fn new(client: &Client, topic: &str, positions: Offsets) -> Consumer {
        Consumer {
            client: client.with_own_connections(),
            topic: topic.to_owned(),
            partition_bytes_max: PARTITION_BYTES_MAX,
            positions,
            failing: BTreeMap::new(),
            asked: BTreeMap::new(),
            fetches: FuturesUnordered::new(),
            rounds: 0,
        }
    }

    /// Goes on to another topic, over the same connections.
    pub fn turn_to(self, topic: &str, positions: Offsets) -> Consumer {
        let fresh = Consumer::new(&self.client, topic, positions);
        Consumer { client: self.client, ..fresh }
    }

    /// Sets how much one fetch takes from each partition.
    pub fn with_fetch_bytes(self, partition_bytes_max: i32) -> Consumer {
        Consumer { partition_bytes_max, ..self }
    }

    /// The next offset to read in each assigned partition.
    pub fn positions(&self) -> &Offsets {
        &self.positions
    }

    /// Moves in a partition, or starts reading it.
    pub fn seek(&mut self, partition: i32, offset: i64) {
        self.positions.insert(partition, offset);
    }

    pub fn unassign(&mut self, partition: i32) {
        self.positions.remove(&partition);
        self.failing.remove(&partition);
    }

    /// The next response from any leader. It is empty if that leader had no records for a while.
    /// Neither cancelling this call nor an error loses records.
    pub async fn poll(&mut self) -> Result<Vec<Fetched>> {
        self.start_fetches().await?;
        let Some((broker, answers)) = self.fetches.next().await else {
            let again = self.failing.values().map(|(_, again)| *again).min();
            sleep_until(again.unwrap_or_else(Instant::now)).await;
            return Ok(Vec::new());
        };
        let mut asked = self.asked.remove(&broker).unwrap_or_default();
        // The response to a fetch that was sent before a seek is ignored.
        asked.retain(|partition, offset| self.positions.get(partition) == Some(offset));
        let mut fetched = Vec::new();
        match answers {
            Ok(answers) => {
                for data in answers {
                    let partition = data.partition_index;
                    let Some(&from) = asked.get(&partition) else { continue };
                    match Fetched::new(from, data) {
                        Ok(batches) => fetched.push(batches),
                        Err(error) => self.failed(partition, error)?,
                    }
                }
            }
            Err(error) => asked.keys().try_for_each(|&index| self.failed(index, error.clone()))?,
        }
        for batches in &fetched {
            self.failing.remove(&batches.partition);
            self.positions.insert(batches.partition, batches.next);
        }
        fetched.retain(|batches| !batches.bytes.is_empty());
        Ok(fetched)
    }

    async fn start_fetches(&mut self) -> Result<()> {
        let mut wanted = BTreeMap::<i32, Offsets>::new();
        for (partition, offset) in self.positions.clone() {
            let is_backing_off =
                self.failing.get(&partition).is_some_and(|(_, at)| *at > Instant::now());
            if is_backing_off || self.asked.values().any(|asked| asked.contains_key(&partition)) {
                continue;
            }
            match self.client.leader_id(&self.topic, partition).await {
                Ok(leader) if self.asked.contains_key(&leader) => {}
                Ok(leader) => wanted.entry(leader).or_default().extend([(partition, offset)]),
                Err(error) => self.failed(partition, error)?,
            }
        }
        self.rounds += 1;
        for (leader, offsets) in wanted {
            let (client, request) = (self.client.clone(), self.request(&offsets));
            self.asked.insert(leader, offsets);
            let fetch = async move {
                let response = client.broker(leader).await?.call(&request).await?;
                check(response.error_code, None)?;
                Ok(response.responses.into_iter().flat_map(|topic| topic.partitions).collect())
            };
            self.fetches.push(Box::pin(async move { (leader, fetch.await) }));
        }
        Ok(())
    }

    fn request(&self, offsets: &Offsets) -> FetchRequest {
        let partitions = offsets.iter().map(|(&partition, &offset)| {
            FetchPartition::default()
                .with_partition(partition)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(self.partition_bytes_max)
        });
        // A broker serves the first partitions of a request first, so the order is rotated.
        let mut partitions: Vec<_> = partitions.collect();
        partitions.rotate_left(self.rounds % offsets.len());
        let topic = FetchTopic::default().with_topic(text(&self.topic)).with_partitions(partitions);
        FetchRequest::default()
            .with_max_wait_ms(WAIT_MS_MAX)
            .with_min_bytes(1)
            .with_isolation_level(1)
            .with_max_bytes(FETCH_BYTES_MAX.max(self.partition_bytes_max))
            .with_topics(vec![topic])
    }

    fn failed(&mut self, partition: i32, error: Error) -> Result<()> {
        let earlier = self.failing.remove(&partition);
        let mut retries = earlier.map_or_else(|| self.client.retries(), |(retries, _)| retries);
        let again = self.client.failed(&mut retries, error)?;
        self.failing.insert(partition, (retries, again));
        Ok(())
    }
}
