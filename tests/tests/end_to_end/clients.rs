//! Unmodified clients produce, consume in a group and seek by time, in both tiers.

use std::collections::BTreeSet;

use esker_client::{Client, OffsetQuery, Offsets};
use esker_segment::batch::{Batches, Compression};
use esker_tests::{Deployment, Process, Shape, eventually};
use fastrand::Rng;

use crate::log::{CODECS, Entry, FOREVER, LONG_AGO_MS, Log, create_topic, fetch_request};
use crate::program::{Printed, Program};

const TOPIC: &str = "events";
const HEADERS: &str = "origin=test,twice=1,twice=2";
const RECORDS_PER_RUN: usize = 60;

/// The codec and `acks` with which `produce` is run for each partition, indexed by partition.
const RUNS: [(&str, Compression, &str); 5] = [
    ("none", Compression::None, "0"),
    ("gzip", Compression::Gzip, "1"),
    ("snappy", Compression::Snappy, "all"),
    ("lz4", Compression::Lz4, "all"),
    ("zstd", Compression::Zstd, "all"),
];

macro_rules! scenarios {
    ($($name:ident: $program:expr,)*) => {$(
        mod $name {
            use super::*;

            #[tokio::test]
            async fn on_the_chosen_deployment() {
                scenario(Deployment::chosen().await, $program).await.finish_quietly();
            }

            #[tokio::test]
            async fn on_three_nodes() {
                // On a busy machine a node may briefly lose contact with a peer, and log a warning.
                scenario(Deployment::start(Shape::Cluster).await, $program).await.finish_without_crash();
            }
        }
    )*};
}

scenarios! {
    java: Program::Java,
    kcat: Program::Kcat,
    confluent_kafka: Program::ConfluentKafka,
    franz_go: Program::FranzGo,
    sarama: Program::Sarama,
    kafka_python: Program::KafkaPython,
}

async fn scenario(deployment: Deployment, program: Program) -> Deployment {
    round_trip(&deployment, program).await;
    seek_by_time(&deployment, program).await;
    deployment
}

async fn round_trip(deployment: &Deployment, program: Program) {
    let (client, bootstrap) = (deployment.client().await, deployment.bootstrap());
    let consume = async |group, count: usize| {
        program.read("consume", &bootstrap, &[TOPIC, group, &count.to_string()]).await
    };
    create_topic(&client, TOPIC, RUNS.len() as i32, &[]).await;

    let mut sent = Vec::new();
    for partition in 0..RUNS.len() as i32 {
        sent.extend(produce(deployment, program, partition, 0).await);
        assert_stored_as_sent(&client, partition).await;
    }
    let first = consume("readers", sent.len()).await;
    assert_eq!(without_timestamps(&first), sent);
    let ends = (0..RUNS.len() as i32).map(|partition| (partition, RECORDS_PER_RUN as i64));
    assert_eq!(client.committed("readers").await.unwrap()[TOPIC], Offsets::from_iter(ends));

    // The group resumes from its committed offsets.
    let sent = produce(deployment, program, 4, RECORDS_PER_RUN as i64).await;
    let second = consume("readers", sent.len()).await;
    assert_eq!(without_timestamps(&second), sent);

    deployment.evict(TOPIC).await;
    let all = [first, second].concat();
    assert_eq!(consume("latecomers", all.len()).await, all);
}

/// Produces records, and returns what a consumer should print for them, except for the timestamps.
async fn produce(
    deployment: &Deployment,
    program: Program,
    partition: i32,
    start: i64,
) -> Vec<Printed> {
    let (codec, _, acks) = RUNS[partition as usize];
    // Long and repetitive, because some clients skip compression that gains nothing.
    let value = |offset| format!("värde {offset} of {codec};").repeat(20);
    let offsets = start..start + RECORDS_PER_RUN as i64;
    let lines = offsets.clone().map(|offset| match offset % 5 {
        1 => format!("NULL\t{}", value(offset)),
        3 => format!("{}\tNULL", value(offset)),
        _ => format!("key {offset}\t{}", value(offset)),
    });
    let input: String = lines.clone().map(|line| line + "\n").collect();
    let arguments = [TOPIC, &partition.to_string(), codec, acks, HEADERS];
    Process::run(&mut program.command("produce", &deployment.bootstrap(), &arguments), &input)
        .await;

    // With acks=0 the producer may end before the broker has read it all.
    let client = deployment.client().await;
    eventually("the records have arrived", async || {
        client.offset(TOPIC, partition, OffsetQuery::Latest).await.unwrap() >= offsets.end
    })
    .await;
    let printed = offsets.zip(lines).map(|(offset, line)| Printed {
        partition,
        offset,
        timestamp_ms: 0,
        content: format!("{line}\t{HEADERS}"),
    });
    printed.collect()
}

/// Checks the stored batches' codec and producer id. A client silently turns off compression or
/// idempotence if the broker's API versions seem not to support them.
async fn assert_stored_as_sent(client: &Client, partition: i32) {
    let (_, codec, acks) = RUNS[partition as usize];
    let leader = client.leader(TOPIC, partition).await.unwrap();
    let response = leader.call(&fetch_request(TOPIC, partition, 0)).await.unwrap();
    let batches = Batches(response.responses[0].partitions[0].records.as_ref().unwrap());
    let codec_and_idempotence = batches
        .map(Result::unwrap)
        .map(|(header, _)| (header.compression().unwrap() as i16, header.has_producer()));
    assert_eq!(
        codec_and_idempotence.collect::<BTreeSet<_>>(),
        [(codec as i16, acks == "all")].into()
    );
}

fn without_timestamps(records: &[Printed]) -> Vec<Printed> {
    records.iter().map(|record| Printed { timestamp_ms: 0, ..record.clone() }).collect()
}

async fn seek_by_time(deployment: &Deployment, program: Program) {
    let mut rng = Rng::with_seed(1);
    let mut log = Log::create(&deployment.client().await, "history", &[FOREVER]).await;
    for codec in CODECS {
        let entries = (log.end()..log.end() + 20).map(|offset| Entry {
            timestamp_ms: LONG_AGO_MS + offset * 100 - rng.i64(0..300),
            value: format!("value {offset}").into_bytes(),
        });
        log.append(codec, entries.collect()).await;
    }

    // This time falls in the middle of a compressed batch.
    let time_ms = LONG_AGO_MS + 3_000;
    let (first, _) = log.first_at(0, time_ms);
    let expected = (first..log.end()).map(|offset| Printed {
        partition: 0,
        offset,
        timestamp_ms: log.entries[offset as usize].timestamp_ms,
        content: format!("NULL\tvalue {offset}\t"),
    });
    let expected: Vec<_> = expected.collect();
    let arguments = [&log.topic, "0", &time_ms.to_string(), &expected.len().to_string()];
    assert_eq!(program.read("seek", &deployment.bootstrap(), &arguments).await, expected);
    deployment.evict(&log.topic).await;
    assert_eq!(program.read("seek", &deployment.bootstrap(), &arguments).await, expected);
}
