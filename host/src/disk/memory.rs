//! A disk in memory that can lose power, for tests.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Disk, File, Space};
use crate::Random;

/// Unsynced data survives a power cut, or doesn't, in pieces of this size. It is smaller than a
/// real sector so that small tests tear their writes too.
const SECTOR_BYTES: usize = 64;

/// A disk that promises no more than POSIX does.
#[derive(Default)]
pub struct MemoryDisk {
    names: Mutex<Names>,
    power: Arc<Power>,
}

#[derive(Default)]
struct Names {
    directories: BTreeSet<PathBuf>,
    visible: BTreeMap<PathBuf, Arc<MemoryFile>>,
    durable: BTreeMap<PathBuf, Arc<MemoryFile>>,
}

struct Power {
    writes_left: AtomicU64,
}

impl Default for Power {
    fn default() -> Power {
        Power { writes_left: AtomicU64::new(u64::MAX) }
    }
}

impl Power {
    fn spend(&self) -> io::Result<()> {
        let spend = |left: u64| left.checked_sub(1);
        match self.writes_left.fetch_update(Ordering::SeqCst, Ordering::SeqCst, spend) {
            Ok(_) => Ok(()),
            Err(_) => Err(io::Error::other("the disk has no power")),
        }
    }
}

impl MemoryDisk {
    /// Lets `writes` more changes or syncs through, and fails all that follow.
    pub fn fail_after(&self, writes: u64) {
        self.power.writes_left.store(writes, Ordering::SeqCst);
    }

    /// Whether [`MemoryDisk::fail_after`] has run out.
    pub fn has_failed(&self) -> bool {
        self.power.writes_left.load(Ordering::SeqCst) == 0
    }

    /// The disk that the next process finds after this one is killed.
    pub fn after_kill(&self) -> MemoryDisk {
        let (names, disk) = (self.names.lock(), MemoryDisk::default());
        let copy = |file: &Arc<MemoryFile>| disk.file(file.content.lock().clone());
        let visible: BTreeMap<_, _> =
            names.visible.iter().map(|(path, file)| (path.clone(), copy(file))).collect();
        let durable = (names.durable.iter())
            .map(|(path, file)| {
                (path.clone(), visible.get(path).map_or_else(|| copy(file), Arc::clone))
            })
            .collect();
        *disk.names.lock() = Names { directories: names.directories.clone(), visible, durable };
        disk
    }

    /// The disk after a power cut: each unsynced name and sector is kept or lost by a coin toss.
    pub fn after_power_cut(&self, random: &Random) -> MemoryDisk {
        let (names, disk) = (self.names.lock(), MemoryDisk::default());
        let mut kept = BTreeMap::new();
        for path in names.visible.keys().chain(names.durable.keys()).collect::<BTreeSet<_>>() {
            let side = if random.u64().is_multiple_of(2) { &names.visible } else { &names.durable };
            if let Some(file) = side.get(path) {
                let bytes = file.content.lock().torn(random);
                kept.insert(
                    path.clone(),
                    disk.file(Content { synced: bytes.clone(), written: bytes }),
                );
            }
        }
        let directories = names.directories.clone();
        *disk.names.lock() = Names { directories, visible: kept.clone(), durable: kept };
        disk
    }

    fn file(&self, content: Content) -> Arc<MemoryFile> {
        Arc::new(MemoryFile { content: Mutex::new(content), power: self.power.clone() })
    }
}

impl Disk for MemoryDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.power.spend()?;
        let mut names = self.names.lock();
        if names.visible.contains_key(path) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let file = self.file(Content::default());
        names.visible.insert(path.to_owned(), file.clone());
        Ok(file)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(self.names.lock().visible.get(path).ok_or(io::ErrorKind::NotFound)?.clone())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.power.spend()?;
        self.names.lock().visible.remove(path).ok_or(io::ErrorKind::NotFound)?;
        Ok(())
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        self.power.spend()?;
        self.names.lock().directories.extend(path.ancestors().map(Path::to_owned));
        Ok(())
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.power.spend()?;
        let mut names = self.names.lock();
        names.directories.retain(|name| !name.starts_with(path));
        names.visible.retain(|name, _| !name.starts_with(path));
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let names = self.names.lock();
        let inside = (names.directories.iter().chain(names.visible.keys()))
            .filter(|path| path.parent() == Some(directory))
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        Ok(inside.collect::<BTreeSet<_>>().into_iter().collect())
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        self.power.spend()?;
        let Names { visible, durable, .. } = &mut *self.names.lock();
        durable.retain(|name, _| name.parent() != Some(path));
        let inside = visible.iter().filter(|(name, _)| name.parent() == Some(path));
        durable.extend(inside.map(|(name, file)| (name.clone(), file.clone())));
        Ok(())
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        Ok(Space { total_bytes: 1 << 50, free_bytes: 1 << 50 })
    }
}

struct MemoryFile {
    content: Mutex<Content>,
    power: Arc<Power>,
}

#[derive(Clone, Default)]
struct Content {
    written: Vec<u8>,
    synced: Vec<u8>,
}

impl Content {
    fn torn(&self, random: &Random) -> Vec<u8> {
        let grown_bytes = (self.written.len() - self.synced.len()) as u64;
        let mut bytes = self.synced.clone();
        bytes.resize(
            bytes.len() + (random.u64() % (2 * grown_bytes + 1)).min(grown_bytes) as usize,
            0,
        );
        let kept_of_eight = random.u64() % 9;
        for (old, new) in bytes.chunks_mut(SECTOR_BYTES).zip(self.written.chunks(SECTOR_BYTES)) {
            if random.u64() % 8 < kept_of_eight {
                old.copy_from_slice(&new[..old.len()]);
            }
        }
        bytes
    }
}

impl File for MemoryFile {
    fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        self.power.spend()?;
        let written = &mut self.content.lock().written;
        let mut position = position as usize;
        for part in parts {
            let end = position + part.len();
            written.resize(written.len().max(end), 0);
            written[position..end].copy_from_slice(part);
            position = end;
        }
        Ok(())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        buffer.copy_from_slice(&self.map(position..position + buffer.len() as u64)?);
        Ok(())
    }

    fn map(&self, range: Range<u64>) -> io::Result<Bytes> {
        let content = self.content.lock();
        let bytes = content.written.get(range.start as usize..range.end as usize);
        Ok(Bytes::copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?))
    }

    fn size_bytes(&self) -> u64 {
        self.content.lock().written.len() as u64
    }

    fn sync(&self) -> io::Result<()> {
        self.power.spend()?;
        let Content { written, synced } = &mut *self.content.lock();
        synced.clone_from(written);
        Ok(())
    }

    fn write_behind(&self, _: Range<u64>) {}

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
