//! The operating system's files: written with `pwritev`, so that a full disk is an error and not a
//! SIGBUS, and read through a mapping.
//!
//! A call that changes a directory, or syncs, lets another thread take over the caller's other
//! tasks meanwhile. For writes, see [`slow_writes`].
//!
//! A file that has not been used lately gives up its descriptor and its mapping. See
//! [`super::handle`].

use std::fs;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use bytes::Bytes;

use super::descriptors::DESCRIPTORS;
use super::handle::{Descriptor, FileHandle, Mapping};
use super::{Disk, File, Space, SyncHook, check_mapped, slow_writes};
use crate::blocking::{block_in_place, short_call};

/// The operating system's file system.
pub struct SystemDisk;

impl Disk for SystemDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        SystemFile::open(path, true, || short_call(|| fs::File::create_new(path)))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        SystemFile::open(path, true, || fs::File::options().read(true).write(true).open(path))
    }

    fn open_read_only(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        SystemFile::open(path, false, || fs::File::open(path))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let _freed_elsewhere = fs::File::open(path).map(Descriptor::new);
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

    fn page_cache_id(&self, path: &Path) -> Option<String> {
        let (boot_and_device, created_ns) = self.origin(path)?;
        let mount = mount_serial(fs::metadata(path).ok()?.dev()).unwrap_or_default();
        Some(format!("{boot_and_device}/{mount}/{created_ns}"))
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        let stat = rustix::fs::statvfs(path)?;
        Ok(Space {
            total_bytes: stat.f_blocks * stat.f_frsize,
            free_bytes: stat.f_bavail * stat.f_frsize,
        })
    }
}

/// A number that changes whenever the ext4 or XFS file system on `device` is unmounted and mounted
/// again: the inode number of its directory in sysfs. A mount's own id would also change with each
/// new container, whose page cache is the same.
fn mount_serial(device: u64) -> Option<u64> {
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let target = fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?;
    let name = target.file_name()?;
    let directories = ["/sys/fs/ext4", "/sys/fs/xfs"].map(|kind| Path::new(kind).join(name));
    directories.iter().find_map(|directory| fs::metadata(directory).ok()).map(|it| it.ino())
}

pub(super) struct SystemFile(pub Arc<FileHandle>);

impl SystemFile {
    fn open(
        path: &Path,
        is_writable: bool,
        open: impl Fn() -> io::Result<fs::File>,
    ) -> io::Result<Arc<dyn File>> {
        let file = DESCRIPTORS.with_room(open)?;
        Ok(Arc::new(SystemFile(FileHandle::new(&DESCRIPTORS, file, path, is_writable)?)))
    }

    fn write_all(
        &self,
        file: &fs::File,
        mut parts: &mut [IoSlice<'_>],
        mut position: u64,
    ) -> io::Result<()> {
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let write = || slow_writes::run(|| rustix::io::pwritev(file, parts, position));
            let written = rustix::io::retry_on_intr(write)?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut parts, written);
            position += written as u64;
        }
        self.0.size_bytes.fetch_max(position, Ordering::Release);
        Ok(())
    }

    /// If the file could not be opened again, the mapping that it already has is used.
    fn map_with(
        &self,
        descriptor: io::Result<Arc<Descriptor>>,
        range: Range<u64>,
    ) -> io::Result<Bytes> {
        let mut size_bytes = self.size_bytes();
        if let Ok(descriptor) = &descriptor {
            // A page past the real end of the file would look like an unreadable page.
            size_bytes = size_bytes.min(rustix::fs::fstat(&***descriptor)?.st_size as u64);
        }
        if range.start > range.end || range.end > size_bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mapping = self.0.mapping(descriptor, range.end)?;
        Ok(Bytes::from_owner(Mapped { mapping, range: range.start as usize..range.end as usize }))
    }
}

impl File for SystemFile {
    fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        let file = self.0.descriptor()?;
        let written = self.write_all(&file, parts, position);
        self.0.writes.fetch_add(1, Ordering::Release);
        written
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let error = match self.0.descriptor_for_one_read() {
            Ok(file) => return file.read_exact_at(buffer, position),
            Err(error) => error,
        };
        let mapped = self.map_with(Err(error), position..position + buffer.len() as u64)?;
        buffer.copy_from_slice(&mapped);
        check_mapped(&mapped)
    }

    fn map(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.map_with(self.0.descriptor(), range)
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
        self.0.size_bytes.load(Ordering::Acquire)
    }

    fn sync(&self) -> io::Result<()> {
        block_in_place(|| self.0.sync())
    }

    fn set_sync_hook(&self, hook: SyncHook) {
        self.0.sync_hook.get_or_init(|| hook);
    }

    fn assume_synced(&self) {
        self.0.assume_synced();
    }

    #[expect(unsafe_code, reason = "rustix lacks this call")]
    fn write_behind(&self, range: Range<u64>) {
        let Ok(file) = self.0.descriptor() else { return };
        let (start, length) = (range.start as i64, (range.end - range.start) as i64);
        let flags = libc::SYNC_FILE_RANGE_WRITE;
        // SAFETY: the descriptor is open, and no memory is passed.
        unsafe { libc::sync_file_range(file.as_raw_fd(), start, length, flags) };
    }

    fn descriptor(&self) -> Option<Arc<Descriptor>> {
        self.0.descriptor().ok()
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
            let start = self.mapping.as_ptr().add(self.range.start);
            std::slice::from_raw_parts(start, self.range.len())
        }
    }
}
