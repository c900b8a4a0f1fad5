//! What a request costs on a node with two threads, against one with one.

use esker_tests::Esker;

use super::requests;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Durability::Cached;
use crate::trial;

pub async fn run(plan: &Plan, table: &mut Table) {
    let flags = format!("{} --duration {}s", requests::flags(64, "100"), plan.count(2));
    table.note(format!("`{flags}`, cached, with `--threads 2` against `--threads 1`."));
    let mut sides = Vec::new();
    for threads in ["2", "1"] {
        sides.push(Servers::from(Esker::new().flag("--threads", threads).start().await));
    }
    for (work, partitions) in [("64 partitions", 64), ("1 partition", 1)] {
        for side in plan.turns(sides.len()) {
            let spent =
                trial::produce(&mut sides[side], partitions, Cached, plan.mib(64), &flags).await;
            let cost = table
                .row(&format!("Two threads, {work}, CPU µs a request"), Target::RatioAtMost(1.1));
            cost.side(side, "One", spent.cpu_us_per_record());
            let speed = table.row(&format!("Two threads, {work}, requests a second"), Target::None);
            speed.side(side, "One", spent.report.records_per_second);
        }
    }
}
