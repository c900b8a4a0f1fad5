//! A cluster of five nodes or more that loses two of them for a while.

use super::Scenario;
use crate::clients::retry;
use crate::faults::Fault;
use crate::rare::Rare;
use crate::rng;
use crate::topic::Topic;
use crate::trace::{note, reach};

impl Scenario {
    /// Groups must commit and topics must change, whichever two nodes are down.
    pub(super) fn take_two_nodes_down(&mut self) {
        let (plan, members) = (self.world.plan.clone(), self.members());
        // A replica with damage that is yet to be found would be a third loss.
        let damages = |it: &Fault| Fault::DESTROYS.contains(it) || *it == Fault::FailedSync;
        if members.len() < 5 || plan.faults.iter().any(damages) {
            return;
        }
        for host in rng::shuffled(members).into_iter().take(2) {
            note!("FAULT node {host} is killed, and stays down");
            self.world.nodes[usize::from(host) - 1].kill(2 * plan.wait_limit_ms);
        }
        let topic = Topic { replicas: -1, partitions: 1, ..plan.topic("two-down".to_owned()) };
        let mut operator = self.cluster.client(0);
        let consumers = Vec::from_iter((0..plan.groups).map(|_| self.cluster.client(0)));
        self.world.finish("the catalog and the groups serve without two nodes", async move {
            retry!(operator.create_topic(&topic));
            for (group, mut consumer) in consumers.into_iter().enumerate() {
                retry!(consumer.committed(group));
                retry!(consumer.commit(group));
            }
        });
        reach(Rare::TwoNodesDown);
        self.world.heal();
        self.await_stable();
    }
}
