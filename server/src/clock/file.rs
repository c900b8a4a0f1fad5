//! The file `clock`, by which a node knows after a restart what time it was when it stopped.
//!
//! It has two slots of 512 bytes, which are written in turn, so that a power cut leaves one whole.
//! Each holds an `ESCK` envelope around a serial number and an [`Estimate`]. The higher serial counts.

use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;

use esker_host::disk::{Disk, File};
use esker_segment::envelope::Format;

use super::estimate::Estimate;

const FORMAT: Format = Format { magic: *b"ESCK", version: 1 };
const NAME: &str = "clock";
const SLOT_BYTES: usize = 512;

pub struct ClockFile {
    file: Arc<dyn File>,
    next_serial: u64,
}

impl ClockFile {
    /// Also returns the last estimate that was saved, if one can be read.
    pub fn open(disk: &dyn Disk, directory: &Path) -> io::Result<(ClockFile, Option<Estimate>)> {
        let path = directory.join(NAME);
        let file = match disk.open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let file = disk.create(&path)?;
                disk.sync_directory(directory)?;
                file
            }
            opened => opened?,
        };
        let read = |slot: usize| {
            let mut bytes = [0; SLOT_BYTES];
            file.read_at(&mut bytes, (slot * SLOT_BYTES) as u64).ok()?;
            Some(FORMAT.decode::<(u64, Estimate)>(&bytes).ok()?.0)
        };
        let last = (0..2).filter_map(read).max_by_key(|(serial, _)| *serial);
        let next_serial = last.map_or(0, |(serial, _)| serial.wrapping_add(1));
        Ok((ClockFile { file, next_serial }, last.map(|(_, estimate)| estimate)))
    }

    pub fn save(&mut self, estimate: Estimate) -> io::Result<()> {
        let mut bytes = FORMAT.encode(&(self.next_serial, estimate));
        bytes.resize(SLOT_BYTES, 0);
        let position = self.next_serial % 2 * SLOT_BYTES as u64;
        self.file.write_at(&mut [IoSlice::new(&bytes)], position)?;
        self.file.sync()?;
        self.next_serial = self.next_serial.wrapping_add(1);
        Ok(())
    }
}
