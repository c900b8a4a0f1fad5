//! The last checks of the compacted topic.

use super::Scenario;
use crate::clients::retry;
use crate::rare::Rare;
use crate::rng;
use crate::trace::{note, reach};
use crate::world::store::StoreBehaviour;

/// A local retention that outlasts any run.
const LONG_MS: u64 = 1 << 30;

impl Scenario {
    pub(super) fn examine_table(&mut self) {
        self.scan_table("the table has been read");
        let plan = &self.world.plan;
        let stays_local = plan.table().is_some_and(|it| it.local_retention_ms >= LONG_MS);
        if plan.has_store && stays_local && plan.disk_limit_bytes.is_none() {
            self.examine_table_without_store();
        }
    }

    /// Another replica may lead by the time of the read, and then gets its copies from a peer.
    fn examine_table_without_store(&mut self) {
        let mut client = self.cluster.client(0);
        self.world
            .finish("the table is on the disk", async move { retry!(client.is_table_local()) });
        let (hosts, behaviour) = (self.members(), &[StoreBehaviour::Refused][..]);
        let killed = rng::pick(&hosts);
        note!("FAULT the store is down, and node {killed} is killed");
        let outages = hosts.into_iter().map(|host| (host, (u64::MAX, behaviour)));
        self.world.store.active_faults.lock().extend(outages);
        self.world.nodes[usize::from(killed) - 1].kill(rng::spread(1000));
        self.scan_table("the table has been read without the store");
        reach(Rare::TableReadWithoutStore);
        self.world.heal_store();
        self.await_stable();
    }

    fn scan_table(&mut self, goal: &str) {
        let mut client = self.cluster.client(0);
        self.world.finish(goal, async move { client.scan_table().await });
    }
}
