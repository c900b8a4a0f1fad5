//! What happens in every run: a cluster forms, works under faults, is healed, and is examined.

mod lost_majority;
mod lost_objects;
mod members;
mod mistaken_restore;
mod restore;
mod rollback;
mod table;
mod two_nodes_down;
mod undo;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use esker_api_types::operator::Operation;
use tokio::task::JoinHandle;

use crate::checker::{Audit, History, Log, PartAudit, transactions};
use crate::clients::{Client, Cluster, WRITERS, retry};
use crate::faults::Fault;
use crate::nemesis::Nemesis;
use crate::plan::{Plan, Restore, Rollback};
use crate::rare::Rare;
use crate::rng;
use crate::timeline::{Host, now};
use crate::topic::Topic;
use crate::trace::{note, reach};
use crate::world::store::StoreBehaviour;
use crate::world::{Node, World};

/// The one node of a restored cluster. No other node has so high a number.
const RESTORED_NODE: Host = 99;

/// Returns the world as the run has left it.
pub fn run(plan: Plan) -> World {
    note!("{plan:?}");
    let plan = Arc::new(plan);
    let mut history = History::default();
    history.positions.resize(plan.groups, Default::default());
    history.offsets_topics.resize(plan.groups, Default::default());
    for topic in &plan.topics {
        history.logs.extend((0..topic.partitions).map(|index| Log::new(topic.clone(), index)));
    }
    let bootstrap = (1..=plan.nodes).collect();
    let cluster = Arc::new(Cluster {
        plan: plan.clone(),
        bootstrap,
        history: history.into(),
        is_closing: false.into(),
    });
    let mut scenario = Scenario {
        world: World::new(plan.clone()),
        nemesis: Nemesis::new(cluster.clone()),
        cluster,
    };

    scenario.form();
    let group = scenario.start_members();
    let mut clients = scenario.start_clients();
    clients.extend(scenario.start_mistakes());
    let before_snapshot_ms = rng::in_range(0..=plan.duration_ms);
    scenario.nemesis.inject_for(&mut scenario.world, &plan.faults, before_snapshot_ms);
    if plan.rollback != Rollback::Never {
        scenario.world.nodes.iter_mut().for_each(Node::take_snapshot);
    }
    scenario.nemesis.inject_for(
        &mut scenario.world,
        &plan.faults,
        plan.duration_ms - before_snapshot_ms,
    );
    if plan.restore == Restore::UnderFire {
        reach(Rare::RestoredUnderFire);
        scenario.restore();
        return scenario.world;
    }
    if plan.restore == Restore::FromDisks {
        scenario.restore_from_disks();
        return scenario.world;
    }
    scenario.heal();
    scenario.cluster.is_closing.store(true, Relaxed);
    scenario
        .world
        .run_until("the clients have finished", |_| clients.iter().all(JoinHandle::is_finished));
    scenario.settle();
    scenario.examine_logs();
    if plan.faults.contains(&Fault::Restart) {
        scenario.restart_while_idle();
    }
    scenario.examine_settings();
    scenario.examine_groups();
    scenario.examine_members(group);
    scenario.examine_transactions();
    scenario.examine_table();
    scenario.examine_jobs();
    scenario.examine_undo();
    scenario.take_two_nodes_down();
    if plan.restore == Restore::AfterPause {
        scenario.restore_after_pause();
        return scenario.world;
    }
    scenario.examine_topics_and_bucket();
    if plan.has_mistaken_restore {
        scenario.restore_by_mistake();
    }
    match plan.rollback {
        Rollback::Never => {}
        Rollback::OneNode => scenario.roll_back_one_node(),
        Rollback::EveryNode => scenario.roll_back_every_node(),
        Rollback::EveryNodeWithoutRoots => scenario.roll_back_every_node_without_roots(),
    }
    if plan.restore == Restore::AfterFlush {
        scenario.restore();
    }
    if plan.loses_majority {
        scenario.lose_majority();
    }
    scenario.world
}

struct Scenario {
    world: World,
    nemesis: Nemesis,
    cluster: Arc<Cluster>,
}

impl Scenario {
    fn logs(&self) -> std::ops::Range<usize> {
        0..self.cluster.history.lock().logs.len()
    }

    fn members(&self) -> Vec<Host> {
        self.world.nodes.iter().filter(|node| !node.is_dismissed).map(|node| node.host).collect()
    }

    fn form(&mut self) {
        let Scenario { world, nemesis, cluster } = self;
        for host in &cluster.bootstrap {
            world.add_node(*host, &cluster.bootstrap).active_faults.down = rng::spread(200);
        }
        let mut early: Vec<_> =
            cluster.plan.faults.iter().copied().filter(|it| it.can_inject_early()).collect();
        if cluster.plan.nodes == 1 && !cluster.plan.store_tells_time {
            // At its first start, such a node has nothing to compare its clock with.
            early.retain(|it| !matches!(it, Fault::ClockJump | Fault::WrongClock));
        }
        if cluster.plan.faults_while_forming && !early.is_empty() {
            for _ in 0..rng::in_range(1..=4) {
                world.run_for(rng::spread(600));
                if world.nodes.iter().any(|node| !node.is_ready()) {
                    reach(Rare::FaultWhileForming);
                }
                nemesis.inject(world, rng::pick(&early));
            }
            world.run_for(rng::spread(3000));
            world.heal();
            world.heal_store();
        }
        self.await_stable();
        let (mut client, plan) = (self.cluster.client(0), self.world.plan.clone());
        let ids = self.world.finish("the topics exist", async move {
            let jobs: Vec<_> = plan.jobs().collect();
            for topic in plan
                .topics
                .iter()
                .chain(&plan.transaction_topic())
                .chain(&plan.table())
                .chain(&jobs)
            {
                retry!(client.create_topic(topic));
            }
            if plan.has_queue {
                retry!(client.create_queue());
            }
            retry!(client.topics()).into_values()
        });
        self.world.store.audit.lock().lasting.extend(ids);
    }

    fn start_clients(&self) -> Vec<JoinHandle<()>> {
        let (world, mut clients) = (&self.world, Vec::new());
        // Message ids last ten minutes. Clocks can jump by more, and a restore forgets most ids.
        let keeps_message_ids = !world.plan.faults.contains(&Fault::ClockJump)
            && !matches!(world.plan.restore, Restore::UnderFire | Restore::FromDisks);
        for log in self.logs() {
            let client = || self.cluster.client(log);
            if keeps_message_ids && log == 0 {
                clients.push(world.spawn(client().produce_with_message_ids()));
            }
            clients.push(world.spawn(client().produce_idempotently()));
            clients.extend(rng::chance(60).then(|| world.spawn(client().produce_plainly())));
            clients.push(world.spawn(client().consume()));
            clients.push(world.spawn(client().inquire()));
        }
        let groups =
            (0..world.plan.groups).map(|group| self.cluster.client(0).keep_position(group));
        clients.extend(groups.map(|client| world.spawn(client)));
        let tools = (0..world.plan.groups).map(|it| self.cluster.client(0).watch_position(it));
        clients.extend(tools.map(|client| world.spawn(client)));
        if world.plan.has_transactions {
            let client = || self.cluster.client(0);
            clients.extend((0..WRITERS).map(|writer| world.spawn(client().transact(writer))));
            clients.extend(
                transactions::PARTITIONS
                    .map(|index| world.spawn(client().read_transactions(index))),
            );
        }
        if world.plan.has_table {
            clients.push(world.spawn(self.cluster.client(0).write_table()));
            clients.push(world.spawn(self.cluster.client(0).read_table()));
        }
        if let Some(table) = world.plan.table().filter(|_| world.plan.toggles_tiering) {
            clients.push(world.spawn(self.cluster.client(0).toggle_tiering(table.is_tiered)));
        }
        if world.plan.has_queue {
            let client = || self.cluster.client(0);
            clients.extend([world.spawn(client().submit_jobs()), world.spawn(client().share())]);
            clients.extend([(); 2].map(|()| world.spawn(client().work())));
            clients.extend(world.plan.purges_queue.then(|| world.spawn(client().purge_twice())));
        }
        if world.plan.has_rivals {
            clients.push(world.spawn(self.cluster.client(0).stage_rival_offsets()));
        }
        clients
    }

    /// Heals the store last, to check that writes don't wait for it.
    fn heal(&mut self) {
        self.world.heal();
        let plan = &self.world.plan;
        // A node with an empty disk asks the store whose it is, and a small disk fills.
        let needs_store = |fault| matches!(fault, &Fault::LostDisk | &Fault::Join);
        let has_limit = plan.disk_limit_bytes.is_some();
        if plan.faults.contains(&Fault::StoreOutage)
            && !plan.faults.iter().any(needs_store)
            && (!has_limit || plan.limited_node.is_some())
        {
            self.take_store_down();
            for log in self.logs() {
                let mut client = self.cluster.client(log);
                // With three replicas or more, the majority goes on without the one small disk.
                if has_limit && matches!(client.log().topic.replicas, 1 | 2) {
                    continue;
                }
                self.world.finish("a write succeeds without the store", async move {
                    retry!(client.produce_once())
                });
            }
        }
        self.bring_store_back();
    }

    fn take_store_down(&mut self) {
        let behaviours =
            rng::pick::<&[StoreBehaviour]>(&[&[StoreBehaviour::Refused], &[StoreBehaviour::Hangs]]);
        let outages = self.members().into_iter().map(|host| (host, (u64::MAX, behaviours)));
        self.world.store.active_faults.lock().extend(outages);
        // Without the store, a machine that has restarted can't rule out a rollback.
        let cuts_power = self.world.plan.faults.iter().any(|it| Fault::CUTS_POWER.contains(it));
        self.world.nodes.iter_mut().for_each(|node| node.trust_disk(cuts_power));
    }

    fn bring_store_back(&mut self) {
        self.world.nodes.iter_mut().for_each(|node| node.trust_disk(false));
        self.world.heal_store();
    }

    /// Every node is ready and live, every replica is in sync, and nothing moves.
    fn await_stable(&mut self) {
        self.world.run_until("every node is ready", |world| {
            world.nodes.iter().all(|it| it.is_dismissed || it.is_ready())
        });
        let (mut client, members) = (self.cluster.client(0), self.members());
        self.world.finish("the cluster is calm", async move {
            for host in &members {
                retry!(client.is_stable(*host, members.len()));
            }
        });
    }

    /// Waits for the operator's actions to finish, and removes the drained node, if any.
    fn settle(&mut self) {
        let operations = std::mem::take(&mut self.nemesis.operations);
        self.world.run_until("the operator has finished", |_| {
            operations.iter().all(JoinHandle::is_finished)
        });
        self.await_stable();
        let Some(host) = self.nemesis.drained else { return };
        let (index, mut client) = (usize::from(host) - 1, self.cluster.client(0));
        self.world.nodes[index].is_dismissed = true;
        let asked = rng::pick(&self.members());
        self.world.finish("the node is removed", async move { retry!(client.remove(asked, host)) });
        self.world.run_until("the removed node has stopped", |world| world.nodes[index].has_left);
        reach(Rare::NodeRemoved);
        self.await_stable();
    }

    fn examine_settings(&mut self) {
        for host in self.members() {
            for log in self.logs() {
                let mut client = self.cluster.client(log);
                let topic = client.log().topic.clone();
                self.world.finish("a node has described a topic", async move {
                    retry!(client.audit_settings(host, &topic))
                });
            }
        }
    }

    fn examine_logs(&mut self) {
        let examinations =
            self.logs().map(|log| self.cluster.client(log)).map(async |mut client| {
                retry!(client.produce_once());
                client.scan_replicas().await;
                retry!(client.seek());
                client.log().conclude();
            });
        self.world.finish(
            "every replica of every log has been read",
            futures::future::join_all(examinations),
        );
    }

    /// Restarts a node, with no later write to tell its replicas what is committed.
    fn restart_while_idle(&mut self) {
        let host = rng::pick(&self.members());
        note!("FAULT node {host} is killed while the cluster is idle");
        self.world.nodes[usize::from(host) - 1].kill(rng::spread(1000));
        self.await_stable();
        let scans = self.logs().map(|log| self.cluster.client(log));
        let scans = scans.map(async |mut client| client.scan_replicas().await);
        self.world.finish("every idle replica has been read", futures::future::join_all(scans));
    }

    fn examine_groups(&mut self) {
        for group in 0..self.world.plan.groups {
            let mut client = self.cluster.client(0);
            self.world.finish("a group can commit", async move {
                retry!(client.committed(group));
                retry!(client.commit(group));
                client.audit_offsets_topic(group).await
            });
        }
    }

    fn examine_transactions(&mut self) {
        if self.world.plan.has_transactions {
            let mut client = self.cluster.client(0);
            self.world
                .finish("no transaction is open", async move { client.audit_transactions().await });
        }
    }

    fn examine_jobs(&mut self) {
        if self.world.plan.has_queue {
            let mut client = self.cluster.client(0);
            self.world.finish("the queue is empty", async move { client.audit_jobs().await });
        }
    }

    fn tiered_logs(&self) -> Vec<Client> {
        let clients = self.logs().map(|log| self.cluster.client(log));
        clients.filter(|client| client.log().topic.is_tiered).collect()
    }

    fn flush_logs(&mut self) {
        for mut client in self.tiered_logs() {
            self.world.finish("a flush succeeds", async move { retry!(client.flush()) });
        }
    }

    fn examine_topics_and_bucket(&mut self) {
        let quiet_at = *self.world.store.quiet_at.lock();
        self.world.run_for(quiet_at.saturating_sub(now()));
        // A node that has created a topic has applied the catalog up to that change.
        let name = format!("last-of-{}", self.cluster.bootstrap[0]);
        // A rollback to a disk that was replaced loses the new disk, and any only replica on it.
        let plan = &self.world.plan;
        let loses_disk = plan.rollback != Rollback::Never && plan.faults.contains(&Fault::LostDisk);
        let replicas = if loses_disk { -1 } else { 1 };
        let last = Topic { replicas, partitions: 1, ..plan.topic(name) };
        let (mut client, has_store) = (self.cluster.client(0), self.world.plan.has_store);
        let topics = self.world.finish("a topic can be made", async move {
            retry!(client.create_topic(&last));
            retry!(client.topics())
        });
        self.cluster.history.lock().listed(&topics.keys().cloned().collect());
        if !has_store {
            return;
        }
        self.flush_logs();
        if self.world.plan.faults.contains(&Fault::LostObject) {
            self.lose_objects_while_idle();
        }
        let deadline = now() + self.world.plan.wait_limit_ms;
        loop {
            let mut client = self.cluster.client(0);
            let listing = async move { retry!(client.deleted_topics()) };
            let deleted = self.world.finish("the deleted topics are listed", listing);
            let ids = BTreeSet::from_iter(topics.values().chain(deleted.values()).cloned());
            let objects = &self.world.store.objects;
            let orphan = Audit::orphans(objects, &ids).pop_first();
            let part = PartAudit::misplaced_part(objects);
            let problem = match (orphan, part) {
                (Some(orphan), _) => format!("the bucket still holds the orphan {orphan}"),
                (None, Some(part)) => format!("the part {part} is still an orphan, or missing"),
                (None, None) => return,
            };
            assert!(now() < deadline, "{problem}");
            // Unless they are shrunk, sweeps come twice a day.
            for host in self.members().into_iter().filter(|_| !self.cluster.plan.shrinks_limits) {
                let (mut client, sweep) =
                    (self.cluster.client(0), Operation::TierGc { topic: None, dry_run: false });
                self.world.finish("a node has swept", async move { client.ask(host, sweep).await });
            }
            self.world.run_for(500);
        }
    }
}
