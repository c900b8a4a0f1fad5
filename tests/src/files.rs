//! What a running server has on its disk.

use std::fs;
use std::path::Path;

/// The relative path and size of every file, in order. One that vanishes meanwhile is left out.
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
