//! Bad input gets a Kafka error or a closed connection, and does not affect other clients.

use bytes::Bytes;
use esker_client::{Client, Connection, NewTopic, text};
use esker_segment::batch::{Builder, Compression, HEADER_BYTES, INFLATED_BYTES_MAX};
use esker_tests::{Deployment, Esker, WAIT_LIMIT};
use fastrand::Rng;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    DescribeGroupsRequest, HeartbeatRequest, MetadataRequest, ProduceRequest,
};
use kafka_protocol::protocol::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::faulty;
use crate::log::{
    CODECS, Entry, FOREVER, LONG_AGO_MS, Log, batch, fetch_request, list_offsets_request,
};

/// Creates a partition with records, which must stay intact whatever the test sends.
async fn create_healthy_log(client: &Client) -> Log {
    let mut log = Log::create(client, "bystander", &[FOREVER]).await;
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 16).await;
    log
}

async fn assert_still_works(mut log: Log) {
    log.fill(&mut Rng::with_seed(2), LONG_AGO_MS, 16).await;
    log.assert_holds_from(0).await;
}

/// A frame with a correct length, a version 1 header without a client id, and any body.
fn frame(api_key: i16, version: i16, body: &[u8]) -> Vec<u8> {
    let length = (10 + body.len() as i32).to_be_bytes();
    [&length[..], &api_key.to_be_bytes(), &version.to_be_bytes(), &[0, 0, 0, 7, 0xff, 0xff], body]
        .concat()
}

fn encoded<T: Request>(request: &T, version: i16) -> Bytes {
    esker_protocol::encode_request(request, version, 7, "test").unwrap()
}

/// Returns what the server sends before it closes or resets the connection.
async fn read_until_closed(stream: &mut TcpStream, what: &str) -> Vec<u8> {
    let mut answer = Vec::new();
    let closed = timeout(WAIT_LIMIT, stream.read_to_end(&mut answer)).await;
    assert!(closed.is_ok(), "the connection stayed open after {what}");
    answer
}

#[tokio::test]
async fn a_malformed_frame_closes_only_its_own_connection() {
    let deployment = Deployment::chosen().await;
    let log = create_healthy_log(&deployment.client().await).await;
    let other_connection = Connection::open(&deployment.bootstrap()).await.unwrap();
    let metadata = MetadataRequest::KEY;

    for (what, bytes) in [
        ("a negative length", vec![0xff; 4]),
        ("a length of 2 GiB", vec![0x7f, 0xff, 0xff, 0xff]),
        ("an empty frame", vec![0; 4]),
        ("a frame shorter than a header", vec![0, 0, 0, 3, 0, 3, 0]),
        ("an HTTP request", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
        ("an unknown API", frame(999, 0, &[])),
        ("a negative API", frame(-1, 0, &[])),
        ("an unknown version", frame(metadata, 99, &[0, 0, 0, 0])),
        ("a retired version", frame(ProduceRequest::KEY, 0, &[0, 1, 0, 0, 0, 9, 0, 0, 0, 0])),
        ("a missing body", frame(metadata, 1, &[])),
        ("a wrong array length", frame(metadata, 1, &[0x7f, 0xff, 0xff, 0xff, 0])),
        ("a wrong compact array length", frame(metadata, 9, &[0, 0xff, 0xff, 0xff, 0xff, 7])),
        ("a wrong string length", frame(metadata, 1, &[0, 0, 0, 1, 0x7f, 0xff, b'x'])),
        ("an endless varint", frame(metadata, 9, &[0x80; 20])),
    ] {
        let mut stream = TcpStream::connect(deployment.bootstrap()).await.unwrap();
        stream.write_all(&bytes).await.unwrap();
        assert_eq!(read_until_closed(&mut stream, what).await, b"", "{what} was answered");
        other_connection.call(&MetadataRequest::default()).await.unwrap();
    }
    assert_still_works(log).await;
    deployment.finish_without_crash();
}

#[tokio::test]
async fn an_unknown_version_of_api_versions_is_answered_in_version_0() {
    let deployment = Deployment::chosen().await;
    let mut stream = TcpStream::connect(deployment.bootstrap()).await.unwrap();
    for (version, error) in [(99, ResponseError::UnsupportedVersion.code()), (0, 0)] {
        let body: &[u8] = if version == 0 { &[] } else { &[0, 1, 1, 0] };
        stream.write_all(&frame(18, version, body)).await.unwrap();
        let mut answer = vec![0; stream.read_i32().await.unwrap() as usize];
        stream.read_exact(&mut answer).await.unwrap();
        assert_eq!(answer[..6], [&[0, 0, 0, 7][..], &error.to_be_bytes()].concat());
    }
    deployment.finish_quietly();
}

#[tokio::test]
async fn corrupted_requests_and_stalled_frames_do_not_affect_other_clients() {
    let mut esker = Esker::new().start().await;
    let log = create_healthy_log(&Client::connect(&esker.bootstrap()).await.unwrap()).await;

    // Each connection announces a frame of 90 MiB, and then sends nothing.
    let mut stalled = Vec::new();
    for _ in 0..100 {
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_i32(90 << 20).await.unwrap();
        stalled.push(stream);
    }

    let groups = DescribeGroupsRequest::default().with_groups(vec![text("group")]);
    let valid_requests = [
        encoded(&fetch_request(&log.topic, 0, 0).with_min_bytes(0), 4),
        encoded(&fetch_request(&log.topic, 0, 0).with_min_bytes(0), 12),
        encoded(&list_offsets_request(&log.topic, 0, LONG_AGO_MS), 1),
        encoded(&list_offsets_request(&log.topic, 0, LONG_AGO_MS), 7),
        encoded(&groups, 5),
        encoded(&HeartbeatRequest::default().with_group_id(text("group")), 4),
    ];
    let mut rng = Rng::with_seed(3);
    for _ in 0..1000 {
        let mut bytes = rng.choice(&valid_requests).unwrap().to_vec();
        // Leave the length and the API key alone: a changed key could make a valid request that
        // deletes something.
        let at = rng.usize(6..bytes.len());
        bytes[at] = [0, 1, 0x7f, 0x80, 0xff, rng.u8(..)][rng.usize(..6)];
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_all(&bytes).await.unwrap();
        let answered_or_closed = timeout(WAIT_LIMIT, stream.read_u8()).await;
        assert!(
            answered_or_closed.is_ok(),
            "{bytes:02x?} got no response, and the connection stayed open"
        );
    }
    assert_still_works(log).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn an_invalid_batch_is_refused_and_takes_no_offset() {
    let deployment = Deployment::chosen().await;
    let log = create_healthy_log(&deployment.client().await).await;
    let mut mismatches = Vec::new();
    for (what, batch, expected) in faulty::batches() {
        let answer = log.produce(batch).await;
        if answer.as_ref().err().and_then(|error| error.code()) != Some(expected) {
            mismatches.push(format!("{what}: {answer:?}, not {expected:?}"));
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
    assert_still_works(log).await;
    deployment.finish_without_crash();
}

#[tokio::test]
async fn a_batch_that_is_too_large_decompressed_or_cannot_be_decompressed_is_refused() {
    let mut esker = Esker::new().start().await;
    let log = create_healthy_log(&Client::connect(&esker.bootstrap()).await.unwrap()).await;

    let zeros = Entry { timestamp_ms: LONG_AGO_MS, value: vec![0; INFLATED_BYTES_MAX] };
    let bomb = batch(Builder::new().compression(Compression::Zstd), &[zeros]);
    assert!(bomb.len() < 100_000);
    let error = log.produce(bomb).await.unwrap_err();
    assert_eq!(error.code(), Some(ResponseError::MessageTooLarge), "{error}");

    for codec in &CODECS[1..] {
        let garbled = faulty::patched(*codec, &[(HEADER_BYTES, &[0x55; 12])]);
        let error = log.produce(garbled).await.unwrap_err();
        assert_eq!(error.code(), Some(ResponseError::InvalidRecord), "{codec:?}: {error}");
    }
    assert_still_works(log).await;
    esker.assert_no_crash();
}

#[tokio::test]
async fn a_refused_batch_with_acks_0_closes_the_connection() {
    let deployment = Deployment::chosen().await;
    let log = create_healthy_log(&deployment.client().await).await;
    let (_, batch, _) = faulty::batches().swap_remove(0);
    let leader = log.client.with_own_connections().leader(&log.topic, 0).await.unwrap();
    leader.produce(&log.topic, 0, 0, batch).await.unwrap().await.unwrap();
    esker_tests::eventually("the connection closes", async || {
        leader.call(&MetadataRequest::default()).await.is_err()
    })
    .await;
    assert_still_works(log).await;
    deployment.finish_without_crash();
}

#[tokio::test]
async fn bad_names_and_settings_are_refused_and_change_nothing() {
    let mut esker = Esker::new().start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap();
    let log = create_healthy_log(&client).await;
    let settings_before = client.settings(&log.topic).await.unwrap();

    for name in faulty::topic_names() {
        let created = client.create_topic(&name, &NewTopic::default()).await;
        for error in [created.unwrap_err(), client.topic_or_create(&name).await.unwrap_err()] {
            assert_eq!(error.code(), Some(ResponseError::InvalidTopicException), "{name:?}");
        }
    }

    let esker_only_settings =
        [("fragment.bytes", "65535"), ("fragment.ms", "99"), ("write.caching", "2")];
    for (key, value) in faulty::SETTINGS.into_iter().chain(esker_only_settings) {
        let topic = NewTopic { settings: vec![(key.into(), value.into())], ..NewTopic::default() };
        let created = client.create_topic("never", &topic).await;
        let altered = client.alter_settings(&log.topic, &[(key.into(), Some(value.into()))]).await;
        for error in [created.unwrap_err(), altered.unwrap_err()] {
            assert_eq!(error.code(), Some(ResponseError::InvalidConfig), "{key}={value}");
            assert!(error.to_string().contains(key), "{error} does not name {key}");
        }
    }

    let too_many_partitions = NewTopic { partitions: Some(i32::MAX), ..NewTopic::default() };
    assert!(client.create_topic("never", &too_many_partitions).await.unwrap_err().code().is_some());

    let topics = client.metadata(None).await.unwrap().topics;
    assert_eq!(topics.iter().filter(|topic| !topic.internal).count(), 1);
    assert_eq!(client.settings(&log.topic).await.unwrap(), settings_before);
    assert_still_works(log).await;
    esker.assert_no_crash();
}
