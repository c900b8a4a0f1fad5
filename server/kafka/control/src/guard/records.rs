//! The APIs that look into partitions, or truncate them.

use esker_access::Operation::{ClusterAction, Delete, Describe, Read};
use esker_access::{CLUSTER, ResourceType};
use kafka_protocol::messages::delete_records_response::*;
use kafka_protocol::messages::list_offsets_response::*;
use kafka_protocol::messages::offset_for_leader_epoch_response::*;
use kafka_protocol::messages::{
    DeleteRecordsRequest, DescribeProducersRequest, ListOffsetsRequest,
    OffsetForLeaderEpochRequest, describe_producers_response as producers,
};

use crate::guard::{Authorization, Check, Guarded, append, withhold};

impl Guarded for ListOffsetsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<ListOffsetsResponse> {
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Describe, &it.name),
            |topic, code| {
                let answer = ListOffsetsPartitionResponse::default().with_error_code(code);
                let partitions = topic
                    .partitions
                    .iter()
                    .map(|it| answer.clone().with_partition_index(it.partition_index));
                let answer = ListOffsetsTopicResponse::default().with_name(topic.name.clone());
                answer.with_partitions(partitions.collect())
            },
        );
        append(refused, |answer| &mut answer.topics)
    }
}

impl Guarded for OffsetForLeaderEpochRequest {
    fn guard(&mut self, check: &Check) -> Authorization<OffsetForLeaderEpochResponse> {
        if check.allows(ClusterAction, ResourceType::Cluster, CLUSTER) {
            return Ok(None);
        }
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Describe, &it.topic),
            |topic, code| {
                let answer = EpochEndOffset::default().with_error_code(code);
                let partitions =
                    topic.partitions.iter().map(|it| answer.clone().with_partition(it.partition));
                let answer = OffsetForLeaderTopicResult::default().with_topic(topic.topic.clone());
                answer.with_partitions(partitions.collect())
            },
        );
        append(refused, |answer| &mut answer.topics)
    }
}

impl Guarded for DeleteRecordsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<DeleteRecordsResponse> {
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Delete, &it.name),
            |topic, code| {
                let answer = DeleteRecordsPartitionResult::default()
                    .with_low_watermark(-1)
                    .with_error_code(code);
                let partitions = topic
                    .partitions
                    .iter()
                    .map(|it| answer.clone().with_partition_index(it.partition_index));
                let answer = DeleteRecordsTopicResult::default().with_name(topic.name.clone());
                answer.with_partitions(partitions.collect())
            },
        );
        append(refused, |answer| &mut answer.topics)
    }
}

impl Guarded for DescribeProducersRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Read, &it.name),
            |topic, code| {
                let answer = producers::PartitionResponse::default().with_error_code(code);
                let partitions = topic
                    .partition_indexes
                    .iter()
                    .map(|it| answer.clone().with_partition_index(*it));
                let answer = producers::TopicResponse::default().with_name(topic.name.clone());
                answer.with_partitions(partitions.collect())
            },
        );
        append(refused, |answer| &mut answer.topics)
    }
}
