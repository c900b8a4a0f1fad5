//! A read-only node's partition. It follows the published root for as long as someone reads it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::partition::{Partition, Source};
use crate::snapshot::PartitionSnapshot;

/// How often the root of a partition that is being read is looked up.
const INTERVAL: Duration = Duration::from_millis(500);

pub async fn run(partition: Arc<Partition>) {
    let (Source::Bucket(follower), Some(archive)) =
        (&partition.source, &partition.resources.archive)
    else {
        return;
    };
    loop {
        follower.wanted.notified().await;
        let began = Instant::now();
        let published = Box::pin(archive.bucket().require_root(partition.id))
            .await
            .map_err(|it| it.to_string());
        let state = published.and_then(|it| {
            it.map(PartitionSnapshot::from_bucket).transpose().map_err(|it| it.to_string())
        });
        match state {
            Ok(state) => {
                state.into_iter().for_each(|state| partition.state.replace_with_published(state));
                follower.seen_at.send_replace(Some(began));
            }
            Err(error) => _ = partition.report_read_error(error),
        }
        timeout(INTERVAL, follower.urgent.notified()).await.ok();
    }
}
