//! Each limit refuses what passes it, and greedy clients starve nobody. Every node here runs under
//! a memory cap, which it would die of if it took what it is asked for.

use std::time::Duration;

use esker_client::{Client, Connection, NewTopic, Offsets, text};
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Esker, PATIENCE, eventually};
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

use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, batch, fetch_request, new_producer_id};

/// Of heap, stacks and buffers. Mapped files do not count.
const MEMORY_CAP_BYTES: u64 = 320 << 20;

async fn capped(flags: &[(&str, &str)]) -> (Esker, Log) {
    // These tests open more connections than a shell's usual limit allows.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let esker = flags.iter().fold(Esker::new(), |esker, (flag, value)| esker.flag(flag, value));
    let mut esker = esker.start().await;
    let cap = Rlimit { current: Some(MEMORY_CAP_BYTES), maximum: Some(MEMORY_CAP_BYTES) };
    prlimit(Pid::from_raw(esker.process().id() as i32), Resource::Data, cap).unwrap();
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(PATIENCE);
    let log = Log::create(&client, "events", &[FOREVER]).await;
    (esker, log)
}

/// The record needs a share of the memory for requests, and gets no second try.
async fn assert_serves(esker: &mut Esker, log: &mut Log) {
    let large = Entry::random(&mut Rng::with_seed(1), LONG_AGO_MS, 900_000);
    let node = Connection::open(&esker.bootstrap()).await.unwrap();
    let sent = batch(Builder::new(), std::slice::from_ref(&large));
    assert_eq!(node.produce(&log.topic, 0, -1, sent).await.unwrap().await, Ok(log.end()));
    log.entries.push(large);
    log.assert_holds_from(0).await;
    esker.assert_unharmed();
}

fn encoded<T: Request>(request: &T, version: i16) -> bytes::Bytes {
    esker_protocol::encode_request(request, version, 7, "test").unwrap()
}

fn describe_groups(count: usize, name_bytes: usize) -> DescribeGroupsRequest {
    let names = (0..count).map(|number| text(&format!("{number:name_bytes$}")));
    DescribeGroupsRequest::default().with_groups(names.collect())
}

async fn assert_closed_unanswered(mut stream: TcpStream) {
    let read = timeout(PATIENCE, stream.read_u8()).await.expect("the connection is closed");
    assert!(read.is_err(), "it was answered");
}

#[tokio::test]
async fn a_request_past_a_limit_is_refused() {
    let (mut esker, mut log) = capped(&[
        ("--max-request-size", "1MiB"),
        ("--max-request-elements", "100"),
        ("--max-inflated-batch-size", "1MiB"),
    ])
    .await;
    let node = Connection::open(&esker.bootstrap()).await.unwrap();
    assert_eq!(node.call(&describe_groups(100, 10_000)).await.unwrap().groups.len(), 100);
    // The length alone is enough.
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
async fn surplus_connections_are_closed_and_idle_ones_make_room() {
    let mut esker = Esker::new().flag("--max-connections", "3").start().await;
    let mut held =
        join_all((0..3).map(|_| async { Connection::open(&esker.bootstrap()).await.unwrap() }))
            .await;
    assert_closed_unanswered(TcpStream::connect(esker.bootstrap()).await.unwrap()).await;
    held.pop().unwrap().call(&MetadataRequest::default()).await.unwrap();
    let opens = async || Connection::open(&esker.bootstrap()).await.is_ok();
    eventually("the place of a closed connection is free", opens).await;
    assert!(esker.log().contains("raise --max-connections"), "{}", esker.log());
    esker.assert_unharmed();

    let (mut esker, mut log) = capped(&[("--max-idle-time", "1s")]).await;
    let mut waiting = TcpStream::connect(esker.bootstrap()).await.unwrap();
    let endless = fetch_request(&log.topic, 0, 0).with_max_wait_ms(i32::MAX);
    waiting.write_all(&encoded(&endless, 4)).await.unwrap();
    assert_closed_unanswered(TcpStream::connect(esker.bootstrap()).await.unwrap()).await;
    assert_closed_unanswered(waiting).await;
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn topics_and_partitions_past_their_limits_are_refused_by_name() {
    let (mut esker, mut log) = capped(&[("--max-topics", "2"), ("--max-partitions", "4")]).await;
    let client = log.client.clone();
    let sized = |partitions| NewTopic { partitions: Some(partitions), ..NewTopic::default() };
    let mut refusals = Vec::new();
    for partitions in [4, i32::MAX] {
        refusals.push((client.create_topic("a", &sized(partitions)).await, "--max-partitions"));
    }
    client.create_topic("a", &sized(2)).await.unwrap();
    refusals.push((client.create_topic("b", &sized(1)).await, "--max-topics"));
    refusals.push((client.grow_topic("a", 4).await, "--max-partitions"));
    client.grow_topic("a", 3).await.unwrap();
    for (refusal, flag) in refusals {
        let refusal = refusal.unwrap_err();
        assert_eq!(refusal.code(), Some(ResponseError::PolicyViolation), "{refusal}");
        assert!(refusal.to_string().contains(flag), "{refusal}");
    }
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn groups_members_and_producer_ids_are_bounded() {
    let (mut esker, mut log) =
        capped(&[("--max-groups", "8"), ("--max-group-members", "2"), ("--max-producer-ids", "2")])
            .await;
    let (client, offsets) = (log.client.clone(), Offsets::from([(0, 0)]));
    let mut kept = Vec::new();
    for group in (0..40).map(|number| format!("group-{number}")) {
        match client.commit(&group, &log.topic, &offsets).await {
            Ok(()) => kept.push(group),
            Err(refusal) => assert_eq!(refusal.code(), Some(ResponseError::PolicyViolation)),
        }
    }
    assert_eq!(kept.len(), 8);

    let protocol = JoinGroupRequestProtocol::default().with_name(text("range"));
    let join = JoinGroupRequest::default()
        .with_group_id(text(&kept[0]))
        .with_session_timeout_ms(300_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol]);
    let node = Connection::open(&esker.bootstrap()).await.unwrap();
    let (admitted, full) = (ResponseError::MemberIdRequired, ResponseError::GroupMaxSizeReached);
    for expected in [admitted, admitted, full] {
        assert_eq!(node.call(&join).await.unwrap().error_code, expected.code());
    }

    // A retry is known for one only while its producer is remembered.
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
fn never_read(esker: &Esker, count: usize, request: bytes::Bytes) -> JoinSet<()> {
    let address = esker.bootstrap().parse().unwrap();
    let hog = |_| {
        let request = request.clone();
        async move {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_recv_buffer_size(4096).unwrap();
            let mut stream = socket.connect(address).await.unwrap();
            while stream.write_all(&request).await.is_ok() {}
        }
    };
    (0..count).map(hog).collect()
}

#[tokio::test]
async fn clients_that_never_read_starve_nobody() {
    let (mut esker, mut log) = capped(&[("--request-memory", "8MiB")]).await;
    // Each answer is as large as its request, and more than a socket takes.
    let mut hogs = never_read(&esker, 12, encoded(&describe_groups(60, 32_000), 0));
    timeout(PATIENCE, hogs.join_next()).await.expect("one that is in the way is closed");
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn fetches_that_wait_for_ever_take_bounded_memory() {
    let (mut esker, mut log) = capped(&[("--request-memory", "8MiB")]).await;
    let id = log.client.any_broker().await.unwrap();
    let id =
        id.call(&MetadataRequest::default().with_topics(None)).await.unwrap().topics[0].topic_id;
    let endless = |partitions| {
        let mut fetch = fetch_request("", 0, 0).with_max_wait_ms(i32::MAX).with_min_bytes(i32::MAX);
        fetch.topics[0].topic_id = id;
        fetch.topics[0].partitions = vec![fetch.topics[0].partitions[0].clone(); partitions];
        encoded(&fetch, 13)
    };
    // Small ones are not read ahead, and large ones are answered at once past their budget.
    let _small = never_read(&esker, 50, endless(400));
    let (mut large, request) = (Vec::new(), endless(50_000));
    for _ in 0..4 {
        large.push(TcpStream::connect(esker.bootstrap()).await.unwrap());
        large.last_mut().unwrap().write_all(&request).await.unwrap();
    }
    // The first one waits, and the node closes its connection if the others need its memory.
    let answers = select_ok(large.iter_mut().map(|stream| Box::pin(stream.read_i32())));
    assert!(timeout(PATIENCE, answers).await.expect("one is answered").unwrap().0 > 1_000_000);
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn clients_that_send_a_byte_a_second_starve_nobody() {
    let (mut esker, mut log) = capped(&[]).await;
    let mut tricklers = JoinSet::new();
    // Together they promise sixteen times what a node buffers.
    for _ in 0..1000 {
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_all(&[&(2_i32 << 20).to_be_bytes()[..], &[0; 1000]].concat()).await.unwrap();
        tricklers.spawn(async move {
            while stream.write_u8(0).await.is_ok() {
                sleep(Duration::from_secs(1)).await;
            }
        });
    }
    assert_serves(&mut esker, &mut log).await;
}

#[tokio::test]
async fn ten_thousand_connections_starve_nobody() {
    let (mut esker, mut log) = capped(&[]).await;
    let (mut crowd, request) = (Vec::new(), encoded(&MetadataRequest::default(), 1));
    for _ in 0..10_000 {
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_all(&request).await.unwrap();
        assert!(stream.read_i32().await.unwrap() > 0);
        crowd.push(stream);
    }
    assert_serves(&mut esker, &mut log).await;
}
