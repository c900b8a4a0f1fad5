//! Checks the bucket, fences the old cluster, and saves what was published.

use std::io::IoSlice;
use std::path::Path;
use std::time::Duration;

use esker_archive::unused_store;
use esker_cluster::{Host, IdentityFile, NodeError};
use esker_host::rig::planted;
use esker_tiering::{Bucket, Store};
use esker_types::NodeOption::{DataDirectory, SkipDamaged, TakeOver};
use futures::future::BoxFuture;
use tokio::time::{Instant, sleep};

use crate::restore::published::{self, ReadError};
use crate::restore::report::{RestoreOptions, Restored};
use crate::restore::state::{FILE_NAME, FORMAT, RestoreState};

/// Once the old cluster is fenced, a restore waits this long for a store that stops answering.
const OUTAGE_MAX: Duration = Duration::from_secs(60);

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Prepares `directory` for a node that goes on where the bucket ends. It reads no fragment.
pub fn restore<'a>(
    store: Store,
    directory: &'a Path,
    options: RestoreOptions,
    host: &'a Host,
) -> BoxFuture<'a, Result<Restored, NodeError>> {
    Box::pin(prepare(store, directory, options, host))
}

async fn prepare(
    store: Store,
    directory: &Path,
    options: RestoreOptions,
    host: &Host,
) -> Result<Restored, NodeError> {
    if !options.dry_run && IdentityFile::has_cluster(&*host.disk, directory) {
        let directory = directory.display();
        return Err(NodeError(format!(
            "{directory} holds a node already: restore into an empty {DataDirectory}"
        )));
    }
    let old_owner = store.owner().await?.ok_or_else(|| unused_store(&store))?;
    let preview = check(&Bucket::new(store.clone(), old_owner), options).await?;
    if options.dry_run {
        return Ok(preview);
    }
    store.require_create_only().await?;

    let new_owner = old_owner.restored(host.random.u64());
    let bucket = Bucket::new(store, new_owner);
    let (restore_state, report) = fence_and_read(&bucket, options).await?;
    let bytes = FORMAT.encode(&restore_state);
    let save = || {
        host.disk.remove(&directory.join(FILE_NAME)).ok();
        let file = host.disk.create(&directory.join(FILE_NAME))?;
        file.write_at(&mut [IoSlice::new(&bytes)], 0)?;
        file.sync()?;
        host.disk.sync_directory(directory)
    };
    save().map_err(|error| NodeError::disk(directory, error))?;
    Ok(report)
}

/// Reads all that a restore needs while it watches for signs of life, and writes nothing.
async fn check(bucket: &Bucket, options: RestoreOptions) -> Result<Restored, NodeError> {
    let read =
        async { published::read(bucket, options.skip_damaged).await.map_err(NodeError::from) };
    let watch = async {
        if options.take_over || planted("restore-ignores-running-cluster") {
            return Ok(None);
        }
        match bucket.watch_for_activity().await? {
            Some(sign) if !options.dry_run => Err(NodeError(format!(
                "the cluster in {} shows signs of life ({sign}), so nothing was changed: stop its \
                 nodes first, or give {TakeOver} to stop it for good and lose what it has not \
                 published",
                bucket.store
            ))),
            sign => Ok(sign),
        }
    };
    let ((_, report), sign_of_life) = futures::future::try_join(read, watch).await?;
    if let Some((topic, index)) = report.rootless.first().filter(|_| !options.skip_damaged) {
        return Err(NodeError(format!(
            "partition {index} of {topic:?} has fragments but no root: put a copy of the root back \
             and restore again, or give {SkipDamaged}, which restores the partition empty and \
             deletes its fragments"
        )));
    }
    Ok(Restored { sign_of_life, ..report })
}

/// Claims the prefix, which fences the old cluster, and reads what was published up to then.
async fn fence_and_read(
    bucket: &Bucket,
    options: RestoreOptions,
) -> Result<(RestoreState, Restored), NodeError> {
    let deadline = Instant::now() + OUTAGE_MAX;
    loop {
        let attempt = async {
            bucket.store.claim(bucket.owner).await?;
            published::read(bucket, options.skip_damaged).await
        };
        match attempt.await {
            Ok(read) => return Ok(read),
            Err(ReadError::Store(esker_tiering::Error::Unavailable(_)))
                if Instant::now() < deadline =>
            {
                sleep(RETRY_INTERVAL).await;
            }
            Err(ReadError::Store(esker_tiering::Error::Fenced(_))) => {
                return Err(NodeError(format!(
                    "another restore has just taken {} over: join its cluster with an empty \
                     {DataDirectory}",
                    bucket.store
                )));
            }
            Err(error) => {
                let error = NodeError::from(error);
                return Err(NodeError(format!(
                    "the old cluster may be fenced already, but {error}"
                )));
            }
        }
    }
}
