//! The permissions of Produce and Fetch. [`esker_kafka_control::guard`] says how a guard works.

use std::time::Duration;

use esker_access::Operation::{Read, Write};
use esker_cluster::TopicRef;
use esker_kafka_control::guard::{Amendment, Authorization, Check, append, withhold};
use esker_partition::Records;
use esker_protocol::fetch;
use esker_segment::batch::Header;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{FetchRequest, ProduceRequest, ProduceResponse};

pub fn produce(request: &mut ProduceRequest, check: &Check) -> Authorization<ProduceResponse> {
    let batches = request.topic_data.iter().flat_map(|it| &it.partition_data);
    let mut headers = batches.filter_map(|it| Header::parse(it.records.as_ref()?).ok());
    let transaction = match &request.transactional_id {
        _ if !headers.any(|header| header.is_transactional()) => Ok(()),
        Some(id) => check.transaction(Write, id),
        None => Err(ResponseError::TransactionalIdAuthorizationFailed),
    };
    let refused = withhold(
        &mut request.topic_data,
        |it| {
            let named = TopicRef::either(check.version >= 13, it.topic_id, &it.name);
            transaction.and_then(|()| check.by_name_or_id(named, |name| check.topic(Write, name)))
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

pub fn fetch(request: &mut FetchRequest, check: &Check) -> Amendment<fetch::Response<Records>> {
    let wait = Duration::from_millis(request.max_wait_ms.max(0) as u64);
    request.max_wait_ms = check.limit_wait(wait).as_millis() as i32;
    let refused = withhold(
        &mut request.topics,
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
    Some(Box::new(move |answer: &mut fetch::Response<Records>| {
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
    }))
}
