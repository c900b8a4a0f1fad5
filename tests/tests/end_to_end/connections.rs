//! Guarantees for one connection: its requests run in order, are answered, and get their share of
//! memory.

use std::io::{ErrorKind, Write};
use std::net::TcpStream;

use esker_client::{Client, Connection, text};
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Deployment, Esker, WAIT_LIMIT};
use fastrand::Rng;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::{CreateTopicsRequest, DeleteRecordsRequest, DeleteTopicsRequest};

use crate::log::{Entry, FOREVER, LATEST, LONG_AGO_MS, Log, batch, fetch_request};

/// Starts a node with a few records. Their timestamps are recent, so that the default retention
/// does not delete them.
async fn node_with_log(rng: &mut Rng) -> (Esker, Log) {
    let esker = Esker::new().start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let mut log = Log::create(&client, "events", &[]).await;
    log.fill(rng, jiff::Timestamp::now().as_millisecond(), 8).await;
    (esker, log)
}

#[tokio::test]
async fn a_produce_does_not_overtake_an_earlier_admin_request_on_its_connection() {
    let (mut esker, mut log) = node_with_log(&mut Rng::with_seed(1)).await;
    let (node, record) =
        (Connection::open(&esker.bootstrap()).await.unwrap(), log.entries[0].clone());
    let sent = batch(Builder::new(), std::slice::from_ref(&record));

    let delete = DeleteTopicsRequest::default().with_topic_names(vec![text("events")]);
    let topic = CreatableTopic::default().with_name(text("events"));
    let topic = topic.with_num_partitions(1).with_replication_factor(1);
    let deleted = node.send(&delete).await.unwrap();
    let created =
        node.send(&CreateTopicsRequest::default().with_topics(vec![topic])).await.unwrap();
    let produced = node.produce("events", 0, -1, sent.clone()).await.unwrap();
    assert_eq!(deleted.await.unwrap().responses[0].error_code, 0);
    assert_eq!(created.await.unwrap().topics[0].error_code, 0);
    assert_eq!(produced.await, Ok(0), "the record should be the first in the new topic");
    log.entries = vec![record.clone()];
    log.assert_holds_from(0).await;

    // The Fetch waits for records, and the DeleteRecords request waits behind the Fetch.
    let everything = DeleteRecordsPartition::default().with_offset(LATEST);
    let delete_records = DeleteRecordsTopic::default().with_name(text("events"));
    let delete_records = DeleteRecordsRequest::default()
        .with_topics(vec![delete_records.with_partitions(vec![everything])]);
    let fetched = node.send(&fetch_request("events", 0, 1).with_max_wait_ms(300)).await.unwrap();
    let truncated = node.send(&delete_records).await.unwrap();
    let produced = node.produce("events", 0, -1, sent).await.unwrap();
    fetched.await.unwrap();
    assert_eq!(truncated.await.unwrap().topics[0].partitions[0].low_watermark, 1);
    assert_eq!(produced.await, Ok(1));
    log.entries.push(record);
    log.assert_holds_from(1).await;
    esker.assert_quiet();
}

#[tokio::test]
async fn a_fetch_with_a_backlog_does_not_wait_when_whole_batches_cannot_reach_min_bytes() {
    let deployment = Deployment::chosen().await;
    let mut log = Log::create(&deployment.client().await, "events", &[FOREVER]).await;
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 64).await;

    // Two batches are less than `min_bytes`, and three are more than `partition_max_bytes`.
    let mut request = fetch_request(&log.topic, 0, 0)
        .with_min_bytes(19_000)
        .with_max_wait_ms(2 * WAIT_LIMIT.as_millis() as i32);
    request.topics[0].partitions[0].partition_max_bytes = 20_000;
    let assert_answered = async |tier: &str| {
        let leader = log.client.leader(&log.topic, 0).await.unwrap().with_timeout(WAIT_LIMIT);
        let response = leader.call(&request).await.expect(tier);
        let records = response.responses[0].partitions[0].records.clone();
        assert!(records.is_some_and(|records| !records.is_empty()), "{tier}: {response:?}");
    };
    assert_answered("the disk").await;
    deployment.evict(&log.topic).await;
    assert_answered("the bucket").await;
    deployment.finish_quietly();
}

#[tokio::test]
async fn frames_that_are_announced_but_never_sent_do_not_block_a_producer() {
    let mut rng = Rng::with_seed(1);
    let (mut esker, mut log) = node_with_log(&mut rng).await;

    // Together, these connections announce more bytes than a node buffers.
    let announce_frame = |_| {
        let mut stream = TcpStream::connect(esker.bootstrap()).unwrap();
        stream.write_all(&1_000_000_i32.to_be_bytes()).unwrap();
        stream
    };
    let stalled: Vec<_> = (0..200).map(announce_frame).collect();
    log.client = log.client.with_own_connections();
    let large = Entry::random(&mut rng, log.entries[0].timestamp_ms, 900_000);
    log.append(Compression::None, vec![large]).await;

    // The stalled connections are still open. If the producer had needed the memory that they
    // announced, it would have had to wait until they were closed.
    for stream in stalled {
        stream.set_nonblocking(true).unwrap();
        assert_eq!(stream.peek(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
    }
    log.assert_holds_from(0).await;
    esker.assert_quiet();
}
