//! Kafka's APIs, a file for each or for a few that belong together.

mod api_versions;
mod configs;
mod create_topics;
mod delete_records;
mod delete_topics;
mod describe_cluster;
mod describe_log_dirs;
mod describe_producers;
mod elect_leaders;
mod fetch;
mod find_coordinator;
mod groups;
mod init_producer_id;
mod list_config_resources;
mod list_offsets;
mod metadata;
mod operator;
mod produce;
mod reassignments;
mod topics;
mod transactions;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use bytes::Bytes;
use esker_coordinator::Refusal;
use esker_host::network::Chunk;
use esker_protocol::operator::Operation;
use esker_protocol::{ProtocolError, Request, Responder};
use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Encodable, StrBytes};

pub use operator::{cluster_status, tier_row};

use crate::cluster::Failure;
use crate::node::Node;

/// The bytes to send, or `None` to close the connection.
pub type Reply = BoxFuture<'static, Option<Vec<Chunk>>>;

/// What is remembered of a connection.
pub struct Session {
    address: IpAddr,
    refused_starts: produce::RefusedStarts,
}

impl Session {
    pub fn new(address: IpAddr) -> Session {
        Session { address, refused_starts: Default::default() }
    }
}

/// Who sent a request, and in which version.
#[derive(Clone)]
pub struct Caller {
    pub version: i16,
    pub client_id: StrBytes,
    pub address: IpAddr,
}

impl Caller {
    /// For what nodes ask of a shard themselves.
    pub const NOBODY: Caller = Caller {
        version: 0,
        client_id: StrBytes::from_static_str(""),
        address: IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    };
}

/// An error code, with the sentence that goes with it where the API has room for one.
#[derive(Clone, Debug)]
pub struct Problem {
    pub error: ResponseError,
    pub message: Option<String>,
}

impl Problem {
    fn new(error: ResponseError, message: impl ToString) -> Problem {
        Problem { error, message: Some(message.to_string()) }
    }
}

impl From<ResponseError> for Problem {
    fn from(error: ResponseError) -> Problem {
        Problem { error, message: None }
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Problem {
        Problem::new(failure.error(), failure)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Problem {
        Failure::from(refusal).into()
    }
}

/// The error code and message of a response.
fn verdict<T>(result: &Result<T, Problem>) -> (i16, Option<StrBytes>) {
    match result {
        Ok(_) => (0, None),
        Err(Problem { error, message }) => (error.code(), message.as_deref().map(text)),
    }
}

fn text<T: From<StrBytes>>(string: &str) -> T {
    StrBytes::from_string(string.to_owned()).into()
}

fn encode(responder: Responder, response: &impl Encodable) -> Option<Vec<Chunk>> {
    let encoded = responder.encode(response);
    let logged =
        encoded.inspect_err(|error| tracing::error!(api = ?responder.key, "no answer: {error}"));
    Some(vec![Chunk::Memory(logged.ok()?)])
}

pub fn is_produce(frame: &[u8]) -> bool {
    frame.starts_with(&(ApiKey::Produce as i16).to_be_bytes())
}

/// Decodes a request. An error means that the connection has to close.
pub async fn begin(
    node: &Arc<Node>,
    session: &mut Session,
    frame: Bytes,
) -> Result<Reply, ProtocolError> {
    let (node, elements_max) = (node.clone(), node.config.limits.request_elements_max);
    if let Some((correlation_id, operation)) = Operation::decode(&frame) {
        let outcome =
            operator::handle(node, operation.map(|(it, records)| (it, frame.slice_ref(records))));
        return Ok(outcome
            .map(move |it| Some(vec![Chunk::Memory(it.encode(correlation_id))]))
            .boxed());
    }
    let request = match Request::parse(frame) {
        Ok(request) => request,
        Err(error) => {
            return Ok(ready(Some(vec![Chunk::Memory(error.reply().ok_or(error)?)])).boxed());
        }
    };
    node.metrics.count_request(request.key);
    let (responder, client_id) =
        (request.responder(), request.client_id.clone().unwrap_or_default());
    let caller = Caller { version: request.version, client_id, address: session.address };
    macro_rules! by {
        ($handler:expr) => {{
            let body = request.body(elements_max)?;
            async move { encode(responder, &$handler(&node, &caller, body).await) }.boxed()
        }};
    }
    use kafka_protocol::messages as it;
    Ok(match request.key {
        ApiKey::Produce => {
            let body = request.body(elements_max)?;
            // A batch that alone holds its frame can be patched in place.
            drop((request, caller));
            produce::begin(node, &mut session.refused_starts, responder, body).await
        }
        ApiKey::Fetch => {
            fetch::handle(node, responder, request.body(elements_max)?).map(Some).boxed()
        }
        ApiKey::ListOffsets => by!(list_offsets::handle),
        ApiKey::OffsetForLeaderEpoch => by!(list_offsets::end_of_epoch),
        ApiKey::DeleteRecords => by!(delete_records::handle),
        ApiKey::InitProducerId => by!(init_producer_id::handle),
        ApiKey::DescribeProducers => by!(describe_producers::handle),
        ApiKey::AddPartitionsToTxn => by!(transactions::add_partitions),
        ApiKey::AddOffsetsToTxn => by!(transactions::add_offsets),
        ApiKey::TxnOffsetCommit => by!(transactions::commit_offsets),
        ApiKey::EndTxn => by!(transactions::end),
        ApiKey::DescribeTransactions => by!(transactions::admin::describe),
        ApiKey::ListTransactions => by!(transactions::admin::list),
        ApiKey::ApiVersions => by!(api_versions::handle),
        ApiKey::Metadata => by!(metadata::handle),
        ApiKey::DescribeTopicPartitions => by!(metadata::describe_topic_partitions),
        ApiKey::DescribeCluster => by!(describe_cluster::handle),
        ApiKey::DescribeLogDirs => by!(describe_log_dirs::handle),
        ApiKey::CreateTopics => by!(create_topics::handle),
        ApiKey::CreatePartitions => by!(create_topics::grow),
        ApiKey::DeleteTopics => by!(delete_topics::handle),
        ApiKey::DescribeConfigs => by!(configs::describe),
        ApiKey::AlterConfigs => by!(configs::replace),
        ApiKey::IncrementalAlterConfigs => by!(configs::alter),
        ApiKey::ListConfigResources => by!(list_config_resources::handle),
        ApiKey::ElectLeaders => by!(elect_leaders::handle),
        ApiKey::AlterPartitionReassignments => by!(reassignments::alter),
        ApiKey::ListPartitionReassignments => by!(reassignments::list),
        ApiKey::FindCoordinator => by!(find_coordinator::handle),
        ApiKey::JoinGroup => by!(groups::of_one::<it::JoinGroupRequest>),
        ApiKey::SyncGroup => by!(groups::of_one::<it::SyncGroupRequest>),
        ApiKey::Heartbeat => by!(groups::of_one::<it::HeartbeatRequest>),
        ApiKey::LeaveGroup => by!(groups::of_one::<it::LeaveGroupRequest>),
        ApiKey::ConsumerGroupHeartbeat => by!(groups::of_one::<it::ConsumerGroupHeartbeatRequest>),
        ApiKey::ConsumerGroupDescribe => by!(groups::describe_consumers),
        ApiKey::OffsetCommit => by!(groups::of_one::<it::OffsetCommitRequest>),
        ApiKey::OffsetDelete => by!(groups::of_one::<it::OffsetDeleteRequest>),
        ApiKey::OffsetFetch => by!(groups::fetch_offsets),
        ApiKey::DescribeGroups => by!(groups::describe),
        ApiKey::DeleteGroups => by!(groups::delete),
        ApiKey::ListGroups => by!(groups::list),
        key => return Err(ProtocolError::UnsupportedApi(key as i16)),
    })
}
