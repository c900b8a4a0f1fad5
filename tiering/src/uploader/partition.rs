//! What an uploader needs of the partition that it serves.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use esker_manifest::{Edit, Entry, Retention, Root};
use esker_segment::{AbortedTransaction, OpenTransactions};
use esker_types::Offset;
use tokio::sync::OwnedMutexGuard;

use super::compact::{Compacted, Compaction, KeyIndex, Workspace};

pub type PartitionError = Box<dyn std::error::Error + Send + Sync>;

/// A topic's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// When off, what is in the bucket stays readable and still expires.
    pub uploads_enabled: bool,
    pub fragment_size_bytes: u64,
    pub fragment_age: Duration,
    pub retention: Retention,
    pub compaction: Option<Compaction>,
}

/// A partition's committed state at one moment.
#[derive(Clone, Debug)]
pub struct View {
    pub root: Arc<Root>,
    pub log_start: Offset,
    /// The offset after the last committed record.
    pub committed_end: Offset,
    /// No fragment may hold this offset yet. A commit marker there may still have to become an abort
    /// in a restore, which can rewrite only the tail.
    pub held_from: Option<Offset>,
    /// Below this, compaction inside the log may have rewritten or removed the batches.
    pub rewritten_end: Offset,
    /// The size of the batches from the root's end to [`View::uploadable_end`], whether or not uploads
    /// are enabled.
    pub backlog_bytes: u64,
    pub settings: Settings,
    pub undo: Undo,
}

/// What has to be kept so that removals can be taken back. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Undo {
    /// The records from here to the log start are kept, and are uploaded if they have not been.
    pub recoverable_start: Option<Offset>,
    /// Whether the fragments that compaction replaces are kept.
    pub keeps_originals: bool,
    /// Tombstones and markers from here on stay. They may delete or abort records that were trimmed
    /// before compaction saw them, and those records may come back.
    pub horizon_max: Option<Offset>,
}

impl View {
    pub fn uploadable_end(&self) -> Offset {
        self.held_from.map_or(self.committed_end, |held| held.min(self.committed_end))
    }

    /// The records below this are gone for good.
    pub fn recoverable_start(&self) -> Offset {
        self.undo.recoverable_start.unwrap_or(self.log_start)
    }
}

/// One partition, on its leader, in one term.
#[async_trait]
pub trait UploadSource: Send + Sync + 'static {
    /// The partition's committed state. This is called often, so it should be cheap.
    fn view(&self) -> View;

    /// The records before this have waited for an unknown time, under earlier uploaders.
    fn inherited_end(&self) -> Offset {
        self.view().committed_end
    }

    /// Runs of committed, verified, whole batches, from the one that holds `from`: one batch at
    /// least, and no more of them than fit `size_bytes_max`.
    async fn read(&self, from: Offset, size_bytes_max: usize)
    -> Result<Vec<Bytes>, PartitionError>;

    /// Keeps the batches that are not uploaded yet from being rewritten, while the guard is held.
    /// This default suits a log that never rewrites them.
    async fn lock_backlog(&self) -> Option<OwnedMutexGuard<()>> {
        None
    }

    /// Called with the bytes of each fragment that has been stored, before it is committed.
    async fn on_stored(&self, _entry: Entry, _parts: &[Bytes]) {}

    /// Proposes `edit` in the uploader's term only, and waits until it is applied. The uploader
    /// learns the outcome from [`UploadSource::view`], and proposes the same edit until that moves.
    ///
    /// If the edit moves the root's end, `open_transactions` are those that are open at the new end.
    async fn commit(
        &self,
        edit: Edit,
        open_transactions: OpenTransactions,
    ) -> Result<(), PartitionError>;

    /// Succeeds only while the uploader's term lasts. This default suits a log with one writer.
    async fn confirm(&self) -> Result<(), PartitionError> {
        Ok(())
    }

    /// The epoch history and producer state to publish with a root that ends at `end`.
    fn state(&self, end: Offset) -> Bytes;

    /// The aborted transactions whose markers lie in `offsets`. The default suits a log that has no
    /// transactions.
    fn aborted(&self, _offsets: Range<Offset>) -> Vec<AbortedTransaction> {
        Vec::new()
    }

    /// The transactions that are open at the root's end, as given to [`UploadSource::commit`]. The
    /// default suits a log that has no transactions.
    fn open_transactions(&self) -> OpenTransactions {
        OpenTransactions::default()
    }

    /// Where compaction passes work. This default and those that follow suit a log that is never
    /// compacted.
    fn workspace(&self) -> Option<Arc<Workspace>> {
        None
    }

    /// Called as a pass begins, for what the last pass of this term gave to
    /// [`UploadSource::keep_key_index`]. The partition may have dropped that.
    fn take_key_index(&self) -> Option<KeyIndex> {
        None
    }

    fn keep_key_index(&self, _index: Option<KeyIndex>) {}

    /// The records below this have been purged, so their keys must leave the disk.
    fn start_after_purge(&self) -> Offset {
        Offset(0)
    }

    /// The committed compaction progress.
    fn compacted(&self) -> Compacted {
        Compacted::default()
    }

    /// Commits the end of a pass, in the uploader's term only.
    async fn commit_compacted(&self, _compacted: Compacted) -> Result<(), PartitionError> {
        Err("the partition cannot be compacted".into())
    }
}
