//! Fetch sessions, beyond what the differential test compares with Kafka.

use std::time::Duration;

use esker_client::{Client, Connection};
use esker_segment::batch::Builder;
use esker_tests::{Esker, eventually};
use kafka_protocol::ResponseError::{FetchSessionIdNotFound, UnknownTopicOrPartition};
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::log::{Entry, FOREVER, LONG_AGO_MS, batch, create_topic, fetch_request};

const TOPIC: &str = "events";
/// The last version that names topics by name.
const VERSION: i16 = 12;
/// Longer than any test runs.
const ENDLESS_MS: i32 = i32::MAX;

struct Session {
    connection: Connection,
    id: i32,
    epoch: i32,
}

/// Asks for the partitions from their first offsets.
fn naming(partitions: impl Iterator<Item = i32>) -> FetchRequest {
    let topics = partitions.flat_map(|index| fetch_request(TOPIC, index, 0).topics);
    FetchRequest::default().with_min_bytes(1).with_topics(topics.collect())
}

/// The partitions of a response, each with its error code and whether it has records.
fn contents(response: &FetchResponse) -> Vec<(i32, i16, bool)> {
    let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
    let has_records =
        |records: &Option<bytes::Bytes>| records.as_ref().is_some_and(|it| !it.is_empty());
    partitions.map(|it| (it.partition_index, it.error_code, has_records(&it.records))).collect()
}

impl Session {
    async fn open(node: &Esker, partitions: i32) -> Session {
        let connection = Connection::open(&node.bootstrap()).await.unwrap();
        let mut session = Session { connection, id: 0, epoch: 0 };
        let full = session.fetch(naming(0..partitions)).await;
        assert_eq!(contents(&full).len(), partitions as usize);
        session.id = full.session_id;
        session
    }

    async fn fetch(&mut self, request: FetchRequest) -> FetchResponse {
        let request = request.with_session_id(self.id).with_session_epoch(self.epoch);
        self.epoch += 1;
        self.connection.call_at(VERSION, &request).await.unwrap()
    }
}

async fn start(node: Esker, partitions: i32) -> (Esker, Client) {
    let node = node.start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap();
    create_topic(&client, TOPIC, partitions, &[FOREVER]).await;
    for index in 0..partitions {
        client.retry(|| client.leader(TOPIC, index)).await.unwrap();
    }
    (node, client)
}

async fn write(client: &Client, partition: i32) {
    let batch = batch(Builder::new(), &[Entry { timestamp_ms: LONG_AGO_MS, value: vec![0; 1000] }]);
    let leader = client.leader(TOPIC, partition).await.unwrap();
    leader.produce(TOPIC, partition, -1, batch).await.unwrap().await.unwrap();
}

#[tokio::test]
async fn a_waiting_session_is_sent_only_the_partitions_that_change() {
    let (mut node, client) = start(Esker::new(), 8).await;
    let mut session = Session::open(&node, 8).await;
    let write_later = async |partitions: &[i32]| {
        for &partition in partitions {
            tokio::time::sleep(Duration::from_millis(50)).await;
            write(&client, partition).await;
        }
    };
    let waiting = naming(0..0).with_max_wait_ms(ENDLESS_MS);
    let (response, ()) = tokio::join!(session.fetch(waiting), write_later(&[5]));
    assert_eq!(contents(&response), [(5, 0, true)]);

    let waiting = fetch_request(TOPIC, 5, 1).with_max_wait_ms(ENDLESS_MS).with_min_bytes(4000);
    let (response, ()) = tokio::join!(session.fetch(waiting), write_later(&[7, 1, 3, 1]));
    assert_eq!(contents(&response), [(1, 0, true), (3, 0, true), (7, 0, true)]);
    node.assert_quiet();
}

#[tokio::test]
async fn partitions_take_turns_at_a_response_with_room_for_one() {
    let (node, client) = start(Esker::new(), 3).await;
    let mut session = Session::open(&node, 3).await;
    for partition in 0..3 {
        write(&client, partition).await;
    }
    let mut served = Vec::new();
    for _ in 0..4 {
        let response = session.fetch(naming(0..0).with_max_bytes(1)).await;
        served.extend(contents(&response).into_iter().filter(|it| it.2).map(|it| it.0));
    }
    assert_eq!(served, [0, 1, 2, 0]);
}

#[tokio::test]
async fn a_quiet_session_hears_that_its_topic_is_gone() {
    let (node, client) = start(Esker::new(), 1).await;
    let mut session = Session::open(&node, 1).await;
    assert_eq!(contents(&session.fetch(naming(0..0)).await), []);
    client.delete_topic(TOPIC).await.unwrap();
    let response = session.fetch(naming(0..0)).await;
    assert_eq!(contents(&response), [(0, UnknownTopicOrPartition.code(), false)]);
}

#[tokio::test]
async fn sessions_share_a_bounded_memory_and_end_with_their_connections() {
    // Each of the sessions below takes three quarters of it.
    let (node, _) = start(Esker::new().flag("--request-memory", "2MiB"), 1).await;
    let first = Session::open(&node, 3000).await;
    assert_ne!(first.id, 0);
    assert_eq!(Session::open(&node, 3000).await.id, 0);

    let mut small = Session::open(&node, 1).await;
    let own_id = std::mem::replace(&mut small.id, first.id);
    assert_eq!(small.fetch(naming(0..0)).await.error_code, FetchSessionIdNotFound.code());
    (small.id, small.epoch) = (own_id, 1);
    assert_eq!(small.fetch(naming(0..0)).await.error_code, 0);
    assert_eq!(small.fetch(naming(1..3000)).await.error_code, FetchSessionIdNotFound.code());

    let long_name = fetch_request(&"x".repeat(250), 0, 0).with_session_epoch(0);
    assert_eq!(small.connection.call_at(VERSION, &long_name).await.unwrap().session_id, 0);

    drop(first);
    eventually("the memory is free", async || Session::open(&node, 3000).await.id != 0).await;
}
