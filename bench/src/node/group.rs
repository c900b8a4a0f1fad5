//! How long a group of the consumer protocol takes to share out a topic.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use esker_client::{Connection, NewTopic, Offsets, text};
use futures::future::join_all;
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use tokio::time::sleep;

use super::transactions::SYNCED;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};

const TOPIC: &str = "shared";
const MEMBERS: usize = 100;
const SHARE: usize = 3;

pub async fn run(plan: &Plan, table: &mut Table) {
    table.note(format!(
        "{MEMBERS} members join at once, and the time runs until each has its {SHARE} partitions. \
         They heartbeat when they are told to, and at once after a change. Kafka has `{SYNCED}`, \
         and one untimed round first."
    ));
    let mut sides = Vec::new();
    for product in plan.products() {
        let servers = Servers::start_with(product, 1, SYNCED).await;
        let client = servers.client().await;
        let new = NewTopic { partitions: Some((MEMBERS * SHARE) as i32), ..NewTopic::default() };
        client.create_topic(TOPIC, &new).await.expect("a topic can be made");
        client.commit("early", TOPIC, &Offsets::from([(0, 0)])).await.expect("it coordinates");
        if product.needs_warming() {
            settle(&servers, "warming").await;
        }
        sides.push(servers);
    }
    for (turn, side) in plan.turns(sides.len()).enumerate() {
        let seconds = settle(&sides[side], &turn.to_string()).await;
        table
            .row(&format!("A group of {MEMBERS} settles, s"), Target::RatioAtMost(1.0))
            .record(sides[side].product(), seconds);
    }
}

async fn settle(servers: &Servers, group: &str) -> f64 {
    let (address, shares) = (servers.bootstrap(), RefCell::new(vec![Vec::new(); MEMBERS]));
    let brokers = join_all((0..MEMBERS).map(|_| Connection::open(&address))).await;
    let began = Instant::now();
    let members = brokers.into_iter().enumerate().map(async |(number, broker)| {
        let broker = broker.expect("the broker is up");
        let mut request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text(group))
            .with_member_id(text(&format!("member-{number}")))
            .with_rebalance_timeout_ms(300_000)
            .with_subscribed_topic_names(Some(vec![text(TOPIC)]))
            .with_topic_partitions(Some(Vec::new()));
        loop {
            let answer = broker.call_at(1, &request).await.expect("it answers");
            assert_eq!(answer.error_code, 0, "a heartbeat has failed");
            let topics = answer.assignment.into_iter().flat_map(|it| it.topic_partitions);
            let owned = topics.map(|it| {
                TopicPartitions::default().with_topic_id(it.topic_id).with_partitions(it.partitions)
            });
            let owned: Vec<_> = owned.collect();
            let mut share: Vec<i32> = owned.iter().flat_map(|it| it.partitions.clone()).collect();
            share.sort();
            (request.member_epoch, request.topic_partitions) = (answer.member_epoch, Some(owned));
            if std::mem::replace(&mut shares.borrow_mut()[number], share.clone()) == share {
                sleep(Duration::from_millis(answer.heartbeat_interval_ms as u64)).await;
            }
        }
    });
    let settled = async {
        while shares.borrow().iter().any(|share| share.len() != SHARE) {
            sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        _ = join_all(members) => unreachable!("members do not stop"),
        () = settled => {}
    }
    let distinct: BTreeSet<_> = shares.take().into_iter().flatten().collect();
    assert_eq!(distinct.len(), MEMBERS * SHARE, "a partition has two readers");
    began.elapsed().as_secs_f64()
}
