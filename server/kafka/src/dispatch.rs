//! Routes a frame to Produce, to Fetch, or to the other APIs.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use esker_kafka_control::guard::{Check, ruled};
use esker_kafka_control::responses::Reply;
use esker_kafka_control::{ConnectionError, MemoryShare, Session};
use esker_protocol::Request;
use futures::FutureExt;
use kafka_protocol::messages::{ApiKey, ProduceRequest};

use crate::fetch::ConnectionSession;
use crate::first_batches::FirstBatches;
use crate::server::KafkaServer;
use crate::{fetch, guard, produce};

/// What is remembered of one connection.
pub struct Client {
    pub session: Session,
    /// Empty unless a large request is being served.
    pub share: MemoryShare,
    first_batches: FirstBatches,
    fetch_session: ConnectionSession,
}

impl Client {
    pub fn new(session: Session) -> Client {
        Client {
            session,
            share: Default::default(),
            first_batches: Default::default(),
            fetch_session: Default::default(),
        }
    }
}

pub fn has_key(frame: &[u8], key: ApiKey) -> bool {
    frame.starts_with(&(key as i16).to_be_bytes())
}

/// Decodes a request, and does as much of it as must precede the next.
pub async fn begin(
    server: &Arc<KafkaServer>,
    client: &mut Client,
    frame: Bytes,
) -> Result<Reply, ConnectionError> {
    let Client { session, share, first_batches, fetch_session } = client;
    let carries_records = has_key(&frame, ApiKey::Produce) || has_key(&frame, ApiKey::Fetch);
    if !carries_records || session.expects_bare_message() {
        return esker_kafka_control::begin(&server.broker, session, frame).await;
    }
    let request = match Request::parse(frame) {
        Ok(request) => request,
        Err(error) => return esker_kafka_control::refuse(error),
    };
    server.metrics.count_request(request.key);
    let caller = session.caller(server, &request).map_err(ConnectionError::NotAuthenticated)?;
    let (responder, elements_max) = (request.responder(), server.config.request_elements_max);

    if responder.key == ApiKey::Fetch {
        let body = request.body(elements_max)?;
        let (server, pause, session, share) =
            (server.clone(), session.pause.clone(), fetch_session.clone(), share.clone());
        return Ok(Box::pin(async move {
            // A small request can stand for all the partitions of its session.
            let is_long = session.is_large();
            // Passed by value, this large future would be stored twice.
            let answering = pin!(fetch::handle(&server, &caller, &pause, &session, &share, body));
            let answer = server.long_work.run_if(is_long, answering).await;
            // A client chooses how long it waits, and its user may have been removed meanwhile.
            (!server.security.is_removed(&caller.principal))
                .then(|| fetch::reply(responder, answer))
        }));
    }
    let mut body: ProduceRequest = request.body(elements_max)?;
    // A batch is patched in place only if nothing else refers to the request's buffer.
    drop(request);
    let check = Check::of(server, &caller, responder.key);
    let (ruling, acks) = (check.map_or(Ok(None), |it| guard::produce(&mut body, &it)), body.acks);
    let answer = produce::begin(server.clone(), &session.pause, first_batches, caller, body).await;
    Ok(ruled(ruling, answer).map(move |it| produce::reply(responder, acks, &it)).boxed())
}
