//! Runs of entries that are held without the log's lock: to serve, to check and to repair.

use std::io;
use std::sync::Arc;

use esker_host::disk::{FileRange, is_gone, lacks_descriptors, overwrite};
use esker_host::rig::planted;

use super::damage::{Damage, SharedFile};
use super::frame::{Cursor, Entry, Frame, Position};

/// Whole entries that lie end to end in one file. Their bytes are available only through
/// [`FileExtent::verified`].
pub struct FileExtent {
    pub(super) shared: Arc<SharedFile>,
    pub(super) start: Cursor,
    pub(super) end: Cursor,
}

impl FileExtent {
    pub fn start(&self) -> Position {
        self.start.at
    }

    pub fn end(&self) -> Position {
        self.end.at
    }

    pub fn size_bytes(&self) -> u64 {
        self.end.byte - self.start.byte
    }

    /// Checks the entries every time: the kernel may have read them from the disk again.
    pub fn verified(mut self) -> io::Result<FileRange> {
        let range = self.start.byte..self.end.byte;
        let (shared, start, end) = (self.shared.clone(), self.start, self.end);
        shared.read(start, end, |bytes| self.verify(bytes))?;
        Ok(FileRange { file: shared.file.clone(), range })
    }

    /// Checks a copy, which maps no page. After a failure the extent starts at the first bad entry,
    /// if its bytes could be read. If the process has no descriptor to spare, nothing is checked,
    /// and suspect entries stay so.
    pub fn check(&mut self) -> Result<(), Damage> {
        let mut bytes = vec![0; self.size_bytes() as usize];
        if let Err(error) = self.shared.file.read_at(&mut bytes, self.start.byte) {
            let reason = match error.kind() {
                io::ErrorKind::UnexpectedEof => "the file is cut short",
                _ if is_gone(&error) => Damage::GONE,
                _ if lacks_descriptors(&error) => return Ok(()),
                _ if planted("read-error-not-repaired") => return Ok(()),
                _ => Damage::UNREADABLE,
            };
            return Err(self.shared.damage(self.start, self.end, reason));
        }
        self.verify(&bytes)?;
        let indexes = self.start.at.index..self.end.at.index;
        self.shared.suspects.lock().retain(|index| !indexes.contains(index));
        Ok(())
    }

    /// Overwrites the extent's first entries with the good copy `entries`. The caller syncs. If
    /// the extent is unreadable, its segment must take no more appends.
    pub fn repair(&self, entries: &[Entry]) -> io::Result<()> {
        let count =
            entries.len().min(self.end.at.index.saturating_sub(self.start.at.index) as usize);
        let (framed, end) = Frame::encode_all(&entries[..count], self.start)?;
        let fits = match end.at.index == self.end.at.index {
            true => (end.at, end.byte) == (self.end.at, self.end.byte),
            false => end.byte < self.end.byte,
        };
        if !fits {
            return Err(io::Error::other("the copy does not fit in its place"));
        }
        let mut bytes = Vec::new();
        for slice in framed.iter().flat_map(|framing| framing.slices()) {
            bytes.extend_from_slice(&slice);
        }
        overwrite(&*self.shared.file, &bytes, self.start.byte)
    }

    fn verify(&mut self, mut bytes: &[u8]) -> Result<(), Damage> {
        let mut cursor = self.start;
        while !bytes.is_empty() {
            let (reason, end) = match Frame::parse(bytes, cursor.at) {
                Ok(frame) => {
                    let (next, rest) = (cursor.after(&frame), &bytes[frame.size_bytes()..]);
                    let Err(reason) = frame.verify(bytes) else {
                        cursor = next;
                        bytes = rest;
                        continue;
                    };
                    // If a valid batch header follows, only this batch is damaged.
                    let is_followed = matches!(Frame::parse(rest, next.at), Ok(Frame::Batch(_)));
                    (reason, if is_followed { next } else { self.end })
                }
                Err(reason) => (reason, self.end),
            };
            self.start = cursor;
            return Err(self.shared.damage(cursor, end, reason));
        }
        Ok(())
    }
}
