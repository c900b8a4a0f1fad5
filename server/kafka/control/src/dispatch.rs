//! Routes a frame through its API's guard to the API's handler.

use std::sync::Arc;

use bytes::Bytes;
use esker_access::quota::Flow;
use esker_api_types::operator::{Operation, Outcome};
use esker_host::network::Chunk;
use esker_protocol::{ProtocolError, Request};
use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use kafka_protocol::messages as it;
use kafka_protocol::messages::ApiKey;

use crate::api::{
    acls, alter_configs, api_versions, create_topics, delete_records, delete_topics,
    describe_cluster, describe_configs, describe_log_dirs, describe_producers,
    describe_transactions, elect_leaders, find_coordinator, groups, init_producer_id,
    list_config_resources, list_offsets, metadata, quotas, reassignments, sasl, share,
    share_offsets, transactions, users,
};
use crate::broker::Broker;
use crate::guard::{Authorization, Check, Guarded, ruled};
use crate::responses::{Reply, chunks_of, encode};
use crate::session::{Caller, Session};
use crate::share_sessions::SessionOwner;

/// Why a connection has to close.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    #[error("{0}")]
    NotAuthenticated(&'static str),
}

fn at_once(answer: Option<Vec<Chunk>>) -> Result<Reply, ConnectionError> {
    Ok(ready(answer).boxed())
}

/// Answers a request whose header is refused, if the protocol has an answer for that.
pub fn refuse(error: ProtocolError) -> Result<Reply, ConnectionError> {
    at_once(Some(vec![Chunk::Memory(error.reply().ok_or(error)?)]))
}

/// Decodes a request, and does as much of it as must precede the next.
///
/// The future is boxed so that every handler is compiled here, and optimised for size.
pub fn begin<'a>(
    broker: &'a Arc<Broker>,
    session: &'a mut Session,
    frame: Bytes,
) -> BoxFuture<'a, Result<Reply, ConnectionError>> {
    Box::pin(route(broker, session, frame))
}

async fn route(
    broker: &Arc<Broker>,
    session: &mut Session,
    frame: Bytes,
) -> Result<Reply, ConnectionError> {
    let (broker, elements_max) = (broker.clone(), broker.config.request_elements_max);
    if session.sasl.expects_bare_message() {
        let answer = sasl::answer_bare(&broker, session, &frame).await;
        return at_once(answer.map(|frame| vec![Chunk::Memory(frame)]));
    }
    if let Some((correlation_id, operation)) = Operation::decode(&frame) {
        let principal = session.standing(&broker).map_err(ConnectionError::NotAuthenticated)?;
        let operation = operation.and_then(|(it, records)| {
            let quota = broker
                .security
                .quota(&principal, Flow::Produce, "")
                .filter(|_| !records.is_empty());
            match quota.and_then(|quota| session.pause.charge(&broker, quota, records.len()).1) {
                Some(_) => Err("the quota is used up".to_owned()),
                None => Ok((it, frame.slice_ref(records))),
            }
        });
        let outcome = match operation {
            Ok((operation, records)) => broker.admin.clone().operate(principal, operation, records),
            Err(message) => ready(Outcome::Error { message, retry: false }).boxed(),
        };
        return Ok(outcome
            .map(move |it| Some(vec![Chunk::Memory(it.encode(correlation_id))]))
            .boxed());
    }
    let request = match Request::parse(frame) {
        Ok(request) => request,
        Err(error) => return refuse(error),
    };
    broker.metrics.count_request(request.key);
    let (responder, version) = (request.responder(), request.version);
    // These are the only three requests that an unauthenticated client may send.
    match request.key {
        ApiKey::ApiVersions => {
            at_once(encode(responder, &api_versions::handle(version, &request.body(elements_max)?)))
        }
        ApiKey::SaslHandshake => {
            let response = sasl::handshake(&broker, session, version, &request.body(elements_max)?);
            at_once(encode(responder, &response))
        }
        ApiKey::SaslAuthenticate => {
            let response = sasl::authenticate(&broker, session, request.body(elements_max)?).await;
            at_once(encode(responder, &response))
        }
        _ => {
            let caller =
                session.caller(&broker, &request).map_err(ConnectionError::NotAuthenticated)?;
            serve(broker, session, caller, request)
        }
    }
}

/// Decodes a request and runs its guard. Only a login gets at a request's body any other way.
fn admit<T: Guarded<A>, A>(
    broker: &Arc<Broker>,
    caller: &Caller,
    request: Request,
) -> Result<(T, Authorization<A>), ProtocolError> {
    let mut body: T = request.body(broker.config.request_elements_max)?;
    let ruling =
        Check::of(broker, caller, request.key).map_or(Ok(None), |check| body.guard(&check));
    Ok((body, ruling))
}

fn serve(
    broker: Arc<Broker>,
    session: &mut Session,
    caller: Caller,
    request: Request,
) -> Result<Reply, ConnectionError> {
    let responder = request.responder();
    let mut shares = || {
        session
            .shares
            .get_or_insert_with(|| {
                SessionOwner::new(
                    broker.share_sessions.clone(),
                    broker.cluster.clone(),
                    broker.partitions.clone(),
                    broker.coordinators.clone(),
                )
            })
            .clone()
    };
    macro_rules! by {
        ($handler:expr) => {{
            let (body, ruling) = admit(&broker, &caller, request)?;
            async move { encode(responder, &ruled(ruling, $handler(&broker, &caller, body)).await) }
                .boxed()
        }};
    }
    Ok(match responder.key {
        ApiKey::ListOffsets => by!(list_offsets::handle),
        ApiKey::OffsetForLeaderEpoch => by!(list_offsets::end_of_epoch),
        ApiKey::DeleteRecords => by!(delete_records::handle),
        ApiKey::InitProducerId => by!(init_producer_id::handle),
        ApiKey::DescribeProducers => by!(describe_producers::handle),
        ApiKey::AddPartitionsToTxn => by!(transactions::add_partitions),
        ApiKey::AddOffsetsToTxn => by!(transactions::add_offsets),
        ApiKey::TxnOffsetCommit => by!(transactions::commit_offsets),
        ApiKey::EndTxn => by!(transactions::end),
        ApiKey::DescribeTransactions => by!(describe_transactions::describe),
        ApiKey::ListTransactions => by!(describe_transactions::list),
        ApiKey::Metadata => by!(metadata::handle),
        ApiKey::DescribeTopicPartitions => by!(metadata::describe_topic_partitions),
        ApiKey::DescribeCluster => by!(describe_cluster::handle),
        ApiKey::DescribeLogDirs => by!(describe_log_dirs::handle),
        ApiKey::CreateTopics => by!(create_topics::handle),
        ApiKey::CreatePartitions => by!(create_topics::grow),
        ApiKey::DeleteTopics => by!(delete_topics::handle),
        ApiKey::DescribeConfigs => {
            let (body, ruling) = admit::<it::DescribeConfigsRequest, _>(&broker, &caller, request)?;
            // The handler encodes each result at once, so the guard adds its own beforehand.
            let mut refused = it::DescribeConfigsResponse::default();
            match ruling {
                Ok(amendment) => amendment.into_iter().for_each(|amend| amend(&mut refused)),
                Err(refusal) => return at_once(encode(responder, &refusal)),
            }
            Box::pin(async move {
                let describing =
                    describe_configs::describe(&broker, responder, body, refused.results);
                chunks_of(responder, describing.await)
            })
        }
        ApiKey::AlterConfigs => by!(alter_configs::replace),
        ApiKey::IncrementalAlterConfigs => by!(alter_configs::alter),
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
        ApiKey::OffsetCommit => by!(groups::commit_offsets),
        ApiKey::OffsetDelete => by!(groups::delete_offsets),
        ApiKey::OffsetFetch => by!(groups::fetch_offsets),
        ApiKey::DescribeGroups => by!(groups::describe),
        ApiKey::DeleteGroups => by!(groups::delete),
        ApiKey::ListGroups => by!(groups::list),
        ApiKey::ShareFetch => {
            let ((body, ruling), own) =
                (admit(&broker, &caller, request)?, (shares(), session.pause.clone()));
            Box::pin(async move {
                encode(responder, &ruled(ruling, share::fetch(&broker, &caller, &own, body)).await)
            })
        }
        ApiKey::ShareAcknowledge => {
            let (body, ruling) =
                admit::<it::ShareAcknowledgeRequest, _>(&broker, &caller, request)?;
            let queue = body.group_id.as_deref().map_or("", |name| name.as_str());
            let (lease_ms, owner) =
                (broker.cluster.catalog().queue_settings(queue).lease_ms as i32, shares());
            Box::pin(async move {
                let answer =
                    ruled(ruling, share::acknowledge(&broker, &caller, &owner, body)).await;
                Some(vec![Chunk::Memory(responder.encode_acknowledged(&answer, lease_ms).ok()?)])
            })
        }
        ApiKey::ShareGroupHeartbeat => by!(groups::of_one::<it::ShareGroupHeartbeatRequest>),
        ApiKey::ShareGroupDescribe => by!(groups::describe_shares),
        ApiKey::DescribeShareGroupOffsets => by!(share_offsets::describe),
        ApiKey::AlterShareGroupOffsets => by!(share_offsets::alter),
        ApiKey::DeleteShareGroupOffsets => by!(share_offsets::delete),
        ApiKey::DescribeAcls => by!(acls::describe),
        ApiKey::CreateAcls => by!(acls::create),
        ApiKey::DeleteAcls => by!(acls::delete),
        ApiKey::DescribeUserScramCredentials => by!(users::describe),
        ApiKey::AlterUserScramCredentials => by!(users::alter),
        ApiKey::DescribeClientQuotas => by!(quotas::describe),
        ApiKey::AlterClientQuotas => by!(quotas::alter),
        key => return Err(ProtocolError::UnsupportedApi(key as i16).into()),
    })
}
