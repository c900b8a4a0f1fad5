//! How far to read ahead of one consumer.

use std::time::Duration;

use tokio::time::Instant;

/// Enough for sixteen of the largest requests.
const AHEAD_BYTES_MAX: u64 = 128 << 20;
/// The weight of served bytes decays by a factor of e in this time.
const DECAY_TIME: Duration = Duration::from_millis(500);

/// The prefetch window is about one second of the consumer's recent throughput. It triples with
/// every round trip while the store holds the consumer up, and soon shrinks to nothing if the
/// consumer slows down or leaves.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    recent_bytes: f64,
    served_at: Instant,
}

impl Window {
    pub fn new(now: Instant) -> Window {
        Window { recent_bytes: 0.0, served_at: now }
    }

    pub fn served(&mut self, size_bytes: u64, now: Instant) {
        *self = Window { recent_bytes: self.recent_bytes(now) + size_bytes as f64, served_at: now };
    }

    pub fn ahead_bytes(&self, now: Instant) -> u64 {
        ((2.0 * self.recent_bytes(now)) as u64).min(AHEAD_BYTES_MAX)
    }

    pub fn idle(&self, now: Instant) -> Duration {
        now - self.served_at
    }

    fn recent_bytes(&self, now: Instant) -> f64 {
        self.recent_bytes * (-self.idle(now).div_duration_f64(DECAY_TIME)).exp()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_consumers_pace() {
        let mut now = Instant::now();
        let mut window = Window::new(now);
        let mut consume = |interval_ms, times| {
            for _ in 0..times {
                now += Duration::from_millis(interval_ms);
                window.served(1 << 20, now);
            }
            (window.ahead_bytes(now) >> 20, window.ahead_bytes(now + Duration::from_secs(10)))
        };
        assert_eq!(consume(4, 1), (2, 0));
        assert_eq!(consume(4, 100), (128, 0));
        assert_eq!(consume(1000, 5), (2, 0));
    }
}
