//! A request that is retried after its answer was lost takes effect once, and gets the original
//! answer.

use std::time::Duration;

use esker_client::Client;
use esker_tests::{Minio, PeerProxy, Process, WAIT_LIMIT, assert_has};
use tokio::time::timeout;

use super::lossy_proxy::LossyProxy;
use super::*;

/// Runs a command that loses the answer to the first request with the word `request` in it.
/// `meanwhile` runs between the node's answer and the command's second attempt.
async fn run_with_lost_answer(
    node: &Esker,
    line: &str,
    request: &str,
    meanwhile: impl Future<Output = ()>,
) -> Process {
    let mut proxy = LossyProxy::start(node.bootstrap(), format!("\"{request}\"")).await;
    let mut command = node.command(&Vec::from_iter(line.split_whitespace()));
    let mut process = Process::spawn(command.env("ESKER_BOOTSTRAP", &proxy.address));
    let connection = proxy.lose_answer().await;
    meanwhile.await;
    drop(connection);
    assert!(process.wait().await.success(), "{line}: {}", process.stderr());
    process
}

async fn assert_status(node: &Esker, field: &str, expected: i64) {
    await_status(node, json!({"is_complete": true})).await;
    let status = status(node).await;
    assert_eq!(status[field], expected, "{field} in {status}");
}

async fn dead_letter_records(node: &Esker, count: usize, dead_afterwards: usize) {
    publish(node, "t", 0..count).await;
    let pulled = pull_exactly(node, count).await;
    assert_eq!(settle(node, "nack", &pulled, json!({"reject": true})).await, 0);
    await_status(node, json!({"dead": dead_afterwards, "waiting": 0})).await;
}

async fn post_with_key(node: &Esker, name: &str, key: &str, fields: &Value) -> Value {
    let (address, path) = (node.http_address(), format!("/v1/queues/q/{name}"));
    let (headers, body, mut answer) = ([("Idempotency-Key", key)], fields.to_string(), None);
    eventually(name, async || {
        let sent = send(&address, "POST", &path, &headers, body.as_bytes()).await;
        answer.insert(sent.unwrap()).status != 503
    })
    .await;
    let answer = answer.unwrap();
    assert_eq!(answer.status, 200, "{name}: {}", answer.body);
    answer.json()
}

/// The index of the node that coordinates the queue.
async fn coordinator(nodes: &[Esker]) -> usize {
    let client =
        Client::connect(&nodes[0].bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let found = client.retry(|| client.coordinator("q")).await.unwrap();
    nodes.iter().position(|node| node.bootstrap() == found.address()).unwrap()
}

#[tokio::test]
async fn a_retried_purge_or_seek_keeps_the_records_that_came_after_the_first_attempt() {
    let node = node_with_queue("--topic t").await;
    for (line, request) in
        [("queue purge q --yes", "purge"), ("queue seek q --to latest --yes", "seek")]
    {
        publish(&node, "t", ["early"]).await;
        run_with_lost_answer(&node, line, request, publish(&node, "t", ["late"])).await;
        assert_status(&node, "ready", 1).await;
    }
}

#[tokio::test]
async fn a_retried_redrive_keeps_to_its_limit_and_a_retried_purge_keeps_later_dead_letters() {
    let node = node_with_queue("--topic t").await;
    dead_letter_records(&node, 5, 5).await;
    let redrive =
        run_with_lost_answer(&node, "queue redrive q --limit 2", "redrive", async {}).await;
    assert_has(&redrive.stdout(), "Sent 2 records back");
    assert_status(&node, "dead", 3).await;
    ack(&node, &pull_exactly(&node, 2).await).await;

    run_with_lost_answer(
        &node,
        "queue purge q --dead --yes",
        "purge",
        dead_letter_records(&node, 1, 1),
    )
    .await;
    assert_status(&node, "dead", 1).await;
    let redrive = run_with_lost_answer(&node, "queue redrive q", "redrive", async {}).await;
    assert_has(&redrive.stdout(), "Sent 1 record back");
}

#[tokio::test]
async fn a_retried_drop_or_deletion_succeeds_and_does_not_delete_a_new_queue() {
    let node = node_with_queue("--topic t").await;
    publish(&node, "t", ["a"]).await;
    run_with_lost_answer(&node, "queue drop q t:0:0 --yes", "drop", async {}).await;
    let create = async || _ = esker(&node, "queue create q --topic t").await;
    run_with_lost_answer(&node, "queue delete q --yes", "delete", async {}).await;
    create().await;
    run_with_lost_answer(&node, "queue delete q --yes", "delete", create()).await;
    assert_eq!(values(&pull_exactly(&node, 1).await), ["a"]);
}

#[tokio::test]
async fn a_worker_that_retries_a_request_uses_up_no_try_and_reports_no_lost_lease() {
    let node = node_with_queue("--topic t --lease 20s --tries 1").await;
    for (accepted, request) in [(1, "ack"), (2, "pull")] {
        publish(&node, "t", ["job"]).await;
        let line = "queue work q --until-empty -- printenv ESKER_TRY";
        let worker = run_with_lost_answer(&node, line, request, async {}).await;
        assert_eq!((worker.stdout(), worker.stderr()), ("1\n".to_owned(), String::new()));
        assert_eq!(status(&node).await["totals"]["accepted"], accepted);
    }
}

#[tokio::test]
async fn the_next_coordinator_gives_the_same_answers() {
    let minio = Minio::start().await;
    let mut nodes = Esker::start_cluster(3, |node| node.on(&minio)).await;
    esker(&nodes[0], "queue create q --topic t --lease 1h").await;
    let coordinator_index = coordinator(&nodes).await;
    let node = &nodes[coordinator_index];
    dead_letter_records(node, 3, 3).await;
    post_with_key(node, "purge", "one", &json!({})).await;
    publish(node, "t", ["acknowledged", "pulled", "left"]).await;
    let acknowledged = pull_exactly(node, 1).await;
    ack(node, &acknowledged).await;
    let (long_poll, limit_one) = (json!({"wait_ms": 20_000}), json!({"limit": 1}));
    let pulled = post_with_key(node, "pull", "one", &long_poll).await;
    let redriven = post_with_key(node, "redrive", "one", &limit_one).await;
    assert_eq!(redriven["redriven"], 1);

    nodes[coordinator_index].kill();
    let node = &nodes[(coordinator_index + 1) % 3];
    await_status(node, json!({"is_complete": true})).await;
    assert_eq!(post_with_key(node, "pull", "one", &long_poll).await, pulled);
    assert_eq!(post_with_key(node, "redrive", "one", &limit_one).await, redriven);
    post_with_key(node, "purge", "one", &json!({})).await;
    ack(node, &acknowledged).await;
    await_status(node, json!({"ready": 2, "leased": 1, "dead": 2, "dropped": 0})).await;
    assert_eq!(settle(node, "nack", &acknowledged, json!({})).await, 1);
    post_with_key(node, "purge", "another", &json!({})).await;
    await_status(node, json!({"dropped": 3})).await;
}

#[tokio::test]
async fn a_node_that_forwards_an_acknowledgement_twice_reports_no_lost_lease() {
    let (minio, mut peer_proxy) = (Minio::start().await, PeerProxy::start());
    let nodes = [(); 3].map(|()| Esker::new().on(&minio));
    let proxies = (1..).zip(&nodes).map(|(id, node)| peer_proxy.add_node(id, node.peer_address()));
    let proxies: Vec<_> = proxies.collect();
    let nodes = (1..).zip(nodes).zip(&proxies).map(|((id, node), proxy)| {
        node.in_cluster(id, &proxies.join(",")).flag("--peer-advertise", proxy)
    });
    let mut nodes: Vec<_> = nodes.collect();
    nodes.iter_mut().for_each(Esker::spawn);
    for node in &mut nodes {
        node.ready().await;
    }
    esker(&nodes[0], "queue create q --topic t --lease 1h").await;
    publish(&nodes[0], "t", ["job"]).await;
    let pulled = pull_exactly(&nodes[0], 1).await;

    let index = coordinator(&nodes).await;
    nodes.rotate_left(index);
    let [leader, forwarder, third] = &mut nodes[..] else { unreachable!() };
    peer_proxy.cut(index as i32 + 1, (index as i32 + 1) % 3 + 1);
    let fail_over = async {
        // On a very slow machine, the forwarder gives up on the leader before it has sent anything.
        timeout(Duration::from_secs(20), await_status(third, json!({"accepted": 1}))).await.ok();
        leader.kill();
    };
    tokio::join!(ack(forwarder, &pulled), fail_over);
}

#[tokio::test]
async fn a_retried_removal_of_a_node_succeeds() {
    let minio = Minio::start().await;
    let nodes = Esker::start_cluster(3, |node| node.on(&minio)).await;
    let _fourth = Esker::new().on(&minio).in_cluster(4, &nodes[0].peer_address()).start().await;
    let is_listed = async || {
        let status = esker(&nodes[0], "cluster status --json").await;
        serde_json::from_str::<Value>(&status).unwrap()["nodes"][3]["live"] == true
    };
    eventually("the fourth node is listed", is_listed).await;
    let removal =
        run_with_lost_answer(&nodes[0], "cluster remove 4 --yes", "remove", async {}).await;
    assert_has(&removal.stdout(), "Removed node 4");
}
