//! The machines, and the loop that moves them through time.

pub mod network;
mod node;
mod process;
pub mod store;
mod syncs;

use std::sync::Arc;
use std::time::Duration;

use esker_server::{Config, Limits};
use esker_types::NodeId;
use futures::FutureExt;

pub use node::{Node, machine};
pub use syncs::Stall;

use crate::plan::Plan;
use crate::timeline::{self, CLIENTS, Host, now};
use crate::trace::note;
use network::{KAFKA_PORT, PEER_PORT, address, fabric};
use process::Process;
use store::Service;

pub struct World {
    pub plan: Arc<Plan>,
    pub nodes: Vec<Node>,
    pub store: Arc<Service>,
    clients: Process,
}

impl World {
    pub fn new(plan: Arc<Plan>) -> World {
        fabric(|fabric| fabric.latency_ms_max = plan.latency_ms_max);
        let store = Arc::new(Service {
            latency_ms_max: plan.store_ms_max,
            tells_time: plan.store_tells_time,
            ..Service::default()
        });
        World { plan, nodes: Vec::new(), store, clients: Process::new(CLIENTS, 1) }
    }

    /// Adds a node, which starts at the next step.
    pub fn add_node(&mut self, host: Host, seeds: &[Host]) -> &mut Node {
        let plan = &self.plan;
        let config = Config {
            data_directory: "/data".into(),
            node_id: NodeId(host.into()),
            rack: plan.racks.map(|racks| format!("rack-{}", host % racks)),
            listen: address(host, KAFKA_PORT).to_string(),
            advertise: None,
            http_listen: None,
            http_hosts: Vec::new(),
            tls: None,
            sasl: false,
            listeners: Vec::new(),
            security: Default::default(),
            push_allow: Vec::new(),
            peer_tls: None,
            peer_listen: Some(address(host, PEER_PORT).to_string()),
            peer_advertise: None,
            seeds: seeds.iter().map(|seed| address(*seed, PEER_PORT).to_string()).collect(),
            // Each start makes its own connection.
            store: None,
            read_only: false,
            read_cache_bytes: plan.read_cache_bytes,
            disk_limit_bytes: plan
                .disk_limit_bytes
                .filter(|_| plan.limited_node.is_none_or(|node| node == host)),
            group_initial_rebalance_delay: Duration::ZERO,
            partition_metrics: false,
            canary: None,
            limits: Limits::default(),
        };
        let store = plan.has_store.then(|| self.store.clone());
        self.nodes.push_mut(Node::new(host, config, store, plan.sync_ms_max))
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.clients.handle().spawn(work)
    }

    pub fn run_for(&mut self, duration_ms: u64) {
        let end = now() + duration_ms;
        while now() < end {
            self.step(end);
        }
    }

    /// Fails the run if `goal` takes longer than the plan's wait limit.
    pub fn run_until(&mut self, goal: &str, holds: impl Fn(&World) -> bool) {
        note!("waiting until {goal}");
        let deadline = now() + self.plan.wait_limit_ms;
        while !holds(self) {
            assert!(now() < deadline, "no progress: still waiting until {goal}");
            self.step(deadline);
        }
    }

    /// Runs `work` among the clients, as a goal.
    pub fn finish<T: Send + 'static>(
        &mut self,
        goal: &str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let task = self.spawn(work);
        self.run_until(goal, |_| task.is_finished());
        task.now_or_never().and_then(Result::ok).expect("a panic ends the run")
    }

    fn step(&mut self, limit: u64) {
        let tick_ms = self.plan.tick_ms;
        let clients_due = self.clients.ran_at + 2 * tick_ms;
        let due = self.nodes.iter().map(|node| node.due(tick_ms)).fold(clients_due, u64::min);
        let woken = timeline::advance(due.min(limit));
        for node in &mut self.nodes {
            if woken.contains(&node.host) || node.due(tick_ms) <= now() {
                node.step();
            }
        }
        if woken.contains(&CLIENTS) || clients_due <= now() {
            self.clients.run(|| ());
        }
    }

    /// Ends every fault of the network and the nodes.
    pub fn heal(&mut self) {
        note!("the network and the nodes are healed");
        fabric(|fabric| {
            fabric.cuts.clear();
            fabric.lossy_until = 0;
        });
        self.nodes.iter_mut().for_each(Node::heal);
    }

    pub fn heal_store(&mut self) {
        note!("the store is healed");
        self.store.active_faults.lock().clear();
    }
}
