//! The subscriptions and assignments that classic consumers put inside their requests.
//!
//! The protocol crate's decoders are not used, because they allocate whatever a count claims.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes};
use esker_segment::PartitionId;

use super::{NAME_BYTES_MAX, by_topic};
use crate::catalog::Catalog;

pub(super) const CONSUMER_PROTOCOL: &str = "consumer";

pub(super) struct Said {
    pub topics: BTreeSet<String>,
    pub owned: BTreeSet<PartitionId>,
    pub rack: Option<String>,
}

/// Every version of a subscription starts with its version and its topics.
pub(super) fn topics<'a>(bytes: &mut &'a [u8]) -> Option<Vec<&'a str>> {
    bytes.try_get_i16().ok()?;
    (0..bytes.try_get_u32().ok()?).map(|_| string(bytes)).collect()
}

/// Later versions only add fields.
pub(super) fn subscription(catalog: &Catalog, mut bytes: &[u8]) -> Option<Said> {
    let version = i16::from_be_bytes(*bytes.first_chunk()?);
    let topics = topics(&mut bytes)?.into_iter().map(str::to_owned).collect();
    prefixed(4, &mut bytes)?;
    let owned = if version >= 1 { partitions(catalog, &mut bytes)? } else { BTreeSet::new() };
    let rack = if version >= 3 { string(&mut bytes.get(4..)?)? } else { "" };
    let rack = (1..=NAME_BYTES_MAX).contains(&rack.len()).then(|| rack.to_owned());
    Some(Said { topics, owned, rack })
}

/// `None` too if it has user data, which only the assignor that wrote it could write again.
pub(super) fn assignment(catalog: &Catalog, bytes: &[u8]) -> Option<BTreeSet<PartitionId>> {
    if bytes.is_empty() {
        return Some(BTreeSet::new());
    }
    let bytes = &mut bytes.get(2..)?;
    let partitions = partitions(catalog, bytes)?;
    prefixed(4, bytes)?.is_empty().then_some(partitions)
}

/// In version 0, which every client reads, and from which no later one differs.
pub(super) fn encode_assignment<'a>(
    catalog: &Catalog,
    partitions: impl Iterator<Item = &'a PartitionId>,
) -> Bytes {
    let topics = by_topic(partitions).into_iter();
    let topics = topics.filter_map(|(id, indexes)| Some((catalog.topics.by_id(id)?, indexes)));
    let (topics, mut out) = (Vec::from_iter(topics), vec![0, 0]);
    out.put_u32(topics.len() as u32);
    for (topic, indexes) in topics {
        out.put_u16(topic.name.len() as u16);
        out.put_slice(topic.name.as_bytes());
        out.put_u32(indexes.len() as u32);
        indexes.into_iter().for_each(|index| out.put_i32(index));
    }
    out.put_i32(-1);
    out.into()
}

/// Leaves out those that do not exist.
fn partitions(catalog: &Catalog, bytes: &mut &[u8]) -> Option<BTreeSet<PartitionId>> {
    let mut partitions = BTreeSet::new();
    for _ in 0..bytes.try_get_i32().ok()? {
        let topic = catalog.topics.by_name(string(bytes)?);
        for _ in 0..bytes.try_get_i32().ok()? {
            let index = bytes.try_get_i32().ok()?;
            let topic = topic.filter(|topic| topic.partition(index).is_some());
            partitions.extend(topic.map(|topic| PartitionId { topic: topic.id, index }));
        }
    }
    Some(partitions)
}

fn string<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    str::from_utf8(prefixed(2, bytes)?).ok()
}

/// Null counts as empty.
fn prefixed<'a>(width_bytes: usize, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(bytes.try_get_int(width_bytes).ok()?).unwrap_or(0);
    bytes.split_off(..length)
}
