//! Keys and values in the schemas of Kafka's group coordinator.
//!
//! A key begins with its type, and a value with its version.
//!
//! | Key type | Kafka's schema | Value version |
//! |---|---|---|
//! | 1 | OffsetCommit | 3, or 1 if the client chose a retention time |
//! | 2 | GroupMetadata | 3 |
//! | 3 | ConsumerGroupMetadata | 0 |
//! | 5 | ConsumerGroupMemberMetadata | 0 |
//! | 8 | ConsumerGroupCurrentMemberAssignment | 0 |
//!
//! Version 4 of the first two adds only tagged fields, and older lag tools skip such records.

use bytes::BufMut;
use esker_types::PartitionId;

use crate::wire::by_topic;
use esker_coordinator_state::consumer::Consumer;
use esker_coordinator_state::generation::{Generation, MemberAssignment};
use esker_coordinator_state::offsets::Committed;
use esker_coordinator_state::offsets_log::{Entry, Subject};
use esker_coordinator_state::stored_group::StoredGroup;

/// Kafka's `MemberState`.
const STABLE: i8 = 0;
const UNREVOKED_PARTITIONS: i8 = 1;
const NO_TAGGED_FIELDS: u8 = 0;

pub(super) fn key(entry: &Entry) -> Vec<u8> {
    let mut out = Writer::classic(match entry.subject {
        Subject::Offset(..) => 1,
        Subject::ClassicGroup => 2,
        Subject::ConsumerGroup => 3,
        Subject::Member(_) => 5,
        Subject::Assignment(_) => 8,
    });
    out.string(&entry.group);
    match &entry.subject {
        Subject::Offset(_, index) => {
            out.string(entry.topic.as_deref().unwrap_or_default());
            out.bytes.put_i32(*index);
        }
        Subject::Member(id) | Subject::Assignment(id) => out.string(id),
        Subject::ClassicGroup | Subject::ConsumerGroup => {}
    }
    out.bytes
}

pub(super) fn value(group: &StoredGroup, subject: &Subject) -> Option<Vec<u8>> {
    let member = |id: &str| group.membership.as_ref()?.members.get(id);
    let written = match subject {
        &Subject::Offset(topic, index) => offset(group.offsets.get(&PartitionId { topic, index })?),
        Subject::ClassicGroup => classic_group(&group.generation),
        Subject::ConsumerGroup => consumer_group(group.membership.as_ref()?.epoch),
        Subject::Member(id) => consumer(member(id)?),
        Subject::Assignment(id) => assignment(member(id)?),
    };
    Some(written.bytes)
}

fn offset(committed: &Committed) -> Writer {
    let mut out = Writer::classic(if committed.retention_ms.is_some() { 1 } else { 3 });
    out.bytes.put_i64(committed.offset.0);
    if committed.retention_ms.is_none() {
        out.bytes.put_i32(committed.leader_epoch);
    }
    out.string(&committed.metadata);
    out.bytes.put_i64(committed.wall_ms);
    if let Some(retention_ms) = committed.retention_ms {
        out.bytes.put_i64(committed.wall_ms.saturating_add_unsigned(retention_ms));
    }
    out
}

fn classic_group(generation: &Generation) -> Writer {
    let mut out = Writer::classic(3);
    out.string(&generation.protocol_type);
    out.bytes.put_i32(generation.id);
    for name in [&generation.protocol, &generation.leader] {
        out.nullable_string((!generation.members.is_empty()).then_some(name.as_str()));
    }
    out.bytes.put_i64(generation.settled_wall_ms);
    out.length(generation.members.len());
    for (id, MemberAssignment { profile, assignment }) in &generation.members {
        out.string(id);
        out.nullable_string(profile.instance_id.as_deref());
        out.string(&profile.client_id);
        out.string(&profile.client_host);
        out.timeout(profile.rebalance_timeout_ms);
        out.timeout(profile.session_timeout_ms);
        out.blob(&profile.metadata(&generation.protocol));
        out.blob(assignment);
    }
    out
}

fn consumer_group(epoch: i32) -> Writer {
    let mut out = Writer::flexible(0);
    out.bytes.put_i32(epoch);
    out.bytes.put_u8(NO_TAGGED_FIELDS);
    out
}

fn consumer(member: &Consumer) -> Writer {
    let Consumer { profile, subscription, .. } = member;
    let mut out = Writer::flexible(0);
    out.nullable_string(profile.instance_id.as_deref());
    out.nullable_string(member.rack.as_deref());
    out.string(&profile.client_id);
    out.string(&profile.client_host);
    out.length(subscription.topics.len());
    subscription.topics.iter().for_each(|topic| out.string(topic));
    out.string(subscription.pattern.as_deref().unwrap_or_default());
    out.timeout(profile.rebalance_timeout_ms);
    out.nullable_string(member.assignor.map(|assignor| assignor.name()));
    out.bytes.put_u8(NO_TAGGED_FIELDS);
    out
}

fn assignment(member: &Consumer) -> Writer {
    let mut out = Writer::flexible(0);
    out.bytes.put_i32(member.epoch);
    out.bytes.put_i32(member.previous_epoch);
    out.bytes.put_i8(if member.revoking.is_empty() { STABLE } else { UNREVOKED_PARTITIONS });
    for partitions in [&member.assigned, &member.revoking] {
        let topics = by_topic(partitions.keys());
        out.length(topics.len());
        for (topic, indexes) in topics {
            out.bytes.put_slice(topic.0.as_bytes());
            out.length(indexes.len());
            indexes.into_iter().for_each(|index| out.bytes.put_i32(index));
            out.bytes.put_u8(NO_TAGGED_FIELDS);
        }
    }
    out.bytes.put_u8(NO_TAGGED_FIELDS);
    out
}

struct Writer {
    bytes: Vec<u8>,
    /// Whether lengths are written as varints, and one too high.
    is_flexible: bool,
}

impl Writer {
    fn classic(prefix: i16) -> Writer {
        Writer { bytes: prefix.to_be_bytes().into(), is_flexible: false }
    }

    fn flexible(prefix: i16) -> Writer {
        Writer { is_flexible: true, ..Writer::classic(prefix) }
    }

    /// The length of an array or of a byte string.
    fn length(&mut self, length: usize) {
        if !self.is_flexible {
            return self.bytes.put_u32(length as u32);
        }
        let mut rest = length + 1;
        while rest >= 0x80 {
            self.bytes.put_u8(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.bytes.put_u8(rest as u8);
    }

    /// Kafka reads no string of over 32,767 bytes, so a longer one is cut.
    fn string(&mut self, string: &str) {
        let kept =
            (0..=string.len().min(i16::MAX as usize)).rfind(|at| string.is_char_boundary(*at));
        let string = &string[..kept.unwrap_or(0)];
        if self.is_flexible {
            self.length(string.len());
        } else {
            self.bytes.put_u16(string.len() as u16);
        }
        self.bytes.put_slice(string.as_bytes());
    }

    fn nullable_string(&mut self, string: Option<&str>) {
        match string {
            Some(string) => self.string(string),
            None if self.is_flexible => self.bytes.put_u8(0),
            None => self.bytes.put_i16(-1),
        }
    }

    fn blob(&mut self, blob: &[u8]) {
        self.length(blob.len());
        self.bytes.put_slice(blob);
    }

    fn timeout(&mut self, timeout_ms: u64) {
        self.bytes.put_i32(timeout_ms.try_into().unwrap_or(i32::MAX));
    }
}
