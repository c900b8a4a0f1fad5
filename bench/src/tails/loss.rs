//! How far back a restore loses acknowledged records, when a node is killed and its disk is gone.

use std::time::{Duration, Instant};

use esker_client::OffsetQuery;
use esker_host::Random;
use tokio::time::sleep;

use crate::acked_records::AckedRecords;
use crate::load;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::tier::FarStore;
use crate::topic::Topic;

const PARTITIONS: i32 = 10;
const WRITE_PAUSE: Duration = Duration::from_millis(20);
const SEED: u64 = 1;
/// The default time between two tail objects, so that a kill can come at any point of the cycle.
const KILL_SPREAD_MS: u64 = 3000;

pub async fn run(plan: &Plan, table: &mut Table) {
    // Longer than the target, or a node that uploads no tails would meet it too.
    let duration_min = plan.seconds(11);
    table.note(format!(
        "Each round has a new node and bucket, with the default settings. A producer writes a \
         record to each of {PARTITIONS} partitions, pauses for {WRITE_PAUSE:?}, and repeats. \
         SIGKILL comes after {duration_min:?} and a random part of {KILL_SPREAD_MS} ms (seed \
         {SEED}). An age runs from when the record was sent until the kill."
    ));
    let (random, mut worst) = (Random::seeded(SEED), Duration::ZERO);
    for _ in plan.rounds() {
        let duration = duration_min + Duration::from_millis(random.u64() % KILL_SPREAD_MS);
        let age = oldest_loss(table, duration).await;
        table.row("Age of the oldest record lost, s", Target::None).esker(age.as_secs_f64());
        worst = worst.max(age);
    }
    table.row("The same in the worst round, s", Target::Under(10.0)).esker(worst.as_secs_f64());
}

/// Kills a node that has been written to for `duration`, and restores it. Returns the age of the
/// oldest record that is missing, or zero if none is.
async fn oldest_loss(table: &mut Table, duration: Duration) -> Duration {
    let store = FarStore::start().await;
    let mut lost = Servers::from(store.node().start().await);
    let mut topic = Topic::create(&lost, "steady", PARTITIONS, &[]).await;
    let began = Instant::now();
    let mut acked = AckedRecords::open(&topic).await;
    // Even a shrunk run then finds the topic in the bucket.
    topic.flush().await;
    store.recede(table);

    // When the records at each offset were sent.
    let mut sent = vec![began];
    while began.elapsed() < duration {
        sleep(WRITE_PAUSE).await;
        sent.push(Instant::now());
        acked.write(&topic, &topic.partitions).await;
    }
    let written = topic.offsets(OffsetQuery::Latest).await;
    assert_eq!(written, sent.len() as i64 * i64::from(PARTITIONS), "a retry has shifted offsets");
    lost.process(0).kill();
    let killed = Instant::now();

    let restored = Servers::from(store.restore().await.start().await);
    (topic.client, topic.bootstrap) = (restored.client().await, restored.bootstrap());
    let ends = topic.client.offsets(&topic.name, &topic.partitions, OffsetQuery::Latest).await;
    let ends = topic.expect("list the offsets of", ends);
    let survivors: i64 = ends.values().sum();
    assert!(survivors <= written, "{survivors} records came back, of {written}");
    load::read_back(&topic, survivors as u64).await;
    let first_lost = ends.into_values().min().expect("the topic has partitions");
    sent.get(first_lost as usize).map_or(Duration::ZERO, |&time| killed.duration_since(time))
}
