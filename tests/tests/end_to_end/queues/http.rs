//! Publishing and reading over HTTP.

use esker_tests::{Minio, assert_has};
use serde_json::json;

use super::*;

#[tokio::test]
async fn records_round_trip_through_any_node() {
    let minio = Minio::start().await;
    let mut nodes = Esker::start_cluster(3, |node| node.on(&minio)).await;
    esker(&nodes[0], "topic create t").await;
    let sent = json!([
        {"key": "k", "value_base64": "/wA=", "attributes": {"kind": "binary"}, "timestamp": 1_000_000_000_000_i64},
        {"value": {"n": 1}},
        {"key": "k", "value": null},
    ]);
    esker(&nodes[0], "topic alter t --retention forever").await;
    let published = call_ok(&nodes[1], "POST", "topics/t/records", &sent.to_string()).await;
    assert_eq!(
        published["records"],
        Value::from_iter((0..3).map(|it| json!({"partition": 0, "offset": it})))
    );
    assert_eq!(esker(&nodes[0], "consume t --from 1 --until 2").await, "{\"n\":1}\n");

    for node in &nodes {
        let read = async |query| {
            call_ok(node, "GET", &format!("topics/t/partitions/0/records?{query}"), "").await
        };
        let first = json!({"partition": 0, "offset": 0, "timestamp": sent[0]["timestamp"], "key": "k",
            "value_base64": "/wA=", "headers": [{"key": "kind", "value": "binary"}]});
        assert_eq!(read("limit=1").await, json!({"records": [first], "next": 1}));
        assert_eq!(read("from=2020-01-01T00:00:00Z").await["records"][0]["offset"], 1);
        assert_eq!(read("from=2").await["records"][0]["value"], Value::Null);
        assert_eq!(read("from=latest").await, json!({"records": [], "next": 3}));
    }

    esker(&nodes[0], "queue create q --topic t --from latest").await;
    let waiting = async {
        tokio::join!(
            call_ok(&nodes[1], "GET", "topics/t/partitions/0/records?from=3&wait_ms=20000", ""),
            pull_with(&nodes[2], json!({"wait_ms": 20_000})),
        )
    };
    let late = async {
        status(&nodes[0]).await;
        publish(&nodes[0], "t", ["late"]).await;
    };
    let ((read, pulled), ()) = tokio::join!(waiting, late);
    assert_eq!(
        (read["records"][0]["value"].as_str(), values(&pulled)),
        (Some("late"), vec!["late"])
    );
    ack(&nodes[0], &pulled).await;
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}

#[tokio::test]
async fn a_publish_to_more_partitions_than_are_written_at_once_places_every_record() {
    let node = Esker::new().start().await;
    esker(&node, "topic create t --partitions 150").await;
    // The ids keep a retry from writing a record twice.
    let record = |n: usize| json!({"id": n.to_string(), "partition": n % 150, "value": "v"});
    let body = Value::from_iter((0..1200).map(record)).to_string();
    let published = call_ok(&node, "POST", "topics/t/records", &body).await;
    let place = |n: usize| json!({"partition": n % 150, "offset": n / 150});
    assert_eq!(published["records"], Value::from_iter((0..1200).map(place)));
}

#[tokio::test]
async fn a_message_id_is_written_once_even_across_a_crash() {
    let mut node = Esker::new().start().await;
    esker(&node, "topic create t --partitions 3").await;
    let body =
        json!([{"id": "a", "value": "1"}, {"id": "b", "value": "2"}, {"id": "a", "value": "1"}])
            .to_string();
    let first = call_ok(&node, "POST", "topics/t/records", &body).await;
    assert_eq!(first["records"][0], first["records"][2]);
    node.kill();
    node.restart().await;
    assert_eq!(call_ok(&node, "POST", "topics/t/records", &body).await, first);
    assert_eq!(esker(&node, "consume t").await.lines().count(), 2);
}

#[tokio::test]
async fn an_error_names_its_cause_and_writes_nothing() {
    let mut node = node_with_queue("--topic t").await;
    let large = json!([{"value": 1}, {"value": "x".repeat(2 << 20)}]).to_string();
    for (request, body, status, cause) in [
        ("POST topics/t/records", "", 400, "not the JSON"),
        (
            "POST topics/t/records",
            r#"[{"value": 1}, {"valeu": 2}]"#,
            400,
            "Record 2: unknown field `valeu`",
        ),
        (
            "POST topics/t/records",
            r#"[{"value": 1}, {"value": 1, "partition": 7}]"#,
            404,
            "partition",
        ),
        ("POST topics/t/records", &large, 413, "Record 2: the batch"),
        (
            "POST topics/t/records",
            r#"[{"value": 1, "id": "a"}, {"value": 2, "timestamp": "2099-01-01T00:00:00Z"}]"#,
            400,
            "Record 2: the timestamp",
        ),
        ("POST topics/t/records", r#"{"value": 1, "id": ""}"#, 400, "is empty"),
        (
            "POST queues/q/seek",
            r#"{"to": "earliest", "topics": ["q.dead"]}"#,
            400,
            "does not draw from",
        ),
        ("POST topics/absent/records", r#"{"value": 1}"#, 404, "absent"),
        ("GET topics/t/partitions/0/records?from=soon", "", 400, "`from`"),
        ("GET topics/t/partitions/x/records", "", 400, "`x`"),
        ("POST queues/absent/pull", "", 404, "no queue absent"),
        ("POST queues/q/pull", r#"{"limit": 0}"#, 400, "from 1 to 1000"),
        ("POST queues/q/pull", r#"{"limt": 1}"#, 400, "limt"),
        ("POST queues/q/ack", r#"{"leases": ["x"]}"#, 400, "not a lease"),
        ("POST queues/q/drop", r#"{"topic": "t", "partition": 0, "offset": 5}"#, 404, "no such"),
        ("GET queues/q/pull", "", 405, "method"),
        ("GET nothing", "", 404, "openapi.json"),
    ] {
        let (method, path) = request.split_once(' ').unwrap();
        let answer = call(&node, method, path, body).await;
        assert_eq!(answer.status, status, "{request}: {}", answer.body);
        assert_has(
            &answer.json()["message"].as_str().unwrap().to_lowercase(),
            &cause.to_lowercase(),
        );
    }
    assert_eq!(esker(&node, "consume t").await, "");
    ack(&node, &[]).await;
    node.assert_quiet();
}
