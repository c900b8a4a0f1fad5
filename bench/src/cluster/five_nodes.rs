//! From the death of two of five nodes until groups commit and topics change again.

use std::time::Instant;

use esker_client::Offsets;
use futures::future::join_all;

use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Topic;

const NODES: usize = 5;
/// The rounds take these in turn.
const PAIRS: [[usize; 2]; 3] = [[0, 1], [3, 4], [0, 2]];
/// Their names cover all of Esker's shards.
const GROUPS: usize = 8;
const KAFKA_PROPERTIES: &str = "offsets.topic.replication.factor=5 offsets.topic.num.partitions=4";

pub async fn run(plan: &Plan, table: &mut Table) {
    table.note(format!(
        "{NODES} nodes, of which two get SIGKILL at once: first the lowest ids, and other pairs in \
         later rounds. Kafka has `{KAFKA_PROPERTIES}`, and every broker is a controller."
    ));
    for product in plan.products() {
        let mut servers = Servers::start_with(product, NODES, KAFKA_PROPERTIES).await;
        let topic = Topic::create(&servers, "events", 1, &[]).await;
        let offsets_topic = Topic {
            name: "__consumer_offsets".to_owned(),
            partitions: Vec::new(),
            client: topic.client.clone(),
            bootstrap: servers.bootstrap(),
            flags: String::new(),
        };
        for (round, pair) in plan.rounds().zip(PAIRS.into_iter().cycle()) {
            let offset = 2 * i64::from(round);
            commit_all(&topic, offset).await;
            offsets_topic.await_in_sync(NODES).await;

            let began = Instant::now();
            pair.into_iter().for_each(|node| servers.process(node).kill());
            let committing = async {
                commit_all(&topic, offset + 1).await;
                began.elapsed().as_secs_f64()
            };
            let altering = async {
                topic.set("retention.ms", &(86_400_000 + round).to_string()).await;
                began.elapsed().as_secs_f64()
            };
            let (committed, altered) = futures::future::join(committing, altering).await;
            let target = Target::Under(3.0);
            table
                .row("Two killed to a commit in every group, s", target)
                .record(product, committed);
            table.row("Two killed to a change of a topic, s", target).record(product, altered);

            if round + 1 < plan.rounds().end {
                restart(&mut servers, pair).await;
            }
        }
    }
}

async fn commit_all(topic: &Topic, offset: i64) {
    let commits = (0..GROUPS).map(|number| async move {
        let (group, offsets) = (format!("group-{number}"), Offsets::from([(0, offset)]));
        let committed = topic.client.commit(&group, &topic.name, &offsets).await;
        committed.unwrap_or_else(|error| panic!("{group} cannot commit: {error}"));
    });
    join_all(commits).await;
}

async fn restart(servers: &mut Servers, pair: [usize; 2]) {
    match servers {
        Servers::Esker { nodes, .. } => {
            for node in pair {
                nodes[node].restart().await;
            }
        }
        Servers::Kafka(kafka) => kafka.restart_all(&pair).await,
    }
}
