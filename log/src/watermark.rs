//! The durable watermark: how far a log is known to be synced, kept outside the log's directory.
//!
//! From its own files alone, a log that has lost its last entries or its last vote looks like a log
//! that crashed before syncing them. The watermark tells the two apart. It is written after each
//! sync and before the acknowledgement, so it is never too high. It is not synced itself, so after
//! a power cut it may be too low.
//!
//! The file is one `EWIT` envelope, overwritten in place, around six big-endian 64-bit integers:
//!
//! | The vote's term | The synced end's index | Its term | Its offset | The catch-up target's index | Its term |
//! |---|---|---|---|---|---|
//!
//! A byte of 1 follows them if the log was removed on purpose.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Buf;
use esker_host::disk::{Disk, File, is_unreadable};
use esker_segment::Position;
use esker_types::envelope::{Format, FormatError};
use esker_types::{Offset, Term};

use crate::files::read_if_exists;
use crate::journal::Journal;
use crate::state::CatchUpTarget;

const FORMAT: Format = Format { magic: *b"EWIT", version: 1 };
const DIRECTORY: &str = "held";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Watermark {
    pub term: Term,
    pub end: Position,
    pub catch_up_target: Option<CatchUpTarget>,
    /// The log was removed on purpose, and no later one has synced anything.
    pub was_removed: bool,
}

impl Watermark {
    fn encode(self) -> Vec<u8> {
        let Watermark { term, end, catch_up_target, was_removed } = self;
        let mut bytes = Vec::new();
        let (target_index, target_term) = catch_up_target
            .map_or((0, 0), |catch_up_target| (catch_up_target.index, catch_up_target.term.0));
        let fields =
            [term.0, end.index, end.term.0, end.offset.0 as u64, target_index, target_term];
        let mark: &[u8] = if was_removed { &[1] } else { &[] };
        FORMAT.wrap(&[fields.map(u64::to_be_bytes).as_flattened(), mark], &mut bytes);
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Watermark, FormatError> {
        let (mut body, mark) =
            FORMAT.open(bytes)?.0.split_at_checked(48).ok_or(FormatError::Short)?;
        let (voted, index, term) = (Term(body.get_u64()), body.get_u64(), Term(body.get_u64()));
        let end = Position { index, term, offset: Offset(body.get_i64()) };
        let catch_up_target = CatchUpTarget { index: body.get_u64(), term: Term(body.get_u64()) };
        let catch_up_target = (catch_up_target.index > 0).then_some(catch_up_target);
        Ok(Watermark { term: voted, end, catch_up_target, was_removed: mark == [1] })
    }
}

pub(crate) struct DurableWatermark {
    pub path: PathBuf,
    /// `None` where the file is missing or unreadable.
    pub durable: Option<Watermark>,
    /// The file existed when the log was opened. It is never created before the log has a durable
    /// file.
    pub existed: bool,
    /// Rises when the log is truncated or closed. A sync that began in an earlier round does not
    /// raise the watermark.
    pub round: u64,
    disk: Arc<dyn Disk>,
    file: Option<Arc<dyn File>>,
}

impl DurableWatermark {
    pub fn directory(journal: &Journal) -> PathBuf {
        journal.root.join(DIRECTORY)
    }

    pub fn open(journal: &Journal, log: &Path) -> io::Result<DurableWatermark> {
        let path = DurableWatermark::directory(journal).join(log.file_name().unwrap_or_default());
        let disk = journal.disk.clone();
        let stored = read_if_exists(&*disk, &path)?;
        let durable = match stored.as_deref().map(Watermark::decode) {
            Some(Err(error @ FormatError::Newer { .. })) => return Err(error.at(&path)),
            decoded => decoded.and_then(Result::ok),
        };
        Ok(DurableWatermark {
            path,
            durable,
            existed: stored.is_some(),
            round: 0,
            disk,
            file: None,
        })
    }

    /// Records what a sync has made durable. If the write fails, the watermark is only too low,
    /// which is safe unless it is a removed log's.
    pub fn raise(&mut self, round: u64, synced: Watermark) -> io::Result<()> {
        let old = self.durable.unwrap_or_default();
        let end = if synced.end.index > old.end.index { synced.end } else { old.end };
        let (term, catch_up_target) =
            (old.term.max(synced.term), old.catch_up_target.max(synced.catch_up_target));
        let new = Watermark { term, end, catch_up_target, was_removed: false };
        if round != self.round || new == old {
            return Ok(());
        }
        if !old.was_removed {
            return self.write(new).map(|file| file.assume_synced()).or(Ok(()));
        }
        // The watermark of a removed log stands in for the whole log, so a power cut must not bring
        // it back. After a failure the old one is put back, so that the next raise syncs too.
        let synced = self.write(new).and_then(|file| file.sync());
        synced.inspect_err(|_| _ = self.write(old))
    }

    /// Durably lowers the watermark to `end`, if it is past there.
    pub fn lower(&mut self, end: Position) -> io::Result<()> {
        self.round += 1;
        let old = self.durable.unwrap_or_default();
        let end = if end.index < old.end.index { end } else { old.end };
        // The disk may hold a higher watermark than the page cache does.
        match self.existed || self.durable.is_some() {
            true => self.write(Watermark { end, ..old })?.sync(),
            false => Ok(()),
        }
    }

    /// Notes, durably, the term and the catch-up target that a damaged log comes back with.
    pub fn record_recovery(
        &mut self,
        term: Term,
        catch_up_target: Option<CatchUpTarget>,
    ) -> io::Result<()> {
        let old = self.durable.unwrap_or_default();
        self.write(Watermark {
            term,
            catch_up_target: old.catch_up_target.max(catch_up_target),
            was_removed: false,
            ..old
        })?
        .sync()
    }

    /// Notes, durably, what the next log of this name begins with.
    pub fn retire(&mut self, term: Term, catch_up_target: Option<CatchUpTarget>) -> io::Result<()> {
        let catch_up_target = self.durable.unwrap_or_default().catch_up_target.max(catch_up_target);
        self.write(Watermark {
            term,
            catch_up_target,
            was_removed: true,
            end: Position::default(),
        })?
        .sync()
    }

    /// Rewrites the file if it differs from the value in memory. Returns whether it did.
    pub fn verify_and_repair(&mut self) -> io::Result<bool> {
        let Some(durable) = self.durable else { return Ok(false) };
        let stored = read_if_exists(&*self.disk, &self.path)?.unwrap_or_default();
        if Watermark::decode(&stored) == Ok(durable) {
            return Ok(false);
        }
        self.file = None;
        self.write(durable)?.sync().map(|()| true)
    }

    fn write(&mut self, durable: Watermark) -> io::Result<&dyn File> {
        self.durable = Some(durable);
        let mut file = match self.file.take().map_or_else(|| self.disk.open(&self.path), Ok) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.disk.create_directory(self.path.parent().unwrap_or(&self.path))?;
                self.disk.create(&self.path)?
            }
            opened => opened?,
        };
        let bytes = durable.encode();
        match file.write_at(&mut [IoSlice::new(&bytes)], 0) {
            // To write a part of a sector, the kernel has to read it. A new file gets another one.
            Err(error) if is_unreadable(&error) => {
                self.disk.remove(&self.path)?;
                file = self.disk.create(&self.path)?;
                file.write_at(&mut [IoSlice::new(&bytes)], 0)?;
            }
            written => written?,
        }
        Ok(&**self.file.insert(file))
    }
}
