//! Reading batches, from whichever tier has them.

use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use esker_host::network::Chunk;
use esker_host::rig::planted;
use esker_manifest::Root;
use esker_protocol::fetch::Payload;
use esker_segment::{AbortedTransaction, batch};
use esker_tiering::{Error, Reader};
use esker_types::Offset;
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use tokio::time::Instant;

use crate::bounds::Bounds;
use crate::partition::Partition;

/// A partition logs this many different failures in this long, and each of them once.
const LOGGED_ERRORS_MAX: usize = 8;
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(60);

/// A run of whole batches.
pub struct Records(pub Chunk);

impl Payload for Records {
    fn size_bytes(&self) -> usize {
        self.0.size_bytes()
    }
}

#[derive(Default)]
pub struct Batches {
    pub runs: Vec<Records>,
    /// The aborted transactions among the batches, for a consumer of committed records.
    pub aborted: Vec<AbortedTransaction>,
}

impl Batches {
    fn of_memory(runs: &[Bytes], aborted: Vec<AbortedTransaction>) -> Batches {
        let runs = batch::without_empty_batches(runs).into_iter();
        Batches { runs: runs.map(Chunk::Memory).map(Records).collect(), aborted }
    }

    /// A mirror fills the gaps of a compacted source with empty batches. Runs that have any are
    /// copied without them, and others are still sent from their files.
    fn without_empty(self) -> io::Result<Batches> {
        let mut has_empty = false;
        for Records(run) in &self.runs {
            let Chunk::File(part) = run else { continue };
            let mapped = part.file.map(part.range.clone())?;
            has_empty |= batch::Batches(&mapped).flatten().any(|(it, _)| it.record_count == 0);
        }
        if !has_empty {
            return Ok(self);
        }
        let runs = self.runs.into_iter().map(|run| run.0.bytes());
        Ok(Batches::of_memory(&runs.collect::<io::Result<Vec<_>>>()?, self.aborted))
    }

    pub fn size_bytes(&self) -> usize {
        self.runs.iter().map(Payload::size_bytes).sum()
    }
}

pub enum Read {
    Local(Batches),
    /// Dropping this leaves the store's requests running, for the next read to find.
    Remote(BoxFuture<'static, Result<Batches, ResponseError>>),
    /// The offset is below the log start or above the high watermark.
    Outside,
}

impl Partition {
    /// Call this before [`Partition::read`], with the same arguments. That read would otherwise wait
    /// for the disk on the caller's thread.
    pub async fn load_into_page_cache(
        &self,
        offset: Offset,
        size_bytes_max: usize,
        at_least_one: bool,
        only_stable: bool,
    ) {
        let bounds = self.state.bounds();
        let end = if only_stable { bounds.last_stable } else { bounds.high_watermark };
        let start = bounds.log_start.max(bounds.compacted_end);
        if !(start..end).contains(&offset) || (size_bytes_max == 0 && !at_least_one) {
            return;
        }
        let range = self.replica().and_then(|replica| {
            replica.log().range_around(
                |at| at.offset <= offset,
                size_bytes_max as u64,
                at_least_one,
            )
        });
        if let Some(range) = range {
            range.load_if_cold().await;
        }
    }

    /// Batches from the one that holds `offset`. With `at_least_one`, the first may pass the limit.
    /// With `only_stable`, they end where the oldest open transaction begins.
    pub fn read(
        self: &Arc<Self>,
        offset: Offset,
        size_bytes_max: usize,
        at_least_one: bool,
        only_stable: bool,
    ) -> (Bounds, Result<Read, ResponseError>) {
        // With the log held, nothing is evicted behind a manifest that is newer than these bounds.
        let log = self.replica().map(|replica| replica.log());
        let bounds = self.state.bounds();
        if !(bounds.log_start..=bounds.high_watermark).contains(&offset) {
            return (bounds, Ok(Read::Outside));
        }
        let end = if only_stable { bounds.last_stable } else { bounds.high_watermark };
        if offset >= end || (size_bytes_max == 0 && !at_least_one) {
            return (bounds, Ok(Read::Local(Batches::default())));
        }
        if let (Some(log), Some(block)) = (&log, bounds.block_at(offset)) {
            // A block has no aborted records, and no transaction in it is open.
            let run = block.read(log, offset, size_bytes_max, at_least_one);
            let read = run.map(|run| Read::Local(Batches::of_memory(&[run], Vec::new())));
            return (bounds, read.map_err(|damage| self.report_read_error(damage)));
        }
        let knows_aborts = || offset >= self.state.transactions(|all| all.known_from());
        let log = log.filter(|log| {
            offset >= log.start().offset.max(bounds.compacted_end)
                && (!only_stable || knows_aborts())
        });
        let extents = log.map(|log| {
            let end = if planted("read-uncommitted") { log.end().offset } else { end };
            let extents = log.read(offset..end, size_bytes_max as u64, at_least_one)?;
            let read = extents.last().filter(|_| only_stable).map(|last| offset..last.end().offset);
            let aborted = read.map(|read| self.state.transactions(|all| all.aborted(&read)));
            io::Result::Ok((extents, aborted.unwrap_or_default()))
        });
        let verified = extents.map(|found| {
            let (extents, aborted) = found?;
            let runs =
                extents.into_iter().map(|extent| Ok(Records(Chunk::File(extent.verified()?))));
            let batches = Batches { runs: runs.collect::<io::Result<_>>()?, aborted };
            if self.settings().compacts { batches.without_empty() } else { Ok(batches) }
        });
        match verified {
            Some(Ok(batches)) => return (bounds, Ok(Read::Local(batches))),
            Some(Err(damage)) if offset >= bounds.root.end_offset() => {
                return (bounds, Err(self.report_read_error(damage)));
            }
            Some(Err(damage)) => _ = self.report_read_error(damage),
            None => {}
        }
        let this = self.clone();
        let remote = async move {
            let mut runs = this.read_bucket(offset..end, size_bytes_max, at_least_one).await?;
            let aborted = match only_stable.then(|| cut(&mut runs, end)).flatten() {
                Some(next) => this.aborted(offset..next).await?,
                None => Vec::new(),
            };
            // Retention may have moved on meanwhile, and the reader with it.
            match offset < this.state.bounds().log_start {
                true => Err(ResponseError::OffsetOutOfRange),
                false => Ok(Batches::of_memory(&runs, aborted)),
            }
        };
        (bounds, Ok(Read::Remote(remote.boxed())))
    }

    /// Batches from the start of `offsets`. A fragment that compaction has emptied is passed over,
    /// unless the bucket has nothing after it within `offsets`.
    async fn read_bucket(
        &self,
        offsets: Range<Offset>,
        size_bytes_max: usize,
        at_least_one: bool,
    ) -> Result<Vec<Bytes>, ResponseError> {
        let (id, mut from) = (self.id, offsets.start);
        loop {
            let read = |reader: Reader, root| async move {
                reader.read(id, root, from, size_bytes_max, at_least_one).await
            };
            let runs = self.ask_bucket(read).await.inspect_err(|_| self.repair(from))?;
            let mut headers = runs.iter().flat_map(|run| batch::Batches(run).flatten());
            let empty_end = headers.try_fold(from, |_, (header, _)| {
                (header.record_count == 0).then(|| header.next_offset())
            });
            let end = offsets.end.min(self.state.bounds().root.end_offset());
            match empty_end.filter(|next| from < *next && *next < end) {
                Some(next) => from = next,
                None => return Ok(runs),
            }
        }
    }

    /// The transactions aborted within `offsets`. The partition's state is read first, so that
    /// whatever it forgets meanwhile is in the root that is read next.
    async fn aborted(
        &self,
        offsets: Range<Offset>,
    ) -> Result<Vec<AbortedTransaction>, ResponseError> {
        let (recent, known_from) =
            self.state.transactions(|all| (all.aborted(&offsets), all.known_from()));
        if offsets.start >= known_from {
            return Ok(recent);
        }
        let ask = |reader: Reader, root| {
            let (id, offsets) = (self.id, offsets.clone());
            async move { reader.aborted(id, root, offsets).await }
        };
        let older = self.ask_bucket(ask).await?.into_iter();
        Ok(older.filter(|it| it.marker_offset < known_from).chain(recent).collect())
    }

    /// Has a leader upload the fragment that holds `offset` again, if the last failure was its loss.
    fn repair(&self, offset: Offset) {
        if let Some(uploader) = self.state.uploader()
            && self.needs_repair.swap(false, Relaxed)
        {
            tokio::spawn(async move { uploader.repair(offset).await });
        }
    }

    /// Whether a fetch has given up on a read from the bucket, and none has succeeded since.
    pub fn is_bucket_read_overdue(&self) -> bool {
        self.is_bucket_read_overdue.load(Relaxed)
    }

    pub fn set_bucket_read_overdue(&self, is_overdue: bool) {
        self.is_bucket_read_overdue.store(is_overdue, Relaxed);
    }

    /// The size of the committed batches on this disk, from the one that holds `offset`.
    pub fn bytes_from(&self, offset: Offset) -> u64 {
        let Some(log) = self.replica().map(|replica| replica.log()) else { return 0 };
        self.state.bounds().bytes_from(&log, offset).unwrap_or(0)
    }

    /// Asks about the present root, and again if an object has gone because the root has changed.
    pub(crate) async fn ask_bucket<T, F: Future<Output = Result<T, Error>>>(
        &self,
        ask: impl Fn(Reader, Arc<Root>) -> F,
    ) -> Result<T, ResponseError> {
        let archive = self.resources.archive.as_ref().ok_or(ResponseError::KafkaStorageError)?;
        loop {
            let root = self.state.bounds().root;
            let error = match ask(archive.reader.clone(), root.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let is_missing = matches!(error, Error::Missing { .. });
            let is_stale = || self.state.bounds().root != root;
            if is_missing && !is_stale() {
                // Only a leader can tell a lost object from one that a later root has dropped.
                self.confirm().await?;
            }
            if !(is_missing && is_stale()) {
                if self.should_log(&error) {
                    self.needs_repair.store(error.is_loss(), Relaxed);
                    tracing::error!(log = %self.id, "a read has failed: {error}");
                }
                return Err(ResponseError::KafkaStorageError);
            }
        }
    }

    pub(crate) fn report_read_error(&self, error: impl Display) -> ResponseError {
        self.state.note_activity();
        if self.should_log(&error) {
            tracing::error!(log = %self.id, "a read has failed: {error}");
        }
        ResponseError::KafkaStorageError
    }

    fn should_log(&self, error: &impl Display) -> bool {
        let (mut recent, message) = (self.logged_errors.lock(), error.to_string());
        recent.retain(|(at, _)| at.elapsed() < ERROR_LOG_INTERVAL);
        let should_log =
            recent.len() < LOGGED_ERRORS_MAX && recent.iter().all(|(_, old)| *old != message);
        recent.extend(should_log.then(|| (Instant::now(), message)));
        should_log && !self.closed.is_cancelled()
    }
}

/// Drops the batches from `end` on. Returns the offset after those that are left, if any are.
fn cut(runs: &mut Vec<Bytes>, end: Offset) -> Option<Offset> {
    let mut next = None;
    runs.retain_mut(|run| {
        let headers = batch::Batches(run).flatten().map(|(header, _)| header);
        let kept = headers.take_while(|header| header.base_offset < end);
        let size_bytes =
            kept.inspect(|it| next = Some(it.next_offset())).map(|it| it.size_bytes).sum();
        run.truncate(size_bytes);
        size_bytes > 0
    });
    next
}
