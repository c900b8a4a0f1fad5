//! `__consumer_offsets`, as lag tools and Kafka's own decoders read it.

use std::collections::BTreeMap;
use std::fs;

use bytes::Buf;
use esker_client::{Client, Consumer, Member, NewTopic, OffsetQuery, check, text};
use esker_metadata::catalog::shard_of;
use esker_segment::batch::{Batches, Builder};
use esker_tests::{Esker, Process, WAIT_LIMIT, assert_has, eventually, tools};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, DescribeProducersRequest, FetchRequest, MetadataRequest,
    OffsetForLeaderEpochRequest,
};
use tempfile::TempDir;

use crate::log::{create_topic, fetch_request, list_offsets_request};
use crate::security::{self, create_user, with_sasl};

const TOPIC: &str = "__consumer_offsets";
const CONSUMER: &str = "org.apache.kafka.tools.consumer.ConsoleConsumer";

async fn connect(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
}

async fn start(node: Esker) -> (Esker, Client) {
    let node = node.start().await;
    let client = connect(&node).await;
    create_topic(&client, "orders", 2, &[]).await;
    (node, client)
}

fn partition_of(group: &str) -> i32 {
    shard_of(group) as i32
}

async fn commit(client: &Client, group: &str, partition: i32, offset: i64) {
    client.commit(group, "orders", &[(partition, offset)].into()).await.unwrap();
}

async fn fetch(client: &Client, request: &FetchRequest) -> PartitionData {
    let leader = client.leader(TOPIC, request.topics[0].partitions[0].partition).await.unwrap();
    leader.call_at(12, request).await.unwrap().responses.remove(0).partitions.remove(0)
}

/// The first offset and the record count of each batch.
fn batches(data: &PartitionData) -> Vec<(i64, i32)> {
    let batches = Batches(data.records.as_deref().unwrap_or_default()).map(|it| it.unwrap().0);
    batches.map(|header| (header.base_offset.0, header.record_count)).collect()
}

async fn describe(client: &Client, asked: MetadataRequestTopic) -> MetadataResponseTopic {
    let request = MetadataRequest::default().with_topics(Some(vec![asked]));
    client.any_broker().await.unwrap().call(&request).await.unwrap().topics.remove(0)
}

fn by_name() -> MetadataRequestTopic {
    MetadataRequestTopic::default().with_name(Some(text(TOPIC)))
}

#[track_caller]
fn refusal<T>(outcome: esker_client::Result<T>) -> ResponseError {
    outcome.err().and_then(|error| error.code()).expect("the request was not refused")
}

/// Follows one group's offsets in `orders`.
struct LagTool {
    consumer: Consumer,
    offsets: BTreeMap<i32, i64>,
    next: i64,
    /// The leader epoch of the last batch.
    epoch: i32,
}

impl LagTool {
    fn new(client: &Client, group: &str) -> LagTool {
        let consumer = Consumer::new(client, TOPIC, [(partition_of(group), 0)].into());
        LagTool { consumer, offsets: BTreeMap::new(), next: 0, epoch: -1 }
    }

    async fn await_offsets(&mut self, expected: &[(i32, i64)]) {
        eventually(&format!("the offsets are {expected:?}"), async || {
            let fetched = self.consumer.poll().await.unwrap();
            let last_batch = fetched.iter().flat_map(|it| it.batches()).last();
            self.epoch = last_batch.map_or(self.epoch, |(header, _)| header.leader_epoch);
            for (offset, record) in fetched.iter().flat_map(|it| it.records().unwrap()) {
                assert!(offset >= self.next);
                self.next = offset + 1;
                let Some(key) = record.key.filter(|key| key.starts_with(&[0, 1])) else { continue };
                let partition = key.slice(key.len() - 4..).get_i32();
                match record.value {
                    Some(value) => self.offsets.insert(partition, value.slice(2..).get_i64()),
                    None => self.offsets.remove(&partition),
                };
            }
            self.offsets == BTreeMap::from_iter(expected.iter().copied())
        })
        .await;
    }
}

/// Runs Kafka's console consumer until it has printed all of `expected`, and then stops it.
async fn await_formatted(node: &Esker, formatter: &str, protocol: &str, expected: &[&str]) {
    let mut command = tools::java(tools::SMALL_JVM, CONSUMER);
    command.args(["--bootstrap-server", &node.bootstrap(), "--topic", TOPIC, "--from-beginning"]);
    command.args(["--formatter", &format!("org.apache.kafka.tools.consumer.{formatter}")]);
    command.args([
        "--group",
        protocol,
        "--command-property",
        &format!("group.protocol={protocol}"),
    ]);
    let mut consumer = Process::spawn(&mut command);
    eventually(&format!("{formatter} has printed {expected:?}"), async || {
        consumer.assert_running();
        expected.iter().all(|part| consumer.stdout().contains(part))
    })
    .await;
    consumer.terminate().await;
}

#[tokio::test]
async fn kafkas_formatters_read_offsets_and_groups() {
    let (mut node, client) = start(Esker::new()).await;
    commit(&client, "billing", 1, 42).await;
    commit(&client, "gone", 0, 1).await;
    client.delete_group("gone").await.unwrap();
    let offsets = [
        r#"{"key":{"type":1,"data":{"group":"billing","topic":"orders","partition":1}},"value":{"version":3,"data":{"offset":42,"leaderEpoch":-1,"metadata":"","commitTimestamp":1"#,
        r#"{"group":"gone","topic":"orders","partition":0}},"value":null}"#,
    ];
    await_formatted(&node, "OffsetsMessageFormatter", "consumer", &offsets).await;
    let committed = client.committed("consumer").await.unwrap();
    assert!(committed[TOPIC][&partition_of("billing")] > 0);

    let groups = [
        r#"{"key":{"type":2,"data":{"group":"classic"}},"value":{"version":3,"data":{"protocolType":"consumer","generation":1,"protocol":"range","leader":"console-consumer-"#,
        r#""groupInstanceId":null,"clientId":"console-consumer","clientHost":"/127.0.0.1","rebalanceTimeout":300000,"sessionTimeout":45000,"subscription":"AAMAAAABABJfX2NvbnN1bWVyX29mZnNldH"#,
        r#"{"group":"gone"}},"value":null}"#,
    ];
    await_formatted(&node, "GroupMetadataMessageFormatter", "classic", &groups).await;
    node.assert_quiet();
}

/// No formatter prints these records, so Kafka's tool for segment files decodes them.
#[tokio::test]
async fn kafka_decodes_a_group_of_the_consumer_protocol() {
    let (mut node, client) = start(Esker::new()).await;
    let join = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(text("modern"))
        .with_member_id(text("ann"))
        .with_rack_id(Some(text("east")))
        .with_rebalance_timeout_ms(9000)
        .with_subscribed_topic_names(Some(vec![text("orders")]))
        .with_topic_partitions(Some(Vec::new()));
    let attempt =
        || async { check(client.coordinator("modern").await?.call(&join).await?.error_code, None) };
    client.retry(attempt).await.unwrap();
    let data = fetch(&client, &fetch_request(TOPIC, partition_of("modern"), 0)).await;

    let directory = TempDir::new().unwrap();
    let segment = directory.path().join("00000000000000000000.log");
    fs::write(&segment, data.records.unwrap()).unwrap();
    let mut dump = tools::java(tools::SMALL_JVM, "org.apache.kafka.tools.DumpLogSegments");
    let dumped = Process::run(dump.args(["--offsets-decoder", "--files"]).arg(segment), "").await;
    for part in [
        r#"{"type":"3","data":{"groupId":"modern"}} payload: {"version":"0","data":{"epoch":2"#,
        r#"{"type":"5","data":{"groupId":"modern","memberId":"ann"}}"#,
        r#"{"instanceId":null,"rackId":"east","clientId":"esker","clientHost":"/127.0.0.1","subscribedTopicNames":["orders"],"subscribedTopicRegex":"","rebalanceTimeoutMs":9000,"serverAssignor":null"#,
        r#"{"memberEpoch":2,"previousMemberEpoch":0,"state":0,"assignedPartitions":[{"topicId":"#,
        r#""partitions":[0,1]}],"partitionsPendingRevocation":[]}"#,
    ] {
        assert_has(&dumped, part);
    }
    node.assert_quiet();
}

#[tokio::test]
async fn it_is_read_like_a_compacted_topic() {
    let (mut node, client) = start(Esker::new()).await;
    let index = partition_of("g");
    for (partition, offset) in [(0, 1), (1, 2), (1, 3)] {
        commit(&client, "g", partition, offset).await;
    }
    let read = async |offset| fetch(&client, &fetch_request(TOPIC, index, offset)).await;
    assert_eq!(batches(&read(0).await), [(0, 1), (2, 1)]);
    assert_eq!(batches(&read(1).await), [(2, 1)]);
    let at_end = read(3).await;
    assert_eq!((at_end.error_code, at_end.high_watermark, batches(&at_end)), (0, 3, vec![]));
    for outside in [-1, 4] {
        assert_eq!(read(outside).await.error_code, OffsetOutOfRange.code());
    }
    let one_byte = fetch_request(TOPIC, index, 0).with_max_bytes(1).with_session_epoch(0);
    assert_eq!(batches(&fetch(&client, &one_byte).await), [(0, 1)]);

    let leader = client.leader(TOPIC, index).await.unwrap();
    for (query, offset) in [(-2, 0), (-1, 3), (0, 0), (i64::MAX, -1), (-4, 0), (-5, -1)] {
        let found = leader.call(&list_offsets_request(TOPIC, index, query)).await.unwrap();
        let found = &found.topics[0].partitions[0];
        assert_eq!((found.error_code, found.offset), (0, offset), "{query}");
    }
    let unknown = leader.call_at(12, &fetch_request(TOPIC, 4, 0)).await.unwrap();
    assert_eq!(unknown.responses[0].partitions[0].error_code, UnknownTopicOrPartition.code());

    // The fetch is sent first, and may wait for longer than any test does.
    let mut waiting = fetch_request("orders", 0, 0).with_max_wait_ms(i32::MAX);
    waiting.topics.extend(fetch_request(TOPIC, index, 3).topics);
    let own = client.with_own_connections().leader(TOPIC, index).await.unwrap();
    let reply = own.send_at(12, &waiting).await.unwrap();
    commit(&client, "g", 0, 4).await;
    let topics = reply.await.unwrap().responses;
    assert_eq!(topics[0].partitions[0].error_code, 0);
    assert_eq!(batches(&topics[1].partitions[0]), [(3, 1)]);

    let mut tool = LagTool::new(&client, "g");
    tool.await_offsets(&[(0, 4), (1, 3)]).await;
    client.delete_topic("orders").await.unwrap();
    tool.await_offsets(&[]).await;
    node.assert_quiet();
}

#[tokio::test]
async fn it_is_described_as_internal_and_refuses_every_change() {
    let (mut node, client) = start(Esker::new()).await;
    let named = describe(&client, by_name()).await;
    assert_eq!((named.error_code, named.is_internal, named.partitions.len()), (0, true, 4));
    let by_id = MetadataRequestTopic::default().with_name(None).with_topic_id(named.topic_id);
    assert_eq!(describe(&client, by_id).await.name, named.name);
    let listed = client.metadata(None).await.unwrap().topics;
    assert_eq!(Vec::from_iter(listed.iter().map(|it| &it.name)), [TOPIC, "orders"]);
    let settings = client.settings(TOPIC).await.unwrap();
    assert_eq!(settings["cleanup.policy"].value.as_deref(), Some("compact"));

    let leader = client.leader(TOPIC, 0).await.unwrap();
    let mut batch = Builder::new();
    batch.push(0, Some(b"key"), Some(b"value"), &[]);
    let produced = leader.produce(TOPIC, 0, -1, batch.finish()).await.unwrap().await;
    let policy = [("cleanup.policy".into(), Some("delete".into()))];
    let refusals = [
        refusal(produced),
        refusal(client.truncate(TOPIC, 0, 0).await),
        refusal(client.grow_topic(TOPIC, 5).await),
        refusal(client.alter_settings(TOPIC, &policy).await),
        refusal(client.delete_topic(TOPIC).await),
    ];
    assert_eq!(refusals, [InvalidTopicException; 5]);
    assert_eq!(refusal(client.create_topic(TOPIC, &NewTopic::default()).await), TopicAlreadyExists);

    assert_has(&node.run(&["topic", "describe", TOPIC]).await, "compact");
    for command in [["topic", "list"], ["tier", "status"]] {
        assert!(!node.run(&command).await.contains(TOPIC), "{command:?}");
    }
    let asked = TopicRequest::default().with_name(text(TOPIC)).with_partition_indexes(vec![0]);
    let request = DescribeProducersRequest::default().with_topics(vec![asked]);
    assert_eq!(leader.call(&request).await.unwrap().topics[0].partitions[0].error_code, 0);
    node.assert_quiet();
}

#[tokio::test]
async fn reading_it_needs_the_right_to_read_the_topic() {
    let mut node = with_sasl(Esker::new()).start().await;
    create_user(&node, "ann", "editor").await;
    let (admin, ann) =
        (security::client(&node, "admin").await, security::client(&node, "ann").await);
    create_topic(&admin, "orders", 2, &[]).await;
    commit(&admin, "g", 0, 7).await;
    let mut request = fetch_request(TOPIC, partition_of("g"), 0);
    request.topics[0].topic_id = describe(&admin, by_name()).await.topic_id;
    let connection = ann.any_broker().await.unwrap();
    let assert_answers = async |code, count| {
        for version in [12, 13] {
            let answer = connection.call_at(version, &request).await.unwrap();
            let data = &answer.responses[0].partitions[0];
            assert_eq!((data.error_code, batches(data).len()), (code, count), "version {version}");
        }
    };
    assert_answers(TopicAuthorizationFailed.code(), 0).await;
    assert!(ann.metadata(None).await.unwrap().topics.is_empty());
    node.run(&["acl", "grant", "ann", "editor", "--topic", TOPIC]).await;
    assert_answers(0, 1).await;
    node.assert_quiet();
}

#[tokio::test]
async fn a_reader_continues_through_a_failover_and_a_restart() {
    let bucket = TempDir::new().unwrap();
    let store = format!("file://{}", bucket.path().display());
    let mut nodes = Esker::start_cluster(3, |node| node.flag("--object-store", &store)).await;
    let addresses = Vec::from_iter(nodes.iter().map(Esker::bootstrap)).join(",");
    let client = Client::connect(&addresses).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    create_topic(&client, "orders", 2, &[]).await;
    let (index, mut tool) = (partition_of("g"), LagTool::new(&client, "g"));
    commit(&client, "g", 0, 1).await;
    tool.await_offsets(&[(0, 1)]).await;

    let (old_epoch, mut leader_id) = (tool.epoch, 0);
    eventually("Metadata has the record's epoch, or a later one", async || {
        let partition = describe(&client, by_name()).await.partitions.remove(index as usize);
        leader_id = partition.leader_id.0;
        partition.leader_epoch >= old_epoch
    })
    .await;
    let old_leader = &mut nodes[leader_id as usize - 1];
    old_leader.kill();
    let old_end = client.offset(TOPIC, index, OffsetQuery::End).await.unwrap();
    assert!(old_end >= tool.next);
    commit(&client, "g", 1, 2).await;
    tool.await_offsets(&[(0, 1), (1, 2)]).await;
    assert!(tool.epoch > old_epoch);

    let asked = OffsetForLeaderPartition::default().with_partition(index);
    let asked = vec![asked.with_leader_epoch(old_epoch)];
    let asked = OffsetForLeaderTopic::default().with_topic(text(TOPIC)).with_partitions(asked);
    let request = OffsetForLeaderEpochRequest::default().with_topics(vec![asked]);
    let attempt = || async {
        let mut response = client.leader(TOPIC, index).await?.call(&request).await?;
        let answer = response.topics.remove(0).partitions.remove(0);
        check(answer.error_code, None).map(|()| answer.end_offset)
    };
    assert_eq!(client.retry(attempt).await, Ok(old_end));

    old_leader.restart().await;
    nodes.iter_mut().for_each(Esker::kill);
    nodes.iter_mut().for_each(Esker::spawn);
    for node in &mut nodes {
        node.ready().await;
    }
    client.delete_group("g").await.unwrap();
    tool.await_offsets(&[]).await;
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn an_ordinary_topic_of_that_name_stays_until_it_is_deleted() {
    let level = "ESKER_MAX_FEATURE_LEVEL";
    let (mut node, client) = start(Esker::new().variable(level, "1")).await;
    assert!(client.topic(TOPIC).await.is_err());
    create_topic(&client, TOPIC, 1, &[]).await;
    let mut produce = node.command(&["produce", TOPIC, "--bootstrap", &node.bootstrap()]);
    Process::run(&mut produce, "kept\n").await;
    let mut member = Member::join(&client, "g", "orders").await.unwrap();
    assert!(member.commit(&[(0, 5)].into()).await.unwrap());
    member.leave().await.unwrap();
    assert!(node.terminate().await.success());

    let mut node = node.variable(level, "2").start().await;
    assert_eq!(node.run(&["consume", TOPIC]).await, "kept\n");
    eventually("the node warns", async || node.log().contains("an ordinary topic is named")).await;
    connect(&node).await.delete_topic(TOPIC).await.unwrap();
    LagTool::new(&connect(&node).await, "g").await_offsets(&[(0, 5)]).await;
    node.assert_no_crash();
}
