//! Writes and looks at single batches, for a caller that keeps its own sequence numbers.

use bytes::Bytes;
use esker_segment::batch::Header;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

use crate::error::only;
use crate::{Client, Fetched, Result, check, text};

pub(crate) const ACKS_ALL: i16 = -1;
/// Long enough for a broker to read from its remote tier.
const WAIT_MS_MAX: i32 = 10_000;

impl Client {
    /// Returns the batch's base offset. A retry can store a batch twice, unless the broker still
    /// remembers its producer. Kafka may forget a producer whose last timestamp is a day old.
    pub async fn append(&self, topic: &str, partition: i32, batch: Bytes) -> Result<i64> {
        self.retry(|| async {
            let leader = self.leader(topic, partition).await?;
            leader.produce(topic, partition, ACKS_ALL, batch.clone()).await?.await
        })
        .await
    }

    /// The header of the first batch that ends after `offset`, even if its transaction is open or
    /// aborted.
    pub async fn batch_header(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
    ) -> Result<Option<Header>> {
        let wanted = FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1);
        let wanted = FetchTopic::default().with_topic(text(topic)).with_partitions(vec![wanted]);
        let request = FetchRequest::default()
            .with_max_wait_ms(WAIT_MS_MAX)
            .with_min_bytes(1)
            .with_topics(vec![wanted]);
        self.retry(|| async {
            let response = self.leader(topic, partition).await?.call(&request).await?;
            check(response.error_code, None)?;
            let fetched = Fetched::new(offset, only(only(response.responses)?.partitions)?)?;
            Ok(fetched.batches().next().map(|(header, _)| header))
        })
        .await
    }
}
