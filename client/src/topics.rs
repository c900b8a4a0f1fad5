//! Kafka's admin calls on topics and their offsets.

use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteRecordsRequest, DeleteTopicsRequest,
    ListOffsetsRequest,
};

use crate::connection::BROKER_TIMEOUT_MS;
use crate::error::only;
use crate::{Client, Error, Offsets, Result, Topic, check, text};

const PARTITIONS_AT_ONCE_MAX: usize = 64;

/// `None` leaves the choice to the broker.
#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    pub partitions: Option<i32>,
    pub replicas: Option<i16>,
    pub settings: Vec<(String, String)>,
}

/// A question for ListOffsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    Earliest,
    /// Where the oldest open transaction begins, or else the log's end.
    Latest,
    /// The log's end, whatever is open.
    End,
    EarliestLocal,
    /// The first record at or after this many milliseconds since 1970, or else the log's end.
    Time(i64),
}

impl Client {
    /// Returns once every partition's leader serves it.
    pub async fn create_topic(&self, name: &str, new: &NewTopic) -> Result<Topic> {
        let settings = new.settings.iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(text(name))
            .with_num_partitions(new.partitions.unwrap_or(-1))
            .with_replication_factor(new.replicas.unwrap_or(-1))
            .with_configs(settings.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(BROKER_TIMEOUT_MS);
        self.change(ResponseError::TopicAlreadyExists, || async {
            let answer = only(self.any_broker().await?.call(&request).await?.topics)?;
            check(answer.error_code, answer.error_message.as_ref())
        })
        .await?;
        self.await_partitions(name, 1).await
    }

    /// Raises the number of partitions to `count`.
    pub async fn grow_topic(&self, name: &str, count: i32) -> Result<Topic> {
        let topic = CreatePartitionsTopic::default()
            .with_name(text(name))
            .with_count(count)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(BROKER_TIMEOUT_MS);
        self.change(ResponseError::InvalidPartitions, || async {
            let answer = only(self.any_broker().await?.call(&request).await?.results)?;
            check(answer.error_code, answer.error_message.as_ref()).map_err(naming_topic(name))
        })
        .await?;
        self.await_partitions(name, count).await
    }

    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![text(name)])
            .with_timeout_ms(BROKER_TIMEOUT_MS);
        let deleted = self.change(ResponseError::UnknownTopicOrPartition, || async {
            let answer = only(self.any_broker().await?.call(&request).await?.responses)?;
            check(answer.error_code, answer.error_message.as_ref())
        });
        deleted.await.map_err(naming_topic(name))
    }

    /// Deletes the records below `offset`, and gives the partition's new start.
    pub async fn truncate(&self, topic: &str, partition: i32, offset: i64) -> Result<i64> {
        let cut =
            DeleteRecordsPartition::default().with_partition_index(partition).with_offset(offset);
        let cut = DeleteRecordsTopic::default().with_name(text(topic)).with_partitions(vec![cut]);
        let request = DeleteRecordsRequest::default()
            .with_topics(vec![cut])
            .with_timeout_ms(BROKER_TIMEOUT_MS);
        self.retry(|| async {
            let response = self.leader(topic, partition).await?.call(&request).await?;
            let answer = only(only(response.topics)?.partitions)?;
            check(answer.error_code, None).map(|()| answer.low_watermark)
        })
        .await
    }

    pub async fn offset(&self, topic: &str, partition: i32, query: OffsetQuery) -> Result<i64> {
        let list =
            |timestamp| self.list_offset(topic, partition, timestamp, query != OffsetQuery::End);
        match query {
            OffsetQuery::Latest | OffsetQuery::End => list(-1).await,
            OffsetQuery::Earliest => list(-2).await,
            OffsetQuery::EarliestLocal => list(-4).await,
            OffsetQuery::Time(time_ms) => {
                // The end comes first, or a record that arrived between the two would be skipped.
                let end = list(-1).await?;
                Ok(Some(list(time_ms.max(0)).await?).filter(|&found| found >= 0).unwrap_or(end))
            }
        }
    }

    pub async fn offsets(
        &self,
        topic: &str,
        partitions: &[i32],
        query: OffsetQuery,
    ) -> Result<Offsets> {
        stream::iter(partitions.to_vec())
            .map(|index| async move { Ok((index, self.offset(topic, index, query).await?)) })
            .buffer_unordered(PARTITIONS_AT_ONCE_MAX)
            .try_collect()
            .await
    }

    async fn list_offset(
        &self,
        topic: &str,
        partition: i32,
        timestamp: i64,
        only_stable: bool,
    ) -> Result<i64> {
        let query = ListOffsetsPartition::default()
            .with_partition_index(partition)
            .with_timestamp(timestamp);
        let query = ListOffsetsTopic::default().with_name(text(topic)).with_partitions(vec![query]);
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_isolation_level(only_stable.into())
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_topics(vec![query]);
        self.retry(|| async {
            let response = self.leader(topic, partition).await?.call(&request).await?;
            let answer = only(only(response.topics)?.partitions)?;
            check(answer.error_code, None).map(|()| answer.offset)
        })
        .await
    }

    pub(crate) async fn retry_on_topic<T, F>(
        &self,
        name: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.retry(|| async { attempt().await.map_err(naming_topic(name)) }).await
    }

    async fn await_partitions(&self, name: &str, count: i32) -> Result<Topic> {
        let known = || async {
            match self.topic(name).await {
                Ok(topic) if topic.partition(count - 1).is_ok() => Ok(topic),
                Ok(_) | Err(Error::UnknownTopic(_)) => {
                    Err(ResponseError::LeaderNotAvailable.into())
                }
                Err(error) => Err(error),
            }
        };
        let topic = self.retry(known).await?;
        self.offsets(name, &topic.indexes(), OffsetQuery::Latest).await?;
        self.topic(name).await
    }
}

/// In an admin call "unknown topic" is an answer, not a sign of stale metadata.
fn naming_topic(topic: &str) -> impl Fn(Error) -> Error {
    |error| match error.code() {
        Some(ResponseError::UnknownTopicOrPartition) => Error::UnknownTopic(topic.to_owned()),
        _ => error,
    }
}
