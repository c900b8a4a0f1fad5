//! Compares the committed root with the bucket's, before the first edit and every few minutes.
//!
//! A root that has gone from the bucket is published again. A root that this leader does not know
//! means that the replicas have forgotten edits, as after a rollback of their disks. The uploader
//! then changes nothing, because its roots would hide or replace published records. If the bucket
//! has no root at all, its [fragments](crate::uploader::lost_root) are compared instead.

use std::time::Duration;

use esker_host::jitter;
use esker_host::rig::{planted, scaled};
use tokio::time::Instant;

use super::Worker;
use crate::error::Result;
use crate::{Error, PublishedRoot};

/// Each check is one listing, which costs as much as a PUT.
const INTERVAL: Duration = Duration::from_secs(300);

impl Worker<'_> {
    /// Whether a root of this version has to be published. A new cluster's empty root waits for the
    /// first upload. A restored cluster's does not, because it has to outrank any root that the old
    /// cluster writes late.
    pub(super) fn belongs_in_bucket(&self, version: u64) -> bool {
        version > 0 || self.context.bucket().owner.generation > 1
    }

    /// Makes the next turn begin with a root check.
    pub(super) fn ask_for_root_check(&mut self) {
        self.root_check_at = self.root_check_at.map(|_| Instant::now());
    }

    /// Returns whether the root that was last published has gone. The caller publishes it again.
    pub(super) async fn check_root(&mut self) -> Result<bool> {
        let context = self.context;
        let revision = {
            let _permit = context.node.small_requests.acquire().await;
            context.bucket().highest_root(context.objects.keys.partition).await?
        };
        let highest = revision.map_or(Ok(None), |it| context.bucket().own_version(it))?;
        if let Some(highest) = highest.filter(|_| !planted("disk-outranks-bucket")) {
            self.require_known(highest).await?;
        }
        if revision.is_none()
            && !planted("lost-root-hides-rollback")
            && let Some(key) = context.find_forgotten_fragment().await?
        {
            return Err(self.stop_after_rollback(format!(
                "the store has lost a partition's root, and {key} holds records that the \
                 partition's replicas do not have, so their disks were rolled back: start from the \
                 newest disks, or put the root back and rebuild the cluster with `esker restore`"
            )));
        }
        let interval = scaled(INTERVAL, Duration::from_secs(2));
        // A root precedes the first fragment, so even a new leader knows when one should be there.
        let root = context.partition.view().root;
        let has_lost_root = revision.is_none() && root.has_objects();
        let expected = self.published_version.or(has_lost_root.then(|| root.version()));
        let is_missing = highest < expected && !planted("root-not-republished");
        if let Some(version) = expected.filter(|_| is_missing) {
            // A successor deletes the roots of a deposed leader, which must not bring them back.
            context.await_confirmation().await;
            let key = context.bucket().revision(version).key(&context.objects.keys.roots());
            self.lost_root = Some(key);
            self.published_version = None;
            context.signals.settled.send_replace(None);
        }
        self.bucket_lacks_root = revision.is_none() && !planted("root-not-republished");
        self.root_check_at = Some(Instant::now() + jitter(interval, &context.node.random));
        Ok(is_missing)
    }

    /// Fails unless the committed root is the published one of version `highest`, or a later one.
    async fn require_known(&mut self, highest: u64) -> Result<()> {
        let context = self.context;
        let committed = context.partition.view().root.version();
        if highest > committed {
            // A deposed leader would find its successor's root here, so leadership is confirmed
            // first.
            context.await_confirmation().await;
        }
        let root = context.partition.view().root;
        let key = context.bucket().revision(highest).key(&context.objects.keys.roots());
        let mut is_known = highest <= root.version();
        if highest == root.version() && self.root_check_at.is_none() {
            let _permit = context.node.small_requests.acquire().await;
            let stored = context.bucket().store.find(&key).await?;
            // An unreadable root is reported when this one is published.
            if let Some(Ok(published)) = stored.map(|bytes| PublishedRoot::decode(&bytes)) {
                is_known = published.root == root;
                self.published_version = Some(highest);
            }
        }
        if is_known {
            return Ok(());
        }
        Err(self.stop_after_rollback(format!(
            "the store has {key}, which the partition's replicas do not know, so their disks were \
             rolled back: start from the newest disks, or rebuild the cluster with `esker restore`"
        )))
    }

    /// Stops all sweeps, and tells the partition.
    fn stop_after_rollback(&mut self, message: String) -> Error {
        let error = Error::RolledBack(message);
        self.published_version = None;
        self.context.signals.settled.send_replace(None);
        self.context.signals.rolled_back.send_replace(Some(error.clone()));
        error
    }
}
