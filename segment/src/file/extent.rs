//! Runs of batches that a reader holds, and the check that they pass before they are served.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_host::disk::{File, FileRange};
use parking_lot::Mutex;

use super::frame::{Cursor, Frame};
use crate::Offset;

/// Sequential readers need one each. Forgetting a range only costs checking it again.
const VERIFIED_RANGES_MAX: usize = 16;

/// Bytes of a segment that are not what was written. It travels inside an [`io::Error`].
#[derive(Debug, thiserror::Error)]
#[error("{} is damaged at byte {byte}, offset {offset}: {reason}", path.display())]
pub struct Damage {
    pub path: PathBuf,
    pub byte: u64,
    pub offset: Offset,
    pub reason: &'static str,
}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, damage)
    }
}

/// What a segment shares with its readers, who may outlive it.
pub(super) struct Shared {
    pub file: Arc<dyn File>,
    path: PathBuf,
    verified: Mutex<Vec<Range<u64>>>,
}

impl Shared {
    pub fn new(file: Arc<dyn File>, path: &Path) -> Shared {
        Shared { file, path: path.to_owned(), verified: Mutex::default() }
    }

    pub fn damage(&self, cursor: Cursor, reason: &'static str) -> io::Error {
        let (path, byte, offset) = (self.path.clone(), cursor.byte, cursor.at.offset);
        Damage { path, byte, offset, reason }.into()
    }

    fn is_verified(&self, range: &Range<u64>) -> bool {
        self.verified
            .lock()
            .iter()
            .any(|known| known.start <= range.start && range.end <= known.end)
    }

    fn mark_verified(&self, mut range: Range<u64>) {
        let mut verified = self.verified.lock();
        verified.retain(|known| {
            let apart = known.end < range.start || range.end < known.start;
            if !apart {
                range = range.start.min(known.start)..range.end.max(known.end);
            }
            apart
        });
        if verified.len() == VERIFIED_RANGES_MAX {
            verified.remove(0);
        }
        verified.push(range);
    }
}

/// Whole batches that lie end to end in one file. The only way to its bytes is through the check.
pub struct Extent {
    pub(super) shared: Arc<Shared>,
    pub(super) start: Cursor,
    pub(super) end_byte: u64,
}

impl Extent {
    pub fn size_bytes(&self) -> u64 {
        self.end_byte - self.start.byte
    }

    /// Checks the batches, unless this process has served them before. It needs no lock on the log.
    pub fn verified(self) -> io::Result<FileRange> {
        let range = self.start.byte..self.end_byte;
        if !self.shared.is_verified(&range) {
            let bytes = self.shared.file.map(range.clone())?;
            let mut cursor = self.start;
            while cursor.byte < range.end {
                let rest = &bytes[(cursor.byte - range.start) as usize..];
                let frame = Frame::parse(rest, cursor.at)
                    .and_then(|frame| frame.verify(rest).map(|()| frame))
                    .map_err(|reason| self.shared.damage(cursor, reason))?;
                cursor = cursor.after(&frame);
            }
            self.shared.mark_verified(range.clone());
        }
        Ok(FileRange { file: self.shared.file.clone(), range })
    }
}
