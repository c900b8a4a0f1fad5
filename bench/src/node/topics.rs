//! Whether a new topic costs more when there are many already.

use std::ops::Range;

use esker_client::{Client, NewTopic};

use crate::plan::Plan;
use crate::servers::{Product, Servers};
use crate::table::{Table, Target};
use crate::tails::store_counters::{self, PUT_BYTES};
use crate::trial::spend;

const FLAT: Target = Target::RatioAtMost(1.2);
const FIRST: &str = "First 500";

pub async fn run(plan: &Plan, table: &mut Table) {
    let (sample, total) = (plan.count(500), 10 * plan.count(500));
    table.note(format!(
        "One client creates {total} topics of one partition, each after the last has a leader. \
         Kafka gets only the first {sample}. The uploads are all that the node sends to its store."
    ));
    for product in plan.rounds().flat_map(|_| plan.products()) {
        let mut servers = Servers::start(product, 1).await;
        let client = servers.client().await;
        let first_ms = cpu_ms_for_each(&mut servers, &client, 0..sample).await;
        table
            .row("CPU for each of the first 500 topics, ms", Target::None)
            .record(product, first_ms);
        if product == Product::Kafka {
            continue;
        }
        let first_bytes = uploaded_bytes(&servers).await;
        create(&client, sample..total - sample).await;
        let earlier_bytes = uploaded_bytes(&servers).await;
        let last_ms = cpu_ms_for_each(&mut servers, &client, total - sample..total).await;
        let all_bytes = uploaded_bytes(&servers).await;
        let listed = client.metadata(None).await.expect("the topics can be listed").topics;
        assert_eq!(listed.iter().filter(|topic| !topic.internal).count(), total as usize);

        let kib_each = |bytes: f64| bytes / 1024.0 / f64::from(sample);
        table
            .row("CPU for each of the last 500 of 5,000 topics, ms", FLAT)
            .esker(last_ms)
            .against(FIRST, first_ms);
        table
            .row("Uploaded for each of the last 500 of 5,000 topics, KiB", FLAT)
            .esker(kib_each(all_bytes - earlier_bytes))
            .against(FIRST, kib_each(first_bytes));
        table.row("Uploaded for all 5,000 topics, MB", Target::None).esker(all_bytes / 1e6);
    }
}

async fn create(client: &Client, numbers: Range<i32>) {
    let new = NewTopic { partitions: Some(1), replicas: Some(1), settings: Vec::new() };
    for name in numbers.map(|number| format!("topic-{number}")) {
        let created = client.create_topic(&name, &new).await;
        created.unwrap_or_else(|error| panic!("cannot create {name}: {error}"));
    }
}

async fn cpu_ms_for_each(servers: &mut Servers, client: &Client, numbers: Range<i32>) -> f64 {
    let count = f64::from(numbers.end - numbers.start);
    spend(servers, create(client, numbers)).await.cpu_seconds * 1000.0 / count
}

async fn uploaded_bytes(servers: &Servers) -> f64 {
    let Servers::Esker { nodes, .. } = servers else { panic!("only Esker has a store") };
    store_counters::read(&nodes[0].http_address(), PUT_BYTES).await
}
