//! A request gets no records if its user's right is revoked while the request waits.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use esker_access::ResourceType::{Group, Topic};
use esker_access::{Filter, ResourceType};
use esker_api_types::queue::QueueCommand;
use esker_client::{Client, Connection};
use esker_tests::{Esker, WAIT_LIMIT, http};
use kafka_protocol::ResponseError::{GroupAuthorizationFailed, TopicAuthorizationFailed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::quotas::batch;
use super::{PASSWORD, client, create_user, user, with_sasl};
use crate::log::{LATEST, Log, fetch_request, join_share_group};

const TOPIC: &str = "shop.orders";
const QUEUE: &str = "shop.jobs";
/// The time that a request gets to pass its first authorization check. A slower request is refused
/// too, by that first check.
const HEAD_START: Duration = Duration::from_secs(1);

/// A node where `ann` may use the topic, and the topic as the administrator sees it.
async fn start() -> (Esker, Log) {
    let node = with_sasl(Esker::new()).start().await;
    create_user(&node, "ann", "editor").await;
    let log = Log::create(&client(&node, "admin").await, TOPIC, &[]).await;
    (node, log)
}

async fn revoke(admin: &Client, kind: ResourceType) {
    sleep(HEAD_START).await;
    let (principal, resource_type) = (Some("User:ann".into()), Some(kind));
    let acls = admin.acls(&Filter { principal, resource_type, ..Filter::default() }).await.unwrap();
    assert!(!acls.is_empty());
    admin.remove_acls(&acls).await.unwrap();
}

async fn revoke_and_write(log: &Log, kind: ResourceType) {
    revoke(&log.client, kind).await;
    log.produce(batch(10)).await.unwrap();
}

fn authorization() -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("ann:{PASSWORD}")))
}

async fn call(node: &Esker, method: &str, path: &str, body: &str) -> http::Response {
    let headers = [("authorization", &*authorization())];
    http::send(&node.http_address(), method, path, &headers, body.as_bytes()).await.unwrap()
}

async fn connect(node: &Esker) -> Connection {
    Connection::open_with(&node.bootstrap(), user("ann")).await.unwrap().with_timeout(WAIT_LIMIT)
}

#[tokio::test]
async fn a_waiting_fetch_gets_nothing() {
    let (node, log) = start().await;
    let request = fetch_request(TOPIC, 0, 0).with_max_wait_ms(30_000);
    let ann = connect(&node).await;
    let (answer, ()) = tokio::join!(ann.call(&request), revoke_and_write(&log, Topic));
    let answer = answer.unwrap().responses.remove(0).partitions.remove(0);
    let records = answer.records.unwrap_or_default();
    assert_eq!((answer.error_code, records.len()), (TopicAuthorizationFailed.code(), 0));
}

/// Checks that the record is still available to another worker, and has used up no try.
async fn assert_is_untried(log: &Log) {
    let pull = QueueCommand::Pull { limit: None, wait_ms: 20_000, lease_ms: None, worker: None };
    let deliveries = log.client.deliveries(QUEUE, pull).await.unwrap();
    assert_eq!(Vec::from_iter(deliveries.iter().map(|it| it.tries)), [1]);
}

#[tokio::test]
async fn a_waiting_share_fetch_gets_nothing() {
    for (kind, error) in [(Topic, TopicAuthorizationFailed), (Group, GroupAuthorizationFailed)] {
        let (node, log) = start().await;
        node.run(&["queue", "create", QUEUE, "--topic", TOPIC]).await;
        let ann = connect(&node).await;
        let request = join_share_group(&ann, QUEUE, TOPIC).await.with_max_wait_ms(30_000);
        let (answer, ()) = tokio::join!(ann.call(&request), revoke_and_write(&log, kind));
        let answer = answer.unwrap();
        let partitions = || answer.responses.iter().flat_map(|topic| &topic.partitions);
        assert!(partitions().flat_map(|it| &it.records).all(|it| it.is_empty()), "{answer:?}");
        let mut codes = partitions().map(|it| it.error_code).chain([answer.error_code]);
        assert!(codes.any(|code| code == error.code()), "{answer:?}");
        assert_is_untried(&log).await;
    }
}

#[tokio::test]
async fn a_waiting_pull_gets_nothing() {
    for kind in [Topic, Group] {
        let (node, log) = start().await;
        node.run(&["queue", "create", QUEUE, "--topic", TOPIC]).await;
        assert_eq!(call(&node, "GET", "/v1/topics", "").await.status, 200);
        let path = format!("/v1/queues/{QUEUE}/pull");
        let pull = call(&node, "POST", &path, r#"{"wait_ms": 20000}"#);
        let (answer, ()) = tokio::join!(pull, revoke_and_write(&log, kind));
        assert_eq!(answer.status, 403, "{}", answer.body);
        assert_is_untried(&log).await;
    }
}

#[tokio::test]
async fn a_waiting_http_read_gets_nothing() {
    let path = format!("/v1/topics/{TOPIC}/partitions/0/records?wait_ms=20000");
    let (node, log) = start().await;
    assert_eq!(call(&node, "GET", "/v1/topics", "").await.status, 200);
    let (answer, ()) = tokio::join!(call(&node, "GET", &path, ""), revoke_and_write(&log, Topic));
    assert_eq!(answer.status, 403, "{}", answer.body);
}

#[tokio::test]
async fn a_removed_user_gets_nothing_over_http() {
    let path = format!("/v1/topics/{TOPIC}/partitions/0/records?wait_ms=20000");
    let (node, log) = start().await;
    assert_eq!(call(&node, "GET", "/v1/topics", "").await.status, 200);
    let remove_and_write = async {
        sleep(HEAD_START).await;
        for hash in log.client.users().await.unwrap().remove("ann").unwrap() {
            log.client.delete_credential("ann", hash).await.unwrap();
        }
        log.produce(batch(10)).await.unwrap();
    };
    let (answer, ()) = tokio::join!(call(&node, "GET", &path, ""), remove_and_write);
    assert!([401, 403].contains(&answer.status), "{answer:?}");
}

#[tokio::test]
async fn a_body_that_arrives_late_is_not_published() {
    let (node, log) = start().await;
    assert_eq!(call(&node, "GET", "/v1/topics", "").await.status, 200);
    let body = r#"{"value": "late"}"#;
    let head = format!(
        "POST /v1/topics/{TOPIC}/records HTTP/1.0\r\nAuthorization: {}\r\nContent-Length: {}\r\n\r\n",
        authorization(),
        body.len()
    );
    let mut stream = TcpStream::connect(node.http_address()).await.unwrap();
    stream.write_all(head.as_bytes()).await.unwrap();
    revoke(&log.client, Topic).await;
    stream.write_all(body.as_bytes()).await.unwrap();
    let mut status_line = [0; 12];
    stream.read_exact(&mut status_line).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&status_line), "HTTP/1.0 403");
    assert_eq!(log.offset(LATEST).await, 0);
}
