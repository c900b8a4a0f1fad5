//! The operating system's files: written with `pwritev`, so that a full disk is an error and not a
//! SIGBUS, and read through a mapping.
//!
//! A call that changes a directory, or syncs, lets another thread take over the caller's other
//! tasks meanwhile. For writes, see [`slow_writes`].

use std::fs;
use std::io::{self, IoSlice};
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::mapping::Pages;
use super::{Disk, File, Space, slow_writes};
use crate::blocking::{block_in_place, short_call};

/// A mapping reaches past the end of a growing file, so that it is seldom made again. That costs
/// address space only.
const MAPPING_BYTES_MIN: u64 = 256 << 20;

/// The operating system's file system.
pub struct SystemDisk;

impl Disk for SystemDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        SystemFile::wrap(short_call(|| fs::File::create_new(path))?)
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        SystemFile::wrap(fs::File::options().read(true).write(true).open(path)?)
    }

    fn open_read_only(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        SystemFile::wrap(fs::File::open(path)?)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let _freed_elsewhere = fs::File::open(path).map(|file| Descriptor(Some(file)));
        short_call(|| fs::remove_file(path))
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        short_call(|| fs::create_dir_all(path))
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        block_in_place(|| fs::remove_dir_all(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let mut names = fs::read_dir(directory)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        block_in_place(|| fs::File::open(path)?.sync_all())
    }

    fn origin(&self, path: &Path) -> Option<(String, u64)> {
        let metadata = fs::metadata(path).ok()?;
        let created = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
        let created_ns = u64::try_from(created.as_nanos()).ok().filter(|ns| *ns > 0)?;
        Some((format!("{}/{}", crate::clock::BOOT_ID.as_ref()?, metadata.dev()), created_ns))
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let stat = rustix::fs::statvfs(path)?;
        Ok(Space {
            total_bytes: stat.f_blocks * stat.f_frsize,
            free_bytes: stat.f_bavail * stat.f_frsize,
        })
    }
}

/// Closing the last descriptor of a removed file blocks while the file's blocks are freed. On a
/// busy disk that is mounted with `discard`, that takes seconds, so this type closes it on a thread
/// for blocking work.
struct Descriptor(Option<fs::File>);

impl Deref for Descriptor {
    type Target = fs::File;

    fn deref(&self) -> &fs::File {
        self.0.as_ref().expect("it is there until it is dropped")
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let removed = self.0.take().filter(|file| file.metadata().is_ok_and(|it| it.nlink() == 0));
        if let Some((file, runtime)) = removed.zip(Handle::try_current().ok()) {
            runtime.spawn_blocking(|| drop(file));
        }
    }
}

/// A mapping also keeps its file open, so the pages must be dropped before the descriptor.
struct Mapping {
    pages: Pages,
    _file: Arc<Descriptor>,
}

struct SystemFile {
    file: Arc<Descriptor>,
    size_bytes: AtomicU64,
    mapping: Mutex<Option<Arc<Mapping>>>,
}

impl SystemFile {
    fn wrap(file: fs::File) -> io::Result<Arc<dyn File>> {
        let size_bytes = AtomicU64::new(file.metadata()?.len());
        let file = Arc::new(Descriptor(Some(file)));
        Ok(Arc::new(SystemFile { file, size_bytes, mapping: Mutex::new(None) }))
    }
}

impl File for SystemFile {
    fn write_at(&self, mut parts: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let write = || slow_writes::run(|| rustix::io::pwritev(&**self.file, parts, position));
            let written = rustix::io::retry_on_intr(write)?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut parts, written);
            position += written as u64;
        }
        self.size_bytes.fetch_max(position, Ordering::Release);
        Ok(())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, position)
    }

    fn map(&self, range: Range<u64>) -> io::Result<Bytes> {
        // A page past the real end of the file would look like an unreadable page.
        let size_bytes = self.size_bytes().min(rustix::fs::fstat(&**self.file)?.st_size as u64);
        if range.start > range.end || range.end > size_bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut current = self.mapping.lock();
        let mapping = match current.as_ref().filter(|it| it.pages.can_serve(range.end)) {
            Some(mapping) => mapping.clone(),
            None => {
                let length = (range.end * 2).max(MAPPING_BYTES_MIN) as usize;
                let pages = Pages::map(&self.file, length)?;
                current.insert(Arc::new(Mapping { pages, _file: self.file.clone() })).clone()
            }
        };
        Ok(Bytes::from_owner(Mapped { mapping, range: range.start as usize..range.end as usize }))
    }

    #[expect(unsafe_code, reason = "rustix lacks this call")]
    fn is_cached(&self, range: Range<u64>) -> bool {
        let page_bytes = rustix::param::page_size();
        // A range that can't be mapped is left to the read, which reports why.
        let Ok(mapped) = self.map(range.start - range.start % page_bytes as u64..range.end) else {
            return true;
        };
        let mut pages = vec![1; mapped.len().div_ceil(page_bytes)];
        // SAFETY: `mapped` starts at a page of a live mapping, and `pages` has a byte for each of
        // its pages. The mapped bytes are not touched.
        unsafe {
            libc::mincore(mapped.as_ptr().cast_mut().cast(), mapped.len(), pages.as_mut_ptr())
        };
        pages.iter().all(|page| page & 1 == 1)
    }

    fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Ordering::Acquire)
    }

    fn sync(&self) -> io::Result<()> {
        block_in_place(|| self.file.sync_data())
    }

    #[expect(unsafe_code, reason = "rustix lacks this call")]
    fn write_behind(&self, range: Range<u64>) {
        let (start, length) = (range.start as i64, (range.end - range.start) as i64);
        let flags = libc::SYNC_FILE_RANGE_WRITE;
        // SAFETY: the descriptor is open, and no memory is passed.
        unsafe { libc::sync_file_range(self.file.as_raw_fd(), start, length, flags) };
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}

struct Mapped {
    mapping: Arc<Mapping>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Mapped {
    #[expect(unsafe_code, reason = "a mapping is read through a pointer")]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `map` checked that the range lies inside both the mapping and the file. The `Arc`
        // keeps the mapping, the file never shrinks, and its callers change no sound byte of a
        // mapped range. The data directory's lock keeps other Esker processes away. A page that
        // can't be read is replaced by one of zeros.
        unsafe {
            let start = self.mapping.pages.as_ptr().add(self.range.start);
            std::slice::from_raw_parts(start, self.range.len())
        }
    }
}
