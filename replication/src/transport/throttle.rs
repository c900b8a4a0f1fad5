//! Limits the rate at which a node sends or receives the entries of new replicas.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// How often a waiting append checks the limit. A changed rate therefore applies at once.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Unused allowance is kept for this long, so that none is lost between two checks.
const BURST: Duration = Duration::from_millis(100);

pub struct Throttle {
    allowance: Mutex<Allowance>,
    /// Appends wait here in the order in which they came.
    queue: tokio::sync::Mutex<()>,
}

struct Allowance {
    bytes_per_second: Option<u64>,
    /// Negative after an append that was larger than the allowance.
    left_bytes: f64,
    updated_at: Instant,
}

impl Throttle {
    pub(super) fn unlimited() -> Throttle {
        let allowance =
            Allowance { bytes_per_second: None, left_bytes: 0.0, updated_at: Instant::now() };
        Throttle { allowance: Mutex::new(allowance), queue: tokio::sync::Mutex::default() }
    }

    pub fn set_rate(&self, bytes_per_second: Option<u64>) {
        self.allowance.lock().bytes_per_second = bytes_per_second;
    }

    /// Waits until the rate allows an append of this size.
    pub(super) async fn admit(&self, size_bytes: u32) {
        let _turn = self.queue.lock().await;
        while !self.try_take(size_bytes) {
            sleep(POLL_INTERVAL).await;
        }
    }

    fn try_take(&self, size_bytes: u32) -> bool {
        let allowance = &mut *self.allowance.lock();
        let Some(rate) = allowance.bytes_per_second.map(|rate| rate as f64) else { return true };
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut allowance.updated_at, now);
        let earned_bytes = rate * elapsed.as_secs_f64();
        allowance.left_bytes =
            (allowance.left_bytes + earned_bytes).min(rate * BURST.as_secs_f64());
        let is_allowed = allowance.left_bytes > 0.0;
        if is_allowed {
            allowance.left_bytes -= f64::from(size_bytes);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn appends_keep_to_the_rate_until_it_is_lifted() {
        let (throttle, began) = (Throttle::unlimited(), Instant::now());
        throttle.set_rate(Some(1000));
        for _ in 0..21 {
            throttle.admit(500).await;
        }
        assert_eq!(began.elapsed().as_secs(), 10);
        let lift = async {
            sleep(Duration::from_secs(60)).await;
            throttle.set_rate(None);
        };
        throttle.set_rate(Some(0));
        tokio::join!(throttle.admit(1), lift);
        assert_eq!(began.elapsed().as_secs(), 70);
    }
}
