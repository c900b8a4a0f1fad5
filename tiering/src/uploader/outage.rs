//! Logs an outage of the store once for the whole node.

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Error;

/// An outage begins when a request of one uploader fails, and ends when every affected uploader has
/// succeeded again.
#[derive(Default)]
pub struct Outage(Mutex<OutageState>);

#[derive(Default)]
struct OutageState {
    affected_uploaders: usize,
    since: Option<Instant>,
}

/// Counts one uploader as affected by the outage, until it is dropped.
pub struct OutageGuard<'a>(&'a Outage);

impl Outage {
    pub fn join(&self, error: &Error) -> OutageGuard<'_> {
        let mut state = self.0.lock();
        state.affected_uploaders += 1;
        if state.since.is_none() {
            tracing::warn!("uploads are held up, and will resume by themselves: {error}");
            state.since = Some(Instant::now());
        }
        OutageGuard(self)
    }

    /// Records that all of an uploader's requests have just succeeded.
    pub fn note_success(&self) {
        let mut state = self.0.lock();
        if state.affected_uploaders == 0
            && let Some(since) = state.since
        {
            state.since = None;
            tracing::info!("uploads have resumed, after {} s", since.elapsed().as_secs());
        }
    }
}

impl Drop for OutageGuard<'_> {
    fn drop(&mut self) {
        self.0.0.lock().affected_uploaders -= 1;
    }
}
