//! ShareFetch and ShareAcknowledge.
//!
//! Unlike in Kafka:
//!
//! - A fetch never exceeds its limit on records.
//! - Any node takes acknowledgements for any partition.
//! - A valid acknowledgement takes effect even if others in the same request fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use esker_access::Operation::Read;
use esker_cluster::TopicRef;
use esker_coordination::queues::delivery::{AcquireRequest, Acquired, deliver, withhold};
use esker_coordination::queues::request_ids;
use esker_coordinator::NAME_BYTES_MAX;
use esker_coordinator::queues::{Disposition, Holder, RecordOutcome, Settled, Settlement, Source};
use esker_security::{Authorizer, Subject};
use esker_types::{PartitionId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::share_acknowledge_response::ShareAcknowledgeTopicResponse;
use kafka_protocol::messages::share_fetch_response::{
    AcquiredRecords, LeaderIdAndEpoch, PartitionData, ShareFetchableTopicResponse,
};
use kafka_protocol::messages::{
    ApiKey, GroupId, ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareFetchRequest,
    ShareFetchResponse, share_acknowledge_response as acknowledged,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::broker::Broker;
use crate::session::{Caller, Pause};
use crate::share_sessions::{CLOSING, Key, OPENING, SessionOwner, abandon};

const RESPONSE_BYTES_MAX: usize = 8 << 20;
/// The smaller limit that applies while the node's budget for unread responses is spent.
const RESPONSE_BYTES_MAX_WHEN_SHORT: usize = 256 << 10;
const WAIT_MAX: Duration = Duration::from_secs(30);

// The acknowledgement types of KIP-932 and KIP-1222.
const GAP: i8 = 0;
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;
const RENEW: i8 = 4;

type Codes = BTreeMap<PartitionId, Result<(), ResponseError>>;
/// The first and last offsets, and one type for all or one for each.
type Acknowledgement<'a> = (i64, i64, &'a [i8]);

/// Each partition of a request, with its acknowledgements. The two APIs have twin types.
macro_rules! partitions {
    ($request:expr) => {
        Vec::from_iter($request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| {
                let batches = it.acknowledgement_batches.iter();
                let batches =
                    batches.map(|it| (it.first_offset, it.last_offset, &it.acknowledge_types[..]));
                (id_of(topic.topic_id, it.partition_index), batches.collect::<Vec<_>>())
            })
        }))
    };
}

fn id_of(topic: Uuid, index: i32) -> PartitionId {
    PartitionId { topic: TopicId(topic), index }
}

pub fn code(result: Result<(), ResponseError>) -> i16 {
    result.err().map_or(0, |error| error.code())
}

fn key(group: &Option<GroupId>, member: &Option<StrBytes>) -> Result<Key, ResponseError> {
    let names = [group.as_deref(), member.as_ref()]
        .map(|it| it.filter(|it| (1..=NAME_BYTES_MAX).contains(&it.len())));
    let [Some(group), Some(member)] = names else { return Err(ResponseError::InvalidRequest) };
    Ok((group.to_string(), member.as_str().into()))
}

/// A session outlives the request that named its partitions, so their rights are checked here.
fn check(broker: &Broker, authorizer: &Authorizer, id: PartitionId) -> Result<(), ResponseError> {
    let (catalog, named) = (broker.cluster.catalog(), TopicRef::Id(id.topic.0));
    authorizer.topic(Read, &broker.cluster.topic(&catalog, named)?.name)?;
    broker.cluster.partition_id(&catalog, named, id.index).map(drop)
}

/// Turns a partition's acknowledgements into settlements. Returns `None` if they are malformed: a
/// range is empty, out of order or overlapping, or its types are unknown or wrong in number.
fn settlements(
    partition: PartitionId,
    worker: &Arc<str>,
    batches: &[Acknowledgement],
) -> Option<Vec<Settlement>> {
    let (mut all, mut previous_end) = (Vec::new(), 0);
    for &(first, last, types) in batches {
        let count = last
            .checked_add(1)?
            .checked_sub(first)
            .filter(|count| *count > 0 && first >= previous_end)?;
        let offsets_per_type =
            if types.len() as i64 == count { 1 } else { (types.len() == 1).then_some(count)? };
        let mut start = first;
        for alike in types.chunk_by(i8::eq) {
            let disposition = match alike[0] {
                GAP => Disposition::Close(None),
                ACCEPT => Disposition::Close(Some(RecordOutcome::Accepted)),
                RELEASE => {
                    Disposition::Release { error: "its worker released it".into(), delay_ms: None }
                }
                REJECT => Disposition::Reject { error: "its worker rejected it".into() },
                RENEW => Disposition::Extend(None),
                _ => return None,
            };
            let offsets = start..start + offsets_per_type * alike.len() as i64;
            start = offsets.end;
            all.push(Settlement {
                partition,
                offsets,
                by: Holder::Worker(worker.clone()),
                disposition,
            });
        }
        previous_end = start;
    }
    Some(all)
}

/// An outcome for each partition that has acknowledgements.
async fn settle(
    broker: &Broker,
    authorizer: &Authorizer,
    (queue, worker): &Key,
    asked: &[(PartitionId, Vec<Acknowledgement<'_>>)],
) -> Codes {
    let (mut codes, mut all) = (Codes::new(), Vec::new());
    for (id, batches) in asked.iter().filter(|(_, batches)| !batches.is_empty()) {
        let sound = settlements(*id, worker, batches).ok_or(ResponseError::InvalidRequest);
        codes.insert(*id, check(broker, authorizer, *id).and(sound).map(|more| all.extend(more)));
    }
    let ids: Vec<_> = all.iter().map(|it| it.partition).collect();
    // The id lets this node repeat its call to the coordinator without settling twice. Kafka's
    // request carries no such id, so each request gets a new one.
    let once = request_ids::new_request(&broker.cluster, Source::Worker);
    let outcomes =
        esker_coordination::queues::requests::settle(&broker.coordinators, queue, once, all).await;
    for (place, id) in ids.into_iter().enumerate() {
        let error = match outcomes.as_ref().map(|all| all.get(place)) {
            // `Late` offsets lie below the queue's lowest unfinished offset. They are finished
            // already, so the worker has nothing left to do about them.
            Ok(Some(Settled::Done | Settled::Late)) => continue,
            Ok(_) | Err(ResponseError::GroupIdNotFound) => ResponseError::InvalidRecordState,
            Err(error) => *error,
        };
        codes.insert(id, Err(error));
    }
    codes
}

pub async fn acknowledge(
    broker: &Arc<Broker>,
    caller: &Caller,
    owner: &Arc<SessionOwner>,
    request: ShareAcknowledgeRequest,
) -> ShareAcknowledgeResponse {
    let authorizer = Authorizer::new(
        broker.security.clone(),
        caller.principal.clone(),
        Subject::Api(ApiKey::ShareAcknowledge),
    );
    let (epoch, asked) = (request.share_session_epoch, partitions!(request));
    let session = key(&request.group_id, &request.member_id).and_then(|key| match epoch {
        OPENING => Err(ResponseError::InvalidShareSessionEpoch),
        _ => Ok((owner.advance(&key, epoch, &[], &[])?, key)),
    });
    let (partitions, key) = match session {
        Ok(session) => session,
        Err(error) => return ShareAcknowledgeResponse::default().with_error_code(error.code()),
    };
    let mut codes: Codes = asked.iter().map(|(id, _)| (*id, Ok(()))).collect();
    codes.extend(settle(broker, &authorizer, &key, &asked).await);
    if epoch == CLOSING {
        abandon(&broker.cluster, &broker.coordinators, key, partitions).await;
    }
    let unknown =
        acknowledged::LeaderIdAndEpoch::default().with_leader_id(-1).with_leader_epoch(-1);
    let rows = codes.into_iter().map(|(id, outcome)| {
        let row = acknowledged::PartitionData::default().with_partition_index(id.index);
        (id, row.with_error_code(code(outcome)).with_current_leader(unknown.clone()))
    });
    let topics = by_topic(rows).map(|(id, rows)| {
        ShareAcknowledgeTopicResponse::default().with_topic_id(id).with_partitions(rows)
    });
    ShareAcknowledgeResponse::default().with_responses(topics.collect())
}

pub async fn fetch(
    broker: &Arc<Broker>,
    caller: &Caller,
    (owner, pause): &(Arc<SessionOwner>, Pause),
    request: ShareFetchRequest,
) -> ShareFetchResponse {
    let authorizer = Authorizer::new(
        broker.security.clone(),
        caller.principal.clone(),
        Subject::Api(ApiKey::ShareFetch),
    );
    let (epoch, asked) = (request.share_session_epoch, partitions!(request));
    let mut errors: Codes =
        asked.iter().map(|(id, _)| (*id, check(broker, &authorizer, *id))).collect();
    let (mut partitions, key) = match advance_session(owner, &request, &errors) {
        Ok(session) => session,
        Err(error) => return ShareFetchResponse::default().with_error_code(error.code()),
    };
    let mut response = ShareFetchResponse::default().with_acquisition_lock_timeout_ms(
        broker.cluster.catalog().queue_settings(&key.0).lease_ms as i32,
    );
    let reads = broker.security.read_quotas(&caller.principal, &caller.client_id);
    let throttle = reads.throttle_time();
    let takes = epoch != CLOSING && request.max_records > 0 && throttle.is_zero();
    if takes {
        partitions.retain(|id| {
            let checked =
                check(broker, &authorizer, *id).and_then(|()| broker.partitions.extent_here(*id));
            checked.map_err(|error| errors.insert(*id, Err(error))).is_ok()
        });
    }
    let answers_at_once = errors.values().any(Result::is_err) || partitions.is_empty();
    let wait_ms = if answers_at_once { 0 } else { request.max_wait_ms.max(0) as u64 };
    let wait = authorizer.limit_wait(Duration::from_millis(wait_ms).min(WAIT_MAX));
    let acquire = acquire_request(broker, &request, &key, partitions.clone(), wait);
    // Acknowledging and acquiring run concurrently, so that they share a disk sync.
    let taking = async {
        if takes && !partitions.is_empty() {
            deliver(&broker.coordinators, acquire).await
        } else {
            Ok(Vec::new())
        }
    };
    let (acknowledged, acquisitions) =
        tokio::join!(biased; settle(broker, &authorizer, &key, &asked), taking);
    let mut acquisitions = match acquisitions {
        Ok(acquisitions) => acquisitions,
        Err(error) => {
            // A worker fetches again as soon as it is answered, so this wait keeps it from
            // spinning.
            tokio::time::sleep(Duration::from_millis(request.max_wait_ms.clamp(0, 500) as u64))
                .await;
            // A missing group is not reported, because the worker's next heartbeat can create the
            // group again.
            if !error.is_retriable() && error != ResponseError::GroupIdNotFound {
                errors.extend(partitions.iter().map(|id| (*id, Err(error))));
            }
            Vec::new()
        }
    };
    // A right may have been revoked while the fetch waited.
    if let Some(authorizer) = authorizer.changed() {
        let may_consume = authorizer.group(Read, &key.0);
        response.error_code = code(may_consume);
        let refused = refused_partitions(broker, &authorizer, &acquisitions);
        if may_consume.is_err() || !refused.is_empty() {
            errors.extend(refused);
            withhold(&broker.coordinators, &key.0, std::mem::take(&mut acquisitions)).await;
        }
    }
    if epoch == CLOSING {
        abandon(&broker.cluster, &broker.coordinators, key, partitions).await;
    }
    let throttle = throttle.max(reads.charge(acquisitions.iter().map(Acquired::bytes_read)));
    if !throttle.is_zero() {
        response.throttle_time_ms = pause.impose(broker, throttle);
    }
    response.with_responses(topics(errors, acknowledged, acquisitions))
}

/// Applies a fetch to its share session, and returns the session's partitions. `checked` has the
/// partitions that the fetch names, and only those without an error are added.
fn advance_session(
    owner: &Arc<SessionOwner>,
    request: &ShareFetchRequest,
    checked: &Codes,
) -> Result<(Vec<PartitionId>, Key), ResponseError> {
    let key = key(&request.group_id, &request.member_id)?;
    let mut partitions = request.topics.iter().flat_map(|topic| &topic.partitions);
    let acknowledges = partitions.any(|it| !it.acknowledgement_batches.is_empty());
    if request.share_session_epoch == OPENING && acknowledges {
        return Err(ResponseError::InvalidRequest);
    }
    let added = Vec::from_iter(checked.iter().filter(|(_, it)| it.is_ok()).map(|(id, _)| *id));
    let forgotten = Vec::from_iter(
        (request.forgotten_topics_data.iter())
            .flat_map(|it| it.partitions.iter().map(|index| id_of(it.topic_id, *index))),
    );
    Ok((owner.advance(&key, request.share_session_epoch, &added, &forgotten)?, key))
}

fn acquire_request(
    broker: &Broker,
    request: &ShareFetchRequest,
    (queue, worker): &Key,
    partitions: Vec<PartitionId>,
    wait: Duration,
) -> AcquireRequest {
    let size_bytes_max = if broker.memory.answers.is_spent() {
        RESPONSE_BYTES_MAX_WHEN_SHORT
    } else {
        RESPONSE_BYTES_MAX
    };
    AcquireRequest {
        request: request_ids::new_id(&broker.cluster),
        queue: queue.clone(),
        worker: worker.clone(),
        partitions,
        is_kafka_worker: true,
        count: request.max_records.into(),
        size_bytes_max: size_bytes_max.min(request.max_bytes.max(0) as usize),
        wait,
        lease_ms: None,
    }
}

fn refused_partitions(
    broker: &Broker,
    authorizer: &Authorizer,
    acquisitions: &[Acquired],
) -> Codes {
    let checked =
        acquisitions.iter().map(|it| (it.partition, check(broker, authorizer, it.partition)));
    checked.filter(|(_, checked)| checked.is_err()).collect()
}

fn topics(
    errors: Codes,
    acknowledged: Codes,
    acquisitions: Vec<Acquired>,
) -> Vec<ShareFetchableTopicResponse> {
    let blank = |id: PartitionId| {
        let unknown = LeaderIdAndEpoch::default().with_leader_id(-1).with_leader_epoch(-1);
        let row =
            PartitionData::default().with_partition_index(id.index).with_current_leader(unknown);
        row.with_records(Some(Default::default()))
            .with_acknowledge_error_code(acknowledged.get(&id).copied().map_or(0, code))
    };
    let mut rows: BTreeMap<_, _> =
        errors.into_iter().map(|(id, it)| (id, blank(id).with_error_code(code(it)))).collect();
    for acquired in acquisitions {
        let ranges = acquired.found().map(|(offsets, span)| {
            let acquired = AcquiredRecords::default().with_delivery_count(span.tries as i16);
            acquired.with_first_offset(offsets.start).with_last_offset(offsets.end - 1)
        });
        let row = blank(acquired.partition).with_acquired_records(ranges.collect());
        let row = match &acquired.read {
            Ok(read) => row.with_records(Some(read.batches.concat().into())),
            Err(problem) if problem.error == ResponseError::NotLeaderOrFollower => {
                row.with_error_code(problem.error.code())
            }
            Err(_) => row.with_error_code(ResponseError::KafkaStorageError.code()),
        };
        rows.insert(acquired.partition, row);
    }
    by_topic(rows)
        .map(|(id, rows)| {
            ShareFetchableTopicResponse::default().with_topic_id(id).with_partitions(rows)
        })
        .collect()
}

fn by_topic<T>(
    rows: impl IntoIterator<Item = (PartitionId, T)>,
) -> impl Iterator<Item = (Uuid, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    rows.into_iter().for_each(|(id, row)| topics.entry(id.topic.0).or_default().push(row));
    topics.into_iter()
}
