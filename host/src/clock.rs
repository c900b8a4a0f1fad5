//! Wall-clock time.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

/// The kernel's random id for this boot of the machine.
pub(crate) static BOOT_ID: LazyLock<Option<String>> = LazyLock::new(|| {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
});

/// How long a machine has been up, including any time for which it was suspended. Nobody can set it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uptime {
    pub boot_id: String,
    pub ms: u64,
}

impl Uptime {
    /// The time that has passed since `earlier`, unless the machine has rebooted in between.
    pub fn since(&self, earlier: &Uptime) -> Option<u64> {
        self.ms.checked_sub(earlier.ms).filter(|_| self.boot_id == earlier.boot_id)
    }
}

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

    /// The machine's uptime, if it tells one.
    fn uptime(&self) -> Option<Uptime> {
        None
    }
}

/// The operating system's clock.
pub struct SystemClock;

impl Clock for SystemClock {
    #[expect(clippy::disallowed_methods, reason = "this is the seam")]
    fn now_ms(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
    }

    fn uptime(&self) -> Option<Uptime> {
        let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
        Some(Uptime { boot_id: BOOT_ID.clone()?, ms: since_boot.as_millis() as u64 })
    }
}
