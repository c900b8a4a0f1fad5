//! Producers that each commit small transactions, one after another, in the newer protocol.

use std::time::{Duration, Instant};

use esker_client::{Client, Connection, Consumer, NewTopic, OffsetQuery, check, text};
use esker_segment::batch::Builder;
use futures::future::join_all;
use kafka_protocol::ResponseError::{self, ConcurrentTransactions};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    EndTxnRequest, FindCoordinatorRequest, InitProducerIdRequest, ProduceRequest,
};

use crate::machine::now_ms;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};

pub const PARTITIONS: [i32; 2] = [0, 1];
/// Kafka syncs its own topics too, and does not idle while a transaction's markers are written.
pub const SYNCED: &str = "log.flush.interval.messages=1 add.partitions.to.txn.retry.backoff.ms=1";

pub async fn run(plan: &Plan, table: &mut Table) {
    let (duration, warming) = (plan.seconds(3), plan.seconds(15));
    table.note(format!(
        "A transaction writes one 1 KiB record to each of {} partitions, and commits. A round lasts \
         {duration:?}. Both sides sync, Kafka with `{SYNCED}`, and it is first warmed up for {warming:?}.",
        PARTITIONS.len()
    ));
    let mut sides = Vec::new();
    for product in plan.products() {
        let servers = Servers::start_with(product, 1, SYNCED).await;
        commit_rate(
            &servers,
            "warming",
            16,
            if product.needs_warming() { warming } else { duration },
        )
        .await;
        sides.push(servers);
    }
    for (work, producers) in [("1 producer", 1), ("16 producers", 16)] {
        for (turn, side) in plan.turns(sides.len()).enumerate() {
            let rate =
                commit_rate(&sides[side], &format!("{producers}-{turn}"), producers, duration)
                    .await;
            table
                .row(&format!("Transactions, {work}, a second"), Target::RatioAtLeast(1.0))
                .record(sides[side].product(), rate);
        }
    }
}

async fn commit_rate(servers: &Servers, topic: &str, producers: usize, duration: Duration) -> f64 {
    let client = servers.client().await;
    let new = NewTopic { partitions: Some(PARTITIONS.len() as i32), ..NewTopic::default() };
    client.create_topic(topic, &new).await.expect("a topic can be made");
    let producers =
        (0..producers).map(|number| Producer::start(servers, format!("{topic}-{number}")));
    let (mut producers, began) = (join_all(producers).await, Instant::now());
    let counts = producers.iter_mut().map(async |producer| {
        let mut count = 0;
        while began.elapsed() < duration {
            producer.end_one(topic, true).await;
            count += 1;
        }
        count
    });
    let count: usize = join_all(counts).await.into_iter().sum();
    let rate = count as f64 / began.elapsed().as_secs_f64();
    assert_eq!(read_back(&client, topic).await, count * PARTITIONS.len(), "records were committed");
    rate
}

async fn read_back(client: &Client, topic: &str) -> usize {
    let ends = client.offsets(topic, &PARTITIONS, OffsetQuery::End).await.expect("it has ends");
    let (mut consumer, mut count) =
        (Consumer::new(client, topic, PARTITIONS.map(|it| (it, 0)).into()), 0);
    while ends.iter().any(|(index, end)| consumer.positions()[index] < *end) {
        let fetched = consumer.poll().await.expect("it can be read");
        count +=
            fetched.iter().map(|it| it.records().expect("they are sound").len()).sum::<usize>();
    }
    count
}

pub struct Producer {
    broker: Connection,
    name: String,
    id: i64,
    epoch: i16,
}

fn is_done(code: i16) -> bool {
    let error = ResponseError::try_from_code(code);
    assert!(error.is_none_or(|it| it.is_retriable() || it == ConcurrentTransactions), "{error:?}");
    error.is_none()
}

impl Producer {
    pub async fn start(servers: &Servers, name: String) -> Producer {
        let broker = Connection::open(&servers.bootstrap()).await.expect("the broker is up");
        let find = FindCoordinatorRequest::default().with_key_type(1).with_key(text(&name));
        let init = InitProducerIdRequest::default().with_transactional_id(Some(text(&name)));
        let init = init.with_transaction_timeout_ms(60_000);
        let client = servers.client().await;
        let granted = client.retry(|| async {
            check(broker.call_at(3, &find).await?.error_code, None)?;
            let granted = broker.call(&init).await?;
            check(granted.error_code, None)
                .map(|()| (granted.producer_id.0, granted.producer_epoch))
        });
        let (id, epoch) = granted.await.expect("a producer can start");
        Producer { broker, name, id, epoch }
    }

    pub async fn end_one(&mut self, topic: &str, commits: bool) {
        let mut batch = Builder::new().producer(self.id, self.epoch, 0).transactional();
        batch.push(now_ms(), None, Some(&[0; 1024]), &[]);
        let data = PartitionProduceData::default().with_records(Some(batch.finish()));
        let data = PARTITIONS.map(|index| data.clone().with_index(index));
        let data =
            TopicProduceData::default().with_name(text(topic)).with_partition_data(data.into());
        let produce = ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000);
        let produce =
            produce.with_transactional_id(Some(text(&self.name))).with_topic_data(vec![data]);
        loop {
            let answers = self.broker.call_at(12, &produce).await.expect("it answers").responses;
            if answers[0].partition_responses.iter().all(|it| is_done(it.error_code)) {
                break;
            }
        }
        let end = EndTxnRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits);
        loop {
            let ended = self.broker.call_at(5, &end).await.expect("it answers");
            if is_done(ended.error_code) {
                (self.id, self.epoch) = (ended.producer_id.0, ended.producer_epoch);
                return;
            }
        }
    }
}
