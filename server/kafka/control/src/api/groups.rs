//! The consumer-group APIs. Each request is routed to its group's shard, which handles it.

use std::collections::{BTreeMap, BTreeSet};

use esker_coordinator::{Request, Response};
use esker_metadata::catalog::{SHARDS, shard_of};
use esker_protocol::drop_repeats;
use esker_types::RaftGroup;
use futures::future::join_all;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, ConsumerGroupHeartbeatRequest,
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    GroupId, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, ListGroupsRequest,
    ListGroupsResponse, OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest,
    OffsetDeleteResponse, OffsetFetchRequest, OffsetFetchResponse, ShareGroupDescribeRequest,
    ShareGroupDescribeResponse, ShareGroupHeartbeatRequest, SyncGroupRequest,
};
use kafka_protocol::{ResponseError, protocol};

use crate::api::forwarded_offsets::{GROUPS_VERSION, ask_coordinator, is_from_wrong_node};
use crate::broker::Broker;
use crate::response_room::ResponseRoom;
use crate::session::Caller;

/// A shard handles a request in one step, while its other groups and its thread wait. So a request
/// about more groups than this is passed to it in pieces.
const PIECE_GROUPS_MAX: usize = 256;

/// A request about one group.
pub trait OfOne {
    fn group(&self) -> &str;
}

macro_rules! of_one {
    ($($request:ty),*) => {$(
        impl OfOne for $request {
            fn group(&self) -> &str {
                &self.group_id
            }
        }
    )*};
}

of_one!(JoinGroupRequest, SyncGroupRequest, HeartbeatRequest, LeaveGroupRequest);
of_one!(
    OffsetCommitRequest,
    OffsetDeleteRequest,
    ConsumerGroupHeartbeatRequest,
    ShareGroupHeartbeatRequest
);

pub async fn of_one<T>(broker: &Broker, caller: &Caller, request: T) -> T::Response
where
    T: OfOne + protocol::Request<Response: TryFrom<Response>> + Into<Request>,
{
    ask(broker, caller, shard_of(request.group()), request).await
}

/// The shard would store each of a partition's entries, on every replica.
pub async fn commit_offsets(
    broker: &Broker,
    caller: &Caller,
    mut request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    drop_repeats(&mut request.topics);
    of_one(broker, caller, request).await
}

pub async fn delete_offsets(
    broker: &Broker,
    caller: &Caller,
    mut request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    drop_repeats(&mut request.topics);
    of_one(broker, caller, request).await
}

async fn ask<T>(broker: &Broker, caller: &Caller, shard: usize, request: T) -> T::Response
where
    T: protocol::Request<Response: TryFrom<Response>> + Into<Request>,
{
    match broker.coordinators.shard(shard as u16) {
        Some(shard) => typed(shard.handle(caller.requester(), request.into()).await),
        None => refusal(request, caller.version, ResponseError::NotCoordinator),
    }
}

/// The response that fails all of a request.
pub fn refusal<T>(request: T, version: i16, error: ResponseError) -> T::Response
where
    T: protocol::Request<Response: TryFrom<Response>> + Into<Request>,
{
    typed(request.into().error_response(version, error))
}

fn typed<T: TryFrom<Response>>(response: Response) -> T {
    response.try_into().ok().expect("a shard answers in the API that it was asked in")
}

/// Asks each shard about those of `items` that it holds.
async fn scatter<I, T>(
    broker: &Broker,
    caller: &Caller,
    items: Vec<I>,
    group: impl Fn(&I) -> &GroupId,
    request: impl Fn(Vec<I>) -> T,
) -> Vec<T::Response>
where
    T: protocol::Request<Response: TryFrom<Response>> + Into<Request>,
{
    let (room, mut asking) = (ResponseRoom::new(broker), Vec::new());
    for (shard, pieces) in by_shard(items, group, request) {
        asking.push(ask_in_turn(broker, caller, shard, pieces, &room));
    }
    join_all(asking).await.into_iter().flatten().collect()
}

/// The requests for each shard. A group that is named more than once is asked about once.
fn by_shard<I, T>(
    items: Vec<I>,
    group: impl Fn(&I) -> &GroupId,
    request: impl Fn(Vec<I>) -> T,
) -> Vec<(usize, Vec<T>)> {
    let (mut parts, mut seen) = (BTreeMap::<usize, Vec<Vec<I>>>::new(), BTreeSet::new());
    for item in items {
        if !seen.insert(group(&item).clone()) {
            continue;
        }
        let pieces = parts.entry(shard_of(group(&item))).or_default();
        match pieces.last_mut() {
            Some(piece) if piece.len() < PIECE_GROUPS_MAX => piece.push(item),
            _ => pieces.push(vec![item]),
        }
    }
    let parts = parts.into_iter();
    parts.map(|(shard, pieces)| (shard, pieces.into_iter().map(&request).collect())).collect()
}

async fn ask_in_turn<T>(
    broker: &Broker,
    caller: &Caller,
    shard: usize,
    pieces: Vec<T>,
    room: &ResponseRoom,
) -> Vec<T::Response>
where
    T: protocol::Request<Response: TryFrom<Response>> + Into<Request>,
{
    let mut responses = Vec::new();
    for piece in pieces {
        let response = match room.check() {
            Ok(()) => ask(broker, caller, shard, piece).await,
            Err(full) => refusal(piece, caller.version, full.error),
        };
        room.count(&response, caller.version);
        responses.push(response);
    }
    responses
}

pub async fn fetch_offsets(
    broker: &Broker,
    caller: &Caller,
    request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    if caller.version < GROUPS_VERSION {
        return fetch_from_shard(broker, caller, shard_of(&request.group_id), request).await;
    }
    let blank = OffsetFetchRequest::default().with_require_stable(request.require_stable);
    let parts = by_shard(request.groups, |it| &it.group_id, |part| blank.clone().with_groups(part));
    let (room, mut asking) = (ResponseRoom::new(broker), Vec::new());
    for (shard, pieces) in parts {
        asking.push(fetch_in_turn(broker, caller, shard, pieces, &room));
    }
    let groups = join_all(asking).await.into_iter().flatten().flat_map(|part| part.groups);
    OffsetFetchResponse::default().with_groups(groups.collect())
}

/// Like [`ask_in_turn`], but passes the pieces on to another node until that fails once.
async fn fetch_in_turn(
    broker: &Broker,
    caller: &Caller,
    shard: usize,
    pieces: Vec<OffsetFetchRequest>,
    room: &ResponseRoom,
) -> Vec<OffsetFetchResponse> {
    let (mut responses, mut may_forward) = (Vec::new(), true);
    for piece in pieces {
        let response = match room.check() {
            Ok(()) if may_forward => fetch_from_shard(broker, caller, shard, piece).await,
            Ok(()) => ask(broker, caller, shard, piece).await,
            Err(full) => refusal(piece, caller.version, full.error),
        };
        may_forward &= !is_from_wrong_node(&response);
        // A lag monitor asks for all offsets at once. Their number is bounded by the request and by
        // the shards' limits, but each may have kilobytes of metadata.
        room.count_bytes(metadata_bytes(&response));
        responses.push(response);
    }
    responses
}

fn metadata_bytes(response: &OffsetFetchResponse) -> usize {
    let topics = response.groups.iter().flat_map(|group| &group.topics);
    let offsets = topics.flat_map(|topic| &topic.partitions);
    offsets.map(|it| it.metadata.as_deref().map_or(0, str::len)).sum()
}

async fn fetch_from_shard(
    broker: &Broker,
    caller: &Caller,
    shard: usize,
    request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    let local = ask(broker, caller, shard, request.clone()).await;
    if !is_from_wrong_node(&local) {
        return local;
    }
    ask_coordinator(broker, shard as u16, &request, caller.version).await.unwrap_or(local)
}

pub async fn describe(
    broker: &Broker,
    caller: &Caller,
    mut request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let groups = std::mem::take(&mut request.groups);
    request.unknown_tagged_fields.clear();
    let parts =
        scatter(broker, caller, groups, |id| id, |part| request.clone().with_groups(part)).await;
    DescribeGroupsResponse::default()
        .with_groups(parts.into_iter().flat_map(|part| part.groups).collect())
}

pub async fn describe_consumers(
    broker: &Broker,
    caller: &Caller,
    mut request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let groups = std::mem::take(&mut request.group_ids);
    request.unknown_tagged_fields.clear();
    let parts =
        scatter(broker, caller, groups, |id| id, |part| request.clone().with_group_ids(part)).await;
    ConsumerGroupDescribeResponse::default()
        .with_groups(parts.into_iter().flat_map(|part| part.groups).collect())
}

pub async fn describe_shares(
    broker: &Broker,
    caller: &Caller,
    mut request: ShareGroupDescribeRequest,
) -> ShareGroupDescribeResponse {
    let groups = std::mem::take(&mut request.group_ids);
    request.unknown_tagged_fields.clear();
    let parts =
        scatter(broker, caller, groups, |id| id, |part| request.clone().with_group_ids(part)).await;
    ShareGroupDescribeResponse::default()
        .with_groups(parts.into_iter().flat_map(|part| part.groups).collect())
}

pub async fn delete(
    broker: &Broker,
    caller: &Caller,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let part = |part| DeleteGroupsRequest::default().with_groups_names(part);
    let parts = scatter(broker, caller, request.groups_names, |id| id, part).await;
    DeleteGroupsResponse::default()
        .with_results(parts.into_iter().flat_map(|part| part.results).collect())
}

/// Clients ask every node, so a shard without a leader must not be reported as empty.
pub async fn list(
    broker: &Broker,
    caller: &Caller,
    request: ListGroupsRequest,
) -> ListGroupsResponse {
    let mut all = ListGroupsResponse::default();
    for index in 0..SHARDS {
        if broker
            .cluster
            .transport
            .leader(RaftGroup::Shard(index))
            .is_none_or(|leader| leader.node == broker.cluster.id())
        {
            let part = ask(broker, caller, index.into(), request.clone()).await;
            if part.error_code != 0 {
                return part.with_error_code(ResponseError::CoordinatorLoadInProgress.code());
            }
            all.groups.extend(part.groups);
        }
    }
    all
}
