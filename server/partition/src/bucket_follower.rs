//! Lets the readers of a read-only node's partition ask for its published root. See `read_only`.

use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

const REFRESH_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct BucketFollower {
    pub(crate) wanted: Notify,
    pub(crate) urgent: Notify,
    /// When the last look-up that succeeded began.
    pub(crate) seen_at: watch::Sender<Option<Instant>>,
}

impl BucketFollower {
    /// Asks for a look-up of the root, and does not wait for it.
    pub fn note_reader(&self) {
        self.wanted.notify_one();
    }

    /// Returns once a look-up that began after the call has succeeded.
    pub async fn refresh(&self) -> Result<(), ResponseError> {
        let (now, mut seen_at) = (Instant::now(), self.seen_at.subscribe());
        self.wanted.notify_one();
        self.urgent.notify_one();
        let seen =
            timeout(REFRESH_TIME_MAX, seen_at.wait_for(|seen_at| *seen_at >= Some(now))).await;
        seen.map(drop).map_err(|_| ResponseError::KafkaStorageError)
    }
}
