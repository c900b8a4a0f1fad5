//! OffsetFetch.

use std::collections::{BTreeMap, BTreeSet};

use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::*;
use kafka_protocol::messages::{OffsetFetchRequest, TopicName};

use super::offsets::partition_id;
use super::table::Groups;
use crate::step::Context;
use crate::topics::ReadableTopics;
use crate::wire::{code, text};
use esker_coordinator_state::offsets::Committed;
use esker_coordinator_state::require;

/// Each partition is listed once however often it is asked for, so a small request cannot
/// multiply stored metadata into a large response.
type Found<'a> = BTreeMap<&'a str, BTreeMap<i32, Position<'a>>>;
type Position<'a> = Result<Option<&'a Committed>, ResponseError>;

fn find<'a>(
    source: Result<&'a Context, ResponseError>,
    group: &str,
    must_be_stable: bool,
    wanted: Option<impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>>,
) -> Found<'a> {
    let mut found = Found::new();
    let unstable =
        source.ok().filter(|_| must_be_stable).map(|context| context.state.unstable(group));
    let position = |id: Option<PartitionId>| {
        let (state, Some(id)) = (&source?.state, id) else { return Ok(None) };
        let is_unstable = unstable.as_ref().is_some_and(|all| all.contains(&id));
        require(!is_unstable, ResponseError::UnstableOffsetCommit)
            .map(|()| state.committed(group, id))
    };
    if let Some(wanted) = wanted {
        for (topic, indexes) in wanted {
            let get =
                |at| position(source.and_then(|context| partition_id(context, topic, at)).ok());
            found.entry(topic).or_default().extend(indexes.iter().map(|at| (*at, get(*at))));
        }
    } else if let Ok(context) = source {
        for (id, _) in context.state.offsets(group) {
            let Some(topic) = context.catalog.readable_by_id(id.topic) else { continue };
            found.entry(&topic.name).or_default().insert(id.index, position(Some(*id)));
        }
    }
    found
}

/// The response has twin types for the same fields, before and from version 8.
macro_rules! fetched {
    ($found:expr, $topic:ty, $partition:ty) => {{
        let partition = |(index, position): (i32, Position)| {
            let committed = position.ok().flatten();
            <$partition>::default()
                .with_partition_index(index)
                .with_committed_offset(committed.map_or(-1, |it| it.offset.0))
                .with_committed_leader_epoch(committed.map_or(-1, |it| it.leader_epoch))
                .with_metadata(Some(text(committed.map_or("", |it| &it.metadata))))
                .with_error_code(code(position))
        };
        let topics = $found.into_iter().map(|(name, partitions)| {
            <$topic>::default()
                .with_name(TopicName(text(name)))
                .with_partitions(partitions.into_iter().map(partition).collect())
        });
        topics.collect()
    }};
}

pub(crate) fn fetch(
    groups: &Groups,
    context: &Context,
    version: i16,
    request: &OffsetFetchRequest,
) -> Result<OffsetFetchResponse, ResponseError> {
    context.check_catalog()?;
    Ok(fetch_response(request, version, Ok(context), |requester| {
        let consumers = groups.get(&requester.group_id).and_then(|group| group.consumers.as_ref());
        // Admin tools send no member id or epoch.
        let is_member = requester.member_id.is_some() || requester.member_epoch >= 0;
        consumers.filter(|_| is_member).map_or(Ok(()), |consumers| {
            let id = requester.member_id.as_deref().unwrap_or_default();
            consumers.identify(id, None)?.check_epoch(requester.member_epoch)
        })
    }))
}

pub(crate) fn fetch_response(
    request: &OffsetFetchRequest,
    version: i16,
    source: Result<&Context, ResponseError>,
    check: impl Fn(&OffsetFetchRequestGroup) -> Result<(), ResponseError>,
) -> OffsetFetchResponse {
    let error_code = code(source);
    if version < 8 {
        let wanted = request.topics.as_ref().map(|topics| topics.iter());
        let wanted = wanted.map(|topics| topics.map(|it| (&it.name, &it.partition_indexes)));
        let found = find(source, &request.group_id, request.require_stable, wanted);
        let topics = fetched!(found, OffsetFetchResponseTopic, OffsetFetchResponsePartition);
        return OffsetFetchResponse::default().with_error_code(error_code).with_topics(topics);
    }
    let mut seen = BTreeSet::new();
    let groups = request.groups.iter().filter(|it| seen.insert(it.group_id.as_str()));
    let groups = groups.map(|group| {
        let response = OffsetFetchResponseGroup::default().with_group_id(group.group_id.clone());
        if let Err(error) = check(group) {
            return response.with_error_code(error.code());
        }
        let wanted = group.topics.as_ref().map(|topics| topics.iter());
        let wanted = wanted.map(|topics| topics.map(|it| (&it.name, &it.partition_indexes)));
        let found = find(source, &group.group_id, request.require_stable, wanted);
        let topics = fetched!(found, OffsetFetchResponseTopics, OffsetFetchResponsePartitions);
        response.with_error_code(error_code).with_topics(topics)
    });
    OffsetFetchResponse::default().with_groups(groups.collect())
}
