//! What a node's compaction passes share: a limit on their memory, and a directory for the keys
//! that exceed it.

use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use esker_host::Random;
use esker_host::disk::{Disk, File};
use esker_host::rig::scaled;
use tokio::runtime::Handle;

pub struct Workspace {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    random: Random,
    /// How many keys a pass's offset map holds. It is also how many it sorts or merges at once.
    pub(super) keys_max: usize,
    file_bytes: AtomicU64,
    /// `file_bytes` when the room was last set.
    measured_bytes: AtomicU64,
    file_bytes_max: AtomicU64,
    read_bytes: AtomicU64,
}

impl Workspace {
    /// Removes what an earlier process left in `directory`. No file can be written until
    /// [`Workspace::set_room`] has been called.
    pub fn open(
        disk: Arc<dyn Disk>,
        directory: PathBuf,
        random: Random,
        keys_max: usize,
    ) -> Arc<Workspace> {
        if disk.list(&directory).is_ok_and(|names| !names.is_empty())
            && let Err(error) = disk.remove_directory(&directory)
        {
            tracing::warn!("can't remove {}: {error}", directory.display());
        }
        Arc::new(Workspace {
            disk,
            directory,
            random,
            keys_max: scaled(keys_max.max(1), 3),
            file_bytes: AtomicU64::new(0),
            measured_bytes: AtomicU64::new(0),
            file_bytes_max: AtomicU64::new(0),
            read_bytes: AtomicU64::new(0),
        })
    }

    /// `room_bytes` is what the disk has left. The files may take half of what it would have
    /// without them, so that they never fill it.
    pub fn set_room(&self, room_bytes: i64) {
        let file_bytes = self.file_bytes();
        self.measured_bytes.store(file_bytes, Relaxed);
        self.file_bytes_max.store(file_bytes.saturating_add_signed(room_bytes) / 2, Relaxed);
    }

    /// How much the files have grown since the room was last set. Negative if they have shrunk.
    pub fn unmeasured_bytes(&self) -> i64 {
        self.file_bytes() as i64 - self.measured_bytes.load(Relaxed) as i64
    }

    /// Whether the files take more than their share, as they do once records have used up the room.
    /// They must then go, before the disk is full.
    pub fn is_over_limit(&self) -> bool {
        self.file_bytes() > self.file_bytes_max.load(Relaxed)
    }

    /// The size of all the files.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes.load(Relaxed)
    }

    /// All that passes have read, of records and of their own files.
    pub fn read_bytes(&self) -> u64 {
        self.read_bytes.load(Relaxed)
    }

    pub fn count_read(&self, size_bytes: u64) {
        self.read_bytes.fetch_add(size_bytes, Relaxed);
    }
}

pub fn too_little_room() -> io::Error {
    io::Error::other("the disk has too little room")
}

/// A file that is never synced, and is removed when it is dropped. Every call blocks.
pub struct TemporaryFile {
    workspace: Arc<Workspace>,
    path: PathBuf,
    file: Arc<dyn File>,
    size_bytes: AtomicU64,
}

impl TemporaryFile {
    pub fn create(workspace: &Arc<Workspace>) -> io::Result<Arc<TemporaryFile>> {
        let path = workspace.directory.join(format!("{:016x}", workspace.random.u64()));
        workspace.disk.create_directory(&workspace.directory)?;
        let file = workspace.disk.create(&path)?;
        let (workspace, size_bytes) = (workspace.clone(), AtomicU64::new(0));
        Ok(Arc::new(TemporaryFile { workspace, path, file, size_bytes }))
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Relaxed)
    }

    /// After an error, drop the file.
    pub fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let (workspace, size_bytes) = (&self.workspace, bytes.len() as u64);
        let position = self.size_bytes.fetch_add(size_bytes, Relaxed);
        let total_bytes = workspace.file_bytes.fetch_add(size_bytes, Relaxed) + size_bytes;
        if total_bytes > workspace.file_bytes_max.load(Relaxed) {
            return Err(too_little_room());
        }
        self.file.write_at(&mut [IoSlice::new(bytes)], position)?;
        // An unsynced file could never give up its mapping. The checksums show a write that is lost.
        self.file.assume_synced();
        Ok(())
    }

    pub fn read(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.workspace.count_read(buffer.len() as u64);
        self.file.read_at(buffer, position)
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        self.workspace.file_bytes.fetch_sub(self.size_bytes(), Relaxed);
        // A file that stays is removed at the next start.
        if Handle::try_current().is_ok() {
            let (disk, path) = (self.workspace.disk.clone(), std::mem::take(&mut self.path));
            esker_host::spawn_blocking(move || disk.remove(&path).ok());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::sync::atomic::AtomicBool;

    use bytes::Bytes;
    use esker_host::disk::{Descriptor, MemoryDisk};

    use super::*;

    /// Takes only writes, and notes whether a real file would have to stay mapped for them.
    #[derive(Default)]
    struct WrittenFile {
        awaits_sync: AtomicBool,
    }

    impl File for WrittenFile {
        fn write_at(&self, _: &mut [IoSlice<'_>], _: u64) -> io::Result<()> {
            self.awaits_sync.store(true, Relaxed);
            Ok(())
        }

        fn assume_synced(&self) {
            self.awaits_sync.store(false, Relaxed);
        }

        fn read_at(&self, _: &mut [u8], _: u64) -> io::Result<()> {
            unreachable!()
        }

        fn map(&self, _: Range<u64>) -> io::Result<Bytes> {
            unreachable!()
        }

        fn size_bytes(&self) -> u64 {
            unreachable!()
        }

        fn sync(&self) -> io::Result<()> {
            unreachable!()
        }

        fn write_behind(&self, _: Range<u64>) {}

        fn descriptor(&self) -> Option<Arc<Descriptor>> {
            None
        }
    }

    #[test]
    fn a_temporary_file_can_be_closed_without_a_sync() {
        let disk = Arc::new(MemoryDisk::default());
        let workspace = Workspace::open(disk, "/keys".into(), Random::seeded(1), 1);
        workspace.set_room(100);
        let written = Arc::new(WrittenFile::default());
        let (path, size_bytes) = (PathBuf::new(), AtomicU64::new(0));
        let file = TemporaryFile { workspace, path, file: written.clone(), size_bytes };
        file.append(b"keys").unwrap();
        assert!(!written.awaits_sync.load(Relaxed));
    }
}
