//! Brokers with tiered storage, for scenarios that should pass on both Esker and Apache Kafka.

use esker_client::{Client, OffsetQuery};

use crate::{Esker, Kafka, KafkaOptions, Minio, WAIT_LIMIT, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Node,
    Cluster,
    /// A scenario that fails here expects something that Apache Kafka does not do.
    Kafka,
}

impl Shape {
    /// What `ESKER_TEST_SHAPE` names: `node`, which is the default, `cluster` or `kafka`.
    pub fn chosen() -> Shape {
        match std::env::var("ESKER_TEST_SHAPE").as_deref() {
            Err(_) | Ok("node") => Shape::Node,
            Ok("cluster") => Shape::Cluster,
            Ok("kafka") => Shape::Kafka,
            Ok(other) => panic!("ESKER_TEST_SHAPE is {other:?}, not node, cluster or kafka"),
        }
    }
}

#[derive(Debug)]
pub enum Deployment {
    Esker { nodes: Vec<Esker>, minio: Minio },
    Kafka(Kafka),
}

impl Deployment {
    pub async fn chosen() -> Deployment {
        Deployment::start(Shape::chosen()).await
    }

    pub async fn start(shape: Shape) -> Deployment {
        if shape == Shape::Kafka {
            let options = KafkaOptions { tiering: true, ..KafkaOptions::default() };
            return Deployment::Kafka(Kafka::start(options).await);
        }
        let minio = Minio::start().await;
        let nodes = match shape {
            Shape::Cluster => Esker::start_cluster(3, |node| node.on(&minio)).await,
            _ => vec![Esker::new().on(&minio).start().await],
        };
        Deployment::Esker { nodes, minio }
    }

    /// The first broker's address.
    pub fn bootstrap(&self) -> String {
        match self {
            Deployment::Esker { nodes, .. } => nodes[0].bootstrap(),
            Deployment::Kafka(kafka) => kafka.bootstrap(),
        }
    }

    pub async fn client(&self) -> Client {
        Client::connect(&self.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
    }

    /// Returns once all of a topic's records are in the tier, and none is on a leader's disk.
    pub async fn evict(&self, topic: &str) {
        let client = self.client().await;
        let settings = [("remote.storage.enable", "true"), ("local.retention.ms", "1")];
        let settings = settings.map(|(key, value)| (key.to_owned(), Some(value.to_owned())));
        client.alter_settings(topic, &settings).await.unwrap();
        if let Deployment::Esker { nodes, .. } = self {
            nodes[0].run(&["tier", "flush", topic]).await;
        }
        let partitions = client.topic(topic).await.unwrap().indexes();
        let offsets = async |query| client.offsets(topic, &partitions, query).await.unwrap();
        eventually(&format!("{topic} has left the disk"), async || {
            offsets(OffsetQuery::EarliestLocal).await == offsets(OffsetQuery::Latest).await
        })
        .await;
    }

    /// Ends a scenario without faults: no Esker node may have logged anything.
    pub fn finish_quietly(mut self) {
        self.nodes().iter_mut().for_each(Esker::assert_quiet);
    }

    /// Ends a scenario with faults in it: no Esker node may have died or panicked.
    pub fn finish_without_crash(mut self) {
        self.nodes().iter_mut().for_each(Esker::assert_no_crash);
    }

    fn nodes(&mut self) -> &mut [Esker] {
        match self {
            Deployment::Esker { nodes, .. } => nodes,
            Deployment::Kafka(_) => &mut [],
        }
    }
}
