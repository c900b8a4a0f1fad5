//! Checks that everything that `write.rs` stored is still there.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use esker_access::scram::Hash;
use esker_client::{Client, OffsetQuery};
use esker_tests::{Esker, Port, Process, WAIT_LIMIT, assert_has, eventually};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::transactional_producer::TransactionalProducer;
use super::{PASSWORD, WEBHOOK_KEY, client, esker, post, pull};
use crate::security::password_login;

/// Which part of the cluster's data survives. The bucket lacks everything that `write_late` wrote,
/// and the topics that are not tiered.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Disks,
    Bucket,
}

pub async fn everything(node: &Esker, webhook_port: &Port, source: Source) {
    let client = client(node).await;
    end_open_transaction(&client, source).await;
    records(source, async |arguments| esker(node, &format!("consume {arguments}")).await).await;
    groups(&client, source).await;
    queue(node).await;
    webhook(node, webhook_port).await;
    user(node, "ann", "events").await;
    if source == Source::Disks {
        user(node, "late-user", "ledger").await;
        assert_eq!(esker(node, "consume untiered").await, lines(0..30));
        assert_eq!(esker(node, "consume late-topic --partition 3").await, lines(0..5));
    }
    accepts_more_records(node, source).await;
    esker(node, "tier verify").await;
}

fn lines(numbers: Range<i32>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

fn end_of_events(source: Source) -> i32 {
    if source == Source::Disks { 250 } else { 200 }
}

/// The open transaction may have timed out by now. If not, a new producer with the same
/// transactional id aborts it.
async fn end_open_transaction(client: &Client, source: Source) {
    TransactionalProducer::start(client, "payer").await;
    // Each record and each marker takes an offset. A restore may abort without a marker.
    let end = if source == Source::Disks { 12 } else { 7 };
    eventually("no transaction is open", async || {
        client.offset("ledger", 0, OffsetQuery::Latest).await.unwrap() >= end
    })
    .await;
}

/// `read` takes the arguments of `esker consume` or `esker replay`, and returns what the command
/// prints.
pub async fn records(source: Source, read: impl AsyncFn(&str) -> String) {
    assert_eq!(read("events --partition 0").await, lines(0..end_of_events(source)));
    assert_eq!(read("events --partition 1").await, lines(5..20));
    assert_eq!(read("jobs").await, lines(0..10));
    assert_eq!(read("work.dead").await, lines(3..5));

    let mut committed = vec!["committed-1", "committed-2"];
    let mut accounts = vec![json!([2, "c", "3"]), json!([3, "a", "4"]), json!([4, "b", null])];
    if source == Source::Disks {
        committed.push("late-committed");
        accounts.push(json!([5, "late", "5"]));
    }
    assert_eq!(Vec::from_iter(read("ledger").await.lines()), committed);
    let found = read("accounts --json").await;
    let found = found.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let found = found.map(|record| json!([record["offset"], record["key"], record["value"]]));
    assert_eq!(Vec::from_iter(found), accounts);
}

async fn groups(client: &Client, source: Source) {
    // The offset that the open transaction had staged must not be committed.
    assert_eq!(client.committed("audit").await.unwrap()["events"], [(0, 120), (1, 7)].into());
    if source == Source::Disks {
        assert_eq!(client.committed("late-group").await.unwrap()["events"], [(0, 240)].into());
    }
}

async fn queue(node: &Esker) {
    let mut status = Value::Null;
    eventually("every partition of the queue and of its dead letters has a leader", async || {
        status = serde_json::from_str(&esker(node, "queue describe work --json").await).unwrap();
        status["is_complete"] == true
    })
    .await;
    let totals = &status["totals"];
    assert_eq!([&totals["accepted"], &totals["dead_lettered"], &status["dead"]], [3, 2, 2]);
    let values = |deliveries: Vec<Value>| {
        let values = deliveries.iter().map(|it| it["record"]["value"].as_str().unwrap().to_owned());
        let mut values = Vec::from_iter(values);
        values.sort();
        values
    };
    let unfinished = pull(node, 5).await;
    let leases = Value::from_iter(unfinished.iter().map(|it| it["lease"].clone()));
    post(node, "queues/work/ack", json!({"leases": leases})).await;
    assert_eq!(values(unfinished), ["5", "6", "7", "8", "9"]);
    esker(node, "queue redrive work").await;
    assert_eq!(values(pull(node, 2).await), ["3", "4"]);
}

/// A request with a correct signature shows that the webhook's address and key were kept.
async fn webhook(node: &Esker, port: &Port) {
    let listener = TcpListener::bind(port.address()).await.unwrap();
    post(node, "topics/hooks/records", json!({"value": "ping"})).await;

    let (stream, _) = timeout(WAIT_LIMIT, listener.accept()).await.unwrap().unwrap();
    let (mut stream, mut headers, mut line) =
        (BufReader::new(stream), BTreeMap::new(), String::new());
    while stream.read_line(&mut line).await.unwrap() > 2 {
        if let Some((name, value)) = line.trim().split_once(": ") {
            headers.insert(name.to_owned(), value.to_owned());
        }
        line.clear();
    }
    let mut body = vec![0; headers["content-length"].parse().unwrap()];
    stream.read_exact(&mut body).await.unwrap();
    let prefix = format!("{}.{}.", headers["webhook-id"], headers["webhook-timestamp"]);
    let signature = Hash::Sha256.sign(WEBHOOK_KEY.as_bytes(), &[prefix.as_bytes(), &body].concat());
    assert_eq!(headers["webhook-signature"], format!("v1,{}", BASE64_STANDARD.encode(signature)));
    esker(node, "queue pause pushed").await;
}

/// Checks that the user can log in, sees only `topic`, and has a quota.
async fn user(node: &Esker, name: &str, topic: &str) {
    let login = password_login(esker_access::sasl::Mechanism::ScramSha512, name, PASSWORD);
    let client = Client::connect_with(&node.secure_address(), login).await.unwrap();
    let topics = client.metadata(None).await.unwrap().topics;
    assert_eq!(Vec::from_iter(topics.iter().map(|it| &it.name)), [topic]);
    let quotas = esker(node, "quota list").await;
    assert_has(quotas.lines().find(|line| line.contains(name)).unwrap(), "2.0 MiB");
}

async fn accepts_more_records(node: &Esker, source: Source) {
    let end = end_of_events(source);
    let mut produce = node.command(&["produce", "events", "--partition", "0"]);
    Process::run(produce.args(["--bootstrap", &node.bootstrap()]), &lines(end..end + 1)).await;
    assert_eq!(esker(node, "consume events --partition 0").await, lines(0..end + 1));
}
