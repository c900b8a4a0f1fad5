//! A node's own counts of its requests to the store.

use esker_tests::http;

pub const REQUESTS: &str = "esker_store_requests_total";
pub const PUTS: &str = "esker_store_requests_total{operation=\"put\"}";
pub const PUT_BYTES: &str = "esker_store_bytes_total{operation=\"put\"}";

/// The sum of the series whose names and labels begin with `prefix`. There must be some.
pub async fn read(http_address: &str, prefix: &str) -> f64 {
    let page = http::get(http_address, "/metrics").await.expect("the node serves its metrics").body;
    let series = page.lines().filter(|line| line.starts_with(prefix));
    let values: Vec<f64> =
        series.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).collect();
    assert!(!values.is_empty(), "the metrics have no {prefix}");
    values.iter().sum()
}
