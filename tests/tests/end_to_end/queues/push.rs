//! Webhooks, on this test's own listeners.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use esker_tests::{Process, WAIT_LIMIT};
use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::*;
use crate::security::{create_user, with_sasl};

const SECRET: &str = "sixteen-or-more-bytes";

struct WebhookRequest {
    headers: BTreeMap<String, String>,
    body: String,
    stream: BufReader<TcpStream>,
}

async fn webhook() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/hook", listener.local_addr().unwrap());
    (listener, url)
}

async fn accept(listener: &TcpListener) -> WebhookRequest {
    let mut stream =
        BufReader::new(timeout(WAIT_LIMIT, listener.accept()).await.unwrap().unwrap().0);
    let (mut headers, mut line) = (BTreeMap::new(), String::new());
    while stream.read_line(&mut line).await.unwrap() > 2 {
        headers.extend(
            line.trim().split_once(": ").map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        line.clear();
    }
    let mut body = vec![0; headers["content-length"].parse().unwrap()];
    stream.read_exact(&mut body).await.unwrap();
    WebhookRequest { headers, body: String::from_utf8(body).unwrap(), stream }
}

impl WebhookRequest {
    async fn answer(mut self, head: &str) {
        let answer = format!("HTTP/1.1 {head}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
        self.stream.write_all(answer.as_bytes()).await.unwrap();
    }
}

fn has_no_pending_connection(listener: TcpListener) -> bool {
    listener.into_std().unwrap().accept().is_err()
}

async fn push_to(node: &Esker, url: &str, flags: &str) {
    let mut command =
        node.command(&["queue", "alter", "q", "--push", url, "--bootstrap", &node.bootstrap()]);
    Process::run(command.args(flags.split_whitespace()).env("ESKER_PUSH_SECRET", SECRET), "").await;
}

#[tokio::test]
async fn records_are_signed_and_sent_a_few_at_a_time() {
    let (mut node, (listener, url)) = (node_with_queue("--topic t").await, webhook().await);
    publish(&node, "t", 0..5).await;
    push_to(&node, &url, "--set queue.push.concurrency=2 --set queue.push.timeout.ms=600000").await;
    let held = [accept(&listener).await, accept(&listener).await];
    await_status(&node, json!({"leased": 2, "ready": 3})).await;

    let WebhookRequest { headers, body, .. } = &held[0];
    let signed = format!("{}.{}.{body}", headers["webhook-id"], headers["webhook-timestamp"]);
    let mut openssl = std::process::Command::new("openssl");
    let printed =
        Process::run(openssl.args(["dgst", "-sha256", "-r", "-hmac", SECRET]), &signed).await;
    let signature =
        BASE64_STANDARD.decode(headers["webhook-signature"].strip_prefix("v1,").unwrap()).unwrap();
    assert_eq!(
        String::from_iter(signature.iter().map(|byte| format!("{byte:02x}"))),
        printed[..64]
    );
    assert_eq!(serde_json::from_str::<Value>(body).unwrap()["topic"], "t");
    assert!(!esker(&node, "queue describe q --all").await.contains(SECRET));

    for call in held {
        call.answer("204 No Content").await;
    }
    for _ in 0..3 {
        accept(&listener).await.answer("200 OK").await;
    }
    await_status(&node, json!({"accepted": 5})).await;
    node.assert_quiet();
}

#[tokio::test]
async fn a_webhook_stops_when_its_owner_loses_access_and_each_queue_has_its_own_ids() {
    let node = with_sasl(Esker::new()).flag("--push-allow", "127.0.0.1").start().await;
    let (listener, url) = webhook().await;
    let run_as = async |user, line: &str, input| {
        let mut command = node.command(&Vec::from_iter(line.split(' ')));
        command.env("ESKER_BOOTSTRAP", node.bootstrap()).env("ESKER_SASL_USER", user);
        Process::run(command.env("ESKER_PUSH_SECRET", SECRET), input).await
    };
    for user in ["ann", "bob"] {
        create_user(&node, user, "editor").await;
        run_as(user, &format!("queue create shop.{user} --topic shop.t --push {url}"), "").await;
    }
    let accept_two_with_distinct_ids = async || {
        let mut ids = Vec::new();
        for _ in 0..2 {
            let call = accept(&listener).await;
            ids.push(call.headers["webhook-id"].clone());
            call.answer("200 OK").await;
        }
        assert_ne!(ids[0], ids[1]);
    };
    run_as("admin", "produce shop.t", "first\n").await;
    accept_two_with_distinct_ids().await;

    // When another user alters the queue, the webhook does not gain that user's rights.
    esker(&node, "queue alter shop.ann --tries 9").await;
    esker(&node, "user delete ann").await;
    esker(&node, "acl remove bob").await;
    run_as("admin", "produce shop.t", "second\n").await;
    for user in ["ann", "bob"] {
        eventually("the webhook has stopped", async || {
            let status = esker(&node, &format!("queue describe shop.{user} --json")).await;
            let status: Value = serde_json::from_str(&status).unwrap();
            status["ready"] == 1 && status["problems"].to_string().contains("may no longer read")
        })
        .await;
    }
    assert!(listener.accept().now_or_never().is_none());
    esker(&node, "queue alter shop.ann --unset queue.push.owner").await;
    run_as("admin", &format!("queue alter shop.bob --push {url}?new"), "").await;
    accept_two_with_distinct_ids().await;
}

#[tokio::test]
async fn a_redirect_or_a_timeout_is_a_failed_try() {
    let node = node_with_queue("--topic t --tries 1").await;
    let ((listener, url), (other_listener, other_url)) = (webhook().await, webhook().await);
    push_to(&node, &url, "--set queue.push.timeout.ms=3000").await;
    publish(&node, "t", ["moved"]).await;
    accept(&listener).await.answer(&format!("307 Moved\r\nlocation: {other_url}")).await;
    publish(&node, "t", ["ignored"]).await;
    let _unanswered = accept(&listener).await;
    await_status(&node, json!({"dead": 2})).await;
    let dead_letters = call_ok(&node, "GET", "queues/q/records?dead=true", "").await;
    let errors = [0, 1].map(|index| dead_letters["records"][index]["last_error"].clone());
    assert_eq!(
        errors,
        ["the webhook answered 307 Temporary Redirect", "the webhook did not answer in time"]
    );
    assert!(has_no_pending_connection(other_listener));
}

#[tokio::test]
async fn a_destination_that_is_not_allowed_is_not_called_and_costs_no_try() {
    let (node, (listener, url)) = (Esker::new().start().await, webhook().await);
    esker(&node, "queue create q --topic t").await;
    publish(&node, "t", ["job"]).await;
    push_to(&node, &url, "").await;
    eventually("the disallowed destination is reported", async || {
        status(&node).await["problems"].to_string().contains("--push-allow")
    })
    .await;
    assert_eq!(pull(&node, 1).await[0]["tries"], 1);
    assert!(has_no_pending_connection(listener));
}
