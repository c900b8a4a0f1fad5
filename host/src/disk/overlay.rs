//! A view of a disk that keeps all changes in memory. Opening a log repairs what a crash has left, and
//! this lets that be done to files that must stay as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Descriptor, Disk, File, Space};

const PAGE_BYTES: u64 = 4096;

pub struct OverlayDisk {
    base: Arc<dyn Disk>,
    names: Mutex<Names>,
}

#[derive(Default)]
struct Names {
    /// The files that have been made or opened, and not removed since.
    files: BTreeMap<PathBuf, Arc<Mutex<Changes>>>,
    directories: BTreeSet<PathBuf>,
    /// The base's files and directories at or under these paths are hidden.
    removed: BTreeSet<PathBuf>,
}

#[derive(Default)]
struct Changes {
    size_bytes: u64,
    /// The pages that differ from the base's, by their first byte's position.
    pages: BTreeMap<u64, Vec<u8>>,
}

struct OverlayFile {
    base: Option<Arc<dyn File>>,
    changes: Arc<Mutex<Changes>>,
}

impl Names {
    fn hides(&self, path: &Path) -> bool {
        path.ancestors().any(|it| self.removed.contains(it))
    }

    fn remove(&mut self, path: &Path) {
        self.files.retain(|it, _| !it.starts_with(path));
        self.directories.retain(|it| !it.starts_with(path));
        self.removed.insert(path.to_owned());
    }
}

impl OverlayDisk {
    pub fn new(base: Arc<dyn Disk>) -> OverlayDisk {
        OverlayDisk { base, names: Mutex::default() }
    }
}

impl Disk for OverlayDisk {
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        if self.open(path).is_ok() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let names = &mut *self.names.lock();
        names.removed.insert(path.to_owned());
        let changes = names.files.entry(path.to_owned()).or_default().clone();
        Ok(Arc::new(OverlayFile { base: None, changes }))
    }

    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let names = &mut *self.names.lock();
        if names.hides(path) {
            let changes = names.files.get(path).ok_or(io::ErrorKind::NotFound)?.clone();
            return Ok(Arc::new(OverlayFile { base: None, changes }));
        }
        let base = self.base.open_read_only(path)?;
        let unchanged = Changes { size_bytes: base.size_bytes(), ..Changes::default() };
        let changes = names.files.entry(path.to_owned()).or_insert(Arc::new(unchanged.into()));
        Ok(Arc::new(OverlayFile { base: Some(base), changes: changes.clone() }))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.open(path)?;
        let names = &mut *self.names.lock();
        names.files.remove(path);
        names.removed.insert(path.to_owned());
        Ok(())
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        self.names.lock().directories.extend(path.ancestors().map(Path::to_owned));
        Ok(())
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.names.lock().remove(path);
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let names = self.names.lock();
        let in_base = match names.hides(directory) {
            true => Err(io::ErrorKind::NotFound.into()),
            false => self.base.list(directory),
        };
        let mut listed = match in_base {
            Err(_) if names.directories.contains(directory) => Vec::new(),
            listed => listed?,
        };
        listed.retain(|name| !names.removed.contains(&directory.join(name)));
        let from = directory.to_owned()..;
        let is_inside = |path: &&PathBuf| path.starts_with(directory);
        let files = names.files.range(from.clone()).map(|(path, _)| path).take_while(is_inside);
        let own = files.chain(names.directories.range(from).take_while(is_inside));
        let children = own.filter(|path| path.parent() == Some(directory));
        listed
            .extend(children.filter_map(|it| Some(it.file_name()?.to_string_lossy().into_owned())));
        Ok(BTreeSet::from_iter(listed).into_iter().collect())
    }

    fn sync_directory(&self, _path: &Path) -> io::Result<()> {
        Ok(())
    }

    fn space(&self, path: &Path) -> io::Result<Space> {
        self.base.space(path)
    }

    fn origin(&self, _path: &Path) -> Option<(String, u64)> {
        None
    }
}

impl OverlayFile {
    /// Whatever lies past the base's end reads as zeros.
    fn read_base(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let left_bytes =
            self.base.as_ref().map_or(0, |it| it.size_bytes().saturating_sub(position));
        let (inside, beyond) = buffer.split_at_mut(left_bytes.min(buffer.len() as u64) as usize);
        beyond.fill(0);
        self.base.iter().filter(|_| left_bytes > 0).try_for_each(|it| it.read_at(inside, position))
    }
}

/// The positions of the pages that `range` touches.
fn pages_of(range: &Range<u64>) -> Range<u64> {
    range.start - range.start % PAGE_BYTES..range.end
}

/// The part of `range` that lies in the page at `page`, as indexes into the page and into the range.
fn overlap(page: u64, range: &Range<u64>) -> (Range<usize>, Range<usize>) {
    let (start, end) = (page.max(range.start), (page + PAGE_BYTES).min(range.end));
    let counted_from = |origin| (start - origin) as usize..(end - origin) as usize;
    (counted_from(page), counted_from(range.start))
}

impl File for OverlayFile {
    fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        let bytes = Vec::from_iter(parts.iter().flat_map(|part| part.iter().copied()));
        let (range, changes) = (position..position + bytes.len() as u64, &mut *self.changes.lock());
        for page in pages_of(&range).step_by(PAGE_BYTES as usize) {
            let (in_page, in_bytes) = overlap(page, &range);
            if let Some(content) = changes.pages.get_mut(&page) {
                content[in_page].copy_from_slice(&bytes[in_bytes]);
                continue;
            }
            let mut content = vec![0; PAGE_BYTES as usize];
            self.read_base(&mut content, page)?;
            // A journal mostly writes again what its files have already.
            if content[in_page.clone()] != bytes[in_bytes.clone()] {
                content[in_page].copy_from_slice(&bytes[in_bytes]);
                changes.pages.insert(page, content);
            }
        }
        changes.size_bytes = changes.size_bytes.max(range.end);
        Ok(())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let (range, changes) = (position..position + buffer.len() as u64, self.changes.lock());
        if range.end > changes.size_bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.read_base(buffer, position)?;
        for (&page, content) in changes.pages.range(pages_of(&range)) {
            let (in_page, in_buffer) = overlap(page, &range);
            buffer[in_buffer].copy_from_slice(&content[in_page]);
        }
        Ok(())
    }

    fn map(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.start > range.end || range.end > self.size_bytes() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let is_unchanged = self.changes.lock().pages.range(pages_of(&range)).next().is_none();
        match self.base.as_ref().filter(|base| is_unchanged && range.end <= base.size_bytes()) {
            Some(base) => base.map(range),
            None => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                self.read_at(&mut bytes, range.start).map(|()| bytes.into())
            }
        }
    }

    fn size_bytes(&self) -> u64 {
        self.changes.lock().size_bytes
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn write_behind(&self, _range: Range<u64>) {}

    fn descriptor(&self) -> Option<Arc<Descriptor>> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;
    use crate::disk::MemoryDisk;

    fn content(disk: &dyn Disk, path: &Path) -> Bytes {
        let file = disk.open(path).unwrap();
        file.map(0..file.size_bytes()).unwrap()
    }

    #[test]
    fn it_shows_every_change_and_passes_none_on() {
        let (directory, path) = (Path::new("/d"), Path::new("/d/old"));
        for seed in 0..50 {
            let (random, base) = (Random::seeded(seed), Arc::new(MemoryDisk::default()));
            let original = vec![1; (random.u64() % 10_000) as usize];
            base.create_directory(directory).unwrap();
            base.create(path).unwrap().write_at(&mut [IoSlice::new(&original)], 0).unwrap();
            let (overlay, mut expected) = (OverlayDisk::new(base.clone()), original.clone());
            for _ in 0..8 {
                let position = (random.u64() % 12_000) as usize;
                let bytes = vec![(random.u64() % 3) as u8; 1 + (random.u64() % 9000) as usize];
                let file = overlay.open(path).unwrap();
                file.write_at(&mut [IoSlice::new(&bytes)], position as u64).unwrap();
                expected.resize(expected.len().max(position + bytes.len()), 0);
                expected[position..][..bytes.len()].copy_from_slice(&bytes);
                assert_eq!(content(&overlay, path), expected, "seed {seed}");
            }
            assert!(overlay.create(path).is_err());
            overlay.remove(path).unwrap();
            overlay.create(&directory.join("new")).unwrap();
            assert_eq!(overlay.list(directory).unwrap(), ["new"]);
            overlay.create(path).unwrap();
            assert_eq!(content(&overlay, path), "");
            assert_eq!(base.list(directory).unwrap(), ["old"]);
            assert_eq!(content(&*base, path), original);
        }
    }
}
