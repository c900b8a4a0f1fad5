//! Reads from the bucket, for the whole node.

mod aborted;
mod cache;
mod copies;
mod cursors;
mod hedge;
mod objects;
mod prefetch;
mod shared;
mod tails;
mod time;
mod verify;
mod window;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use esker_manifest::Root;
use esker_segment::batch::Batches;
use esker_types::{Offset, PartitionId};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use cache::Cache;
pub use copies::LocalCopies;
use hedge::Hedger;
pub(crate) use objects::Objects;
use objects::OpenFragment;
use shared::Shared;
pub use tails::ContinuedRoot;
pub use time::FoundRecord;
pub use verify::{UnreadableRange, VerifyReport};

use crate::error::Result;
use crate::{Bucket, Error};

/// The most searches by time that may run at once, including those whose callers have given up.
const SEARCHES_MAX: usize = 1024;
/// The most prefetch tasks that may run at once. Any further prefetch is skipped.
const PREFETCHES_MAX: usize = 1024;

/// Serves batches from the bucket. Cheap to clone.
///
/// Every method may be cancelled: the request that it has sent goes on, and its answer is there for
/// the next call. A root that has been replaced may name objects that are gone, so on
/// [`Error::Missing`] look for a newer one before reporting a loss.
#[derive(Clone)]
pub struct Reader(Arc<Shared>);

impl Reader {
    /// Requests, checksums and decompression run on `runtime`. Nothing is allocated up front.
    pub fn new(bucket: Bucket, budget_bytes: u64, runtime: Handle) -> Reader {
        Reader::with_copies(bucket, budget_bytes, runtime, None)
    }

    /// A reader that serves a fragment from `copies`, if it is there.
    pub fn with_copies(
        bucket: Bucket,
        budget_bytes: u64,
        runtime: Handle,
        copies: Option<LocalCopies>,
    ) -> Reader {
        Reader(Arc::new(Shared {
            bucket,
            copies,
            budget_bytes,
            cache: Cache::new(budget_bytes, runtime.clone()),
            runtime,
            hedger: Hedger::new(),
            cursors: Mutex::default(),
            tails: Default::default(),
            searches: Arc::new(Semaphore::new(SEARCHES_MAX)),
            prefetches: Arc::new(Semaphore::new(PREFETCHES_MAX)),
        }))
    }

    pub fn bucket(&self) -> &Bucket {
        &self.0.bucket
    }

    /// The size of the pieces that are cached or loading.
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
                let gathered = gathered?;
                counters.cache_hits.fetch_add(1, Relaxed);
                gathered
            }
            None => {
                counters.cache_misses.fetch_add(1, Relaxed);
                gather.await?
            }
        };
        let size_bytes = runs.iter().map(|run| run.len() as u64).sum();
        // Prefetching gets half of the budget. The other half is for blocks that are being read,
        // and for consumers that follow close behind.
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
        Objects { shared: self.0.clone(), keys: self.0.bucket.keys(partition), reads_copy: false }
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

    /// Adds the wanted batches of one block, and returns whether there is room for more.
    fn take(&mut self, objects: &Objects, fragment: &OpenFragment, block: Bytes) -> Result<bool> {
        let (mut start, mut end) = (0, 0);
        for batch in Batches(&block) {
            let (header, _) =
                batch.map_err(|error| Error::damaged(&objects.key(&fragment.entry), error))?;
            if header.next_offset() <= self.next && start == end {
                start += header.size_bytes;
            } else if self.at_least_one || header.size_bytes <= self.left_bytes {
                self.at_least_one = false;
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
