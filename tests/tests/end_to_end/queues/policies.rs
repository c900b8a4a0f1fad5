//! How a queue's policies treat a record, and the commands with which an operator intervenes.

use esker_client::Connection;
use esker_segment::batch::Builder;
use esker_tests::{assert_has, http};

use super::*;
use crate::log::{Entry, batch};

#[tokio::test]
async fn a_record_is_redelivered_when_its_lease_expires_but_not_when_the_lease_is_extended() {
    let node = node_with_queue("--topic t --lease 1h").await;
    publish(&node, "t", ["kept", "lapsed"]).await;
    let first = pull(&node, 9).await;
    // An extension counts from now, so it can also shorten a lease.
    assert_eq!(settle(&node, "extend", &first[1..], json!({"lease_ms": 100})).await, 0);
    assert_eq!(settle(&node, "extend", &first[..1], json!({"lease_ms": 7_200_000})).await, 0);
    let second = pull_exactly(&node, 1).await;
    assert_eq!((values(&second), &second[0]["tries"]), (vec!["lapsed"], &json!(2)));
    assert!(
        call_ok(&node, "GET", "queues/q/records", "").await["records"][0]["left_ms"].as_i64()
            > Some(3_600_000)
    );
    assert_eq!(settle(&node, "nack", &first[1..], json!({})).await, 1, "an old lease was honoured");

    assert_eq!(settle(&node, "release", &second, json!({})).await, 0);
    let third = pull(&node, 9).await;
    assert_eq!(third[0]["tries"], 2, "a release was counted as a try");
    ack(&node, &[first[0].clone(), third[0].clone()]).await;
    await_status(&node, json!({"ready": 0, "leased": 0, "accepted": 2, "oldest_ms": null})).await;
}

#[tokio::test]
async fn a_poison_record_backs_off_is_dead_lettered_and_is_redriven_to_its_own_queue_only() {
    let mut node = node_with_queue("--topic t --tries 3 --backoff 50ms,1h").await;
    esker(&node, "queue create other --topic t").await;
    let poison = json!({"key": "k", "value": "poison", "attributes": {"a": "b"}});
    call_ok(&node, "POST", "topics/t/records", &poison.to_string()).await;
    nack(&node, &pull(&node, 1).await).await;
    nack(&node, &pull_exactly(&node, 1).await).await;
    publish(&node, "t", ["fine"]).await;
    let delivered = pull(&node, 9).await;
    assert_eq!(values(&delivered), ["fine"]);
    await_status(&node, json!({"ready": 0, "leased": 1, "waiting": 1})).await;
    let peeked = esker(&node, "queue peek q").await;
    ["t:0:0", "waiting", "no luck", "leased"].iter().for_each(|part| assert_has(&peeked, part));
    ack(&node, &delivered).await;
    esker(&node, "queue drop q t:0:0").await;

    esker(&node, "queue alter q --tries 2 --unset queue.backoff.ms").await;
    call_ok(&node, "POST", "topics/t/records", &json!([poison, poison]).to_string()).await;
    for _ in 0..2 {
        nack(&node, &pull_exactly(&node, 2).await).await;
    }
    await_status(&node, json!({"dead": 2, "dead_lettered": 2, "dropped": 1, "waiting": 0})).await;
    let dead_letter: Value =
        serde_json::from_str(&esker(&node, "consume q.dead --json --until 1").await).unwrap();
    assert_eq!((&dead_letter["key"], &dead_letter["value"]), (&poison["key"], &poison["value"]));
    let origin = [
        ("topic", "t"),
        ("partition", "0"),
        ("offset", "2"),
        ("group", "q"),
        ("delivery.count", "2"),
        ("message", "no luck"),
    ];
    for (key, value) in origin
        .map(|(key, value)| (format!("__dlq.errors.{key}"), value))
        .into_iter()
        .chain([("a".into(), "b")])
    {
        assert!(
            dead_letter["headers"]
                .as_array()
                .unwrap()
                .contains(&json!({"key": key, "value": value})),
            "{key}: {dead_letter}"
        );
    }
    assert_has(&esker(&node, "queue peek q --dead").await, "no luck");
    eventually("the metrics show the dead letters", async || {
        let page = http::get(&node.http_address(), "/metrics").await.unwrap().body;
        page.contains("esker_queue_records{queue=\"q\",state=\"dead\"} 2\n")
            && page.contains("esker_queue_oldest_seconds{queue=\"other\"}")
    })
    .await;

    assert_has(&esker(&node, "queue redrive q --limit 1 --rate 50").await, "Sent 1 record back");
    let again = pull(&node, 9).await;
    assert_eq!(
        (again.len(), &again[0]["tries"], &again[0]["record"]["offset"]),
        (1, &json!(1), &json!(2))
    );
    assert_eq!(settle(&node, "nack", &again, json!({"reject": true})).await, 0);
    await_status(&node, json!({"dead": 2, "dead_lettered": 3})).await;
    assert_has(&esker(&node, "queue redrive q").await, "Sent 2 records back");
    ack(&node, &pull_exactly(&node, 2).await).await;
    assert_eq!(call_ok(&node, "GET", "queues/other", "").await["ready"], 4);
    node.assert_quiet();
}

#[tokio::test]
async fn a_record_that_crashes_its_workers_gets_no_other_record_dead_lettered() {
    let node = node_with_queue("--topic t --tries 2 --lease 1h").await;
    publish(&node, "t", ["a", "killer", "b"]).await;
    eventually("every record is accepted or dead-lettered", async || {
        let pulled = pull(&node, 9).await;
        match values(&pulled) {
            none if none.is_empty() => {}
            fatal if fatal.contains(&"killer") => {
                _ = settle(&node, "extend", &pulled, json!({"lease_ms": 100})).await
            }
            _ => ack(&node, &pulled).await,
        }
        status(&node).await["oldest_ms"].is_null()
    })
    .await;
    await_status(&node, json!({"accepted": 2, "dead": 1})).await;
}

#[tokio::test]
async fn a_record_stays_in_the_queue_until_its_dead_letter_can_be_written() {
    let node = node_with_queue("--topic t --tries 1").await;
    esker(&node, "topic delete q.dead").await;
    publish(&node, "t", ["poison"]).await;
    nack(&node, &pull(&node, 1).await).await;
    eventually("the missing dead-letter topic is reported", async || {
        esker(&node, "queue describe q").await.contains("Their topic does not exist")
    })
    .await;
    await_status(&node, json!({"waiting": 1, "dead_lettered": 0, "dropped": 0})).await;
    esker(&node, "topic create q.dead").await;
    await_status(&node, json!({"waiting": 0, "dead": 1, "problems": []})).await;
    assert_eq!(esker(&node, "consume q.dead").await, "poison\n");
}

#[tokio::test]
async fn the_circuit_breaker_probes_and_keeps_the_backlog_when_every_try_fails() {
    let node = node_with_queue("--topic t --tries 2 --breaker 90 --set queue.breaker.window=5 --set queue.breaker.probe.ms=100").await;
    publish(&node, "t", 0..50).await;
    nack(&node, &pull(&node, 5).await).await;
    await_status(&node, json!({"state": "probing"})).await;
    for _ in 0..6 {
        let probe = pull_with(&node, json!({"limit": 50, "wait_ms": 20_000})).await;
        assert_eq!(probe.len(), 1);
        nack(&node, &probe).await;
    }
    ack(&node, &pull_exactly(&node, 1).await).await;
    await_status(&node, json!({"state": "running", "dead_lettered": 0})).await;
    assert_eq!(pull(&node, 100).await.len(), 49);
}

#[tokio::test]
async fn stale_records_are_skipped_and_counted() {
    let node = node_with_queue("--topic t --max-age 1h").await;
    let old_ms = jiff::Timestamp::now().as_millisecond() - 7_200_000;
    let old = json!({"value": "old", "timestamp": old_ms});
    call_ok(&node, "POST", "topics/t/records", &json!([old, {"value": "new"}, old]).to_string())
        .await;
    assert_eq!(values(&pull(&node, 9).await), ["new"]);
    await_status(&node, json!({"skipped": 2, "leased": 1, "ready": 0})).await;
}

#[tokio::test]
async fn topics_are_served_in_order_by_weight_or_from_a_reserve() {
    let node = node_with_queue("--topic high --topic low --strict").await;
    let count = |pulled: &[Value]| {
        ["high", "low"].map(|topic| pulled.iter().filter(|it| it["topic"] == topic).count())
    };
    publish(&node, "low", 0..500).await;
    publish(&node, "high", 0..10).await;
    let pulled = [pull(&node, 8).await, pull(&node, 8).await];
    assert_eq!(pulled.each_ref().map(|it| count(it)), [[8, 0], [2, 6]]);
    ack(&node, &pulled.concat()).await;

    esker(&node, "queue alter q --weights high=3,low=1").await;
    publish(&node, "high", 0..30).await;
    let mut pulled = Vec::new();
    for _ in 0..40 {
        pulled.extend(pull(&node, 1).await);
    }
    assert_eq!(count(&pulled), [30, 10]);
    ack(&node, &pulled).await;

    esker(&node, "queue alter q --max-leased 10 --reserve high=4").await;
    assert_eq!(count(&pull(&node, 99).await), [0, 6]);
    publish(&node, "high", 0..30).await;
    assert_eq!(count(&pull(&node, 99).await), [4, 0]);
}

#[tokio::test]
async fn lease_limits_bound_workers_and_the_backlog_limit_bounds_producers() {
    let node =
        node_with_queue("--topic t --max-leased 5 --max-leased-per-worker 3 --max-backlog 10")
            .await;
    publish(&node, "t", 0..10).await;
    let mut held = Vec::new();
    for (worker, expected) in [("a", 3), ("a", 0), ("b", 2), ("c", 0)] {
        let pulled = pull_with(&node, json!({"limit": 9, "worker": worker})).await;
        assert_eq!(pulled.len(), expected, "{worker}");
        held.extend(pulled);
    }
    let publish_over_http =
        async || call(&node, "POST", "topics/t/records", r#"{"value": 1}"#).await;
    eventually("producers are refused", async || {
        publish_over_http().await.body.contains("queue.backlog.max")
    })
    .await;
    assert_eq!(publish_over_http().await.status, 429);
    let broker = Connection::open(&node.bootstrap()).await.unwrap();
    let write = async || {
        broker
            .produce(
                "t",
                0,
                -1,
                batch(Builder::new(), &[Entry { timestamp_ms: -1, value: vec![] }]),
            )
            .await?
            .await
    };
    assert!(write().await.unwrap_err().is_retriable());
    esker(&node, "queue alter q --set queue.backlog.action=slow").await;
    eventually("Kafka's producers are only slowed", async || {
        let page = http::get(&node.http_address(), "/metrics").await.unwrap().body;
        write().await.is_ok() && !page.contains("esker_throttled_seconds_total 0.0\n")
    })
    .await;
    esker(&node, "queue purge q").await;
    assert_eq!(settle(&node, "nack", &held, json!({})).await, 5);
    eventually("producers are accepted again", async || publish_over_http().await.status == 200)
        .await;
}

#[tokio::test]
async fn an_operator_pauses_seeks_and_deletes() {
    let mut node = node_with_queue("--topic t").await;
    publish(&node, "t", 0..4).await;
    esker(&node, "queue pause q").await;
    assert_eq!(pull(&node, 9).await.len(), 0);
    assert_has(&esker(&node, "queue list").await, "paused");
    esker(&node, "queue resume q").await;
    ack(&node, &pull_exactly(&node, 4).await).await;
    esker(&node, "queue seek q --to 2").await;
    assert_eq!(values(&pull(&node, 9).await), ["2", "3"]);
    esker(&node, "topic alter t --partitions 2").await;
    call_ok(&node, "POST", "topics/t/records", r#"{"value": "new", "partition": 1}"#).await;
    assert_eq!(values(&pull_exactly(&node, 1).await), ["new"]);

    esker(&node, "queue alter q --topic other").await;
    await_status(&node, json!({"ready": 0, "leased": 0})).await;

    esker(&node, "queue delete q").await;
    assert_eq!(esker(&node, "queue list --json").await, "[]\n");
    assert_eq!(esker(&node, "consume t").await.lines().count(), 5);
    node.assert_quiet();
}

#[tokio::test]
async fn a_released_lease_cannot_settle_a_later_delivery() {
    let node = node_with_queue("--topic t").await;
    publish(&node, "t", ["job"]).await;
    let first = pull_exactly(&node, 1).await;
    assert_eq!(settle(&node, "release", &first, json!({})).await, 0);
    let second = pull_exactly(&node, 1).await;
    assert_eq!(second[0]["tries"], 1);
    assert_eq!(
        settle(&node, "release", &first, json!({})).await,
        0,
        "a repeated release was reported as a lost lease"
    );
    assert_eq!(settle(&node, "extend", &first, json!({})).await, 1);
    assert_eq!(settle(&node, "extend", &second, json!({})).await, 0);
    esker(&node, "queue seek q --to earliest").await;
    let third = pull_exactly(&node, 1).await;
    assert_eq!(settle(&node, "ack", &second, json!({})).await, 1);
    ack(&node, &third).await;
    esker(&node, "queue delete q").await;
    esker(&node, "queue create q --topic t").await;
    pull_exactly(&node, 1).await;
    assert_eq!(settle(&node, "ack", &first, json!({})).await, 1);
}

#[tokio::test]
async fn dead_letters_are_kept_for_ever_and_shown_to_their_own_queue() {
    let node = node_with_queue("--topic t --tries 1").await;
    esker(&node, "queue create other --topic t --dead-letter q.dead").await;
    publish(&node, "t", ["job"]).await;
    nack(&node, &pull_exactly(&node, 1).await).await;
    await_status(&node, json!({"dead": 1})).await;
    for (queue, count) in [("q", 1), ("other", 0)] {
        let peeked = call_ok(&node, "GET", &format!("queues/{queue}/records?dead=true"), "").await;
        assert_eq!(peeked["records"].as_array().unwrap().len(), count);
    }
    esker(&node, "queue alter other --tries 1").await;
    esker(&node, "queue work other --until-empty -- false").await;
    let peeked = call_ok(&node, "GET", "queues/other/records?dead=true&limit=1", "").await;
    assert_eq!(peeked["records"].as_array().unwrap().len(), 1);
    let client = esker_client::Client::connect(&node.bootstrap()).await.unwrap();
    assert_eq!(
        client.settings("q.dead").await.unwrap()["retention.ms"].value.as_deref(),
        Some("-1")
    );
}

#[tokio::test]
async fn a_record_without_a_timestamp_has_no_age() {
    let node = node_with_queue("--topic t,old --max-age 1h").await;
    call_ok(&node, "POST", "topics/t/records", r#"{"value": "timeless", "timestamp": -1}"#).await;
    let old_ms = jiff::Timestamp::now().as_millisecond() - 7_200_000;
    call_ok(
        &node,
        "POST",
        "topics/old/records",
        &json!({"value": 1, "timestamp": old_ms}).to_string(),
    )
    .await;
    await_status(&node, json!({"skipped": 1, "ready": 1})).await;
    assert_eq!(values(&pull_exactly(&node, 1).await), ["timeless"]);
}

#[tokio::test]
async fn a_record_without_a_timestamp_is_not_skipped_with_the_old_records_before_it() {
    let node = node_with_queue("--topic t").await;
    let old_ms = jiff::Timestamp::now().as_millisecond() - 7_200_000;
    for (value, timestamp) in [("old", old_ms), ("timeless", -1), ("old", old_ms)] {
        let record = json!({"value": value, "timestamp": timestamp});
        call_ok(&node, "POST", "topics/t/records", &record.to_string()).await;
    }
    esker(&node, "queue alter q --max-age 1h").await;
    await_status(&node, json!({"skipped": 1, "ready": 2})).await;
    assert_eq!(values(&pull_exactly(&node, 1).await), ["timeless"]);
}
