//! What a log is known to have promised, kept outside its directory.
//!
//! By its own files, a log that has lost its last entries or its last vote looks like one that a
//! crash cut short before they were synced. The witness tells the two apart. It is written after
//! each sync and before anyone hears of that, so it never claims too much. It is not synced itself,
//! so after a power cut it may claim too little.
//!
//! The file is one `EWIT` envelope, overwritten in place, around six big-endian 64-bit integers:
//!
//! | The vote's term | The synced end's index | Its term | Its offset | The debt's index | Its term |
//! |---|---|---|---|---|---|
//!
//! A byte of 1 follows them if the log was removed on purpose.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Buf;
use esker_host::disk::{Disk, File, is_unreadable};
use esker_segment::envelope::{Format, FormatError};
use esker_segment::{Offset, Position, Term};

use crate::journal::{Journal, read_if_kept};
use crate::state::Debt;

const FORMAT: Format = Format { magic: *b"EWIT", version: 1 };
const DIRECTORY: &str = "held";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Promised {
    pub term: Term,
    pub end: Position,
    pub debt: Option<Debt>,
    /// The log was removed on purpose, and no later one has synced anything.
    pub is_retired: bool,
}

impl Promised {
    fn encode(self) -> Vec<u8> {
        let (Promised { term, end, debt, is_retired }, mut bytes) = (self, Vec::new());
        let (debt_index, debt_term) = debt.map_or((0, 0), |debt| (debt.index, debt.term.0));
        let fields = [term.0, end.index, end.term.0, end.offset.0 as u64, debt_index, debt_term];
        let mark: &[u8] = if is_retired { &[1] } else { &[] };
        FORMAT.wrap(&[fields.map(u64::to_be_bytes).as_flattened(), mark], &mut bytes);
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Promised, FormatError> {
        let (mut body, mark) =
            FORMAT.open(bytes)?.0.split_at_checked(48).ok_or(FormatError::Short)?;
        let (voted, index, term) = (Term(body.get_u64()), body.get_u64(), Term(body.get_u64()));
        let end = Position { index, term, offset: Offset(body.get_i64()) };
        let debt = Debt { index: body.get_u64(), term: Term(body.get_u64()) };
        let debt = (debt.index > 0).then_some(debt);
        Ok(Promised { term: voted, end, debt, is_retired: mark == [1] })
    }
}

pub(crate) struct Witness {
    pub path: PathBuf,
    /// `None` where the file is missing or unreadable.
    pub promised: Option<Promised>,
    /// A file was there at the start. None is made before the log has a durable file.
    pub existed: bool,
    /// A sync that began in an earlier round vouches for nothing.
    pub round: u64,
    disk: Arc<dyn Disk>,
    file: Option<Arc<dyn File>>,
}

impl Witness {
    pub fn directory(journal: &Journal) -> PathBuf {
        journal.root.join(DIRECTORY)
    }

    pub fn open(journal: &Journal, log: &Path) -> io::Result<Witness> {
        let path = Witness::directory(journal).join(log.file_name().unwrap_or_default());
        let disk = journal.disk.clone();
        let stored = read_if_kept(&*disk, &path)?;
        let promised = match stored.as_deref().map(Promised::decode) {
            Some(Err(error @ FormatError::Newer { .. })) => return Err(error.at(&path)),
            decoded => decoded.and_then(Result::ok),
        };
        Ok(Witness { path, promised, existed: stored.is_some(), round: 0, disk, file: None })
    }

    /// Notes what a sync has made durable. Where that fails, the witness only claims too little.
    pub fn raise(&mut self, round: u64, synced: Promised) {
        let old = self.promised.unwrap_or_default();
        let end = if synced.end.index > old.end.index { synced.end } else { old.end };
        let (term, debt) = (old.term.max(synced.term), old.debt.max(synced.debt));
        let new = Promised { term, end, debt, is_retired: false };
        if round == self.round && new != old {
            // A retired witness speaks for the whole log, so a power cut must not bring it back.
            self.write(new).and_then(|file| if old.is_retired { file.sync() } else { Ok(()) }).ok();
        }
    }

    /// Takes back, durably, whatever was claimed past `end`.
    pub fn lower(&mut self, end: Position) -> io::Result<()> {
        self.round += 1;
        let old = self.promised.unwrap_or_default();
        let end = if end.index < old.end.index { end } else { old.end };
        // The disk may hold a higher claim than the page cache.
        match self.existed || self.promised.is_some() {
            true => self.write(Promised { end, ..old })?.sync(),
            false => Ok(()),
        }
    }

    /// Notes, durably, the term and the debt that a damaged log comes back with.
    pub fn bind(&mut self, term: Term, debt: Option<Debt>) -> io::Result<()> {
        let old = self.promised.unwrap_or_default();
        self.write(Promised { term, debt: old.debt.max(debt), is_retired: false, ..old })?.sync()
    }

    /// Notes, durably, what the next log of this name begins with.
    pub fn retire(&mut self, term: Term, debt: Option<Debt>) -> io::Result<()> {
        let debt = self.promised.unwrap_or_default().debt.max(debt);
        self.write(Promised { term, debt, is_retired: true, end: Position::default() })?.sync()
    }

    /// Writes the file again if it has changed, and says whether it had.
    pub fn tend(&mut self) -> io::Result<bool> {
        let Some(promised) = self.promised else { return Ok(false) };
        let stored = read_if_kept(&*self.disk, &self.path)?.unwrap_or_default();
        if Promised::decode(&stored) == Ok(promised) {
            return Ok(false);
        }
        self.file = None;
        self.write(promised)?.sync().map(|()| true)
    }

    fn write(&mut self, promised: Promised) -> io::Result<&dyn File> {
        self.promised = Some(promised);
        let mut file = match self.file.take().map_or_else(|| self.disk.open(&self.path), Ok) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.disk.create_directory(self.path.parent().unwrap_or(&self.path))?;
                self.disk.create(&self.path)?
            }
            opened => opened?,
        };
        let bytes = promised.encode();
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
