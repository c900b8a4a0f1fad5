//! A replica's state file: its vote and its checkpoint.
//!
//! The file is a run of envelopes, and the last whole one of each kind counts. When it has grown,
//! both are written to a new file, and the old one goes once that is durable.

use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use esker_segment::envelope::{Format, FormatError};
use esker_segment::{Position, Term};
use serde::{Deserialize, Serialize};

use crate::journal::{Journal, Tracked};

const RECORD: Format = Format { magic: *b"ESTA", version: 1 };
const KIND: &str = "state";
/// A file is left behind once it passes both this size and four times its last record's.
const FILE_BYTES_MIN: u64 = if cfg!(test) { 256 } else { 64 << 10 };

/// Whom this replica supported in the highest term that it has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: Term,
    pub candidate: u64,
}

/// Where recovery starts from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Entries before this are no longer needed, and may be evicted.
    pub base: Position,
    /// Entries before this are committed and durable. One that is not whole is damage, where a
    /// later one is a torn write.
    pub applied: Position,
    /// What those entries added up to.
    pub state: Bytes,
}

#[derive(Serialize, Deserialize)]
enum Record {
    Vote(Vote),
    Checkpoint(Checkpoint),
}

pub(crate) struct StateFile {
    pub vote: Option<Vote>,
    pub checkpoint: Checkpoint,
    /// Oldest first. The last is written to, unless it is torn.
    files: Vec<Arc<Tracked>>,
    torn: bool,
    next_serial: u64,
}

impl StateFile {
    pub fn open(journal: &Journal, directory: &Path) -> io::Result<StateFile> {
        let (checkpoint, files) = (Checkpoint::default(), Vec::new());
        let mut state = StateFile { vote: None, checkpoint, files, torn: false, next_serial: 0 };
        for (serial, file) in journal.open_all(directory, KIND)? {
            let mut bytes = vec![0; file.file.size_bytes() as usize];
            file.file.read_at(&mut bytes, 0)?;
            let mut rest = &bytes[..];
            loop {
                match RECORD.decode(rest) {
                    Ok((record, next)) => {
                        state.take(record);
                        rest = next;
                    }
                    Err(FormatError::Short | FormatError::Magic | FormatError::Checksum) => break,
                    Err(error) => {
                        let message = format!("can't read {}: {error}", file.path.display());
                        return Err(io::Error::other(message));
                    }
                }
            }
            // Of several files, the last may have lost the records that it was opened with.
            state.torn = !rest.is_empty() || !state.files.is_empty();
            state.next_serial = serial + 1;
            state.files.push(file);
        }
        Ok(state)
    }

    pub fn save_vote(&mut self, journal: &Journal, directory: &Path, vote: Vote) -> io::Result<()> {
        self.save(journal, directory, Record::Vote(vote))
    }

    pub fn save_checkpoint(
        &mut self,
        journal: &Journal,
        directory: &Path,
        checkpoint: Checkpoint,
    ) -> io::Result<()> {
        self.save(journal, directory, Record::Checkpoint(checkpoint))
    }

    pub fn files(&self) -> &[Arc<Tracked>] {
        &self.files
    }

    fn take(&mut self, record: Record) {
        match record {
            Record::Vote(vote) => self.vote = Some(vote),
            Record::Checkpoint(checkpoint) => self.checkpoint = checkpoint,
        }
    }

    fn save(&mut self, journal: &Journal, directory: &Path, record: Record) -> io::Result<()> {
        if !self.torn && self.files.last().is_some_and(|file| file.is_durable()) {
            for old in self.files.drain(..self.files.len() - 1) {
                journal.disk.remove(&old.path)?;
            }
        }
        let mut bytes = RECORD.encode(&record);
        self.take(record);
        let limit = FILE_BYTES_MIN.max(4 * self.checkpoint.state.len() as u64);
        let file = match self.files.last() {
            Some(file) if !self.torn && file.file.size_bytes() < limit => file.clone(),
            _ => {
                bytes = RECORD.encode(&Record::Checkpoint(self.checkpoint.clone()));
                bytes.extend(
                    self.vote.map(|vote| RECORD.encode(&Record::Vote(vote))).unwrap_or_default(),
                );
                let file = journal.create(directory, self.next_serial, KIND)?;
                (self.next_serial, self.torn) = (self.next_serial + 1, false);
                self.files.push(file.clone());
                file
            }
        };
        file.file.write_at(&mut [IoSlice::new(&bytes)], file.file.size_bytes())
    }
}
