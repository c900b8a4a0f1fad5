//! What a node saves in order to tell, at its next start, whether its disk is the same one.
//!
//! The files `progress.0` and `progress.1` are overwritten in turn. Each starts with an `ESPR`
//! envelope around a serial number and a [`Record`], and the whole one with the higher number counts.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_host::disk::Disk;
use esker_replication::Progress;
use esker_segment::envelope::{Format, FormatError};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { magic: *b"ESPR", version: 1 };
/// A record has about 20 bytes for each peer.
const FILE_BYTES_MAX: u64 = 1 << 20;

/// Which file a path names, and in which boot of the machine. See [`Disk::origin`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub mount: String,
    pub created_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// That of the `identity` file, as of when the disk was last known not to be behind.
    pub origin: Option<Origin>,
    pub progress: Progress,
}

#[derive(Clone)]
pub struct RecordFiles {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    serial: u64,
    pub saved: Record,
}

impl RecordFiles {
    pub fn open(disk: Arc<dyn Disk>, directory: &Path) -> io::Result<RecordFiles> {
        let directory = directory.to_owned();
        let mut files = RecordFiles { disk, directory, serial: 0, saved: Record::default() };
        let found: Vec<_> = [files.read(0)?, files.read(1)?].into_iter().flatten().collect();
        let has_one_only = found.len() == 1;
        if let Some((serial, record)) = found.into_iter().max_by_key(|(serial, _)| *serial) {
            files.serial = serial;
            files.saved = record;
        }
        // The unreadable file may have been the newer one, and damage to it is not a rollback.
        let counter = &mut files.saved.progress.counter;
        *counter = counter.saturating_add(has_one_only.into());
        Ok(files)
    }

    /// Returns once `record` is durable.
    pub fn save(&mut self, record: Record) -> io::Result<()> {
        let serial = self.serial.wrapping_add(1);
        let path = self.path(serial);
        let file = match self.disk.open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.disk.create(&path)?,
            opened => opened?,
        };
        if file.size_bytes() == 0 {
            self.disk.sync_directory(&self.directory)?;
        }
        file.write_at(&mut [IoSlice::new(&FORMAT.encode(&(serial, &record)))], 0)?;
        file.sync()?;
        self.serial = serial;
        self.saved = record;
        Ok(())
    }

    fn path(&self, serial: u64) -> PathBuf {
        self.directory.join(format!("progress.{}", serial % 2))
    }

    /// Gives `None` for a file that is missing, torn or unreadable.
    fn read(&self, serial: u64) -> io::Result<Option<(u64, Record)>> {
        let path = self.path(serial);
        let file = match self.disk.open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut bytes = vec![0; file.size_bytes().min(FILE_BYTES_MAX) as usize];
        if file.read_at(&mut bytes, 0).is_err() {
            return Ok(None);
        }
        match FORMAT.decode(&bytes) {
            Err(error @ FormatError::Newer { .. }) => Err(error.at(&path)),
            decoded => Ok(decoded.ok().map(|(stored, _)| stored)),
        }
    }
}

#[cfg(test)]
mod tests {
    use esker_host::disk::MemoryDisk;
    use esker_segment::NodeId;

    use super::*;

    fn record(counter: u64) -> Record {
        let peers = [(NodeId(2), (7, 9))].into();
        Record {
            origin: Some(Origin { mount: "m".into(), created_ns: 3 }),
            progress: Progress { counter, peers, is_rolled_back: true },
        }
    }

    /// Spelled out from `docs/formats.md`.
    #[test]
    fn golden_bytes() {
        let body = [
            &b"\x92\x01\x82\xa6origin\x82\xa5mount\xa1m\xaacreated_ns\x03"[..],
            b"\xa8progress\x83\xa7counter\x05\xa5peers\x81\x02\x92\x07\x09\xaeis_rolled_back\xc3",
        ];
        let stored = FORMAT.encode(&(1_u64, record(5)));
        assert_eq!(stored[..6], *b"ESPR\0\x01");
        assert_eq!(stored[10..stored.len() - 4], body.concat());
    }

    #[test]
    fn damage_to_the_newer_file_does_not_look_like_a_rollback() {
        let (disk, directory) = (Arc::new(MemoryDisk::default()), Path::new("/data"));
        let mut files = RecordFiles::open(disk.clone(), directory).unwrap();
        files.save(record(4)).unwrap();
        files.save(record(5)).unwrap();
        assert_eq!(RecordFiles::open(disk.clone(), directory).unwrap().saved, record(5));
        disk.flip_bit(&files.path(2), 100);
        assert_eq!(RecordFiles::open(disk, directory).unwrap().saved, record(5));
    }
}
