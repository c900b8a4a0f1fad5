//! Copies of the catalog and the group offsets in the bucket. The leader of each Raft group
//! publishes the document that has the group's name. The leader also notices when its copy has
//! vanished, and publishes it again.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{LeaderCall, PeerCall};
use esker_tiering::{Bucket, Document, Error};
use esker_types::RaftGroup;
use esker_types::envelope::unpack;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::archive::Archive;
use crate::bucket_check::BucketCheck;
use crate::catalog;

const CATALOG_INTERVAL: Duration = Duration::from_millis(500);
/// How often a shard is published, and how often a leader looks whether its copy is still there.
/// Consumers commit all the time, and every copy costs four requests.
pub const PUBLISH_INTERVAL: Duration = Duration::from_secs(10);

/// By this time, a PUT that was given up, or that an earlier leader sent, has landed if it ever will.
pub const LATE_WRITE_TIME: Duration = Duration::from_secs(60);

/// The last copy of a document that this node has published.
#[derive(Clone, Copy)]
pub struct Publication {
    version: u64,
    /// When to look for older copies that have landed since. `None` once that has been done.
    sweep_at: Option<Instant>,
}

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
            let outcome = archive.publish_catalog(false).await;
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
            self.remove_late_copies(source.group()).await.ok();
        }
        pause_after(source.group(), outcome).await;
    }

    /// Publishing removes the older copies, but one can land later. It may hold a deleted user's
    /// secrets, and would stay until the next change.
    async fn remove_late_copies(&self, group: RaftGroup) -> Result<(), Error> {
        let mut published = self.published.lock().await;
        let is_due = |it: &&mut Publication| it.sweep_at.is_some_and(|at| at <= Instant::now());
        let Some(last) = published.get_mut(&group).filter(is_due) else { return Ok(()) };
        self.bucket().withdraw_state(Document::Public(&group.to_string()), last.version).await?;
        if group == RaftGroup::Catalog {
            self.bucket().withdraw_state(catalog::SECRETS, last.version).await?;
        }
        last.sweep_at = None;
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
        let lost = self.lost_documents(source.group()).await?;
        let version = self.publish_catalog(!lost.is_empty()).await?;
        for key in lost {
            self.bucket().store.counters().rewrote(&key);
        }
        Ok(version)
    }

    fn check_leading(&self, source: PublishSource<'_>) -> Result<(), Error> {
        let is_leading = match source {
            PublishSource::Catalog => self.cluster.catalog_group.replica().leading().is_some(),
            PublishSource::Shard(shard) => shard.is_leading(),
        };
        if is_leading { Ok(()) } else { Err(Error::Stopped) }
    }

    /// The keys of what this node last published for `group`, and the bucket no longer has.
    async fn lost_documents(&self, group: RaftGroup) -> Result<Vec<String>, Error> {
        let known = self.published.lock().await.get(&group).map(|it| it.version);
        let Some(version) = known else { return Ok(Vec::new()) };
        let (bucket, name) = (self.bucket(), group.to_string());
        let mut lost = Vec::from_iter(bucket.lost_state(Document::Public(&name), version).await?);
        let current = self.cluster.catalog();
        // A later catalog is about to be published anyway, with its secrets.
        if group == RaftGroup::Catalog
            && current.version == version
            && catalog::has_secrets(&current)
        {
            lost.extend(bucket.lost_state(catalog::SECRETS, version).await?);
        }
        Ok(lost)
    }

    /// Publishes the present version, unless this node has done so before and the copy is not lost.
    async fn publish_catalog(&self, is_lost: bool) -> Result<u64, Error> {
        let group = RaftGroup::Catalog;
        let mut published = self.published.lock().await;
        self.check_leading(PublishSource::Catalog)?;
        check_compared(group, &self.catalog_check)?;
        let known = published.get(&group).map(|it| it.version).filter(|_| !is_lost);
        let current = self.cluster.catalog();
        if let Some(known) = known.filter(|known| *known >= current.version) {
            return Ok(known);
        }
        self.verified().await;
        catalog::write_catalog(self.bucket(), &current).await?;
        let sweep_at = Some(Instant::now() + LATE_WRITE_TIME);
        published.insert(group, Publication { version: current.version, sweep_at });
        Ok(current.version)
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

/// The highest published copy, with its generation and version. The catalog's copy lacks its secrets.
pub async fn read_document<T: DeserializeOwned>(
    bucket: &Bucket,
    group: RaftGroup,
) -> Result<Option<(T, (u32, u64))>, Error> {
    let Some(state) = bucket.read_state(group.to_string().as_str()).await? else { return Ok(None) };
    let damaged =
        |error| Error::Damaged { key: format!("state/{group}"), reason: format!("{error}") };
    Ok(Some((unpack(&state.content).map_err(damaged)?, (state.generation, state.version))))
}
