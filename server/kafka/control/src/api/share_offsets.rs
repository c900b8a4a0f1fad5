//! DescribeShareGroupOffsets, AlterShareGroupOffsets and DeleteShareGroupOffsets. Any node serves them.

use std::collections::{BTreeMap, BTreeSet};

use esker_cluster::TopicRef;
use esker_coordination::queues::requests::ask_once;
use esker_coordination::queues::{request_ids, status};
use esker_coordinator::queues::{QueueOperation, Source, When};
use esker_protocol::drop_repeats;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_share_group_offsets_response::*;
use kafka_protocol::messages::delete_share_group_offsets_response::*;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::describe_share_group_offsets_response::*;
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest, DescribeShareGroupOffsetsRequest,
};

use crate::api::share::code;
use crate::broker::Broker;
use crate::responses::text;
use crate::session::Caller;

pub async fn describe(
    broker: &Broker,
    _: &Caller,
    request: DescribeShareGroupOffsetsRequest,
) -> DescribeShareGroupOffsetsResponse {
    let (mut groups, mut seen) = (Vec::new(), BTreeSet::new());
    for asked in request.groups.iter().filter(|it| seen.insert(&it.group_id)) {
        let group =
            DescribeShareGroupOffsetsResponseGroup::default().with_group_id(asked.group_id.clone());
        groups.push(match positions(broker, asked).await {
            Ok(topics) => group.with_topics(topics),
            Err(error) => group.with_error_code(error.code()),
        });
    }
    DescribeShareGroupOffsetsResponse::default().with_groups(groups)
}

async fn positions(
    broker: &Broker,
    asked: &DescribeShareGroupOffsetsRequestGroup,
) -> Result<Vec<DescribeShareGroupOffsetsResponseTopic>, ResponseError> {
    let reports = match status::report(&broker.coordinators, &asked.group_id).await {
        Err(ResponseError::GroupIdNotFound) => BTreeMap::new(),
        report => report?.partitions,
    };
    let (catalog, mut topics) = (broker.cluster.catalog(), BTreeMap::<&str, BTreeSet<i32>>::new());
    for topic in asked.topics.iter().flatten() {
        topics.entry(&topic.topic_name).or_default().extend(&topic.partitions);
    }
    for id in reports.keys().filter(|_| asked.topics.is_none()) {
        catalog
            .topics
            .by_id(id.topic)
            .map(|topic| topics.entry(&topic.name).or_default().insert(id.index));
    }
    let topics = topics.into_iter().map(|(name, indexes)| {
        let topic = catalog.topics.by_name(name).map(|topic| topic.id).unwrap_or_default();
        let partitions = indexes.into_iter().map(|index| {
            let start =
                reports.get(&PartitionId { topic, index }).map_or(-1, |report| report.start);
            DescribeShareGroupOffsetsResponsePartition::default()
                .with_partition_index(index)
                .with_start_offset(start)
        });
        let answer = DescribeShareGroupOffsetsResponseTopic::default().with_topic_name(text(name));
        answer.with_topic_id(topic.0).with_partitions(partitions.collect())
    });
    Ok(topics.collect())
}

pub async fn alter(
    broker: &Broker,
    _: &Caller,
    mut request: AlterShareGroupOffsetsRequest,
) -> AlterShareGroupOffsetsResponse {
    drop_repeats(&mut request.topics);
    let (catalog, mut offsets) = (broker.cluster.catalog(), Vec::new());
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            let id = broker.cluster.partition_id(
                &catalog,
                TopicRef::Name(&topic.topic_name),
                it.partition_index,
            );
            let answer = AlterShareGroupOffsetsResponsePartition::default()
                .with_partition_index(it.partition_index);
            answer.with_error_code(code(id.map(|id| offsets.push((id, it.start_offset)))))
        });
        AlterShareGroupOffsetsResponseTopic::default()
            .with_topic_name(topic.topic_name.clone())
            .with_topic_id(
                catalog.topics.by_name(&topic.topic_name).map(|it| it.id.0).unwrap_or_default(),
            )
            .with_partitions(partitions.collect())
    });
    let (topics, response) = (topics.collect(), AlterShareGroupOffsetsResponse::default());
    let (once, seek) = (
        request_ids::new_request(&broker.cluster, Source::Operator),
        QueueOperation::Seek { offsets, when: When::Vacant },
    );
    match ask_once(&broker.coordinators, &request.group_id, once, seek).await {
        Ok(_) => response.with_responses(topics),
        Err(error) => response.with_error_code(error.code()),
    }
}

pub async fn delete(
    broker: &Broker,
    _: &Caller,
    request: DeleteShareGroupOffsetsRequest,
) -> DeleteShareGroupOffsetsResponse {
    let catalog = broker.cluster.catalog();
    let found = request.topics.iter().map(|it| {
        (
            &it.topic_name,
            broker.cluster.topic(&catalog, TopicRef::Name(&it.topic_name)).map(|it| it.id),
        )
    });
    let ids = found.clone().flat_map(|(_, id)| id).collect();
    let topics = found.map(|(name, id)| {
        let answer = DeleteShareGroupOffsetsResponseTopic::default().with_topic_name(name.clone());
        answer.with_topic_id(id.unwrap_or_default().0).with_error_code(code(id.map(drop)))
    });
    let (topics, response) = (topics.collect(), DeleteShareGroupOffsetsResponse::default());
    let once = request_ids::new_request(&broker.cluster, Source::Operator);
    match ask_once(&broker.coordinators, &request.group_id, once, QueueOperation::Forget(ids)).await
    {
        Ok(_) => response.with_responses(topics),
        Err(error) => response.with_error_code(error.code()),
    }
}
