//! Bytes that are not what was written, and a segment's memory of where it met them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use esker_host::disk::{File, check_mapped, is_gone, is_unreadable};
use parking_lot::Mutex;

use super::frame::Cursor;
use esker_types::Offset;

/// Further damaged entries are not recorded. They are found again once these are repaired.
const SUSPECTS_MAX: usize = 16;

/// A file of a log is not as it was written. It travels inside an [`io::Error`].
#[derive(Clone, Debug)]
pub struct Damage {
    pub path: PathBuf,
    pub byte: u64,
    /// The records that can't be read. It is empty where the bytes hold none.
    pub offsets: Range<Offset>,
    pub reason: &'static str,
}

impl Damage {
    /// The reason for a sector that can't be read.
    pub const UNREADABLE: &str = "the disk can't read it";
    /// The reason for a file that lost its name while the disk had closed it.
    pub const GONE: &str = "it was removed or replaced";

    /// An unreadable sector in a file, or a part of a file, that holds no records.
    pub fn unreadable(path: &Path, byte: u64) -> Damage {
        let offsets = Offset(0)..Offset(0);
        Damage { path: path.to_owned(), byte, offsets, reason: Damage::UNREADABLE }
    }

    pub fn within(error: &io::Error) -> Option<&Damage> {
        error.get_ref()?.downcast_ref()
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} is damaged at byte {}", self.path.display(), self.byte)?;
        if !self.offsets.is_empty() {
            write!(formatter, ", offsets {} to {}", self.offsets.start, self.offsets.end + -1)?;
        }
        write!(formatter, ": {}", self.reason)
    }
}

impl std::error::Error for Damage {}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, damage)
    }
}

/// What a segment shares with its readers, who may outlive it.
pub(super) struct SharedFile {
    pub file: Arc<dyn File>,
    pub path: PathBuf,
    /// The Raft indexes at which a read has failed, whoever made it.
    pub suspects: Mutex<BTreeSet<u64>>,
}

impl SharedFile {
    pub fn new(file: Arc<dyn File>, path: &Path) -> SharedFile {
        SharedFile { file, path: path.to_owned(), suspects: Mutex::default() }
    }

    /// Maps the bytes between two cursors for `read`. Its result counts only if the disk could read
    /// all the pages that it touched.
    pub fn read<T>(
        &self,
        start: Cursor,
        end: Cursor,
        read: impl FnOnce(&Bytes) -> Result<T, Damage>,
    ) -> io::Result<T> {
        let bytes = self.file.map(start.byte..end.byte).map_err(|error| {
            let reason = match error.kind() {
                io::ErrorKind::UnexpectedEof => "the file is cut short",
                _ if is_unreadable(&error) => Damage::UNREADABLE,
                _ if is_gone(&error) => Damage::GONE,
                _ => return error,
            };
            self.suspect(end.at.index.saturating_sub(1));
            self.damage(start, end, reason).into()
        })?;
        match (read(&bytes), check_mapped(&bytes)) {
            (result, Ok(())) => Ok(result?),
            (Err(damage), Err(_)) => Err(Damage { reason: Damage::UNREADABLE, ..damage }.into()),
            (Ok(_), Err(_)) => Err(self.damage(start, end, Damage::UNREADABLE).into()),
        }
    }

    /// Notes that the entries between two cursors can't be read.
    pub fn damage(&self, start: Cursor, end: Cursor, reason: &'static str) -> Damage {
        self.suspect(start.at.index);
        let offsets = start.at.offset..end.at.offset;
        Damage { path: self.path.clone(), byte: start.byte, offsets, reason }
    }

    fn suspect(&self, index: u64) {
        let mut suspects = self.suspects.lock();
        if suspects.len() < SUSPECTS_MAX {
            suspects.insert(index);
        }
    }
}
