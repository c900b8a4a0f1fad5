//! Mapped files that survive a sector that can't be read.
//!
//! The kernel reports such a sector with SIGBUS, in whichever thread touches its page. The handler
//! here records the page and puts zeros in its place, so that the thread can go on. Whoever has
//! read mapped bytes must therefore call [`check_mapped`] before relying on them, unless they are
//! sent with a checksum that their receiver verifies.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{fs, io, mem, ptr};

use memmap2::{MmapOptions, MmapRaw};
use rustix::io::Errno;

/// Every mapping, by its first address. The signal handler takes this lock. That can't deadlock,
/// because no thread touches a mapped page while it holds the lock.
static MAPPINGS: Mutex<BTreeMap<usize, Registration>> = Mutex::new(BTreeMap::new());
/// Until the first page is lost, a check takes no lock.
static HAS_LOST_PAGES: AtomicBool = AtomicBool::new(false);

struct Registration {
    end: usize,
    /// The addresses from the first lost page to the last.
    lost: Option<Range<usize>>,
}

fn mappings() -> MutexGuard<'static, BTreeMap<usize, Registration>> {
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails with an I/O error if some of `bytes` are zeros that stand in for an unreadable page.
/// Bytes that are not mapped always pass.
pub fn check_mapped(bytes: &[u8]) -> io::Result<()> {
    let start = bytes.as_ptr().addr();
    if is_lost(start..start + bytes.len()) { Err(Errno::IO.into()) } else { Ok(()) }
}

fn is_lost(addresses: Range<usize>) -> bool {
    if !HAS_LOST_PAGES.load(Ordering::SeqCst) {
        return false;
    }
    let mappings = mappings();
    let nearest = mappings.range(..=addresses.start).next_back();
    let lost = nearest.and_then(|(_, mapping)| mapping.lost.as_ref());
    lost.is_some_and(|lost| lost.start < addresses.end && addresses.start < lost.end)
}

/// A read-only mapping from the start of a file.
pub(super) struct Pages(MmapRaw);

impl Pages {
    pub fn map(file: &fs::File, size_bytes: usize) -> io::Result<Pages> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(install_handler);
        let pages = Pages(MmapOptions::new().len(size_bytes).map_raw_read_only(file)?);
        let Range { start, end } = pages.addresses();
        mappings().insert(start, Registration { end, lost: None });
        Ok(pages)
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    /// Whether the mapping reaches `end`, and still shows the file in all its pages.
    pub fn can_serve(&self, end: u64) -> bool {
        self.0.len() as u64 >= end && !is_lost(self.addresses())
    }

    /// Does what `fdatasync` does for the mapped range, on the open file description that was
    /// mapped. That description must allow writes, or nothing happens.
    pub fn sync(&self) -> io::Result<()> {
        self.0.flush()
    }

    fn addresses(&self) -> Range<usize> {
        let start = self.as_ptr().addr();
        start..start + self.0.len()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        mappings().remove(&self.addresses().start);
    }
}

#[expect(unsafe_code, reason = "only the C library installs signal handlers")]
fn install_handler() {
    let handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) = on_bus_error;
    // SAFETY: all zeros are a valid `sigaction`, and the handler has the signature that
    // `SA_SIGINFO` calls for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &raw const action, ptr::null_mut());
    }
}

#[expect(unsafe_code, reason = "a signal handler gets raw pointers")]
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid structure, which holds an address if the code is this one.
    let address = unsafe { ((*info).si_code == libc::BUS_ADRERR).then(|| (*info).si_addr()) };
    if !address.is_some_and(replace_page) {
        // SAFETY: both calls are allowed in a signal handler. They end the process.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

/// Replaces the page at `address` with zeros, if the page is in one of our mappings. Returns
/// whether it did.
#[expect(unsafe_code, reason = "it maps over a part of another mapping")]
fn replace_page(address: *mut c_void) -> bool {
    let page_bytes = rustix::param::page_size();
    let page = address.map_addr(|address| address - address % page_bytes);
    let (start, end) = (page.addr(), page.addr() + page_bytes);
    let mut mappings = mappings();
    let holder = mappings.range_mut(..=start).next_back().filter(|(_, it)| start < it.end);
    let Some((_, mapping)) = holder else { return false };
    // The loss is recorded first, because another thread may read the zeros at once.
    let earlier = mapping.lost.take().unwrap_or(start..end);
    mapping.lost = Some(earlier.start.min(start)..earlier.end.max(end));
    HAS_LOST_PAGES.store(true, Ordering::SeqCst);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the page belongs to a mapping of ours, which the faulting thread keeps alive. Nobody
    // could read its old content.
    unsafe { libc::mmap(page, page_bytes, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}

#[cfg(test)]
mod tests {
    use std::io::IoSlice;

    use super::*;
    use crate::disk::{Disk, SystemDisk};

    #[test]
    fn a_page_that_is_lost_after_it_was_mapped_is_reported_and_not_mapped_again() {
        let page_bytes = rustix::param::page_size();
        let path = std::env::temp_dir().join(format!("esker-mapping-{}", std::process::id()));
        let (file, content) = (SystemDisk.create(&path).unwrap(), vec![1; 2 * page_bytes]);
        file.write_at(&mut [IoSlice::new(&content)], 0).unwrap();
        let mapped = file.map(0..content.len() as u64).unwrap();

        // A page past the end of a file raises SIGBUS, as an unreadable one does.
        let cutter = fs::File::options().write(true).open(&path).unwrap();
        fs::remove_file(&path).unwrap();
        cutter.set_len(page_bytes as u64).unwrap();
        assert_eq!(mapped[page_bytes], 0);
        assert!(check_mapped(&mapped).is_err());
        assert!(check_mapped(&mapped[..page_bytes]).is_ok() && check_mapped(&content).is_ok());

        file.write_at(&mut [IoSlice::new(&content)], 0).unwrap();
        assert_eq!(file.map(0..content.len() as u64).unwrap(), content);
    }
}
