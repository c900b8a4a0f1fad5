//! A log that is too damaged to open, and the one way to make it open again.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_segment::{Position, Term};

use crate::journal::Journal;
use crate::state::{Checkpoint, Debt, StateFile, Vote};
use crate::unreadable::{JOURNAL_LOSS, has_journal_loss};
use crate::witness::Witness;

/// What can still be read of a log's state.
pub struct Remains {
    journal: Arc<Journal>,
    directory: PathBuf,
    state: StateFile,
    witness: Witness,
}

impl Remains {
    pub fn open(journal: Arc<Journal>, name: &Path) -> io::Result<Remains> {
        let (directory, witness) = (journal.root.join(name), Witness::open(&journal, name)?);
        let state = StateFile::open(&journal, &directory)?;
        Ok(Remains { journal, directory, state, witness })
    }

    /// The last one that is whole, which may not be the last that was written.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.state.checkpoint
    }

    /// How far the log was known to be synced.
    pub fn end(&self) -> Option<Position> {
        let applied = self.checkpoint().applied;
        self.witness.promised.map(|it| if it.end.index > applied.index { it.end } else { applied })
    }

    /// Whether the disk can't read what lies past [`Remains::end`], which may have been synced too.
    pub fn may_end_later(&self) -> bool {
        self.journal.unreadable.get(&self.directory).hides_end
    }

    /// For a log that has no peer to ask. Lets it open without the unreadable parts of its state
    /// files and of the journal, provided that it still holds all that its witness knows of.
    /// Returns whether that changes anything.
    pub fn rely_on_witness(&self) -> io::Result<bool> {
        let Remains { journal, directory, state, .. } = self;
        let had_journal_loss = has_journal_loss(&*journal.disk, directory)?;
        journal.remove(&directory.join(JOURNAL_LOSS))?;
        let had_leave = journal.unreadable.get(directory).may_skip_state;
        journal.unreadable.update(directory, |it| it.may_skip_state = true);
        Ok(had_journal_loss || (state.unreadable.is_some() && !had_leave))
    }

    /// The highest term that there is a trace of.
    pub fn term(&self) -> Term {
        let voted = self.state.vote.unwrap_or_default().term;
        voted.max(self.witness.promised.unwrap_or_default().term)
    }

    /// Gives the log a new state. From then on, whatever is broken past `checkpoint.applied` counts
    /// as torn.
    pub fn rewrite(
        &mut self,
        term: Term,
        checkpoint: Checkpoint,
        debt: Option<Debt>,
    ) -> io::Result<()> {
        // First, since a crash can keep any part of the new file.
        self.witness.bind(term, debt)?;
        let state = &mut self.state;
        state.vote = Some(Vote::for_nobody(term));
        (state.checkpoint, state.debt) = (checkpoint, state.debt.max(debt));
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
        self.witness.lower(Position::default())?;
        self.journal.unreadable.update(&self.directory, |it| it.may_skip_entries = true);
        Ok(())
    }
}
