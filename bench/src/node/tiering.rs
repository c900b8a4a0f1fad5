//! What tiering costs a producer.

use esker_tests::{Esker, Minio};

use super::throughput::{PARTITIONS, Speed};
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic, UNTIERED};
use crate::{load, machine};

pub async fn run(plan: &Plan, table: &mut Table) {
    let size = plan.mib(1024);
    table.note(format!(
        "{size} to {PARTITIONS} partitions, `{CACHED}`. The CPU time runs until all is uploaded, \
         and leaves out MinIO's, though MinIO shares the cores."
    ));
    for side in plan.turns(2) {
        let tiered = side == 0;
        // MinIO is slow to free deleted objects, so each turn has its own.
        let minio = Minio::start().await;
        let mut servers = Servers::from(Esker::new().on(&minio).start().await);
        let settings: &[_] = if tiered { &[CACHED] } else { &[CACHED, UNTIERED] };
        let topic = Topic::create(&servers, "load", PARTITIONS, settings).await;
        machine::level(size * 2_u64);

        let before = servers.cpu_seconds();
        let written = load::produce(&topic, size).await;
        if tiered {
            topic.flush().await;
        }
        let speed = Speed::new(&written, servers.cpu_seconds() - before);
        load::read_back(&topic, written.records).await;

        for (measure, value) in [
            ("Produce while tiering, MiB/s", speed.mib_per_second),
            ("Produce and upload, server CPU s/GiB", speed.cpu_seconds_per_gib),
        ] {
            let row = table.row(measure, Target::None);
            if tiered {
                row.esker(value);
            } else {
                row.against("Tiering off", value);
            }
        }
    }
}
