//! How long very many partitions take to get leaders, after a restart and after a failover.

use std::time::{Duration, Instant};

use esker_client::{Client, OffsetQuery};
use esker_tests::WAIT_LIMIT;
use futures::future::join_all;
use kafka_protocol::messages::MetadataRequest;
use tokio::time::sleep;

use crate::acked_records::AckedRecords;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::topic::{Topic, UNTIERED};

const PARTITIONS_PER_TOPIC: i32 = 1000;
const TOPIC_PREFIX: &str = "many-";
/// An answer about every partition is costly to make.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Long enough for checkpoints, and for leaders to move to their preferred nodes.
const REST: Duration = Duration::from_secs(10);

/// `thousands` of partitions, each with a replica on all `nodes`.
pub async fn run(plan: &Plan, table: &mut Table, nodes: usize, thousands: u32) {
    let count = plan.count(thousands) * PARTITIONS_PER_TOPIC;
    table.note(format!(
        "{count} untiered partitions × {nodes} replica(s). The first {PARTITIONS_PER_TOPIC} hold a \
         record each. A time ends when Metadata names a live leader for every partition."
    ));
    let (mut servers, mut topics) = (Servers::start(Product::Esker, nodes).await, Vec::new());
    for number in 0..plan.count(thousands) {
        let name = format!("{TOPIC_PREFIX}{number}");
        let topic = Topic::create(&servers, &name, PARTITIONS_PER_TOPIC, &[UNTIERED]).await;
        topic.await_in_sync(nodes).await;
        topics.push(topic);
    }
    let acked = AckedRecords::open(&topics[0]).await;
    for _ in plan.rounds() {
        sleep(REST).await;
        let before = await_leaders(&servers.client().await, count, None).await;
        (0..nodes).for_each(|node| servers.process(node).kill());
        let began = Instant::now();
        for node in 0..nodes {
            servers.launch(node).await;
        }
        let client = servers.client().await;
        await_leaders(&client, count, None).await;
        let seconds = began.elapsed().as_secs_f64();
        table.row("Every node killed, to all led, s", Target::Under(60.0)).esker(seconds);
        join_all(topics.iter().map(|topic| topic.offsets(OffsetQuery::Latest))).await;
        let measure = "The same, until ListOffsets has been answered for each, s";
        table.row(measure, Target::Under(60.0)).esker(began.elapsed().as_secs_f64());

        sleep(REST).await;
        let elections = await_leaders(&client, count, None).await - before;
        table
            .row("Elections for each partition", Target::AtMost(1.2))
            .esker(elections as f64 / f64::from(count));
        if nodes > 1 {
            let began = Instant::now();
            servers.process(nodes - 1).kill();
            await_leaders(&client, count, Some(nodes as i32)).await;
            let seconds = began.elapsed().as_secs_f64();
            table.row("One node killed, to all led, s", Target::Under(3.0)).esker(seconds);
            servers.restart(nodes - 1).await;
        }
        acked.check(&topics[0], &topics[0].partitions).await;
    }
}

/// Waits until `count` partitions have a leader other than `dead`. Returns the sum of their epochs.
async fn await_leaders(client: &Client, count: i32, dead: Option<i32>) -> i64 {
    let (everything, began) = (MetadataRequest::default().with_topics(None), Instant::now());
    loop {
        let metadata =
            client.retry(|| async { client.any_broker().await?.call(&everything).await });
        let mut topics = metadata.await.map(|it| it.topics).unwrap_or_default();
        topics
            .retain(|it| it.name.as_ref().is_some_and(|it| it.as_str().starts_with(TOPIC_PREFIX)));
        let partitions = topics.iter().flat_map(|topic| &topic.partitions);
        let led = partitions.filter(|it| it.leader_id.0 >= 0 && Some(it.leader_id.0) != dead);
        let epochs = Vec::from_iter(led.map(|it| i64::from(it.leader_epoch)));
        if epochs.len() == count as usize {
            return epochs.iter().sum();
        }
        assert!(began.elapsed() < WAIT_LIMIT, "only {} of {count} have a leader", epochs.len());
        sleep(POLL_INTERVAL).await;
    }
}
