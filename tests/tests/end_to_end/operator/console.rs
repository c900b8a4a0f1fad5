//! The console, in a real browser. Its screenshots are left in `target/console`.

use std::fs;
use std::process::Command;

use esker_client::{Client, OffsetQuery, text};
use esker_protocol::message;
use esker_tests::{WAIT_LIMIT, eventually, tools};
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use serde_json::json;
use tempfile::NamedTempFile;

use super::*;

const PASSWORD: &str = "pässword of the console";

#[tokio::test]
async fn every_view_works_by_keyboard() {
    let login = NamedTempFile::new().unwrap();
    let properties = format!(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-512\nsasl.username=admin\nsasl.password={PASSWORD}"
    );
    fs::write(&login, properties).unwrap();
    let login = login.path().to_str().unwrap();
    let node =
        Esker::new().variable("ESKER_SASL", "true").variable("ESKER_ADMIN_PASSWORD", PASSWORD);
    let node = node.variable("ESKER_COMMAND_CONFIG", login).flag("--canary-config", login);
    let mut node = node.secure("PLAINTEXT").flag("--canary-interval", "1s").start().await;
    let client =
        Client::connect(&node.secure_address()).await.unwrap().with_retry_timeout(WAIT_LIMIT);

    esker(&node, "topic create orders --partitions 3 --retention forever --local-retention 1ms")
        .await;
    let orders = |numbers: std::ops::Range<i32>, hours| {
        numbers.flat_map(move |it| [0, 1, 2].map(|index| json!({"partition": index, "key": "eu", "value": format!("order {it}"), "timestamp": hours_ago(hours)})))
    };
    produce(&node, "orders", orders(0..600, 48)).await;
    esker(&node, "tier flush orders").await;
    eventually("the records are evicted", async || {
        client
            .offsets("orders", &[0, 1, 2], OffsetQuery::EarliestLocal)
            .await
            .unwrap()
            .values()
            .all(|it| *it == 600)
    })
    .await;
    esker(&node, "topic alter orders --local-retention forever").await;
    produce(&node, "orders", orders(600..900, 20)).await;
    esker(&node, "tier flush orders").await;
    produce(&node, "orders", orders(900..1000, 0)).await;
    client.commit("analytics", "orders", &[(0, 200), (1, 320), (2, 410)].into()).await.unwrap();
    client.commit("billing", "orders", &[(0, 850), (1, 1000), (2, 960)].into()).await.unwrap();

    esker(&node, "queue create mail --topic signups --tries 1").await;
    client.commit("<img src=x onerror=alert(1)>", "signups", &[(0, 0)].into()).await.unwrap();
    produce(&node, "signups", ["<b>ann</b>", "bob"].map(|it| json!({"value": it}))).await;
    let mut work =
        node.command(&["queue", "work", "mail", "--until-empty", "--bootstrap", &node.bootstrap()]);
    Process::run(work.args(["--", "sh", "-c", "echo no such mailbox >&2; false"]), "").await;
    let broker = client.any_broker().await.unwrap().with_timeout(WAIT_LIMIT);
    for hundred in 0..10 {
        let topics = (0..100).map(|it| {
            message!(CreatableTopic {
                name: (text(&format!("tenant-{hundred}{it:02}"))),
                num_partitions: 1,
                replication_factor: 1
            })
        });
        broker
            .call(&message!(CreateTopicsRequest { topics: (topics.collect()), timeout_ms: 60_000 }))
            .await
            .unwrap();
    }

    let screenshots = tools::source("../target/console");
    fs::create_dir_all(&screenshots).unwrap();
    let mut browser = Command::new(tools::installed("python/bin").join("python"));
    browser
        .arg(tools::source("clients/browser/console.py"))
        .env("no_proxy", "*")
        .env("SE_OFFLINE", "true");
    browser
        .args([&format!("http://{}/", node.http_address()), PASSWORD])
        .arg(screenshots)
        .arg(tools::esker().get_program());
    Process::run(
        browser.args([
            "produce",
            "orders",
            "--partition",
            "0",
            "--bootstrap",
            &node.secure_address(),
        ]),
        "",
    )
    .await;
    node.assert_no_crash();
}
