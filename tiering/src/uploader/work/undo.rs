//! Brings trimmed and compacted records back, or erases what is left of them.

use esker_manifest::Change;
use esker_types::Offset;

use super::Worker;
use crate::Error;
use crate::error::Result;
use crate::uploader::compact::Pass;
use crate::uploader::partition::View;

impl Worker<'_> {
    pub(super) async fn recover(&mut self, start: Offset, restores_originals: bool) -> Result<()> {
        let partition = &self.context.partition;
        let view = partition.view();
        let is_done = |view: &View| {
            view.log_start <= start && (!restores_originals || view.root.originals().is_empty())
        };
        if is_done(&view) {
            return Ok(());
        }
        let is_kept = view.recoverable_start() <= start
            && start <= view.root.start_offset()
            && (view.undo.keeps_originals || !restores_originals);
        if is_kept {
            // A pass would go on to report the recovered records as compacted.
            self.pass = None;
            let change = Change::Recover { start, restores_originals };
            self.commit(&view.root, change, Default::default()).await?;
        }
        if !is_done(&partition.view()) {
            return Err(changed_meanwhile());
        }
        self.flushes.iter_mut().for_each(|flush| flush.log_start = flush.log_start.min(start));
        self.publish().await
    }

    /// Rewrites the first fragment without its records below the log start.
    pub(super) async fn erase_trimmed(&mut self) -> Result<()> {
        let context = self.context;
        let view = context.partition.view();
        // Records that were trimmed since the purge are recoverable, and must stay.
        let erased_end = view.root.recoverable_start();
        let first = view.root.trimmed().iter().chain(view.root.entries()).next();
        let Some(first) = first.filter(|it| it.base_offset() < erased_end) else { return Ok(()) };
        let is_live = view.root.trimmed().is_empty() && view.root.originals().is_empty();
        if first.is_index_node() || !is_live {
            return Err(changed_meanwhile());
        }
        let _upload = context.node.uploads.acquire(first.size_bytes).await;
        self.rewrite(&mut Pass::erasing(erased_end), &view, Change::Replace).await?;
        self.publish().await
    }
}

fn changed_meanwhile() -> Error {
    Error::Unavailable("the partition has changed meanwhile: try again".into())
}
