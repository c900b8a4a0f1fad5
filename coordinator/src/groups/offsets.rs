//! Offsets being committed, staged, deleted and expired.

use esker_host::rig::planted;
use esker_segment::{Offset, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::*;
use kafka_protocol::messages::offset_delete_response::*;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetDeleteRequest};

use super::coordinator::Groups;
use super::embedded::CONSUMER_PROTOCOL;
use super::group::{Group, Phase};
use super::{Change, Committed, Staged, Staging, Turn, code, require};

pub(super) fn partition_id(
    turn: &Turn,
    topic: &str,
    index: i32,
) -> Result<PartitionId, ResponseError> {
    let topic = turn.catalog.topics.by_name(topic).filter(|it| it.partition(index).is_some());
    Ok(PartitionId { topic: topic.ok_or(ResponseError::UnknownTopicOrPartition)?.id, index })
}

pub(super) fn commit(
    groups: &mut Groups,
    turn: &mut Turn,
    version: i16,
    request: &OffsetCommitRequest,
) -> Result<OffsetCommitResponse, ResponseError> {
    let missing = if version >= 9 {
        ResponseError::GroupIdNotFound
    } else {
        ResponseError::IllegalGeneration
    };
    open(groups, turn, request, missing)?;
    groups.visit(turn, &request.group_id, |group, turn, _| {
        // Tools, and consumers that choose their own partitions, commit without joining.
        if !(request.generation_id_or_member_epoch < 0 && group.is_empty()) {
            check_committer(group, turn, version, request)?;
            require(group.phase != Phase::Syncing, ResponseError::RebalanceInProgress)?;
        }
        group.roster.touch(&request.member_id, turn.now.monotonic_ms);
        let (response, offsets) = accept(turn, request, 0);
        if !offsets.is_empty() {
            let catalog_version = turn.catalog.version;
            turn.record(Change::Commit { group: group.id.clone(), catalog_version, offsets });
        }
        Ok(response)
    })
}

/// Keeps a transaction's offsets aside until its marker comes.
pub(super) fn stage(
    groups: &mut Groups,
    turn: &mut Turn,
    staging: &Staging,
) -> Result<OffsetCommitResponse, ResponseError> {
    let &Staging { commit: ref request, producer_id, serial } = staging;
    open(groups, turn, request, ResponseError::IllegalGeneration)?;
    groups.visit(turn, &request.group_id, |group, turn, _| {
        // An older producer names no member, and is fenced by its transactional id alone.
        let is_nameless = request.member_id.is_empty() && request.group_instance_id.is_none();
        if !(request.generation_id_or_member_epoch < 0 && (is_nameless || group.is_empty())) {
            check_committer(group, turn, i16::MAX, request).map_err(|error| match error {
                ResponseError::StaleMemberEpoch => ResponseError::IllegalGeneration,
                error => error,
            })?;
        }
        let kept = turn.ledger.staged.get(&group.id).and_then(|all| all.get(&producer_id));
        require(kept.is_none_or(|kept| kept.serial <= serial), ResponseError::InvalidTxnState)?;
        let (response, offsets) = accept(turn, request, turn.ledger.staged_count);
        if !offsets.is_empty() {
            let staged = Staged::after(turn.ledger, serial, offsets.into_iter().collect());
            let (group, catalog_version) = (group.id.clone(), turn.catalog.version);
            turn.record(Change::Stage { group, producer_id, staged, catalog_version });
        }
        Ok(response)
    })
}

/// Only one who commits without having joined can be the first to name a group.
fn open(
    groups: &mut Groups,
    turn: &Turn,
    request: &OffsetCommitRequest,
    missing: ResponseError,
) -> Result<(), ResponseError> {
    turn.check_catalog()?;
    match request.generation_id_or_member_epoch < 0 {
        true => groups.open(turn, &request.group_id),
        false => require(groups.get(&request.group_id).is_some(), missing),
    }
}

/// The response, and the offsets that are to be stored.
fn accept(
    turn: &Turn,
    request: &OffsetCommitRequest,
    staged_count: usize,
) -> (OffsetCommitResponse, Vec<(PartitionId, Committed)>) {
    let count = turn.ledger.offset_count + staged_count;
    let (mut room, mut offsets) = (turn.limits.shard_offsets_max.saturating_sub(count), Vec::new());
    let mut accept = |topic: &str, partition: &OffsetCommitRequestPartition| {
        let id = partition_id(turn, topic, partition.partition_index)?;
        let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
        let fits = metadata.len() <= turn.limits.offset_metadata_bytes_max;
        require(fits, ResponseError::OffsetMetadataTooLarge)?;
        if staged_count > 0 || turn.ledger.committed(&request.group_id, id).is_none() {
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
    (commit_response(request, |topic, partition| code(accept(topic, partition))), offsets)
}

fn check_committer(
    group: &Group,
    turn: &Turn,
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
        indexes.filter_map(|index| partition_id(turn, &topic.name, index).ok())
    });
    consumers.check_commit(member, generation, &Vec::from_iter(partitions))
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
    let (mut partitions, unstable) = (Vec::new(), turn.ledger.unstable(&group.id));
    let mut accept = |topic: &str, index| {
        let id = partition_id(turn, topic, index)?;
        let unread = subscribed.as_ref().is_some_and(|topics| !topics.contains(topic));
        require(unread, ResponseError::GroupSubscribedToTopic)?;
        if turn.ledger.committed(&group.id, id).is_some() || unstable.contains(&id) {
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
        turn.record(Change::DeleteOffsets { group: group.id.clone(), partitions });
    }
    Ok(response)
}

/// Drops the offsets that nobody has read or committed for the retention time, and then an empty
/// group that has none left.
pub(super) fn expire(group: &Group, turn: &mut Turn) {
    let record = turn.ledger.groups.get(&group.id);
    let Some(record) = record.filter(|_| !turn.ledger.staged.contains_key(&group.id)) else {
        return;
    };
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
        expires_wall_ms <= turn.now.expiry_ms && !subscribed.contains(topic.name.as_str())
    });
    let partitions: Vec<_> = expired.map(|(id, _)| *id).collect();
    if group.headcount() == 0 && partitions.len() == record.offsets.len() {
        turn.record(Change::DeleteGroup { group: group.id.clone() });
    } else if !partitions.is_empty() {
        turn.record(Change::DeleteOffsets { group: group.id.clone(), partitions });
    }
}
