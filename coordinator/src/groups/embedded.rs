//! Classic consumers' subscriptions and assignments, in the catalog's terms.

use std::collections::BTreeSet;

use bytes::Bytes;
use esker_metadata::catalog::Catalog;
use esker_protocol::consumer::{self, Assignment, Partitions, Subscription};
use esker_types::PartitionId;

use crate::limits::NAME_BYTES_MAX;
use crate::topics::ReadableTopics;
use crate::wire::by_topic;

pub(crate) use esker_protocol::consumer::{PROTOCOL_TYPE as CONSUMER_PROTOCOL, topics};

pub(crate) struct ClassicSubscription {
    pub topics: BTreeSet<String>,
    pub owned: BTreeSet<PartitionId>,
    pub rack: Option<String>,
}

pub(crate) fn subscription(catalog: &Catalog, bytes: &[u8]) -> Option<ClassicSubscription> {
    let Subscription { topics, owned, rack } = consumer::subscription(bytes)?;
    Some(ClassicSubscription {
        topics: topics.into_iter().map(str::to_owned).collect(),
        owned: existing(catalog, owned),
        rack: (1..=NAME_BYTES_MAX).contains(&rack.len()).then(|| rack.to_owned()),
    })
}

/// Also returns `None` if the assignment has user data, because only the assignor that wrote that
/// data could write it again.
pub(crate) fn assignment(catalog: &Catalog, bytes: &[u8]) -> Option<BTreeSet<PartitionId>> {
    let Assignment { partitions, user_data } = consumer::assignment(bytes)?;
    user_data.is_empty().then(|| existing(catalog, partitions))
}

pub(crate) fn encode_assignment<'a>(
    catalog: &Catalog,
    partitions: impl Iterator<Item = &'a PartitionId>,
) -> Bytes {
    let named = |(id, indexes)| Some((catalog.readable_by_id(id)?.name.as_str(), indexes));
    consumer::encode_assignment(&by_topic(partitions).into_iter().filter_map(named).collect())
}

fn existing(catalog: &Catalog, partitions: Partitions) -> BTreeSet<PartitionId> {
    let topics =
        partitions.into_iter().filter_map(|it| Some((catalog.readable_by_name(it.0)?, it.1)));
    let ids = topics.flat_map(|(topic, indexes)| {
        let indexes = indexes.into_iter().filter(|index| topic.partition(*index).is_some());
        indexes.map(|index| PartitionId { topic: topic.id, index })
    });
    ids.collect()
}
