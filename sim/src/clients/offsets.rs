//! Questions about offsets: the log's two ends, times and epochs.

use esker_client::text;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{ListOffsetsRequest, OffsetForLeaderEpochRequest};

use super::{Client, retry};
use crate::checker::OffsetQuery;
use crate::rng;
use crate::timeline::{EPOCH_MS, now};
use crate::trace::note;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const LARGEST_TIMESTAMP: i64 = -3;
pub(super) const EARLIEST_LOCAL: i64 = -4;

impl Client {
    pub async fn inquire(mut self) {
        while self.rest(3).await {
            let answered = match rng::in_range(0..=3) {
                0 => self.latest().await.map(drop),
                1 => self.end_of_epoch().await,
                _ => self.seek().await,
            };
            if answered.is_none() {
                self.back_off().await;
            }
        }
    }

    pub async fn latest(&mut self) -> Option<i64> {
        let before = self.log().known;
        let answer = self.list_offset(LATEST).await?;
        self.log().latest(before, answer.offset, answer.leader_epoch);
        Some(answer.offset)
    }

    pub async fn earliest(&mut self) -> Option<i64> {
        let before = self.log().known;
        let start = self.list_offset(EARLIEST).await?.offset;
        self.log().earliest(before, start);
        Some(start)
    }

    pub async fn seek(&mut self) -> Option<()> {
        let time = rng::chance(80).then(|| EPOCH_MS + rng::in_range(0..=now()) as i64);
        let before = self.log().known;
        let answer = self.list_offset(time.unwrap_or(LARGEST_TIMESTAMP)).await?;
        let found = (answer.offset >= 0).then_some((answer.offset, answer.timestamp));
        assert!(
            found.is_none_or(|it| it.0 >= before.start),
            "a seek has found {found:?}, below the start"
        );
        let held = retry!(self.earliest())..before.end;
        self.log().answered(OffsetQuery::Seek { time, held, found });
        Some(())
    }

    async fn end_of_epoch(&mut self) -> Option<()> {
        self.dial_leader().await?;
        let ((topic, partition), before) = (self.partition(), self.log().known);
        let epoch = rng::in_range(0..=before.epoch as u64) as i32;
        let asked =
            OffsetForLeaderPartition::default().with_partition(partition).with_leader_epoch(epoch);
        let asked =
            OffsetForLeaderTopic::default().with_topic(text(&topic)).with_partitions(vec![asked]);
        let request = OffsetForLeaderEpochRequest::default()
            .with_replica_id((-1).into())
            .with_topics(vec![asked]);
        let answer = self.call(request).await?.topics.remove(0).partitions.remove(0);
        self.check("OffsetForLeaderEpoch", answer.error_code)?;
        self.log().answered(OffsetQuery::EndOfEpoch { epoch, before, end: answer.end_offset });
        Some(())
    }

    async fn list_offset(&mut self, timestamp: i64) -> Option<ListOffsetsPartitionResponse> {
        self.dial_leader().await?;
        let (topic, partition) = self.partition();
        self.list_offset_of(&topic, partition, timestamp).await
    }

    pub(super) async fn list_offset_of(
        &mut self,
        topic: &str,
        partition: i32,
        timestamp: i64,
    ) -> Option<ListOffsetsPartitionResponse> {
        let asked = ListOffsetsPartition::default()
            .with_partition_index(partition)
            .with_timestamp(timestamp);
        let asked = ListOffsetsTopic::default().with_name(text(topic)).with_partitions(vec![asked]);
        let request =
            ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![asked]);
        // The first version that has the query for the earliest local offset.
        let answer = self.call_at(8, request).await?.topics.remove(0).partitions.remove(0);
        self.check("ListOffsets", answer.error_code)?;
        note!("node {} finds {timestamp} in {topic}-{partition} at {}", self.peer(), answer.offset);
        Some(answer)
    }
}
