//! Randomised delays between retries.

use std::time::Duration;

use esker_host::Random;

const DELAY_MIN: Duration = Duration::from_millis(100);
const DELAY_MAX: Duration = Duration::from_secs(5);

/// A delay that doubles, drawn at random so that partitions do not retry in step.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    pub fn next(&mut self, random: &Random) -> Duration {
        self.0 = (self.0 * 2).clamp(DELAY_MIN, DELAY_MAX);
        jitter(self.0, random)
    }
}

/// Between half of `longest` and all of it.
pub fn jitter(longest: Duration, random: &Random) -> Duration {
    longest / 2 + longest / 2000 * (random.u64() % 1001) as u32
}
