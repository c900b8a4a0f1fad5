//! A node with many times more files than it may have descriptors.

use std::fs;
use std::time::{Duration, Instant};

use esker_tests::{Esker, eventually, files_under};
use tokio::time::sleep;

use crate::acked_records::AckedRecords;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{Topic, UNTIERED};

const DESCRIPTORS_MAX: u64 = 1024;
/// With its active segment, each partition has one more.
const SEALED_SEGMENTS: usize = 3;
/// A checkpoint follows the last write after 5 seconds, and a file closes within 10 of its last use.
const REST: Duration = Duration::from_secs(18);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub async fn run(plan: &Plan, table: &mut Table) {
    let partitions = plan.count(3000);
    table.note(format!(
        "{partitions} synced partitions get {SEALED_SEGMENTS} sealed segments each, under a limit \
         of {DESCRIPTORS_MAX} descriptors. Every record is read back after the restart. Kafka \
         keeps each segment open, so it has no side."
    ));
    for _ in plan.rounds() {
        let node = Esker::new().descriptor_limit(DESCRIPTORS_MAX).start().await;
        let (logs, mut servers) = (node.data_directory().join("logs"), Servers::from(node));
        let count_files = |extension: &str| {
            files_under(&logs).iter().filter(|(name, _)| name.ends_with(extension)).count()
        };
        let settings = [UNTIERED, "segment.ms=1"];
        let mut topic = Topic::create(&servers, "files", partitions, &settings).await;
        let mut acked = AckedRecords::default();
        for sealed in 1..=SEALED_SEGMENTS {
            acked.write(&topic, &topic.partitions).await;
            eventually("every partition has rolled", async || {
                sleep(POLL_INTERVAL).await;
                count_files(".index") >= sealed * partitions as usize
            })
            .await;
        }
        table.row("Segments", Target::None).esker(count_files(".segment") as f64);

        sleep(REST).await;
        let idle = servers.measure(log_descriptors)[0] / f64::from(partitions);
        table.row("Descriptors for each idle partition", Target::Under(0.02)).esker(idle);
        assert_has_descriptors(&mut servers);

        servers.process(0).kill();
        let began = Instant::now();
        servers.launch(0).await;
        topic.client = servers.client().await;
        acked.write(&topic, &topic.partitions).await;
        table.row("Restart to all served, s", Target::None).esker(began.elapsed().as_secs_f64());
        acked.check(&topic, &topic.partitions).await;
        let mapped = servers.measure(mappings)[0];
        table.row("Mappings once all is read", Target::None).esker(mapped);
        assert_has_descriptors(&mut servers);
    }
}

fn assert_has_descriptors(servers: &mut Servers) {
    let log = servers.process(0).stderr();
    assert!(!log.contains("Too many open files"), "the node has run out of descriptors");
}

/// Those of segments, indexes, state files and durable watermarks.
fn log_descriptors(process: u32) -> f64 {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
    let paths = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
    paths.filter(|path| path.iter().any(|part| part == "logs" || part == "held")).count() as f64
}

fn mappings(process: u32) -> f64 {
    fs::read_to_string(format!("/proc/{process}/maps")).unwrap().lines().count() as f64
}
