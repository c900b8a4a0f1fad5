//! One product's running brokers, whichever product it is. Nodes count from 0, and ids from 1.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use esker_client::Client;
use esker_tests::{Esker, Kafka, KafkaOptions, Minio, Process, WAIT_LIMIT};

use crate::machine;

/// As in Kafka's own start script.
const JVM_OPTIONS: &str = "-Xms1g -Xmx1g -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";
/// The system sizes the socket buffers, more syncs and fetches by followers overlap, and a deleted
/// topic leaves the disk before the next turn.
const PROPERTIES: &str = "socket.send.buffer.bytes=-1 socket.receive.buffer.bytes=-1 \
    replica.socket.receive.buffer.bytes=-1 num.io.threads=16 num.replica.fetchers=2 \
    log.initial.task.delay.ms=500 log.segment.delete.delay.ms=500";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    Esker,
    Kafka,
}

impl Product {
    /// Whether the product is JIT-compiled.
    pub fn needs_warming(self) -> bool {
        self == Product::Kafka
    }

    pub fn settings(self) -> String {
        match self {
            Product::Esker => "the defaults. A cluster's store is MinIO".to_owned(),
            Product::Kafka => format!(
                "`{JVM_OPTIONS}`, `{PROPERTIES}`. Each broker is also a controller, \
                 `min.insync.replicas` is a majority, the offsets topic has one partition, and the \
                 cleaner's buffer is 8 MiB"
            ),
        }
    }
}

/// `properties` go beside the usual ones.
pub fn kafka(brokers: usize, properties: &str) -> KafkaOptions {
    let words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
    let properties = words(&format!("{PROPERTIES} {properties}"));
    KafkaOptions { brokers, properties, jvm_options: words(JVM_OPTIONS), ..KafkaOptions::default() }
}

pub enum Servers {
    Esker { nodes: Vec<Esker>, _minio: Option<Box<Minio>> },
    Kafka(Box<Kafka>),
}

impl Servers {
    pub async fn start(product: Product, count: usize) -> Servers {
        Servers::start_with(product, count, "").await
    }

    /// `properties` are for Kafka, beside its usual ones.
    pub async fn start_with(product: Product, count: usize, properties: &str) -> Servers {
        match product {
            Product::Esker if count == 1 => Servers::from(Esker::new().start().await),
            Product::Esker => {
                let minio = Minio::start().await;
                let nodes = Esker::start_cluster(count, |node| node.on(&minio)).await;
                Servers::Esker { nodes, _minio: Some(minio.into()) }
            }
            Product::Kafka => {
                Servers::Kafka(Box::new(Kafka::start(kafka(count, properties)).await))
            }
        }
    }

    pub fn product(&self) -> Product {
        match self {
            Servers::Esker { .. } => Product::Esker,
            Servers::Kafka(_) => Product::Kafka,
        }
    }

    pub fn count(&self) -> usize {
        match self {
            Servers::Esker { nodes, .. } => nodes.len(),
            Servers::Kafka(kafka) => kafka.processes.len(),
        }
    }

    /// Every node's address.
    pub fn bootstrap(&self) -> String {
        let addresses = (0..self.count()).map(|node| match self {
            Servers::Esker { nodes, .. } => nodes[node].bootstrap(),
            Servers::Kafka(kafka) => kafka.address(node),
        });
        addresses.collect::<Vec<_>>().join(",")
    }

    /// Connects within a millisecond of when it first can.
    pub async fn client(&self) -> Client {
        let (bootstrap, began) = (self.bootstrap(), Instant::now());
        loop {
            match Client::connect(&bootstrap).await {
                Ok(client) => return client,
                Err(error) => assert!(began.elapsed() < WAIT_LIMIT, "cannot connect: {error}"),
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Has Esker upload tail objects at its default interval, or not at all.
    pub async fn set_tail_uploads(&self, is_on: bool) {
        let change = [("tail.upload.interval.ms".to_owned(), (!is_on).then(|| "0".to_owned()))];
        let changed = self.client().await.alter_cluster_settings(&change, false).await;
        changed.unwrap_or_else(|error| panic!("cannot set the interval of tail uploads: {error}"));
    }

    pub fn process(&mut self, node: usize) -> &mut Process {
        match self {
            Servers::Esker { nodes, .. } => nodes[node].process(),
            Servers::Kafka(kafka) => &mut kafka.processes[node],
        }
    }

    /// One of [`machine`]'s figures, for each node. All must be running.
    pub fn measure(&mut self, figure: fn(u32) -> f64) -> Vec<f64> {
        let nodes = 0..self.count();
        let figures = nodes.map(|node| {
            let process = self.process(node);
            process.assert_running();
            figure(process.id())
        });
        figures.collect()
    }

    /// The sum over all nodes.
    pub fn cpu_seconds(&mut self) -> f64 {
        self.measure(machine::cpu_seconds).iter().sum()
    }

    pub fn data_directory(&self, node: usize) -> PathBuf {
        match self {
            Servers::Esker { nodes, .. } => nodes[node].data_directory(),
            Servers::Kafka(kafka) => kafka.data_directory(node),
        }
    }

    /// The sum over all nodes.
    pub fn stored_bytes(&self) -> u64 {
        (0..self.count()).map(|node| machine::stored_bytes(&self.data_directory(node))).sum()
    }

    /// Empties a stopped node's disk.
    pub async fn wipe(&mut self, node: usize) {
        match self {
            Servers::Esker { nodes, .. } => nodes[node].wipe(),
            Servers::Kafka(kafka) => kafka.wipe(node).await,
        }
    }

    /// Starts a stopped node. The harness looks for Esker's ready line too seldom to time it by,
    /// so that may be yet to come.
    pub async fn launch(&mut self, node: usize) {
        match self {
            Servers::Esker { nodes, .. } => nodes[node].spawn(),
            Servers::Kafka(kafka) => kafka.restart(node).await,
        }
    }

    /// Starts a stopped node, and waits until it is ready.
    pub async fn restart(&mut self, node: usize) {
        match self {
            Servers::Esker { nodes, .. } => nodes[node].restart().await,
            Servers::Kafka(kafka) => kafka.restart(node).await,
        }
    }
}

impl From<Esker> for Servers {
    fn from(node: Esker) -> Servers {
        Servers::Esker { nodes: vec![node], _minio: None }
    }
}
