//! The circuit breaker. A queue in which nearly every try fails pauses itself. It then leases one
//! record at intervals as a probe, and resumes as soon as any record is accepted. While it is
//! paused, a failure does not count as a try.

use super::active::ActiveQueue;
use esker_coordinator_state::queue::QueueEdit;

impl ActiveQueue<'_> {
    /// Notes how `count` tries have ended.
    pub(super) fn observe(&mut self, count: i64, failed: bool) {
        let (window, percent) = (self.settings.breaker_window, self.settings.breaker_percent);
        let Some(percent) = percent.filter(|_| failed || !self.queue.is_tripped) else {
            return self.reset_breaker();
        };
        let last = &mut self.leader.breaker.last;
        last.extend(std::iter::repeat_n(failed, count.min(window) as usize));
        last.drain(..last.len().saturating_sub(window as usize));
        let failures = last.iter().filter(|failed| **failed).count() as i64;
        if !self.queue.is_tripped && 100 * failures >= percent * window {
            self.leader.breaker.probe_at_ms = self.now_ms + self.settings.probe_ms;
            self.edit(QueueEdit::Trip(true));
        }
    }

    pub(super) fn reset_breaker(&mut self) {
        self.leader.breaker.last.clear();
        if self.queue.is_tripped {
            self.edit(QueueEdit::Trip(false));
        }
    }

    /// How many records a pause or a tripped breaker allows to be leased now.
    pub(super) fn breaker_allows(&self) -> i64 {
        match (self.queue.is_paused, self.queue.is_tripped) {
            (true, _) => 0,
            (_, true) => (self.leader.breaker.probe_at_ms <= self.now_ms).into(),
            _ => i64::MAX,
        }
    }
}
