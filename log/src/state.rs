//! A replica's state file: its vote, its checkpoint and any catch-up target.
//!
//! The file is a run of envelopes, and the last whole one of each kind counts. When it has grown,
//! all are written to a new file, and the old one goes once that is durable.
//!
//! A checkpoint's chunks are written once to each file. They are numbered in the order written, and
//! a later checkpoint names those that it keeps. It counts only if all of them could be read.

use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::Readable;
use esker_segment::{Damage, Position};
use esker_types::envelope::{Format, FormatError, skip};
use esker_types::{Offset, Term};
use serde::{Deserialize, Serialize};

use crate::files::read_if_exists;
use crate::journal::{Journal, TrackedFile};

const RECORD: Format = Format { magic: *b"ESTA", version: 1 };
const KIND: &str = "state";
/// A new file is started once the current one exceeds this size, and also four times the checkpoint's
/// state plus twice its chunks.
const FILE_BYTES_MIN: u64 = if cfg!(test) { 256 } else { 64 << 10 };

/// Whom this replica supported in the highest term that it has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: Term,
    pub candidate: u64,
}

impl Vote {
    /// Refuses every candidate of `term`, and follows whoever has won it.
    pub fn for_nobody(term: Term) -> Vote {
        Vote { term, candidate: u64::MAX }
    }
}

/// The end of a log that holds all that this replica may have acknowledged and lost. Targets
/// compare as Raft compares logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CatchUpTarget {
    pub term: Term,
    pub index: u64,
}

impl From<Position> for CatchUpTarget {
    fn from(end: Position) -> CatchUpTarget {
        CatchUpTarget { term: end.term, index: end.index }
    }
}

/// Where recovery starts from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Entries before this are no longer needed, and may be evicted.
    pub base: Position,
    /// Entries before this are committed and durable. One that is not whole is damage, where a
    /// later one is a torn write.
    pub applied: Position,
    /// The state that results from applying those entries.
    pub state: Bytes,
    /// The part of that state which seldom changes. Chunks cost nothing to save again, as long as
    /// each checkpoint only drops some from the front and adds some at the back.
    #[serde(skip)]
    pub chunks: Vec<Bytes>,
}

impl Checkpoint {
    /// How large a state file may grow while this is its checkpoint.
    pub fn file_bytes_max(&self) -> u64 {
        let chunk_bytes: usize = self.chunks.iter().map(Bytes::len).sum();
        (4 * self.state.len() + 2 * chunk_bytes) as u64
    }
}

/// How a checkpoint with chunks is stored. It keeps the chunks numbered from `first_chunk` up to
/// `first_added`, which earlier records have, and `added` follow them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Increment {
    checkpoint: Checkpoint,
    first_chunk: u64,
    first_added: u64,
    added: Vec<Bytes>,
}

#[derive(Serialize, Deserialize)]
enum StateRecord {
    Vote(Vote),
    Checkpoint(Checkpoint),
    #[serde(rename = "Debt")]
    CatchUpTarget(CatchUpTarget),
    Increment(Increment),
}

#[derive(Default)]
pub(crate) struct StateFile {
    pub vote: Option<Vote>,
    pub checkpoint: Checkpoint,
    pub catch_up_target: Option<CatchUpTarget>,
    /// What was wrong with the last file when it was opened, by a crash or otherwise.
    pub damage: Option<Damage>,
    /// The first place in any of the files that the disk could not read when they were opened.
    pub unreadable: Option<Damage>,
    /// Oldest first. The last is written to, unless it is torn.
    files: Vec<Arc<TrackedFile>>,
    torn: bool,
    next_serial: u64,
    /// The number after that of the checkpoint's last chunk.
    chunks_end: u64,
}

impl StateFile {
    pub fn open(journal: &Journal, directory: &Path) -> io::Result<StateFile> {
        let mut state = StateFile::default();
        for (serial, file) in journal.open_all(directory, KIND)? {
            let Readable { bytes, gaps } = Readable::of(&*file.file)?;
            if let Some(gap) = gaps.first() {
                state.unreadable.get_or_insert(Damage::unreadable(&file.path, gap.start as u64));
            }
            let mut rest = &bytes[..];
            state.damage = None;
            while !rest.is_empty() {
                match RECORD.decode(rest) {
                    Ok((record, next)) => {
                        state.apply(record);
                        rest = next;
                    }
                    Err(FormatError::Short | FormatError::Magic | FormatError::Checksum) => {
                        state
                            .damage
                            .get_or_insert(broken_record(&file.path, bytes.len() - rest.len()));
                        // An intact record after a broken one is still valid.
                        rest = skip(rest).unwrap_or_default();
                    }
                    Err(error) => return Err(error.at(&file.path)),
                }
            }
            // Of several files, the last may have lost the records that it was opened with.
            state.torn = state.damage.is_some() || !state.files.is_empty();
            state.next_serial = serial + 1;
            state.files.push(file);
        }
        Ok(state)
    }

    pub fn save_vote(&mut self, journal: &Journal, directory: &Path, vote: Vote) -> io::Result<()> {
        self.save(journal, directory, StateRecord::Vote(vote))
    }

    pub fn save_checkpoint(
        &mut self,
        journal: &Journal,
        directory: &Path,
        checkpoint: Checkpoint,
    ) -> io::Result<()> {
        self.save(journal, directory, StateRecord::Checkpoint(checkpoint))
    }

    pub fn files(&self) -> &[Arc<TrackedFile>] {
        &self.files
    }

    /// Reads the last file again by its name, and says what is wrong with it.
    pub fn check(&self, journal: &Journal) -> io::Result<Option<Damage>> {
        let Some(last) = self.files.last() else { return Ok(None) };
        let bytes = read_if_exists(&*journal.disk, &last.path)?.unwrap_or_default();
        let mut rest = &bytes[..];
        while let Ok((_, next)) = RECORD.open(rest) {
            rest = next;
        }
        let whole_bytes = bytes.len() - rest.len();
        Ok((whole_bytes as u64 != last.file.size_bytes())
            .then(|| broken_record(&last.path, whole_bytes)))
    }

    /// Writes all that is in memory to a new file.
    pub fn rewrite(&mut self, journal: &Journal, directory: &Path) -> io::Result<()> {
        // Even if this fails, nothing more may go to the old one.
        self.torn = true;
        self.start_file(journal, directory, None)
    }

    /// Removes the files that a durable one has replaced.
    pub fn prune(&mut self, journal: &Journal) -> io::Result<()> {
        if !self.torn && self.files.last().is_some_and(|file| file.is_durable()) {
            let mut old = self.files.drain(..self.files.len() - 1);
            old.try_for_each(|old| journal.remove(&old.path))?;
        }
        Ok(())
    }

    fn apply(&mut self, record: StateRecord) {
        match record {
            StateRecord::Vote(vote) => self.vote = Some(vote),
            StateRecord::Checkpoint(checkpoint) => self.checkpoint = checkpoint,
            StateRecord::CatchUpTarget(catch_up_target) => {
                self.catch_up_target = Some(catch_up_target)
            }
            StateRecord::Increment(increment) => self.apply_increment(increment),
        }
    }

    /// Ignores an increment that keeps chunks of a broken record.
    fn apply_increment(&mut self, increment: Increment) {
        let Increment { checkpoint, first_chunk, first_added, added } = increment;
        let Some(kept) = first_added.checked_sub(first_chunk) else { return };
        let Some(dropped) = (self.checkpoint.chunks.len() as u64).checked_sub(kept) else { return };
        if kept > 0 && first_added != self.chunks_end {
            return;
        }
        self.chunks_end = first_added.saturating_add(added.len() as u64);
        let mut chunks = std::mem::take(&mut self.checkpoint.chunks);
        chunks.drain(..dropped as usize);
        chunks.extend(added);
        self.checkpoint = Checkpoint { chunks, ..checkpoint };
    }

    /// `checkpoint`, with numbers in place of the chunks that it shares with `written`, which are
    /// the last that the file has.
    pub fn increment(&self, checkpoint: &Checkpoint, written: &[Bytes]) -> Increment {
        let Checkpoint { base, applied, state, chunks } = checkpoint;
        let (base, applied, state) = (*base, *applied, state.clone());
        let kept = count_kept(written, chunks);
        Increment {
            checkpoint: Checkpoint { base, applied, state, chunks: Vec::new() },
            first_chunk: self.chunks_end - kept as u64,
            first_added: self.chunks_end,
            added: chunks[kept..].to_vec(),
        }
    }

    /// The reverse of [`StateFile::increment`], unless a later checkpoint has dropped the shared
    /// chunks, or a new file has given them other numbers.
    pub fn resolve(&self, increment: Increment) -> Option<Checkpoint> {
        let Increment { checkpoint, first_chunk, first_added, added } = increment;
        let (written, mut chunks) = (&self.checkpoint.chunks, Vec::new());
        if first_chunk < first_added {
            let first_written = self.chunks_end.checked_sub(written.len() as u64)?;
            let start = first_chunk.checked_sub(first_written)? as usize;
            let end = (first_added - first_written) as usize;
            chunks.extend_from_slice(written.get(start..end)?);
        }
        chunks.extend(added);
        Some(Checkpoint { chunks, ..checkpoint })
    }

    /// Encodes a record for a file whose checkpoint has the chunks `written`. Also returns what
    /// `chunks_end` is once the file has the record.
    fn encode(&self, record: &StateRecord, written: &[Bytes]) -> (Vec<u8>, u64) {
        match record {
            StateRecord::Checkpoint(checkpoint) if !checkpoint.chunks.is_empty() => {
                let increment = self.increment(checkpoint, written);
                let chunks_end = self.chunks_end.saturating_add(increment.added.len() as u64);
                (RECORD.encode(&StateRecord::Increment(increment)), chunks_end)
            }
            _ => (RECORD.encode(record), self.chunks_end),
        }
    }

    /// A record takes effect in memory only after it is written. Otherwise, on a full disk,
    /// segments could be evicted for a checkpoint that was never stored.
    fn save(&mut self, journal: &Journal, directory: &Path, record: StateRecord) -> io::Result<()> {
        self.prune(journal)?;
        let limit = FILE_BYTES_MIN.max(self.checkpoint.file_bytes_max());
        match self.files.last().map(|last| &last.file) {
            Some(file) if !self.torn && file.size_bytes() < limit => {
                let (bytes, chunks_end) = self.encode(&record, &self.checkpoint.chunks);
                let written = file.write_at(&mut [IoSlice::new(&bytes)], file.size_bytes());
                // A partly written record would hide any records appended after it.
                written.inspect_err(|_| self.torn = true)?;
                self.chunks_end = chunks_end;
            }
            _ => self.start_file(journal, directory, Some(&record))?,
        }
        self.apply(record);
        Ok(())
    }

    fn start_file(
        &mut self,
        journal: &Journal,
        directory: &Path,
        pending: Option<&StateRecord>,
    ) -> io::Result<()> {
        let (mut vote, mut checkpoint) = (self.vote, &self.checkpoint);
        match pending {
            Some(StateRecord::Vote(new)) => vote = Some(*new),
            Some(StateRecord::Checkpoint(new)) => checkpoint = new,
            _ => {}
        }
        let mut records = Vec::from_iter(self.catch_up_target.map(StateRecord::CatchUpTarget));
        records.push(StateRecord::Checkpoint(checkpoint.clone()));
        records.extend(vote.map(StateRecord::Vote));
        let (bytes, chunks_ends): (Vec<_>, Vec<_>) =
            records.iter().map(|record| self.encode(record, &[])).unzip();
        journal.disk.create_directory(directory)?;
        let file = journal.create(directory, self.next_serial, KIND)?;
        self.next_serial += 1;
        let written = file.file.write_at(&mut [IoSlice::new(&bytes.concat())], 0);
        written.inspect_err(|_| _ = journal.remove(&file.path))?;
        self.files.push(file);
        self.torn = false;
        self.chunks_end = chunks_ends.into_iter().fold(self.chunks_end, u64::max);
        Ok(())
    }
}

/// How many chunks at the front of `new` are the back of `old`.
fn count_kept(old: &[Bytes], new: &[Bytes]) -> usize {
    // Chunks that were kept are nearly always the same memory, so their bytes need not be read.
    let is_same = |(old, new): (&Bytes, &Bytes)| {
        (old.as_ptr(), old.len()) == (new.as_ptr(), new.len()) || old == new
    };
    let start = new.first().and_then(|first| old.iter().position(|it| is_same((it, first))));
    let kept = &old[start.unwrap_or(old.len())..];
    if kept.len() <= new.len() && kept.iter().zip(new).all(is_same) { kept.len() } else { 0 }
}

fn broken_record(path: &Path, byte: usize) -> Damage {
    let (path, offsets) = (path.to_owned(), Offset(0)..Offset(0));
    Damage { path, byte: byte as u64, offsets, reason: "a record is missing or unreadable" }
}
