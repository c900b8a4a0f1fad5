//! One side's turn: a new topic is loaded, read back and deleted, and the servers' cost is noted.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytesize::ByteSize;
use esker_tests::{eventually, files_under};

use crate::acked_records::AckedRecords;
use crate::load::{self, Load, Report};
use crate::machine::{self, gib};
use crate::servers::{Product, Servers};
use crate::topic::{Durability, Topic};

pub const PARTITIONS: i32 = 6;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

pub struct Trial<'a> {
    pub servers: &'a mut Servers,
    pub topic: Topic,
    acked: AckedRecords,
    written_bytes: u64,
    written_records: u64,
    is_read: bool,
}

/// The result of some work, and its cost to the servers.
pub struct Measured<T = Report> {
    pub report: T,
    pub cpu_seconds: f64,
    /// The most that any one node was seen to hold, mapped files aside.
    pub memory_mib: f64,
}

impl Measured {
    pub fn cpu_seconds_per_gib(&self) -> f64 {
        self.cpu_seconds / gib(self.report.bytes)
    }

    pub fn cpu_us_per_record(&self) -> f64 {
        self.cpu_seconds * 1e6 / self.report.records as f64
    }
}

pub async fn spend<T>(servers: &mut Servers, work: impl Future<Output = T>) -> Measured<T> {
    let (before, mut work, mut memory_mib) = (servers.cpu_seconds(), pin!(work), 0.0);
    loop {
        let done = tokio::time::timeout(SAMPLE_INTERVAL, &mut work).await;
        memory_mib = servers.measure(machine::anonymous_mib).into_iter().fold(memory_mib, f64::max);
        if let Ok(report) = done {
            return Measured { report, cpu_seconds: servers.cpu_seconds() - before, memory_mib };
        }
    }
}

/// In either product's segment files.
fn logged_bytes(directory: &Path) -> u64 {
    let is_segment = |name: &str| name.ends_with(".segment") || name.ends_with(".log");
    files_under(directory).iter().filter(|(name, _)| is_segment(name)).map(|file| file.1).sum()
}

impl Trial<'_> {
    /// Readies the machine for a run that will store about `size` on each node.
    pub async fn begin(
        servers: &mut Servers,
        partitions: i32,
        durability: Durability,
        size: ByteSize,
    ) -> Trial<'_> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("trial-{}", COUNT.fetch_add(1, Relaxed));
        let settings = durability.settings(servers.product());
        let topic = Topic::create(servers, &name, partitions, settings).await;
        let acked = AckedRecords::open(&topic).await;
        topic.await_in_sync(servers.count()).await;
        machine::level(size * servers.count() as u64);
        Trial { servers, topic, acked, written_bytes: 0, written_records: 0, is_read: false }
    }

    pub fn product(&self) -> Product {
        self.servers.product()
    }

    /// `flags` are those of `esker bench produce`.
    pub async fn produce(&mut self, flags: &str) -> Measured {
        let nodes = (0..self.servers.count()).filter(|_| self.servers.count() > 1);
        let replicas: Vec<_> = nodes.map(|node| self.servers.data_directory(node)).collect();
        let load = async {
            let report = Load::start("produce", &self.topic, flags).finish().await.flawless();
            // Esker answers before its slowest replica has done the work.
            let has_all = |replica: &PathBuf| logged_bytes(replica) >= report.bytes;
            eventually("every replica has the records", async || replicas.iter().all(has_all))
                .await;
            report
        };
        let spent = spend(self.servers, load).await;
        self.wrote(spent.report.bytes, spent.report.records);
        spent
    }

    /// Notes what some other client has written.
    pub fn wrote(&mut self, size_bytes: u64, records: u64) {
        self.written_bytes += size_bytes;
        self.written_records += records;
        self.is_read = false;
    }

    pub async fn consume(&mut self, groups: u64) -> Measured {
        self.is_read = true;
        spend(self.servers, load::read_by_groups(&self.topic, self.written_records, groups)).await
    }

    pub async fn end(mut self) {
        if !self.is_read {
            self.consume(1).await;
        }
        self.acked.check(&self.topic, &self.topic.partitions).await;
        self.topic.delete(self.servers, self.written_bytes).await;
    }
}

/// A whole trial that only produces.
pub async fn produce(
    servers: &mut Servers,
    partitions: i32,
    durability: Durability,
    size: ByteSize,
    flags: &str,
) -> Measured {
    let mut trial = Trial::begin(servers, partitions, durability, size).await;
    let spent = trial.produce(flags).await;
    trial.end().await;
    spent
}
