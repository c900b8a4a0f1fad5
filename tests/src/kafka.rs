//! Apache Kafka: the specification for tests, and the baseline for benchmarks.

use std::fs;
use std::path::PathBuf;

use esker_client::Connection;
use kafka_protocol::messages::MetadataRequest;
use tempfile::TempDir;

use crate::{Port, Process, eventually, tools};

const CLUSTER_ID: &str = "RXNrZXIgdGVzdCBrYWZrYQ";

#[derive(Clone, Debug)]
pub struct KafkaOptions {
    /// Each is also a controller. Their ids count from 1.
    pub brokers: usize,
    /// Lets topics tier to a directory, and speeds up the tasks that copy and evict.
    pub tiering: bool,
    /// `key=value` lines, which override the harness's own.
    pub properties: Vec<String>,
    pub jvm_options: Vec<String>,
    /// The security protocol of a second listener, named `SECURE`. Setting it enables Kafka's
    /// authorizer, which does not apply to the first listener's clients.
    pub secure: Option<&'static str>,
}

impl Default for KafkaOptions {
    fn default() -> KafkaOptions {
        let jvm_options = tools::SMALL_JVM.iter().map(ToString::to_string).collect();
        KafkaOptions {
            brokers: 1,
            tiering: false,
            properties: Vec::new(),
            jvm_options,
            secure: None,
        }
    }
}

#[derive(Debug)]
pub struct Kafka {
    /// One for each broker, in the order of their ids.
    pub processes: Vec<Process>,
    options: KafkaOptions,
    client_ports: Vec<Port>,
    controller_ports: Vec<Port>,
    secure_ports: Vec<Port>,
    directory: TempDir,
}

impl Kafka {
    pub async fn start(options: KafkaOptions) -> Kafka {
        let ports = || (0..options.brokers).map(|_| Port::reserve()).collect();
        let mut kafka = Kafka {
            processes: Vec::new(),
            client_ports: ports(),
            controller_ports: ports(),
            secure_ports: ports(),
            directory: TempDir::new().unwrap(),
            options,
        };
        for broker in 0..kafka.options.brokers {
            fs::write(kafka.properties_file(broker), kafka.properties(broker)).unwrap();
            kafka.format(broker).await;
        }
        kafka.processes = (0..kafka.options.brokers).map(|broker| kafka.spawn(broker)).collect();
        for broker in 0..kafka.options.brokers {
            kafka.ready(broker).await;
        }
        kafka
    }

    /// Starts `processes[broker]` again, once it has been stopped.
    pub async fn restart(&mut self, broker: usize) {
        self.restart_all(&[broker]).await;
    }

    /// A broker is ready only once all are up, so stopped brokers must start together.
    pub async fn restart_all(&mut self, brokers: &[usize]) {
        for &broker in brokers {
            self.processes[broker] = self.spawn(broker);
        }
        for &broker in brokers {
            self.ready(broker).await;
        }
    }

    /// Deletes a stopped broker's data directory, and formats a new one.
    pub async fn wipe(&mut self, broker: usize) {
        fs::remove_dir_all(self.data_directory(broker)).unwrap();
        self.format(broker).await;
    }

    /// The first broker's address.
    pub fn bootstrap(&self) -> String {
        self.address(0)
    }

    pub fn address(&self, broker: usize) -> String {
        self.client_ports[broker].to_string()
    }

    pub fn secure_address(&self) -> String {
        self.secure_ports[0].to_string()
    }

    pub fn data_directory(&self, broker: usize) -> PathBuf {
        self.directory.path().join(format!("data-{broker}"))
    }

    fn properties_file(&self, broker: usize) -> PathBuf {
        self.directory.path().join(format!("{broker}.properties"))
    }

    fn properties(&self, broker: usize) -> String {
        let (client, controller) = (&self.client_ports[broker], &self.controller_ports[broker]);
        let voters = self.controller_ports.iter().zip(1..).map(|(port, id)| format!("{id}@{port}"));
        let replicas = self.options.brokers.min(3);
        let majority = replicas / 2 + 1;
        let mut lines = vec![format!(
            "process.roles=broker,controller
            node.id={id}
            listeners=PLAINTEXT://{client},CONTROLLER://{controller}
            controller.listener.names=CONTROLLER
            controller.quorum.voters={voters}
            log.dirs={data}
            default.replication.factor={replicas}
            min.insync.replicas={majority}
            offsets.topic.replication.factor={replicas}
            offsets.topic.num.partitions=1
            transaction.state.log.replication.factor={replicas}
            transaction.state.log.num.partitions=1
            transaction.state.log.min.isr={majority}
            share.coordinator.state.topic.replication.factor={replicas}
            share.coordinator.state.topic.min.isr={majority}
            share.coordinator.state.topic.num.partitions=1
            group.share.assignment.interval.ms=0
            group.share.assignor.offload.enable=false
            group.initial.rebalance.delay.ms=0
            group.consumer.assignment.interval.ms=0
            group.consumer.assignor.offload.enable=false
            group.consumer.min.heartbeat.interval.ms=100
            group.consumer.min.session.timeout.ms=6000
            log.cleaner.dedupe.buffer.size=8388608",
            id = broker + 1,
            voters = voters.collect::<Vec<_>>().join(","),
            data = self.data_directory(broker).display(),
        )];
        if self.options.tiering {
            lines.push(format!(
                "remote.log.storage.system.enable=true
                remote.log.storage.manager.class.name=\
                    org.apache.kafka.server.log.remote.storage.LocalTieredStorage
                remote.log.metadata.manager.listener.name=PLAINTEXT
                rsm.config.dir={tier}
                rlmm.config.remote.log.metadata.topic.num.partitions=1
                rlmm.config.remote.log.metadata.topic.replication.factor={replicas}
                rlmm.config.remote.log.metadata.topic.min.isr={majority}
                remote.log.manager.task.interval.ms=200
                log.initial.task.delay.ms=200
                log.retention.check.interval.ms=200",
                tier = self.directory.path().join("tier").display(),
            ));
        }
        if let Some(protocol) = self.options.secure {
            lines.push(format!(
                "listeners=PLAINTEXT://{client},CONTROLLER://{controller},SECURE://{secure}
                listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SECURE:{protocol}
                listener.name.secure.sasl.enabled.mechanisms=SCRAM-SHA-512
                listener.name.secure.scram-sha-512.sasl.jaas.config=\
                    org.apache.kafka.common.security.scram.ScramLoginModule required;
                authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
                super.users=User:ANONYMOUS",
                secure = self.secure_ports[broker],
            ));
        }
        lines.extend_from_slice(&self.options.properties);
        lines.join("\n")
    }

    async fn format(&self, broker: usize) {
        let mut command = tools::java(tools::SMALL_JVM, "kafka.tools.StorageTool");
        command.args(["format", "-t", CLUSTER_ID, "-c"]).arg(self.properties_file(broker));
        Process::run(&mut command, "").await;
    }

    fn spawn(&self, broker: usize) -> Process {
        let mut command = tools::java(&self.options.jvm_options, "kafka.Kafka");
        Process::spawn(command.arg(self.properties_file(broker)))
    }

    async fn ready(&mut self, broker: usize) {
        let address = self.address(broker);
        eventually("Kafka is ready", async || {
            self.processes[broker].assert_running();
            let Ok(connection) = Connection::open(&address).await else { return false };
            let cluster = connection.call(&MetadataRequest::default()).await;
            cluster.is_ok_and(|cluster| cluster.brokers.len() == self.options.brokers)
        })
        .await;
    }
}
