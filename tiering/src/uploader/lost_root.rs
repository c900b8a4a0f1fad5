//! Tells orphans from forgotten history, in a partition whose root has gone from the bucket.
//!
//! A fragment that the committed root does not name is normally an orphan, and is swept once that
//! root is published again. But if the replicas' disks were rolled back too, the fragment may be the
//! only copy of its records. Only committed records are uploaded, so every record of a true orphan
//! has expired, or is in a named fragment, or is in the leader's log, or was compacted there.

use esker_manifest::{ObjectName, Root};
use esker_segment::batch::Batches;
use esker_types::Offset;
use futures::TryStreamExt;
use object_store::ObjectMeta;
use object_store::path::Path;

use super::context::Context;
use crate::Error;
use crate::error::Result;
use crate::fragment::Block;

impl Context {
    /// The key of a fragment that has records which the partition would lose with it.
    pub(super) async fn find_forgotten_fragment(&self) -> Result<Option<Path>> {
        let permit = self.node.small_requests.acquire().await;
        let mut fragments = self.bucket().own_fragments(self.objects.keys.partition);
        while let Some((name, object)) = fragments.try_next().await? {
            if self.is_forgotten(name, &object).await? {
                drop(permit);
                return self.confirm_forgotten(name, object).await;
            }
        }
        Ok(None)
    }

    /// A deposed leader does not know its successor's fragments, and a slow one may not have applied
    /// all that is committed. So the fragment is judged again, once leadership is confirmed.
    async fn confirm_forgotten(
        &self,
        name: ObjectName,
        object: ObjectMeta,
    ) -> Result<Option<Path>> {
        self.await_confirmation().await;
        if self.is_forgotten(name, &object).await? {
            return Ok(Some(object.location));
        }
        Err(Error::Unavailable("the partition changed while its fragments were checked".into()))
    }

    async fn is_forgotten(&self, name: ObjectName, object: &ObjectMeta) -> Result<bool> {
        let root = self.partition.view().root;
        if self.is_named(&root, name).await? {
            return Ok(false);
        }
        let Some(last_block) = self.bucket().last_block(object).await? else { return Ok(false) };
        let (view, end) = (self.partition.view(), last_block.next_offset);
        if end <= view.recoverable_start() {
            return Ok(false);
        }
        if end > view.committed_end {
            return Ok(true);
        }
        let is_as_appended = end > root.end_offset().max(view.rewritten_end);
        if is_as_appended && !self.log_has_last_batch(&object.location, last_block).await? {
            return Ok(true);
        }
        Ok(!self.are_stored(&root, name.base_offset.max(view.log_start), end).await?)
    }

    /// Whether the leader's log has the block's last batch, at the same offset. If it has another
    /// batch there, the leader has used published offsets again.
    async fn log_has_last_batch(&self, key: &Path, block: Block) -> Result<bool> {
        let stored = self.bucket().store.get_range(key, block.range()).await?;
        let Some(Ok((_, last_batch))) = Batches(&stored).last() else { return Ok(false) };
        let local = self.partition.read(block.next_offset + -1, 1).await.map_err(|error| {
            Error::Unavailable(format!("the local log can't be compared with {key}: {error}"))
        })?;
        Ok(local.first().is_some_and(|run| run.starts_with(last_batch)))
    }

    /// Whether the bucket has every fragment that `root` names for the offsets `from` to `end`. A
    /// merge or a compaction that the replicas have forgotten has deleted some of those.
    async fn are_stored(&self, root: &Root, from: Offset, end: Offset) -> Result<bool> {
        let mut walk = root.walk(from);
        loop {
            let fragment = match self.objects.next_fragment(&mut walk).await {
                Err(error) if error.is_loss() => return Ok(false),
                next => next?.filter(|fragment| fragment.base_offset() < end),
            };
            let Some(fragment) = fragment else { return Ok(true) };
            if !self.bucket().store.exists(&self.objects.key(&fragment)).await? {
                return Ok(false);
            }
        }
    }
}
