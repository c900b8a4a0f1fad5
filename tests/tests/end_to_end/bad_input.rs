//! Bad input gets a Kafka error or a closed connection, and costs nobody else anything.

use bytes::Bytes;
use esker_client::{Client, Connection, NewTopic, text};
use esker_segment::batch::{Builder, Compression, HEADER_BYTES, INFLATED_BYTES_MAX};
use esker_tests::{Deployment, Esker, PATIENCE};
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

/// A partition with records in it, which should come through whatever a test does.
async fn bystander(client: &Client) -> Log {
    let mut log = Log::create(client, "bystander", &[FOREVER]).await;
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 16).await;
    log
}

async fn assert_still_works(mut log: Log) {
    log.fill(&mut Rng::with_seed(2), LONG_AGO_MS, 16).await;
    log.assert_holds_from(0).await;
}

/// A frame with a true length, a version 1 header without a client id, and any body.
fn frame(api_key: i16, version: i16, body: &[u8]) -> Vec<u8> {
    let length = (10 + body.len() as i32).to_be_bytes();
    [&length[..], &api_key.to_be_bytes(), &version.to_be_bytes(), &[0, 0, 0, 7, 0xff, 0xff], body]
        .concat()
}

fn encoded<T: Request>(request: &T, version: i16) -> Bytes {
    esker_protocol::encode_request(request, version, 7, "test").unwrap()
}

/// What the server sends before it closes the connection, whether gently or by a reset.
async fn until_closed(stream: &mut TcpStream, what: &str) -> Vec<u8> {
    let mut answer = Vec::new();
    let closed = timeout(PATIENCE, stream.read_to_end(&mut answer)).await;
    assert!(closed.is_ok(), "the connection stayed open after {what}");
    answer
}

#[tokio::test]
async fn a_malformed_frame_closes_only_its_own_connection() {
    let deployment = Deployment::chosen().await;
    let log = bystander(&deployment.client().await).await;
    let neighbour = Connection::open(&deployment.bootstrap()).await.unwrap();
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
        ("a false array length", frame(metadata, 1, &[0x7f, 0xff, 0xff, 0xff, 0])),
        ("a false compact array length", frame(metadata, 9, &[0, 0xff, 0xff, 0xff, 0xff, 7])),
        ("a false string length", frame(metadata, 1, &[0, 0, 0, 1, 0x7f, 0xff, b'x'])),
        ("an endless varint", frame(metadata, 9, &[0x80; 20])),
    ] {
        let mut stream = TcpStream::connect(deployment.bootstrap()).await.unwrap();
        stream.write_all(&bytes).await.unwrap();
        assert_eq!(until_closed(&mut stream, what).await, b"", "{what} was answered");
        neighbour.call(&MetadataRequest::default()).await.unwrap();
    }
    assert_still_works(log).await;
    deployment.finish_unharmed();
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
async fn mangled_requests_and_stalled_frames_harm_nobody() {
    let mut esker = Esker::new().start().await;
    let log = bystander(&Client::connect(&esker.bootstrap()).await.unwrap()).await;

    // Each promises 90 MiB, and sends nothing.
    let mut stalled = Vec::new();
    for _ in 0..100 {
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_i32(90 << 20).await.unwrap();
        stalled.push(stream);
    }

    let groups = DescribeGroupsRequest::default().with_groups(vec![text("group")]);
    let sound = [
        encoded(&fetch_request(&log.topic, 0, 0).with_min_bytes(0), 4),
        encoded(&fetch_request(&log.topic, 0, 0).with_min_bytes(0), 12),
        encoded(&list_offsets_request(&log.topic, 0, LONG_AGO_MS), 1),
        encoded(&list_offsets_request(&log.topic, 0, LONG_AGO_MS), 7),
        encoded(&groups, 5),
        encoded(&HeartbeatRequest::default().with_group_id(text("group")), 4),
    ];
    let mut rng = Rng::with_seed(3);
    for _ in 0..1000 {
        let mut bytes = rng.choice(&sound).unwrap().to_vec();
        // From the version on: another API might be one that rightly deletes something.
        let at = rng.usize(6..bytes.len());
        bytes[at] = [0, 1, 0x7f, 0x80, 0xff, rng.u8(..)][rng.usize(..6)];
        let mut stream = TcpStream::connect(esker.bootstrap()).await.unwrap();
        stream.write_all(&bytes).await.unwrap();
        let answered_or_closed = timeout(PATIENCE, stream.read_u8()).await;
        assert!(answered_or_closed.is_ok(), "{bytes:02x?} met with silence");
    }
    assert_still_works(log).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn a_faulty_batch_is_refused_and_takes_no_offset() {
    let deployment = Deployment::chosen().await;
    let log = bystander(&deployment.client().await).await;
    let mut wrong = Vec::new();
    for (what, batch, expected) in faulty::batches() {
        let answer = log.produce(batch).await;
        if answer.as_ref().err().and_then(|error| error.code()) != Some(expected) {
            wrong.push(format!("{what}: {answer:?}, not {expected:?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_still_works(log).await;
    deployment.finish_unharmed();
}

#[tokio::test]
async fn a_batch_that_inflates_too_far_or_not_at_all_is_refused() {
    let mut esker = Esker::new().start().await;
    let log = bystander(&Client::connect(&esker.bootstrap()).await.unwrap()).await;

    let zeros = Entry { timestamp_ms: LONG_AGO_MS, value: vec![0; INFLATED_BYTES_MAX] };
    let bomb = batch(Builder::new().compression(Compression::Zstd), &[zeros]);
    assert!(bomb.len() < 100_000);
    let refusal = log.produce(bomb).await.unwrap_err();
    assert_eq!(refusal.code(), Some(ResponseError::MessageTooLarge), "{refusal}");

    for codec in &CODECS[1..] {
        let garbled = faulty::patched(*codec, &[(HEADER_BYTES, &[0x55; 12])]);
        let refusal = log.produce(garbled).await.unwrap_err();
        assert_eq!(refusal.code(), Some(ResponseError::InvalidRecord), "{codec:?}: {refusal}");
    }
    assert_still_works(log).await;
    esker.assert_unharmed();
}

#[tokio::test]
async fn a_refused_batch_without_acks_closes_the_connection() {
    let deployment = Deployment::chosen().await;
    let log = bystander(&deployment.client().await).await;
    let (_, batch, _) = faulty::batches().swap_remove(0);
    let leader = log.client.with_own_connections().leader(&log.topic, 0).await.unwrap();
    leader.produce(&log.topic, 0, 0, batch).await.unwrap().await.unwrap();
    esker_tests::eventually("the connection closes", async || {
        leader.call(&MetadataRequest::default()).await.is_err()
    })
    .await;
    assert_still_works(log).await;
    deployment.finish_unharmed();
}

#[tokio::test]
async fn bad_names_and_settings_are_refused_and_change_nothing() {
    let mut esker = Esker::new().start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap();
    let log = bystander(&client).await;
    let settings_before = client.settings(&log.topic).await.unwrap();

    for name in faulty::topic_names() {
        let created = client.create_topic(&name, &NewTopic::default()).await;
        for refusal in [created.unwrap_err(), client.topic_or_create(&name).await.unwrap_err()] {
            assert_eq!(refusal.code(), Some(ResponseError::InvalidTopicException), "{name:?}");
        }
    }

    let of_esker = [("fragment.bytes", "65535"), ("fragment.ms", "99"), ("write.caching", "2")];
    for (key, value) in faulty::SETTINGS.into_iter().chain(of_esker) {
        let topic = NewTopic { settings: vec![(key.into(), value.into())], ..NewTopic::default() };
        let created = client.create_topic("never", &topic).await;
        let altered = client.alter_settings(&log.topic, &[(key.into(), Some(value.into()))]).await;
        for refusal in [created.unwrap_err(), altered.unwrap_err()] {
            assert_eq!(refusal.code(), Some(ResponseError::InvalidConfig), "{key}={value}");
            assert!(refusal.to_string().contains(key), "{refusal} does not name {key}");
        }
    }

    let crowded = NewTopic { partitions: Some(i32::MAX), ..NewTopic::default() };
    assert!(client.create_topic("never", &crowded).await.unwrap_err().code().is_some());

    assert_eq!(client.metadata(None).await.unwrap().topics.len(), 1);
    assert_eq!(client.settings(&log.topic).await.unwrap(), settings_before);
    assert_still_works(log).await;
    esker.assert_unharmed();
}
