//! Reading batches, from whichever tier has them.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_host::network::Chunk;
use esker_host::rig::planted;
use esker_manifest::Root;
use esker_protocol::fetch::Payload;
use esker_segment::Offset;
use esker_tiering::{Error, Reader};
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::{Bounds, Partition};

/// A partition logs this many different failures in this long, and each of them once.
const COMPLAINTS_MAX: usize = 8;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

/// A run of whole batches.
pub struct Records(pub Chunk);

impl Payload for Records {
    fn size_bytes(&self) -> usize {
        self.0.size_bytes()
    }
}

pub enum Read {
    Local(Vec<Records>),
    /// Dropping this leaves the store's requests running, for the next read to find.
    Remote(BoxFuture<'static, Result<Vec<Records>, ResponseError>>),
    /// The offset is below the log start or above the high watermark.
    Outside,
}

impl Partition {
    /// Batches from the one that holds `offset`. With `at_least_one`, the first may pass the limit.
    pub fn read(
        self: &Arc<Self>,
        offset: Offset,
        size_bytes_max: usize,
        at_least_one: bool,
    ) -> (Bounds, Result<Read, ResponseError>) {
        // With the log held, nothing is evicted behind a manifest that is newer than these bounds.
        let log = self.replica().map(|replica| replica.log());
        let bounds = self.ledger.bounds();
        if !(bounds.log_start..=bounds.high_watermark).contains(&offset) {
            return (bounds, Ok(Read::Outside));
        }
        if offset == bounds.high_watermark || (size_bytes_max == 0 && !at_least_one) {
            return (bounds, Ok(Read::Local(Vec::new())));
        }
        let log = log.filter(|log| offset >= log.start().offset);
        let extents = log.map(|log| {
            let end =
                if planted("read-uncommitted") { log.end().offset } else { bounds.high_watermark };
            log.read(offset..end, size_bytes_max as u64, at_least_one)
        });
        let verified = extents.map(|extents| {
            let parts =
                extents?.into_iter().map(|extent| Ok(Records(Chunk::File(extent.verified()?))));
            parts.collect::<std::io::Result<_>>()
        });
        match verified {
            Some(Ok(records)) => return (bounds, Ok(Read::Local(records))),
            Some(Err(damage)) if offset >= bounds.root.end_offset() => {
                return (bounds, Err(self.complain(damage)));
            }
            Some(Err(damage)) => _ = self.complain(damage),
            None => {}
        }
        let this = self.clone();
        let remote = async move {
            let read = |reader: Reader, root| {
                let id = this.id;
                async move { reader.read(id, root, offset, size_bytes_max, at_least_one).await }
            };
            let runs = this.ask_bucket(read).await.inspect_err(|_| this.repair(offset))?;
            // Retention may have moved on meanwhile, and the reader with it.
            match offset < this.ledger.bounds().log_start {
                true => Err(ResponseError::OffsetOutOfRange),
                false => Ok(runs.into_iter().map(Chunk::Memory).map(Records).collect()),
            }
        };
        (bounds, Ok(Read::Remote(remote.boxed())))
    }

    /// Has a leader upload the fragment that holds `offset` again, if the last failure was its loss.
    fn repair(&self, offset: Offset) {
        if let Some(uploader) = self.ledger.uploader()
            && self.needs_repair.swap(false, Relaxed)
        {
            tokio::spawn(async move { uploader.repair(offset).await });
        }
    }

    /// The size of the committed batches on this disk, from the one that holds `offset`.
    pub fn bytes_from(&self, offset: Offset) -> u64 {
        let offsets = offset..self.ledger.bounds().high_watermark;
        self.replica().and_then(|replica| replica.log().size_bytes(offsets).ok()).unwrap_or(0)
    }

    /// Asks about the present root, and again if an object has gone because the root has changed.
    pub(super) async fn ask_bucket<T, F: Future<Output = Result<T, Error>>>(
        &self,
        ask: impl Fn(Reader, Arc<Root>) -> F,
    ) -> Result<T, ResponseError> {
        let archive = self.archive.as_ref().ok_or(ResponseError::KafkaStorageError)?;
        loop {
            let root = self.ledger.bounds().root;
            let error = match ask(archive.reader.clone(), root.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let is_missing = matches!(error, Error::Missing { .. });
            let is_stale = || self.ledger.bounds().root.version() != root.version();
            if is_missing && !is_stale() {
                // Only a leader can tell a lost object from one that a later root has dropped.
                self.confirm().await?;
            }
            if !(is_missing && is_stale()) {
                if self.is_news(&error) {
                    self.needs_repair.store(error.is_loss(), Relaxed);
                    tracing::error!(log = %self.id, "a read has failed: {error}");
                }
                return Err(ResponseError::KafkaStorageError);
            }
        }
    }

    pub(super) fn complain(&self, error: impl Display) -> ResponseError {
        self.ledger.stir();
        if self.is_news(&error) {
            tracing::error!(log = %self.id, "a read has failed: {error}");
        }
        ResponseError::KafkaStorageError
    }

    fn is_news(&self, error: &impl Display) -> bool {
        let (mut recent, message) = (self.complaints.lock(), error.to_string());
        recent.retain(|(at, _)| at.elapsed() < COMPLAINT_INTERVAL);
        let is_news =
            recent.len() < COMPLAINTS_MAX && recent.iter().all(|(_, old)| *old != message);
        recent.extend(is_news.then(|| (Instant::now(), message)));
        is_news && !self.closed.is_cancelled()
    }
}
