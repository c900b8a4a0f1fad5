//! A checkpoint's state that is too large for the state file, in a file of its own.
//!
//! The file is a run of `ESNP` envelopes. Each holds one block of the state, and all but the last are
//! full. The file is synced before a checkpoint names it, and never changes afterwards.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::{Disk, File, is_unreadable};
use esker_segment::Damage;
use esker_types::Offset;
use esker_types::envelope::{Format, FormatError, OVERHEAD_BYTES};
use serde::{Deserialize, Serialize};

use crate::files::open_if_exists;
use crate::journal::Journal;
use crate::log::Log;

const BLOCK: Format = Format { magic: *b"ESNP", version: 1 };
const BLOCK_BYTES: u64 = if cfg!(test) { 4 } else { 1 << 20 };
const SUFFIX: &str = ".snapshot";

/// What a checkpoint records of a snapshot file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotFile {
    id: u64,
    /// The size of the state, without the envelopes.
    pub size_bytes: u64,
}

fn file_name(id: u64) -> String {
    format!("{id:016x}{SUFFIX}")
}

/// A new, empty snapshot file. It is written without the log, so appends go on meanwhile.
pub struct SnapshotWriter {
    journal: Arc<Journal>,
    directory: PathBuf,
    id: u64,
    file: Arc<dyn File>,
}

impl SnapshotWriter {
    pub(crate) fn create(journal: &Arc<Journal>, directory: &Path) -> io::Result<SnapshotWriter> {
        journal.disk.create_directory(directory)?;
        let id = journal.random.u64();
        let file = journal.disk.create(&directory.join(file_name(id)))?;
        Ok(SnapshotWriter { journal: journal.clone(), directory: directory.to_owned(), id, file })
    }

    /// Blocks until `state` is durable. After an error, the file is removed.
    pub fn write(self, state: &[u8]) -> io::Result<SnapshotFile> {
        let path = self.directory.join(file_name(self.id));
        self.write_blocks(state).inspect_err(|_| _ = self.journal.remove(&path))?;
        Ok(SnapshotFile { id: self.id, size_bytes: state.len() as u64 })
    }

    fn write_blocks(&self, state: &[u8]) -> io::Result<()> {
        let mut envelope = Vec::new();
        for block in state.chunks(BLOCK_BYTES as usize) {
            envelope.clear();
            BLOCK.wrap(&[block], &mut envelope);
            self.file.write_at(&mut [IoSlice::new(&envelope)], self.file.size_bytes())?;
            // A commit's sync queues behind all that the disk has been given, so give it little.
            self.file.sync()?;
        }
        self.journal.disk.sync_directory(&self.directory)
    }
}

/// Reads a snapshot file without the log. A file that is not as it was written gives [`Damage`].
pub struct SnapshotReader {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    size_bytes: u64,
}

impl SnapshotReader {
    pub(crate) fn new(journal: &Journal, directory: &Path, file: SnapshotFile) -> SnapshotReader {
        let path = directory.join(file_name(file.id));
        SnapshotReader { disk: journal.disk.clone(), path, size_bytes: file.size_bytes }
    }

    pub fn block_count(&self) -> u64 {
        self.size_bytes.div_ceil(BLOCK_BYTES)
    }

    pub fn read(&self) -> io::Result<Bytes> {
        let (file, mut state) = (self.open()?, Vec::new());
        for block in 0..self.block_count() {
            state.extend_from_slice(&self.read_block(&*file, block)?);
        }
        Ok(state.into())
    }

    /// Returns the block's size. `block` must be below [`SnapshotReader::block_count`].
    pub fn check_block(&self, block: u64) -> io::Result<u64> {
        let file = self.open()?;
        Ok(self.read_block(&*file, block)?.len() as u64)
    }

    fn open(&self) -> io::Result<Arc<dyn File>> {
        let file = open_if_exists(&*self.disk, &self.path)?;
        file.ok_or_else(|| self.damage(0, "it has gone"))
    }

    fn read_block(&self, file: &dyn File, block: u64) -> io::Result<Bytes> {
        let position = block * (BLOCK_BYTES + OVERHEAD_BYTES as u64);
        let body_bytes = BLOCK_BYTES.min(self.size_bytes - block * BLOCK_BYTES) as usize;
        let mut envelope = vec![0; body_bytes + OVERHEAD_BYTES];
        if position + envelope.len() as u64 > file.size_bytes() {
            return Err(self.damage(file.size_bytes(), "it is cut short"));
        }
        match file.read_at(&mut envelope, position) {
            Err(error) if is_unreadable(&error) => {
                return Err(self.damage(position, Damage::UNREADABLE));
            }
            read => read?,
        }
        let envelope = Bytes::from(envelope);
        match BLOCK.open(&envelope) {
            Ok((body, [])) => Ok(envelope.slice_ref(body)),
            Err(error @ FormatError::Newer { .. }) => Err(error.at(&self.path)),
            _ => Err(self.damage(position, "a block fails its checksum")),
        }
    }

    fn damage(&self, byte: u64, reason: &'static str) -> io::Error {
        Damage { path: self.path.clone(), byte, offsets: Offset(0)..Offset(0), reason }.into()
    }
}

impl Log {
    pub fn create_snapshot_file(&self) -> io::Result<SnapshotWriter> {
        self.check_open()?;
        SnapshotWriter::create(&self.journal, &self.directory)
    }

    pub fn snapshot_reader(&self, file: SnapshotFile) -> SnapshotReader {
        SnapshotReader::new(&self.journal, &self.directory, file)
    }

    /// `kept` is the file that the durable checkpoint names. A closed log removes nothing, because
    /// its successor may have written a file of its own.
    pub fn remove_other_snapshot_files(&self, kept: Option<SnapshotFile>) -> io::Result<()> {
        self.check_open()?;
        let kept = kept.map(|file| file_name(file.id));
        for name in self.journal.disk.list(&self.directory)? {
            if name.ends_with(SUFFIX) && kept.as_ref() != Some(&name) {
                self.journal.remove(&self.directory.join(name))?;
            }
        }
        Ok(())
    }

    /// Whether the log's disk has this much free space, as far as it says.
    pub fn has_free_space(&self, size_bytes: u64) -> bool {
        let space = self.journal.disk.space(&self.directory).ok();
        space.is_none_or(|space| space.free_bytes >= size_bytes)
    }

    /// For [`Log::take_repaired`], once a damaged snapshot file has been replaced.
    pub fn note_snapshot_repaired(&mut self, damage: Damage) {
        self.repaired_damage.push(damage);
    }
}

#[cfg(test)]
mod tests {
    use esker_host::disk::MemoryDisk;
    use esker_host::{Clock, Random};

    use super::*;

    const STATE: &[u8] = b"0123456789";

    struct Fixed;

    impl Clock for Fixed {
        fn now_ms(&self) -> i64 {
            99
        }
    }

    fn open(disk: &Arc<MemoryDisk>) -> Log {
        let (clock, random) = (Arc::new(Fixed), Random::seeded(1));
        let journal = Journal::open(disk.clone(), clock, random, Path::new("/data")).unwrap();
        Log::open(journal, Path::new("log")).unwrap()
    }

    fn write(log: &Log) -> SnapshotFile {
        log.create_snapshot_file().unwrap().write(STATE).unwrap()
    }

    fn is_damaged(log: &Log, file: SnapshotFile) -> bool {
        log.snapshot_reader(file).read().is_err_and(|error| Damage::within(&error).is_some())
    }

    /// Spelled out from `docs/formats.md`.
    #[test]
    fn golden_bytes() {
        let disk = Arc::new(MemoryDisk::default());
        let log = open(&disk);
        let file = write(&log);
        let mut golden = Vec::new();
        for block in ["0123", "4567", "89"] {
            Format { magic: *b"ESNP", version: 1 }.wrap(&[block.as_bytes()], &mut golden);
        }
        let stored = disk.open(Path::new(&format!("/data/log/{:016x}.snapshot", file.id))).unwrap();
        assert_eq!(stored.map(0..stored.size_bytes()).unwrap(), golden);
        assert_eq!(log.snapshot_reader(file).read().unwrap(), STATE);
    }

    #[test]
    fn a_flipped_bit_a_cut_or_a_bad_sector_anywhere_is_damage() {
        let disk = Arc::new(MemoryDisk::default());
        let log = open(&disk);
        for byte in 0..(STATE.len() + 3 * OVERHEAD_BYTES) as u64 {
            let files = [write(&log), write(&log), write(&log)];
            let [flipped, cut, unreadable] = files.map(|file| log.snapshot_reader(file).path);
            disk.flip_bit(&flipped, 8 * byte);
            disk.cut(&cut, byte);
            disk.make_unreadable(&unreadable, byte);
            assert_eq!(files.map(|file| is_damaged(&log, file)), [true; 3], "at byte {byte}");
        }
    }

    #[test]
    fn only_an_open_log_removes_the_files_that_are_not_kept() {
        let mut log = open(&Arc::new(MemoryDisk::default()));
        let (old, kept) = (write(&log), write(&log));
        log.remove_other_snapshot_files(Some(kept)).unwrap();
        assert!(is_damaged(&log, old));
        log.close();
        log.remove_other_snapshot_files(None).unwrap_err();
        assert_eq!(log.snapshot_reader(kept).read().unwrap(), STATE);
    }
}
