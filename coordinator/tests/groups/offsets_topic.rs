//! What a reader of `__consumer_offsets` sees.

use std::collections::BTreeMap;

use esker_coordinator::offsets_topic::{OffsetsPartition, Record};
use esker_coordinator::transactions::{Producer, Staging, TransactionMarker};
use esker_coordinator::{CoordinatorState, Limits, OFFSETS_TOPIC, Request, Response};
use esker_metadata::catalog::{Command, FeatureLevel};
use esker_types::Offset;
use esker_types::envelope::{pack, unpack};
use kafka_protocol::messages::*;

use crate::chaos::act;
use crate::member::consumer;
use crate::shard::*;

const OFFSET_OF_A: &[u8] = b"\0\x01\0\x01g\0\x01a\0\0\0\0";
const OFFSET_OF_B: &[u8] = b"\0\x01\0\x01g\0\x01b\0\0\0\0";
const CLASSIC_GROUP: &[u8] = b"\0\x02\0\x01g";

/// Keeps the latest value of each key, as a lag tool does.
#[derive(Default)]
struct Reader {
    position: Offset,
    values: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Reader {
    fn read(&mut self, state: &CoordinatorState) -> Vec<Record> {
        let records = Vec::from_iter(OffsetsPartition(state).records_from(self.position));
        for record in &records {
            assert!(record.offset >= self.position);
            self.position = record.offset + 1;
            match &record.value {
                Some(value) => self.values.insert(record.key.clone(), value.clone()),
                None => self.values.remove(&record.key),
            };
        }
        assert_eq!(self.position, OffsetsPartition(state).end(), "the last record is missing");
        records
    }

    /// Each new record's key, and the number at the start of its value.
    #[track_caller]
    fn expect(&mut self, shard: &Shard, expected: &[(&[u8], Option<i64>)]) {
        let number = |value: &Vec<u8>| i64::from_be_bytes(value[2..10].try_into().unwrap());
        let records = self.read(&shard.replicated);
        let read = records.iter().map(|it| (&it.key[..], it.value.as_ref().map(number)));
        assert_eq!(Vec::from_iter(read), expected);
    }
}

fn commit_outside(topic: &str, offset: i64) -> OffsetCommitRequest {
    commit(&JoinGroupResponse::default().with_generation_id(-1), topic, offset)
}

fn store(shard: &mut Shard, topic: &str, offset: i64) {
    let response = shard.ask(8, commit_outside(topic, offset));
    assert_eq!(response.topics[0].partitions[0].error_code, 0);
}

fn follow_catalog(shard: &mut Shard) {
    let step = shard.coordinator.follow_catalog(shard.now, &shard.catalog);
    shard.apply_step(step);
}

#[test]
fn a_reader_that_keeps_up_agrees_with_one_that_starts_from_a_snapshot() {
    let mut key_types = BTreeMap::<u8, usize>::new();
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut shard = Shard::new(Limits { initial_rebalance_delay_ms: 0, ..Limits::default() });
        shard.keep_offsets_for("2");
        let (mut reader, mut member) = (Reader::default(), JoinGroupResponse::default());
        for _ in 0..200 {
            match random.u8(..40) {
                0 => shard.fail_over(),
                1..8 => shard.wait(random.u64(1..20_000)),
                _ => act(&mut shard, &mut random, &member),
            }
            for response in std::mem::take(&mut shard.replies).into_values() {
                match response {
                    Response::JoinGroup(it) if matches!(it.error_code, 0 | 79) => member = it,
                    _ => {}
                }
            }
            for record in reader.read(&shard.replicated) {
                *key_types.entry(record.key[1]).or_default() += 1;
            }
            let snapshot: CoordinatorState = unpack(&pack(&shard.replicated)).unwrap();
            assert_eq!(snapshot, shard.replicated, "seed {seed}");
            let mut fresh = Reader::default();
            fresh.read(&snapshot);
            assert_eq!(fresh.values, reader.values, "seed {seed}");
        }
        shard.wait(3_600_000);
        reader.read(&shard.replicated);
        assert_eq!(reader.values, BTreeMap::new(), "seed {seed}: an expired key has no tombstone");
    }
    assert_eq!(Vec::from_iter(key_types.into_keys()), [1, 2, 3, 5, 8]);
}

#[test]
fn the_log_starts_with_the_stored_offsets_once_the_level_allows_it() {
    let (mut shard, mut reader) = (Shard::new(Limits::default()), Reader::default());
    follow_catalog(&mut shard);
    assert_eq!(shard.changes, 0, "a shard without groups has stored something");
    shard.catalog.feature_level = FeatureLevel::FIRST;
    store(&mut shard, "b", 1);
    store(&mut shard, "a", 2);
    assert_eq!(shard.changes, 2, "the first release could not apply a change");
    reader.expect(&shard, &[]);
    shard.catalog.feature_level = FeatureLevel::LATEST;
    follow_catalog(&mut shard);
    reader.expect(&shard, &[(OFFSET_OF_A, Some(2)), (OFFSET_OF_B, Some(1))]);
}

#[test]
fn a_transactions_offset_appears_only_when_it_commits() {
    let (mut shard, mut reader) = (Shard::new(Limits::default()), Reader::default());
    let producer = Producer { id: 7, epoch: 0 };
    for (serial, commits) in [(1, false), (2, true)] {
        let commit = commit_outside("a", serial as i64);
        shard.send(5, Request::Stage(Staging { commit, producer_id: producer.id, serial }));
        reader.expect(&shard, &[]);
        shard.fail_over();
        shard.send(
            0,
            Request::Mark(
                "g".into(),
                TransactionMarker { producer, serial, commits, commit: None },
            ),
        );
    }
    reader.expect(&shard, &[(OFFSET_OF_A, Some(2))]);
}

#[test]
fn a_deleted_topics_tombstone_precedes_its_successors_offset() {
    let (mut shard, mut reader) = (Shard::new(Limits::default()), Reader::default());
    store(&mut shard, "a", 1);
    store(&mut shard, "b", 2);
    reader.expect(&shard, &[(OFFSET_OF_A, Some(1)), (OFFSET_OF_B, Some(2))]);
    shard.catalog.apply(Command::DeleteTopic(topic_id(1))).unwrap();
    shard.create_topic(3, "a");
    store(&mut shard, "a", 3);
    reader.expect(&shard, &[(OFFSET_OF_A, None), (OFFSET_OF_A, Some(3))]);
    shard.ask(2, DeleteGroupsRequest::default().with_groups_names(vec![text("g")]));
    reader.expect(&shard, &[(OFFSET_OF_B, None), (OFFSET_OF_A, None), (CLASSIC_GROUP, None)]);
}

#[test]
fn a_group_whose_offsets_went_first_still_gets_a_tombstone() {
    let (mut shard, mut reader) = (Shard::new(Limits::default()), Reader::default());
    store(&mut shard, "a", 1);
    shard.catalog.apply(Command::DeleteTopic(topic_id(1))).unwrap();
    follow_catalog(&mut shard);
    shard.ask(2, DeleteGroupsRequest::default().with_groups_names(vec![text("g")]));
    reader.expect(&shard, &[(OFFSET_OF_A, None), (CLASSIC_GROUP, None)]);
}

#[test]
fn a_chosen_retention_time_is_written_in_version_one() {
    let mut shard = Shard::new(Limits::default());
    shard.wait(1);
    shard.ask(2, commit_outside("a", 9).with_retention_time_ms(4));
    let value = Reader::default().read(&shard.replicated).remove(0).value.unwrap();
    assert_eq!(value, b"\0\x01\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x05");
}

#[test]
fn a_restore_repeats_every_record_beyond_what_the_old_cluster_served() {
    let (mut shard, mut reader) = (Shard::new(Limits::default()), Reader::default());
    store(&mut shard, "a", 50);
    let published = shard.replicated.clone();
    (51..60).for_each(|offset| store(&mut shard, "a", offset));
    reader.expect(&shard, &[(OFFSET_OF_A, Some(59))]);
    shard.replicated = published;
    shard.replicated.rewind(|_| Some(Offset(40)));
    reader.expect(&shard, &[(OFFSET_OF_A, Some(40))]);
}

#[test]
fn an_epoch_ends_where_the_next_leaders_records_begin() {
    let mut shard = Shard::new(Limits::default());
    store(&mut shard, "a", 1);
    shard.fail_over();
    shard.fail_over();
    store(&mut shard, "b", 1);
    let partition = OffsetsPartition(&shard.replicated);
    assert_eq!(Vec::from_iter(partition.records_from(Offset(0)).map(|it| it.leader_epoch)), [1, 3]);
    let ends = [-1, 0, 1, 2, 3, 4, 5].map(|epoch| partition.end_of_epoch(epoch, 4));
    let end = |epoch, offset| Some((epoch, Offset(offset)));
    assert_eq!(ends, [None, end(0, 0), end(1, 1), end(1, 1), end(3, 2), end(4, 2), None]);
}

/// Kafka's clients leave internal topics out of their own patterns, but its broker does not.
#[test]
fn a_pattern_that_the_server_resolves_can_match_the_topic() {
    let (mut shard, mut member) = (Shard::new(Limits::default()), consumer("m"));
    (member.topics, member.pattern) = (Vec::new(), Some("__.*"));
    assert_eq!(member.step(&mut shard), None);
    assert_eq!(member.owned.len(), 4);
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![text("g")]);
    let described = shard.ask(1, request).groups.remove(0).members.remove(0);
    assert_eq!(described.assignment.topic_partitions[0].topic_name.as_str(), OFFSETS_TOPIC);
}
