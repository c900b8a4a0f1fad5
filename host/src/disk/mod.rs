//! Files. Every call blocks, and nothing is durable until it is synced.

mod descriptors;
mod eviction;
mod handle;
mod identity;
mod mapping;
mod mapping_cache;
mod memory;
mod overlay;
mod slow_writes;
mod system;
mod unreadable;

use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rustix::io::Errno;
use tokio::sync::Semaphore;

pub use handle::Descriptor;
pub use identity::is_gone;
pub use mapping::check_mapped;
pub use mapping_cache::mapping_budget;
pub use memory::MemoryDisk;
pub use overlay::OverlayDisk;
pub use system::SystemDisk;
pub use unreadable::{Readable, is_unreadable, overwrite};

const LOAD_PIECE_BYTES: usize = 256 << 10;
/// Permits to load a range into the page cache. Each load takes a thread.
static LOADS: Semaphore = Semaphore::const_new(16);

/// A file system.
pub trait Disk: Send + Sync + 'static {
    /// Makes a file that must not exist yet.
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    /// Opens a file that will not be written to, which a read-only file system allows too.
    fn open_read_only(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        self.open(path)
    }
    /// Whoever has the file open can still sync it, but a write may fail. Reads go on working if a
    /// [`File::descriptor`] is held during this call, and may otherwise fail with [`is_gone`].
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes a directory and any missing parents.
    fn create_directory(&self, path: &Path) -> io::Result<()>;
    /// Removes a directory and all that it holds.
    fn remove_directory(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory, sorted.
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    /// Makes the names in a directory durable.
    fn sync_directory(&self, path: &Path) -> io::Result<()>;
    fn space(&self, path: &Path) -> io::Result<Space>;
    /// Tells a file from a copy of it: the machine's boot and the device that the file is on, and
    /// when it was created, in nanoseconds. A copy has another time, and a volume that is put back
    /// from a snapshot mostly has another boot or device. `None` where the system does not say.
    fn origin(&self, path: &Path) -> Option<(String, u64)>;
    /// Names the page cache that holds a file's unsynced writes. It outlasts a process, and changes
    /// with a reboot, a remount or a copy of the file. `None` where the system does not say.
    fn page_cache_id(&self, _path: &Path) -> Option<String> {
        None
    }
}

/// Whether the process or the system had no descriptor left. Nothing was done, so it is safe to
/// retry.
pub fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// See [`File::set_sync_hook`].
pub type SyncHook = Box<dyn Fn() + Send + Sync>;

/// An open file. Esker never shrinks one, which is what makes it safe to map and to send from.
pub trait File: Send + Sync + 'static {
    /// Writes all of `parts`, end to end.
    fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()>;
    /// Fills `buffer` with a copy.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;
    /// Reads without a copy. While the result is held, nothing is written to `range` but the bytes
    /// that belong there. A file that something else has cut gives `UnexpectedEof`.
    ///
    /// An unreadable sector is either an error here, or zeros that [`check_mapped`] reports later.
    fn map(&self, range: Range<u64>) -> io::Result<Bytes>;
    /// Whether all of `range` can be read without waiting for the disk. It does not block.
    fn is_cached(&self, _range: Range<u64>) -> bool {
        true
    }
    fn size_bytes(&self) -> u64;
    fn sync(&self) -> io::Result<()>;
    /// Registers a function that syncs this file, and acts on a failure. It is called, on any thread,
    /// when the file should be closed but may have a write-back error to report. Without one, such
    /// a file keeps its mapping.
    fn set_sync_hook(&self, _hook: SyncHook) {}
    /// Says that the writes so far need not reach the disk, so the file may be closed without a
    /// sync. A later sync may then skip them, unless the file is written again first.
    fn assume_synced(&self) {}
    /// Starts writing `range` to the disk, so that a later sync has less to do. That sync reports
    /// any failure.
    fn write_behind(&self, range: Range<u64>);
    /// The descriptor for `sendfile`, which stays open while it is held. `None` if there is none to
    /// be had, and the bytes must be read instead.
    fn descriptor(&self) -> Option<Arc<Descriptor>>;
}

/// The room on a file system.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// A range of a file, on its way to a socket.
#[derive(Clone)]
pub struct FileRange {
    pub file: Arc<dyn File>,
    pub range: Range<u64>,
}

impl FileRange {
    /// Reads a copy, in which an unreadable sector is an error and never zeros.
    pub fn read(&self) -> io::Result<Bytes> {
        let mut bytes = vec![0; (self.range.end - self.range.start) as usize];
        self.file.read_at(&mut bytes, self.range.start)?;
        Ok(bytes.into())
    }

    /// Brings the range into the page cache, so that reading it does not block the caller's thread.
    /// Any failure is left for that read to meet and report.
    pub async fn load_if_cold(self) {
        if !self.file.is_cached(self.range.clone()) {
            let permit = LOADS.acquire().await;
            crate::spawn_blocking(move || (self.load(), permit).0).await.ok();
        }
    }

    /// Like [`FileRange::load_if_cold`], but blocks. It reads little more than the range, whereas a
    /// fault in a mapping reads the disk's whole read-ahead size, which can be megabytes.
    pub fn load_now_if_cold(&self) {
        if !self.file.is_cached(self.range.clone()) {
            self.load().ok();
        }
    }

    fn load(&self) -> io::Result<()> {
        let range_bytes = self.range.end.saturating_sub(self.range.start) as usize;
        let mut piece = vec![0; LOAD_PIECE_BYTES.min(range_bytes)];
        self.range.clone().step_by(LOAD_PIECE_BYTES).try_for_each(|start| {
            let size_bytes = LOAD_PIECE_BYTES.min((self.range.end - start) as usize);
            self.file.read_at(&mut piece[..size_bytes], start)
        })
    }
}
