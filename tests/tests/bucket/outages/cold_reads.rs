//! A read of records that are only in the bucket never looks like a gap in the log.

use std::time::{Duration, Instant};

use esker_client::Client;
use esker_segment::batch::Header;
use esker_tests::{Esker, StoreFault, http};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

use crate::log::{Log, fetch_request, join_share_group};
use crate::store::{Store, connect};

async fn create_evicted_topics(client: &Client, names: &[&str]) -> Vec<Log> {
    let evict = async |name: &&str| {
        let mut log = Log::create(client, name, &[]).await;
        log.write(32).await;
        log.evict().await;
        log
    };
    futures::future::join_all(names.iter().map(evict)).await
}

fn from_start(topics: &[&str], min_bytes: i32, max_wait_ms: i32) -> FetchRequest {
    let topics = topics.iter().flat_map(|topic| fetch_request(topic, 0, 0).topics);
    let request = FetchRequest::default().with_topics(topics.collect());
    request.with_min_bytes(min_bytes).with_max_wait_ms(max_wait_ms)
}

/// Each partition's first offset or error. An answer with neither fails the test.
async fn fetch(client: &Client, request: &FetchRequest) -> Vec<Result<i64, ResponseError>> {
    let answer = client.any_broker().await.unwrap().call(request).await.unwrap();
    let outcomes = answer.responses.iter().map(|topic| {
        let partition = &topic.partitions[0];
        if let Some(error) = ResponseError::try_from_code(partition.error_code) {
            return Err(error);
        }
        let first = Header::parse(partition.records.as_deref().unwrap_or_default());
        Ok(first.unwrap_or_else(|_| panic!("{:?} looks like a gap", topic.topic)).base_offset.0)
    });
    outcomes.collect()
}

async fn call(node: &Esker, method: &str, path: &str) -> serde_json::Value {
    http::send(&node.http_address(), method, path, &[], b"").await.unwrap().json()
}

#[tokio::test]
async fn every_way_of_reading_waits_for_a_slow_store() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let names = ["no-minimum", "no-wait", "short-wait", "a", "b", "c", "http", "queued", "shared"];
    create_evicted_topics(&client, &names).await;
    node.run(&["queue", "create", "q", "--topic", "queued"]).await;
    node.run(&["queue", "create", "s", "--topic", "shared"]).await;
    let worker = client.any_broker().await.unwrap();
    let share_fetch = join_share_group(&worker, "s", "shared").await;
    store.proxy.shape(Duration::from_millis(200), None);

    for (topic, min_bytes, wait_ms) in
        [("no-minimum", 0, 10_000), ("no-wait", 1, 0), ("short-wait", 1, 20)]
    {
        assert_eq!(fetch(&client, &from_start(&[topic], min_bytes, wait_ms)).await, [Ok(0)]);
    }
    // `short-wait` is in the cache by now. The response must still wait for the other topics.
    let several = from_start(&["a", "short-wait", "b", "c"], 1, 500);
    assert_eq!(fetch(&client, &several).await, [Ok(0); 4]);

    let read = call(&node, "GET", "/v1/topics/http/partitions/0/records?limit=1").await;
    assert_eq!((&read["records"][0]["offset"], &read["next"]), (&0.into(), &1.into()), "{read}");
    let pulled = call(&node, "POST", "/v1/queues/q/pull").await;
    assert_eq!(pulled["records"][0]["record"]["offset"], 0, "{pulled}");
    let shared = worker.call(&share_fetch).await.unwrap().responses.remove(0).partitions.remove(0);
    assert_eq!(shared.acquired_records[0].first_offset, 0);
    assert_eq!(Header::parse(&shared.records.unwrap()).unwrap().base_offset.0, 0);
    node.assert_no_crash();
}

#[tokio::test]
async fn a_hung_store_gives_a_retriable_error_and_delays_other_partitions_only_once() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let cold = create_evicted_topics(&client, &["cold"]).await.remove(0);
    Log::create(&client, "hot", &[]).await.write(1).await;
    store.proxy.set(StoreFault::Hang);

    let failed = Err(ResponseError::KafkaStorageError);
    let mixed = from_start(&["cold", "hot"], 1, 10_000);
    let mut quickest = Duration::MAX;
    for _ in 0..10 {
        let began = Instant::now();
        assert_eq!(fetch(&client, &mixed).await, [failed, Ok(0)]);
        quickest = quickest.min(began.elapsed());
    }
    assert!(quickest < Duration::from_millis(500), "every fetch waited for the store");
    assert_eq!(fetch(&client, &from_start(&["cold"], 0, 0)).await, [failed]);

    store.proxy.set(StoreFault::None);
    cold.assert_reads(0..cold.end()).await;
    node.assert_no_crash();
}

#[tokio::test]
async fn a_client_over_its_quota_on_the_bucket_is_throttled() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    create_evicted_topics(&client, &["cold"]).await;
    Log::create(&client, "hot", &[]).await.write(1).await;
    node.run(&["quota", "set", "--client-id", "esker", "--bucket", "10B"]).await;

    let request = from_start(&["cold"], 0, 0);
    assert_eq!(fetch(&client, &request).await, [Ok(0)]);
    let other = client.with_own_connections();
    let answer = other.any_broker().await.unwrap().call(&request).await.unwrap();
    assert!(answer.responses.is_empty() && answer.throttle_time_ms > 0, "{answer:?}");
    let mixed = from_start(&["cold", "hot"], 0, 0);
    assert_eq!(fetch(&other, &mixed).await, [Err(ResponseError::KafkaStorageError), Ok(0)]);
    node.assert_no_crash();
}
