//! Random kills and partitions under load, for as long as `ESKER_SOAK_TIME` says. The checker finds
//! nothing, and no node's memory, descriptors or disk grow.
//!
//! One node is never killed, since a restart would hide its leaks.

use std::fs;
use std::time::{Duration, Instant};

use esker_tests::{Esker, files_under};
use fastrand::Rng;
use tokio::time::sleep;

use crate::cluster::{Cluster, FOUNDERS, others};
use crate::faults::under_load;
use crate::load::Load;

const TIME_DEFAULT: &str = "20s";
const SURVIVOR: i32 = 3;
const ROUNDS_MIN: usize = 4;
/// Each check reads the whole history from every replica.
const ROUNDS_PER_CHECK: usize = 25;

/// What a node takes, and how much more it may take late in a run than early.
struct Gauge {
    name: &'static str,
    read: fn(&mut Esker) -> u64,
    slack: u64,
}

/// The journal is left out of the disk, since it grows to a fixed size and stays there.
const GAUGES: [Gauge; 3] = [
    Gauge { name: "KiB of memory", read: anonymous_kib, slack: 8 << 10 },
    Gauge { name: "descriptors", read: descriptors, slack: 24 },
    Gauge { name: "KiB of logs", read: logs_kib, slack: 4 << 10 },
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
    files_under(&node.data_directory().join("logs")).iter().map(|it| it.1).sum::<u64>() >> 10
}

async fn strike(cluster: &mut Cluster, load: &Load, rng: &mut Rng) {
    let (id, mortals) = (rng.choice(FOUNDERS).unwrap(), others(SURVIVOR));
    let lasting = sleep(Duration::from_millis(rng.u64(..4000)));
    let mut killed = &mortals[..0];
    match rng.u8(..7) {
        0 | 1 => killed = &mortals[id as usize % 2..][..1],
        2 => killed = &mortals,
        3 => cluster.isolate(id),
        4 | 5 => {
            let other = rng.choice(others(id)).unwrap();
            cluster.tell(format_args!("nothing gets from node {id} to node {other}"));
            cluster.switchboard.cut(id, other);
        }
        _ => {
            cluster.tell(format_args!("node {id} is paused"));
            cluster.node(id).process().pause();
        }
    }
    if !killed.is_empty() {
        cluster.kill(killed);
    }
    lasting.await;
    cluster.switchboard.heal();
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
        let mut series = FOUNDERS.map(|_| GAUGES.map(|_| Vec::new()));
        let (began, mut rounds) = (Instant::now(), 0);
        while began.elapsed() < duration || rounds < ROUNDS_MIN {
            strike(cluster, load, &mut rng).await;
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

        cluster.tell(format_args!("{rounds} faults; the medians of each quarter of the run:"));
        let mut grown = Vec::new();
        for (id, series) in (1..).zip(&series) {
            for (Gauge { name, slack, .. }, samples) in GAUGES.iter().zip(series) {
                let quarters =
                    [0, 1, 2, 3].map(|n| median(&samples[n * rounds / 4..(n + 1) * rounds / 4]));
                let line = format!("node {id}, {name}: {quarters:?}");
                cluster.tell(&line);
                // The first quarter is for warming up.
                grown.extend((quarters[3] > quarters[1] + slack).then_some(line));
            }
        }
        assert!(grown.is_empty(), "these have grown: {grown:#?}");
    })
    .await;
}
