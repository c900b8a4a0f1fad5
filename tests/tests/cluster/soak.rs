//! Random kills and partitions under load, for as long as `ESKER_SOAK_TIME` says. The checker finds
//! no violation, and no node's memory, descriptors or disk grow.
//!
//! One node is never killed, since a restart would hide its leaks.

use std::fs;
use std::time::{Duration, Instant};

use esker_tests::{Esker, files_under};
use fastrand::Rng;
use tokio::time::sleep;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::faults::under_load;
use crate::load::Load;

const TIME_DEFAULT: &str = "20s";
const SURVIVOR: i32 = 3;
const ROUNDS_MIN: usize = 4;
/// Each check reads the whole history from every replica.
const ROUNDS_PER_CHECK: usize = 25;

/// A resource that a node uses, and how much more of it the node may use late in a run than early.
struct Gauge {
    name: &'static str,
    read: fn(&mut Esker) -> u64,
    growth_max: u64,
}

/// Disk usage leaves out the journal, since it grows to a fixed size and stays there.
const GAUGES: [Gauge; 3] = [
    Gauge { name: "KiB of memory", read: anonymous_kib, growth_max: 8 << 10 },
    Gauge { name: "descriptors", read: descriptors, growth_max: 24 },
    Gauge { name: "KiB of logs", read: logs_kib, growth_max: 4 << 10 },
];

fn anonymous_kib(node: &mut Esker) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", node.process().id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn descriptors(node: &mut Esker) -> u64 {
    fs::read_dir(format!("/proc/{}/fd", node.process().id())).unwrap().count() as u64
}

fn logs_kib(node: &mut Esker) -> u64 {
    files_under(&node.data_directory().join("logs")).iter().map(|file| file.1).sum::<u64>() >> 10
}

async fn inject_random_fault(cluster: &mut Cluster, load: &Load, rng: &mut Rng) {
    let (id, killable) = (rng.choice(INITIAL_NODES).unwrap(), others(SURVIVOR));
    let fault_duration = sleep(Duration::from_millis(rng.u64(..4000)));
    let mut killed = &killable[..0];
    match rng.u8(..7) {
        0 | 1 => killed = &killable[id as usize % 2..][..1],
        2 => killed = &killable,
        3 => cluster.isolate(id),
        4 | 5 => {
            let other = rng.choice(others(id)).unwrap();
            cluster.log_step(format_args!("nothing gets from node {id} to node {other}"));
            cluster.peer_proxy.cut(id, other);
        }
        _ => {
            cluster.log_step(format_args!("node {id} is paused"));
            cluster.node(id).process().pause();
        }
    }
    if !killed.is_empty() {
        cluster.kill(killed);
    }
    fault_duration.await;
    cluster.peer_proxy.heal();
    cluster.spawn(killed);
    cluster.node(id).process().resume();
    cluster.await_ready(killed).await;
    cluster.await_health().await;
    load.await_service().await;
}

fn median(samples: &[u64]) -> u64 {
    *samples.to_vec().select_nth_unstable(samples.len() / 2).1
}

#[tokio::test]
async fn nothing_is_lost_and_nothing_grows() {
    let setting = |name, default: &str| std::env::var(name).unwrap_or(default.to_owned());
    let duration = humantime::parse_duration(&setting("ESKER_SOAK_TIME", TIME_DEFAULT)).unwrap();
    let mut rng = Rng::with_seed(setting("ESKER_SOAK_SEED", "1").parse().unwrap());
    under_load(async |cluster, load| {
        let mut series = INITIAL_NODES.map(|_| GAUGES.map(|_| Vec::new()));
        let (began, mut rounds) = (Instant::now(), 0);
        while began.elapsed() < duration || rounds < ROUNDS_MIN {
            inject_random_fault(cluster, load, &mut rng).await;
            for (id, series) in (1..).zip(&mut series) {
                let gauges = GAUGES.iter().zip(series);
                gauges.for_each(|(gauge, samples)| samples.push((gauge.read)(cluster.node(id))));
            }
            rounds += 1;
            if rounds % ROUNDS_PER_CHECK == 0 {
                load.check(cluster).await;
            }
        }
        load.check(cluster).await;

        cluster.log_step(format_args!("{rounds} faults; the medians of each quarter of the run:"));
        let mut grown = Vec::new();
        for (id, series) in (1..).zip(&series) {
            for (Gauge { name, growth_max, .. }, samples) in GAUGES.iter().zip(series) {
                let quarters =
                    [0, 1, 2, 3].map(|n| median(&samples[n * rounds / 4..(n + 1) * rounds / 4]));
                let line = format!("node {id}, {name}: {quarters:?}");
                cluster.log_step(&line);
                // The first quarter is for warming up.
                grown.extend((quarters[3] > quarters[1] + growth_max).then_some(line));
            }
        }
        assert!(grown.is_empty(), "resource usage has grown: {grown:#?}");
    })
    .await;
}
