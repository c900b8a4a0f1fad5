//! What an operator's tooling sees: probes, metrics, and a clean stop.

use std::time::Instant;

use esker_client::{Client, Offsets};
use esker_tests::{Esker, WAIT_LIMIT, http};
use fastrand::Rng;

use crate::log::{FOREVER, LONG_AGO_MS, Log};

async fn node_with_records() -> (Esker, Log) {
    let esker = Esker::new().start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap();
    let mut log = Log::create(&client, "events", &[FOREVER]).await;
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 64).await;
    (esker, log)
}

async fn metrics(esker: &Esker) -> Vec<(String, f64)> {
    let page = http::get(&esker.http_address(), "/metrics").await.unwrap();
    assert_eq!(page.status, 200);
    let samples = page.body.lines().filter(|line| !line.starts_with('#')).map(|line| {
        let (series, value) = line.rsplit_once(' ').unwrap();
        (series.to_owned(), value.parse().unwrap())
    });
    samples.collect()
}

#[tokio::test]
async fn a_serving_node_is_ready_and_healthy() {
    let mut esker = Esker::new().start().await;
    for (path, status) in [("/ready", 200), ("/health", 200), ("/no-such-page", 404)] {
        assert_eq!(http::get(&esker.http_address(), path).await.unwrap().status, status, "{path}");
    }
    esker.assert_quiet();
}

#[tokio::test]
async fn metrics_count_traffic_without_a_series_for_each_partition() {
    let (esker, mut log) = node_with_records().await;
    let before = metrics(&esker).await;
    log.fill(&mut Rng::with_seed(2), LONG_AGO_MS, 512).await;
    let after = metrics(&esker).await;

    for (series, _) in &after {
        assert!(series.starts_with("esker_") && !series.contains("partition=\""), "{series}");
    }
    let counts_the_bytes = |(series, old_value): &(String, f64)| {
        let grown = after
            .iter()
            .find(|(name, _)| name == series)
            .map_or(0.0, |(_, new_value)| new_value - old_value);
        series.contains("bytes_total") && (512.0..600.0).contains(&(grown / 1024.0))
    };
    assert!(before.iter().any(counts_the_bytes), "no counter grew by 512 KiB: {after:#?}");
}

#[tokio::test]
async fn a_foreign_host_or_origin_is_forbidden_before_routing() {
    let esker = Esker::new().start().await;
    let address = esker.http_address();
    let own_origin = format!("http://{address}");
    let localhost = address.replace("127.0.0.1", "localhost");
    let status = async |path, headers: &[(&str, &str)]| {
        http::get_with(&address, path, headers).await.unwrap().status
    };

    assert_eq!(status("/ready", &[("Host", &localhost)]).await, 200);
    assert_eq!(status("/ready", &[("Host", &address), ("Origin", &own_origin)]).await, 200);
    for path in ["/ready", "/metrics", "/v1/topics", "/no-such-page"] {
        for host in ["foreign.example", "127.0.0.1.foreign.example", "localhost.foreign.example"] {
            assert_eq!(status(path, &[("Host", host)]).await, 403, "{path} at {host}");
        }
        for origin in ["http://foreign.example", "null", &format!("{own_origin}.foreign.example")] {
            let headers = [("Host", address.as_str()), ("Origin", origin)];
            assert_eq!(status(path, &headers).await, 403, "{path} from {origin}");
        }
    }
}

#[tokio::test]
async fn sigterm_exits_with_0_and_keeps_everything() {
    let (mut esker, log) = node_with_records().await;
    let offsets = Offsets::from([(0, 17)]);
    log.client.commit("readers", &log.topic, &offsets).await.unwrap();
    let settings = log.client.settings(&log.topic).await.unwrap();

    // The client's connections are still open.
    assert_eq!(esker.terminate().await.code(), Some(0));
    esker.restart().await;

    log.assert_holds_from(0).await;
    assert_eq!(log.client.committed("readers").await.unwrap()[&log.topic], offsets);
    assert_eq!(log.client.settings(&log.topic).await.unwrap(), settings);
    esker.assert_quiet();
}

#[tokio::test]
async fn sigterm_exits_with_0_right_after_a_new_node_is_ready() {
    for _ in 0..50 {
        let mut esker = Esker::new();
        esker.spawn();
        // Busy-wait, because polling at intervals would miss the moment just after the ready line.
        let began = Instant::now();
        while esker.process().stdout().is_empty() {
            esker.process().assert_running();
            assert!(began.elapsed() < WAIT_LIMIT, "the node is not ready");
        }
        assert_eq!(esker.terminate().await.code(), Some(0));
        assert_eq!(esker.log(), "");
    }
}

#[tokio::test]
async fn a_benchmark_reads_back_what_it_wrote_and_times_it_from_end_to_end() {
    let esker = Esker::new().start().await;
    let report = async |arguments: &str| -> serde_json::Value {
        serde_json::from_str(&esker.run(&Vec::from_iter(arguments.split(' '))).await).unwrap()
    };
    let wrote = report("bench produce load --partitions 2 --size 4MiB --end-to-end --json").await;
    assert_eq!((wrote["records"].as_u64(), wrote["errors"].as_u64()), (Some(4096), Some(0)));
    assert!(wrote["end_to_end_ms"]["p50"].as_f64().unwrap() > 0.0, "{wrote}");
    // Each partition also has one untimed record.
    assert_eq!(report("bench consume load --groups 2 --json").await["records"], 2 * 4098);
}
