//! A shard that holds many offsets, each with the most metadata.

use std::time::Duration;

use esker_client::{Client, Offsets, Positions};
use esker_metadata::catalog::shard_of;
use esker_tests::{WAIT_LIMIT, eventually};
use tokio::time::{Instant, sleep_until};

use super::NODES;
use crate::node::transactions::SYNCED;
use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::tails::store_counters::{self, PUT_BYTES};
use crate::tier::FarStore;
use crate::topic::Topic;

const TOPIC: &str = "read";
const PARTITIONS: i32 = 100;
const METADATA_BYTES: usize = 4096;
const COMMIT_INTERVAL: Duration = Duration::from_millis(5);

/// Groups of one shard. The first makes the timed commits, and the others fill the shard.
struct Groups {
    names: Vec<String>,
    /// Longer than the time between two checkpoints, or between two publications.
    duration: Duration,
}

impl Groups {
    fn new(plan: &Plan, table: &mut Table) -> Groups {
        let (count, duration) = (plan.count(700), plan.seconds(11));
        table.note(format!(
            "{count} groups of one shard commit {PARTITIONS} offsets each, with {METADATA_BYTES} \
             bytes of metadata. Before and after, another of its groups commits one offset every \
             {COMMIT_INTERVAL:?} for {duration:?}, timed from when each is due."
        ));
        let names = (0..).map(|number: u32| format!("readers-{number}"));
        let names = names.filter(|name| shard_of(name) == 0).take(count as usize + 1).collect();
        Groups { names, duration }
    }

    fn positions() -> Positions {
        let position = |index| ((TOPIC.to_owned(), index), (0, "m".repeat(METADATA_BYTES)));
        (0..PARTITIONS).map(position).collect()
    }

    async fn fill(&self, client: &Client) {
        let positions = Groups::positions();
        for name in &self.names[1..] {
            client.commit_positions(name, &positions).await.expect("the offsets are taken");
        }
    }

    async fn check(&self, client: &Client) {
        let positions = Groups::positions();
        for name in &self.names[1..] {
            let found = client.positions(name).await.expect("the offsets can be fetched");
            assert!(found == positions, "{name} has other offsets");
        }
    }

    async fn commit_one(&self, client: &Client) {
        let offsets = Offsets::from([(0, 0)]);
        client.commit(&self.names[0], TOPIC, &offsets).await.expect("a commit is taken");
    }

    async fn commit_p99_ms(&self, client: &Client) -> f64 {
        self.commit_one(client).await;
        let (mut due, mut times) = (Instant::now(), Vec::new());
        let end = due + self.duration;
        while due < end {
            sleep_until(due).await;
            // The timer's own lateness is not the server's, but waiting for the last commit is.
            let (began, late) = (Instant::now(), due.elapsed());
            self.commit_one(client).await;
            times.push(began.elapsed() + late.saturating_sub(Duration::from_millis(2)));
            due += COMMIT_INTERVAL;
        }
        times.sort();
        times[times.len() * 99 / 100].as_secs_f64() * 1000.0
    }

    /// Fills the shard, and returns the p99 that it then has.
    async fn compare(&self, servers: &Servers, table: &mut Table) -> f64 {
        Topic::create(servers, TOPIC, PARTITIONS, &[]).await;
        let client = connect(servers).await;
        let empty_ms = self.commit_p99_ms(&client).await;
        self.fill(&client).await;
        let full_ms = self.commit_p99_ms(&client).await;
        if servers.product() == Product::Esker {
            let row = table.row("Commit p99 in a full shard, ms", Target::RatioAtMost(2.0));
            row.esker(full_ms).against("Empty", empty_ms);
        }
        full_ms
    }
}

async fn connect(servers: &Servers) -> Client {
    servers.client().await.with_retry_timeout(WAIT_LIMIT)
}

async fn flush(client: &Client) {
    client.tier_flush(None).await.complete().expect("the shards are published");
}

pub async fn one_node(plan: &Plan, table: &mut Table) {
    let (groups, products) = (Groups::new(plan, table), plan.products());
    table.note(format!("Kafka has `{SYNCED}`."));
    for side in plan.turns(products.len()) {
        let full_ms = match products[side] {
            Product::Esker => publish_and_restore(&groups, table).await,
            Product::Kafka => {
                let servers = Servers::start_with(Product::Kafka, 1, SYNCED).await;
                groups.compare(&servers, table).await
            }
        };
        table.row("Commit p99 when full, ms", Target::None).record(products[side], full_ms);
    }
}

/// Returns the p99 of the full shard.
async fn publish_and_restore(groups: &Groups, table: &mut Table) -> f64 {
    let store = FarStore::start().await;
    let node = store.node().start().await;
    let (address, mut lost) = (node.http_address(), Servers::from(node));
    let full_ms = groups.compare(&lost, table).await;

    let client = connect(&lost).await;
    flush(&client).await;
    let before = store_counters::read(&address, PUT_BYTES).await;
    groups.commit_one(&client).await;
    flush(&client).await;
    let uploaded = store_counters::read(&address, PUT_BYTES).await - before;
    table.row("Uploaded for one more commit, KiB", Target::Under(1024.0)).esker(uploaded / 1024.0);

    lost.process(0).kill();
    let began = Instant::now();
    let restored = Servers::from(store.restore().await.start().await);
    let client = connect(&restored).await;
    groups.commit_one(&client).await;
    table.row("Restore to first commit, s", Target::None).esker(began.elapsed().as_secs_f64());
    groups.check(&client).await;
    full_ms
}

pub async fn three_nodes(plan: &Plan, table: &mut Table) {
    let groups = Groups::new(plan, table);
    for _ in plan.rounds() {
        let mut servers = Servers::start(Product::Esker, NODES).await;
        await_all_voters(&servers).await;
        groups.compare(&servers, table).await;

        servers.process(NODES - 1).kill();
        servers.wipe(NODES - 1).await;
        let began = Instant::now();
        servers.restart(NODES - 1).await;
        await_all_voters(&servers).await;
        let row = table.row("A wiped node is back in sync, s", Target::None);
        row.esker(began.elapsed().as_secs_f64());
        groups.check(&connect(&servers).await).await;
    }
}

async fn await_all_voters(servers: &Servers) {
    let client = connect(servers).await;
    eventually("the catalog and the shards have all their voters", async || {
        client.cluster_status().await.is_ok_and(|status| {
            status.moving == 0
                && status.leaderless_coordinators.is_empty()
                && status.under_replicated_coordinators.is_empty()
        })
    })
    .await;
}
