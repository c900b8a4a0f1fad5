//! Runs `esker bench`, the one client that loads both products.

use std::time::Duration;

use bytesize::ByteSize;
use esker_tests::{Process, tools};
use serde::Deserialize;

use crate::topic::Topic;

#[derive(Debug, Deserialize)]
pub struct Report {
    pub bytes: u64,
    pub records: u64,
    pub mib_per_second: f64,
    pub records_per_second: f64,
    pub latency_ms: Latency,
    pub end_to_end_ms: Option<Latency>,
    pub errors: u64,
    last_error: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
}

/// A run that is under way.
pub struct Load(Process);

impl Load {
    /// `verb` is `produce` or `consume`, and `flags` are words with spaces between them.
    pub fn start(verb: &str, topic: &Topic, flags: &str) -> Load {
        let mut command = tools::esker();
        command.args(["bench", verb, &topic.name, "--json", "--bootstrap", &topic.bootstrap]);
        Load(Process::spawn(
            command.args([flags, &topic.flags].into_iter().flat_map(str::split_whitespace)),
        ))
    }

    pub fn produce_for(topic: &Topic, duration: Duration, flags: &str) -> Load {
        Load::start("produce", topic, &format!("--duration {}s {flags}", duration.as_secs()))
    }

    pub fn yielding_cores(self) -> Load {
        crate::machine::yield_cores(self.0.id());
        self
    }

    pub async fn finish(mut self) -> Report {
        let status = self.0.wait().await;
        assert!(status.success(), "`esker bench` failed ({status}): {}", self.0.stderr().trim());
        serde_json::from_str(&self.0.stdout()).expect("`esker bench` prints a report")
    }
}

impl Report {
    /// A figure from a run with failed batches would not be comparable.
    pub fn flawless(self) -> Report {
        assert!(self.errors == 0, "{} batches failed, lastly: {:?}", self.errors, self.last_error);
        self
    }
}

/// Writes flat out.
pub async fn produce(topic: &Topic, size: ByteSize) -> Report {
    Load::start("produce", topic, &format!("--size {}", size.0)).finish().await.flawless()
}

/// Reads and checks the whole topic, which must hold at least `records`.
pub async fn read_back(topic: &Topic, records: u64) -> Report {
    read_by_groups(topic, records, 1).await
}

/// Reads and checks the whole topic with several groups concurrently.
pub async fn read_by_groups(topic: &Topic, records: u64, groups: u64) -> Report {
    let readers = topic.partitions.len().min(8 / groups as usize);
    let (flags, records) = (format!("--groups {groups} --readers {readers}"), records * groups);
    let read = Load::start("consume", topic, &flags).finish().await;
    assert!(read.records >= records, "{} gave {} of {records} records", topic.name, read.records);
    read
}
