//! Requests that name a partition more than once.
//!
//! Kafka puts a request's partitions into a map, so the last entry for a partition counts, and the
//! partition is answered once. That also bounds a request's work by the partitions that exist.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use kafka_protocol::messages::{
    TopicName, alter_share_group_offsets_request, delete_records_request, fetch_request,
    list_offsets_request, offset_commit_request, offset_delete_request, produce_request,
    txn_offset_commit_request,
};
use uuid::Uuid;

/// A topic of a request, with an entry for each of its partitions.
pub trait TopicEntry {
    type Partition;

    /// The topic's name and id. A request has one of them, and the other is empty.
    fn key(&self) -> (TopicName, Uuid);
    fn partitions(&mut self) -> &mut Vec<Self::Partition>;
    fn index(partition: &Self::Partition) -> i32;
}

/// Keeps only the last entry for each partition, in the place of the first. Returns the places of
/// those that were repeated, counting through the remaining partitions of all topics.
pub fn drop_repeats<T: TopicEntry>(topics: &mut Vec<T>) -> BTreeSet<usize> {
    let mut repeated = BTreeSet::new();
    if !names_anything_twice(topics) {
        return repeated;
    }
    // Topics are numbered, so that a long name is not compared for each of its partitions.
    let mut numbers = BTreeMap::<(TopicName, Uuid), usize>::new();
    // For each partition: its topic's place, its place in that topic, and its place among all.
    let mut places = BTreeMap::<(usize, i32), [usize; 3]>::new();
    for mut topic in take(topics) {
        let next_number = numbers.len();
        let number = *numbers.entry(topic.key()).or_insert(next_number);
        let entries = take(topic.partitions());
        let (had_entries, last) = (!entries.is_empty(), topics.len());
        topics.push(topic);
        for entry in entries {
            let next_place = places.len();
            match places.entry((number, T::index(&entry))) {
                Entry::Occupied(first) => {
                    let [of_topic, in_topic, among_all] = *first.get();
                    topics[of_topic].partitions()[in_topic] = entry;
                    repeated.insert(among_all);
                }
                Entry::Vacant(first) => {
                    let kept = topics[last].partitions();
                    first.insert([last, kept.len(), next_place]);
                    kept.push(entry);
                }
            }
        }
        if had_entries && topics[last].partitions().is_empty() {
            topics.pop();
        }
    }
    repeated
}

/// Whether a topic has two entries, or a partition has. This spares ordinary requests the maps.
fn names_anything_twice<T: TopicEntry>(topics: &mut [T]) -> bool {
    if topics.len() > 1 && has_duplicates(topics.iter().map(T::key).collect()) {
        return true;
    }
    topics.iter_mut().any(|topic| {
        let partitions = topic.partitions();
        partitions.len() > 1 && has_duplicates(partitions.iter().map(T::index).collect())
    })
}

fn has_duplicates<K: Ord>(mut keys: Vec<K>) -> bool {
    keys.sort_unstable();
    keys.windows(2).any(|pair| pair[0] == pair[1])
}

/// Each row has a topic's type, its name, its id if it has one, its partitions with their type, and
/// a partition's index.
macro_rules! topic_entries {
    (@id $topic:ident) => { Uuid::nil() };
    (@id $topic:ident $id:ident) => { $topic.$id };
    ($($module:ident::$topic:ident: $name:ident $(or $id:ident)?,
        $partitions:ident of $partition:ident by $index:ident;)*) => {$(
        impl TopicEntry for $module::$topic {
            type Partition = $module::$partition;

            fn key(&self) -> (TopicName, Uuid) {
                (self.$name.clone(), topic_entries!(@id self $($id)?))
            }

            fn partitions(&mut self) -> &mut Vec<Self::Partition> {
                &mut self.$partitions
            }

            fn index(partition: &Self::Partition) -> i32 {
                partition.$index
            }
        }
    )*};
}

topic_entries! {
    produce_request::TopicProduceData: name or topic_id,
        partition_data of PartitionProduceData by index;
    fetch_request::FetchTopic: topic or topic_id, partitions of FetchPartition by partition;
    list_offsets_request::ListOffsetsTopic: name,
        partitions of ListOffsetsPartition by partition_index;
    delete_records_request::DeleteRecordsTopic: name,
        partitions of DeleteRecordsPartition by partition_index;
    offset_commit_request::OffsetCommitRequestTopic: name or topic_id,
        partitions of OffsetCommitRequestPartition by partition_index;
    txn_offset_commit_request::TxnOffsetCommitRequestTopic: name,
        partitions of TxnOffsetCommitRequestPartition by partition_index;
    offset_delete_request::OffsetDeleteRequestTopic: name,
        partitions of OffsetDeleteRequestPartition by partition_index;
    alter_share_group_offsets_request::AlterShareGroupOffsetsRequestTopic: topic_name,
        partitions of AlterShareGroupOffsetsRequestPartition by partition_index;
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

    use super::*;

    /// Each partition is an index and an offset.
    fn topic(name: &'static str, id: u128, partitions: &[(i32, i64)]) -> FetchTopic {
        let partitions = partitions.iter().map(|&(index, offset)| {
            FetchPartition::default().with_partition(index).with_fetch_offset(offset)
        });
        FetchTopic::default()
            .with_topic(TopicName(name.into()))
            .with_topic_id(Uuid::from_u128(id))
            .with_partitions(partitions.collect())
    }

    #[test]
    fn the_last_entry_for_a_partition_takes_the_place_of_the_first() {
        let mut topics = vec![
            topic("a", 0, &[(0, 1), (1, 2), (0, 3)]),
            topic("b", 0, &[(0, 4)]),
            topic("a", 0, &[(0, 5)]),
            topic("c", 0, &[]),
            topic("a", 0, &[(2, 6), (2, 7)]),
            topic("", 1, &[(0, 8)]),
            topic("", 2, &[(0, 9)]),
        ];
        assert_eq!(drop_repeats(&mut topics), BTreeSet::from([0, 3]));
        let expected = [
            topic("a", 0, &[(0, 5), (1, 2)]),
            topic("b", 0, &[(0, 4)]),
            topic("c", 0, &[]),
            topic("a", 0, &[(2, 7)]),
            topic("", 1, &[(0, 8)]),
            topic("", 2, &[(0, 9)]),
        ];
        assert_eq!(topics, expected);
    }

    #[test]
    fn only_a_request_that_names_something_twice_is_rebuilt() {
        let distinct = topic("a", 0, &[(2, 0), (0, 0), (1, 0)]);
        let mut topics = vec![distinct.clone(), topic("b", 0, &[(0, 0)])];
        let before = topics[0].partitions.as_ptr();
        assert!(drop_repeats(&mut topics).is_empty());
        assert_eq!(topics[0].partitions.as_ptr(), before);

        let mut topics = vec![distinct, topic("a", 0, &[(0, 0)])];
        assert_eq!(drop_repeats(&mut topics), BTreeSet::from([1]));
        let mut topics = vec![topic("a", 0, &[(0, 0), (1, 0), (0, 0)])];
        assert_eq!(drop_repeats(&mut topics), BTreeSet::from([0]));
    }
}
