//! Delays between retries.

use std::time::Duration;

use crate::Random;

/// A delay that doubles after each retry, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    delay: Duration,
    delay_max: Duration,
}

impl Backoff {
    pub const fn new(first_delay: Duration, delay_max: Duration) -> Backoff {
        Backoff { delay: first_delay, delay_max }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay;
        self.delay = (delay * 2).min(self.delay_max);
        delay
    }

    /// Like [`Backoff::next_delay`], with [`jitter`], so that many callers do not retry in step.
    pub fn next_random_delay(&mut self, random: &Random) -> Duration {
        jitter(self.next_delay(), random)
    }
}

/// A random duration between half of `longest` and all of it.
pub fn jitter(longest: Duration, random: &Random) -> Duration {
    longest / 2 + longest / 2000 * (random.u64() % 1001) as u32
}

#[test]
fn the_delay_doubles_up_to_its_limit() {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(50));
    assert_eq!([(); 5].map(|()| backoff.next_delay().as_millis()), [10, 20, 40, 50, 50]);
    let random = Random::seeded(1);
    assert!((0..100).all(|_| (25..=50).contains(&backoff.next_random_delay(&random).as_millis())));
}
