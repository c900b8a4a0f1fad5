//! Lag, the canary and `esker doctor`.

use esker_client::Client;
use esker_tests::{Minio, StoreFault, StoreProxy, assert_has, eventually, http};
use serde_json::json;

use super::*;

async fn metric(node: &Esker, series: &str) -> Option<f64> {
    let page = http::get(&node.http_address(), "/metrics").await.unwrap().body;
    page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

async fn await_doctor(node: &Esker, succeeds: bool, finding_text: &str) {
    eventually(&format!("the doctor says {finding_text:?}"), async || {
        let (succeeded, findings, _) = try_esker(node, "doctor").await;
        succeeded == succeeds && findings.contains(finding_text)
    })
    .await;
}

#[tokio::test]
async fn a_groups_lag_and_its_risk_of_losing_records_to_retention_are_reported() {
    let mut node = Esker::new().start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap();
    esker(&node, "topic create t --retention 10h").await;
    produce(
        &node,
        "t",
        (0..1000)
            .map(|it| json!({"value": it, "timestamp": hours_ago(if it < 10 { 8 } else { 2 })})),
    )
    .await;
    for (group, position) in [("stuck\"\n", 0), ("moving", 10), ("done", 1000)] {
        client.commit(group, "t", &[(0, position)].into()).await.unwrap();
    }
    let mut position = 10;
    eventually("the moving group is expected to catch up", async || {
        position = (position + 1).min(990);
        client.commit("moving", "t", &[(0, position)].into()).await.unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        esker(&node, "group describe moving").await.contains("It will have caught up in")
    })
    .await;
    assert_has(&esker(&node, "group describe done").await, "It is keeping up.");
    let describe_stuck_group = async || node.run(&["group", "describe", "stuck\"\n"]).await;
    eventually("the stuck group is expected never to catch up", async || {
        describe_stuck_group().await.contains("never catch up")
    })
    .await;
    assert_has(&describe_stuck_group().await, "It is 1000 records and 8h");
    assert_has(
        &describe_stuck_group().await,
        "retention will soon delete what it has not read, in 1h 5",
    );
    assert!(!esker(&node, "group describe moving").await.contains("Warning"));
    await_doctor(&node, true, "about to lose records").await;
    let stuck_group_metric = async |name| {
        metric(&node, &format!(r#"esker_lag_{name}{{kind="group",name="stuck\"\n"}}"#)).await
    };
    eventually("the metrics show that the stuck group never catches up", async || {
        stuck_group_metric("catch_up_seconds").await == Some(f64::INFINITY)
    })
    .await;
    assert_eq!(
        (stuck_group_metric("records").await, stuck_group_metric("out_records_per_second").await),
        (Some(1000.0), Some(0.0))
    );
    assert!((0.8..0.82).contains(&stuck_group_metric("retention_ratio").await.unwrap()));

    esker(&node, "topic truncate t --until 7").await;
    assert_has(&describe_stuck_group().await, "7 records left the log before it read them");
    esker(&node, "topic alter t --retention forever --set retention.bytes=9000").await;
    assert_has(&describe_stuck_group().await, "retention will soon delete what it has not read.");
    node.assert_quiet();
}

#[tokio::test]
async fn the_doctor_sees_each_way_in_which_a_queue_is_stuck() {
    let node = Esker::new().start().await;
    esker(&node, "queue create q --topic t --tries 1").await;
    produce(&node, "t", (0..9).map(|it| json!({"value": it}))).await;
    esker(&node, "topic truncate t --until 7").await;
    await_doctor(&node, true, "has lost 7 records to retention").await;
    assert_has(&esker(&node, "queue describe q").await, "7 records left the log");
    esker(&node, "queue work q --until-empty -- grep -q 7").await;
    assert_has(&esker(&node, "queue describe q").await, "7 records left the log");
    esker(&node, "queue seek q --to latest").await;
    await_doctor(&node, true, "has 1 dead letter").await;
    produce(&node, "t", [json!({"value": 9})]).await;
    for (line, finding) in [
        ("queue pause q", "it is paused"),
        ("queue alter q --max-backlog 1", "holds producers back"),
        ("topic delete t", "one of its topics does not exist"),
    ] {
        esker(&node, line).await;
        await_doctor(&node, true, finding).await;
    }
    for line in ["group describe q", "group seek q --to latest", "consume q.dead --group q"] {
        assert_has(&try_esker(&node, line).await.2, "is a queue");
    }
}

#[tokio::test]
async fn every_node_has_a_canary_and_the_doctor_names_each_fault() {
    let minio = Minio::start().await;
    let mut nodes =
        Esker::start_cluster(3, |node| node.on(&minio).flag("--canary-interval", "300ms")).await;
    for node in &nodes {
        for series in [
            "esker_canary_delay_seconds_count",
            "esker_canary_probes_total{path=\"bucket\"}",
            "esker_sync_seconds_count",
        ] {
            eventually(series, async || metric(node, series).await > Some(0.0)).await;
        }
    }
    await_doctor(&nodes[0], true, "a record is read back within").await;
    assert_eq!(esker(&nodes[0], "topic list --json").await, "[]\n");
    assert_eq!(
        Client::connect(&nodes[0].bootstrap())
            .await
            .unwrap()
            .metadata(None)
            .await
            .unwrap()
            .topics
            .iter()
            .map(|topic| &topic.name)
            .collect::<Vec<_>>(),
        ["__consumer_offsets"]
    );

    nodes[2].kill();
    await_doctor(&nodes[0], false, "Next: start it, or if it is gone for good").await;
    eventually("another node has won an election", async || {
        metric(&nodes[0], "esker_elections_total").await.unwrap()
            + metric(&nodes[1], "esker_elections_total").await.unwrap()
            > 0.0
    })
    .await;
    nodes[1].kill();
    await_doctor(&nodes[0], false, "without a leader").await;
    await_doctor(&nodes[0], false, "fails its canary").await;
    nodes[1..].iter_mut().for_each(Esker::spawn);
    await_doctor(&nodes[0], true, "3 of 3 answer").await;
    esker(&nodes[0], "cluster remove 3").await;
    await_doctor(&nodes[0], true, "2 of 2 answer").await;
    nodes[..2].iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_store_that_fails_is_found_and_logged_as_json() {
    let minio = Minio::start().await;
    let proxy = StoreProxy::start(&minio.endpoint()).await;
    let node = Esker::new().on(&minio).variable("AWS_ENDPOINT_URL", &proxy.endpoint());
    let node = node.flag("--canary-interval", "100ms").flag("--log-format", "json").start().await;
    await_doctor(&node, true, "a record is read back within").await;
    eventually("the canary's uploader has started", async || {
        metric(&node, "esker_canary_probes_total{path=\"bucket\"}").await > Some(0.0)
    })
    .await;
    proxy.set(StoreFault::Down);
    await_doctor(&node, false, "can't read its canary back from the bucket").await;
    assert!(metric(&node, "esker_canary_errors_total{path=\"bucket\"}").await > Some(0.0));
    assert_eq!(metric(&node, "esker_canary_errors_total{path=\"log\"}").await, Some(0.0));
    proxy.set(StoreFault::None);
    await_doctor(&node, true, "a record is read back within").await;
    let line: Value = serde_json::from_str(node.log().lines().next().unwrap()).unwrap();
    assert!(
        line["level"] == "WARN" && line["message"].is_string() && line["timestamp"].is_string(),
        "{line}"
    );
}

#[tokio::test]
async fn the_doctor_reports_a_canary_that_has_no_login() {
    let node =
        Esker::new().secure("SASL_PLAINTEXT").flag("--canary-interval", "100ms").start().await;
    await_doctor(&node, true, "--canary-config").await;
}
