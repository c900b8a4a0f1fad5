//! The loss of the whole cluster, and its restore.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use esker_host::disk::{Disk, MemoryDisk};

use super::{RESTORED_NODE, Scenario};
use crate::checker::transactions;
use crate::clients::{Cluster, retry};
use crate::faults::Fault;
use crate::plan::{Restore, Rollback};
use crate::rng;

/// The bucket may trail the cluster by this much.
pub const TRAILING_MS_MAX: u64 = 10_000;
/// That holds only once the requests that an outage has left hanging have timed out.
const HUNG_REQUEST_MS_MAX: u64 = 40_000;

impl Scenario {
    /// No flush comes before it, and still no record of a tiered topic may be lost.
    pub(super) fn restore_after_pause(&mut self) {
        if self.world.plan.faults.contains(&Fault::StoreOutage) || self.world.plan.has_table {
            self.world.run_for(HUNG_REQUEST_MS_MAX);
            self.examine_logs();
        }
        self.world.run_for(TRAILING_MS_MAX);
        for client in self.tiered_logs() {
            let mut log = client.log();
            log.flushed = log.known.end;
        }
        self.lose_nodes();
        self.restore();
    }

    /// No acknowledged record of any topic may be lost. With three replicas, one disk can be missing.
    /// No committed transaction may be lost either, if the restore can tell that it has every write.
    pub(super) fn restore_from_disks(&mut self) {
        let mut disks = rng::shuffled(self.lose_nodes());
        let plan = &self.world.plan;
        let mut is_complete = !plan.has_write_caching;
        if plan.nodes >= 3 && plan.topics.iter().all(|it| it.replicas == -1 || it.replicas >= 3) {
            let logs =
                |disk: &Arc<MemoryDisk>| disk.list(Path::new("/data/logs")).unwrap_or_default();
            let missing = disks.pop().as_ref().map(logs).unwrap_or_default();
            // A voter that was down may never have made its log, and then proves nothing.
            let left = Vec::from_iter(disks.iter().flat_map(logs));
            is_complete &=
                missing.iter().all(|log| left.iter().filter(|it| *it == log).count() >= 2);
        }
        self.cluster.history.lock().transactions.has_complete_disks = is_complete;
        self.restore_with(disks);
    }

    /// Returns their disks.
    fn lose_nodes(&mut self) -> Vec<Arc<MemoryDisk>> {
        let keeps_page_cache = self.world.plan.has_write_caching || rng::chance(50);
        let disks = self.world.nodes.iter_mut().map(|node| {
            if keeps_page_cache {
                node.kill(0)
            } else {
                node.cut_power(0)
            }
            node.has_left = true;
            node.disk.clone()
        });
        disks.collect()
    }

    /// Checks that the restored cluster continues from a prefix of each log, and that the old
    /// cluster stops.
    pub(super) fn restore(&mut self) {
        self.restore_with(Vec::new());
    }

    fn restore_with(&mut self, surviving: Vec<Arc<MemoryDisk>>) {
        self.world.nodes.iter_mut().for_each(|node| node.is_dismissed = true);
        self.world.add_node(RESTORED_NODE, &[]).restore_from(&surviving);
        self.world.run_until("the restored cluster is ready", |world| {
            world.nodes.last().is_some_and(|it| it.is_ready())
        });
        let mut history = self.cluster.history.lock().clone();
        history.topics.clear();
        if !surviving.is_empty() {
            history.logs.iter_mut().for_each(|log| log.flushed = log.known.end);
        }
        let plan = self.world.plan.clone();
        let restored = Arc::new(Cluster {
            plan,
            bootstrap: vec![RESTORED_NODE],
            history: history.into(),
            is_closing: false.into(),
        });
        let old = std::mem::replace(&mut self.cluster, restored);

        let mut client = self.cluster.client(0);
        let topics = self.world.finish("the restored cluster lists its topics", async move {
            retry!(client.topics())
        });
        self.cluster.history.lock().logs.retain(|log| {
            let is_there = topics.contains_key(&log.topic.name);
            assert!(
                is_there || log.flushed == 0,
                "{} was flushed, and is not restored",
                log.name()
            );
            is_there
        });
        let examinations =
            self.logs().map(|log| self.cluster.client(log)).map(async |mut client| {
                let old = client.log().restore();
                client.scan().await;
                client.log().fork(old);
                retry!(client.producer_id());
            });
        self.world.finish(
            "the restored cluster's logs have been read",
            futures::future::join_all(examinations),
        );

        old.is_closing.store(true, Relaxed);
        self.world.heal();
        self.world.heal_store();
        self.world.run_until("the old cluster has stopped", |world| {
            world.nodes.iter().all(|it| it.host == RESTORED_NODE || !it.is_ready())
        });
        self.examine_logs();
        self.examine_settings();
        if topics.contains_key(transactions::TOPIC) {
            self.cluster.history.lock().transactions.restored = Some(BTreeSet::new());
            self.examine_transactions();
        }
        if self.world.plan.restore != Restore::UnderFire
            && self.world.plan.rollback == Rollback::Never
        {
            self.examine_undo();
        }
    }
}
