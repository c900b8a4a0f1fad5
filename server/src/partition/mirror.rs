//! A read-only node's partition. It follows the published root for as long as someone reads it.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::{Partition, Source, State};

/// How often the root of a partition that is being read is looked up.
const INTERVAL: Duration = Duration::from_millis(500);
const REFRESH_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Mirror {
    wanted: Notify,
    urgent: Notify,
    /// When the last look-up that succeeded began.
    seen_at: watch::Sender<Option<Instant>>,
}

impl Mirror {
    pub fn touch(&self) -> Result<(), ResponseError> {
        self.wanted.notify_one();
        Ok(())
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

pub async fn run(partition: Arc<Partition>) {
    let (Source::Bucket(mirror), Some(archive)) = (&partition.source, &partition.archive) else {
        return;
    };
    loop {
        mirror.wanted.notified().await;
        let began = Instant::now();
        let published =
            Box::pin(archive.bucket().read_root(partition.id)).await.map_err(|it| it.to_string());
        let state = published
            .and_then(|it| it.map(State::from_bucket).transpose().map_err(|it| it.to_string()));
        match state {
            Ok(state) => {
                state.into_iter().for_each(|state| partition.ledger.mirror(state));
                mirror.seen_at.send_replace(Some(began));
            }
            Err(error) => _ = partition.complain(error),
        }
        timeout(INTERVAL, mirror.urgent.notified()).await.ok();
    }
}
