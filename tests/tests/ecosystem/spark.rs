//! A Spark batch query reads a range of time from history that is only in the bucket.

use std::process::Command;

use esker_client::{Producer, Record};
use esker_tests::{Deployment, Process, Shape, tools};
use tempfile::TempDir;

use crate::log::{FOREVER, LONG_AGO_MS, create_topic};
use crate::program::Printed;

const TOPIC: &str = "readings";
const PARTITIONS: i32 = 3;
const HOUR_MS: i64 = 3_600_000;
const HOURS_PER_WEEK: i64 = 7 * 24;
const WEEKS: i64 = 4;

/// Writes a record to each partition for each hour, and uploads each week separately. Returns the
/// records in order of partition and offset.
async fn write_history(deployment: &Deployment) -> Vec<Printed> {
    let client = deployment.client().await;
    create_topic(&client, TOPIC, PARTITIONS, &[FOREVER]).await;
    let mut producer = Producer::new(&client, TOPIC).await.unwrap();
    let mut written = Vec::new();
    for week in 0..WEEKS {
        for partition in 0..PARTITIONS {
            for hour in week * HOURS_PER_WEEK..(week + 1) * HOURS_PER_WEEK {
                // The partitions are an hour apart, so that a time has another offset in each.
                let timestamp_ms = LONG_AGO_MS + (hour + i64::from(partition)) * HOUR_MS;
                let (key, value) = (format!("sensor {partition}"), format!("reading {hour}"));
                let content = format!("{key}\t{value}\t");
                let (key, value) = (Some(key.into()), Some(value.into()));
                let record = Record { timestamp_ms, key, value, headers: Vec::new() };
                producer.send(Some(partition), &record).await.unwrap();
                written.push(Printed { partition, offset: hour, timestamp_ms, content });
            }
        }
        producer.flush().await.unwrap();
        deployment.evict(TOPIC).await;
    }
    written.sort_by_key(|record| record.partition);
    written
}

fn query(directory: &TempDir) -> Command {
    let class_path = [tools::installed("spark").join("*"), tools::installed("jobs/spark")];
    let temporary_files = format!("-Djava.io.tmpdir={}", directory.path().display());
    // Spark refuses a heap below 450 MiB. Its own launcher opens these packages too.
    let for_spark = [
        "-Xmx640m",
        "--add-opens=java.base/java.lang.invoke=ALL-UNNAMED",
        "--add-opens=java.base/java.nio=ALL-UNNAMED",
        "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
        "--add-opens=java.base/sun.util.calendar=ALL-UNNAMED",
        &temporary_files,
    ];
    let options = [tools::SMALL_JVM, &for_spark].concat();
    let mut command = tools::java_on(&class_path, &options, "Between");
    command.current_dir(directory).env("SPARK_LOCAL_IP", "127.0.0.1");
    command
}

#[tokio::test]
async fn a_batch_query_reads_evicted_history_between_two_timestamps() {
    let (deployment, directory) =
        (Deployment::start(Shape::Cluster).await, TempDir::new().unwrap());
    let mut expected = write_history(&deployment).await;

    // The start lies between two records of the first week. The end is the time of a record in the
    // third week, which the query must leave out.
    let times_ms = LONG_AGO_MS + 100 * HOUR_MS + 1..LONG_AGO_MS + 400 * HOUR_MS;
    expected.retain(|record| times_ms.contains(&record.timestamp_ms));
    let mut query = query(&directory);
    query.args([&deployment.bootstrap(), TOPIC]);
    query.args([times_ms.start, times_ms.end].map(|time_ms| time_ms.to_string()));
    let output = Process::run(&mut query, "").await;
    let mut read = Vec::from_iter(output.lines().map(Printed::parse));
    read.sort_by_key(|record| record.partition);
    assert_eq!(read, expected);
    deployment.finish_without_crash();
}
