//! A read-only node's partition. It follows the published root and the tail objects for as long as
//! someone reads it.

use std::sync::Arc;
use std::time::Duration;

use esker_archive::Archive;
use esker_log::Transactions;
use esker_tiering::ContinuedRoot;
use futures::FutureExt;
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
    let mut is_urgent = false;
    loop {
        if !is_urgent {
            follower.wanted.notified().await;
        }
        is_urgent |= follower.urgent.notified().now_or_never().is_some();
        // Otherwise all partitions share one listing for each interval.
        let (began, listing_age_max) =
            (Instant::now(), if is_urgent { Duration::ZERO } else { INTERVAL });
        match Box::pin(read_state(archive, &partition, listing_age_max)).await {
            Ok(state) => {
                state.into_iter().for_each(|state| partition.state.replace_with_published(state));
                if is_urgent {
                    follower.seen_at.send_replace(Some(began));
                    is_urgent = false;
                }
            }
            Err(error) => _ = partition.report_read_error(error),
        }
        // Only a read asks for the next look-up, so readers are woken even if this one found nothing.
        partition.state.wake();
        is_urgent |= timeout(INTERVAL, follower.urgent.notified()).await.is_ok();
    }
}

async fn read_state(
    archive: &Archive,
    partition: &Partition,
    listing_age_max: Duration,
) -> Result<Option<PartitionSnapshot>, String> {
    let listed = archive.reader.list_tails(listing_age_max).await;
    let (tails, damage) = listed.map_err(|error| error.to_string())?;
    for error in damage {
        tracing::error!("the newest records of some partitions wait for their fragments: {error}");
    }
    let root = archive.bucket().require_root(partition.id).await.map_err(|it| it.to_string())?;
    let Some(ContinuedRoot { mut published, epochs }) = tails.continue_root(partition.id, root)
    else {
        return Ok(None);
    };
    let (end, last_stable) = (published.root.end_offset(), published.last_stable_offset);
    if published.state.is_empty() {
        published.state = PartitionSnapshot::default().published(end);
    }
    let mut state = PartitionSnapshot::from_bucket(published).map_err(|it| it.to_string())?;
    if !epochs.is_empty() {
        state.transactions =
            Transactions::with_oldest((last_stable < end).then_some(last_stable), end);
    }
    epochs.into_iter().for_each(|(epoch, offset)| state.epochs.observe(epoch, offset));
    Ok(Some(state))
}
