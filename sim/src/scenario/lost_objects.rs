//! Objects that vanish from the bucket of a cluster that has nothing new to publish.

use esker_api_types::operator::Operation;

use super::Scenario;
use crate::clients::retry;
use crate::timeline::now;

impl Scenario {
    /// The cluster must publish them again by itself, and those that vanished earlier too.
    pub(super) fn lose_objects_while_idle(&mut self) {
        self.world.store.lose_objects(|key| !key.contains("/data/"));
        // Unless limits are shrunk, an idle partition looks for its root too seldom to wait for.
        if !self.world.plan.shrinks_limits {
            for host in self.members() {
                let mut client = self.cluster.client(0);
                self.world.finish("a node has flushed", async move {
                    retry!(client.ask(host, Operation::TierFlush { topic: None }))
                });
            }
        }
        let deadline = now() + self.world.plan.wait_limit_ms;
        loop {
            let Some(folder) = self.world.store.audit.lock().still_lost() else { return };
            assert!(now() < deadline, "{folder} has not been published again");
            self.world.run_for(500);
        }
    }
}
