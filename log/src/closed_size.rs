//! The size of a log that is not open.

use std::io;
use std::path::Path;

use crate::journal::Journal;

impl Journal {
    /// The size of the segment files of the log in `name`. It reads none of them, so it also counts the
    /// bytes that a truncation or a crash has left unused.
    pub fn segment_file_bytes(&self, name: &Path) -> io::Result<u64> {
        let directory = self.root.join(name);
        let mut size_bytes = 0;
        for file in self.disk.list(&directory)?.iter().filter(|file| file.ends_with(".segment")) {
            size_bytes += self.disk.open_read_only(&directory.join(file))?.size_bytes();
        }
        Ok(size_bytes)
    }
}
