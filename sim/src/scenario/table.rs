//! The last checks of the compacted topic.

use super::Scenario;
use crate::clients::retry;
use crate::faults::Fault;
use crate::rare::Rare;
use crate::rng;
use crate::trace::{note, reach};

/// A local retention that outlasts any run.
const LONG_MS: u64 = 1 << 30;

impl Scenario {
    pub(super) fn examine_table(&mut self) {
        self.scan_table("the table has been read");
        let plan = &self.world.plan;
        let stays_local = plan.table().is_some_and(|it| it.local_retention_ms >= LONG_MS);
        // By a clock that is years off, the records are older than their local retention.
        let has_true_time = !plan.faults.contains(&Fault::WrongClock);
        if plan.has_store && stays_local && has_true_time && plan.disk_limit_bytes.is_none() {
            self.examine_table_without_store();
        }
    }

    /// Another replica may lead by the time of the read, and then gets its copies from a peer.
    fn examine_table_without_store(&mut self) {
        let mut client = self.cluster.client(0);
        self.world
            .finish("the table is on the disk", async move { retry!(client.is_table_local()) });
        self.take_store_down();
        let hosts = self.members();
        let killed = if rng::chance(50) { vec![rng::pick(&hosts)] } else { hosts };
        note!("FAULT the store is down, and the nodes {killed:?} are killed");
        for host in killed {
            self.world.nodes[usize::from(host) - 1].kill(rng::spread(3000));
        }
        self.scan_table("the table has been read without the store");
        reach(Rare::TableReadWithoutStore);
        self.bring_store_back();
        self.await_stable();
    }

    fn scan_table(&mut self, goal: &str) {
        let mut client = self.cluster.client(0);
        self.world.finish(goal, async move { client.scan_table().await });
    }
}
