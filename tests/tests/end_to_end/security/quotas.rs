//! Quotas. The benchmarks, not these tests, measure how precisely a rate is enforced.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use esker_client::{Connection, text};
use esker_protocol::message;
use esker_segment::batch::Builder;
use esker_tests::{Esker, eventually, http};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, MetadataRequest, ProduceRequest};

use super::{PASSWORD, audit_log, create_user, user, with_sasl};

pub fn batch(size_bytes: usize) -> Bytes {
    let mut builder = Builder::new();
    builder.push(jiff::Timestamp::now().as_millisecond(), None, Some(&vec![7; size_bytes]), &[]);
    builder.finish()
}

/// Produces one batch, and returns the response's throttle time in milliseconds.
async fn produce(connection: &Connection, topic: &str) -> i32 {
    let request = message!(ProduceRequest {
        acks: 1,
        topic_data: [TopicProduceData {
            name: (text(topic)),
            partition_data: [PartitionProduceData { records: (Some(batch(100_000))) }]
        }]
    });
    let answer = connection.call(&request).await.unwrap();
    assert_eq!(answer.responses[0].partition_responses[0].error_code, 0);
    answer.throttle_time_ms
}

/// Returns whether the response has records, and whether it has a throttle time.
async fn fetch(node: &Esker, name: &str, topic: &str) -> (bool, bool) {
    let request = message!(FetchRequest {
        max_wait_ms: 2000,
        min_bytes: 1,
        topics: [FetchTopic {
            topic: (text(topic)),
            partitions: [FetchPartition { partition_max_bytes: 1 }]
        }]
    });
    let answer = open(node, name).await.call(&request).await.unwrap();
    let records = answer.responses.iter().flat_map(|it| &it.partitions).flat_map(|it| &it.records);
    (records.map(Bytes::len).sum::<usize>() > 0, answer.throttle_time_ms > 0)
}

async fn open(node: &Esker, name: &str) -> Connection {
    Connection::open_with(&node.bootstrap(), user(name)).await.unwrap()
}

#[tokio::test]
async fn only_the_user_who_exceeds_a_quota_gets_a_throttle_time_and_is_delayed() {
    let mut node = with_sasl(Esker::new()).start().await;
    create_user(&node, "ann", "editor").await;
    let run = async |command: &str| node.run(&command.split(' ').collect::<Vec<_>>()).await;
    run("topic create shop.new").await;
    run("topic create shop.old --set local.retention.ms=1").await;

    run("quota set --user ann --client-id esker --produce 25kB").await;
    let (ann, admin, began) =
        (open(&node, "ann").await, open(&node, "admin").await, Instant::now());
    assert!((3000..3010).contains(&produce(&ann, "shop.new").await));
    assert_eq!(produce(&admin, "shop.old").await, 0);
    ann.call(&MetadataRequest::default()).await.unwrap();
    assert!(began.elapsed() >= Duration::from_secs(3));

    // At this rate, one fetch throttles its user for longer than the test runs.
    run("quota set --user * --consume 100B").await;
    assert_eq!(fetch(&node, "ann", "shop.new").await, (true, true));
    assert_eq!(fetch(&node, "ann", "shop.new").await, (false, true));
    assert_eq!(fetch(&node, "admin", "shop.new").await, (true, true));
    run("quota set --user * --consume none").await;
    assert_eq!(fetch(&node, "ann", "shop.new").await, (true, false));

    run("quota set --user ann --bucket 100B").await;
    run("tier flush").await;
    eventually("the bucket is read", async || {
        fetch(&node, "ann", "shop.old").await == (true, true)
    })
    .await;
    assert_eq!(fetch(&node, "ann", "shop.old").await, (false, true));
    assert_eq!(fetch(&node, "ann", "shop.new").await, (true, false));
    eventually("another user reads the bucket unthrottled", async || {
        fetch(&node, "admin", "shop.old").await == (true, false)
    })
    .await;
    node.assert_quiet();
}

#[tokio::test]
async fn both_read_quotas_apply_to_http_and_queues_and_queue_changes_are_audited() {
    let node = with_sasl(Esker::new()).start().await;
    let run = async |command: &str| node.run(&command.split(' ').collect::<Vec<_>>()).await;
    run("topic create old --set local.retention.ms=1").await;
    run("queue create q --topic old").await;
    for _ in 0..9 {
        produce(&open(&node, "admin").await, "old").await;
    }
    run("tier flush").await;
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("admin:{PASSWORD}")));
    let reads = [
        "GET topics/old/partitions/0/records?limit=1",
        "GET queues/q/records?limit=1",
        "POST queues/q/pull",
    ];
    // Setting a different rate ends the throttling that earlier reads caused.
    let mut rates = 100..;
    for (flag, read) in
        ["--bucket", "--consume"].into_iter().flat_map(|flag| reads.map(|it| (flag, it)))
    {
        run(&format!("quota set --user admin {flag} {}B", rates.next().unwrap())).await;
        let (method, path) = read.split_once(' ').unwrap();
        let status = async || {
            let (path, headers) = (format!("/v1/{path}"), [("authorization", &*basic)]);
            http::send(&node.http_address(), method, &path, &headers, b"").await.unwrap().status
        };
        assert_eq!(status().await, 200, "{flag} {read}");
        eventually(read, async || status().await == 429).await;
        run(&format!("quota set --user admin {flag} none")).await;
    }

    for line in ["pause q", "resume q", "purge q"] {
        run(&format!("queue {line}")).await;
    }
    let changes = audit_log(&node).into_iter().filter(|it| it["event"] == "change");
    let details = Vec::from_iter(changes.map(|it| it["detail"].as_str().unwrap().to_owned()));
    assert_eq!(
        details[details.len() - 3..],
        ["Queue q: Pause: done", "Queue q: Resume: done", "Queue q: Purge { dead: false }: done"]
    );
}
