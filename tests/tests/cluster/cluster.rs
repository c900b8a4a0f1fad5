//! Three founders and those who join them, with their bucket and their network.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Instant;

use esker_api_types::operator::ClusterStatus;
use esker_client::{Client, Connection, Partition};
use esker_tests::{Esker, Minio, PATIENCE, Process, Switchboard};

use crate::rover::Rover;
use crate::wait::{expect, until};

pub const FOUNDERS: [i32; 3] = [1, 2, 3];

pub struct Cluster {
    pub nodes: BTreeMap<i32, Esker>,
    pub minio: Minio,
    pub switchboard: Switchboard,
    /// The founders' peer addresses.
    pub seeds: Vec<String>,
    /// The founders' Kafka addresses.
    pub addresses: Vec<String>,
    pub rover: Rover,
    began: Instant,
}

/// The founders but one.
pub fn others(id: i32) -> [i32; 2] {
    [id % 3 + 1, (id + 1) % 3 + 1]
}

impl Cluster {
    pub async fn start() -> Cluster {
        let mut cluster = Cluster::unstarted().await;
        cluster.restart(&FOUNDERS).await;
        cluster
    }

    pub async fn unstarted() -> Cluster {
        let minio = Minio::start().await;
        let founders = FOUNDERS.map(|_| Esker::new().on(&minio));
        Cluster::of(minio, founders)
    }

    /// Gives the founders their ids and seeds, and starts none of them.
    pub fn of(minio: Minio, founders: [Esker; 3]) -> Cluster {
        let mut switchboard = Switchboard::start();
        let proxies =
            (1..).zip(&founders).map(|(id, node)| switchboard.plug(id, node.peer_address()));
        let seeds: Vec<_> = proxies.collect();
        let addresses: Vec<_> = founders.iter().map(Esker::bootstrap).collect();
        let nodes = (1..).zip(founders).zip(&seeds).map(|((id, node), proxy)| {
            (id, node.in_cluster(id as u32, &seeds.join(",")).flag("--peer-advertise", proxy))
        });
        let (nodes, rover, began) = (nodes.collect(), Rover::new(&addresses), Instant::now());
        Cluster { nodes, minio, switchboard, seeds, addresses, rover, began }
    }

    /// Starts a later node, which knows only the last of the seeds.
    pub async fn join(&mut self, id: i32, node: Esker) {
        self.tell(format_args!("node {id} joins"));
        let proxy = self.switchboard.plug(id, node.peer_address());
        let node = node.on(&self.minio).in_cluster(id as u32, &self.seeds[2]);
        self.nodes.insert(id, node.flag("--peer-advertise", &proxy).start().await);
        self.await_health().await;
    }

    pub fn tell(&self, event: impl Display) {
        eprintln!("{:6.1} s  {event}", self.began.elapsed().as_secs_f64());
    }

    pub fn node(&mut self, id: i32) -> &mut Esker {
        self.nodes.get_mut(&id).unwrap_or_else(|| panic!("there is no node {id}"))
    }

    pub fn kill(&mut self, ids: &[i32]) {
        self.tell(format_args!("kill -9 of {ids:?}"));
        ids.iter().for_each(|&id| self.node(id).kill());
    }

    /// Starts stopped nodes, and waits until the whole cluster is well.
    pub async fn restart(&mut self, ids: &[i32]) {
        self.spawn(ids);
        self.await_ready(ids).await;
        self.await_health().await;
    }

    pub fn spawn(&mut self, ids: &[i32]) {
        self.tell(format_args!("starting {ids:?}"));
        ids.iter().for_each(|&id| self.node(id).spawn());
    }

    pub async fn await_ready(&mut self, ids: &[i32]) {
        for &id in ids {
            self.node(id).ready().await;
        }
    }

    /// Cuts a founder off from the other two, both ways.
    pub fn isolate(&self, id: i32) {
        self.tell(format_args!("node {id} is cut off"));
        others(id).into_iter().for_each(|other| self.switchboard.cut_both_ways(id, other));
    }

    /// A patient client, which asks this node where things are.
    pub async fn client(&self, id: i32) -> Client {
        Client::connect(&self.nodes[&id].bootstrap()).await.unwrap().with_retry_timeout(PATIENCE)
    }

    pub async fn connection(&self, id: i32) -> Connection {
        Connection::open(&self.nodes[&id].bootstrap()).await.unwrap()
    }

    /// Runs a client command against the founders, and returns its stdout.
    pub async fn run(&self, arguments: &[&str]) -> String {
        let mut command = esker_tests::tools::esker();
        Process::run(command.args(arguments).args(["--bootstrap", &self.addresses.join(",")]), "")
            .await
    }

    /// Waits until, in one node's view, `holds` is true of every partition of a topic.
    pub async fn await_partitions(
        &self,
        topic: &str,
        what: &str,
        holds: impl Fn(&Partition) -> bool,
    ) -> Vec<Partition> {
        let what = format!("each partition of {topic} {what}");
        until(&what, async || {
            // A rover of its own for each look, which starts anywhere, since views can be stale.
            let mut addresses = self.addresses.clone();
            fastrand::shuffle(&mut addresses);
            let found =
                Rover::new(&addresses).insist(&what, async |it| it.topic(topic).await).await;
            expect(found.partitions, |partitions| partitions.iter().all(&holds))
        })
        .await
    }

    /// Each partition's leader, once all are in sync and led from their preferred nodes. From then
    /// on nothing moves by itself.
    pub async fn settled_leaders(&self, topic: &str) -> Vec<i32> {
        let settled = |it: &Partition| {
            it.leader == it.replicas.first().copied() && it.in_sync.len() == it.replicas.len()
        };
        let what = "is in sync, and led from its preferred node";
        self.await_partitions(topic, what, settled).await.iter().map(|it| it.replicas[0]).collect()
    }

    pub async fn coordinator(&self, group: &str) -> i32 {
        let find =
            async |client: &Client| Ok(client.coordinator(group).await?.address().to_owned());
        let address = self.rover.insist("the group has a coordinator", find).await;
        let found = self.nodes.iter().find(|(_, node)| node.bootstrap() == address);
        *found.unwrap_or_else(|| panic!("the coordinator at {address} is none of ours")).0
    }

    /// Waits until every node says that all are live and that no partition lacks anything.
    pub async fn await_health(&self) -> ClusterStatus {
        let mut last = ClusterStatus::default();
        for (id, node) in &self.nodes {
            let (what, rover) =
                (format!("node {id} finds all well"), Rover::new(&[node.bootstrap()]));
            last = until(&what, async || {
                let status = rover.try_once(&what, &async |it| it.cluster_status().await).await?;
                expect(status, |status| {
                    let live = status.nodes.iter().filter(|node| node.live).count();
                    (live, status.nodes.len()) == (self.nodes.len(), self.nodes.len())
                        && status.leaderless + status.under_replicated + status.moving == 0
                })
            })
            .await;
        }
        self.tell("all is well");
        last
    }

    /// Ends a story: no node may have died or panicked.
    pub fn finish(mut self) {
        self.nodes.values_mut().for_each(Esker::assert_unharmed);
    }
}
