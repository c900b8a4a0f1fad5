//! What goes on while faults strike: idempotent writes, reads from every replica, commits, uploads
//! and evictions, and the stock clients. All that any of them is told goes into one history.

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
use crate::rover::Rover;
use crate::stock;
use crate::wait::{expect, until};

pub const TOPIC: &str = "load";
/// Fewer than the nodes, so that one of those only follows.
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
/// Between one round of a workload and its next. It keeps the history short.
pub const PACE: Duration = Duration::from_millis(100);

pub struct Load {
    addresses: Vec<String>,
    history: RefCell<History>,
}

impl Load {
    pub async fn prepare(cluster: &Cluster) -> Load {
        let client = cluster.client(1).await;
        create_topic(&client, TOPIC, PARTITIONS.len() as i32, SETTINGS).await;
        // Otherwise its members could disagree on where to start.
        client.commit(stock::GROUP, TOPIC, &PARTITIONS.map(|it| (it, 0)).into()).await.unwrap();
        Load { addresses: cluster.addresses.clone(), history: RefCell::default() }
    }

    /// Runs for as long as `story` does, which begins once every workload is under way.
    pub async fn during(&self, story: impl Future<Output = ()>) {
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
        let story = async {
            self.await_all_clients().await;
            story.await;
        };
        tokio::select! {
            () = Box::pin(story) => {}
            _ = Box::pin(workloads) => unreachable!("the load never ends"),
        }
    }

    /// Returns once writes, uploads and commits have gone on since the call.
    pub async fn await_service(&self) {
        let of_partitions =
            PARTITIONS.map(|it| [written(it), end(it, LATEST), end(it, LATEST_TIERED)]);
        let marks = [of_partitions.as_flattened(), &[committed()]].concat();
        // The first rise may be the late report of something older.
        self.await_rise(&marks).await;
        self.await_rise(&marks).await;
    }

    /// Like [`Load::await_service`], and the stock clients have gone on too.
    pub async fn await_all_clients(&self) {
        self.await_service().await;
        self.await_rise(&stock::marks()).await;
    }

    async fn await_rise(&self, marks: &[String]) {
        let latest = |name| self.history.borrow().latest(name);
        let before: Vec<_> = marks.iter().map(|name| (name, latest(name))).collect();
        until("no workload is stuck", async || {
            let stuck = before.iter().filter(|(name, was)| latest(name) <= *was);
            expect(stuck.collect::<Vec<_>>(), Vec::is_empty).map(drop)
        })
        .await;
    }

    /// Waits for the cluster to recover, and holds every replica and the bucket against the history.
    pub async fn check(&self, cluster: &Cluster) {
        cluster.await_health().await;
        self.await_all_clients().await;
        let history = self.history.borrow().clone();
        let look_up = async |it: &Client| it.offsets(TOPIC, &PARTITIONS, OffsetQuery::Latest).await;
        let ends = cluster.rover.insist("the ends are known", look_up).await;
        cluster.run(&["tier", "flush", TOPIC]).await;
        cluster.run(&["tier", "verify", TOPIC]).await;
        let published = read_bucket(&cluster.minio, TOPIC).await;

        let mut copies = Vec::new();
        for it in
            cluster.await_partitions(TOPIC, "has three replicas", |it| it.replicas.len() == 3).await
        {
            let (partition, end) = (it.index, ends[&it.index]);
            for id in it.replicas {
                let fetched = read_node(&cluster.nodes[&id], TOPIC, partition, end).await;
                let records =
                    fetched.into_iter().map(|it| Record::from_fetch(partition, it)).collect();
                copies.push(PartitionCopy { source: format!("node {id}"), partition, records });
            }
            let records =
                published.iter().filter(|it| it.partition == partition && it.offset < end);
            let records = records.cloned().collect();
            copies.push(PartitionCopy { source: "the bucket".to_owned(), partition, records });
        }
        history.assert_agrees_with(&copies);
        cluster.tell(format_args!("the checker is content, up to {ends:?}"));
    }

    /// Shows that the checks have covered evicted records too.
    pub async fn await_eviction(&self, cluster: &Cluster) {
        let look_up =
            async |it: &Client| it.offsets(TOPIC, &PARTITIONS, OffsetQuery::EarliestLocal).await;
        until("the oldest records have left the disks", async || {
            let starts = cluster.rover.insist("the local starts are known", look_up).await;
            expect(starts, |starts| starts.values().all(|&start| start > 0))
        })
        .await;
    }

    async fn write(&self, partition: i32) {
        let (rover, name) = (Rover::new(&self.addresses), written(partition));
        let patient = Client::connect(&self.addresses.join(",")).await.unwrap();
        let producer_id = new_producer_id(&patient).await;
        let (mut rng, mut sequence) = (Rng::with_seed(partition as u64), 0);
        let value = |number: i32| format!("writer-{partition}.{number} {}", "-".repeat(300));
        loop {
            // A producer that is new to a broker may start anywhere, so its first batch goes alone.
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
            // A retry repeats even the batches that were acknowledged, which must keep their offsets.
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
            rover.insist(&format!("partition {partition} takes sequence {sequence}"), send).await;
            sequence += count as i32 * RECORDS_PER_BATCH;
            self.history.borrow_mut().observe_counter(&name, sequence.into());
            sleep(PACE / 2).await;
        }
    }

    /// Follows the tail of one node's own copy, where a record that is not committed would show.
    async fn watch_replica(&self, address: &str, partition: i32) {
        let (reader, mut next) = (format!("a reader of {address}"), 0);
        loop {
            // The node may be down, behind or no longer a replica. Only what it serves counts.
            if let Ok(node) = Connection::open(address).await {
                while let Ok(records) = fetch(&node, TOPIC, partition, next).await {
                    for record in records.into_iter().map(|it| Record::from_fetch(partition, it)) {
                        next = record.offset + 1;
                        self.history.borrow_mut().observe(&reader, record);
                    }
                    sleep(PACE).await;
                }
            }
            sleep(PACE).await;
        }
    }

    async fn watch_ends(&self, partition: i32) {
        let rover = Rover::new(&self.addresses);
        for query in [LATEST, LATEST_TIERED].into_iter().cycle() {
            let (name, request) =
                (end(partition, query), list_offsets_request(TOPIC, partition, query));
            let look_up = async |client: &Client| {
                let response = client.leader(TOPIC, partition).await?.call(&request).await?;
                let answer = &response.topics[0].partitions[0];
                check(answer.error_code, None).map(|()| answer.offset)
            };
            let offset = rover.insist(&format!("{name} is known"), look_up).await;
            self.history.borrow_mut().observe_counter(&name, offset);
            sleep(PACE).await;
        }
    }

    /// What is acknowledged and what is read back make one series, so a lost commit is a fall.
    async fn commit(&self) {
        let (rover, name) = (Rover::new(&self.addresses), committed());
        for offset in 1.. {
            let offsets = Offsets::from([(0, offset)]);
            rover
                .insist("a commit is taken", async |it| it.commit(GROUP, TOPIC, &offsets).await)
                .await;
            self.history.borrow_mut().observe_counter(&name, offset);
            sleep(PACE).await;
            let found = rover.insist("a commit is read", async |it| commits(it, GROUP).await).await;
            self.history.borrow_mut().observe_counter(&name, found[0]);
        }
    }
}

/// A group's commit in each partition, or -1.
pub async fn commits(client: &Client, group: &str) -> Result<[i64; PARTITIONS.len()], Error> {
    let offsets = client.committed(group).await?.remove(TOPIC).unwrap_or_default();
    Ok(PARTITIONS.map(|partition| offsets.get(&partition).copied().unwrap_or(-1)))
}

fn written(partition: i32) -> String {
    format!("the count of writes to partition {partition}")
}

fn end(partition: i32, query: i64) -> String {
    format!("the {} of partition {partition}", if query == LATEST { "end" } else { "tiered end" })
}

fn committed() -> String {
    format!("the commit of group {GROUP}")
}
