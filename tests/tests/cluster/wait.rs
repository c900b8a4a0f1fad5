//! Waiting for a cluster to reach a state, and saying how far it got.

use std::time::Duration;

use esker_tests::WAIT_LIMIT;
use tokio::time::{sleep, timeout};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Polls until `probe` succeeds. Its error says what the probe saw instead.
pub async fn until<T>(what: &str, mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    let mut last = "no answer".to_owned();
    let polling = async {
        loop {
            match probe().await {
                Ok(value) => return value,
                Err(seen) => last = seen,
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let outcome = timeout(WAIT_LIMIT, polling).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting until {what}; last seen: {last}"))
}

/// For a probe that waits for `state` to pass a test.
pub fn expect<T: std::fmt::Debug>(state: T, holds: impl FnOnce(&T) -> bool) -> Result<T, String> {
    if holds(&state) { Ok(state) } else { Err(format!("{state:?}")) }
}
