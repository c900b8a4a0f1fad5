//! Queues, through each of their doors.

mod http;
mod lossy_proxy;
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
async fn with_queue(flags: &str) -> Esker {
    let node = Esker::new().flag("--push-allow", "127.0.0.1").start().await;
    esker(&node, &format!("queue create q {flags}")).await;
    node
}

async fn call(node: &Esker, method: &str, path: &str, body: &str) -> Response {
    send(&node.http_address(), method, &format!("/v1/{path}"), &[], body.as_bytes()).await.unwrap()
}

/// Waits out a node that has yet to find a leader.
async fn succeed(node: &Esker, method: &str, path: &str, body: &str) -> Value {
    let mut answer = None;
    eventually(path, async || answer.insert(call(node, method, path, body).await).status != 503)
        .await;
    let answer = answer.unwrap();
    assert_eq!(answer.status, 200, "{method} {path}: {}", answer.body);
    answer.json()
}

async fn publish(node: &Esker, topic: &str, values: impl IntoIterator<Item = impl ToString>) {
    let records = Value::from_iter(values.into_iter().map(|it| json!({"value": it.to_string()})));
    succeed(node, "POST", &format!("topics/{topic}/records"), &records.to_string()).await;
}

async fn order(node: &Esker, name: &str, fields: Value) -> Value {
    succeed(node, "POST", &format!("queues/q/{name}"), &fields.to_string()).await
}

async fn pull_with(node: &Esker, fields: Value) -> Vec<Value> {
    order(node, "pull", fields).await["records"].as_array().unwrap().clone()
}

/// What is ready now.
async fn pull(node: &Esker, limit: usize) -> Vec<Value> {
    pull_with(node, json!({"limit": limit})).await
}

async fn pull_exactly(node: &Esker, count: usize) -> Vec<Value> {
    let mut all = Vec::new();
    eventually(&format!("{count} are delivered"), async || {
        all.extend(pull_with(node, json!({"limit": count - all.len(), "wait_ms": 1000})).await);
        all.len() == count
    })
    .await;
    all
}

/// Gives the number of leases that had ended.
async fn settle(node: &Esker, name: &str, deliveries: &[Value], mut fields: Value) -> usize {
    fields["leases"] = deliveries.iter().map(|it| it["lease"].clone()).collect();
    order(node, name, fields).await["lost"].as_array().unwrap().len()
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
    succeed(node, "GET", "queues/q", "").await
}

/// Waits for figures of the queue's status, or of its totals.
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
