//! Waits during which a client holds memory that other clients may need.

use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

/// How long a client may keep memory that is scarce.
pub const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Waits for work whose duration the client controls. Returns `None` if the client is holding
/// memory that others need at the end of a grace period.
pub async fn wait_unless_starving_others<T>(
    grace_period: Duration,
    work: impl Future<Output = T>,
    is_starving_others: impl Fn() -> bool,
) -> Option<T> {
    let mut work = pin!(work);
    loop {
        match timeout(grace_period, &mut work).await {
            Ok(done) => return Some(done),
            Err(_) if is_starving_others() => return None,
            Err(_) => {}
        }
    }
}
