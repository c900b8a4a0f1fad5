//! Small conversions for building Kafka's responses.

use std::collections::BTreeMap;

use esker_types::{PartitionId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

pub(crate) fn code<T>(result: Result<T, ResponseError>) -> i16 {
    result.err().map_or(0, |error| error.code())
}

pub(crate) fn by_topic<'a>(
    partitions: impl Iterator<Item = &'a PartitionId>,
) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.for_each(|id| topics.entry(id.topic).or_default().push(id.index));
    topics
}

pub(crate) fn text(string: &str) -> StrBytes {
    StrBytes::from_string(string.to_owned())
}

/// Read, Delete, Describe, DescribeConfigs and AlterConfigs: all that can be done to a group.
pub(crate) const GROUP_OPERATIONS: i32 = 1 << 3 | 1 << 6 | 1 << 8 | 1 << 10 | 1 << 11;
