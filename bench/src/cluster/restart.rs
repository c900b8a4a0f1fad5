//! The effect of a rolling restart on producers.

use std::cell::Cell;
use std::time::{Duration, Instant};

use bytes::Bytes;
use esker_client::{Consumer, OffsetQuery, Producer, Record};
use esker_host::{Clock, SystemClock};
use esker_tests::WAIT_LIMIT;
use futures::future::join_all;
use tokio::time::sleep;

use super::NODES;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::Topic;

const PARTITIONS: i32 = 6;
const WRITE_PAUSE: Duration = Duration::from_millis(5);
/// Before each restart and after the last, so that leaders can move back.
const REST: Duration = Duration::from_secs(1);

/// One partition's producer. Each record's value is its number.
struct Writer<'a> {
    topic: &'a Topic,
    partition: i32,
    producer: Producer,
    acknowledged: Vec<Bytes>,
    failed: Vec<Bytes>,
}

pub async fn run(plan: &Plan, table: &mut Table) {
    table.note(format!(
        "A default topic of {PARTITIONS} partitions, each with an idempotent producer that pauses \
         {WRITE_PAUSE:?} between records. Each node in turn gets SIGTERM, starts again and catches \
         up. A write fails if its producer gives up."
    ));
    let mut servers = Servers::start(Product::Esker, NODES).await;
    for round in plan.rounds() {
        let topic = Topic::create(&servers, &format!("roll-{round}"), PARTITIONS, &[]).await;
        let mut writers = join_all((0..PARTITIONS).map(|it| Writer::new(&topic, it))).await;
        let stall = write_during(&mut writers, roll(&mut servers, &topic)).await;
        for writer in &writers {
            writer.check().await;
        }
        let failed: usize = writers.iter().map(|writer| writer.failed.len()).sum();
        table
            .row("Longest stall in a rolling restart, ms", Target::Under(500.0))
            .esker(stall.as_secs_f64() * 1000.0);
        table.row("Failed writes", Target::Never).esker(failed as f64);
    }
}

async fn roll(servers: &mut Servers, topic: &Topic) {
    for node in 0..NODES {
        sleep(REST).await;
        let status = servers.process(node).terminate().await;
        assert!(status.success(), "node {} ended with {status} at SIGTERM", node + 1);
        servers.restart(node).await;
        topic.await_in_sync(NODES).await;
    }
    sleep(REST).await;
}

/// The longest that any write took.
async fn write_during(writers: &mut [Writer<'_>], work: impl Future<Output = ()>) -> Duration {
    let done = &Cell::new(false);
    let writing = writers.iter_mut().map(|writer| async move {
        let mut longest = Duration::ZERO;
        while !done.get() {
            let began = Instant::now();
            writer.write().await;
            longest = longest.max(began.elapsed());
            sleep(WRITE_PAUSE).await;
        }
        longest
    });
    let (stalls, ()) = tokio::join!(join_all(writing), async {
        work.await;
        done.set(true);
    });
    stalls.into_iter().max().unwrap()
}

async fn producer(topic: &Topic) -> Producer {
    topic.expect("start a producer for", Producer::new(&topic.client, &topic.name).await)
}

impl Writer<'_> {
    async fn new(topic: &Topic, partition: i32) -> Writer<'_> {
        let producer = producer(topic).await;
        Writer { topic, partition, producer, acknowledged: Vec::new(), failed: Vec::new() }
    }

    async fn write(&mut self) {
        let value = Bytes::from((self.acknowledged.len() + self.failed.len()).to_string());
        let timestamp_ms = SystemClock.now_ms();
        let record = Record { timestamp_ms, value: Some(value.clone()), ..Record::default() };
        let sent = self.producer.send(Some(self.partition), &record).await;
        match sent.and(self.producer.flush().await) {
            Ok(()) => self.acknowledged.push(value),
            Err(error) => {
                eprintln!("A write to partition {} failed: {error}", self.partition);
                self.failed.push(value);
                self.producer = producer(self.topic).await;
            }
        }
    }

    /// Every acknowledged record is there, once and in order. One that failed may be there too.
    async fn check(&self) {
        let Writer { topic, partition, acknowledged, .. } = self;
        let Topic { name, client, .. } = topic;
        let end = client.offset(name, *partition, OffsetQuery::Latest).await;
        let end = topic.expect("find the end of", end);
        let mut consumer = Consumer::new(client, name, [(*partition, 0)].into());
        let (mut stored, began) = (Vec::new(), Instant::now());
        while consumer.positions()[partition] < end {
            assert!(began.elapsed() < WAIT_LIMIT, "{name}-{partition} is not served up to {end}");
            for fetched in topic.expect("read", consumer.poll().await) {
                let records = topic.expect("decode", fetched.records());
                stored.extend(records.into_iter().filter_map(|(_, record)| record.value));
            }
        }
        stored.retain(|value| !self.failed.contains(value));
        let mut places = 0..stored.len().max(acknowledged.len());
        if let Some(place) = places.find(|&place| stored.get(place) != acknowledged.get(place)) {
            let (stored, acknowledged) = (stored.get(place), acknowledged.get(place));
            panic!("{name}-{partition} holds {stored:?} where {acknowledged:?} was acknowledged");
        }
    }
}
