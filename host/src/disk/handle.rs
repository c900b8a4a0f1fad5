//! A file that stays usable while its descriptor and its mapping come and go.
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
//! therefore needs no sync, however much is unsynced.
//!
//! Mappings have a limit too. A handle gives up both only when a sync has covered all its writes, so
//! that no error can be left to report. It never syncs by itself, because the error would then be
//! hidden from other descriptions and from the next process. It asks its owner to, through a hook.
//!
//! The invariants:
//!
//! 1. While there is no descriptor, `mapping` covers all that the handle has written, or all of
//!    that is synced.
//! 2. Every sync asks a description that has been open since before the first write that no earlier
//!    sync has covered. That is `unchecked` if it is set, and else the descriptor.
//! 3. A new descriptor is kept only if it has the same [`Identity`].
//!
//! A file that has been removed, replaced or renamed keeps its mapping, and can still be read and
//! synced through it. Only writing to it fails. If it was closed by then, reading fails too.

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fs, io, thread};

use parking_lot::Mutex;

use super::SyncHook;
use super::descriptors::DescriptorCache;
use super::identity::Identity;
use super::mapping::Pages;
use super::mapping_cache::MappingCache;

/// A mapping reaches past the end of a growing file, so that it is seldom made again. That costs
/// address space only.
const MAPPING_BYTES_MIN: u64 = 256 << 20;

pub(super) struct FileHandle {
    cache: &'static DescriptorCache,
    identity: Arc<Identity>,
    is_writable: bool,
    /// A writer raises it before it lets go of the descriptor.
    pub size_bytes: AtomicU64,
    /// The writes that have ended, well or not. A writer raises it before it lets go of the
    /// descriptor. It starts at 1 in a writable file, for what an earlier process left unsynced.
    pub writes: AtomicU64,
    /// How many of those a sync has covered.
    synced_writes: AtomicU64,
    pub sync_hook: OnceLock<SyncHook>,
    was_used: AtomicBool,
    /// The same flag, for the queue of mappings.
    mapping_was_used: AtomicBool,
    state: Mutex<State>,
}

#[derive(Clone, Default)]
struct State {
    descriptor: Option<Arc<Descriptor>>,
    /// While it is set, the handle is in the queue of mappings.
    mapping: Option<Arc<Mapping>>,
    /// Keeps an earlier description, which may have an error to report that the descriptor lacks.
    unchecked: Option<Arc<Mapping>>,
}

impl State {
    fn mapping_to(&self, end: u64) -> Option<Arc<Mapping>> {
        self.mapping.as_ref().filter(|it| it.can_serve(end)).cloned()
    }

    /// Whether some write-back errors can be learned only through a mapping.
    fn relies_on_mappings(&self) -> bool {
        self.descriptor.is_none() || self.unchecked.is_some()
    }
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
        let descriptor = Some(Arc::new(Descriptor::new(file)));
        let handle = Arc::new(FileHandle {
            cache,
            identity: Arc::new(Identity::new(path, &metadata)),
            is_writable,
            size_bytes: AtomicU64::new(metadata.len()),
            writes: AtomicU64::new(u64::from(is_writable)),
            synced_writes: AtomicU64::new(0),
            sync_hook: OnceLock::new(),
            was_used: AtomicBool::new(true),
            mapping_was_used: AtomicBool::new(true),
            state: Mutex::new(State { descriptor, ..State::default() }),
        });
        cache.admit(&handle);
        Ok(handle)
    }

    /// Opens the file again if need be. The descriptor stays open while the result is held.
    pub fn descriptor(self: &Arc<Self>) -> io::Result<Arc<Descriptor>> {
        self.was_used.store(true, Ordering::Relaxed);
        self.mapping_was_used.store(true, Ordering::Relaxed);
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

    /// Like [`FileHandle::descriptor`], but does not count as a use, and a new descriptor closes when
    /// it is dropped. So a scan of all files, such as the scrub, keeps none of them open.
    pub fn descriptor_for_one_read(&self) -> io::Result<Arc<Descriptor>> {
        if let Some(descriptor) = &self.state.lock().descriptor {
            return Ok(descriptor.clone());
        }
        let file = self.cache.with_room(|| self.identity.open(false))?;
        Ok(Arc::new(Descriptor::new(file)))
    }

    /// A mapping that reaches `end`. `descriptor` is needed only if a new one has to be made.
    pub fn mapping(
        self: &Arc<Self>,
        descriptor: io::Result<Arc<Descriptor>>,
        end: u64,
    ) -> io::Result<Arc<Mapping>> {
        let mut state = self.state.lock();
        if let Some(mapping) = state.mapping_to(end) {
            return Ok(mapping);
        }
        let descriptor = descriptor?;
        let mapping = self.add_mapping(&mut state, &descriptor, end)?;
        drop(state);
        self.cache.mappings.make_room();
        Ok(mapping)
    }

    fn add_mapping(
        self: &Arc<Self>,
        state: &mut State,
        descriptor: &Descriptor,
        end: u64,
    ) -> io::Result<Arc<Mapping>> {
        let pages = Some(Pages::map(descriptor, (end * 2).max(MAPPING_BYTES_MIN) as usize)?);
        let cache = &self.cache.mappings;
        cache.admit(self, state.mapping.is_some());
        let mapping = Arc::new(Mapping { pages, identity: self.identity.clone(), cache });
        state.mapping = Some(mapping.clone());
        Ok(mapping)
    }

    /// Never needs a new descriptor.
    pub fn sync(&self) -> io::Result<()> {
        self.was_used.store(true, Ordering::Relaxed);
        let writes = self.writes.load(Ordering::Acquire);
        let State { descriptor, mapping, unchecked } = self.state.lock().clone();
        if let Some(descriptor) = descriptor {
            descriptor.sync_data()?;
            if let Some(unchecked) = unchecked {
                unchecked.sync()?;
                // `descriptor` is still held, so it can't have been closed since the check.
                self.state.lock().unchecked = None;
            }
        } else if let Some(mapping) = mapping {
            mapping.sync()?;
            if let Some(unchecked) = unchecked.filter(|it| !Arc::ptr_eq(it, &mapping)) {
                unchecked.sync()?;
            }
        } else {
            assert!(self.synced_writes.load(Ordering::Acquire) >= writes, "it closed unsynced");
        }
        self.synced_writes.fetch_max(writes, Ordering::AcqRel);
        Ok(())
    }

    pub fn assume_synced(&self) {
        self.synced_writes.fetch_max(self.writes.load(Ordering::Acquire), Ordering::AcqRel);
    }

    fn is_synced(&self) -> bool {
        self.synced_writes.load(Ordering::Acquire) >= self.writes.load(Ordering::Acquire)
    }

    /// Whether the file has been used since the last call.
    pub fn take_was_used(&self) -> bool {
        self.was_used.swap(false, Ordering::Relaxed)
    }

    pub fn take_mapping_was_used(&self) -> bool {
        self.mapping_was_used.swap(false, Ordering::Relaxed)
    }

    /// Closes the descriptor, unless it is in use or the file can't be mapped. Returns whether it did.
    pub fn close_descriptor(self: &Arc<Self>) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        // Unlike reading the count, `get_mut` also makes the last writer's counters visible.
        if state.descriptor.as_mut().and_then(Arc::get_mut).is_none() {
            return false;
        }
        // A file that can do without a mapping must not push out one that would need a sync.
        let stays_unmapped = state.mapping.is_none()
            && self.cache.mappings.is_nearly_full()
            && self.is_synced()
            && self.identity.can_be_found_again();
        if !stays_unmapped {
            let descriptor = state.descriptor.clone().expect("it was just seen");
            let end = self.size_bytes.load(Ordering::Acquire);
            let mapping = match state.mapping_to(end) {
                Some(mapping) => Ok(mapping),
                None => self.add_mapping(&mut state, &descriptor, end),
            };
            let Ok(mapping) = mapping else { return false };
            state.unchecked.get_or_insert(mapping);
        }
        state.descriptor = None;
        self.cache.release();
        true
    }

    /// Gives up the mappings, unless the file can't do without them. Returns whether it did. It may
    /// wait for a sync.
    pub fn unmap(&self) -> bool {
        let relies_on_mappings = self.state.lock().relies_on_mappings();
        if relies_on_mappings {
            if let Some(sync) = self.sync_hook.get().filter(|_| !self.is_synced()) {
                sync();
            }
            thread::sleep(self.identity.time_until_unique());
        }
        let mut state = self.state.lock();
        // A write that is under way uses the descriptor, which will report its errors.
        let may_lose_error = state.relies_on_mappings() && !self.is_synced();
        if may_lose_error || (state.descriptor.is_none() && !self.identity.can_be_found_again()) {
            return false;
        }
        let mappings = [state.mapping.take(), state.unchecked.take()];
        drop(state);
        drop(mappings);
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
    cache: &'static MappingCache,
}

impl Deref for Mapping {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        self.pages.as_ref().expect("they are there until they are dropped")
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let pages = self.pages.take();
        if self.identity.is_at_its_path() {
            drop(pages);
        } else {
            drop_elsewhere(pages);
        }
        self.cache.release();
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
