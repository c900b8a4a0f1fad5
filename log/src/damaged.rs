//! A log that is too damaged to open, and the only way to make it usable again.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_segment::Position;
use esker_types::Term;

use crate::journal::Journal;
use crate::snapshot_file::{SnapshotFile, SnapshotReader, SnapshotWriter};
use crate::state::{CatchUpTarget, Checkpoint, StateFile, Vote};
use crate::unreadable::{JOURNAL_LOSS, has_journal_loss};
use crate::watermark::DurableWatermark;

/// What can still be read of a log's state.
pub struct DamagedLog {
    journal: Arc<Journal>,
    directory: PathBuf,
    state: StateFile,
    watermark: DurableWatermark,
}

impl DamagedLog {
    pub fn open(journal: Arc<Journal>, name: &Path) -> io::Result<DamagedLog> {
        let (directory, watermark) =
            (journal.root.join(name), DurableWatermark::open(&journal, name)?);
        let state = StateFile::open(&journal, &directory)?;
        Ok(DamagedLog { journal, directory, state, watermark })
    }

    /// The last checkpoint that is intact, which may not be the last that was written.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.state.checkpoint
    }

    pub fn snapshot_reader(&self, file: SnapshotFile) -> SnapshotReader {
        SnapshotReader::new(&self.journal, &self.directory, file)
    }

    pub fn create_snapshot_file(&self) -> io::Result<SnapshotWriter> {
        SnapshotWriter::create(&self.journal, &self.directory)
    }

    /// How far the log was known to be synced.
    pub fn end(&self) -> Option<Position> {
        let applied = self.checkpoint().applied;
        self.watermark.durable.map(|it| if it.end.index > applied.index { it.end } else { applied })
    }

    /// Whether the disk can't read what lies past [`DamagedLog::end`], which may have been synced
    /// too.
    pub fn may_end_later(&self) -> bool {
        self.journal.unreadable_logs.get(&self.directory).may_end_later
    }

    /// For a log that has no peer to ask. Lets the log open without the unreadable parts of its
    /// state files and of the journal, provided that it still reaches its durable watermark.
    /// Returns whether the next open will behave differently.
    pub fn rely_on_watermark(&self) -> io::Result<bool> {
        let DamagedLog { journal, directory, state, .. } = self;
        let had_journal_loss = has_journal_loss(&*journal.disk, directory)?;
        journal.remove(&directory.join(JOURNAL_LOSS))?;
        let was_permitted = journal.unreadable_logs.get(directory).may_skip_state;
        journal.unreadable_logs.update(directory, |it| it.may_skip_state = true);
        Ok(had_journal_loss || (state.unreadable.is_some() && !was_permitted))
    }

    /// The highest term in the state file or the durable watermark.
    pub fn term(&self) -> Term {
        let voted = self.state.vote.unwrap_or_default().term;
        voted.max(self.watermark.durable.unwrap_or_default().term)
    }

    /// Gives the log a new state. From then on, whatever is broken past `checkpoint.applied` counts
    /// as torn.
    pub fn rewrite(
        &mut self,
        term: Term,
        checkpoint: Checkpoint,
        catch_up_target: Option<CatchUpTarget>,
    ) -> io::Result<()> {
        // The watermark is written first, because a crash can keep any part of the new state file.
        self.watermark.record_recovery(term, catch_up_target)?;
        let state = &mut self.state;
        state.vote = Some(Vote::for_nobody(term));
        state.checkpoint = checkpoint;
        state.catch_up_target = state.catch_up_target.max(catch_up_target);
        state.rewrite(&self.journal, &self.directory)
    }

    /// Calls `done`, on any thread, once the new state is durable.
    pub fn sync(&self, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        self.journal.sync(self.state.files().last(), done);
    }

    /// Removes the traces of the damage, once the new state is durable.
    pub fn clear(mut self) -> io::Result<()> {
        self.state.prune(&self.journal)?;
        for path in self.journal.failed_in(&self.directory)? {
            self.journal.remove(&path)?;
            self.journal.forget_failure(&path)?;
        }
        self.journal.remove(&self.directory.join(JOURNAL_LOSS))?;
        self.journal.disk.sync_directory(&self.directory)?;
        self.watermark.lower(Position::default())?;
        self.journal.unreadable_logs.update(&self.directory, |it| it.may_skip_entries = true);
        Ok(())
    }
}
