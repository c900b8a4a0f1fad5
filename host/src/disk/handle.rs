//! A file that stays open while its descriptor comes and goes.
//!
//! Closing a file and opening its path again would be unsafe in two ways:
//!
//! - Linux reports a failed write-back once to each open file description that existed at the time.
//!   A description that is opened later misses the error if another one has reported it. If the
//!   inode leaves the cache meanwhile, the error is lost altogether.
//! - The path may name another file by then, even one with the same inode number.
//!
//! So a handle maps its whole file before it closes the descriptor. A shared mapping keeps the
//! description and the inode alive, and does not count against the limit on descriptors. `msync` on
//! the mapping is `fdatasync` on that description, with the same errors. Closing a descriptor
//! therefore needs no sync, however much is unsynced. The invariants:
//!
//! 1. While there is no descriptor, `mapping` covers all that the handle has written.
//! 2. Every sync asks a description that has been open since before the previous sync ended, or
//!    since the handle was made. That is `unchecked` if it is set, and else the descriptor.
//! 3. A new descriptor is kept only if it has the same device and inode number. The mapping keeps
//!    any other file from getting that number.
//!
//! A file that has no descriptor and has been removed, replaced or renamed can still be read and
//! synced through its mapping. Only writing to it fails.

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{fs, io};

use parking_lot::Mutex;

use super::descriptors::DescriptorCache;
use super::mapping::Pages;

/// A mapping reaches past the end of a growing file, so that it is seldom made again. That costs
/// address space only.
const MAPPING_BYTES_MIN: u64 = 256 << 20;

pub(super) struct FileHandle {
    cache: &'static DescriptorCache,
    identity: Arc<Identity>,
    is_writable: bool,
    /// A writer raises it before it lets go of the descriptor.
    pub size_bytes: AtomicU64,
    was_used: AtomicBool,
    state: Mutex<State>,
}

#[derive(Clone, Default)]
struct State {
    descriptor: Option<Arc<Descriptor>>,
    mapping: Option<Arc<Mapping>>,
    /// Keeps an earlier description, which may have an error to report that the descriptor lacks.
    unchecked: Option<Arc<Mapping>>,
}

impl FileHandle {
    /// `file` must have been opened at `path`.
    pub fn new(
        cache: &'static DescriptorCache,
        file: fs::File,
        path: &Path,
        is_writable: bool,
    ) -> io::Result<Arc<FileHandle>> {
        let metadata = file.metadata()?;
        let identity =
            Identity { path: path.into(), device: metadata.dev(), inode: metadata.ino() };
        let descriptor = Some(Arc::new(Descriptor::new(file)));
        let handle = Arc::new(FileHandle {
            cache,
            identity: Arc::new(identity),
            is_writable,
            size_bytes: AtomicU64::new(metadata.len()),
            was_used: AtomicBool::new(true),
            state: Mutex::new(State { descriptor, ..State::default() }),
        });
        cache.admit(&handle);
        Ok(handle)
    }

    /// Opens the file again if need be. The descriptor stays open while the result is held.
    pub fn descriptor(self: &Arc<Self>) -> io::Result<Arc<Descriptor>> {
        self.was_used.store(true, Ordering::Relaxed);
        let mut state = self.state.lock();
        if let Some(descriptor) = &state.descriptor {
            return Ok(descriptor.clone());
        }
        let file = self.cache.with_room(|| self.identity.open(self.is_writable))?;
        let descriptor = Arc::new(Descriptor::new(file));
        state.descriptor = Some(descriptor.clone());
        drop(state);
        self.cache.admit(self);
        Ok(descriptor)
    }

    /// A mapping that reaches `end`. `descriptor` is needed only if a new one has to be made.
    pub fn mapping(
        &self,
        descriptor: io::Result<Arc<Descriptor>>,
        end: u64,
    ) -> io::Result<Arc<Mapping>> {
        self.mapping_in(&mut self.state.lock(), descriptor, end)
    }

    fn mapping_in(
        &self,
        state: &mut State,
        descriptor: io::Result<Arc<Descriptor>>,
        end: u64,
    ) -> io::Result<Arc<Mapping>> {
        if let Some(mapping) = state.mapping.as_ref().filter(|it| it.can_serve(end)) {
            return Ok(mapping.clone());
        }
        let descriptor = descriptor?;
        let pages = Pages::map(&descriptor, (end * 2).max(MAPPING_BYTES_MIN) as usize)?;
        let mapping = Arc::new(Mapping { pages: Some(pages), identity: self.identity.clone() });
        state.mapping = Some(mapping.clone());
        Ok(mapping)
    }

    /// Never needs a new descriptor.
    pub fn sync(&self) -> io::Result<()> {
        self.was_used.store(true, Ordering::Relaxed);
        let State { descriptor, mapping, unchecked } = self.state.lock().clone();
        let Some(descriptor) = descriptor else {
            let mapping = mapping.expect("a file without a descriptor is mapped");
            mapping.sync()?;
            return unchecked
                .filter(|it| !Arc::ptr_eq(it, &mapping))
                .map_or(Ok(()), |it| it.sync());
        };
        descriptor.sync_data()?;
        if let Some(unchecked) = unchecked {
            unchecked.sync()?;
            // `descriptor` is still held, so it can't have been closed since the check.
            self.state.lock().unchecked = None;
        }
        Ok(())
    }

    /// Whether the file has been used since the last call.
    pub fn take_was_used(&self) -> bool {
        self.was_used.swap(false, Ordering::Relaxed)
    }

    /// Closes the descriptor, unless it is in use or the file can't be mapped. Returns whether it did.
    pub fn close_descriptor(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        // Unlike reading the count, `get_mut` also makes the last writer's `size_bytes` visible.
        if state.descriptor.as_mut().and_then(Arc::get_mut).is_none() {
            return false;
        }
        let descriptor = state.descriptor.clone().expect("it was just seen");
        let size_bytes = self.size_bytes.load(Ordering::Acquire);
        let Ok(mapping) = self.mapping_in(&mut state, Ok(descriptor), size_bytes) else {
            return false;
        };
        state.unchecked.get_or_insert(mapping);
        state.descriptor = None;
        self.cache.release();
        true
    }
}

impl Drop for FileHandle {
    fn drop(&mut self) {
        if self.state.get_mut().descriptor.is_some() {
            self.cache.release();
        }
    }
}

/// Which file a handle has open, and where it was found.
struct Identity {
    path: PathBuf,
    device: u64,
    inode: u64,
}

impl Identity {
    fn matches(&self, metadata: &fs::Metadata) -> bool {
        (metadata.dev(), metadata.ino()) == (self.device, self.inode)
    }

    /// The error is never `NotFound`, which callers take to mean that there was nothing to do.
    fn open(&self, is_writable: bool) -> io::Result<fs::File> {
        match fs::File::options().read(true).write(is_writable).open(&self.path) {
            Ok(file) if self.matches(&file.metadata()?) => Ok(file),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Err(io::Error::other(format!(
                "{} was removed or replaced while it was in use",
                self.path.display()
            ))),
        }
    }
}

/// An open descriptor of a file.
pub struct Descriptor(Option<fs::File>);

impl Descriptor {
    pub(super) fn new(file: fs::File) -> Descriptor {
        Descriptor(Some(file))
    }
}

impl Deref for Descriptor {
    type Target = fs::File;

    fn deref(&self) -> &fs::File {
        self.0.as_ref().expect("it is there until it is dropped")
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.metadata().is_ok_and(|it| it.nlink() == 0) {
            drop_elsewhere(self.0.take());
        }
    }
}

/// Mapped pages, which keep their file open without a descriptor.
pub(super) struct Mapping {
    pages: Option<Pages>,
    identity: Arc<Identity>,
}

impl Deref for Mapping {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        self.pages.as_ref().expect("they are there until they are dropped")
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !fs::metadata(&self.identity.path).is_ok_and(|it| self.identity.matches(&it)) {
            drop_elsewhere(self.pages.take());
        }
    }
}

/// Dropping the last descriptor or mapping of a removed file blocks while the file's blocks are
/// freed. On a busy disk that is mounted with `discard`, that takes seconds, so it is done on a
/// thread for blocking work.
fn drop_elsewhere(reference: impl Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn_blocking(|| drop(reference));
    }
}
