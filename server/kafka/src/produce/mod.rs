//! Produce. Unlike Kafka, `acks=1` waits for a majority too.

pub mod proposer;
pub mod verification;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_access::quota::Flow;
use esker_host::network::Chunk;
use esker_kafka_control::responses::{encode, error_fields, text};
use esker_kafka_control::{Caller, Pause};
use esker_partition::{AppendOutcome, COMMIT_WAIT_MIN, LEADER_WAIT};
use esker_protocol::{Responder, drop_repeats};
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::time::Instant;

use crate::first_batches::FirstBatches;
use crate::produce::proposer::{PendingBatch, Proposer};
use crate::produce::verification::verify_transaction;
use crate::server::KafkaServer;

/// The first version whose responses can name a partition's new leader.
const REDIRECT_VERSION: i16 = 10;
/// A message is many times larger than a small record, so a response lists only this many.
const RECORD_ERRORS_MAX: usize = 10_000;

/// Proposes the request's batches, in order. The future that it returns waits for their commits.
pub async fn begin(
    server: Arc<KafkaServer>,
    pause: &Pause,
    first_batches: &FirstBatches,
    caller: Caller,
    mut request: ProduceRequest,
) -> impl Future<Output = ProduceResponse> + use<> {
    let Caller { version, client_id, listener, principal } = caller;
    let (throttle_time_ms, quota_error) =
        match server.security.quota(&principal, Flow::Produce, &client_id) {
            Some(quota) => pause.charge(&server, quota, records_bytes(&request)),
            None => (0, None),
        };
    drop_repeats(&mut request.topic_data);
    // Admitting a batch may rewrite fields of its header. That needs no copy if nothing else refers
    // to the buffer that the request was read into. The client id, the transactional id and the
    // topic names all point into that buffer, so each is dropped before the batches are proposed.
    drop(client_id);
    let began = Instant::now();
    let leader_deadline = began + LEADER_WAIT;
    let catalog = server.cluster.catalog();
    // `take` drops the id's reference to the request's buffer.
    let mut transaction_terms = None;
    if let Some(id) = request.transactional_id.take() {
        let verifying =
            verify_transaction(&server, &catalog, version, &id, &request, leader_deadline);
        transaction_terms = Some(Box::pin(verifying).await);
    }
    let acks = request.acks;
    let mut proposer = Proposer {
        server: &server,
        pause,
        first_batches,
        catalog,
        version,
        acks,
        leader_deadline,
        transaction_terms,
        quota_error,
        throttle_time_ms,
        record_errors_left: RECORD_ERRORS_MAX,
    };
    let topics = proposer.propose_topics(request.topic_data).await;
    let time_limit = Duration::from_millis(request.timeout_ms.max(0) as u64).max(COMMIT_WAIT_MIN);
    let pending = PendingResponse {
        throttle_time_ms: proposer.throttle_time_ms,
        first_batches: first_batches.clone(),
        deadline: began + time_limit,
        topics,
        version,
        listener,
        began,
    };
    pending.await_commits(server)
}

/// A request whose batches have all been proposed or refused.
struct PendingResponse {
    topics: Vec<(TopicProduceResponse, Vec<PendingBatch>)>,
    throttle_time_ms: i32,
    version: i16,
    listener: Arc<str>,
    first_batches: FirstBatches,
    began: Instant,
    deadline: Instant,
}

impl PendingResponse {
    async fn await_commits(self, server: Arc<KafkaServer>) -> ProduceResponse {
        let mut response = ProduceResponse::default().with_throttle_time_ms(self.throttle_time_ms);
        for (mut topic, batches) in self.topics {
            for batch in batches {
                let id = batch.id;
                let mut answer =
                    await_commit(&server, &self.first_batches, batch, self.deadline).await;
                if answer.error_code != 0 && self.version >= REDIRECT_VERSION {
                    redirect(
                        &server,
                        &self.listener,
                        id,
                        &mut answer,
                        &mut response.node_endpoints,
                    );
                }
                topic.partition_responses.push(answer);
            }
            response.responses.push(topic);
        }
        server.metrics.produce_seconds.observe(self.began.elapsed().as_secs_f64());
        response
    }
}

fn records_bytes(request: &ProduceRequest) -> usize {
    let partitions = request.topic_data.iter().flat_map(|topic| &topic.partition_data);
    partitions.flat_map(|partition| &partition.records).map(Bytes::len).sum()
}

async fn await_commit(
    server: &KafkaServer,
    first_batches: &FirstBatches,
    batch: PendingBatch,
    deadline: Instant,
) -> PartitionProduceResponse {
    let AppendOutcome { mut log_start, appended } = match batch.proposed {
        Ok(proposed) => proposed.committed(deadline).await,
        Err(error) => AppendOutcome { log_start: None, appended: Err(error) },
    };
    let error = appended.as_ref().err().map(|failed| failed.error);
    match (batch.sequence, error) {
        (Some((key, _)), None) => first_batches.note_stored(key),
        (Some((key, sequence)), Some(error)) if !error.is_retriable() => {
            first_batches.note_refused_for_good(key, sequence);
        }
        _ => {}
    }
    // Kafka reports the log start offset with these errors if they come from a record inside the
    // batch. It does not if the partition's data was not exactly one batch, which it checks
    // earlier.
    if batch.has_valid_framing
        && matches!(error, Some(ResponseError::InvalidRecord | ResponseError::InvalidTimestamp))
    {
        let partition = batch.id.and_then(|id| server.partitions.get(id));
        log_start = partition.map(|partition| partition.state.bounds().log_start);
    }
    let (code, message) = error_fields(&appended);
    let answer = PartitionProduceResponse::default()
        .with_index(batch.index)
        .with_log_start_offset(log_start.map_or(-1, |start| start.0))
        .with_error_code(code)
        .with_error_message(message);
    match appended {
        Ok(appended) => answer
            .with_base_offset(appended.base_offset.0)
            .with_log_append_time_ms(appended.append_time_ms),
        Err(failed) => {
            server.metrics.produce_errors.inc();
            let record_errors = failed.invalid_records.iter().map(|(index, fault)| {
                BatchIndexAndErrorMessage::default()
                    .with_batch_index(*index)
                    .with_batch_index_error_message(Some(text(&fault.to_string())))
            });
            answer.with_base_offset(-1).with_record_errors(record_errors.collect())
        }
    }
}

pub fn reply(responder: Responder, acks: i16, response: &ProduceResponse) -> Option<Vec<Chunk>> {
    let mut partitions = response.responses.iter().flat_map(|topic| &topic.partition_responses);
    match acks {
        // Closing the connection is the only way to report an error to a producer with `acks=0`.
        0 => partitions.all(|it| it.error_code == 0).then(Vec::new),
        _ => encode(responder, response),
    }
}

/// Names the new leader, which spares the client a Metadata request and its back-off.
fn redirect(
    server: &KafkaServer,
    listener: &str,
    id: Option<PartitionId>,
    answer: &mut PartitionProduceResponse,
    endpoints: &mut Vec<NodeEndpoint>,
) {
    let has_moved = answer.error_code == ResponseError::NotLeaderOrFollower.code();
    let leader = id
        .filter(|_| has_moved)
        .and_then(|id| server.cluster.leader(id))
        .filter(|it| it.node != server.cluster.id());
    let catalog = server.cluster.catalog();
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
