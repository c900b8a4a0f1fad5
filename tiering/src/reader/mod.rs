//! Reads from the bucket, for the whole node.

mod aborted;
mod cache;
mod hedge;
mod objects;
mod prefetch;
mod time;
mod verify;
mod window;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use esker_manifest::Root;
use esker_segment::batch::Batches;
use esker_segment::{Offset, PartitionId};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use cache::Cache;
use hedge::Hedger;
pub(crate) use objects::Objects;
use objects::Opened;
use prefetch::Cursors;
pub use time::Found;
pub use verify::{Fault, Verified};

use crate::error::Result;
use crate::{Bucket, Error};

/// Searches by time that are under way, whether or not their requests still wait.
const SEARCHES_MAX: usize = 1024;
/// Passes that read ahead. One that finds no place is skipped.
const PREFETCHES_MAX: usize = 1024;

/// Serves batches from the bucket. Cheap to clone.
///
/// Every method may be cancelled: the request that it has sent goes on, and its answer is there for
/// the next call. A root that has been replaced may name objects that are gone, so on
/// [`Error::Missing`] look for a newer one before reporting a loss.
#[derive(Clone)]
pub struct Reader(Arc<Shared>);

struct Shared {
    bucket: Bucket,
    budget_bytes: u64,
    runtime: Handle,
    cache: Arc<Cache>,
    hedger: Hedger,
    cursors: Mutex<Cursors>,
    searches: Arc<Semaphore>,
    prefetches: Arc<Semaphore>,
}

impl Reader {
    /// Requests, checksums and decompression run on `runtime`. Nothing is allocated up front.
    pub fn new(bucket: Bucket, budget_bytes: u64, runtime: Handle) -> Reader {
        Reader(Arc::new(Shared {
            bucket,
            budget_bytes,
            cache: Cache::new(budget_bytes, runtime.clone()),
            runtime,
            hedger: Hedger::new(),
            cursors: Mutex::default(),
            searches: Arc::new(Semaphore::new(SEARCHES_MAX)),
            prefetches: Arc::new(Semaphore::new(PREFETCHES_MAX)),
        }))
    }

    pub fn bucket(&self) -> &Bucket {
        &self.0.bucket
    }

    /// What the cache holds or has sent for.
    pub fn cached_bytes(&self) -> u64 {
        self.0.cache.size_bytes()
    }

    /// Runs of whole batches, from the one that holds `offset` or else the first after it.
    ///
    /// It waits for the first batch only, and adds whatever else is in memory, up to
    /// `size_bytes_max`. With `at_least_one` the first batch may exceed that. It resolves on its
    /// first poll if that batch is in memory. The caller checks `offset` against the log start.
    pub async fn read(
        &self,
        partition: PartitionId,
        root: Arc<Root>,
        offset: Offset,
        size_bytes_max: usize,
        at_least_one: bool,
    ) -> Result<Vec<Bytes>> {
        let objects = self.objects(partition);
        let runs = Runs { next: offset, left_bytes: size_bytes_max, at_least_one, runs: vec![] };
        let mut gather = runs.gather(objects.clone(), root.clone()).boxed();
        let counters = self.0.bucket.store.counters();
        let Runs { next, runs, .. } = match (&mut gather).now_or_never() {
            Some(gathered) => {
                gathered.inspect(|_| _ = counters.cache_hits.fetch_add(1, Relaxed))?
            }
            None => {
                counters.cache_misses.fetch_add(1, Relaxed);
                gather.await?
            }
        };
        let size_bytes = runs.iter().map(|run| run.len() as u64).sum();
        // The other half is for what is being read, and for consumers that follow close behind.
        let budget_bytes = self.0.budget_bytes / 2;
        let ahead_bytes =
            self.0.cursors.lock().served(partition, (offset, next), size_bytes, budget_bytes);
        if ahead_bytes > 0
            && let Ok(permit) = self.0.prefetches.clone().try_acquire_owned()
        {
            let pass = prefetch::read_ahead(objects, root, next, ahead_bytes);
            self.0.runtime.spawn(pass.map(|()| drop(permit)));
        }
        Ok(runs)
    }

    pub(crate) fn objects(&self, partition: PartitionId) -> Objects {
        Objects { reader: self.clone(), keys: self.0.bucket.keys(partition) }
    }

    /// Runs `work` to its end, even if the caller gives up.
    async fn detach<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let permit = self.0.searches.clone().acquire_owned().await;
        let task = self.0.runtime.spawn(work.inspect(|_| drop(permit)));
        task.await.map_err(|error| Error::Unavailable(format!("a remote read ended: {error}")))?
    }
}

/// The answer to a read, as it is gathered.
struct Runs {
    next: Offset,
    left_bytes: usize,
    at_least_one: bool,
    runs: Vec<Bytes>,
}

impl Runs {
    async fn gather(mut self, objects: Objects, root: Arc<Root>) -> Result<Runs> {
        let mut walk = root.walk(self.next);
        loop {
            let fragment = if self.runs.is_empty() {
                let Some(entry) = objects.next_fragment(&mut walk).await? else { return Ok(self) };
                objects.open(entry).await?
            } else {
                let Some(fragment) = objects.peek_fragment(&mut walk) else { return Ok(self) };
                fragment
            };
            for block in fragment.footer.blocks_from(self.next) {
                let bytes = if self.runs.is_empty() {
                    objects.block(&fragment, block).await?
                } else {
                    let Some(bytes) = objects.peek_block(&fragment, block) else { return Ok(self) };
                    bytes
                };
                if !self.take(&objects, &fragment, bytes)? {
                    return Ok(self);
                }
            }
        }
    }

    /// Takes what is wanted of one block. Says whether there is room for more.
    fn take(&mut self, objects: &Objects, fragment: &Opened, block: Bytes) -> Result<bool> {
        let (mut start, mut end) = (0, 0);
        for batch in Batches(&block) {
            let (header, _) =
                batch.map_err(|error| Error::damaged(&objects.key(&fragment.entry), error))?;
            if header.next_offset() <= self.next && start == end {
                start += header.size_bytes;
            } else if std::mem::take(&mut self.at_least_one) || header.size_bytes <= self.left_bytes
            {
                self.left_bytes = self.left_bytes.saturating_sub(header.size_bytes);
                self.next = header.next_offset();
            } else {
                break;
            }
            end += header.size_bytes;
        }
        if start < end {
            // A slice keeps its whole block in memory for as long as a client leaves it unread.
            self.runs.push(match end - start < block.len() / 4 {
                true => Bytes::copy_from_slice(&block[start..end]),
                false => block.slice(start..end),
            });
        }
        Ok(end == block.len() && self.left_bytes > 0)
    }
}
