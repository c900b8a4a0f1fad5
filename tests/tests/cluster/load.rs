//! The workloads that run while faults are injected: idempotent writes, reads from every replica,
//! commits, uploads and evictions, and the stock clients. Every response that they receive goes
//! into one history.

use std::cell::RefCell;
use std::time::Duration;

use esker_client::{Client, Connection, Error, OffsetQuery, Offsets, check};
use esker_segment::batch::Builder;
use fastrand::Rng;
use futures::future::join_all;
use tokio::time::sleep;

use crate::checker::{History, PartitionCopy, Record};
use crate::cluster::Cluster;
use crate::log::{LATEST, LATEST_TIERED, create_topic, list_offsets_request, new_producer_id};
use crate::replicas::{fetch, read_bucket, read_node};
use crate::rotating_client::RotatingClient;
use crate::stock;
use crate::wait::{expect, until};

pub const TOPIC: &str = "load";
/// Fewer than the nodes, so that one node is only a follower.
pub const PARTITIONS: [i32; 2] = [0, 1];
const GROUP: &str = "tally";
const SETTINGS: &[(&str, &str)] = &[
    ("fragment.bytes", "65536"),
    ("fragment.ms", "500"),
    ("segment.ms", "1000"),
    ("local.retention.ms", "2000"),
];
const BATCHES_IN_FLIGHT_MAX: usize = 4;
const RECORDS_PER_BATCH: i32 = 2;
/// The pause between two rounds of a workload, which keeps the history short.
pub const ROUND_INTERVAL: Duration = Duration::from_millis(100);

pub struct Load {
    addresses: Vec<String>,
    history: RefCell<History>,
}

impl Load {
    pub async fn prepare(cluster: &Cluster) -> Load {
        let client = cluster.client(1).await;
        create_topic(&client, TOPIC, PARTITIONS.len() as i32, SETTINGS).await;
        // Otherwise the group's members could disagree on where to start.
        client
            .commit(stock::GROUP, TOPIC, &PARTITIONS.map(|partition| (partition, 0)).into())
            .await
            .unwrap();
        Load { addresses: cluster.addresses.clone(), history: RefCell::default() }
    }

    /// Runs the workloads until `scenario` ends. The scenario begins once every workload is under
    /// way.
    pub async fn during(&self, scenario: impl Future<Output = ()>) {
        let watchers = self
            .addresses
            .iter()
            .flat_map(|address| PARTITIONS.map(|partition| self.watch_replica(address, partition)));
        let workloads = async {
            tokio::join!(
                join_all(PARTITIONS.map(|partition| self.write(partition))),
                join_all(PARTITIONS.map(|partition| self.watch_ends(partition))),
                join_all(watchers),
                self.commit(),
                stock::run(&self.addresses, &self.history),
            )
        };
        let scenario = async {
            self.await_all_clients().await;
            scenario.await;
        };
        tokio::select! {
            () = Box::pin(scenario) => {}
            _ = Box::pin(workloads) => unreachable!("the load never ends"),
        }
    }

    /// Returns once writes, uploads and commits have all made progress since the call.
    pub async fn await_service(&self) {
        let of_partitions = PARTITIONS.map(|partition| {
            [
                writes_counter(partition),
                end_counter(partition, LATEST),
                end_counter(partition, LATEST_TIERED),
            ]
        });
        let counters = [of_partitions.as_flattened(), &[commit_counter()]].concat();
        // The first increase may be a late report of progress from before the call.
        self.await_increase(&counters).await;
        self.await_increase(&counters).await;
    }

    /// Like [`Load::await_service`], but also waits for the stock clients to make progress.
    pub async fn await_all_clients(&self) {
        self.await_service().await;
        self.await_increase(&stock::progress_counters()).await;
    }

    async fn await_increase(&self, counters: &[String]) {
        let latest = |name| self.history.borrow().latest(name);
        let before: Vec<_> = counters.iter().map(|name| (name, latest(name))).collect();
        until("no workload is stuck", async || {
            let stuck = before.iter().filter(|(name, was)| latest(name) <= *was);
            expect(stuck.collect::<Vec<_>>(), Vec::is_empty).map(drop)
        })
        .await;
    }

    /// Waits for the cluster to recover, and checks every replica and the bucket against the
    /// history.
    pub async fn check(&self, cluster: &Cluster) {
        cluster.await_health().await;
        self.await_all_clients().await;
        let history = self.history.borrow().clone();
        let look_up =
            async |client: &Client| client.offsets(TOPIC, &PARTITIONS, OffsetQuery::Latest).await;
        let ends = cluster.rotating_client.retry("the ends are known", look_up).await;
        cluster.run(&["tier", "flush", TOPIC]).await;
        cluster.run(&["tier", "verify", TOPIC]).await;
        let published = read_bucket(&cluster.minio, TOPIC).await;

        let mut copies = Vec::new();
        for metadata in cluster
            .await_partitions(TOPIC, "has three replicas", |partition| {
                partition.replicas.len() == 3
            })
            .await
        {
            let (partition, end) = (metadata.index, ends[&metadata.index]);
            for id in metadata.replicas {
                let fetched = read_node(&cluster.nodes[&id], TOPIC, partition, end).await;
                let records = fetched
                    .into_iter()
                    .map(|record| Record::from_fetch(partition, record))
                    .collect();
                copies.push(PartitionCopy { source: format!("node {id}"), partition, records });
            }
            let records = published
                .iter()
                .filter(|record| record.partition == partition && record.offset < end);
            let records = records.cloned().collect();
            copies.push(PartitionCopy { source: "the bucket".to_owned(), partition, records });
        }
        history.assert_agrees_with(&copies);
        cluster.log_step(format_args!("the checker found no violation up to {ends:?}"));
    }

    /// Shows that the checks have covered evicted records too.
    pub async fn await_eviction(&self, cluster: &Cluster) {
        let look_up = async |client: &Client| {
            client.offsets(TOPIC, &PARTITIONS, OffsetQuery::EarliestLocal).await
        };
        until("the oldest records have left the disks", async || {
            let starts = cluster.rotating_client.retry("the local starts are known", look_up).await;
            expect(starts, |starts| starts.values().all(|&start| start > 0))
        })
        .await;
    }

    async fn write(&self, partition: i32) {
        let (rotating_client, name) =
            (RotatingClient::new(&self.addresses), writes_counter(partition));
        let retrying_client = Client::connect(&self.addresses.join(",")).await.unwrap();
        let producer_id = new_producer_id(&retrying_client).await;
        let (mut rng, mut sequence) = (Rng::with_seed(partition as u64), 0);
        let value = |number: i32| format!("writer-{partition}.{number} {}", "-".repeat(300));
        loop {
            // A producer that is new to a broker may start at any sequence, so its first batch is
            // sent alone.
            let count = if sequence == 0 { 1 } else { rng.usize(1..=BATCHES_IN_FLIGHT_MAX) };
            let batches =
                (sequence..).step_by(RECORDS_PER_BATCH as usize).take(count).map(|first| {
                    let mut builder = Builder::new().producer(producer_id, 0, first);
                    for number in first..first + RECORDS_PER_BATCH {
                        let now_ms = jiff::Timestamp::now().as_millisecond();
                        builder.push(now_ms, None, Some(value(number).as_bytes()), &[]);
                    }
                    (first, builder.finish())
                });
            let batches: Vec<_> = batches.collect();
            // A retry repeats even the batches that were acknowledged, which must keep their
            // offsets.
            let send = async |client: &Client| {
                let (leader, mut replies) = (client.leader(TOPIC, partition).await?, Vec::new());
                for (first, batch) in &batches {
                    replies
                        .push((first, leader.produce(TOPIC, partition, -1, batch.clone()).await?));
                }
                for (first, reply) in replies {
                    for (number, offset) in (*first..first + RECORDS_PER_BATCH).zip(reply.await?..)
                    {
                        let record = Record { partition, offset, value: value(number) };
                        self.history.borrow_mut().observe(&format!("writer {partition}"), record);
                    }
                }
                Ok(())
            };
            rotating_client
                .retry(&format!("partition {partition} takes sequence {sequence}"), send)
                .await;
            sequence += count as i32 * RECORDS_PER_BATCH;
            self.history.borrow_mut().observe_counter(&name, sequence.into());
            sleep(ROUND_INTERVAL / 2).await;
        }
    }

    /// Follows the tail of one node's own copy, to catch the node serving an uncommitted record.
    async fn watch_replica(&self, address: &str, partition: i32) {
        let (reader, mut next) = (format!("a reader of {address}"), 0);
        loop {
            // The node may be down, behind or no longer a replica. Only what it serves counts.
            if let Ok(node) = Connection::open(address).await {
                while let Ok(records) = fetch(&node, TOPIC, partition, next).await {
                    for record in
                        records.into_iter().map(|record| Record::from_fetch(partition, record))
                    {
                        next = record.offset + 1;
                        self.history.borrow_mut().observe(&reader, record);
                    }
                    sleep(ROUND_INTERVAL).await;
                }
            }
            sleep(ROUND_INTERVAL).await;
        }
    }

    async fn watch_ends(&self, partition: i32) {
        let rotating_client = RotatingClient::new(&self.addresses);
        for query in [LATEST, LATEST_TIERED].into_iter().cycle() {
            let (name, request) =
                (end_counter(partition, query), list_offsets_request(TOPIC, partition, query));
            let look_up = async |client: &Client| {
                let response = client.leader(TOPIC, partition).await?.call(&request).await?;
                let answer = &response.topics[0].partitions[0];
                check(answer.error_code, None).map(|()| answer.offset)
            };
            let offset = rotating_client.retry(&format!("{name} is known"), look_up).await;
            self.history.borrow_mut().observe_counter(&name, offset);
            sleep(ROUND_INTERVAL).await;
        }
    }

    /// Acknowledged commits and the offsets read back go into one counter, so a lost commit shows
    /// as a decrease.
    async fn commit(&self) {
        let (rotating_client, name) = (RotatingClient::new(&self.addresses), commit_counter());
        for offset in 1.. {
            let offsets = Offsets::from([(0, offset)]);
            rotating_client
                .retry("a commit is accepted", async |client| {
                    client.commit(GROUP, TOPIC, &offsets).await
                })
                .await;
            self.history.borrow_mut().observe_counter(&name, offset);
            sleep(ROUND_INTERVAL).await;
            let found = rotating_client
                .retry("a commit is read", async |client| commits(client, GROUP).await)
                .await;
            self.history.borrow_mut().observe_counter(&name, found[0]);
        }
    }
}

/// A group's commit in each partition, or -1.
pub async fn commits(client: &Client, group: &str) -> Result<[i64; PARTITIONS.len()], Error> {
    let offsets = client.committed(group).await?.remove(TOPIC).unwrap_or_default();
    Ok(PARTITIONS.map(|partition| offsets.get(&partition).copied().unwrap_or(-1)))
}

fn writes_counter(partition: i32) -> String {
    format!("the count of writes to partition {partition}")
}

fn end_counter(partition: i32, query: i64) -> String {
    format!("the {} of partition {partition}", if query == LATEST { "end" } else { "tiered end" })
}

fn commit_counter() -> String {
    format!("the commit of group {GROUP}")
}
