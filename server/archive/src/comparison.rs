//! Compares each replica with the bucket, once after it is opened.
//!
//! Only committed state is published, and a leader has all committed state. So a leader that knows
//! less than the bucket has forgotten something, and so has a majority of its group. Each replica
//! reads the published version, and does not serve as a leader until its own has reached that. A
//! follower that lags gets there by itself, so a later failover needs no request to the store.
//!
//! While the store does not answer, a replica serves only if its disk is trusted, or if a peer's
//! replica of the same log serves. It publishes nothing until its check has passed.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_cluster::{Cluster, NodeError, PeerCall};
use esker_host::rig::planted;
use esker_replication::Replica;
use esker_tiering::{Bucket, Error, HistoryEnd};
use esker_types::NodeOption::DataDirectory;
use esker_types::RaftGroup;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::archive::Archive;
use crate::bucket_check::{BucketCheck, Stage};
use crate::catalog::{PublishedCatalog, read_public_catalog};

/// A store that takes longer to answer is taken to be down.
const STORE_WAIT: Duration = Duration::from_secs(2);

const RETRY: Duration = Duration::from_millis(500);

/// The replicas that a node opens at its start share one listing of the tail objects.
const TAIL_LISTING_AGE_MAX: Duration = Duration::from_secs(10);

/// An operator makes this file in the data directory, to say that the disk was not rolled back.
pub const TRUST_FILE: &str = "trust-disk";

/// Asks whether a node's replica of a group would serve as its leader.
#[derive(Serialize, Deserialize)]
pub struct MayServe(pub RaftGroup);

impl PeerCall for MayServe {
    const NAME: &str = "may-serve";
    type Response = bool;
}

impl BucketCheck {
    /// For a replica that has just been opened.
    pub fn of(archive: Option<&Archive>, replica: Option<&Arc<Replica>>) -> BucketCheck {
        let is_needed = archive.zip(replica).is_some_and(|(archive, replica)| {
            // A log that begins while the node runs belongs to a new partition or a new member.
            let is_new =
                archive.cluster.placed_version().is_some() && replica.log().end().index <= 1;
            archive.compared_bucket().is_some() && !is_new
        });
        BucketCheck::new(is_needed)
    }
}

/// A leader's state is older than the bucket's.
pub struct Behind {
    published: HistoryEnd,
    local: HistoryEnd,
}

impl Behind {
    pub fn refusal(&self, cluster: &Cluster, what: &str) -> NodeError {
        let Behind { published, local } = self;
        let bucket_has = if published.version > local.version {
            let (published, local) = (published.version, local.version);
            format!("version {published} of {what}, and this node has only {local}")
        } else {
            let (published, local) = (published.offset, local.offset);
            format!(
                "records of {what} up to offset {published}, and this node's log ends at {local}"
            )
        };
        refusal(cluster, &bucket_has)
    }
}

fn refusal(cluster: &Cluster, bucket_has: &str) -> NodeError {
    NodeError(format!(
        "{} was rolled back: the object store has {bucket_has}. Start from the newest disks, or \
         rebuild the cluster from the store with `esker restore` and an empty {DataDirectory}",
        cluster.config.data_directory.display()
    ))
}

impl Archive {
    /// The bucket that this node publishes to, and so has to compare its disk with.
    fn compared_bucket(&self) -> Option<&Bucket> {
        let is_compared = !self.cluster.config.read_only && !planted("disk-outranks-bucket");
        is_compared.then(|| self.bucket())
    }

    /// Whether the node may serve before the store has answered.
    pub fn is_disk_trusted(&self) -> bool {
        self.is_disk_trusted.load(Relaxed) && !self.cluster.transport.is_rolled_back()
    }

    /// For when the operator says that the disk was not rolled back.
    pub fn trust_disk(&self) {
        self.is_disk_trusted.store(true, Relaxed);
    }

    /// Why the last listing for a comparison failed, until one succeeds.
    pub fn listing_error(&self) -> Option<String> {
        self.listing_error.borrow().clone()
    }
}

/// Starts the catalog's check. The catalog takes no command meanwhile, because new versions would
/// hide that it is behind.
pub fn start(archive: &Arc<Archive>) {
    if archive.compared_bucket().is_none() {
        return archive.catalog_check.set(Stage::Passed);
    }
    if !archive.is_verified() {
        note_listing_error(archive, "the object store does not answer".to_owned());
    }
    archive.cluster.transport.hold_catalog(true);
    let owned = archive.clone();
    archive.cluster.tasks.spawn(async move {
        let mut stages = owned.catalog_check.0.subscribe();
        let holding = async {
            loop {
                let stage = *stages.borrow_and_update();
                owned.cluster.transport.hold_catalog(stage == Stage::Pending);
                if stage == Stage::Passed || stages.changed().await.is_err() {
                    break;
                }
            }
        };
        let checking = async {
            match check_catalog(&owned).await {
                Ok(()) => owned.catalog_check.set(Stage::Passed),
                Err(error) => owned.cluster.tasks.fail(error),
            }
        };
        tokio::join!(biased; holding, checking);
    });
}

async fn check_catalog(archive: &Arc<Archive>) -> Result<(), NodeError> {
    let (group, check) = (RaftGroup::Catalog, &archive.catalog_check);
    let replica = || archive.cluster.catalog_group.replica();
    let local = || HistoryEnd::at_version(archive.cluster.catalog().version);
    let compared = compare_with_bucket(archive, group, check, replica, local).await;
    compared.map_err(|behind| behind.refusal(&archive.cluster, "the catalog"))?;
    let Some(bucket) = archive.compared_bucket() else { return Ok(()) };
    // The versions agree, which is enough to serve by if the store goes down now.
    let postponing = async {
        sleep(STORE_WAIT).await;
        check.set(Stage::Postponed);
        std::future::pending().await
    };
    tokio::select! {
        biased;
        checked = check_catalog_history(archive, bucket) => checked,
        never = postponing => never,
    }
}

/// A catalog that took commands before it was checked may have overtaken the published version.
async fn check_catalog_history(archive: &Archive, bucket: &Bucket) -> Result<(), NodeError> {
    let published = loop {
        match read_public_catalog(bucket).await {
            Ok(published) => break published,
            Err(error) if error.is_loss() => break None,
            Err(error) => {
                note_listing_error(archive, error.to_string());
                sleep(RETRY).await;
            }
        }
    };
    let Some(PublishedCatalog { catalog: published, revision: (generation, version), .. }) =
        published
    else {
        return check_topic_folders(archive, bucket).await;
    };
    let local = archive.cluster.catalog();
    if generation != bucket.owner.generation || version > local.version {
        return Ok(());
    }
    if local.history.has_diverged_from(&published.history, version) {
        archive.catalog_check.set(Stage::Pending);
        let bucket_has =
            format!("changes to the catalog, up to version {version}, that this node lacks");
        return Err(refusal(&archive.cluster, &bucket_has));
    }
    Ok(())
}

/// If the bucket has lost its catalog, its topics' folders still show a topic that the disk has
/// forgotten. Publishing the disk's catalog would orphan that topic.
async fn check_topic_folders(archive: &Archive, bucket: &Bucket) -> Result<(), NodeError> {
    let cluster = &archive.cluster;
    let is_known = |id| {
        let catalog = cluster.catalog();
        catalog.placed_topic(id).is_some() || catalog.deleted.contains_key(&id)
    };
    loop {
        match bucket.unknown_topic(is_known).await {
            Ok(None) => return Ok(()),
            Ok(Some(id)) => {
                archive.catalog_check.set(Stage::Pending);
                // A follower, or a deposed leader, may just not have heard of the topic yet.
                let replica = cluster.catalog_group.replica();
                if replica.leading().is_some() && replica.confirm().await.is_ok() && !is_known(id) {
                    let bucket_has = format!(
                        "no catalog, and the folder topics/{id} of a topic that this node does not \
                         know"
                    );
                    return Err(refusal(cluster, &bucket_has));
                }
            }
            Err(error) => note_listing_error(archive, error.to_string()),
        }
        sleep(RETRY).await;
    }
}

/// Returns once the `local` history has reached the published one, or the replica leads without it.
pub async fn compare_with_bucket(
    archive: &Archive,
    group: RaftGroup,
    check: &BucketCheck,
    replica: impl Fn() -> Arc<Replica>,
    local: impl Fn() -> HistoryEnd,
) -> Result<(), Behind> {
    let Some(bucket) = archive.compared_bucket().filter(|_| !check.has_passed()) else {
        return Ok(());
    };
    let postponing = async {
        await_postponement(archive, group).await;
        check.set(Stage::Postponed);
        std::future::pending::<HistoryEnd>().await
    };
    // Boxed, so that a replica whose check is over holds none of the state of a request.
    let published = tokio::select! {
        biased;
        published = Box::pin(published_end(archive, bucket, group)) => published,
        never = Box::pin(postponing) => never,
    };
    while !local().reaches(published) {
        check.set(Stage::Pending);
        let replica = replica();
        let mut leading = replica.watch_leading();
        // A deposed leader is behind for an ordinary reason, and is not confirmed.
        if replica.leading().is_some() && replica.confirm().await.is_ok() {
            let local = local();
            return if local.reaches(published) {
                Ok(())
            } else {
                Err(Behind { published, local })
            };
        }
        timeout(RETRY, leading.changed()).await.ok();
    }
    Ok(())
}

/// Asks until the store answers. A group that has published nothing has version 0.
async fn published_end(archive: &Archive, bucket: &Bucket, group: RaftGroup) -> HistoryEnd {
    loop {
        let _turn = archive.listings.acquire().await;
        let mut listing = pin!(list_end(archive, bucket, group));
        let listed = match timeout(STORE_WAIT, &mut listing).await {
            Ok(listed) => listed,
            Err(_) => {
                note_listing_error(archive, format!("{} does not answer", bucket.store));
                listing.await
            }
        };
        match listed {
            Ok(end) => {
                archive.listing_error.send_if_modified(|error| error.take().is_some());
                return end;
            }
            Err(error @ Error::Fenced(_)) => archive.cluster.tasks.fail(error.into()),
            Err(error) => note_listing_error(archive, error.to_string()),
        }
        sleep(RETRY).await;
    }
}

async fn list_end(
    archive: &Archive,
    bucket: &Bucket,
    group: RaftGroup,
) -> Result<HistoryEnd, Error> {
    let tails = async || archive.reader.list_tails(TAIL_LISTING_AGE_MAX).await.map(|it| it.0);
    let document_version =
        async || Ok(bucket.state_version(&group.to_string()).await?.unwrap_or(0));
    match group {
        RaftGroup::Catalog => document_version().await.map(HistoryEnd::at_version),
        RaftGroup::Partition(id) => bucket.partition_end(id, &*tails().await?).await,
        RaftGroup::Shard(index) => {
            let (tails, version) = (tails().await?, document_version().await?);
            let runs = tails.shard_chain(index, Some((bucket.owner.generation, version)));
            Ok(HistoryEnd::at_version(runs.last().map_or(version, |(_, run)| run.version)))
        }
    }
}

fn note_listing_error(archive: &Archive, error: String) {
    let is_first = archive.listing_error.send_replace(Some(error.clone())).is_none();
    if is_first && !archive.is_disk_trusted() {
        tracing::warn!(
            "{error}, so this node can't tell whether its disk was rolled back. What no running \
             peer vouches for waits for the store. If the disk was not rolled back, make the file \
             {} to go on",
            archive.cluster.config.data_directory.join(TRUST_FILE).display()
        );
    }
}

/// Returns once the store is down or slow, and the replica may serve without it.
async fn await_postponement(archive: &Archive, group: RaftGroup) {
    let mut store_error = archive.listing_error.subscribe();
    // A node with many replicas takes long to list them all, even if each listing is quick.
    timeout(STORE_WAIT, store_error.wait_for(Option::is_some)).await.ok();
    loop {
        let catalog = archive.cluster.catalog();
        let is_untiered = match group {
            RaftGroup::Partition(id) if archive.cluster.is_current() => {
                catalog.topics.by_id(id.topic).is_some_and(|topic| !topic.tiered_ever)
            }
            _ => false,
        };
        if archive.is_disk_trusted() || is_untiered {
            return;
        }
        let mut asking = Vec::new();
        for (peer, _) in archive.cluster.live_nodes(&catalog) {
            if peer != archive.cluster.id() {
                asking.push(archive.cluster.peers.call(peer, MayServe(group)));
            }
        }
        if join_all(asking).await.into_iter().any(|answer| matches!(answer, Ok(true))) {
            return;
        }
        sleep(RETRY).await;
    }
}
