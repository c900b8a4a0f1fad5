//! Removes what crashes, elections and lost replies leave in a partition's folder.
//!
//! It judges by a root that this uploader has published. An object that the root does not name goes
//! only if no later root can name it: it is from an earlier generation or term, or it is from this
//! term and its upload was settled before the root was published. It never touches a later term or
//! a key that it does not understand, and it holds one path of the tree in memory.

use std::time::Duration;

use esker_manifest::{ObjectName, Root};
use futures::TryStreamExt;
use object_store::path::Path;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::Context;
use super::handle::{Settled, SweepRequest};
use super::outage::jitter;
use crate::Error;
use crate::error::Result;
use crate::keys::Revision;
use crate::store::DELETE_KEYS_MAX;

/// Long enough to stay clear of start-up, and for the last leader's requests to have landed.
const FIRST_DELAY: Duration = Duration::from_secs(60);
const LITTER_DELAY: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_secs(12 * 3600);
const PUBLISH_WAIT_MAX: Duration = Duration::from_secs(30);
/// No uploader names this many objects, so an id that far from its first is another's.
const OBJECTS_MAX: u64 = 1 << 40;

/// What a sweep removed, or would have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Swept {
    pub objects: u64,
    pub size_bytes: u64,
}

pub async fn run(context: &Context, mut requests: mpsc::Receiver<SweepRequest>) {
    let after = |delay| Instant::now() + jitter(delay, &context.node.random);
    let mut due = after(FIRST_DELAY);
    loop {
        tokio::select! {
            biased;
            Some(request) = requests.recv() => {
                let _ = request.reply.send(Box::pin(context.sweep(request.dry_run)).await);
            }
            () = context.signals.littered.notified() => due = due.min(after(LITTER_DELAY)),
            () = sleep_until(due) => {
                let view = context.partition.view();
                // With no record there was never an upload.
                let used = view.committed_end.0 > 0;
                drop(view);
                let failed = used && Box::pin(context.sweep(false)).await.inspect_err(|error| {
                    tracing::debug!(partition = %context.objects.keys.partition, "no sweep: {error}");
                }).is_err();
                due = after(if failed { FIRST_DELAY } else { INTERVAL });
            }
        }
    }
}

impl Context {
    async fn sweep(&self, dry_run: bool) -> Result<Swept> {
        let _sweep = self.node.sweeps.acquire().await;
        loop {
            let settled = self.settled().await?;
            match self.sweep_by(&settled, dry_run).await {
                // Retention took a group from under it.
                Err(Error::Missing { .. })
                    if self.partition.view().root.start_offset() > settled.root.start_offset() => {}
                outcome => return outcome,
            }
        }
    }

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

    async fn sweep_by(&self, settled: &Settled, dry_run: bool) -> Result<Swept> {
        let (bucket, keys) = (self.bucket(), self.objects.keys);
        let (folder, roots) = (keys.folder(), keys.roots());
        let current = bucket.revision(settled.root.version());
        let root_of = |key: &Path| Revision::parse(&roots, key);
        let settled_name =
            |key: &Path| keys.parse_object(key).filter(|name| self.is_settled(name, settled));
        let mut swept = Swept::default();
        let mut chunks = bucket.store.list(&folder).try_chunks(DELETE_KEYS_MAX);
        while let Some(chunk) = chunks.try_next().await.map_err(|error| error.1)? {
            let mut garbage = Vec::new();
            for object in chunk {
                let is_garbage = match settled_name(&object.location) {
                    Some(name) => !self.is_named(&settled.root, name).await?,
                    None => root_of(&object.location).is_some_and(|root| root < current),
                };
                if is_garbage {
                    swept.objects += 1;
                    swept.size_bytes += object.size;
                    garbage.push(object.location);
                }
            }
            if !dry_run && !garbage.is_empty() {
                bucket.delete(garbage).await?;
            }
        }
        if !dry_run {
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
        // A restart can resume a term, so one term can have had an uploader before this one.
        let serial = name.id.wrapping_sub(self.first_id);
        theirs < ours || (theirs == ours && !(settled.objects..OBJECTS_MAX).contains(&serial))
    }

    async fn is_named(&self, root: &Root, name: ObjectName) -> Result<bool> {
        // The first group may hold children below the start, which are named until it is opened.
        let mut walk = root.walk(name.base_offset);
        while let Some(entry) = walk.next().filter(|entry| entry.base_offset() <= name.base_offset)
        {
            if entry.name.level <= name.level {
                return Ok(entry.name == name);
            }
            walk.descend(self.objects.children(&entry).await?);
        }
        Ok(false)
    }
}
