//! The APIs that read and write partitions.

use std::time::Duration;

use esker_access::Operation::{ClusterAction, Delete, Describe, Read, Write};
use esker_access::{CLUSTER, ResourceType};
use esker_cluster::TopicRef;
use esker_partition::Records;
use esker_protocol::fetch;
use esker_segment::batch::Header;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::*;
use kafka_protocol::messages::list_offsets_response::*;
use kafka_protocol::messages::offset_for_leader_epoch_response::*;
use kafka_protocol::messages::produce_response::*;
use kafka_protocol::messages::{
    DeleteRecordsRequest, DescribeProducersRequest, FetchRequest, ListOffsetsRequest,
    OffsetForLeaderEpochRequest, ProduceRequest, describe_producers_response as producers,
};

use crate::guard::{Authorization, Check, Guarded, amend, append, withhold};

impl Guarded for ProduceRequest {
    fn guard(&mut self, check: &Check) -> Authorization<ProduceResponse> {
        let batches = self.topic_data.iter().flat_map(|it| &it.partition_data);
        let mut headers = batches.filter_map(|it| Header::parse(it.records.as_ref()?).ok());
        let transaction = match &self.transactional_id {
            _ if !headers.any(|header| header.is_transactional()) => Ok(()),
            Some(id) => check.transaction(Write, id),
            None => Err(ResponseError::TransactionalIdAuthorizationFailed),
        };
        let refused = withhold(
            &mut self.topic_data,
            |it| {
                let named = TopicRef::either(check.version >= 13, it.topic_id, &it.name);
                transaction
                    .and_then(|()| check.by_name_or_id(named, |name| check.topic(Write, name)))
            },
            |topic, code| {
                let partitions = topic.partition_data.iter().map(|it| {
                    let answer = PartitionProduceResponse::default().with_index(it.index);
                    answer.with_base_offset(-1).with_error_code(code)
                });
                TopicProduceResponse::default()
                    .with_name(topic.name.clone())
                    .with_topic_id(topic.topic_id)
                    .with_partition_responses(partitions.collect())
            },
        );
        append(refused, |answer| &mut answer.responses)
    }
}

impl Guarded<fetch::Response<Records>> for FetchRequest {
    fn guard(&mut self, check: &Check) -> Authorization<fetch::Response<Records>> {
        let wait = Duration::from_millis(self.max_wait_ms.max(0) as u64);
        self.max_wait_ms = check.limit_wait(wait).as_millis() as i32;
        let refused = withhold(
            &mut self.topics,
            |it| {
                let named = TopicRef::either(check.version >= 13, it.topic_id, &it.topic);
                check.by_name_or_id(named, |name| check.topic(Read, name))
            },
            |topic, code| {
                let refused =
                    topic.partitions.iter().map(|it| fetch::Partition::refused(it.partition, code));
                let (name, id) = (topic.topic.clone(), topic.topic_id);
                fetch::Topic { name, id, partitions: refused.collect() }
            },
        );
        let (authorizer, is_by_id) = (check.authorizer.clone(), check.version >= 13);
        amend(move |answer: &mut fetch::Response<Records>| {
            // A right may have been revoked while the fetch waited.
            if let Some(authorizer) = authorizer.changed() {
                for topic in &mut answer.topics {
                    let named = TopicRef::either(is_by_id, topic.id, &topic.name);
                    if let Err(error) =
                        authorizer.by_name_or_id(named, |name| authorizer.topic(Read, name))
                    {
                        for partition in &mut topic.partitions {
                            *partition = fetch::Partition::refused(partition.index, error.code());
                        }
                    }
                }
            }
            answer.topics.extend(refused);
        })
    }
}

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
