//! OffsetCommit, OffsetFetch and OffsetDelete, and the expiry of offsets.

use std::collections::{BTreeMap, BTreeSet};

use esker_segment::{Offset, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::*;
use kafka_protocol::messages::offset_delete_response::*;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::*;
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetDeleteRequest, OffsetFetchRequest, TopicName,
};

use super::coordinator::Groups;
use super::embedded::CONSUMER_PROTOCOL;
use super::group::{Group, Phase};
use super::{Change, Committed, Turn, code, require, text};

fn partition_id(turn: &Turn, topic: &str, index: i32) -> Result<PartitionId, ResponseError> {
    let topic = turn.catalog.topics.by_name(topic).filter(|it| it.partition(index).is_some());
    Ok(PartitionId { topic: topic.ok_or(ResponseError::UnknownTopicOrPartition)?.id, index })
}

pub(super) fn commit(
    groups: &mut Groups,
    turn: &mut Turn,
    version: i16,
    request: &OffsetCommitRequest,
) -> Result<OffsetCommitResponse, ResponseError> {
    turn.check_catalog()?;
    if request.generation_id_or_member_epoch < 0 {
        groups.open(turn, &request.group_id)?;
    } else if groups.get(&request.group_id).is_none() {
        require(version >= 9, ResponseError::IllegalGeneration)?;
        return Err(ResponseError::GroupIdNotFound);
    }
    groups.visit(turn, &request.group_id, |group, turn, _| {
        check_committer(group, turn, version, request)?;
        group.roster.touch(&request.member_id, turn.now.monotonic_ms);
        let mut room = turn.limits.shard_offsets_max.saturating_sub(turn.ledger.offset_count);
        let mut offsets = Vec::new();
        let mut accept = |topic: &str, partition: &OffsetCommitRequestPartition| {
            let id = partition_id(turn, topic, partition.partition_index)?;
            let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
            let fits = metadata.len() <= turn.limits.offset_metadata_bytes_max;
            require(fits, ResponseError::OffsetMetadataTooLarge)?;
            if turn.ledger.committed(&group.id, id).is_none() {
                room = room.checked_sub(1).ok_or(ResponseError::InvalidCommitOffsetSize)?;
            }
            let committed = Committed {
                offset: Offset(partition.committed_offset),
                leader_epoch: partition.committed_leader_epoch,
                metadata: metadata.to_owned(),
                wall_ms: turn.now.wall_ms,
                retention_ms: request.retention_time_ms.try_into().ok(),
            };
            offsets.push((id, committed));
            Ok(())
        };
        let response = commit_response(request, |topic, partition| code(accept(topic, partition)));
        if !offsets.is_empty() {
            let catalog_version = turn.catalog.version;
            turn.record(Change::Commit { group: group.id.clone(), catalog_version, offsets });
        }
        Ok(response)
    })
}

fn check_committer(
    group: &Group,
    turn: &Turn,
    version: i16,
    request: &OffsetCommitRequest,
) -> Result<(), ResponseError> {
    let generation = request.generation_id_or_member_epoch;
    // Tools, and consumers that choose their own partitions, commit without joining.
    if generation < 0 && group.is_empty() {
        return Ok(());
    }
    if let Some(consumers) = &group.consumers {
        let member = consumers.identify(&request.member_id, None)?;
        require(member.is_classic() || version >= 9, ResponseError::UnsupportedVersion)?;
        let partitions = request.topics.iter().flat_map(|topic| {
            let indexes = topic.partitions.iter().map(|it| it.partition_index);
            indexes.filter_map(|index| partition_id(turn, &topic.name, index).ok())
        });
        return member.check_commit(generation, partitions);
    }
    group.check_member(&request.member_id, request.group_instance_id.as_deref(), generation)?;
    require(group.phase != Phase::Syncing, ResponseError::RebalanceInProgress)
}

pub(super) fn commit_response(
    request: &OffsetCommitRequest,
    mut error_code: impl FnMut(&str, &OffsetCommitRequestPartition) -> i16,
) -> OffsetCommitResponse {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(error_code(&topic.name, partition))
        });
        OffsetCommitResponseTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

/// Each partition is listed once however often it is asked for, so a small request cannot
/// multiply stored metadata into a large response.
type Found<'a> = BTreeMap<&'a str, BTreeMap<i32, Option<&'a Committed>>>;

fn find<'a>(
    turn: Option<&'a Turn>,
    group: &str,
    wanted: Option<impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>>,
) -> Found<'a> {
    let mut found = Found::new();
    if let Some(wanted) = wanted {
        for (topic, indexes) in wanted {
            let get = |at| turn?.ledger.committed(group, partition_id(turn?, topic, at).ok()?);
            found.entry(topic).or_default().extend(indexes.iter().map(|at| (*at, get(*at))));
        }
    } else if let Some(turn) = turn {
        for (id, committed) in turn.ledger.offsets(group) {
            let Some(topic) = turn.catalog.topics.by_id(id.topic) else { continue };
            found.entry(&topic.name).or_default().insert(id.index, Some(committed));
        }
    }
    found
}

/// The response has twin types for the same fields, before and from version 8.
macro_rules! fetched {
    ($found:expr, $error_code:expr, $topic:ty, $partition:ty) => {{
        let partition = |(index, committed): (i32, Option<&Committed>)| {
            <$partition>::default()
                .with_partition_index(index)
                .with_committed_offset(committed.map_or(-1, |it| it.offset.0))
                .with_committed_leader_epoch(committed.map_or(-1, |it| it.leader_epoch))
                .with_metadata(Some(text(committed.map_or("", |it| &it.metadata))))
                .with_error_code($error_code)
        };
        let topics = $found.into_iter().map(|(name, partitions)| {
            <$topic>::default()
                .with_name(TopicName(text(name)))
                .with_partitions(partitions.into_iter().map(partition).collect())
        });
        topics.collect()
    }};
}

pub(super) fn fetch(
    groups: &Groups,
    turn: &Turn,
    version: i16,
    request: &OffsetFetchRequest,
) -> Result<OffsetFetchResponse, ResponseError> {
    turn.check_catalog()?;
    Ok(fetch_response(request, version, Ok(turn), |asker| {
        let consumers = groups.get(&asker.group_id).and_then(|group| group.consumers.as_ref());
        // Tools do not say who they are.
        let is_member = asker.member_id.is_some() || asker.member_epoch >= 0;
        consumers.filter(|_| is_member).map_or(Ok(()), |consumers| {
            let id = asker.member_id.as_deref().unwrap_or_default();
            consumers.identify(id, None)?.check_epoch(asker.member_epoch)
        })
    }))
}

pub(super) fn fetch_response(
    request: &OffsetFetchRequest,
    version: i16,
    source: Result<&Turn, ResponseError>,
    check: impl Fn(&OffsetFetchRequestGroup) -> Result<(), ResponseError>,
) -> OffsetFetchResponse {
    let (turn, error_code) = (source.ok(), code(source));
    if version < 8 {
        let wanted = request.topics.as_ref().map(|topics| topics.iter());
        let wanted = wanted.map(|topics| topics.map(|it| (&it.name, &it.partition_indexes)));
        let found = find(turn, &request.group_id, wanted);
        let topics =
            fetched!(found, error_code, OffsetFetchResponseTopic, OffsetFetchResponsePartition);
        return OffsetFetchResponse::default().with_error_code(error_code).with_topics(topics);
    }
    let mut seen = BTreeSet::new();
    let groups = request.groups.iter().filter(|it| seen.insert(it.group_id.as_str()));
    let groups = groups.map(|group| {
        let answer = OffsetFetchResponseGroup::default().with_group_id(group.group_id.clone());
        if let Err(error) = check(group) {
            return answer.with_error_code(error.code());
        }
        let wanted = group.topics.as_ref().map(|topics| topics.iter());
        let wanted = wanted.map(|topics| topics.map(|it| (&it.name, &it.partition_indexes)));
        let found = find(turn, &group.group_id, wanted);
        let topics =
            fetched!(found, error_code, OffsetFetchResponseTopics, OffsetFetchResponsePartitions);
        answer.with_error_code(error_code).with_topics(topics)
    });
    OffsetFetchResponse::default().with_groups(groups.collect())
}

pub(super) fn delete(
    groups: &Groups,
    turn: &mut Turn,
    request: &OffsetDeleteRequest,
) -> Result<OffsetDeleteResponse, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    turn.check_catalog()?;
    let group = groups.get(&request.group_id).ok_or(ResponseError::GroupIdNotFound)?;
    let understood = group.phase == Phase::Empty || group.protocol_type == CONSUMER_PROTOCOL;
    require(understood, ResponseError::NonEmptyGroup)?;
    let subscribed = group.topics(turn.catalog);
    let mut partitions = Vec::new();
    let mut accept = |topic: &str, index| {
        let id = partition_id(turn, topic, index)?;
        let unread = subscribed.as_ref().is_some_and(|topics| !topics.contains(topic));
        require(unread, ResponseError::GroupSubscribedToTopic)?;
        partitions.extend(turn.ledger.committed(&group.id, id).map(|_| id));
        Ok(())
    };
    let topics = request.topics.iter().map(|topic| {
        let results = topic.partitions.iter().map(|partition| {
            OffsetDeleteResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code(accept(&topic.name, partition.partition_index)))
        });
        OffsetDeleteResponseTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(results.collect())
    });
    let response = OffsetDeleteResponse::default().with_topics(topics.collect());
    if !partitions.is_empty() {
        turn.record(Change::DeleteOffsets { group: group.id.clone(), partitions });
    }
    Ok(response)
}

/// Drops the offsets that nobody has read or committed for the retention time, and then an empty
/// group that has none left.
pub(super) fn expire(group: &Group, turn: &mut Turn) {
    let Some(record) = turn.ledger.groups.get(&group.id) else { return };
    let Some(subscribed) = group.topics(turn.catalog) else { return };
    let emptied_wall_ms = match group.phase {
        _ if turn.check_catalog().is_err() => return,
        _ if group.is_empty() => record.generation.settled_wall_ms,
        Phase::Empty | Phase::Stable => i64::MIN,
        Phase::Joining | Phase::Syncing => return,
    };
    let expired = record.offsets.iter().filter(|(id, committed)| {
        let Some(topic) = turn.catalog.topics.by_id(id.topic) else { return true };
        let expires_wall_ms = match committed.retention_ms {
            Some(chosen_ms) => committed.wall_ms.saturating_add_unsigned(chosen_ms),
            None => {
                let used_wall_ms = committed.wall_ms.max(emptied_wall_ms);
                used_wall_ms.saturating_add_unsigned(turn.limits.offset_retention_ms)
            }
        };
        expires_wall_ms <= turn.now.wall_ms && !subscribed.contains(topic.name.as_str())
    });
    let partitions: Vec<_> = expired.map(|(id, _)| *id).collect();
    if group.headcount() == 0 && partitions.len() == record.offsets.len() {
        turn.record(Change::DeleteGroup { group: group.id.clone() });
    } else if !partitions.is_empty() {
        turn.record(Change::DeleteOffsets { group: group.id.clone(), partitions });
    }
}
