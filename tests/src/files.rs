//! What a running server has on its disk.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// A copy of the data directory of a node that is stopped or paused.
pub struct Snapshot {
    original: PathBuf,
    copy: TempDir,
}

impl Snapshot {
    pub fn take(directory: &Path) -> Snapshot {
        let copy = TempDir::new().unwrap();
        copy_files(directory, copy.path());
        Snapshot { original: directory.to_owned(), copy }
    }

    /// Replaces the directory, as a restore from a backup does.
    pub fn put_back_as_copy(&self) {
        fs::remove_dir_all(&self.original).unwrap();
        copy_files(self.copy.path(), &self.original);
    }

    /// Overwrites the files, so that nothing but their content shows the rollback.
    pub fn put_back_in_place(&self) {
        for (name, _) in files_under(&self.original) {
            if !self.copy.path().join(&name).exists() {
                fs::remove_file(self.original.join(name)).unwrap();
            }
        }
        copy_files(self.copy.path(), &self.original);
    }
}

fn copy_files(from: &Path, to: &Path) {
    for (name, _) in files_under(from) {
        let target = to.join(&name);
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::copy(from.join(name), target).unwrap();
    }
}

/// The relative path and size of every file, in order. A file that is deleted during the listing is
/// left out.
pub fn files_under(root: &Path) -> Vec<(String, u64)> {
    let (mut files, mut directories) = (Vec::new(), vec![root.to_owned()]);
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else { continue };
            if metadata.is_dir() {
                directories.push(path);
            } else {
                files
                    .push((path.strip_prefix(root).unwrap().display().to_string(), metadata.len()));
            }
        }
    }
    files.sort();
    files
}

/// The largest file under `root` whose name has this extension.
pub fn largest_file(root: &Path, extension: &str) -> PathBuf {
    let files = files_under(root).into_iter().filter(|(name, _)| name.ends_with(extension));
    root.join(files.max_by_key(|(_, size_bytes)| *size_bytes).expect("there is such a file").0)
}

/// Inverts one bit in the middle of a file, in place.
pub fn flip_bit(path: &Path) {
    let (bytes, file) = (fs::read(path).unwrap(), fs::File::options().write(true).open(path));
    let middle = bytes.len() / 2;
    file.unwrap().write_all_at(&[bytes[middle] ^ 1], middle as u64).unwrap();
}
