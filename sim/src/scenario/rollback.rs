//! Disks that go back to an older copy of themselves, after all records have been published.

use esker_api_types::operator::Operation;

use super::Scenario;
use crate::rare::Rare;
use crate::rng;
use crate::trace::reach;

/// For how long clients try to use a cluster whose disks were all rolled back.
const TRIAL_MS: u64 = 8000;

impl Scenario {
    /// The node's peers, or else the bucket, have all that it has forgotten.
    pub(super) fn roll_back_one_node(&mut self) {
        let host = rng::pick(&self.members());
        let node = &mut self.world.nodes[usize::from(host) - 1];
        node.has_bad_disk = true;
        node.roll_back(rng::spread(3000));
        self.await_stable();
        self.examine_logs();
        self.examine_groups();
    }

    /// No restore is possible afterwards, but no published offset may be used again.
    pub(super) fn roll_back_every_node_without_roots(&mut self) {
        while self.world.store.lose_objects(|key| !key.contains("/data/")) {}
        self.roll_back_every_node();
    }

    /// The cluster may refuse to run, or go on from the bucket's end. It must neither acknowledge a
    /// write at an offset that was published, nor delete what was: a restore follows, and looks.
    pub(super) fn roll_back_every_node(&mut self) {
        for node in &mut self.world.nodes {
            node.is_behind_bucket = true;
            node.roll_back(rng::spread(3000));
        }
        let mut clients = Vec::new();
        for mut client in self.tiered_logs() {
            clients.push(self.world.spawn(async move {
                loop {
                    client.produce_once().await;
                    client.back_off().await;
                }
            }));
        }
        let mut operator = self.cluster.client(0);
        clients.push(self.world.spawn(async move {
            loop {
                operator.ask_any(Operation::TierFlush { topic: None }).await;
                operator.ask_any(Operation::TierGc { topic: None, dry_run: false }).await;
                operator.back_off().await;
            }
        }));
        self.world.run_for(TRIAL_MS);
        clients.iter().for_each(|client| client.abort());
        if self.world.nodes.iter().any(|node| node.has_left && !node.is_dismissed) {
            reach(Rare::RollbackRefused);
        }
    }
}
