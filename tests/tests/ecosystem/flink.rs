//! A Flink job copies a topic through its exactly-once sink, while the job and a node both fail.

use std::process::Command;

use esker_client::{Client, Producer, Record};
use esker_tests::{Process, eventually, tools};
use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::log::create_topic;
use crate::read::read_topic;
use crate::wait::{expect, until};

const INPUT: &str = "input";
const OUTPUT: &str = "output";
/// The value on which the job stalls once, and then fails when its stdin closes.
const CRASH: &str = "crash";

fn start_job(cluster: &Cluster, directory: &TempDir) -> Process {
    let class_path = [tools::installed("flink").join("*"), tools::installed("jobs/flink")];
    let temporary_files = format!("-Djava.io.tmpdir={}", directory.path().display());
    let options = [tools::SMALL_JVM, &[&temporary_files]].concat();
    let mut command = tools::java_on(&class_path, &options, "Copy");
    Process::spawn(command.args([&cluster.addresses.join(","), INPUT, OUTPUT]))
}

/// The input topic, and the values that have been written to it.
struct Input {
    producer: Producer,
    values: Vec<String>,
}

impl Input {
    async fn write(&mut self, values: impl IntoIterator<Item = String>) {
        let timestamp_ms = jiff::Timestamp::now().as_millisecond();
        for value in values {
            self.values.push(value.clone());
            let record = Record { timestamp_ms, value: Some(value.into()), ..Record::default() };
            self.producer.send(Some(0), &record).await.unwrap();
        }
        self.producer.flush().await.unwrap();
    }

    async fn write_numbers(&mut self) {
        let first = self.values.len();
        self.write((first..first + 100).map(|number| number.to_string())).await;
    }

    /// Waits until every value is committed to the output, and checks that none is there twice.
    async fn await_copied(&self, client: &Client, job: &mut Process) {
        let mut expected = self.values.clone();
        expected.sort();
        let copied = until("every value is copied", async || {
            job.assert_running();
            let stored = read_topic(client, OUTPUT).await.into_iter();
            let mut values = Vec::from_iter(stored.map(|each| each.record.value.unwrap()));
            values.sort();
            expect(values, |values| values.len() >= expected.len())
        });
        assert_eq!(copied.await, expected);
    }
}

/// How often the output holds [`CRASH`], in any transaction, even an open or an aborted one.
async fn crash_values_written(cluster: &Cluster) -> usize {
    let mut kcat = Command::new("kcat");
    kcat.args(["-C", "-e", "-q", "-X", "isolation.level=read_uncommitted", "-t", OUTPUT]);
    let values = Process::run(kcat.args(["-b", &cluster.addresses.join(",")]), "").await;
    values.lines().filter(|value| *value == CRASH).count()
}

#[tokio::test]
async fn the_exactly_once_sink_repeats_nothing_after_a_failure() {
    let (mut cluster, directory) = (Cluster::start().await, TempDir::new().unwrap());
    let client = cluster.client(1).await;
    create_topic(&client, INPUT, 1, &[]).await;
    create_topic(&client, OUTPUT, 3, &[]).await;
    let producer = Producer::new(&client, INPUT).await.unwrap();
    let mut input = Input { producer, values: Vec::new() };
    input.write_numbers().await;

    // The sink asks for a transaction timeout of an hour. Kafka's default refuses that too.
    let mut job = start_job(&cluster, &directory);
    eventually("the sink's timeout is refused", async || {
        job.assert_running();
        job.stderr().contains("The transaction timeout is larger than the maximum")
    })
    .await;
    cluster.run(&["cluster", "set", "transaction.max.timeout.ms=3600000"]).await;
    input.await_copied(&client, &mut job).await;

    input.write_numbers().await;
    input.write([CRASH.to_owned()]).await;
    eventually("a transaction is open", async || crash_values_written(&cluster).await > 0).await;
    cluster.kill(&[1]);
    job.finish_input("");
    input.write_numbers().await;
    input.await_copied(&client, &mut job).await;

    cluster.restart(&[1]).await;
    input.write_numbers().await;
    input.await_copied(&client, &mut job).await;
    assert!(crash_values_written(&cluster).await > 1, "the job wrote nothing again");
    cluster.finish();
}
