//! A producer's latency, and the server's memory, beside clients whose requests cost very much.

use std::time::Instant;

use bytes::Bytes;
use esker_client::text;
use esker_segment::batch::{Builder, Compression};
use futures::future::{join, join_all};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, ProduceRequest};
use kafka_protocol::protocol::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::load::{self, Load};
use crate::machine::now_ms;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::Durability::Cached;
use crate::topic::Topic;
use crate::trial::spend;

const FLAGS: &str = "--rate 500 --record-size 100 --batch-size 0";
/// The topic that the large requests name.
const TOPIC: &str = "large";
const LATEST: i64 = -1;
/// Below what `docs/sizing.md` allows for these requests, with default flags.
const MEMORY_MIB_MAX: f64 = 512.0;

pub async fn run(plan: &Plan, table: &mut Table) {
    let duration = plan.seconds(3);
    table.note(format!(
        "`{FLAGS}` for {duration:?} to one cached partition, while other connections each send one \
         request over and over."
    ));
    let cases: [(&str, usize, Bytes); 4] = [
        ("ListOffsets that repeat a partition", 12, list_offsets(plan.count(390_000), 0)),
        ("ListOffsets of unknown partitions", 12, list_offsets(plan.count(150_000), 1)),
        ("Fetches that repeat a partition", 12, fetch(plan.count(290_000))),
        ("batches that inflate to 200 MiB", 60, produce(plan.count(200))),
    ];
    for product in plan.products() {
        let mut servers = Servers::start(product, 1).await;
        let (address, settings) = (servers.bootstrap(), Cached.settings(product));
        let named = Topic::create(&servers, TOPIC, 1, settings).await;
        let live = Topic::create(&servers, "live", 1, settings).await;
        // This gives the fetches records to read, and warms the server up.
        Load::produce_for(&named, duration, FLAGS).finish().await.flawless();
        let mut written = 0;
        for _ in plan.rounds() {
            for (name, connections, frame) in &cases {
                let until = Instant::now() + duration;
                let senders = join_all((0..*connections).map(|_| send(&address, frame, until)));
                let load = Load::produce_for(&live, duration, FLAGS).finish();
                let spent = spend(&mut servers, join(load, senders)).await;
                let (mut report, _) = spent.report;
                // Kafka may stall for longer than the producer waits.
                if product == Product::Esker {
                    report = report.flawless();
                }
                written += report.records;
                let beside = format!("beside {connections} connections of {name}");
                table
                    .row(&format!("Produce p99 {beside}, ms"), Target::Under(100.0))
                    .record(product, report.latency_ms.p99);
                table
                    .row(&format!("Memory {beside}, MiB"), Target::AtMost(MEMORY_MIB_MAX))
                    .record(product, spent.memory_mib);
            }
        }
        load::read_back(&live, written).await;
    }
}

/// Sends `frame` at least once, and reads each response.
async fn send(address: &str, frame: &[u8], until: Instant) {
    let mut stream = TcpStream::connect(address).await.unwrap();
    loop {
        stream.write_all(frame).await.unwrap();
        let size_bytes = stream.read_u32().await.expect("a large request is answered");
        stream.read_exact(&mut vec![0; size_bytes as usize]).await.unwrap();
        if Instant::now() >= until {
            return;
        }
    }
}

fn encoded<T: Request>(request: &T, version: i16) -> Bytes {
    esker_protocol::encode_request(request, version, 0, "bench").unwrap()
}

/// The partitions' indexes rise by `step`.
fn list_offsets(count: i32, step: i32) -> Bytes {
    let partitions = (0..count).map(|number| {
        ListOffsetsPartition::default().with_partition_index(number * step).with_timestamp(LATEST)
    });
    let topic =
        ListOffsetsTopic::default().with_name(text(TOPIC)).with_partitions(partitions.collect());
    encoded(&ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]), 1)
}

fn fetch(count: i32) -> Bytes {
    let partition = FetchPartition::default().with_partition_max_bytes(64 << 10);
    let partitions = vec![partition; count as usize];
    let topic = FetchTopic::default().with_topic(text(TOPIC)).with_partitions(partitions);
    encoded(&FetchRequest::default().with_topics(vec![topic]), 4)
}

fn produce(inflated_mib: i32) -> Bytes {
    let (mut batch, zeros) = (Builder::new().compression(Compression::Zstd), vec![0; 1 << 20]);
    for _ in 0..inflated_mib {
        batch.push(now_ms(), None, Some(&zeros[..]), &[]);
    }
    let data = PartitionProduceData::default().with_records(Some(batch.finish()));
    let topic = TopicProduceData::default().with_name(text(TOPIC)).with_partition_data(vec![data]);
    let request = ProduceRequest::default().with_acks(1).with_timeout_ms(60_000);
    encoded(&request.with_topic_data(vec![topic]), 8)
}
