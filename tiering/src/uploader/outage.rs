//! Back-off, and one report of an outage for the whole node.

use std::time::Duration;

use esker_host::Random;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Error;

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

/// It begins when the store fails one uploader, and ends when it has served all that it failed.
#[derive(Default)]
pub struct Outage(Mutex<(usize, Option<Instant>)>);

/// One uploader's part in an outage.
pub struct Affected<'a>(&'a Outage);

impl Outage {
    pub fn join(&self, error: &Error) -> Affected<'_> {
        let (affected, since) = &mut *self.0.lock();
        *affected += 1;
        since.get_or_insert_with(|| {
            tracing::warn!("uploads are held up, and will resume by themselves: {error}");
            Instant::now()
        });
        Affected(self)
    }

    /// The store has just done all that an uploader asked.
    pub fn served(&self) {
        let (affected, since) = &mut *self.0.lock();
        if let Some(since) = since.take_if(|_| *affected == 0) {
            tracing::info!("uploads have resumed, after {} s", since.elapsed().as_secs());
        }
    }
}

impl Drop for Affected<'_> {
    fn drop(&mut self) {
        self.0.0.lock().0 -= 1;
    }
}
