//! The cost of monitoring a node.

use std::time::{Duration, Instant};

use esker_tests::{Esker, http};
use tokio::time::sleep;

use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{Durability, Topic};
use crate::trial::{PARTITIONS, Trial};

const SMALL: &str = "--record-size 100 --batch-size 100 --connections 16 --in-flight 1";

async fn scrape(address: &str) {
    assert_eq!(http::get(address, "/metrics").await.expect("it answers").status, 200);
}

pub async fn run(plan: &Plan, table: &mut Table) {
    let (time, partitions) = (plan.seconds(4), plan.count(3000));
    table.note(format!(
        "`{SMALL}`, cached, for {time:?}. The canary and a scrape each come once a second, which is 15 times as often as usual."
    ));
    let watched = Esker::new().flag("--canary-interval", "1s").start().await;
    let (address, mut sides) =
        (watched.http_address(), [watched, Esker::new().start().await].map(Servers::from));
    for side in plan.turns(2) {
        let mut trial =
            Trial::begin(&mut sides[side], PARTITIONS, Durability::Cached, plan.mib(64)).await;
        let scraping = async {
            loop {
                scrape(&address).await;
                sleep(Duration::from_secs(1)).await;
            }
        };
        let flags = format!("{SMALL} --duration {}s", time.as_secs());
        let spent = tokio::select! {
            spent = trial.produce(&flags) => spent,
            _ = scraping, if side == 0 => unreachable!("it does not end"),
        };
        let row =
            table.row("Requests a second, with canary and scrapes", Target::RatioAtLeast(0.98));
        row.side(side, "Without", spent.report.records_per_second);
        trial.end().await;
    }
    drop(sides);

    let node = Esker::new().variable("ESKER_PARTITION_METRICS", "true").start().await;
    let (address, servers) = (node.http_address(), Servers::from(node));
    let topic = Topic::create(&servers, "wide", partitions, &[]).await;
    crate::load::produce(&topic, plan.mib(1024)).await;
    for _ in plan.rounds() {
        let began = Instant::now();
        scrape(&address).await;
        let row = table.row(
            &format!("A scrape with series for each of {partitions} partitions, ms"),
            Target::AtMost(100.0),
        );
        row.esker(began.elapsed().as_secs_f64() * 1000.0);
    }
}
