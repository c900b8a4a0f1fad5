//! Checks the bucket, fences the old cluster, and saves what was published.

use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::time::Duration;

use esker_archive::unused_store;
use esker_cluster::{Host, IdentityFile, NodeError, has_unclaimed_logs};
use esker_host::rig::planted;
use esker_tiering::{Bucket, Owner, Store};
use esker_types::NodeOption::{DataDirectory, FromDisk, ObjectStore, SkipDamaged, TakeOver};
use futures::future::BoxFuture;
use tokio::time::{Instant, sleep};

use crate::restore::disks::SurvivingDisks;
use crate::restore::plan::Plan;
use crate::restore::published::{Published, ReadError, Reading};
use crate::restore::report::{RestoreOptions, Restored};
use crate::restore::state::{FORMAT, RestoreState};

/// Once the old cluster is fenced, a restore waits this long for a store that stops answering.
const OUTAGE_MAX: Duration = Duration::from_secs(60);

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Prepares `directory` for a node that goes on where the bucket and the `surviving` data directories
/// end. `store` is `None` for a cluster that had none. It reads no fragment.
pub fn restore<'a>(
    store: Option<Store>,
    surviving: &'a [PathBuf],
    directory: &'a Path,
    options: RestoreOptions,
    host: &'a Host,
) -> BoxFuture<'a, Result<Restored, NodeError>> {
    Box::pin(prepare(store, surviving, directory, options, host))
}

async fn prepare(
    store: Option<Store>,
    surviving: &[PathBuf],
    directory: &Path,
    options: RestoreOptions,
    host: &Host,
) -> Result<Restored, NodeError> {
    let is_in_use = || {
        IdentityFile::has_cluster(&*host.disk, directory)
            || has_unclaimed_logs(&*host.disk, directory)
    };
    if !options.dry_run && is_in_use() {
        let directory = directory.display();
        return Err(NodeError(format!(
            "{directory} holds a node already: restore into an empty {DataDirectory}"
        )));
    }
    let has_copied_logs = host.disk.list(&directory.join("logs")).is_ok_and(|it| !it.is_empty());
    if !options.dry_run && has_copied_logs && surviving.is_empty() {
        return Err(NodeError(format!(
            "{} holds records that an earlier restore took from surviving disks: run `esker serve` \
             on it, or give {FromDisk} again, or name an empty {DataDirectory}",
            directory.display()
        )));
    }
    let disks = SurvivingDisks::read(host, surviving, options.skip_damaged)?;
    let old_owner = old_owner(store.as_ref(), &disks).await?;
    let (owner, lacks_store) = (old_owner.restored(host.random.u64()), store.is_none());
    let preview = match &store {
        Some(store) => check(&Bucket::new(store.clone(), old_owner), &disks, options).await?,
        None => {
            let catalog = disks.catalog.clone().ok_or_else(|| {
                NodeError(format!("no directory has the catalog: name another with {FromDisk}"))
            })?;
            Plan::new(Published::empty(catalog), &disks, owner.generation)?
        }
    };
    if let Some((what, reason)) = preview.unusable_logs.first().filter(|_| !options.skip_damaged) {
        return Err(NodeError(format!(
            "{what} can't be used: {reason}. Add another replica's directory with {FromDisk}, or \
             leave those records out with {SkipDamaged}"
        )));
    }
    if options.dry_run {
        return Ok(preview.report);
    }
    let plan = match store {
        Some(store) => {
            drop(preview);
            store.require_create_only().await?;
            take_over(&Bucket::new(store, owner), &disks, options, host).await?
        }
        None => preview,
    };
    let save = || {
        let file = RestoreState::begin_file(host, directory)?;
        let (state, report) = plan.finish((owner, lacks_store), host, directory)?;
        file.write_at(&mut [IoSlice::new(&FORMAT.encode_long(&state))], 0)?;
        file.sync().map(|()| report)
    };
    save().map_err(|error| NodeError::disk(directory, error))
}

/// The cluster that is restored, which the store and the disks must agree on.
async fn old_owner(store: Option<&Store>, disks: &SurvivingDisks) -> Result<Owner, NodeError> {
    let Some(store) = store else {
        let owner = disks.membership.filter(|it| !it.has_store).map(|it| it.owner);
        return owner.ok_or_else(|| {
            NodeError(format!("this cluster has an object store: name it with {ObjectStore}"))
        });
    };
    let owner = store.owner().await?.ok_or_else(|| unused_store(store))?;
    if disks.membership.is_some_and(|it| it.owner.cluster != owner.cluster) {
        return Err(NodeError(format!(
            "the directories belong to another cluster than {store}: correct {FromDisk} or {ObjectStore}"
        )));
    }
    Ok(owner)
}

/// Reads all that a restore needs while it watches for signs of life, and writes nothing.
async fn check<'a>(
    bucket: &Bucket,
    disks: &'a SurvivingDisks,
    options: RestoreOptions,
) -> Result<Plan<'a>, NodeError> {
    let reading = Reading { skip_damaged: options.skip_damaged, is_fenced: false };
    let read = async {
        let published = Published::read(bucket, disks.catalog.as_ref(), reading).await?;
        Plan::new(published, disks, bucket.owner.generation.saturating_add(1))
    };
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
    let (mut plan, sign_of_life) = futures::future::try_join(read, watch).await?;
    if let Some((topic, index)) = plan.report.rootless.first().filter(|_| !options.skip_damaged) {
        return Err(NodeError(format!(
            "partition {index} of {topic:?} has fragments but no root: put a copy of the root back \
             and restore again, or give {SkipDamaged}, which restores the partition empty and \
             deletes its fragments"
        )));
    }
    plan.report.sign_of_life = sign_of_life;
    Ok(plan)
}

/// Claims the prefix, which fences the old cluster, reads what was published up to then, and makes the
/// bucket fit to go on from.
async fn take_over<'a>(
    bucket: &Bucket,
    disks: &'a SurvivingDisks,
    options: RestoreOptions,
    host: &Host,
) -> Result<Plan<'a>, NodeError> {
    // It counts from the first failure, since uploading a disk's backlog may take much longer.
    let mut deadline = None;
    let reading = Reading { skip_damaged: options.skip_damaged, is_fenced: true };
    loop {
        let attempt = async {
            bucket.store.claim(bucket.owner).await?;
            let published = Published::read(bucket, disks.catalog.as_ref(), reading).await?;
            let plan = Plan::new(published, disks, bucket.owner.generation);
            let mut plan = plan.map_err(ReadError::Loss)?;
            plan.write_to_bucket(bucket, host).await?;
            Ok(plan)
        };
        match attempt.await {
            Ok(plan) => return Ok(plan),
            Err(ReadError::Store(esker_tiering::Error::Unavailable(_)))
                if Instant::now() < *deadline.get_or_insert(Instant::now() + OUTAGE_MAX) =>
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
