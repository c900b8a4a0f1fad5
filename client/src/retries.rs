//! When to try again, and when to give up.

use std::time::Duration;

use esker_host::Backoff;
use tokio::time::Instant;

use crate::{Error, Result};

/// The longest delay is short, because it adds to the stall that a failover causes.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(100));
/// A broker may not yet have heard of a topic that another has just made.
const UNKNOWN_TOPIC_RETRY_TIMEOUT: Duration = Duration::from_millis(300);

/// Paces the retries during one run of consecutive failures.
#[derive(Clone, Debug)]
pub struct Retries {
    retry_timeout: Duration,
    failing_since: Option<Instant>,
    backoff: Backoff,
}

impl Retries {
    pub(crate) fn new(retry_timeout: Duration) -> Retries {
        Retries { retry_timeout, failing_since: None, backoff: BACKOFF }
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
        Ok(now + self.backoff.next_delay())
    }

    pub fn succeeded(&mut self) {
        *self = Retries::new(self.retry_timeout);
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::ResponseError::{InvalidConfig, NotLeaderOrFollower};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn retries_only_what_can_succeed_and_only_for_so_long() {
        let mut retries = Retries::new(Duration::from_secs(1));
        let start = Instant::now();
        while let Ok(again) = retries.failed(NotLeaderOrFollower.into()) {
            tokio::time::sleep_until(again).await;
        }
        assert_eq!(start.elapsed(), Duration::from_millis(1050));
        retries.succeeded();
        assert!(retries.failed(NotLeaderOrFollower.into()).is_ok());
        assert_eq!(retries.failed(InvalidConfig.into()), Err(InvalidConfig.into()));
    }
}
