//! What a consumer of many quiet partitions sends and receives.

use std::time::Duration;

use esker_tests::{Process, eventually, tools};

use super::tools::JVM_OPTIONS;
use crate::acked_records::AckedRecords;
use crate::load::Load;
use crate::machine::{self, mib};
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{Durability, Topic};
use crate::trial::spend;

/// Several topics, because Kafka takes longer to make one of this size than a request may last.
const PARTITIONS_PER_TOPIC: i32 = 100;
const FLAGS: &str = "--rate 50 --record-size 100 --batch-size 0 --connections 1";
const CONSUMER: &str = "--include quiet-.* --from-beginning --formatter-property print.value=false \
    --formatter-property print.offset=true --command-property enable.auto.commit=false";
/// The consumer's reads of files count as bytes moved. Without this option, the JVM reads its
/// cgroup's memory statistics up to 50 times a second while it compiles, which can be more than all
/// that the consumer receives.
const NO_CGROUP_READS: &str = "-XX:-UseContainerSupport";
/// After printing the first records, the consumer sends a fetch that names every partition. Without
/// a pause, chance would decide whether the first round includes that request.
const SETTLING_TIME: Duration = Duration::from_secs(2);

pub async fn run(plan: &Plan, table: &mut Table) {
    let (count, duration) = (plan.count(30), plan.seconds(10));
    let partitions = (count * PARTITIONS_PER_TOPIC) as usize;
    table.note(format!(
        "Kafka's console consumer reads {partitions} partitions, while `{FLAGS}` writes to \
         {PARTITIONS_PER_TOPIC} of them for {duration:?}. It commits no offsets."
    ));
    for product in plan.products() {
        let mut servers = Servers::start(product, 1).await;
        let (mut topics, settings) = (Vec::new(), Durability::Cached.settings(product));
        for number in 0..count {
            let name = format!("quiet-{number}");
            let topic = Topic::create(&servers, &name, PARTITIONS_PER_TOPIC, settings).await;
            topics.push((AckedRecords::open(&topic).await, topic));
        }
        let options = [&JVM_OPTIONS[..], &[NO_CGROUP_READS][..]].concat();
        let mut java = tools::java(&options, "org.apache.kafka.tools.consumer.ConsoleConsumer");
        java.args(["--bootstrap-server", &servers.bootstrap()]).args(CONSUMER.split_whitespace());
        let consumer = Process::spawn(&mut java);
        let await_records = async |count| {
            let has_read = async || consumer.stdout().lines().count() == count;
            eventually("the consumer has read every record", has_read).await;
        };
        let network_bytes = || machine::io_bytes(consumer.id()) - consumer.stdout().len() as u64;
        let mut written = partitions;
        await_records(written).await;
        tokio::time::sleep(SETTLING_TIME).await;
        for _ in plan.rounds() {
            let before_bytes = network_bytes();
            let load = Load::produce_for(&topics[0].1, duration, FLAGS).finish();
            let spent = spend(&mut servers, load).await;
            // `esker bench` first writes one record to each partition.
            written += spent.report.flawless().records as usize + PARTITIONS_PER_TOPIC as usize;
            await_records(written).await;
            table
                .row("A consumer of many quiet partitions, MiB moved", Target::RatioAtMost(1.0))
                .record(product, mib(network_bytes() - before_bytes));
            table.row("Its server CPU, s", Target::None).record(product, spent.cpu_seconds);
        }
        for (acked, topic) in &topics {
            acked.check(topic, &topic.partitions).await;
        }
    }
}
