//! Requests that repeat their entries, have very many, or ask for a huge response.

use esker_client::{Client, Connection, Offsets, text};
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Esker, WAIT_LIMIT, eventually};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    ApiVersionsRequest, DescribeConfigsRequest, DescribeGroupsRequest, FindCoordinatorRequest,
    JoinGroupRequest, OffsetCommitRequest, OffsetFetchRequest, ProduceRequest,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::log::{
    Entry, FOREVER, LATEST, LONG_AGO_MS, Log, batch, fetch_request, list_offsets_request,
};

const REPEATS: usize = 2000;

/// Starts a node whose topic has one record.
async fn start(esker: Esker) -> (Esker, Log, Connection) {
    let esker = esker.start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let mut log = Log::create(&client, "events", &[FOREVER]).await;
    log.append(Compression::None, vec![Entry { timestamp_ms: LONG_AGO_MS, value: vec![1] }]).await;
    let node = Connection::open(&esker.bootstrap()).await.unwrap().with_timeout(WAIT_LIMIT);
    (esker, log, node)
}

#[tokio::test]
async fn a_repeated_partition_is_answered_once_for_its_last_entry() {
    let (mut esker, log, node) = start(Esker::new()).await;

    let mut fetch = fetch_request(&log.topic, 0, 99);
    fetch.topics = vec![fetch.topics[0].clone(); REPEATS];
    fetch.topics.extend(fetch_request(&log.topic, 0, 0).topics);
    let topics = node.call(&fetch).await.unwrap().responses;
    assert_eq!((topics.len(), topics[0].partitions.len()), (1, 1));
    assert_eq!(topics[0].partitions[0].records, Some(log.fetch(0).await.unwrap()));

    let mut list = list_offsets_request(&log.topic, 0, LATEST);
    list.topics[0].partitions = vec![list.topics[0].partitions[0].clone(); REPEATS];
    let answers = node.call(&list).await.unwrap().topics.remove(0).partitions;
    let codes = Vec::from_iter(answers.iter().map(|it| it.error_code));
    assert_eq!(codes, [ResponseError::InvalidRequest.code()]);

    // The client waits for the group's coordinator.
    log.client.commit("group", &log.topic, &Offsets::from([(0, 0)])).await.unwrap();
    let entry = |offset| OffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic = OffsetCommitRequestTopic::default()
        .with_name(text(&log.topic))
        .with_partitions((0..REPEATS as i64).map(entry).collect());
    let commit = OffsetCommitRequest::default().with_group_id(text("group"));
    let committed = node.call(&commit.with_topics(vec![topic])).await.unwrap();
    let codes = Vec::from_iter(committed.topics[0].partitions.iter().map(|it| it.error_code));
    assert_eq!(codes, [0]);
    esker.assert_no_crash();
}

#[tokio::test]
async fn only_the_last_batch_for_a_partition_is_stored_and_acknowledged() {
    let (mut esker, mut log, node) = start(Esker::new()).await;
    let entry =
        |number: usize| Entry { timestamp_ms: LONG_AGO_MS, value: number.to_string().into() };
    let data = (1..=REPEATS).map(|number| {
        PartitionProduceData::default().with_records(Some(batch(Builder::new(), &[entry(number)])))
    });
    let topic =
        TopicProduceData::default().with_name(text(&log.topic)).with_partition_data(data.collect());
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(100_000);
    let response = node.call(&request.with_topic_data(vec![topic])).await.unwrap();
    let answers = response.responses[0].partition_responses.iter();
    assert_eq!(Vec::from_iter(answers.map(|it| (it.error_code, it.base_offset))), [(0, 1)]);
    log.entries.push(entry(REPEATS));
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn the_only_request_thread_serves_others_during_a_large_request() {
    let (mut esker, _, node) = start(Esker::new().flag("--threads", "1")).await;
    // Its handler never awaits, and each key takes one byte.
    let large = FindCoordinatorRequest::default().with_coordinator_keys(vec![text(""); 200_000]);
    let frame = esker_protocol::encode_request(&large, 4, 7, "test").unwrap();
    let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
    stream.write_all(&frame).await.unwrap();

    let (small, mut answered_count) = (ApiVersionsRequest::default(), 0);
    let ask_for_ever = async {
        while node.call_at(0, &small).await.is_ok() {
            answered_count += 1;
        }
    };
    tokio::select! {
        size_bytes = stream.read_i32() => assert!(size_bytes.unwrap() > 200_000),
        () = ask_for_ever => panic!("a small request has failed"),
    }
    // A few would be answered in any case, while the large request arrives.
    assert!(answered_count >= 20, "only {answered_count} small requests were answered");
    esker.assert_no_crash();
}

#[tokio::test]
async fn the_entries_beyond_a_full_response_are_refused_unless_they_are_topics() {
    const TOPIC: i8 = 2;
    const GROUP: i8 = 32;
    let (mut esker, log, node) = start(Esker::new().flag("--request-memory", "2MiB")).await;
    let resources = (0..5000).map(|number| {
        let name = text(&format!("group-{number}"));
        DescribeConfigsResource::default().with_resource_type(GROUP).with_resource_name(name)
    });
    let topic = DescribeConfigsResource::default()
        .with_resource_type(TOPIC)
        .with_resource_name(text(&log.topic));
    let resources = resources.chain([topic]).collect();
    let request = DescribeConfigsRequest::default().with_resources(resources);
    let results = node.call(&request).await.unwrap().results;
    let (first, last) = (&results[0], &results[4999]);
    assert!(first.error_code == 0 && !first.configs.is_empty());
    assert_eq!((last.error_code, last.configs.len()), (ResponseError::PolicyViolation.code(), 0));
    assert!(last.error_message.as_ref().unwrap().as_str().contains("--request-memory"));
    assert!(results[5000].error_code == 0 && !results[5000].configs.is_empty());
    esker.assert_no_crash();
}

#[tokio::test]
async fn each_of_very_many_groups_is_described_once() {
    let (mut esker, _, node) = start(Esker::new()).await;
    let mut names = Vec::from_iter((0..5000).map(|number| format!("group-{number}")));
    let twice = names.iter().chain(&names).map(|name| text(name));
    let request = DescribeGroupsRequest::default().with_groups(twice.collect());
    let groups = node.call(&request).await.unwrap().groups;
    let mut described = Vec::from_iter(groups.iter().map(|it| it.group_id.to_string()));
    described.sort();
    names.sort();
    assert!(described == names);
    esker.assert_no_crash();
}

#[tokio::test]
async fn offsets_without_metadata_never_fill_a_response() {
    const GROUPS: usize = 4000;
    let (mut esker, log, node) = start(Esker::new().flag("--request-memory", "2MiB")).await;
    let topic = OffsetFetchRequestTopics::default()
        .with_name(text(&log.topic))
        .with_partition_indexes((0..20).collect());
    let groups = (0..GROUPS).map(|number| {
        OffsetFetchRequestGroup::default()
            .with_group_id(text(&format!("group-{number}")))
            .with_topics(Some(vec![topic.clone()]))
    });
    let request = OffsetFetchRequest::default().with_groups(groups.collect());
    eventually("every shard has a coordinator", async || {
        let groups = node.call_at(8, &request).await.unwrap().groups;
        assert_eq!(groups.len(), GROUPS);
        assert!(groups.iter().all(|it| it.error_code != ResponseError::PolicyViolation.code()));
        groups.iter().all(|it| it.error_code == 0)
    })
    .await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn members_with_large_subscriptions_all_wait_for_one_rebalance() {
    const NEWCOMERS: usize = 10;
    // The newcomers' requests fit in this memory, but not twice.
    let (mut esker, log, node) = start(Esker::new().flag("--request-memory", "16MiB")).await;
    // The client waits for the group's coordinator.
    log.client.commit("group", &log.topic, &Offsets::from([(0, 0)])).await.unwrap();
    let join = |metadata_bytes: usize| {
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(text("any"))
            .with_metadata(vec![0_u8; metadata_bytes].into());
        JoinGroupRequest::default()
            .with_group_id(text("group"))
            .with_session_timeout_ms(300_000)
            .with_rebalance_timeout_ms(300_000)
            .with_protocol_type(text("test"))
            .with_protocols(vec![protocol])
    };
    // Before version 4, a member needs no id to join.
    let leader = node.call_at(3, &join(0)).await.unwrap();
    assert_eq!(leader.error_code, 0);

    let (large, mut newcomers) = (join(1_000_000), Vec::new());
    for _ in 0..NEWCOMERS {
        let newcomer = Connection::open(&esker.bootstrap()).await.unwrap().with_timeout(WAIT_LIMIT);
        let reply = newcomer.send_at(3, &large).await.unwrap();
        newcomers.push((newcomer, reply));
    }
    let describe = DescribeGroupsRequest::default().with_groups(vec![text("group")]);
    eventually("all newcomers wait for the leader", async || {
        node.call(&describe).await.unwrap().groups[0].members.len() == 1 + NEWCOMERS
    })
    .await;
    let leader = node.call_at(3, &join(0).with_member_id(leader.member_id)).await.unwrap();
    for (_connection, reply) in newcomers {
        let joined = reply.await.unwrap();
        assert_eq!((joined.error_code, joined.generation_id), (0, leader.generation_id));
    }
    esker.assert_no_crash();
}
