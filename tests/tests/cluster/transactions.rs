//! Kafka's own exactly-once copier, while each node in turn is killed, and then the copier itself
//! is killed.

use esker_client::{Client, Producer, Record};
use esker_tests::{Process, tools};

use crate::cluster::{Cluster, INITIAL_NODES};
use crate::log::create_topic;
use crate::wait::{expect, until};

const COPIER: &str = "org.apache.kafka.tools.TransactionalMessageCopier";
const ROUND_RECORDS: i64 = 1000;

fn copier(cluster: &Cluster) -> Process {
    let mut command = tools::java(tools::SMALL_JVM, COPIER);
    command.args(["--broker-list", &cluster.addresses.join(",")]);
    let flags = "--input-topic in --input-partition 0 --output-topic out --consumer-group copiers \
        --transactional-id copier --transaction-size 10 --enable-random-aborts --group-mode \
        --use-group-metadata";
    Process::spawn(command.args(flags.split_whitespace()))
}

async fn await_copied(cluster: &Cluster, count: i64) {
    let position = async |client: &Client| Ok(client.committed("copiers").await?.remove("in"));
    until(&format!("{count} records are copied"), async || {
        let position = cluster.rotating_client.retry("the position is read", position).await;
        expect(position, |found| found.as_ref().is_some_and(|offsets| offsets[&0] >= count))
    })
    .await;
}

#[tokio::test]
async fn each_record_is_copied_once() {
    let mut cluster = Cluster::start().await;
    let client = Client::connect(&cluster.addresses.join(",")).await.unwrap();
    create_topic(&client, "in", 1, &[]).await;
    let tiered = [("fragment.ms", "300"), ("segment.ms", "500"), ("local.retention.ms", "1")];
    create_topic(&client, "out", 3, &tiered).await;
    let (mut producer, mut total) = (Producer::new(&client, "in").await.unwrap(), 0);

    // The copier stops at the end that its input had when it started.
    for victim in INITIAL_NODES.map(Some).into_iter().chain([None]) {
        for number in total..total + ROUND_RECORDS {
            let value = Some(number.to_string().into());
            let timestamp_ms = jiff::Timestamp::now().as_millisecond();
            let record = Record { timestamp_ms, key: value.clone(), value, headers: Vec::new() };
            producer.send(None, &record).await.unwrap();
        }
        producer.flush().await.unwrap();
        let mut process = copier(&cluster);
        await_copied(&cluster, total + 1).await;
        match victim {
            Some(id) => cluster.kill(&[id]),
            None => {
                process.kill();
                process = copier(&cluster);
            }
        }
        assert!(process.wait().await.success());
        total += ROUND_RECORDS;
        await_copied(&cluster, total).await;
        if let Some(id) = victim {
            cluster.restart(&[id]).await;
            cluster.await_health().await;
        }
    }

    let expected: Vec<_> = (0..total).collect();
    let numbers = |printed: String| {
        let mut numbers: Vec<i64> = printed.lines().map(|line| line.parse().unwrap()).collect();
        numbers.sort();
        numbers
    };
    until("every copy is readable", async || {
        expect(numbers(cluster.run(&["consume", "out"]).await), |copied| {
            copied.len() >= expected.len()
        })
    })
    .await;
    assert_eq!(numbers(cluster.run(&["consume", "out"]).await), expected);
    cluster.finish();
}
