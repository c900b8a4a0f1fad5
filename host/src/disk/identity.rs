//! Tells an open file from another one that has taken its name.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, fs, io};

/// A file's creation time comes from a clock that ticks at least this often, with a margin.
const CLOCK_TICK_MAX: Duration = Duration::from_millis(25);

/// Whether a file that was in use can't be reached any more, because its path now names another file
/// or none.
pub fn is_gone(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Gone>())
}

#[derive(Debug)]
struct Gone(PathBuf);

impl fmt::Display for Gone {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} was removed or replaced while it was in use", self.0.display())
    }
}

impl std::error::Error for Gone {}

/// Which file a handle has open, and where it was found.
pub(super) struct Identity {
    path: PathBuf,
    device: u64,
    inode: u64,
    /// Once a file is closed and removed, a new one can get its inode number, but not this time.
    created: Option<SystemTime>,
    opened: Instant,
}

impl Identity {
    pub fn new(path: &Path, metadata: &fs::Metadata) -> Identity {
        Identity {
            path: path.into(),
            device: metadata.dev(),
            inode: metadata.ino(),
            created: creation_time(metadata),
            opened: Instant::now(),
        }
    }

    pub fn is_at_its_path(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|it| self.matches(&it))
    }

    /// How long it is until any new file must have a later creation time than this one.
    pub fn time_until_unique(&self) -> Duration {
        CLOCK_TICK_MAX.saturating_sub(self.opened.elapsed())
    }

    /// Whether [`Identity::open`] would find the file, and take no other for it, if nothing kept it
    /// open.
    pub fn can_be_found_again(&self) -> bool {
        self.created.is_some() && self.time_until_unique().is_zero() && self.is_at_its_path()
    }

    /// The error is never `NotFound`, which callers take to mean that there was nothing to do.
    pub fn open(&self, is_writable: bool) -> io::Result<fs::File> {
        match fs::File::options().read(true).write(is_writable).open(&self.path) {
            Ok(file) if self.matches(&file.metadata()?) => Ok(file),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Err(io::Error::other(Gone(self.path.clone()))),
        }
    }

    fn matches(&self, metadata: &fs::Metadata) -> bool {
        (metadata.dev(), metadata.ino(), creation_time(metadata))
            == (self.device, self.inode, self.created)
    }
}

/// Some file systems that store no such time give zero.
fn creation_time(metadata: &fs::Metadata) -> Option<SystemTime> {
    metadata.created().ok().filter(|time| *time > SystemTime::UNIX_EPOCH)
}
