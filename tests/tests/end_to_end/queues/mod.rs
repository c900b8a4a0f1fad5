//! Queues, through each of their interfaces: share groups, HTTP, webhooks and the command line.

mod http;
mod lossy_proxy;
mod message_ids;
mod policies;
mod push;
mod retries;
mod stock;
mod survival;
mod work;

use esker_tests::http::{Response, send};
use esker_tests::{Esker, eventually};
use serde_json::{Value, json};

async fn esker(node: &Esker, line: &str) -> String {
    node.run(&Vec::from_iter(line.split_whitespace())).await
}

/// A node with the queue `q`.
async fn node_with_queue(flags: &str) -> Esker {
    let node = Esker::new().flag("--push-allow", "127.0.0.1").start().await;
    esker(&node, &format!("queue create q {flags}")).await;
    node
}

async fn call(node: &Esker, method: &str, path: &str, body: &str) -> Response {
    send(&node.http_address(), method, &format!("/v1/{path}"), &[], body.as_bytes()).await.unwrap()
}

/// Sends a request that must succeed. Retries on status 503, which a node returns until it finds a
/// leader.
async fn call_ok(node: &Esker, method: &str, path: &str, body: &str) -> Value {
    let mut answer = None;
    eventually(path, async || answer.insert(call(node, method, path, body).await).status != 503)
        .await;
    let answer = answer.unwrap();
    assert_eq!(answer.status, 200, "{method} {path}: {}", answer.body);
    answer.json()
}

async fn publish(node: &Esker, topic: &str, values: impl IntoIterator<Item = impl ToString>) {
    let records = Value::from_iter(values.into_iter().map(|it| json!({"value": it.to_string()})));
    call_ok(node, "POST", &format!("topics/{topic}/records"), &records.to_string()).await;
}

async fn queue_command(node: &Esker, name: &str, fields: Value) -> Value {
    call_ok(node, "POST", &format!("queues/q/{name}"), &fields.to_string()).await
}

async fn pull_with(node: &Esker, fields: Value) -> Vec<Value> {
    queue_command(node, "pull", fields).await["records"].as_array().unwrap().clone()
}

/// Pulls the records that are ready now, without waiting.
async fn pull(node: &Esker, limit: usize) -> Vec<Value> {
    pull_with(node, json!({"limit": limit})).await
}

async fn pull_exactly(node: &Esker, count: usize) -> Vec<Value> {
    let mut all = Vec::new();
    eventually(&format!("{count} records are delivered"), async || {
        all.extend(pull_with(node, json!({"limit": count - all.len(), "wait_ms": 1000})).await);
        all.len() == count
    })
    .await;
    all
}

/// Sends the command `name` for the deliveries' leases, and returns how many of those leases had
/// already ended.
async fn settle(node: &Esker, name: &str, deliveries: &[Value], mut fields: Value) -> usize {
    fields["leases"] = deliveries.iter().map(|it| it["lease"].clone()).collect();
    queue_command(node, name, fields).await["lost"].as_array().unwrap().len()
}

async fn ack(node: &Esker, deliveries: &[Value]) {
    assert_eq!(settle(node, "ack", deliveries, json!({})).await, 0);
}

async fn nack(node: &Esker, deliveries: &[Value]) {
    assert_eq!(settle(node, "nack", deliveries, json!({"error": "no luck"})).await, 0);
}

fn values(deliveries: &[Value]) -> Vec<&str> {
    deliveries.iter().map(|it| it["record"]["value"].as_str().unwrap()).collect()
}

async fn status(node: &Esker) -> Value {
    call_ok(node, "GET", "queues/q", "").await
}

/// Waits until each field of `expected` has that value in the queue's status or in its totals.
async fn await_status(node: &Esker, expected: Value) {
    eventually(&format!("the queue has {expected}"), async || {
        let status = status(node).await;
        let has = |(name, value): (&String, _)| {
            status.get(name).or(status["totals"].get(name)) == Some(value)
        };
        expected.as_object().unwrap().iter().all(has)
    })
    .await;
}
