//! Removes the orphaned objects that crashes, elections and lost replies leave in a partition's
//! folder.
//!
//! A sweep compares the folder with a root that this uploader has published. An object that the
//! root does not name is deleted only if no later root can name it: either the object is from an
//! earlier generation or term, or it is from this term and its upload was settled before the root
//! was published. A sweep never touches an object of a later term or a key that it does not
//! understand, and it holds one path of the tree in memory. It deletes nothing while the bucket
//! lacks that root, or has a root that the uploader does not know.
//!
//! Edits happen at the two ends of a partition, so the sweep that follows an election or an outage
//! lists only those, however long the history is. The others list everything.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use esker_host::jitter;
use esker_host::rig::{planted, scaled};
use esker_manifest::{ObjectName, Root, Walk};
use futures::TryStreamExt;
use object_store::path::Path;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::context::Context;
use super::handle::{Settled, SweepReport, SweepRequest};
use crate::Error;
use crate::error::Result;
use crate::keys::Revision;
use crate::store::{DELETE_KEYS_MAX, REPORTED_KEYS_MAX};

/// Long enough to stay clear of start-up, and for the last leader's requests to have landed.
const FIRST_DELAY: Duration = Duration::from_secs(60);
const ORPHAN_DELAY: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_secs(12 * 3600);
const PUBLISH_WAIT_MAX: Duration = Duration::from_secs(30);
/// No uploader names this many objects, so an id this far from `first_id` belongs to another
/// uploader.
const OBJECTS_MAX: u64 = 1 << 40;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Ends,
    Periodic,
    /// Only a requested sweep reports the objects that it finds.
    Requested {
        dry_run: bool,
    },
}

impl Kind {
    fn is_dry(self) -> bool {
        self == Kind::Requested { dry_run: true }
    }
}

pub async fn run(context: &Context, mut requests: mpsc::Receiver<SweepRequest>) {
    let after = |delay| Instant::now() + jitter(delay, &context.node.random);
    let (first_delay, interval) = scaled((FIRST_DELAY, INTERVAL), (ORPHAN_DELAY, ORPHAN_DELAY));
    let (mut due, mut periodic_due) = (after(first_delay), after(interval));
    loop {
        tokio::select! {
            biased;
            Some(SweepRequest { dry_run, reply }) = requests.recv() => {
                let _ = reply.send(Box::pin(context.sweep(Kind::Requested { dry_run })).await);
            }
            () = context.signals.has_orphans.notified() => due = due.min(after(ORPHAN_DELAY)),
            () = sleep_until(due) => {
                let kind = if due >= periodic_due { Kind::Periodic } else { Kind::Ends };
                // With no record there was never an upload, unless by the cluster before a restore.
                let used = context.partition.view().committed_end.0 > 0
                    || context.bucket().owner.generation > 1;
                if used && let Err(error) = Box::pin(context.sweep(kind)).await {
                    let partition = context.objects.keys.partition;
                    tracing::debug!(%partition, "no sweep: {error}");
                    due = after(first_delay);
                    continue;
                }
                if kind == Kind::Periodic {
                    periodic_due = after(interval);
                }
                due = periodic_due;
            }
        }
    }
}

impl Context {
    /// Waits until the root that is committed now, or a later one, is published.
    async fn settled(&self) -> Result<Settled> {
        let version = self.partition.view().root.version();
        let mut published = self.signals.settled.subscribe();
        let is_current = |settled: &Option<Settled>| {
            settled.as_ref().is_some_and(|settled| settled.root.version() >= version)
        };
        let waited = timeout(PUBLISH_WAIT_MAX, published.wait_for(is_current)).await;
        waited.ok().and_then(|settled| settled.ok()?.clone()).ok_or_else(|| {
            self.signals.last_error.lock().clone().unwrap_or_else(|| {
                Error::Unavailable("the manifest is not published yet: try again".into())
            })
        })
    }

    /// Fails unless the bucket's highest root is `settled`'s, or a later one of this uploader's.
    /// Returns false for a partition that has had no reason to publish a root.
    async fn is_published(&self, settled: &Settled) -> Result<bool> {
        let bucket = self.bucket();
        let highest = bucket.highest_root(self.objects.keys.partition).await?;
        let Some(highest) = highest.map_or(Ok(None), |it| bucket.own_version(it))? else {
            let needs_no_root = settled.root.version() == 0 && bucket.owner.generation == 1;
            return if needs_no_root { Ok(false) } else { Err(self.request_root_check()) };
        };
        let known = settled.root.version()..=self.partition.view().root.version();
        if known.contains(&highest) || planted("disk-outranks-bucket") {
            return Ok(true);
        }
        Err(self.request_root_check())
    }

    /// Asks the work loop to check the root, and returns the error that ends this sweep.
    fn request_root_check(&self) -> Error {
        self.signals.needs_root_check.store(true, SeqCst);
        self.signals.wake();
        Error::Unavailable(format!(
            "the store does not have the present root of {}, so nothing is swept: try again",
            self.objects.keys.partition
        ))
    }

    async fn sweep(&self, kind: Kind) -> Result<SweepReport> {
        let _sweep = self.node.sweeps.acquire().await;
        let (settled, mut swept) = (&self.settled().await?, SweepReport::default());
        if !self.is_published(settled).await? {
            return Ok(swept);
        }
        let (bucket, keys) = (self.bucket(), self.objects.keys);
        let (folder, roots) = (keys.folder(), keys.roots());
        let current = bucket.revision(settled.root.version());
        let root_of = |key: &Path| Revision::parse(&roots, key);
        let settled_name =
            |key: &Path| keys.parse_object(key).filter(|name| self.is_settled(name, settled));
        let mut index_nodes = settled.root.entries().iter().filter(|entry| entry.is_index_node());
        let listed = match (kind, index_nodes.next(), index_nodes.next_back()) {
            (Kind::Ends, Some(first), Some(last)) => {
                let middle = keys.before(first.base_offset() + 1)..keys.before(last.base_offset());
                bucket.store.list_around(&folder, middle)
            }
            _ => bucket.store.list(&folder),
        };
        let mut chunks = listed.try_chunks(DELETE_KEYS_MAX);
        while let Some(chunk) = chunks.try_next().await.map_err(|error| error.1)? {
            let mut garbage = Vec::new();
            for object in chunk {
                let is_garbage = match settled_name(&object.location) {
                    Some(name) => !self.is_named(&settled.root, name).await?,
                    None => root_of(&object.location).is_some_and(|root| root < current),
                };
                if is_garbage {
                    garbage.push(object);
                }
            }
            if !kind.is_dry() && !garbage.is_empty() && !planted("orphans-stay") {
                bucket.delete(garbage.iter().map(|it| it.location.clone()).collect()).await?;
            }
            if matches!(kind, Kind::Requested { .. }) {
                let reported = garbage.into_iter().take(REPORTED_KEYS_MAX - swept.objects.len());
                swept.objects.extend(reported.map(|object| (object.location.into(), object.size)));
            }
        }
        if !kind.is_dry() {
            let is_settled = |key: &Path| {
                settled_name(key).is_some() || root_of(key).is_some_and(|root| root <= current)
            };
            bucket.store.clear_staging(&folder, is_settled).await?;
        }
        Ok(swept)
    }

    /// Whether no edit that is yet to commit can name the object.
    fn is_settled(&self, name: &ObjectName, settled: &Settled) -> bool {
        let (theirs, ours) =
            ((name.generation, name.term), (self.bucket().owner.generation, self.term));
        let ours = if planted("sweep-unsettled") { (u32::MAX, ours.1) } else { ours };
        if planted("no-term-fence") && theirs > ours {
            return true;
        }
        // A restart can resume a term, so one term can have had an uploader before this one.
        let serial = name.id.wrapping_sub(self.first_id);
        theirs < ours
            || (theirs == ours && !(settled.names_allocated..OBJECTS_MAX).contains(&serial))
    }

    pub(super) async fn is_named(&self, root: &Root, name: ObjectName) -> Result<bool> {
        let list_count = if planted("sweep-ignores-undo") { 1 } else { usize::MAX };
        for walk in root.walk_all(name.base_offset).into_iter().take(list_count) {
            if self.finds(walk, name).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn finds(&self, mut walk: Walk, name: ObjectName) -> Result<bool> {
        // The first index node may hold children below the start, which are named until it is
        // opened.
        while let Some(entry) = walk.next().filter(|entry| entry.base_offset() <= name.base_offset)
        {
            if entry.name.level <= name.level {
                return Ok(entry.name == name);
            }
            match self.objects.children(&entry).await {
                // An index node that is lost, or has just expired, may have named it.
                Err(error) if error.is_loss() => return Ok(true),
                children => walk.descend(children?),
            }
        }
        Ok(false)
    }
}
