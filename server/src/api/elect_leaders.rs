//! ElectLeaders. Leaders return to their preferred node by themselves, and this only hurries them.
//! There is no unclean election.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_replication::GroupId;
use esker_segment::NodeId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};
use tokio::time::{Instant, timeout_at};

use super::topics::Named;
use super::{Caller, text};
use crate::cluster::Call;
use crate::node::Node;

const PREFERRED: i8 = 0;
const WAIT_MAX: Duration = Duration::from_secs(10);

pub async fn handle(
    node: &Arc<Node>,
    _: &Caller,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    let catalog = node.catalog();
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
    let mut by_leader = BTreeMap::<NodeId, Vec<GroupId>>::new();
    let mut plan = |name, index| {
        let id = node.partition_id(&catalog, Named::Name(name), index)?;
        let placement = catalog.placement(esker_coordinator::catalog::Unit::Partition(id));
        let preferred = placement.and_then(|it| it.destination().first().copied());
        match (request.election_type, node.leader(id), preferred) {
            (PREFERRED, Some(leader), Some(preferred)) if leader.node == preferred => {
                Err(ResponseError::ElectionNotNeeded)
            }
            (PREFERRED, Some(leader), Some(preferred)) if leader.in_sync.contains(&preferred) => {
                by_leader.entry(leader.node).or_default().push(GroupId::Partition(id));
                Ok((GroupId::Partition(id), preferred))
            }
            (PREFERRED, ..) => Err(ResponseError::PreferredLeaderNotAvailable),
            (_, Some(_), _) => Err(ResponseError::ElectionNotNeeded),
            _ => Err(ResponseError::EligibleLeadersNotAvailable),
        }
    };
    let plans: Vec<(_, Vec<_>)> = (asked.into_iter())
        .map(|(name, indexes)| {
            (name, indexes.into_iter().map(|index| (index, plan(name, index))).collect())
        })
        .collect();
    for (leader, groups) in by_leader {
        node.ask::<()>(leader, Call::Hurry(groups)).await.ok();
    }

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
                        node.mesh.wait_for_leader(group, |it| it.node == preferred),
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
