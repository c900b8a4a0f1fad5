//! A cluster's three initial nodes and any that join later, with their bucket and their network.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Instant;

use esker_api_types::operator::ClusterStatus;
use esker_client::{Client, Connection, Partition};
use esker_tests::{Esker, Minio, PeerProxy, Process, WAIT_LIMIT};

use crate::rotating_client::RotatingClient;
use crate::wait::{expect, until};

pub const INITIAL_NODES: [i32; 3] = [1, 2, 3];

pub struct Cluster {
    pub nodes: BTreeMap<i32, Esker>,
    pub minio: Minio,
    pub peer_proxy: PeerProxy,
    /// The initial nodes' peer addresses.
    pub seeds: Vec<String>,
    /// The initial nodes' Kafka addresses.
    pub addresses: Vec<String>,
    pub rotating_client: RotatingClient,
    began: Instant,
}

/// The two initial nodes other than `id`.
pub fn others(id: i32) -> [i32; 2] {
    [id % 3 + 1, (id + 1) % 3 + 1]
}

impl Cluster {
    pub async fn start() -> Cluster {
        let mut cluster = Cluster::unstarted().await;
        cluster.restart(&INITIAL_NODES).await;
        cluster
    }

    pub async fn unstarted() -> Cluster {
        let minio = Minio::start().await;
        let initial_nodes = INITIAL_NODES.map(|_| Esker::new().on(&minio));
        Cluster::of(minio, initial_nodes)
    }

    /// Gives the initial nodes their ids and seeds, and starts none of them.
    pub fn of(minio: Minio, initial_nodes: [Esker; 3]) -> Cluster {
        let mut peer_proxy = PeerProxy::start();
        let proxies = (1..)
            .zip(&initial_nodes)
            .map(|(id, node)| peer_proxy.add_node(id, node.peer_address()));
        let seeds: Vec<_> = proxies.collect();
        let addresses: Vec<_> = initial_nodes.iter().map(Esker::bootstrap).collect();
        let nodes = (1..).zip(initial_nodes).zip(&seeds).map(|((id, node), proxy)| {
            (id, node.in_cluster(id as u32, &seeds.join(",")).flag("--peer-advertise", proxy))
        });
        let (nodes, rotating_client, began) =
            (nodes.collect(), RotatingClient::new(&addresses), Instant::now());
        Cluster { nodes, minio, peer_proxy, seeds, addresses, rotating_client, began }
    }

    /// Starts a later node, which knows only the last of the seeds.
    pub async fn join(&mut self, id: i32, node: Esker) {
        self.log_step(format_args!("node {id} joins"));
        let proxy = self.peer_proxy.add_node(id, node.peer_address());
        let node = node.on(&self.minio).in_cluster(id as u32, &self.seeds[2]);
        self.nodes.insert(id, node.flag("--peer-advertise", &proxy).start().await);
        self.await_health().await;
    }

    pub fn log_step(&self, event: impl Display) {
        eprintln!("{:6.1} s  {event}", self.began.elapsed().as_secs_f64());
    }

    pub fn node(&mut self, id: i32) -> &mut Esker {
        self.nodes.get_mut(&id).unwrap_or_else(|| panic!("there is no node {id}"))
    }

    pub fn kill(&mut self, ids: &[i32]) {
        self.log_step(format_args!("kill -9 of {ids:?}"));
        ids.iter().for_each(|&id| self.node(id).kill());
    }

    /// Starts stopped nodes, and waits until the whole cluster is healthy.
    pub async fn restart(&mut self, ids: &[i32]) {
        self.spawn(ids);
        self.await_ready(ids).await;
        self.await_health().await;
    }

    pub fn spawn(&mut self, ids: &[i32]) {
        self.log_step(format_args!("starting {ids:?}"));
        ids.iter().for_each(|&id| self.node(id).spawn());
    }

    pub async fn await_ready(&mut self, ids: &[i32]) {
        for &id in ids {
            self.node(id).ready().await;
        }
    }

    /// Cuts an initial node off from the other two, both ways.
    pub fn isolate(&self, id: i32) {
        self.log_step(format_args!("node {id} is cut off"));
        others(id).into_iter().for_each(|other| self.peer_proxy.cut_both_ways(id, other));
    }

    /// A client with a long retry timeout, which bootstraps from node `id`.
    pub async fn client(&self, id: i32) -> Client {
        Client::connect(&self.nodes[&id].bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
    }

    pub async fn connection(&self, id: i32) -> Connection {
        Connection::open(&self.nodes[&id].bootstrap()).await.unwrap()
    }

    /// Runs a client command against the initial nodes, and returns its stdout.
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
            // Each poll uses a new client that starts at a random node, since a node's metadata can
            // be stale.
            let mut addresses = self.addresses.clone();
            fastrand::shuffle(&mut addresses);
            let found = RotatingClient::new(&addresses)
                .retry(&what, async |client| client.topic(topic).await)
                .await;
            expect(found.partitions, |partitions| partitions.iter().all(&holds))
        })
        .await
    }

    /// Each partition's leader, once all are in sync and led from their preferred nodes. After
    /// that, no leader moves unless the test causes it.
    pub async fn settled_leaders(&self, topic: &str) -> Vec<i32> {
        let settled = |partition: &Partition| {
            partition.leader == partition.replicas.first().copied()
                && partition.in_sync.len() == partition.replicas.len()
        };
        let what = "is in sync, and led from its preferred node";
        self.await_partitions(topic, what, settled)
            .await
            .iter()
            .map(|partition| partition.replicas[0])
            .collect()
    }

    pub async fn coordinator(&self, group: &str) -> i32 {
        let find =
            async |client: &Client| Ok(client.coordinator(group).await?.address().to_owned());
        let address = self.rotating_client.retry("the group has a coordinator", find).await;
        let found = self.nodes.iter().find(|(_, node)| node.bootstrap() == address);
        *found.unwrap_or_else(|| panic!("the coordinator at {address} is not in the cluster")).0
    }

    /// Waits until every node reports that all nodes are live, and that no partition is leaderless,
    /// under-replicated or moving.
    pub async fn await_health(&self) -> ClusterStatus {
        let mut last = ClusterStatus::default();
        for (id, node) in &self.nodes {
            let (what, rotating_client) = (
                format!("node {id} reports a healthy cluster"),
                RotatingClient::new(&[node.bootstrap()]),
            );
            last = until(&what, async || {
                let status = rotating_client
                    .try_once(&what, &async |client| client.cluster_status().await)
                    .await?;
                expect(status, |status| {
                    let live = status.nodes.iter().filter(|node| node.live).count();
                    (live, status.nodes.len()) == (self.nodes.len(), self.nodes.len())
                        && status.leaderless + status.under_replicated + status.moving == 0
                })
            })
            .await;
        }
        self.log_step("the cluster is healthy");
        last
    }

    /// Ends a test: no node may have died or panicked.
    pub fn finish(mut self) {
        self.nodes.values_mut().for_each(Esker::assert_no_crash);
    }
}
