//! Reports a step that keeps failing, and that is not an uploader's.
//!
//! Uploaders report their own errors. But none starts until the node has verified its store, a new
//! topic's don't start until the catalog is published, and tail objects belong to the whole node.

use std::time::Duration;

use esker_tiering::Error;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Shorter runs of failures are normal, as when a node has just started.
const UNREPORTED: Duration = Duration::from_secs(5);

/// The failures of one step since it last succeeded.
#[derive(Default)]
pub struct Failures(Mutex<Option<FailureStreak>>);

struct FailureStreak {
    began: Instant,
    reported: Option<String>,
}

impl Failures {
    /// Warns once for each run of failures. `step` says what the node cannot do.
    pub fn failed(&self, step: &str, error: &Error) {
        let mut run = self.0.lock();
        let run =
            run.get_or_insert_with(|| FailureStreak { began: Instant::now(), reported: None });
        if run.began.elapsed() < UNREPORTED {
            return;
        }
        let report = format!("this node can't {step}: {error}");
        if run.reported.is_none() {
            tracing::warn!("{report}");
        }
        run.reported = Some(report);
    }

    pub fn clear(&self) {
        *self.0.lock() = None;
    }

    pub fn report(&self) -> Option<String> {
        self.0.lock().as_ref()?.reported.clone()
    }
}
