//! Each limit refuses whatever exceeds it, and greedy clients do not starve other clients. Every
//! node here runs under a memory cap, and would crash if it allocated all that the clients ask for.

use std::time::Duration;

use esker_client::{Client, Connection, NewTopic, Offsets, text};
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Esker, WAIT_LIMIT, eventually};
use fastrand::Rng;
use futures::future::{join_all, select_ok};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{DescribeGroupsRequest, JoinGroupRequest, MetadataRequest};
use kafka_protocol::protocol::Request;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::log::{
    Entry, FOREVER, LATEST, LONG_AGO_MS, Log, batch, create_topic, fetch_request,
    list_offsets_request, new_producer_id,
};

/// The cap covers the heap, stacks and buffers. Mapped files do not count.
const MEMORY_CAP_BYTES: u64 = 320 << 20;

async fn start_with_memory_cap(flags: &[(&str, &str)]) -> (Esker, Log) {
    start_with_cap_of(MEMORY_CAP_BYTES, flags).await
}

async fn start_with_cap_of(cap_bytes: u64, flags: &[(&str, &str)]) -> (Esker, Log) {
    // These tests open more connections than a shell's usual limit allows.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let esker = flags.iter().fold(Esker::new(), |esker, (flag, value)| esker.flag(flag, value));
    let mut esker = esker.start().await;
    let cap = Rlimit { current: Some(cap_bytes), maximum: Some(cap_bytes) };
    prlimit(Pid::from_raw(esker.process().id() as i32), Resource::Data, cap).unwrap();
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let log = Log::create(&client, "events", &[FOREVER]).await;
    (esker, log)
}

/// Checks that the node accepts a large record. The record needs a share of the request memory, and
/// is not retried.
async fn assert_serves(esker: &mut Esker, log: &mut Log) {
    let large = Entry::random(&mut Rng::with_seed(1), LONG_AGO_MS, 900_000);
    let node = Connection::open(&esker.bootstrap()).await.unwrap();
    let sent = batch(Builder::new(), std::slice::from_ref(&large));
    assert_eq!(node.produce(&log.topic, 0, -1, sent).await.unwrap().await, Ok(log.end()));
    log.entries.push(large);
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}

fn encoded<T: Request>(request: &T, version: i16) -> bytes::Bytes {
    esker_protocol::encode_request(request, version, 7, "test").unwrap()
}

fn describe_groups(count: usize, name_bytes: usize) -> DescribeGroupsRequest {
    let names = (0..count).map(|number| text(&format!("{number:name_bytes$}")));
    DescribeGroupsRequest::default().with_groups(names.collect())
}

async fn assert_closed_unanswered(mut stream: TcpStream) {
    let read = timeout(WAIT_LIMIT, stream.read_u8()).await.expect("the connection is closed");
    assert!(read.is_err(), "the node sent a response");
}

#[tokio::test]
async fn a_request_past_a_limit_is_refused() {
    let (mut esker, mut log) = start_with_memory_cap(&[
        ("--max-request-size", "1MiB"),
        ("--max-request-elements", "100"),
        ("--max-inflated-batch-size", "1MiB"),
    ])
    .await;
    let node = Connection::open(&esker.bootstrap()).await.unwrap();
    assert_eq!(node.call(&describe_groups(100, 10_000)).await.unwrap().groups.len(), 100);
    // The length prefix alone is enough for the request to be refused.
    let too_long = encoded(&describe_groups(100, 11_000), 0).slice(..4);
    for request in [too_long, encoded(&describe_groups(101, 1), 0)] {
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_all(&request).await.unwrap();
        assert_closed_unanswered(stream).await;
    }

    let zeros = |size_bytes| Entry { timestamp_ms: LONG_AGO_MS, value: vec![0; size_bytes] };
    log.append(Compression::Zstd, vec![zeros(1_000_000)]).await;
    let bomb = batch(Builder::new().compression(Compression::Zstd), &[zeros(1 << 20)]);
    assert_eq!(log.produce(bomb).await.unwrap_err().code(), Some(ResponseError::MessageTooLarge));
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn connections_over_the_limit_and_idle_connections_are_closed() {
    let mut esker = Esker::new().flag("--max-connections", "3").start().await;
    let mut held =
        join_all((0..3).map(|_| async { Connection::open(&esker.bootstrap()).await.unwrap() }))
            .await;
    assert_closed_unanswered(TcpStream::connect(esker.bootstrap()).await.unwrap()).await;
    held.pop().unwrap().call(&MetadataRequest::default()).await.unwrap();
    let opens = async || Connection::open(&esker.bootstrap()).await.is_ok();
    eventually("a closed connection no longer counts toward the limit", opens).await;
    assert!(esker.log().contains("raise --max-connections"), "{}", esker.log());
    esker.assert_no_crash();

    let (mut esker, mut log) = start_with_memory_cap(&[("--max-idle-time", "1s")]).await;
    let mut waiting = TcpStream::connect(esker.bootstrap()).await.unwrap();
    let endless_fetch = fetch_request(&log.topic, 0, 0).with_max_wait_ms(i32::MAX);
    waiting.write_all(&encoded(&endless_fetch, 4)).await.unwrap();
    assert_closed_unanswered(TcpStream::connect(esker.bootstrap()).await.unwrap()).await;
    assert_closed_unanswered(waiting).await;
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn topics_and_partitions_past_their_limits_are_refused_with_the_flags_name() {
    let (mut esker, mut log) =
        start_with_memory_cap(&[("--max-topics", "2"), ("--max-partitions", "4")]).await;
    let client = log.client.clone();
    let topic_with_partitions =
        |partitions| NewTopic { partitions: Some(partitions), ..NewTopic::default() };
    let mut results = Vec::new();
    for partitions in [4, i32::MAX] {
        results.push((
            client.create_topic("a", &topic_with_partitions(partitions)).await,
            "--max-partitions",
        ));
    }
    client.create_topic("a", &topic_with_partitions(2)).await.unwrap();
    results.push((client.create_topic("b", &topic_with_partitions(1)).await, "--max-topics"));
    results.push((client.grow_topic("a", 4).await, "--max-partitions"));
    client.grow_topic("a", 3).await.unwrap();
    for (error, flag) in results {
        let error = error.unwrap_err();
        assert_eq!(error.code(), Some(ResponseError::PolicyViolation), "{error}");
        assert!(error.to_string().contains(flag), "{error}");
    }
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn groups_members_and_producer_ids_are_bounded() {
    let (mut esker, mut log) = start_with_memory_cap(&[
        ("--max-groups", "8"),
        ("--max-group-members", "2"),
        ("--max-producer-ids", "2"),
    ])
    .await;
    let (client, offsets) = (log.client.clone(), Offsets::from([(0, 0)]));
    let mut accepted_groups = Vec::new();
    for group in (0..40).map(|number| format!("group-{number}")) {
        match client.commit(&group, &log.topic, &offsets).await {
            Ok(()) => accepted_groups.push(group),
            Err(error) => assert_eq!(error.code(), Some(ResponseError::PolicyViolation)),
        }
    }
    assert_eq!(accepted_groups.len(), 8);

    let protocol = JoinGroupRequestProtocol::default().with_name(text("range"));
    let join = JoinGroupRequest::default()
        .with_group_id(text(&accepted_groups[0]))
        .with_session_timeout_ms(300_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol]);
    let node = Connection::open(&esker.bootstrap()).await.unwrap();
    let (admitted, full) = (ResponseError::MemberIdRequired, ResponseError::GroupMaxSizeReached);
    for expected in [admitted, admitted, full] {
        assert_eq!(node.call(&join).await.unwrap().error_code, expected.code());
    }

    // A retried batch is recognized as a duplicate only while its producer id is remembered.
    let (record, mut batches) = (Entry { timestamp_ms: LONG_AGO_MS, value: vec![1] }, Vec::new());
    for _ in 0..3 {
        let builder = Builder::new().producer(new_producer_id(&client).await, 0, 0);
        batches.push(batch(builder, std::slice::from_ref(&record)));
    }
    for (producer, offset) in [(0, 0), (1, 1), (0, 0), (2, 2), (1, 1), (0, 3)] {
        assert_eq!(log.produce(batches[producer].clone()).await, Ok(offset));
    }
    log.entries = vec![record; 4];
    assert_serves(&mut esker, &mut log).await;
}

/// Sends `request` over and over on each of `count` connections, and reads nothing. Each task ends
/// when its connection is closed.
fn send_without_reading(esker: &Esker, count: usize, request: bytes::Bytes) -> JoinSet<()> {
    let address = esker.bootstrap().parse().unwrap();
    let send_forever = |_| {
        let request = request.clone();
        async move {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_recv_buffer_size(4096).unwrap();
            let mut stream = socket.connect(address).await.unwrap();
            while stream.write_all(&request).await.is_ok() {}
        }
    };
    (0..count).map(send_forever).collect()
}

#[tokio::test]
async fn clients_that_never_read_starve_nobody() {
    let (mut esker, mut log) = start_with_memory_cap(&[("--request-memory", "8MiB")]).await;
    // Each response is as large as its request, and too large for a socket's buffer.
    let mut senders = send_without_reading(&esker, 12, encoded(&describe_groups(60, 32_000), 0));
    timeout(WAIT_LIMIT, senders.join_next())
        .await
        .expect("the node closes a connection that holds memory that others need");
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn fetches_that_wait_for_ever_take_bounded_memory() {
    const PARTITIONS: i32 = 200;
    // openraft reserves 2 MiB of address space for each partition, and the cap counts that.
    let cap_bytes = MEMORY_CAP_BYTES + PARTITIONS as u64 * (2 << 20);
    let (mut esker, mut log) = start_with_cap_of(cap_bytes, &[("--request-memory", "2MiB")]).await;
    create_topic(&log.client, "wide", PARTITIONS, &[]).await;
    for index in 0..PARTITIONS {
        log.client.retry(|| log.client.leader("wide", index)).await.unwrap();
    }
    let endless_fetch = |indexes: Vec<i32>| {
        let mut fetch =
            fetch_request("wide", 0, 0).with_max_wait_ms(i32::MAX).with_min_bytes(i32::MAX);
        let first = fetch.topics[0].partitions[0].clone();
        let partitions = indexes.into_iter().map(|index| first.clone().with_partition(index));
        fetch.topics[0].partitions = partitions.collect();
        encoded(&fetch, 4)
    };
    // The node does not read the requests that are queued up behind a fetch that waits.
    let _repeating = send_without_reading(&esker, 50, endless_fetch(vec![0; 400]));
    // It answers a wide fetch at once if waiting fetches are over their memory budget.
    let (mut wide, request) = (Vec::new(), endless_fetch(Vec::from_iter(0..PARTITIONS)));
    for _ in 0..120 {
        wide.push(TcpStream::connect(esker.bootstrap()).await.unwrap());
        wide.last_mut().unwrap().write_all(&request).await.unwrap();
    }
    let answers = select_ok(wide.iter_mut().map(|stream| Box::pin(stream.read_i32())));
    let answered = timeout(WAIT_LIMIT, answers).await.expect("a wide fetch is answered");
    assert!(answered.unwrap().0 > 30 * PARTITIONS);
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn requests_that_name_very_many_partitions_take_bounded_memory() {
    const PARTITIONS: i32 = 100_000;
    let (mut esker, mut log) = start_with_memory_cap(&[]).await;
    let mut request = list_offsets_request(&log.topic, 0, LATEST);
    let first = request.topics[0].partitions[0].clone();
    request.topics[0].partitions =
        (0..PARTITIONS).map(|index| first.clone().with_partition_index(index)).collect();
    let (address, request) = (&esker.bootstrap(), &request);
    let ask = |_: i32| async move {
        let node = Connection::open(address).await.unwrap().with_timeout(WAIT_LIMIT);
        node.call_at(1, request).await.unwrap().topics.remove(0).partitions
    };
    for answers in join_all((0..3).map(ask)).await {
        assert!(answers.iter().map(|it| it.partition_index).eq(0..PARTITIONS));
        assert_eq!((answers[0].error_code, answers[0].offset), (0, 0));
        let unknown = ResponseError::UnknownTopicOrPartition.code();
        assert!(answers[1..].iter().all(|it| it.error_code == unknown));
    }
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn clients_that_send_a_byte_a_second_starve_nobody() {
    let (mut esker, mut log) = start_with_memory_cap(&[]).await;
    let mut slow_senders = JoinSet::new();
    // Together, these connections announce sixteen times as many bytes as a node buffers.
    for _ in 0..1000 {
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_all(&[&(2_i32 << 20).to_be_bytes()[..], &[0; 1000]].concat()).await.unwrap();
        slow_senders.spawn(async move {
            while stream.write_u8(0).await.is_ok() {
                sleep(Duration::from_secs(1)).await;
            }
        });
    }
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn ten_thousand_connections_starve_nobody() {
    let (mut esker, mut log) = start_with_memory_cap(&[]).await;
    let (mut connections, request) = (Vec::new(), encoded(&MetadataRequest::default(), 1));
    for _ in 0..10_000 {
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_all(&request).await.unwrap();
        assert!(stream.read_i32().await.unwrap() > 0);
        connections.push(stream);
    }
    assert_serves(&mut esker, &mut log).await;
}
