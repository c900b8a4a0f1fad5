//! Runs a compaction pass one step at a time, between the worker's other edits.

use std::time::Duration;

use esker_manifest::{Change, Entry};
use tokio::time::Instant;

use super::{CompactionTurn, Worker};
use crate::Error;
use crate::error::Result;
use crate::uploader::compact::{Pass, Rewrite, Task};
use crate::uploader::partition::View;

/// The delay after the end of a pass could not be committed.
const RETRY: Duration = Duration::from_secs(1);

impl Worker<'_> {
    /// Removes the files that the running pass may no longer keep. It needs no store, since an outage
    /// can hold a pass up for any time.
    pub(super) fn release_pass_files(&mut self) {
        let partition = &self.context.partition;
        self.pass.take_if(|pass| pass.start() < partition.start_after_purge());
        if let Some(pass) = &mut self.pass {
            pass.keep_within_room();
        }
    }

    /// Takes one step of a compaction pass, and begins a pass if one is due.
    pub(super) async fn compact(&mut self) -> Result<CompactionTurn> {
        let (context, view) = (self.context, self.context.partition.view());
        let is_possible = view.settings.compaction.is_some()
            && !self.planner.is_maintenance_blocked(view.root.version())
            && !view.root.entries().iter().any(|entry| entry.is_index_node());
        if !is_possible {
            self.pass = None;
            return Ok(CompactionTurn::IdleUntil(None));
        }
        let mut pass = match self.pass.take().map_or_else(|| context.begin_pass(&view), Ok) {
            Ok(pass) => pass,
            Err(delay) => {
                return Ok(CompactionTurn::IdleUntil(delay.map(|delay| Instant::now() + delay)));
            }
        };
        let stepped = match pass.next(context, &view.root) {
            Task::IndexKeys(entry) => pass.index_keys(context, &view, entry).await,
            Task::MergeKeys => {
                pass.merge_keys().await;
                Ok(())
            }
            Task::Rewrite if view.undo.keeps_originals => {
                self.rewrite(&mut pass, &view, Change::ReplaceRecoverably).await
            }
            Task::Rewrite => self.rewrite(&mut pass, &view, Change::Replace).await,
            Task::Finish(compacted) => {
                let committed = context.partition.commit_compacted(compacted).await;
                return Ok(match committed {
                    Ok(()) => CompactionTurn::Progressed,
                    Err(_) => CompactionTurn::IdleUntil(Some(Instant::now() + RETRY)),
                });
            }
        };
        match &stepped {
            Err(error) if error.is_loss() && !self.repair_lost(error, &view).await => {
                self.planner.block_maintenance(view.root.version());
            }
            _ => self.pass = Some(pass),
        }
        stepped.map(|()| CompactionTurn::Progressed)
    }

    /// Writes the fragment that `error` names again, and returns whether that was possible.
    async fn repair_lost(&self, error: &Error, view: &View) -> bool {
        let (Error::Missing { key } | Error::Damaged { key, .. }) = error else { return false };
        let mut entries = view.root.entries().iter();
        let lost = entries.find(|entry| self.context.objects.key(entry).as_ref() == key);
        let Some(lost) = lost else { return false };
        self.context.repair(lost.base_offset()).await == Ok(true)
    }

    pub(super) async fn rewrite(
        &mut self,
        pass: &mut Pass,
        view: &View,
        replace: fn(Vec<Entry>) -> Change,
    ) -> Result<()> {
        let context = self.context;
        let (entries, next) =
            Rewrite::run(context, pass, view, &mut || self.allocate_name()).await?;
        if let Some(&last) = entries.last() {
            self.commit(&view.root, replace(entries), Default::default()).await?;
            if !context.partition.view().root.entries().contains(&last) {
                return Ok(());
            }
        }
        pass.advance(next);
        Ok(())
    }
}
