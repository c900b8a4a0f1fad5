//! Fetch, with its quotas and its sessions. Only consumers fetch.

pub mod changed_topics;
mod replica;
mod session;
mod slot;
mod waiting;

use esker_host::network::Chunk;
use esker_kafka_control::guard::{Amendment, Check};
use esker_kafka_control::{Caller, MemoryShare, Pause};
use esker_partition::Records;
use esker_protocol::fetch::{self, Response, Topic};
use esker_protocol::{Responder, drop_repeats};
use esker_security::BytesRead;
use kafka_protocol::messages::{ApiKey, FetchRequest};
use tokio::time::Instant;

pub use session::ConnectionSession;

use crate::guard;
use crate::server::KafkaServer;
use session::FetchSession;
use slot::Totals;
use waiting::{FetchLimits, Outcome, respond};

/// The pause that is asked of a client whose quota on the bucket leaves it nothing. It is short,
/// because the client may still read what is on the disk.
const BUCKET_THROTTLE_MS: i32 = 10;
/// Other tasks get a turn before more of a session's partitions than this are read.
const UNYIELDING_PARTITIONS_MAX: usize = 128;

pub async fn handle(
    server: &KafkaServer,
    caller: &Caller,
    pause: &Pause,
    kept: &ConnectionSession,
    share: &MemoryShare,
    mut request: FetchRequest,
) -> Response<Records> {
    let mut response =
        Response { throttle_time_ms: 0, error_code: 0, session_id: 0, topics: Vec::new() };
    drop_repeats(&mut request.topics);
    let mut session = match kept.take(server, caller.version, &request) {
        Ok(Some(session)) if session.is_empty() => return response,
        Ok(session) => session,
        Err(error) => return Response { error_code: error.code(), ..response },
    };
    keep_only_partitions(&mut request);
    let reads = server.security.read_quotas(&caller.principal, &caller.client_id);
    let [mut throttle, bucket_throttle] =
        [reads.all, reads.bucket].map(|it| it.map(|it| it.throttle_time()).unwrap_or_default());
    let mut is_served = false;
    // As in Kafka, a client that is over its quota is told so at once, and gets no records.
    if throttle.is_zero() {
        if let Some(quota) = reads.all {
            request.max_bytes =
                request.max_bytes.min(quota.per_second.try_into().unwrap_or(i32::MAX));
        }
        let began = Instant::now();
        let limits = FetchLimits {
            version: caller.version,
            began,
            bucket_throttled_until: (!bucket_throttle.is_zero()).then(|| began + bucket_throttle),
            bucket_bytes: reads.bucket.map_or(usize::MAX, |it| it.per_second as usize),
        };
        let (topics, totals, amendment) =
            read(server, caller, &limits, share, &mut request, session.as_mut()).await;
        is_served = topics.is_some();
        match topics {
            Some(topics) => response.topics = topics,
            None => response.throttle_time_ms = BUCKET_THROTTLE_MS,
        }
        amendment.into_iter().for_each(|amend| amend(&mut response));
        let taken = BytesRead { all_bytes: totals.size_bytes, bucket_bytes: totals.remote_bytes };
        throttle = reads.charge([taken]);
    }
    if !throttle.is_zero() {
        response.throttle_time_ms = pause.impose(server, throttle);
    }
    // A session starts only with a response that has all of its partitions.
    if let Some(mut session) = session.filter(|_| is_served || request.session_epoch > 0) {
        session.keep_news(&server.cluster.catalog(), &mut response.topics);
        response.session_id = session.id;
        kept.put_back(session);
    }
    response
}

/// A fetch that waits is charged for its partitions, so it must hold no other arrays.
fn keep_only_partitions(request: &mut FetchRequest) {
    request.forgotten_topics_data = Vec::new();
    request.unknown_tagged_fields.clear();
    request.replica_state.unknown_tagged_fields.clear();
    request.topics.retain(|topic| !topic.partitions.is_empty());
    request.topics.shrink_to_fit();
    for topic in &mut request.topics {
        topic.unknown_tagged_fields.clear();
        topic.partitions.shrink_to_fit();
        for partition in &mut topic.partitions {
            partition.unknown_tagged_fields.clear();
        }
    }
}

/// Reads the partitions that the caller may read: those of `request`, or those of `session` that are
/// due. Returns the guard's amendment too.
async fn read(
    server: &KafkaServer,
    caller: &Caller,
    limits: &FetchLimits,
    share: &MemoryShare,
    request: &mut FetchRequest,
    mut session: Option<&mut FetchSession>,
) -> (Option<Vec<Topic<Records>>>, Totals, Amendment<Response<Records>>) {
    let mut read_count = 0;
    loop {
        if let Some(session) = &mut session {
            request.topics = session.due_topics(server);
            if session.due_count() > UNYIELDING_PARTITIONS_MAX {
                tokio::task::yield_now().await;
            }
        }
        let check = Check::of(server, caller, ApiKey::Fetch);
        let amendment = check.and_then(|check| guard::fetch(request, &check));
        let watch = session.as_ref().map(|it| it.watch());
        let changed = match respond(server, limits, share, request, watch).await {
            Outcome::Answered(topics, totals) => return (topics, totals, amendment),
            Outcome::OthersChanged(changed) => changed,
        };
        let Some(session) = &mut session else { continue };
        // Each restart reads the earlier partitions again. Once that has cost as much as reading all
        // of them, all become due, and no further restart is needed.
        read_count += session.due_count();
        if read_count < session.partition_count() {
            session.make_due(&server.cluster.catalog(), changed);
        } else {
            session.make_all_due();
        }
    }
}

pub fn reply(responder: Responder, response: Response<Records>) -> Vec<Chunk> {
    let chunks = responder.encode_fetch(response).into_iter().map(|chunk| match chunk {
        fetch::Chunk::Bytes(bytes) => Chunk::Memory(bytes),
        fetch::Chunk::Records(Records(chunk)) => chunk,
    });
    chunks.collect()
}
