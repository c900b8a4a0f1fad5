//! A Kafka Connect worker in distributed mode, which runs source connectors exactly once.

use std::fs;
use std::process::Command;

use esker_tests::{Port, Process, eventually, tools};
use serde_json::Value;
use tempfile::NamedTempFile;

/// The compacted topics in which Connect keeps its state.
pub const INTERNAL_TOPICS: [&str; 3] = ["config", "offset", "status"];

pub struct Worker {
    pub process: Process,
    port: Port,
    settings: NamedTempFile,
}

impl Worker {
    /// `more_settings` are `key=value` lines.
    pub fn start(bootstrap: &str, more_settings: &str) -> Worker {
        let port = Port::reserve();
        let mut lines = format!(
            "bootstrap.servers={bootstrap}
            listeners=http://{port}
            group.id=connect
            key.converter=org.apache.kafka.connect.storage.StringConverter
            value.converter=org.apache.kafka.connect.storage.StringConverter
            plugin.discovery=service_load
            exactly.once.source.support=enabled
            scheduled.rebalance.max.delay.ms=0
            offset.storage.partitions=2
            status.storage.partitions=1\n"
        );
        for topic in INTERNAL_TOPICS {
            lines +=
                &format!("{topic}.storage.topic={topic}\n{topic}.storage.replication.factor=-1\n");
        }
        let settings = NamedTempFile::new().unwrap();
        fs::write(&settings, lines + more_settings).unwrap();
        Worker { process: spawn(&settings), port, settings }
    }

    /// Starts again, once `process` has been stopped.
    pub fn restart(&mut self) {
        self.process = spawn(&self.settings);
    }

    pub async fn create_connector(&mut self, name: &str, settings: &Value) {
        let url = format!("http://{}/connectors/{name}/config", self.port);
        eventually("the connector is created", async || {
            self.process.assert_running();
            let mut put = Command::new("curl");
            put.args(["--silent", "--fail", "--noproxy", "*", "--request", "PUT"]);
            // Waiting inside curl takes less CPU than starting it again and again.
            put.args(["--retry", "10", "--retry-delay", "1", "--retry-all-errors"]);
            put.arg("--json").arg(settings.to_string()).arg(&url);
            Process::spawn(&mut put).wait().await.success()
        })
        .await;
    }
}

fn spawn(settings: &NamedTempFile) -> Process {
    let class = "org.apache.kafka.connect.cli.ConnectDistributed";
    Process::spawn(tools::java(tools::SMALL_JVM, class).arg(settings.path()))
}
