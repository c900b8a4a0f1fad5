//! Whether any cost grows faster than the work: partitions, connections, groups or history.

use esker_client::{OffsetQuery, Offsets};
use futures::{StreamExt, stream};

use super::requests;
use crate::machine;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::Durability::{self, Cached};
use crate::trial::{self, PARTITIONS, Trial, spend};

/// Ten times the work may cost ten times as much, and a fifth more for noise.
const IN_PROPORTION: Target = Target::RatioAtMost(1.2);
const REQUESTS_AT_ONCE: usize = 64;

pub async fn run(plan: &Plan, table: &mut Table) {
    table.note(
        "Costs are for one unit of work. 1× is 100 partitions, 100 connections, 500 groups, or \
         64 MiB in 16 KiB batches. Each turn has a new node."
            .to_owned(),
    );
    for durability in Durability::BOTH {
        for side in plan.turns(2) {
            let mut servers = Servers::start(Product::Esker, 1).await;
            let (partitions, size) = (plan.count([1000, 10][side]), plan.mib(1024));
            let flags = format!("--size {}", size.0);
            let spent = trial::produce(&mut servers, partitions, durability, size, &flags).await;
            let measure = format!("Produce to 1,000 partitions, {durability}, MiB/s");
            let row = table.row(&measure, Target::RatioAtLeast(0.7));
            row.side(side, "10 partitions", spent.report.mib_per_second);
        }
    }
    for side in plan.turns(2) {
        let (times, mut servers) = ([10, 1][side], Servers::start(Product::Esker, 1).await);
        let [memory, request] = partitions(plan, &mut servers, times).await;
        for (measure, cost) in [
            ("10× the partitions: memory for each, KiB", memory),
            ("10× the partitions: CPU for a request, µs", request),
            (
                "10× the connections: CPU for a request, µs",
                connections(plan, &mut servers, times).await,
            ),
            ("10× the groups: CPU for a commit, µs", groups(plan, &mut servers, times).await),
            (
                "10× the history: CPU for a seek by time, µs",
                history(plan, &mut servers, times).await,
            ),
        ] {
            table.row(measure, IN_PROPORTION).side(side, "1×", cost);
        }
    }
}

fn small_requests(plan: &Plan, connections: i32) -> String {
    format!("{} --duration {}s", requests::flags(connections, "100"), plan.seconds(1).as_secs())
}

async fn partitions(plan: &Plan, servers: &mut Servers, times: u32) -> [f64; 2] {
    let (count, before_mib) = (plan.count(100 * times), servers.measure(machine::anonymous_mib)[0]);
    let mut trial = Trial::begin(servers, count, Cached, plan.mib(64)).await;
    let memory_mib = trial.servers.measure(machine::anonymous_mib)[0] - before_mib;
    let spent = trial.produce(&small_requests(plan, 64)).await;
    trial.end().await;
    [memory_mib * 1024.0 / f64::from(count), spent.cpu_us_per_record()]
}

async fn connections(plan: &Plan, servers: &mut Servers, times: u32) -> f64 {
    let flags = small_requests(plan, plan.count(100 * times));
    trial::produce(servers, PARTITIONS, Cached, plan.mib(64), &flags).await.cpu_us_per_record()
}

async fn groups(plan: &Plan, servers: &mut Servers, times: u32) -> f64 {
    let (groups, commits) = (plan.count(500 * times), plan.count(5000));
    let trial = Trial::begin(servers, 1, Cached, plan.mib(1)).await;
    let (topic, last) = (&trial.topic, &Offsets::from([(0, 1)]));
    let committing = stream::iter(0..commits).for_each_concurrent(REQUESTS_AT_ONCE, async |turn| {
        let group = format!("group-{}", turn % groups);
        topic.expect("commit in", topic.client.commit(&group, &topic.name, last).await);
    });
    let spent = spend(trial.servers, committing).await;
    let committed = topic.expect("read a commit in", topic.client.committed("group-0").await);
    assert_eq!(&committed[&topic.name], last);
    spent.cpu_seconds * 1e6 / f64::from(commits)
}

async fn history(plan: &Plan, servers: &mut Servers, times: u32) -> f64 {
    let (size, seeks) = (plan.mib(64), plan.count(5000));
    let mut trial = Trial::begin(servers, 1, Cached, size * times).await;
    let mut starts = Vec::new();
    for _ in 0..times {
        let start = trial.topic.offsets(OffsetQuery::Latest).await;
        starts.push((start, machine::now_ms()));
        trial.produce(&format!("--size {} --batch-size 16KiB", size.0)).await;
    }
    let (topic, seeking) = (&trial.topic, starts.iter().cycle().take(seeks as usize));
    let seeking = stream::iter(seeking).for_each(async |&(start, time_ms)| {
        assert_eq!(topic.offsets(OffsetQuery::Time(time_ms)).await, start);
    });
    let spent = spend(trial.servers, seeking).await;
    trial.end().await;
    spent.cpu_seconds * 1e6 / f64::from(seeks)
}
