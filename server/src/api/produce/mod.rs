//! Produce. Unlike Kafka, `acks=1` waits for a majority too.

mod admit;
mod intake;
mod starts;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_access::quota::Flow;
use esker_host::network::Chunk;
use esker_protocol::Responder;
use esker_segment::PartitionId;
use esker_segment::batch::Header;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::time::Instant;

use super::topics::Named;
use super::transactions::entry;
use super::{Caller, Session, encode, text};
use crate::node::Node;
use crate::partition::LEADER_WAIT;
use intake::{Context, TIMEOUT_MIN, conclude, propose};
use starts::{Lane, Start};

pub use admit::check;
pub use intake::{append, claim_room};
pub use starts::Starts;

/// Proposes the request's batches, in order. The answer waits for their commits.
pub async fn begin(
    node: Arc<Node>,
    Session { starts, pause, .. }: &mut Session,
    Caller { version, client_id, listener, visitor }: Caller,
    mut request: ProduceRequest,
) -> impl Future<Output = ProduceResponse> + use<> {
    let quota = visitor.quota(&node, Flow::Produce, &client_id);
    // A batch that alone holds its frame can be patched in place.
    drop(client_id);
    let (mut throttle_time_ms, over_quota) = quota.map_or((0, None), |quota| {
        let batches = request.topic_data.iter().flat_map(|topic| &topic.partition_data);
        let size_bytes = batches.flat_map(|it| &it.records).map(Bytes::len).sum();
        pause.charge(&node, quota, size_bytes)
    });
    let (acks, began) = (request.acks, Instant::now());
    let (catalog, leader_deadline) = (node.catalog(), began + LEADER_WAIT);
    // Taken, so that it does not keep the frame from being patched in place.
    let entries = match request.transactional_id.take() {
        Some(id) => Some(
            Box::pin(entry::enter(&node, &catalog, version, &id, &request, leader_deadline)).await,
        ),
        None => None,
    };
    let context = Context {
        node: &node,
        catalog,
        version,
        acks,
        leader_deadline,
        entries,
        takes_any_size: false,
    };
    let mut topics = Vec::with_capacity(request.topic_data.len());
    for topic in request.topic_data {
        let response = TopicProduceResponse::default()
            .with_name(text(&topic.name))
            .with_topic_id(topic.topic_id);
        drop(topic.name);
        let named = Named::either(version >= 13, topic.topic_id, &response.name);
        let mut batches = Vec::with_capacity(topic.partition_data.len());
        for data in topic.partition_data {
            let (index, records) = (data.index, data.records.unwrap_or_default());
            let sent = Header::parse(&records).ok();
            let is_one_batch = sent.is_some_and(|sent| sent.size_bytes == records.len());
            let sent = sent.filter(Header::has_producer);
            let lane = sent.map(|sent| Lane::new(sent.producer_id, named, index));
            let begun = lane.filter(|_| sent.is_some_and(|sent| sent.base_sequence == 0));
            let follows = lane.filter(|_| begun.is_none()).and_then(|lane| starts.get(lane));
            let id = node.partition_id(&context.catalog, named, index);
            let held = id.map_or(Ok(Duration::ZERO), |id| node.queues.holds.check(id.topic));
            let proposed = match over_quota.clone().map_or(held, Err) {
                Ok(delay) => {
                    if !delay.is_zero() {
                        throttle_time_ms = throttle_time_ms.max(pause.impose(&node, delay));
                    }
                    propose(&context, id, records, follows).await
                }
                Err(problem) => Err(problem),
            };
            match (begun, &proposed) {
                (Some(lane), Ok(it)) => starts.note(lane, Start::Proposed(it.tenure())),
                (Some(lane), Err(it)) if it.error.is_retriable() => {
                    starts.note(lane, Start::Refused)
                }
                _ => {}
            }
            batches.push((index, id.ok(), is_one_batch, begun, proposed));
        }
        topics.push((response, batches));
    }
    let deadline = began + Duration::from_millis(request.timeout_ms.max(0) as u64).max(TIMEOUT_MIN);
    let starts = starts.clone();
    async move {
        let mut response = ProduceResponse::default().with_throttle_time_ms(throttle_time_ms);
        for (mut topic, batches) in topics {
            for (index, id, is_one_batch, begun, proposed) in batches {
                let mut answer = conclude(proposed, deadline).await.with_index(index);
                let error = ResponseError::try_from_code(answer.error_code);
                if let Some(lane) = begun.filter(|_| !error.is_some_and(|it| it.is_retriable())) {
                    starts.settle(lane);
                }
                // Kafka tells the log start once it has looked inside the batch.
                let invalid = [ResponseError::InvalidRecord, ResponseError::InvalidTimestamp];
                if is_one_batch && invalid.iter().any(|it| it.code() == answer.error_code) {
                    let partition = id.and_then(|id| node.replicas.partition(id));
                    answer.log_start_offset =
                        partition.map_or(-1, |it| it.ledger.bounds().log_start.0);
                }
                if answer.error_code != 0 {
                    node.metrics.produce_errors.inc();
                    redirect(
                        &node,
                        &listener,
                        id.filter(|_| version >= 10),
                        &mut answer,
                        &mut response.node_endpoints,
                    );
                }
                topic.partition_responses.push(answer);
            }
            response.responses.push(topic);
        }
        node.metrics.produce_seconds.observe(began.elapsed().as_secs_f64());
        response
    }
}

pub fn reply(responder: Responder, acks: i16, response: &ProduceResponse) -> Option<Vec<Chunk>> {
    let mut partitions = response.responses.iter().flat_map(|topic| &topic.partition_responses);
    match acks {
        // Closing the connection is the only way to tell such a producer.
        0 => partitions.all(|it| it.error_code == 0).then(Vec::new),
        _ => encode(responder, response),
    }
}

/// Names the new leader, which spares the client a Metadata request and its back-off.
fn redirect(
    node: &Node,
    listener: &str,
    id: Option<PartitionId>,
    answer: &mut PartitionProduceResponse,
    endpoints: &mut Vec<NodeEndpoint>,
) {
    let has_moved = answer.error_code == ResponseError::NotLeaderOrFollower.code();
    let leader =
        id.filter(|_| has_moved).and_then(|id| node.leader(id)).filter(|it| it.node != node.id());
    let catalog = node.catalog();
    let Some(leader) = leader else { return };
    let Some(entry) = catalog.nodes.get(&leader.node) else { return };
    let Some((host, port)) = entry.endpoint(listener) else { return };
    let id = leader.node.0.into();
    answer.current_leader =
        LeaderIdAndEpoch::default().with_leader_id(id).with_leader_epoch(leader.term.0 as i32);
    if endpoints.iter().all(|endpoint| endpoint.node_id != id) {
        let endpoint = NodeEndpoint::default().with_node_id(id).with_host(text(host));
        endpoints.push(endpoint.with_port(port.into()).with_rack(entry.rack.as_deref().map(text)));
    }
}
