//! Queues: against Kafka's share groups, with a deep backlog, and under a flood.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use esker_api_types::queue::{Delivery, Position, QueueCommand};
use esker_client::{Client, Producer, Record, text};
use esker_protocol::message;
use esker_tests::{Process, tools};
use futures::future::join_all;
use kafka_protocol::messages::DescribeShareGroupOffsetsRequest;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use tokio::time::{interval, sleep};

use super::tools::{JVM_OPTIONS, fields};
use super::transactions::SYNCED;
use crate::load::Load;
use crate::machine;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::Topic;
use crate::trial::{PARTITIONS, spend};

/// Without this setting, Kafka's consumers would wait five seconds for their partitions.
const PROMPT: &str =
    "group.share.min.heartbeat.interval.ms=100 group.share.heartbeat.interval.ms=200";
const SHALLOW: u32 = 50_000;
const DEEP: u32 = 50_000_000;

/// Gives the number of records.
async fn fill(topic: &Topic, records: u64, record_bytes: u64) -> u64 {
    let flags = format!(
        "--size {} --record-size {record_bytes} --batch-size 16KiB",
        records * record_bytes
    );
    Load::start("produce", topic, &flags).finish().await.flawless().records
}

async fn configure(client: &Client, queue: &str, settings: &str) {
    let pairs = settings.split(' ').map(|setting| setting.split_once('=').unwrap());
    let changes: Vec<_> =
        pairs.map(|(key, value)| (key.to_owned(), Some(value.to_owned()))).collect();
    client.alter_group_settings(queue, &changes, false).await.expect("the settings are sound");
}

async fn pull(client: &Client, limit: u32) -> Vec<Delivery> {
    let order =
        QueueCommand::Pull { limit: Some(limit), wait_ms: 200, lease_ms: None, worker: None };
    client.deliveries("q", order).await.expect("it delivers")
}

async fn ack(client: &Client, deliveries: Vec<Delivery>) {
    let leases: Vec<_> = deliveries.into_iter().filter_map(|it| it.lease).collect();
    if !leases.is_empty() {
        assert_eq!(
            client.settle("q", QueueCommand::Ack { leases }).await.expect("it settles"),
            [""; 0]
        );
    }
}

pub async fn shares(plan: &Plan, table: &mut Table) {
    let records = plan.count(4_000_000) as u64;
    table.note(format!(
        "`ShareConsumerPerformance` with four consumers and its defaults, on {records} records of 100 bytes in \
         16 KiB batches. Both sync each acknowledgement. Kafka has `{SYNCED} {PROMPT}`, and two untimed rounds first."
    ));
    let mut sides = Vec::new();
    for product in plan.products() {
        let mut servers = Servers::start_with(product, 1, &format!("{SYNCED} {PROMPT}")).await;
        let topic = Topic::create(&servers, "jobs", PARTITIONS, &[]).await;
        let records = fill(&topic, records, 100).await;
        for round in (0..2).filter(|_| product.needs_warming()) {
            share(&mut servers, &topic, &format!("warming-{round}"), records).await;
        }
        sides.push((servers, topic, records));
    }
    for (turn, side) in plan.turns(sides.len()).enumerate() {
        let (servers, topic, records) = &mut sides[side];
        let (rate, cpu_seconds) = share(servers, topic, &turn.to_string(), *records).await;
        table
            .row("Share consumers, records a second", Target::RatioAtLeast(1.5))
            .record(servers.product(), rate);
        let cost = table.row("Share consumers, server CPU µs a record", Target::None);
        cost.record(servers.product(), cpu_seconds * 1e6 / *records as f64);
    }
}

async fn share(servers: &mut Servers, topic: &Topic, group: &str, records: u64) -> (f64, f64) {
    configure(&topic.client, group, "share.auto.offset.reset=earliest").await;
    let mut tool = tools::java(&JVM_OPTIONS, "org.apache.kafka.tools.ShareConsumerPerformance");
    tool.args(["--bootstrap-server", &topic.bootstrap, "--topic", &topic.name, "--group", group]);
    tool.args([
        "--num-records",
        &records.to_string(),
        "--threads",
        "4",
        "--timeout",
        "100000",
        "--hide-header",
    ]);
    let spent = spend(servers, Process::run(&mut tool, "")).await;
    let request = message!(DescribeShareGroupOffsetsRequest {
        groups: [DescribeShareGroupOffsetsRequestGroup { group_id: (text(group)), topics: (None) }]
    });
    let answer = topic.client.coordinator(group).await.unwrap().call(&request).await.unwrap();
    let partitions = answer.groups.iter().flat_map(|it| &it.topics).flat_map(|it| &it.partitions);
    let acknowledged: i64 = partitions.map(|it| it.start_offset).sum();
    assert!(
        acknowledged as u64 >= records * 9 / 10,
        "only {acknowledged} of {records} are acknowledged"
    );
    (fields(&spent.report, [5, 4]).1, spent.cpu_seconds)
}

pub async fn backlog(plan: &Plan, table: &mut Table) {
    let (step, passes) = (u64::from(SHALLOW), 4);
    table.note(format!(
        "Records of 32 bytes in one partition, all in a directory store and none on disk. In each of {passes} passes \
         {step} are added, and then four workers pull and acknowledge as many, 500 at a time. Memory is anonymous."
    ));
    let mut sides = Vec::new();
    for waiting in [plan.count(DEEP), plan.count(SHALLOW)] {
        let mut servers = Servers::start(Product::Esker, 1).await;
        let topic = Topic::create(&servers, "jobs", 1, &[]).await;
        configure(&topic.client, "q", "queue.topics=jobs share.auto.offset.reset=earliest").await;
        fill(&topic, waiting as u64, 32).await;
        topic.evict().await;
        // Memory that the load left in buffers must not count as a cost of the backlog.
        servers.process(0).terminate().await;
        servers.restart(0).await;
        sides.push((servers, topic));
    }
    for side in plan.turns(2) {
        let ((servers, topic), mut took) = (&mut sides[side], Duration::ZERO);
        for _ in 0..passes {
            fill(topic, step, 32).await;
            topic.evict().await;
            let (left, began) = (&Cell::new(SHALLOW), Instant::now());
            join_all([(); 4].map(|()| topic.client.with_own_connections()).iter().map(
                async |client| {
                    while let limit @ 1.. = left.get().min(500) {
                        left.set(left.get() - limit);
                        let deliveries = pull(client, limit).await;
                        left.set(left.get() + limit - deliveries.len() as u32);
                        ack(client, deliveries).await;
                    }
                },
            ))
            .await;
            took += began.elapsed();
        }
        let rate = table.row("50 million waiting, records a second", Target::RatioAtLeast(0.84));
        rate.side(side, "With 50,000", (step * passes) as f64 / took.as_secs_f64());
        let memory = table.row("50 million waiting, memory MiB", Target::RatioAtMost(1.2));
        memory.side(side, "With 50,000", servers.measure(machine::anonymous_mib)[0]);
    }
}

pub async fn priority(plan: &Plan, table: &mut Table) {
    const SETTINGS: &str =
        "queue.topics=high,low queue.order=strict queue.max.leased=16 queue.reserved=high=4";
    let time = plan.seconds(6);
    table.note(format!(
        "Sixteen workers take 10 ms a job, with `{SETTINGS}`. For {time:?}, 100 urgent jobs a second are timed from \
         being sent to being delivered. The flood is 20,000 other jobs a second."
    ));
    let servers = Servers::start(Product::Esker, 1).await;
    let [high, low] = [
        Topic::create(&servers, "high", 1, &[]).await,
        Topic::create(&servers, "low", 1, &[]).await,
    ];
    configure(&high.client, "q", SETTINGS).await;
    for side in plan.turns(2) {
        high.client
            .order(
                "q",
                QueueCommand::Seek {
                    to: Position::Latest,
                    topics: vec!["high".into(), "low".into()],
                },
            )
            .await
            .unwrap();
        let flood =
            (side == 0).then(|| Load::produce_for(&low, time, "--record-size 100 --rate 20000"));
        let (began, count, waits) =
            (Instant::now(), time.as_millis() as usize / 10, RefCell::new(Vec::new()));
        let workers = join_all((0..16).map(async |_| {
            let client = high.client.with_own_connections();
            while waits.borrow().len() < count {
                let deliveries = pull(&client, 1).await;
                for delivery in &deliveries {
                    let sent =
                        delivery.record["value"].as_str().filter(|_| delivery.topic == "high");
                    waits.borrow_mut().extend(
                        sent.map(|it| began.elapsed().as_secs_f64() - it.parse::<f64>().unwrap()),
                    );
                    sleep(Duration::from_millis(10)).await;
                }
                ack(&client, deliveries).await;
            }
        }));
        let sending = async {
            let (mut producer, mut pace) = (
                Producer::new(&high.client, "high").await.unwrap(),
                interval(Duration::from_millis(10)),
            );
            for _ in 0..count {
                pace.tick().await;
                let value = Some(began.elapsed().as_secs_f64().to_string().into());
                producer
                    .send(
                        None,
                        &Record { timestamp_ms: machine::now_ms(), value, ..Record::default() },
                    )
                    .await
                    .unwrap();
                producer.flush().await.unwrap();
            }
        };
        tokio::join!(workers, sending);
        if let Some(flood) = flood {
            flood.finish().await.flawless();
            assert!(high.client.queue("q").await.unwrap().counts.ready > 0, "the flood was none");
        }
        let mut waits = waits.take();
        waits.sort_by(f64::total_cmp);
        for (name, percent, target) in
            [("p50", 50, Target::None), ("p99", 99, Target::RatioAtMost(2.0))]
        {
            let row = table.row(&format!("Urgent work under a flood, {name} wait ms"), target);
            row.side(side, "Quiet", waits[waits.len() * percent / 100] * 1000.0);
        }
    }
}
