//! A queue's state survives the crash of its nodes, and a restore from the bucket alone.

use std::collections::BTreeSet;

use esker_tests::{Minio, Process};

use super::*;

#[tokio::test]
async fn leases_tries_and_acknowledgements_survive_each_nodes_crash_and_a_restore() {
    let minio = Minio::start().await;
    let mut nodes = Esker::start_cluster(3, |node| node.on(&minio)).await;
    esker(&nodes[0], "queue create q --topic t --lease 1h --tries 9").await;
    publish(&nodes[0], "t", ["failing", "0", "1", "2", "left"]).await;
    let mut held = pull_exactly(&nodes[0], 4).await;
    for victim in 0..3 {
        nodes[victim].kill();
        let survivor = &nodes[(victim + 1) % 3];
        await_status(
            survivor,
            json!({"leased": 4 - victim, "accepted": victim, "ready": 1, "is_complete": true}),
        )
        .await;
        ack(survivor, &[held.remove(1)]).await;
        nack(survivor, &held[..1]).await;
        held[0] = pull_exactly(survivor, 1).await.remove(0);
        assert_eq!((values(&held[..1]), &held[0]["tries"]), (vec!["failing"], &json!(victim + 2)));
        nodes[victim].restart().await;
        esker(&nodes[victim], "tier flush").await;
    }
    nack(&nodes[0], &held).await;
    esker(&nodes[0], "tier flush").await;
    nodes.iter_mut().for_each(Esker::assert_no_crash);
    drop(nodes);

    let restored = Esker::new().on(&minio);
    let mut restore =
        restored.command(&["restore", "--take-over", "--object-store", &minio.url(), "--data-dir"]);
    Process::run(restore.arg(restored.data_directory()), "").await;
    let left = pull_exactly(&restored.start().await, 2).await;
    assert_eq!((values(&left), &left[0]["tries"]), (vec!["failing", "left"], &json!(5)));
}

#[tokio::test]
async fn a_stock_worker_keeps_working_through_each_nodes_crash() {
    let minio = Minio::start().await;
    let mut nodes = Esker::start_cluster(3, |node| node.on(&minio)).await;
    esker(&nodes[0], "topic create t --partitions 3").await;
    esker(&nodes[0], "queue create q --topic t --lease 5s --tries 99").await;
    let mut worker = stock::worker(&Vec::from_iter(nodes.iter().map(Esker::bootstrap)).join(","));
    for victim in 0..3 {
        let numbers = victim * 300..victim * 300 + 300;
        let records =
            Value::from_iter(numbers.map(|it| json!({"id": it.to_string(), "value": it})));
        let printed_bytes = worker.stdout().len();
        call_ok(&nodes[victim], "POST", "topics/t/records", &records.to_string()).await;
        eventually("the worker is processing records", async || {
            worker.stdout().len() > printed_bytes
        })
        .await;
        nodes[victim].kill();
        await_status(
            &nodes[(victim + 1) % 3],
            json!({"accepted": victim * 300 + 300, "leased": 0}),
        )
        .await;
        nodes[victim].restart().await;
        eventually("every partition has a leader and is fully replicated", async || {
            let status: Value =
                serde_json::from_str(&esker(&nodes[victim], "cluster status --json").await)
                    .unwrap();
            status["under_replicated"] == 0 && status["leaderless"] == 0
        })
        .await;
    }
    worker.kill();
    let (printed, mut confirmed) = (worker.stdout(), BTreeSet::new());
    for line in printed.lines() {
        assert!(
            confirmed.insert(line.split(' ').next()),
            "{line} came back after its acknowledgement"
        );
    }
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}
