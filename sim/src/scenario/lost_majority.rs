//! A partition that loses the majority of its replicas for good, and is restarted.

use super::Scenario;
use super::restore::TRAILING_MS_MAX;
use crate::clients::retry;
use crate::rng;
use crate::timeline::Host;
use crate::trace::note;

impl Scenario {
    /// The partition is first moved to two new nodes, so that no other partition is lost with their
    /// disks. It keeps a third replica, or else the bucket has all of it. With those nodes the catalog
    /// and the shards have five voters, and must outlast the loss.
    pub(super) fn lose_majority(&mut self) {
        let (first, survivor) = (self.world.nodes.len() as Host + 1, rng::pick(&self.members()));
        let mut client = self.cluster.client(0);
        let replicas = match client.log().topic.is_tiered && rng::chance(50) {
            true => vec![first],
            false => vec![first, first + 1, survivor],
        };
        let seeds = self.cluster.bootstrap.clone();
        [first, first + 1].into_iter().for_each(|host| _ = self.world.add_node(host, &seeds));
        self.await_stable();
        let has_survivor = replicas.len() > 1;
        let mut client = self.world.finish("the partition has moved", async move {
            retry!(client.move_to(&replicas));
            retry!(client.produce_once());
            client.scan_replicas().await;
            client
        });
        if !has_survivor {
            self.world.run_for(TRAILING_MS_MAX);
        }
        note!("FAULT the nodes from {first} on lose their disks");
        for node in &mut self.world.nodes[usize::from(first) - 1..] {
            node.replace_disk(rng::spread(3000));
        }
        client.log().known.epoch += 1;
        self.world.finish("the partition has been restarted", async move {
            retry!(client.restart_partition());
        });
        self.await_stable();
        self.examine_logs();
    }
}
