//! Passes OffsetFetch on to a group's coordinator.
//!
//! librdkafka does not repeat an OffsetFetch that gets NOT_COORDINATOR. Its consumer would then not
//! read its partitions until the next rebalance.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_cluster::{LeaderCall, PeerCall};
use esker_coordination::Requester;
use esker_coordinator::Response;
use esker_protocol::{Request, encode_request};
use esker_security::Principal;
use esker_types::RaftGroup;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponse, OffsetFetchResponseGroup, OffsetFetchResponsePartition,
    OffsetFetchResponsePartitions, OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::broker::Broker;
use crate::responses::text;

/// Long enough for an election, and well below the clients' request timeouts.
const WAIT_MAX: Duration = Duration::from_secs(5);
/// The first version that lists groups.
pub const GROUPS_VERSION: i16 = 8;

/// A shard, and a Kafka request without its length prefix.
#[derive(Clone, Serialize, Deserialize)]
struct FetchOffsets(u16, Bytes);

impl PeerCall for FetchOffsets {
    const NAME: &str = "fetch-offsets";
    /// `None` if the node is not the coordinator.
    type Response = Option<Vec<Group>>;
}

impl LeaderCall for FetchOffsets {
    fn group(&self) -> RaftGroup {
        RaftGroup::Shard(self.0)
    }

    fn is_not_leader(response: &Self::Response) -> bool {
        response.is_none()
    }

    fn is_idempotent(&self) -> bool {
        true
    }
}

/// Kafka's own encoding of the response is not sent, because its decoder trusts array lengths.
#[derive(Serialize, Deserialize)]
struct Group {
    id: String,
    error_code: i16,
    topics: Vec<(String, Vec<Position>)>,
}

#[derive(Serialize, Deserialize)]
struct Position {
    partition: i32,
    offset: i64,
    leader_epoch: i32,
    metadata: String,
    error_code: i16,
}

pub fn register_calls(broker: &Arc<Broker>) {
    broker.cluster.peers.register(broker, |broker, FetchOffsets(shard, frame)| async move {
        let header = Request::parse(frame).ok()?;
        let request: OffsetFetchRequest = header.body(broker.config.request_elements_max).ok()?;
        // The node that took the request checks the client's permissions.
        let principal = Arc::new(Principal::node());
        let requester = Requester { version: header.version, client_id: "".into(), principal };
        let response = broker.coordinators.shard(shard)?.handle(requester, request.into()).await;
        let Response::OffsetFetch(response) = response else { return None };
        (!is_from_wrong_node(&response)).then(|| groups_of(&response, header.version))
    });
}

pub fn is_from_wrong_node(response: &OffsetFetchResponse) -> bool {
    let mut codes =
        response.groups.iter().map(|group| group.error_code).chain([response.error_code]);
    codes.any(|code| code == ResponseError::NotCoordinator.code())
}

/// The answer of the shard's leader, if one is found in time.
pub async fn ask_coordinator(
    broker: &Broker,
    shard: u16,
    request: &OffsetFetchRequest,
    version: i16,
) -> Option<OffsetFetchResponse> {
    let frame = encode_request(request, version, 0, "").ok()?.slice(size_of::<i32>()..);
    let calling = broker.cluster.call_leader(FetchOffsets(shard, frame), WAIT_MAX);
    response_of(timeout(WAIT_MAX, calling).await.ok()?.ok()??, version)
}

/// The response has twin types for the same fields, before and from version 8.
macro_rules! from_kafka {
    ($topics:expr) => {
        Vec::from_iter($topics.iter().map(|topic| {
            let positions = topic.partitions.iter().map(|it| Position {
                partition: it.partition_index,
                offset: it.committed_offset,
                leader_epoch: it.committed_leader_epoch,
                metadata: it.metadata.as_deref().unwrap_or_default().to_owned(),
                error_code: it.error_code,
            });
            (topic.name.to_string(), positions.collect())
        }))
    };
}

macro_rules! to_kafka {
    ($topics:expr, $topic:ty, $partition:ty) => {
        Vec::from_iter($topics.iter().map(|(name, positions)| {
            let partitions = positions.iter().map(|it| {
                <$partition>::default()
                    .with_partition_index(it.partition)
                    .with_committed_offset(it.offset)
                    .with_committed_leader_epoch(it.leader_epoch)
                    .with_metadata(Some(text(&it.metadata)))
                    .with_error_code(it.error_code)
            });
            <$topic>::default().with_name(text(name)).with_partitions(partitions.collect())
        }))
    };
}

fn groups_of(response: &OffsetFetchResponse, version: i16) -> Vec<Group> {
    if version < GROUPS_VERSION {
        let topics = from_kafka!(response.topics);
        return vec![Group { id: String::new(), error_code: response.error_code, topics }];
    }
    let groups = response.groups.iter().map(|group| Group {
        id: group.group_id.to_string(),
        error_code: group.error_code,
        topics: from_kafka!(group.topics),
    });
    groups.collect()
}

fn response_of(groups: Vec<Group>, version: i16) -> Option<OffsetFetchResponse> {
    let response = OffsetFetchResponse::default();
    if version < GROUPS_VERSION {
        let group = groups.first()?;
        let topics =
            to_kafka!(group.topics, OffsetFetchResponseTopic, OffsetFetchResponsePartition);
        return Some(response.with_error_code(group.error_code).with_topics(topics));
    }
    let groups = groups.iter().map(|group| {
        let topics =
            to_kafka!(group.topics, OffsetFetchResponseTopics, OffsetFetchResponsePartitions);
        OffsetFetchResponseGroup::default()
            .with_group_id(text(&group.id))
            .with_error_code(group.error_code)
            .with_topics(topics)
    });
    Some(response.with_groups(groups.collect()))
}
