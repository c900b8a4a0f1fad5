//! When to try again, and when to give up.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Error, Result};

const PAUSE_MIN: Duration = Duration::from_millis(10);
/// Short, because it adds to the stall that a failover causes.
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// A broker may not yet have heard of a topic that another has just made.
const UNKNOWN_TOPIC_RETRY_TIMEOUT: Duration = Duration::from_millis(300);

/// Paces the retries during one run of consecutive failures.
#[derive(Clone, Debug)]
pub struct Backoff {
    retry_timeout: Duration,
    failing_since: Option<Instant>,
}

impl Backoff {
    pub(crate) fn new(retry_timeout: Duration) -> Backoff {
        Backoff { retry_timeout, failing_since: None }
    }

    /// When to try again after `error`, or the error itself if there is no point.
    pub fn failed(&mut self, error: Error) -> Result<Instant> {
        let now = Instant::now();
        let waited = now - *self.failing_since.get_or_insert(now);
        let retry_timeout = match error {
            Error::UnknownTopic(_) | Error::UnknownPartition { .. } => UNKNOWN_TOPIC_RETRY_TIMEOUT,
            _ if error.is_retriable() => self.retry_timeout,
            _ => Duration::ZERO,
        };
        if waited >= retry_timeout {
            return Err(error);
        }
        Ok(now + waited.clamp(PAUSE_MIN, PAUSE_MAX))
    }

    pub fn succeeded(&mut self) {
        self.failing_since = None;
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::ResponseError::{InvalidConfig, NotLeaderOrFollower};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn retries_only_what_can_succeed_and_only_for_so_long() {
        let mut backoff = Backoff::new(Duration::from_secs(1));
        let start = Instant::now();
        while let Ok(again) = backoff.failed(NotLeaderOrFollower.into()) {
            tokio::time::sleep_until(again).await;
        }
        assert_eq!(start.elapsed(), Duration::from_millis(1060));
        backoff.succeeded();
        assert!(backoff.failed(NotLeaderOrFollower.into()).is_ok());
        assert_eq!(backoff.failed(InvalidConfig.into()), Err(InvalidConfig.into()));
    }
}
