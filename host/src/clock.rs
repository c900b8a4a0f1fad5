//! Wall-clock time.

use std::time::{SystemTime, UNIX_EPOCH};

/// Tells the time of day.
///
/// A machine's own clock can be wrong by years. A running node therefore wraps it in one that
/// checks it against other clocks, and that overrides the provided methods.
pub trait Clock: Send + Sync + 'static {
    /// Milliseconds since the Unix epoch, for a time that is stored or shown. Where clocks
    /// disagree it errs on the late side, so that what is stamped with it does not look too old.
    fn now_ms(&self) -> i64;

    /// The time by which to decide that something has expired. Where clocks disagree it errs on
    /// the early side.
    fn expiry_ms(&self) -> i64 {
        self.now_ms()
    }

    /// Like [`Clock::now_ms`], but returns `None` until the clocks that it is checked against have
    /// answered.
    fn checked_ms(&self) -> Option<i64> {
        Some(self.now_ms())
    }
}

/// The operating system's clock.
pub struct SystemClock;

impl Clock for SystemClock {
    #[expect(clippy::disallowed_methods, reason = "this is the seam")]
    fn now_ms(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
    }
}
