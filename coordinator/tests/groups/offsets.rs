use esker_coordinator::Limits;
use esker_metadata::catalog::Command;
use esker_types::{Offset, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::offset_fetch_request::*;
use kafka_protocol::messages::*;

use crate::shard::*;

const DAY_MS: u64 = 86_400_000;

fn outsider() -> JoinGroupResponse {
    JoinGroupResponse::default().with_generation_id(-1)
}

fn store(shard: &mut Shard, request: OffsetCommitRequest) -> Option<ResponseError> {
    error(shard.ask(8, request).topics[0].partitions[0].error_code)
}

fn fetch(shard: &mut Shard) -> OffsetFetchResponse {
    let topic = OffsetFetchRequestTopic::default().with_partition_indexes(vec![0]);
    let topics = ["a", "b"].map(|name| topic.clone().with_name(text(name)));
    let request = OffsetFetchRequest::default().with_group_id(text("g"));
    shard.ask(7, request.with_topics(Some(topics.into())))
}

fn stored(shard: &mut Shard) -> Vec<i64> {
    fetch(shard).topics.iter().map(|topic| topic.partitions[0].committed_offset).collect()
}

#[test]
fn only_the_current_generation_commits() {
    let mut shard = Shard::new(Limits::default());
    let stale = outsider().with_generation_id(4);
    assert_eq!(store(&mut shard, commit(&stale, "a", 1)), Some(IllegalGeneration));
    assert_eq!(store(&mut shard, commit(&outsider(), "a", 1)), None);
    let ann = shard.form(vec![join("", &["range"])]).remove(0);
    assert_eq!(store(&mut shard, commit(&outsider(), "a", 2)), Some(UnknownMemberId));
    assert_eq!(store(&mut shard, commit(&ann, "nowhere", 2)), Some(UnknownTopicOrPartition));
    shard.send(3, join("", &["range"]));
    assert_eq!(store(&mut shard, commit(&ann, "a", 3)), None, "a last commit before rejoining");
    let new_ann = shard.ask(9, join(&ann.member_id, &["range"]));
    assert_eq!(store(&mut shard, commit(&ann, "a", 4)), Some(IllegalGeneration));
    assert_eq!(store(&mut shard, commit(&new_ann, "a", 5)), Some(RebalanceInProgress));
    shard.fail_over();
    assert_eq!(stored(&mut shard), [3, -1]);
}

#[test]
fn epoch_and_metadata_come_back_within_limits() {
    let mut shard = Shard::new(Limits { shard_offsets_max: 1, ..Limits::default() });
    for (size, outcome) in [(1, None), (4096, None), (4097, Some(OffsetMetadataTooLarge))] {
        let mut request = commit(&outsider(), "a", 9);
        request.topics[0].partitions[0].committed_leader_epoch = 5;
        request.topics[0].partitions[0].committed_metadata = Some(text(&"m".repeat(size)));
        assert_eq!(store(&mut shard, request), outcome);
    }
    assert_eq!(store(&mut shard, commit(&outsider(), "b", 1)), Some(InvalidCommitOffsetSize));
    let all = OffsetFetchRequestGroup::default().with_group_id(text("g")).with_topics(None);
    let fetched = shard.ask(9, OffsetFetchRequest::default().with_groups(vec![all]));
    let found = &fetched.groups[0].topics[0].partitions[0];
    assert_eq!((found.committed_offset, found.committed_leader_epoch), (9, 5));
    assert_eq!(found.metadata.as_ref().unwrap().len(), 4096);
}

#[test]
fn offsets_expire_a_week_after_their_last_reader() {
    let mut shard = Shard::new(Limits::default());
    let ann = shard.form(vec![join("", &["range"]).with_session_timeout_ms(1_800_000)]).remove(0);
    store(&mut shard, commit(&ann, "a", 1));
    store(&mut shard, commit(&ann, "b", 2));
    for _ in 0..8 * 96 {
        shard.wait(DAY_MS / 96);
        shard.beat(&ann);
    }
    assert_eq!(stored(&mut shard), [1, -1], "only a is subscribed to");
    shard.wait(7 * DAY_MS);
    shard.fail_over();
    assert_eq!(stored(&mut shard), [1, -1]);
    shard.wait(DAY_MS / 24);
    assert_eq!(stored(&mut shard), [-1, -1]);
    assert_eq!((shard.replicated.groups().count(), shard.coordinator.next_deadline()), (0, None));
}

#[test]
fn offsets_in_use_cannot_be_deleted() {
    let mut shard = Shard::new(Limits::default());
    let ann = shard.form(vec![join("", &["range"])]).remove(0);
    for (name, outcome) in [("a", Some(GroupSubscribedToTopic)), ("b", None)] {
        store(&mut shard, commit(&ann, name, 1));
        let topic = OffsetDeleteRequestTopic::default().with_name(text(name));
        let topics = vec![topic.with_partitions(vec![OffsetDeleteRequestPartition::default()])];
        let request = OffsetDeleteRequest::default().with_group_id(text("g")).with_topics(topics);
        assert_eq!(error(shard.ask(0, request).topics[0].partitions[0].error_code), outcome);
    }
    assert_eq!(stored(&mut shard), [1, -1]);
}

#[test]
fn a_topic_made_again_inherits_nothing_and_a_stale_catalog_loses_nothing() {
    let offsets_left = |shard: &mut Shard| {
        let step = shard.coordinator.drop_deleted_topics(shard.now, &shard.catalog);
        shard.apply_step(step);
        shard.replicated.offsets("g").count()
    };
    let mut shard = Shard::new(Limits::default());
    let stale = shard.catalog.clone();
    store(&mut shard, commit(&outsider(), "a", 1));
    shard.catalog.apply(Command::DeleteTopic(topic_id(1))).unwrap();
    shard.create_topic(3, "a");
    assert_eq!(stored(&mut shard), [-1, -1]);
    assert_eq!(offsets_left(&mut shard), 0);

    store(&mut shard, commit(&outsider(), "a", 2));
    let current = std::mem::replace(&mut shard.catalog, stale);
    shard.fail_over();
    shard.wait(DAY_MS);
    assert_eq!(error(fetch(&mut shard).error_code), Some(CoordinatorLoadInProgress));
    assert_eq!(offsets_left(&mut shard), 1);
    shard.catalog = current;
    assert_eq!(stored(&mut shard), [2, -1]);
}

#[test]
fn a_restore_moves_back_what_is_past_the_end_and_forgets_the_members() {
    let mut shard = Shard::new(Limits::default());
    let ann = shard.form(vec![join("", &["range"])]).remove(0);
    for name in ["a", "b"] {
        let mut request = commit(&ann, name, 50);
        request.topics[0].partitions[0].committed_leader_epoch = 5;
        assert_eq!(store(&mut shard, request), None);
    }
    let mut rewind = |ends: [Option<i64>; 2]| {
        let end_of = |id: PartitionId| ends[usize::from(id.topic == topic_id(2))].map(Offset);
        let moved = shard.replicated.rewind(end_of);
        let offsets = shard.replicated.offsets("g").map(|(_, it)| (it.offset.0, it.leader_epoch));
        (moved.join(" "), offsets.collect::<Vec<_>>())
    };
    assert_eq!(rewind([Some(50), None]), (String::new(), vec![(50, 5), (50, 5)]));
    assert_eq!(rewind([Some(40), Some(60)]), ("g".into(), vec![(40, -1), (50, 5)]));
    assert_eq!(rewind([Some(30), Some(20)]), ("g".into(), vec![(30, -1), (20, -1)]));
    shard.fail_over();
    assert_eq!(shard.describe().group_state.as_str(), "Empty");
    assert_eq!(stored(&mut shard), [30, 20]);
}
