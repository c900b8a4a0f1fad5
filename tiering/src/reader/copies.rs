//! Copies of fragments on this node's disk, which serve reads in place of the store.
//!
//! A copy is a cache: its checksums are verified at each read, and the store serves whatever it
//! can't. Each partition has a directory, and each fragment a file with the object's exact bytes.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_host::disk::{Disk, File, FileRange};
use esker_manifest::{Entry, ObjectName};
use esker_types::{Offset, PartitionId, Term};
use futures::{Stream, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Reader;
use super::verify::check_fragment;
use crate::Error;
use crate::error::Result;
use crate::fragment::Footer;

/// A leader copies a fragment before it commits it, and a node that restarts may not have applied
/// that commit yet. So a copy is kept this long for a root to name it.
const COMMIT_WAIT: Duration = Duration::from_secs(60);

pub struct LocalCopies {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    files: Mutex<BTreeMap<PartitionId, BTreeMap<ObjectName, CopyState>>>,
}

struct CopyState {
    /// 0 while the file is incomplete or damaged.
    size_bytes: u64,
    /// Set until the fragment has been seen in a root.
    kept_until: Option<Instant>,
}

impl CopyState {
    fn new(size_bytes: u64) -> CopyState {
        CopyState { size_bytes, kept_until: Some(Instant::now() + COMMIT_WAIT) }
    }
}

impl LocalCopies {
    /// Finds the copies that `directory` has. Whatever can't be read is left out.
    pub fn open(disk: Arc<dyn Disk>, directory: PathBuf) -> LocalCopies {
        let copies = LocalCopies { disk, directory, files: Mutex::default() };
        let list =
            |directory: PathBuf| copies.disk.list(&directory).unwrap_or_default().into_iter();
        for id in list(copies.directory.clone()).filter_map(|name| PartitionId::parse(&name)) {
            let names = list(copies.directory_of(id)).filter_map(|name| parse_file_name(&name));
            let found = names.map(|name| {
                let file = copies.disk.open(&copies.path(id, name));
                let size_bytes = file.map_or(0, |file| file.size_bytes());
                (name, CopyState::new(size_bytes))
            });
            copies.files.lock().insert(id, found.collect());
        }
        copies
    }

    pub fn has(&self, id: PartitionId, entry: &Entry) -> bool {
        let files = self.files.lock();
        let state = files.get(&id).and_then(|files| files.get(&entry.name));
        state.is_some_and(|state| state.size_bytes == LocalCopies::file_bytes(entry))
    }

    pub fn has_any(&self, id: PartitionId) -> bool {
        self.files.lock().get(&id).is_some_and(|files| !files.is_empty())
    }

    pub fn size_bytes(&self, id: PartitionId) -> u64 {
        self.files.lock().get(&id).map_or(0, |files| files.values().map(|it| it.size_bytes).sum())
    }

    /// The size of the fragment's whole object.
    pub fn file_bytes(entry: &Entry) -> u64 {
        Footer::range(entry).end
    }

    /// After a purge, no whole copy waits for a root to name it: it may hold purged records.
    pub fn end_commit_waits(&self, id: PartitionId) {
        let mut files = self.files.lock();
        let copies = files.get_mut(&id).into_iter().flat_map(BTreeMap::values_mut);
        copies.filter(|state| state.size_bytes > 0).for_each(|state| state.kept_until = None);
    }

    /// The copies that are neither `wanted` nor waiting for their commit. That wait ends here for
    /// those that are `committed`, and for all whole copies if the disk is full. Both lists are in
    /// order of offset.
    pub fn surplus(
        &self,
        id: PartitionId,
        committed: &[Entry],
        wanted: &[Entry],
        is_disk_full: bool,
    ) -> Vec<ObjectName> {
        let lists = |entries: &[Entry], name: &ObjectName| {
            let found = entries.binary_search_by_key(&name.base_offset, Entry::base_offset);
            found.is_ok_and(|index| entries[index].name == *name)
        };
        let mut files = self.files.lock();
        let surplus = files.get_mut(&id).into_iter().flatten().filter_map(|(name, state)| {
            let ends_wait = is_disk_full && state.size_bytes > 0 || lists(committed, name);
            state.kept_until.take_if(|until| *until <= Instant::now() || ends_wait);
            (state.kept_until.is_none() && !lists(wanted, name)).then_some(*name)
        });
        surplus.collect()
    }

    pub async fn remove(&self, id: PartitionId, name: ObjectName) -> io::Result<()> {
        let path = self.path(id, name);
        match self.run(move |disk| disk.remove(&path)).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.files.lock().get_mut(&id).and_then(|files| files.remove(&name)),
        };
        Ok(())
    }

    /// Removes the copies of the partitions that this node no longer holds.
    pub async fn remove_partitions(&self, is_held: impl Fn(PartitionId) -> bool) -> io::Result<()> {
        let surplus = Vec::from_iter(self.files.lock().keys().copied().filter(|id| !is_held(*id)));
        for id in surplus {
            let directory = self.directory_of(id);
            match self.run(move |disk| disk.remove_directory(&directory)).await {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.files.lock().remove(&id),
            };
        }
        Ok(())
    }

    /// Bytes that are not verified yet.
    pub async fn read(
        &self,
        id: PartitionId,
        name: ObjectName,
        range: Range<u64>,
    ) -> io::Result<Bytes> {
        let path = self.path(id, name);
        self.run(move |disk| FileRange { file: disk.open(&path)?, range }.read()).await
    }

    /// Stops using a copy that could not be read. It is then copied again.
    pub(super) fn mark_damaged(&self, id: PartitionId, name: ObjectName) {
        self.set_size(id, name, 0);
    }

    fn set_size(&self, id: PartitionId, name: ObjectName, size_bytes: u64) {
        if let Some(state) = self.files.lock().get_mut(&id).and_then(|files| files.get_mut(&name)) {
            state.size_bytes = size_bytes;
        }
    }

    async fn create(&self, id: PartitionId, name: ObjectName) -> io::Result<Arc<dyn File>> {
        self.remove(id, name).await?;
        let state = CopyState::new(0);
        self.files.lock().entry(id).or_default().insert(name, state);
        let (directory, path) = (self.directory_of(id), self.path(id, name));
        self.run(move |disk| disk.create_directory(&directory).and_then(|()| disk.create(&path)))
            .await
    }

    async fn sync(&self, id: PartitionId, file: Arc<dyn File>) -> io::Result<()> {
        let directory = self.directory_of(id);
        self.run(move |disk| {
            file.sync()?;
            // Each of these directories may have been made for this file.
            directory.ancestors().take(3).try_for_each(|it| disk.sync_directory(it))
        })
        .await
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Disk) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let disk = self.disk.clone();
        esker_host::spawn_blocking(move || work(&*disk)).await?
    }

    fn directory_of(&self, id: PartitionId) -> PathBuf {
        self.directory.join(id.to_string())
    }

    fn path(&self, id: PartitionId, name: ObjectName) -> PathBuf {
        let ObjectName { base_offset, generation, term, id: object_id, .. } = name;
        let file_name =
            format!("{:020}-{generation}-{term}-{object_id:016x}.fragment", base_offset.0);
        self.directory_of(id).join(file_name)
    }
}

fn parse_file_name(name: &str) -> Option<ObjectName> {
    let mut fields = name.strip_suffix(".fragment")?.split('-');
    Some(ObjectName {
        level: 0,
        base_offset: Offset(fields.next()?.parse().ok()?),
        generation: fields.next()?.parse().ok()?,
        term: Term(fields.next()?.parse().ok()?),
        id: u64::from_str_radix(fields.next()?, 16).ok()?,
    })
}

impl Reader {
    /// `None` if this node keeps no copies.
    pub fn copies(&self) -> Option<&LocalCopies> {
        self.0.copies.as_ref()
    }

    /// Bytes of a fragment's object in the store, which are not verified yet.
    pub async fn read_object(
        &self,
        id: PartitionId,
        entry: &Entry,
        range: Range<u64>,
    ) -> Result<Bytes> {
        self.objects(id).fetch_range(entry, range).await
    }

    /// Writes the fragment whose bytes are `parts` to the disk. It is used once it is verified.
    pub async fn store_copy(
        &self,
        id: PartitionId,
        entry: Entry,
        parts: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        let Some(copies) = self.copies() else { return Ok(()) };
        let disk_error = |error| Error::Unavailable(format!("a copy can't be written: {error}"));
        // A damaged copy is replaced only once its source has answered.
        let mut parts = std::pin::pin!(parts);
        let mut next = parts.try_next().await?;
        let file = copies.create(id, entry.name).await.map_err(disk_error)?;
        while let Some(part) = next {
            let file = file.clone();
            let write =
                move |_: &dyn Disk| file.write_at(&mut [IoSlice::new(&part)], file.size_bytes());
            copies.run(write).await.map_err(disk_error)?;
            next = parts.try_next().await?;
        }
        let size_bytes = file.size_bytes();
        copies.sync(id, file).await.map_err(disk_error)?;
        check_fragment(self.objects(id).reading_copy(), entry, Offset(0)).await?;
        copies.set_size(id, entry.name, size_bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use esker_host::disk::MemoryDisk;
    use esker_types::TopicId;

    use super::*;

    #[tokio::test]
    async fn a_full_disk_keeps_no_whole_copy_for_its_commit() {
        let copies = LocalCopies::open(Arc::new(MemoryDisk::default()), "/copies".into());
        let id = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };
        let [whole, incomplete] = [1, 2].map(|id| ObjectName { id, ..ObjectName::default() });
        for name in [whole, incomplete] {
            copies.create(id, name).await.unwrap();
        }
        copies.set_size(id, whole, 100);
        assert_eq!(copies.surplus(id, &[], &[], false), []);
        assert_eq!(copies.surplus(id, &[], &[], true), [whole]);
    }
}
