//! ElectLeaders. Leaders return to their preferred node by themselves, and this only hurries them.
//! There is no unclean election.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{HandOver, TopicRef};
use esker_metadata::catalog::Catalog;
use esker_types::{NodeId, PartitionId, RaftGroup};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};
use tokio::time::{Instant, timeout_at};

use crate::broker::Broker;
use crate::responses::text;
use crate::session::Caller;

const PREFERRED: i8 = 0;
const WAIT_MAX: Duration = Duration::from_secs(10);

pub async fn handle(
    broker: &Arc<Broker>,
    _: &Caller,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    let catalog = broker.cluster.catalog();
    let asked: Vec<(&str, Vec<i32>)> = match &request.topic_partitions {
        Some(topics) => {
            topics.iter().map(|it| (it.topic.as_str(), it.partitions.clone())).collect()
        }
        None => catalog
            .topics
            .iter()
            .map(|it| (it.name.as_str(), (0..it.partitions.len() as i32).collect()))
            .collect(),
    };
    let mut elections = Vec::new();
    let mut plan = |name, index| {
        let id = broker.cluster.partition_id(&catalog, TopicRef::Name(name), index)?;
        let preferred = plan_election(broker, &catalog, id, request.election_type)?;
        let group = RaftGroup::Partition(id);
        elections.push((group, group));
        Ok((group, preferred))
    };
    let plans: Vec<(_, Vec<_>)> = (asked.into_iter())
        .map(|(name, indexes)| {
            (name, indexes.into_iter().map(|index| (index, plan(name, index))).collect())
        })
        .collect();
    elections.sort_unstable();
    elections.dedup();
    broker.cluster.call_leaders(elections, WAIT_MAX, |groups| HandOver(groups.to_vec())).await;

    let (deadline, mut response) = (Instant::now() + WAIT_MAX, ElectLeadersResponse::default());
    for (name, plans) in plans {
        let mut topic = ReplicaElectionResult::default().with_topic(text(name));
        for (index, plan) in plans {
            let error = match plan {
                Err(ResponseError::ElectionNotNeeded) if request.topic_partitions.is_none() => {
                    continue;
                }
                Err(error) => Some(error),
                Ok((group, preferred)) => {
                    let elected = timeout_at(
                        deadline,
                        broker.cluster.transport.wait_for_leader(group, |it| it.node == preferred),
                    );
                    elected.await.err().map(|_| ResponseError::PreferredLeaderNotAvailable)
                }
            };
            let answer =
                PartitionResult::default().with_partition_id(index).with_error_message(None);
            topic
                .partition_result
                .push(answer.with_error_code(error.map_or(0, |error| error.code())));
        }
        response.replica_election_results.push(topic);
    }
    response
}

/// Returns the preferred replica, which the partition's leader should hand over to.
fn plan_election(
    broker: &Broker,
    catalog: &Catalog,
    id: PartitionId,
    election_type: i8,
) -> Result<NodeId, ResponseError> {
    let placement = catalog.placement(RaftGroup::Partition(id));
    let preferred = placement.and_then(|it| it.destination().first().copied());
    match (election_type, broker.cluster.leader(id), preferred) {
        (PREFERRED, Some(leader), Some(preferred)) if leader.node == preferred => {
            Err(ResponseError::ElectionNotNeeded)
        }
        (PREFERRED, Some(leader), Some(preferred)) if leader.in_sync.contains(&preferred) => {
            Ok(preferred)
        }
        (PREFERRED, ..) => Err(ResponseError::PreferredLeaderNotAvailable),
        (_, Some(_), _) => Err(ResponseError::ElectionNotNeeded),
        _ => Err(ResponseError::EligibleLeadersNotAvailable),
    }
}
