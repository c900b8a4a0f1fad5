//! Creating a segment, recovering it after a restart, and appending to it.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::{
    Disk, File, FileRange, Readable, check_mapped, is_gone, is_unreadable, lacks_descriptors,
    overwrite,
};
use esker_types::envelope::FormatError;

use super::damage::{Damage, SharedFile};
use super::frame::{Cursor, Entry, Frame, Position};
use super::header::{FileHeader, HEADER};
use super::index::Index;
use super::index_file::{self, IndexFile};
use crate::batch;

/// Recovery remembers the header of each batch of at least this size, which costs about 1% of the
/// batch's size in memory.
const LARGE_BYTES: usize = 16 << 10;

/// One segment file, with its index.
pub struct Segment {
    pub(super) shared: Arc<SharedFile>,
    created_ms: i64,
    pub(super) start: Cursor,
    pub(super) end: Cursor,
    /// It has no rows while there is an `index_file`.
    index: Index,
    index_file: Option<IndexFile>,
    /// The bytes before this were indexed without being read, so the page cache may lack them.
    pub(super) skipped_bytes: u64,
    /// [`Segment::recover`] ended at a sector that can't be read.
    ends_unreadable: bool,
}

impl Segment {
    /// Starts a segment in the empty `file`.
    pub fn create(
        file: Arc<dyn File>,
        path: &Path,
        start: Position,
        created_ms: i64,
    ) -> io::Result<Segment> {
        let header = FileHeader { start, created_ms };
        let bytes = HEADER.encode(&header);
        file.write_at(&mut [IoSlice::new(&bytes)], 0)?;
        Ok(Segment::empty(file, path, header, bytes.len()))
    }

    /// Reads the header of `file`, or finds it torn. An unreadable one is [`Damage`]. The segment
    /// is empty until [`Segment::recover`] or [`Segment::adopt_index`] finds its entries.
    pub fn open(file: Arc<dyn File>, path: &Path) -> io::Result<Option<Segment>> {
        let mut front = vec![0; file.size_bytes().min(4096) as usize];
        match file.read_at(&mut front, 0) {
            Err(error) if is_unreadable(&error) => return Err(Damage::unreadable(path, 0).into()),
            read => read?,
        }
        match HEADER.decode(&front) {
            Ok((header, rest)) => {
                Ok(Some(Segment::empty(file, path, header, front.len() - rest.len())))
            }
            Err(FormatError::Short | FormatError::Magic | FormatError::Checksum) => Ok(None),
            Err(error) => Err(error.at(path)),
        }
    }

    fn empty(file: Arc<dyn File>, path: &Path, header: FileHeader, header_bytes: usize) -> Segment {
        let start = Cursor::first(header.start, header_bytes as u64);
        let shared = Arc::new(SharedFile::new(file, path));
        Segment {
            shared,
            created_ms: header.created_ms,
            start,
            end: start,
            index: Index::default(),
            index_file: None,
            skipped_bytes: 0,
            ends_unreadable: false,
        }
    }

    /// Scans on from the end for entries below `limit_index`, and ends before the first that is not
    /// whole. Batches below `synced_index` can't be torn, so their CRCs wait until they are first
    /// served. If it ends at an unreadable sector, [`Segment::unreadable_tail`] says so.
    ///
    /// Returns the large batches that it has checked, by index, each cut to a copy of its header.
    pub fn recover(
        &mut self,
        limit_index: u64,
        synced_index: u64,
    ) -> io::Result<Vec<(u64, Entry)>> {
        let (file, mut checked) = (&*self.shared.file, Vec::new());
        let first_byte = self.end.byte;
        if self.skipped_bytes > 0 {
            // The next append needs the page of the last byte.
            let range = first_byte - 1..file.size_bytes();
            FileRange { file: self.shared.file.clone(), range }.load_now_if_cold();
        }
        let (bytes, is_whole) = match file.map(first_byte..file.size_bytes()) {
            Err(error) if is_unreadable(&error) => {
                let Readable { mut bytes, gaps } = Readable::of(file)?;
                bytes.truncate(gaps.first().map_or(usize::MAX, |gap| gap.start));
                let skipped = bytes.len().min(first_byte as usize);
                (Bytes::from(bytes).slice(skipped..), gaps.is_empty())
            }
            mapped => (mapped?, true),
        };
        while self.end.at.index < limit_index {
            let rest = bytes.get((self.end.byte - first_byte) as usize..).unwrap_or_default();
            let Ok(frame) = Frame::parse(rest, self.end.at) else { break };
            let mut part_to_apply = None;
            if self.end.at.index >= synced_index {
                let Ok(()) = frame.verify(rest) else { break };
                if matches!(frame, Frame::Batch(header) if header.size_bytes >= LARGE_BYTES) {
                    part_to_apply = Some(frame.entry(batch::part_to_apply(rest), self.end.at));
                }
            }
            let Ok(()) = check_mapped(&bytes) else { break };
            checked.extend(part_to_apply.map(|part_to_apply| (self.end.at.index, part_to_apply)));
            self.index.push(&mut self.end, &frame);
        }
        let is_readable = is_whole && check_mapped(&bytes).is_ok();
        self.ends_unreadable = self.end.at.index < limit_index && !is_readable;
        Ok(checked)
    }

    /// Where [`Segment::recover`] was stopped by the disk, and not by a torn write or the file's
    /// end.
    pub fn unreadable_tail(&self) -> Option<Damage> {
        self.ends_unreadable.then(|| Damage::unreadable(&self.shared.path, self.end.byte))
    }

    /// Appends `entries` in one write, and stamps each batch with its offset and epoch.
    pub fn append(&mut self, entries: &[Entry]) -> io::Result<()> {
        assert!(matches!(self.index, Index::Growing(_)), "a sealed segment takes no entries");
        let (framed, end) = Frame::encode_all(entries, self.end)?;
        let mut slices: Vec<_> = framed.iter().flat_map(|framing| framing.slices()).collect();
        self.shared.file.write_at(&mut slices, self.end.byte)?;
        framed.iter().for_each(|framing| self.index.push(&mut self.end, &framing.frame));
        assert_eq!(self.end, end, "the index does not end where the frames do");
        Ok(())
    }

    /// Forgets the entries from `index` on. Nothing may be appended afterwards.
    pub fn truncate(&mut self, index: u64) -> io::Result<()> {
        let end = self.seek(|cursor| cursor.at.index > index)?;
        self.index = self.with_index(|index| index.truncated(end.byte))?;
        self.index_file = None;
        self.end = end;
        Ok(())
    }

    pub fn index_path(&self) -> PathBuf {
        index_file::path_of(&self.shared.path)
    }

    /// The content for this segment's index file, unless the index is in that file already.
    pub fn encode_index(&self) -> Option<Vec<u8>> {
        self.index_file.is_none().then(|| self.index.encode(&self.end))
    }

    /// Replaces the index in memory with the index file, if that is intact and ends at `end_index`.
    /// Returns whether it did.
    pub fn adopt_index(&mut self, disk: &Arc<dyn Disk>, end_index: u64) -> bool {
        let Some((file, end)) = IndexFile::open(disk, &self.shared.path) else { return false };
        if end.at.index != end_index || end.byte > self.shared.file.size_bytes() {
            return false;
        }
        self.index = Index::Sealed(Bytes::new());
        self.index_file = Some(file);
        self.skip_to(end);
        true
    }

    /// Takes what [`Segment::encode_index`] gave at an earlier time, if that is intact and ends by
    /// `limit_index`. Returns whether it did. [`Segment::recover`] then finds the later entries.
    pub fn resume_index(&mut self, bytes: Bytes, limit_index: u64) -> bool {
        let Some((Index::Sealed(rows), end)) = Index::decode(bytes) else { return false };
        let fits = (self.start.at.index..=limit_index).contains(&end.at.index)
            && (self.start.byte..=self.shared.file.size_bytes()).contains(&end.byte);
        if fits {
            self.index = Index::Growing(rows.to_vec());
            self.skip_to(end);
        }
        fits
    }

    fn skip_to(&mut self, end: Cursor) {
        if end != self.end {
            self.skipped_bytes = end.byte;
            self.end = end;
        }
    }

    /// Shows `read` the index. Its result counts only if the disk could read the rows that it saw.
    pub(super) fn with_index<T>(&self, read: impl FnOnce(&Index) -> T) -> io::Result<T> {
        let Some(file) = &self.index_file else { return Ok(read(&self.index)) };
        if let Some(index) = file.index(&self.shared.path, self.end)? {
            let result = read(&index);
            if index.is_readable() {
                return Ok(result);
            }
        }
        Err(self.shared.damage(self.start, self.end, "its index is missing or unreadable").into())
    }

    /// Whether `bytes` are a whole index file of this segment, and the index in use is whole too.
    pub fn is_indexed_by(&self, bytes: Vec<u8>) -> bool {
        self.index_file.as_ref().is_none_or(IndexFile::is_readable)
            && Index::decode(bytes.into()).is_some_and(|(_, end)| end == self.end)
    }

    /// Writes the header again if it is unreadable, and says whether it was. The caller syncs.
    pub fn repair_header(&self) -> io::Result<bool> {
        let (file, mut stored) = (&self.shared.file, vec![0; self.start.byte as usize]);
        match file.read_at(&mut stored, 0) {
            Ok(()) if HEADER.open(&stored).is_ok() => return Ok(false),
            Err(error) if is_gone(&error) => {
                return Err(self.shared.damage(self.start, self.end, Damage::GONE).into());
            }
            Err(error) if lacks_descriptors(&error) => return Err(error),
            _ => {}
        }
        let header =
            HEADER.encode(&FileHeader { start: self.start.at, created_ms: self.created_ms });
        overwrite(&**file, &header, 0).map(|()| true)
    }

    /// The indexes of the entries at which reads have failed.
    pub fn suspects(&self) -> Vec<u64> {
        let mut suspects = self.shared.suspects.lock();
        suspects.retain(|index| (self.start.at.index..self.end.at.index).contains(index));
        suspects.iter().copied().collect()
    }

    /// Whether a reader holds some [`super::FileExtent`] of this segment.
    pub fn has_extents(&self) -> bool {
        Arc::strong_count(&self.shared) > 1
    }

    pub fn start(&self) -> Position {
        self.start.at
    }

    pub fn end(&self) -> Cursor {
        self.end
    }

    pub fn created_ms(&self) -> i64 {
        self.created_ms
    }

    /// Whether the file ends where the last entry does, so that more can follow.
    pub fn is_appendable(&self) -> bool {
        self.end.byte == self.shared.file.size_bytes() && self.index.has_room()
    }
}
