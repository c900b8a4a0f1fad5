//! Copies of the catalog and the group offsets in the bucket. The leader of each Raft group
//! publishes the document that has the group's name. The leader also notices when its copy has
//! vanished, and publishes it again.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{LeaderCall, PeerCall};
use esker_tiering::{Bucket, Error};
use esker_types::RaftGroup;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::archive::Archive;
use crate::bucket_check::BucketCheck;

const CATALOG_INTERVAL: Duration = Duration::from_millis(500);
/// How often a shard is published, and how often a leader looks whether its copy is still there.
/// Consumers commit all the time, and every copy costs four requests.
pub const PUBLISH_INTERVAL: Duration = Duration::from_secs(10);

/// By this time, a PUT that was given up, or that an earlier leader sent, has landed if it ever will.
pub const LATE_WRITE_TIME: Duration = Duration::from_secs(60);

/// A replica of a shard, as far as publishing it is concerned.
pub trait PublishedShard: Sync {
    fn index(&self) -> u16;
    fn is_leading(&self) -> bool;
    fn check(&self) -> &BucketCheck;
    /// Whether nothing has changed the shard yet. It then needs no document.
    fn is_blank(&self) -> bool;
    /// Puts all that the shard has committed in `bucket`, and returns its version.
    fn publish<'a>(&'a self, bucket: &'a Bucket) -> BoxFuture<'a, Result<u64, Error>>;
}

/// What is published.
#[derive(Clone, Copy)]
pub enum PublishSource<'a> {
    Catalog,
    Shard(&'a dyn PublishedShard),
}

impl PublishSource<'_> {
    fn group(self) -> RaftGroup {
        match self {
            PublishSource::Catalog => RaftGroup::Catalog,
            PublishSource::Shard(shard) => RaftGroup::Shard(shard.index()),
        }
    }
}

/// The version that is now in the bucket, or why it is not. `None` comes from a node that does not
/// lead.
pub type PublishResponse = Option<Result<u64, String>>;

/// Has the catalog's leader publish it now.
#[derive(Clone, Serialize, Deserialize)]
pub struct PublishCatalog;

impl PeerCall for PublishCatalog {
    const NAME: &str = "publish-catalog";
    type Response = PublishResponse;
}

impl LeaderCall for PublishCatalog {
    fn group(&self) -> RaftGroup {
        RaftGroup::Catalog
    }

    fn is_not_leader(response: &PublishResponse) -> bool {
        response.is_none()
    }

    fn is_idempotent(&self) -> bool {
        true
    }
}

pub fn register_calls(archive: &Arc<Archive>) {
    archive.cluster.peers.register(archive, |archive, PublishCatalog| async move {
        archive.publish_on_request(PublishSource::Catalog).await
    });
}

/// Keeps the catalog published, for as long as the node runs.
pub async fn run(archive: &Archive) {
    let changes = async {
        loop {
            let outcome = archive.publish_catalog().await;
            match &outcome {
                Ok(_) | Err(Error::Stopped) => archive.catalog_failures.clear(),
                Err(error) => archive.catalog_failures.failed("publish the catalog", error),
            }
            pause_after(RaftGroup::Catalog, outcome).await;
            sleep(CATALOG_INTERVAL).await;
        }
    };
    let losses = async {
        loop {
            sleep(PUBLISH_INTERVAL).await;
            archive.publish_or_pause(PublishSource::Catalog).await;
        }
    };
    tokio::join!(changes, losses);
}

/// Backs off in an outage.
async fn pause_after(group: RaftGroup, outcome: Result<u64, Error>) {
    if let Err(error @ (Error::Unavailable(_) | Error::Misconfigured(_))) = outcome {
        tracing::debug!(%group, "not published: {error}");
        sleep(4 * CATALOG_INTERVAL).await;
    }
}

impl Archive {
    /// Returns once the bucket has this node's catalog, or a later one.
    pub async fn await_catalog(&self) {
        let version = self.cluster.catalog().version;
        let mut seen = self.catalog_seen.lock().await;
        while *seen < version {
            match self.cluster.call_leader(PublishCatalog, CATALOG_INTERVAL).await {
                Ok(Some(Ok(published))) if published >= version => *seen = published,
                _ => sleep(CATALOG_INTERVAL).await,
            }
        }
    }

    pub async fn publish_on_request(&self, source: PublishSource<'_>) -> PublishResponse {
        match self.publish(source).await {
            Err(Error::Stopped) => None,
            outcome => Some(outcome.map_err(|error| error.to_string())),
        }
    }

    /// For a loop that publishes again and again. It backs off in an outage.
    pub async fn publish_or_pause(&self, source: PublishSource<'_>) {
        let outcome = self.publish(source).await;
        if outcome.is_ok() && matches!(source, PublishSource::Catalog) {
            // After a failure, the next round tries again.
            self.remove_late_copies().await.ok();
        }
        pause_after(source.group(), outcome).await;
    }

    /// Publishing removes the older copies, but one can land later. It may hold a deleted user's
    /// secrets, and would stay until the next change.
    async fn remove_late_copies(&self) -> Result<(), Error> {
        let mut sweep_at = self.catalog_sweep_at.lock().await;
        if sweep_at.is_some_and(|at| at <= Instant::now()) {
            self.remove_late_catalog_objects().await?;
            *sweep_at = None;
        }
        Ok(())
    }

    /// Puts all that `source` has committed in the bucket, and returns its version. Only its leader
    /// can.
    pub async fn publish(&self, source: PublishSource<'_>) -> Result<u64, Error> {
        self.check_leading(source)?;
        if let PublishSource::Shard(shard) = source {
            check_compared(source.group(), shard.check())?;
            if shard.is_blank() {
                return Ok(0);
            }
            self.verified().await;
            return shard.publish(self.bucket()).await;
        }
        self.look_for_lost_catalog().await?;
        self.publish_catalog().await
    }

    fn check_leading(&self, source: PublishSource<'_>) -> Result<(), Error> {
        let is_leading = match source {
            PublishSource::Catalog => self.cluster.catalog_group.replica().leading().is_some(),
            PublishSource::Shard(shard) => shard.is_leading(),
        };
        if is_leading { Ok(()) } else { Err(Error::Stopped) }
    }

    /// Publishes the present version, unless this node has done so before and nothing is lost.
    async fn publish_catalog(&self) -> Result<u64, Error> {
        let mut sweep_at = self.catalog_sweep_at.lock().await;
        self.check_leading(PublishSource::Catalog)?;
        check_compared(RaftGroup::Catalog, &self.catalog_check)?;
        self.verified().await;
        let (version, has_written) = self.write_led_catalog().await?;
        if has_written {
            *sweep_at = Some(Instant::now() + LATE_WRITE_TIME);
        }
        Ok(version)
    }
}

fn check_compared(group: RaftGroup, check: &BucketCheck) -> Result<(), Error> {
    if check.has_passed() {
        return Ok(());
    }
    Err(Error::Unavailable(format!(
        "{group} has not been compared with the store yet: is the store reachable?"
    )))
}
