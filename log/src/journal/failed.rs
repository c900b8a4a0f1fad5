//! Files whose sync has failed.
//!
//! After a failed sync, Linux keeps the pages in its cache and marks them clean. They can be read,
//! but no later sync writes them. Writing the same bytes again makes them dirty, so the next sync
//! either stores them or fails too. The replica then keeps every entry that it had acknowledged,
//! and needs no peer. If the kernel has dropped such a page meanwhile, the file is found damaged.

use std::io::{self, IoSlice};
use std::path::Path;

use esker_host::disk::lacks_descriptors;

use super::{Journal, Tracked};

const PIECE_BYTES: u64 = 1 << 20;

impl Journal {
    /// Writes all of a file that has failed a sync again, and syncs it. Returns whether that worked.
    /// No open log may hold the file.
    pub(crate) fn rewrite_failed(&self, path: &Path) -> io::Result<bool> {
        let tracked = Tracked::new(self.disk.open(path)?, path.to_owned());
        let size_bytes = tracked.file.size_bytes();
        let written = (0..size_bytes).step_by(PIECE_BYTES as usize).try_for_each(|position| {
            let mut piece = vec![0; PIECE_BYTES.min(size_bytes - position) as usize];
            tracked.file.read_at(&mut piece, position)?;
            tracked.file.write_at(&mut [IoSlice::new(&piece)], position)
        });
        match written.and_then(|()| tracked.sync_in_place(&*self.disk)) {
            Ok(()) => Ok(self.failed.lock().remove(path)),
            Err(error) if lacks_descriptors(&error) => Err(error),
            Err(error) => {
                tracing::warn!(%error, "can't write {} again after a failed sync", path.display());
                Ok(false)
            }
        }
    }
}
