//! Offsets being committed, staged, deleted and expired.

use esker_host::rig::planted;
use esker_types::{Offset, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::*;
use kafka_protocol::messages::offset_delete_response::*;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetDeleteRequest};

use super::embedded::CONSUMER_PROTOCOL;
use super::group::{Group, Phase};
use super::table::Groups;
use crate::message::transaction::Staging;
use crate::step::Context;
use crate::topics::ReadableTopics;
use crate::wire::code;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::offsets::{Committed, Staged};
use esker_coordinator_state::require;

pub(crate) fn partition_id(
    context: &Context,
    topic: &str,
    index: i32,
) -> Result<PartitionId, ResponseError> {
    let topic = context.catalog.readable_by_name(topic).filter(|it| it.partition(index).is_some());
    Ok(PartitionId { topic: topic.ok_or(ResponseError::UnknownTopicOrPartition)?.id, index })
}

pub(crate) fn commit(
    groups: &mut Groups,
    context: &mut Context,
    version: i16,
    request: &OffsetCommitRequest,
) -> Result<OffsetCommitResponse, ResponseError> {
    let missing = if version >= 9 {
        ResponseError::GroupIdNotFound
    } else {
        ResponseError::IllegalGeneration
    };
    open(groups, context, request, missing)?;
    groups.update(context, &request.group_id, |group, context, _| {
        // Tools, and consumers that choose their own partitions, commit without joining.
        if !(request.generation_id_or_member_epoch < 0 && group.is_empty()) {
            check_committer(group, context, version, request)?;
            require(group.phase != Phase::Syncing, ResponseError::RebalanceInProgress)?;
        }
        group.members.touch(&request.member_id, context.now.monotonic_ms);
        let (response, offsets) = accept(context, request, 0);
        if !offsets.is_empty() {
            let catalog_version = context.catalog.version;
            context.record(Change::Commit { group: group.id.clone(), catalog_version, offsets });
        }
        Ok(response)
    })
}

/// Keeps a transaction's offsets aside until its marker comes.
pub(crate) fn stage(
    groups: &mut Groups,
    context: &mut Context,
    staging: &Staging,
) -> Result<OffsetCommitResponse, ResponseError> {
    let &Staging { commit: ref request, producer_id, serial } = staging;
    open(groups, context, request, ResponseError::IllegalGeneration)?;
    groups.update(context, &request.group_id, |group, context, _| {
        // An older producer names no member, and is fenced by its transactional id alone.
        let is_nameless = request.member_id.is_empty() && request.group_instance_id.is_none();
        if !(request.generation_id_or_member_epoch < 0 && (is_nameless || group.is_empty())) {
            check_committer(group, context, i16::MAX, request).map_err(|error| match error {
                ResponseError::StaleMemberEpoch => ResponseError::IllegalGeneration,
                error => error,
            })?;
        }
        let kept = context.state.staged.get(&group.id).and_then(|all| all.get(&producer_id));
        require(kept.is_none_or(|kept| kept.serial <= serial), ResponseError::InvalidTxnState)?;
        let (response, offsets) = accept(context, request, context.state.staged_count);
        if !offsets.is_empty() {
            let staged = Staged::after(
                context.state.staging_sequence,
                serial,
                offsets.into_iter().collect(),
            );
            let (group, catalog_version) = (group.id.clone(), context.catalog.version);
            context.record(Change::Stage { group, producer_id, staged, catalog_version });
        }
        Ok(response)
    })
}

/// Only a commit from outside the group, with a negative generation, can create the group.
fn open(
    groups: &mut Groups,
    context: &Context,
    request: &OffsetCommitRequest,
    missing: ResponseError,
) -> Result<(), ResponseError> {
    context.check_catalog()?;
    match request.generation_id_or_member_epoch < 0 {
        true => groups.open(context, &request.group_id),
        false => require(groups.get(&request.group_id).is_some(), missing),
    }
}

/// The response, and the offsets that are to be stored.
fn accept(
    context: &Context,
    request: &OffsetCommitRequest,
    staged_count: usize,
) -> (OffsetCommitResponse, Vec<(PartitionId, Committed)>) {
    let count = context.state.offset_count + context.state.set_aside.count() + staged_count;
    let (mut capacity, mut offsets) =
        (context.limits.shard_offsets_max.saturating_sub(count), Vec::new());
    let mut accept = |topic: &str, partition: &OffsetCommitRequestPartition| {
        let id = partition_id(context, topic, partition.partition_index)?;
        let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
        let fits = metadata.len() <= context.limits.offset_metadata_bytes_max;
        require(fits, ResponseError::OffsetMetadataTooLarge)?;
        if staged_count > 0 || context.state.committed(&request.group_id, id).is_none() {
            capacity = capacity.checked_sub(1).ok_or(ResponseError::InvalidCommitOffsetSize)?;
        }
        let committed = Committed {
            offset: Offset(partition.committed_offset),
            leader_epoch: partition.committed_leader_epoch,
            metadata: metadata.into(),
            wall_ms: context.now.wall_ms,
            retention_ms: request.retention_time_ms.try_into().ok(),
        };
        offsets.push((id, committed));
        Ok(())
    };
    (commit_response(request, |topic, partition| code(accept(topic, partition))), offsets)
}

fn check_committer(
    group: &Group,
    context: &Context,
    version: i16,
    request: &OffsetCommitRequest,
) -> Result<(), ResponseError> {
    let (id, generation) = (request.member_id.as_str(), request.generation_id_or_member_epoch);
    let Some(consumers) = &group.consumers else {
        let generation =
            if planted("old-generation-commits") { group.generation } else { generation };
        return group.check_member(id, request.group_instance_id.as_deref(), generation);
    };
    let member = consumers.identify(id, None)?;
    require(member.is_classic() || version >= 9, ResponseError::UnsupportedVersion)?;
    let partitions = request.topics.iter().flat_map(|topic| {
        let indexes = topic.partitions.iter().map(|it| it.partition_index);
        indexes.filter_map(|index| partition_id(context, &topic.name, index).ok())
    });
    consumers.check_commit(member, generation, &Vec::from_iter(partitions))
}

pub(crate) fn commit_response(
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

pub(crate) fn delete(
    groups: &Groups,
    context: &mut Context,
    request: &OffsetDeleteRequest,
) -> Result<OffsetDeleteResponse, ResponseError> {
    require(!request.group_id.is_empty(), ResponseError::InvalidGroupId)?;
    context.check_catalog()?;
    let group = groups.get(&request.group_id).ok_or(ResponseError::GroupIdNotFound)?;
    let understood = group.phase == Phase::Empty || group.protocol_type == CONSUMER_PROTOCOL;
    require(understood, ResponseError::NonEmptyGroup)?;
    let subscribed = group.topics(context.catalog);
    let (mut partitions, unstable) = (Vec::new(), context.state.unstable(&group.id));
    let mut accept = |topic: &str, index| {
        let id = partition_id(context, topic, index)?;
        let unread = subscribed.as_ref().is_some_and(|topics| !topics.contains(topic));
        require(unread, ResponseError::GroupSubscribedToTopic)?;
        if context.state.committed(&group.id, id).is_some() || unstable.contains(&id) {
            partitions.push(id);
        }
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
        context.record(Change::DeleteOffsets { group: group.id.clone(), partitions });
    }
    Ok(response)
}
