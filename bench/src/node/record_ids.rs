//! HTTP publishes with an `id`: ten minutes' worth at 1,000 a second, and then up to the limit.

use std::ops::Range;
use std::time::{Duration, Instant};

use esker_tests::http::{Response, send};
use esker_tests::{Esker, eventually};
use serde_json::{Value, json};

use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{Topic, UNTIERED};

const WINDOW_IDS: u32 = 600_000;
const IDS_MAX: i32 = 1_000_000;
const REQUEST_IDS: i32 = 5000;
/// A checkpoint writes the newest run of ids, which has up to 16,384 of 18 bytes, and little else.
const RUN_KIB_MAX: f64 = 300.0;
/// A checkpoint is due 5 seconds after a change.
const CHECKPOINT_WAIT: Duration = Duration::from_secs(7);

/// Tries again while the node has no leader for the partition.
async fn publish(address: &str, ids: Range<i32>) -> Response {
    let body = Value::from_iter(ids.map(|it| json!({"id": it.to_string(), "value": it})));
    let (body, mut answer) = (body.to_string(), None);
    eventually("a publish is answered", async || {
        let sent = send(address, "POST", "/v1/topics/ids/records", &[], body.as_bytes()).await;
        answer.insert(sent.expect("the node answers")).status != 503
    })
    .await;
    answer.unwrap()
}

/// Returns how many of the ids were answered with another offset than their own number.
async fn publish_all(address: &str, ids: Range<i32>) -> usize {
    let mut misplaced = 0;
    for first in ids.clone().step_by(REQUEST_IDS as usize) {
        let part = first..ids.end.min(first + REQUEST_IDS);
        let answer = publish(address, part.clone()).await;
        assert_eq!(answer.status, 200, "{}", answer.body);
        let places = answer.json();
        misplaced +=
            part.filter(|id| places["records"][(id - first) as usize]["offset"] != *id).count();
    }
    misplaced
}

fn state_bytes(servers: &Servers) -> u64 {
    let files = esker_tests::files_under(&servers.data_directory(0));
    files.iter().filter(|(name, _)| name.ends_with(".state")).map(|(_, size)| size).sum()
}

pub async fn run(plan: &Plan, table: &mut Table) {
    let count = plan.count(WINDOW_IDS);
    table.note(format!(
        "{count} records with ids go to one partition, flat out and {REQUEST_IDS} in a request."
    ));
    for _ in plan.rounds() {
        let node = Esker::new().start().await;
        let (address, mut servers) = (node.http_address(), Servers::from(node));
        Topic::create(&servers, "ids", 1, &[UNTIERED]).await;
        let idle_mib = servers.measure(machine::anonymous_mib)[0];
        let began = Instant::now();
        assert_eq!(publish_all(&address, 0..count).await, 0, "the ids are not in order");
        let per_second = f64::from(count) / began.elapsed().as_secs_f64();
        table
            .row("Published, ids a second", Target::RatioAtLeast(1.0))
            .esker(per_second)
            .against("The promised rate", 1000.0);

        tokio::time::sleep(CHECKPOINT_WAIT).await;
        let before_bytes = state_bytes(&servers);
        publish_all(&address, count..count + 1).await;
        tokio::time::sleep(CHECKPOINT_WAIT).await;
        let written_bytes = state_bytes(&servers).saturating_sub(before_bytes);
        table
            .row("Checkpoints after one more id, KiB", Target::Under(RUN_KIB_MAX))
            .esker(written_bytes as f64 / 1024.0);
        table
            .row("Rise in memory, MiB", Target::None)
            .esker(servers.measure(machine::anonymous_mib)[0] - idle_mib);

        servers.process(0).kill();
        servers.restart(0).await;
        let written_twice = publish_all(&address, 0..count).await;
        table.row("Ids written twice after SIGKILL", Target::Never).esker(written_twice as f64);

        if !plan.is_shrunk() {
            publish_all(&address, count + 1..IDS_MAX).await;
            let refusal = publish(&address, IDS_MAX..IDS_MAX + 1).await;
            assert_eq!(refusal.status, 429, "beyond the limit: {}", refusal.body);
            assert_eq!(publish_all(&address, 0..1).await, 0, "a duplicate at the limit");
        }
    }
}
