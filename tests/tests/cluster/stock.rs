//! The part of the load that comes from stock (unmodified) Kafka clients. Each process is started
//! once, so it has to follow every failover by itself.
//!
//! Java produces, franz-go reads, and librdkafka consumes in a group, which a second member keeps
//! joining and leaving.

use std::cell::RefCell;

use esker_tests::{Process, tools};
use futures::future::join_all;
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::checker::{History, Record};
use crate::load::{PARTITIONS, ROUND_INTERVAL, TOPIC, commits};
use crate::program::{Printed, Program};
use crate::rotating_client::RotatingClient;
use crate::wait::{expect, until};

pub const GROUP: &str = "workers";
const REBALANCES: &str = "the count of rebalances";
/// The tool turns retries off, and a paused node would otherwise block the tool for half a minute.
const PRODUCER_SETTINGS: &str = "enable.idempotence=true
retries=2147483647
request.timeout.ms=3000";

/// The names of the counters that increase for as long as the stock clients are served.
pub fn progress_counters() -> Vec<String> {
    let of_partitions = PARTITIONS.into_iter().flat_map(|partition| {
        [produced_counter(partition), read_counter(partition), commit_counter(partition)]
    });
    of_partitions.chain([REBALANCES.to_owned()]).collect()
}

pub async fn run(addresses: &[String], history: &RefCell<History>) {
    let bootstrap = &addresses.join(",");
    tokio::join!(
        produce(bootstrap, history),
        join_all(PARTITIONS.map(|partition| follow(bootstrap, partition, history))),
        each_line(member(Program::ConfluentKafka, bootstrap), |_| ()),
        join_and_leave_repeatedly(bootstrap, history),
        watch_commits(addresses, history),
    );
}

/// Kafka's own test tool, because it reports the offset of each record when the record is
/// acknowledged.
async fn produce(bootstrap: &str, history: &RefCell<History>) {
    let settings = NamedTempFile::new().unwrap();
    std::fs::write(&settings, PRODUCER_SETTINGS).unwrap();
    let mut command = tools::java(tools::SMALL_JVM, "org.apache.kafka.tools.VerifiableProducer");
    command.args(["--bootstrap-server", bootstrap, "--topic", TOPIC, "--throughput", "20"]);
    command.args(["--value-prefix", "1", "--repeating-keys", "8", "--command-config"]);
    each_line(Process::spawn(command.arg(settings.path())), |line| {
        assert!(!line.contains("producer_send_error"), "Java's producer failed: {line}");
        if line.contains("producer_send_success") {
            let (record, mut history) = (Record::from_json(line), history.borrow_mut());
            // A batch that is stored and sent again can be acknowledged after the next one. The
            // order that counts is the log's, which is checked from the values.
            let name = produced_counter(record.partition);
            let highest = history.latest(&name).unwrap_or(0).max(record.offset);
            history.observe_counter(&name, highest);
            history.observe("Java's producer", record);
        }
    })
    .await;
}

async fn follow(bootstrap: &str, partition: i32, history: &RefCell<History>) {
    // A seek in an empty partition goes to the end, wherever that is by then.
    until("Java's producer has begun", async || {
        expect(history.borrow().latest(&produced_counter(partition)), Option::is_some)
    })
    .await;
    let arguments = [TOPIC, &partition.to_string(), "0", &i32::MAX.to_string()];
    let mut expected_offset = 0;
    each_line(
        Process::spawn(&mut Program::FranzGo.command("seek", bootstrap, &arguments)),
        |line| {
            let Printed { offset, content, .. } = Printed::parse(line);
            assert_eq!(
                offset, expected_offset,
                "franz-go skipped or repeated records of partition {partition}"
            );
            expected_offset += 1;
            let value = content.split('\t').nth(1).unwrap().to_owned();
            let mut history = history.borrow_mut();
            history.observe_counter(&read_counter(partition), offset);
            history.observe("franz-go", Record { partition, offset, value });
        },
    )
    .await;
}

fn member(program: Program, bootstrap: &str) -> Process {
    Process::spawn(&mut program.command("member", bootstrap, &[TOPIC, GROUP, "eager"]))
}

/// Each rebalance also makes the steady member commit.
async fn join_and_leave_repeatedly(bootstrap: &str, history: &RefCell<History>) {
    for count in 1.. {
        let mut new_member = member(Program::FranzGo, bootstrap);
        until("a new member gets its assignment", async || {
            new_member.assert_running();
            expect(new_member.stdout(), |output| output.contains("assigned"))
        })
        .await;
        history.borrow_mut().observe_counter(REBALANCES, count);
        new_member.finish_input("");
        assert!(new_member.wait().await.success(), "a member could not leave");
        sleep(8 * ROUND_INTERVAL).await;
    }
}

async fn watch_commits(addresses: &[String], history: &RefCell<History>) {
    let rotating_client = RotatingClient::new(addresses);
    loop {
        let found = rotating_client
            .retry("the commits are read", async |client| commits(client, GROUP).await)
            .await;
        for (partition, offset) in PARTITIONS.into_iter().zip(found) {
            history.borrow_mut().observe_counter(&commit_counter(partition), offset);
        }
        sleep(2 * ROUND_INTERVAL).await;
    }
}

/// Passes each line that a process prints to `on_line`, forever. The test fails if the process
/// ends.
async fn each_line(mut process: Process, mut on_line: impl FnMut(&str)) {
    let mut taken_bytes = 0;
    loop {
        let output = process.stdout();
        let whole_bytes = output.rfind('\n').map_or(0, |last| last + 1);
        output[taken_bytes..whole_bytes].lines().for_each(&mut on_line);
        taken_bytes = whole_bytes;
        process.assert_running();
        sleep(2 * ROUND_INTERVAL).await;
    }
}

fn produced_counter(partition: i32) -> String {
    format!("the highest offset that Java wrote in partition {partition}")
}

fn read_counter(partition: i32) -> String {
    format!("the offset that franz-go last read in partition {partition}")
}

fn commit_counter(partition: i32) -> String {
    format!("the commit of group {GROUP} in partition {partition}")
}
