//! Uploads what is new in the partitions and shards that this node leads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use esker_archive::{Archive, PublishSource};
use esker_cluster::TOLERANCE_MS;
use esker_coordination::Shard;
use esker_host::rig::planted;
use esker_partition::{Loop, Partition, TailProgress};
use esker_tiering::{Error, TailBuilder};
use futures::future::join_all;
use tokio::time::{Instant, timeout};

use crate::coverage::Uncovered;
use crate::tails::Tails;

/// An object takes no more partitions once it has this size, and no partition adds more than this.
const OBJECT_BYTES: u64 = 64 << 20;
/// One connection is slower than a node's producers can be.
const OBJECTS_AT_ONCE_MAX: usize = 4;
const REQUEST_TIME_MAX: Duration = Duration::from_secs(4);
const BYTES_PER_SECOND_MIN: u64 = 2 << 20;

/// A tail object, and whom to tell once it is stored.
#[derive(Default)]
struct Upload {
    object: TailBuilder,
    partitions: Vec<(Arc<Partition>, TailProgress)>,
    shards: Vec<(Arc<Shard>, u64)>,
}

pub async fn run(tails: Arc<Tails>, archive: Arc<Archive>) {
    archive.verified().await;
    archive.bucket().clear_staged_tails(tails.cluster.id()).await.ok();
    let mut failures = 0;
    loop {
        let began = Instant::now();
        let outcome = write_round(&tails, &archive, failures).await;
        failures = if outcome.is_ok() { 0 } else { failures + 1 };
        match &outcome {
            Ok(_) => archive.tail_failures.clear(),
            Err(error) => archive.tail_failures.failed("upload its newest records", error),
        }
        if outcome != Ok(true) {
            tails.pause(began, 1).await;
        }
    }
}

/// Uploads what was committed before the call, in as few objects as their size allows. Returns whether
/// some partition had more than one round takes.
async fn write_round(tails: &Arc<Tails>, archive: &Archive, failures: u64) -> Result<bool, Error> {
    let bucket = archive.bucket();
    let is_on = tails.cluster.catalog().tail_interval().is_some();
    let mut shards = tails.coordinators.shards();
    shards.retain(|shard| {
        let uploads = is_on && shard.replica.leading().is_some() && shard.check.has_passed();
        shard.keep_commands(uploads);
        uploads
    });
    let mut waiting = VecDeque::new();
    for partition in tails.partitions.take_active(Loop::TailUploads) {
        partition.drop_unused_tail();
        let has_records = partition.begin_tail_round();
        if has_records || partition.has_unfinished_tail() {
            partition.revisit(Loop::TailUploads);
        }
        if has_records {
            waiting.push_back(partition);
        }
    }
    let has_urgent_commands = shards.iter().any(|shard| shard.has_urgent_commands());
    if waiting.is_empty() && !has_urgent_commands {
        return Ok(false);
    }
    if failures > 0 {
        // A small request tests whether the outage is over, without reading the logs.
        in_time(archive, failures, 0, bucket.store.check_owner(bucket.owner)).await?;
    }

    let (mut first, mut lacking_documents) = (Upload::default(), Vec::new());
    for shard in shards {
        match shard.add_commands(&mut first.object) {
            Some(version) => first.shards.push((shard, version)),
            None if shard.has_urgent_commands() => lacking_documents.push(shard),
            None => {}
        }
    }
    let publishing = lacking_documents
        .iter()
        .map(|it| in_time(archive, failures, 0, archive.publish(PublishSource::Shard(&**it))));
    let publishing = join_all(Vec::from_iter(publishing));
    let uploading = async {
        let (mut first, mut has_more) = (Some(first), false);
        while first.is_some() || !waiting.is_empty() {
            let (begun, mut unread) = (first.take().unwrap_or_default(), waiting);
            let reading = esker_host::spawn_blocking(move || (gather(begun, &mut unread), unread));
            let uploads;
            (uploads, waiting) = reading.await.map_err(|_| Error::Stopped)?;
            let size_bytes = uploads.iter().map(|upload| upload.object.body_bytes()).sum();
            let storing = uploads
                .into_iter()
                .map(|it| in_time(archive, failures, size_bytes, store(tails, archive, it)));
            for stored in join_all(Vec::from_iter(storing)).await {
                has_more |= stored?;
            }
        }
        Ok(has_more)
    };
    // The loop that publishes the shards reports its own failures.
    tokio::join!(biased; uploading, publishing).0
}

/// Gives up on requests long before the store's client would, since every later record waits for them.
/// Some of the retries get up to eight times as long, in case the store is only slow.
async fn in_time<T>(
    archive: &Archive,
    failures: u64,
    size_bytes: u64,
    requests: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let factor = 1 << (failures + 1).trailing_zeros().min(3);
    let limit =
        (REQUEST_TIME_MAX + Duration::from_secs(size_bytes / BYTES_PER_SECOND_MIN)) * factor;
    timeout(limit, requests).await.unwrap_or_else(|_| {
        Err(Error::Unavailable(format!("{} did not answer in {limit:?}", archive.bucket().store)))
    })
}

/// Reads the tails of some of the `waiting` partitions into `first`, and into further objects if that
/// fills up.
fn gather(first: Upload, waiting: &mut VecDeque<Arc<Partition>>) -> Vec<Upload> {
    let (mut uploads, mut upload) = (Vec::new(), first);
    while let Some(partition) = waiting.pop_front_if(|_| uploads.len() < OBJECTS_AT_ONCE_MAX) {
        match partition.add_tail(&mut upload.object, OBJECT_BYTES) {
            Ok(progress) => upload.partitions.push((partition, progress)),
            // Either a fragment has taken these records meanwhile, or the log is being repaired.
            Err(error) => {
                tracing::debug!(log = %partition.id, "its tail can't be read: {error}");
                partition.revisit(Loop::Housekeeping);
            }
        }
        if upload.object.body_bytes() >= OBJECT_BYTES {
            uploads.push(std::mem::take(&mut upload));
        }
    }
    uploads.extend((upload.object.body_bytes() > 0).then_some(upload));
    uploads
}

/// Returns whether some partition's tail did not fit.
async fn store(tails: &Tails, archive: &Archive, upload: Upload) -> Result<bool, Error> {
    let (Upload { mut object, partitions, shards }, cluster) = (upload, &tails.cluster);
    object.index.catalog_version = cluster.catalog().version;
    let now_ms = cluster.host.clock.checked_ms();
    object.index.written_ms = now_ms.map_or(i64::MAX, |ms| ms.saturating_add(TOLERANCE_MS));
    let (name, stored) =
        archive.bucket().put_tail(cluster.id(), cluster.host.random.u64(), &object).await;
    if stored.is_ok() {
        tails.objects.lock().insert(name, Uncovered::of(&object.index));
    } else if !planted("failed-tail-counts") {
        // If it lands anyway, the collector finds it in a listing.
        stored?;
    }
    shards.into_iter().for_each(|(shard, version)| shard.note_commands_stored(version));
    let has_more = partitions.iter().any(|(_, progress)| progress.has_more);
    partitions.into_iter().for_each(|(partition, progress)| partition.note_tail_stored(progress));
    Ok(has_more)
}
