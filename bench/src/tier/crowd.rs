//! A hundred consumers replaying at once: all in one partition, and then each in its own.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use super::far_store::{FarStore, chill, history};
use crate::load::Load;
use crate::machine::{self, mib};
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};

const CONSUMERS: i32 = 100;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

pub async fn run(plan: &Plan, table: &mut Table) {
    let (cache, together, apart) = (plan.mib(256), plan.mib(288), plan.mib(1000));
    table.note(format!(
        "`--read-cache` is {cache}. {CONSUMERS} consumers each read the same {together}, or share \
         out {apart} in {CONSUMERS} partitions. The node restarts before each round, and memory is \
         the rise from then to the peak, mapped files aside."
    ));
    let store = FarStore::start().await;
    let node = store.node().flag("--read-cache", &format!("{}MiB", mib(cache.0)));
    let mut servers = Servers::from(node.start().await);
    let cases = [
        ("One partition", history(&servers, "together", 1, together).await),
        ("A partition each", history(&servers, "apart", CONSUMERS, apart).await),
    ];
    store.recede(table);

    for (case, (topic, written)) in &cases {
        let readers = topic.partitions.len() as u64;
        let groups = CONSUMERS as u64 / readers;
        for _ in plan.rounds() {
            chill(&mut servers, topic).await;
            store.proxy.clear();
            let mut memory = || servers.measure(machine::anonymous_mib)[0];
            let (idle, mut peak) = (memory(), 0.0_f64);
            let flags = format!("--groups {groups} --readers {readers}");
            let mut reading = pin!(Load::start("consume", topic, &flags).finish());
            let read = loop {
                peak = peak.max(memory());
                if let Ok(read) = tokio::time::timeout(SAMPLE_INTERVAL, &mut reading).await {
                    break read;
                }
            };
            assert!(read.records >= written.records * groups, "too little was read: {read:?}");

            let requests = store.fragment_reads();
            let ranges: BTreeSet<_> = requests.iter().map(|it| (&it.path, &it.range)).collect();
            table
                .row(&format!("{case}: memory, MiB"), Target::RatioAtMost(1.0))
                .esker(peak - idle)
                .against("The budget", mib(cache.0));
            table
                .row(&format!("{case}: fetches of each range"), Target::AtMost(1.1))
                .esker(requests.len() as f64 / ranges.len() as f64);
            table.row(&format!("{case}: served, MiB/s"), Target::None).esker(read.mib_per_second);
        }
    }
}
