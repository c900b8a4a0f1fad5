//! A disk in memory that can lose power, fail a sync, fill up and rot, for tests.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::{Descriptor, Disk, File, Space, SyncHook};
use crate::Random;

/// Unsynced data survives a power cut, or doesn't, in pieces of this size. It is smaller than a
/// real sector so that small tests tear their writes too.
const SECTOR_BYTES: usize = 64;
const SIZE_BYTES: u64 = 1 << 50;

/// A disk that promises no more than POSIX does.
#[derive(Default)]
pub struct MemoryDisk {
    names: Mutex<Names>,
    faults: Arc<FaultInjection>,
    /// How many times the simulated machine has rebooted.
    boots: u64,
}

#[derive(Default)]
struct Names {
    directories: BTreeSet<PathBuf>,
    visible: BTreeMap<PathBuf, Arc<MemoryFile>>,
    durable: BTreeMap<PathBuf, Arc<MemoryFile>>,
}

struct FaultInjection {
    writes_left: AtomicU64,
    failing_syncs: AtomicU64,
    room_bytes: AtomicU64,
    read_bytes: AtomicU64,
}

impl Default for FaultInjection {
    fn default() -> FaultInjection {
        FaultInjection {
            writes_left: u64::MAX.into(),
            failing_syncs: 0.into(),
            room_bytes: SIZE_BYTES.into(),
            read_bytes: 0.into(),
        }
    }
}

impl FaultInjection {
    fn count_write(&self) -> io::Result<()> {
        match take(&self.writes_left, 1) {
            0 => Err(io::Error::other("the disk has no power")),
            _ => Ok(()),
        }
    }
}

/// Takes up to `wanted` from `stock`, and says how much that was.
fn take(stock: &AtomicU64, wanted: u64) -> u64 {
    stock.update(Ordering::SeqCst, Ordering::SeqCst, |left| left.saturating_sub(wanted)).min(wanted)
}

impl MemoryDisk {
    /// Lets `writes` more changes or syncs through, and fails all that follow.
    pub fn fail_after(&self, writes: u64) {
        self.faults.writes_left.store(writes, Ordering::SeqCst);
    }

    /// Whether [`MemoryDisk::fail_after`] has run out.
    pub fn has_failed(&self) -> bool {
        self.faults.writes_left.load(Ordering::SeqCst) == 0
    }

    /// Fails the next `syncs` of files. As on Linux, what they were to write can still be read, and
    /// no later sync writes it.
    pub fn fail_syncs(&self, syncs: u64) {
        self.faults.failing_syncs.store(syncs, Ordering::SeqCst);
    }

    /// Simulates another program that fills the disk until only `room_bytes` are free. `None` frees
    /// the whole disk again.
    pub fn leave_room(&self, room_bytes: Option<u64>) {
        self.faults.room_bytes.store(room_bytes.unwrap_or(SIZE_BYTES), Ordering::SeqCst);
    }

    /// How much has been read or mapped since the process started.
    pub fn read_bytes(&self) -> u64 {
        self.faults.read_bytes.load(Ordering::SeqCst)
    }

    /// Every file, with its size.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        let names = self.names.lock();
        names.visible.iter().map(|(path, file)| (path.clone(), file.size_bytes())).collect()
    }

    /// Inverts one bit of a file, both where it is cached and where it is stored.
    pub fn flip_bit(&self, path: &Path, bit: u64) {
        let file = self.names.lock().visible[path].clone();
        let Content { written, synced, .. } = &mut *file.content.lock();
        for byte in [written, synced].into_iter().flat_map(|it| it.get_mut(bit as usize / 8)) {
            *byte ^= 1 << (bit % 8);
        }
    }

    /// Makes every read of one byte of a file fail with an I/O error, until that byte is written
    /// again.
    pub fn make_unreadable(&self, path: &Path, byte: u64) {
        self.names.lock().visible[path].content.lock().unreadable.insert(byte as usize);
    }

    /// Whether all that was written to a file has been synced there.
    pub fn is_synced(&self, path: &Path) -> bool {
        self.names.lock().visible[path].content.lock().dirty.is_empty()
    }

    /// Calls a file's [hook](File::set_sync_hook), as a real disk does when it lacks mappings.
    pub fn call_sync_hook(&self, path: &Path) {
        let file = self.names.lock().visible[path].clone();
        let hook = file.sync_hook.lock();
        hook.as_ref().expect("the file has a hook")();
    }

    /// Truncates a file to `size_bytes`. No process may have the file open.
    pub fn cut(&self, path: &Path, size_bytes: u64) {
        let file = self.names.lock().visible[path].clone();
        let Content { written, synced, dirty, unreadable } = &mut *file.content.lock();
        unreadable.retain(|byte| *byte < size_bytes as usize);
        written.truncate(size_bytes as usize);
        synced.truncate(size_bytes as usize);
        dirty.retain_mut(|range| {
            range.end = range.end.min(size_bytes as usize);
            range.start < range.end
        });
    }

    /// The disk that the next process finds after this one is killed.
    pub fn after_kill(&self) -> MemoryDisk {
        self.copy(self.boots)
    }

    /// A copy of everything written, as a machine that boots from a snapshot of the volume would
    /// find it.
    pub fn snapshot(&self) -> MemoryDisk {
        self.copy(self.boots + 1)
    }

    fn copy(&self, boots: u64) -> MemoryDisk {
        let (names, disk) = (self.names.lock(), MemoryDisk { boots, ..MemoryDisk::default() });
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
        let disk = MemoryDisk { boots: self.boots + 1, ..MemoryDisk::default() };
        let names = self.names.lock();
        let mut kept = BTreeMap::new();
        for path in names.visible.keys().chain(names.durable.keys()).collect::<BTreeSet<_>>() {
            let side = if random.u64().is_multiple_of(2) { &names.visible } else { &names.durable };
            if let Some(file) = side.get(path) {
                let before = file.content.lock();
                let bytes = before.torn(random);
                let unreadable = before.unreadable.range(..bytes.len()).copied().collect();
                let content = Content {
                    synced: bytes.clone(),
                    written: bytes,
                    dirty: Vec::new(),
                    unreadable,
                };
                kept.insert(path.clone(), disk.file(content));
            }
        }
        let mut directories = names.directories.clone();
        directories.extend(kept.keys().filter_map(|path| Some(path.parent()?.to_owned())));
        *disk.names.lock() = Names { directories, visible: kept.clone(), durable: kept };
        disk
    }

    fn file(&self, content: Content) -> Arc<MemoryFile> {
        let (content, faults) = (Mutex::new(content), self.faults.clone());
        Arc::new(MemoryFile { content, faults, sync_hook: Mutex::new(None) })
    }
}

/// Compares bytes, which is far quicker than comparing components, and rules most paths out.
fn may_be_below(path: &Path, directory: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(directory.as_os_str().as_encoded_bytes())
}

fn is_child(path: &Path, directory: &Path) -> bool {
    may_be_below(path, directory) && path.parent() == Some(directory)
}

impl Disk for MemoryDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.faults.count_write()?;
        let mut names = self.names.lock();
        if names.visible.contains_key(path) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        if self.faults.room_bytes.load(Ordering::SeqCst) == 0 {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let file = self.file(Content::default());
        names.visible.insert(path.to_owned(), file.clone());
        Ok(file)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(self.names.lock().visible.get(path).ok_or(io::ErrorKind::NotFound)?.clone())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.faults.count_write()?;
        self.names.lock().visible.remove(path).ok_or(io::ErrorKind::NotFound)?;
        Ok(())
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        self.faults.count_write()?;
        self.names.lock().directories.extend(path.ancestors().map(Path::to_owned));
        Ok(())
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.faults.count_write()?;
        let mut names = self.names.lock();
        names.directories.retain(|name| !name.starts_with(path));
        names.visible.retain(|name, _| !name.starts_with(path));
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let names = self.names.lock();
        let inside = (names.directories.iter().chain(names.visible.keys()))
            .filter(|path| is_child(path, directory))
            .filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        Ok(inside.collect::<BTreeSet<_>>().into_iter().collect())
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        self.faults.count_write()?;
        let Names { directories, visible, durable } = &mut *self.names.lock();
        let is_gone = |inner: &Path| inner.parent() == Some(path) && !directories.contains(inner);
        durable
            .retain(|name, _| !(may_be_below(name, path) && name.ancestors().take(2).any(is_gone)));
        let inside = visible.iter().filter(|(name, _)| is_child(name, path));
        durable.extend(inside.map(|(name, file)| (name.clone(), file.clone())));
        Ok(())
    }

    fn origin(&self, path: &Path) -> Option<(String, u64)> {
        self.names.lock().visible.contains_key(path).then(|| (self.boots.to_string(), 1))
    }

    fn page_cache_id(&self, path: &Path) -> Option<String> {
        self.origin(path).map(|(boots, _)| boots)
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        let free_bytes = self.faults.room_bytes.load(Ordering::SeqCst);
        Ok(Space { total_bytes: SIZE_BYTES, free_bytes })
    }
}

struct MemoryFile {
    content: Mutex<Content>,
    faults: Arc<FaultInjection>,
    sync_hook: Mutex<Option<SyncHook>>,
}

#[derive(Clone, Default)]
struct Content {
    written: Vec<u8>,
    synced: Vec<u8>,
    /// What the next sync has to write.
    dirty: Vec<Range<usize>>,
    /// The positions of the bytes that the disk fails to read.
    unreadable: BTreeSet<usize>,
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
        self.faults.count_write()?;
        let Content { written, dirty, unreadable, .. } = &mut *self.content.lock();
        let mut position = position as usize;
        for part in parts {
            let wanted = (position + part.len()).saturating_sub(written.len());
            let granted = take(&self.faults.room_bytes, wanted as u64) as usize;
            written.extend_from_slice(&vec![0; granted]);
            let end = written.len().min(position + part.len());
            if position < end {
                written[position..end].copy_from_slice(&part[..end - position]);
                dirty.push(position..end);
                unreadable.retain(|byte| !(position..end).contains(byte));
            }
            if granted < wanted {
                return Err(io::ErrorKind::StorageFull.into());
            }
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
        let range = range.start as usize..range.end as usize;
        if content.unreadable.iter().any(|byte| range.contains(byte)) {
            return Err(Errno::IO.into());
        }
        let bytes = content.written.get(range).ok_or(io::ErrorKind::UnexpectedEof)?;
        self.faults.read_bytes.fetch_add(bytes.len() as u64, Ordering::SeqCst);
        Ok(Bytes::copy_from_slice(bytes))
    }

    fn size_bytes(&self) -> u64 {
        self.content.lock().written.len() as u64
    }

    fn sync(&self) -> io::Result<()> {
        self.faults.count_write()?;
        let Content { written, synced, dirty, .. } = &mut *self.content.lock();
        let dirty = std::mem::take(dirty);
        if take(&self.faults.failing_syncs, 1) > 0 {
            return Err(io::Error::other("the disk has failed a sync"));
        }
        synced.extend_from_slice(&vec![0; written.len() - synced.len()]);
        dirty.into_iter().for_each(|range| synced[range.clone()].copy_from_slice(&written[range]));
        Ok(())
    }

    fn set_sync_hook(&self, hook: SyncHook) {
        *self.sync_hook.lock() = Some(hook);
    }

    fn write_behind(&self, _: Range<u64>) {}

    fn descriptor(&self) -> Option<Arc<Descriptor>> {
        None
    }
}
