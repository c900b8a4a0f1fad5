//! A small value that is saved again and again, in such a way that a power cut leaves a whole copy.
//!
//! The files `NAME.0` and `NAME.1` are overwritten in turn. Each starts with an envelope around a
//! serial number and the value. Of the copies that are whole, the one with the higher serial counts.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_host::disk::Disk;
use esker_types::envelope::{Format, FormatError};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Far more than any of the values takes.
const FILE_BYTES_MAX: u64 = 1 << 20;

#[derive(Clone)]
pub struct AlternatingFiles {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    name: &'static str,
    format: Format,
    /// The serial of the newest whole copy.
    serial: u64,
}

impl AlternatingFiles {
    /// Also returns the whole copies, oldest first, of which the last is durable. A copy in a newer
    /// format is an error.
    pub fn open<T: DeserializeOwned + Serialize>(
        disk: Arc<dyn Disk>,
        directory: &Path,
        name: &'static str,
        format: Format,
    ) -> io::Result<(AlternatingFiles, Vec<T>)> {
        let directory = directory.to_owned();
        let mut files = AlternatingFiles { disk, directory, name, format, serial: 0 };
        let mut copies: Vec<_> = [files.read(0)?, files.read(1)?].into_iter().flatten().collect();
        copies.sort_by_key(|(serial, _)| *serial);
        // The last process may have been killed before it synced this copy, or its sync may have
        // failed. The copy is then only in the page cache, until it is written again.
        if let Some((serial, value)) = copies.last() {
            files.write(*serial, value)?;
        }
        Ok((files, copies.into_iter().map(|(_, value)| value).collect()))
    }

    /// Returns once `value` is durable.
    pub fn save(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.write(self.serial.wrapping_add(1), value)
    }

    fn write(&mut self, serial: u64, value: &impl Serialize) -> io::Result<()> {
        let path = self.path(serial);
        let file = match self.disk.open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.disk.create(&path)?,
            opened => opened?,
        };
        if file.size_bytes() == 0 {
            self.disk.sync_directory(&self.directory)?;
        }
        file.write_at(&mut [IoSlice::new(&self.format.encode(&(serial, value)))], 0)?;
        file.sync()?;
        self.serial = serial;
        Ok(())
    }

    fn path(&self, serial: u64) -> PathBuf {
        self.directory.join(format!("{}.{}", self.name, serial % 2))
    }

    /// Gives `None` for a file that is missing, torn or unreadable.
    fn read<T: DeserializeOwned>(&self, serial: u64) -> io::Result<Option<(u64, T)>> {
        let path = self.path(serial);
        let file = match self.disk.open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut bytes = vec![0; file.size_bytes().min(FILE_BYTES_MAX) as usize];
        if file.read_at(&mut bytes, 0).is_err() {
            return Ok(None);
        }
        match self.format.decode(&bytes) {
            Err(error @ FormatError::Newer { .. }) => Err(error.at(&path)),
            decoded => Ok(decoded.ok().map(|(stored, _)| stored)),
        }
    }
}

#[cfg(test)]
mod tests {
    use esker_host::Random;
    use esker_host::disk::MemoryDisk;

    use super::*;

    #[test]
    fn the_newest_whole_copy_counts_and_a_newer_format_is_refused() {
        let disk = Arc::new(MemoryDisk::default());
        let open = |version| {
            let format = Format { magic: *b"TEST", version };
            AlternatingFiles::open::<u8>(disk.clone(), Path::new("/data"), "value", format)
        };
        let (mut files, copies) = open(2).unwrap();
        assert!(copies.is_empty());
        (1..=3_u8).for_each(|value| files.save(&value).unwrap());
        assert_eq!(open(2).unwrap().1, [2, 3]);
        disk.flip_bit(Path::new("/data/value.1"), 100);
        assert_eq!(open(2).unwrap().1, [2]);
        assert!(open(1).is_err());
    }

    #[test]
    fn a_copy_that_failed_to_sync_is_durable_once_it_has_been_read() {
        let open = |disk: Arc<MemoryDisk>| {
            let format = Format { magic: *b"TEST", version: 1 };
            AlternatingFiles::open::<u8>(disk, Path::new("/data"), "value", format).unwrap()
        };
        let disk = Arc::new(MemoryDisk::default());
        let mut files = open(disk.clone()).0;
        (1..=2_u8).for_each(|value| files.save(&value).unwrap());
        disk.fail_syncs(1);
        assert!(files.save(&3_u8).is_err());
        let disk = Arc::new(disk.after_kill());
        assert_eq!(open(disk.clone()).1, [2, 3]);

        for seed in 0..20 {
            let disk = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
            assert_eq!(open(disk).1, [2, 3]);
        }
    }
}
