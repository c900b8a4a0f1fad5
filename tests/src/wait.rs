//! Waiting for a condition rather than for a time.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// How long anything may take. The limit separates a hang from a busy machine, and is not a
/// performance target.
pub const WAIT_LIMIT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Polls until `probe` holds, and panics with `what` if it never does.
pub async fn eventually(what: &str, mut probe: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !probe().await {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(WAIT_LIMIT, polling).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}
