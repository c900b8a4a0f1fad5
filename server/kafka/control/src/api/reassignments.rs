//! AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::BTreeSet;

use esker_cluster::{ApiError, TopicRef};
use esker_metadata::catalog::{Applied, Catalog, Command, Reassignment};
use esker_types::RaftGroup;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_request::ReassignablePartition;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};

use crate::api::create_topics::nodes;
use crate::api::metadata::{brokers, replicas};
use crate::broker::Broker;
use crate::responses::{error_fields, text};
use crate::session::Caller;

pub async fn alter(
    broker: &Broker,
    caller: &Caller,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let (catalog, may_resize) = (broker.cluster.catalog(), request.allow_replication_factor_change);
    let asked = request
        .topics
        .iter()
        .flat_map(|topic| topic.partitions.iter().map(|it| (topic.name.as_str(), it)));
    let checked: Vec<_> =
        asked.map(|(topic, asked)| check(broker, &catalog, topic, asked, may_resize)).collect();
    let applied = broker
        .security
        .change_catalog(
            &caller.principal,
            Command::Reassign(checked.iter().flatten().cloned().collect()),
            false,
        )
        .await;
    let (code, message) = error_fields(&applied);
    let mut response = AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(may_resize)
        .with_error_code(code)
        .with_error_message(message);
    let Ok(Applied::Reassigned(results)) = applied else { return response };
    let mut results = results.into_iter();
    let mut outcomes =
        checked.into_iter().map(|checked| checked.and_then(|_| Ok(results.next().transpose()?)));
    for topic in &request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(asked, outcome)| {
            let (code, message) = error_fields(&outcome);
            let answer = ReassignablePartitionResponse::default()
                .with_partition_index(asked.partition_index);
            answer.with_error_code(code).with_error_message(message)
        });
        let answer = ReassignableTopicResponse::default().with_name(topic.name.clone());
        response.responses.push(answer.with_partitions(partitions.collect()));
    }
    response
}

fn check(
    broker: &Broker,
    catalog: &Catalog,
    topic: &str,
    asked: &ReassignablePartition,
    may_resize: bool,
) -> Result<Reassignment, ApiError> {
    let unit = RaftGroup::Partition(broker.cluster.partition_id(
        catalog,
        TopicRef::Name(topic),
        asked.partition_index,
    )?);
    let (target, width) = (
        asked.replicas.as_deref().map(nodes),
        catalog.placement(unit).map(|it| it.destination().len()),
    );
    if !may_resize && target.as_ref().is_some_and(|target| Some(target.len()) != width) {
        return Err(ApiError::new(
            ResponseError::InvalidReplicationFactor,
            "This would change the replication factor.",
        ));
    }
    Ok(Reassignment { unit, target })
}

pub async fn list(
    broker: &Broker,
    _: &Caller,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let wanted: Option<BTreeSet<_>> = request.topics.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|it| it.partition_indexes.iter().map(|index| (it.name.as_str(), *index)))
            .collect()
    });
    let mut response = ListPartitionReassignmentsResponse::default().with_error_message(None);
    for topic in broker.cluster.catalog().topics.iter() {
        let moving = (0..).zip(&topic.partitions).filter_map(|(index, placement)| {
            // Clients do not see the move of a third voter.
            let target = placement.target.as_ref().filter(|it| **it != placement.replicas)?;
            let described = OngoingPartitionReassignment::default()
                .with_partition_index(index)
                .with_replicas(brokers(&replicas(placement)))
                .with_adding_replicas(brokers(
                    target.iter().filter(|id| !placement.replicas.contains(id)),
                ))
                .with_removing_replicas(brokers(
                    placement.replicas.iter().filter(|id| !target.contains(id)),
                ));
            wanted.as_ref().is_none_or(|it| it.contains(&(&topic.name, index))).then_some(described)
        });
        let described = OngoingTopicReassignment::default()
            .with_name(text(&topic.name))
            .with_partitions(moving.collect());
        response.topics.extend((!described.partitions.is_empty()).then_some(described));
    }
    response
}
