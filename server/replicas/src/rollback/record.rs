//! What a node saves in order to tell, at its next start, whether its disk is the same one.

use std::io;
use std::path::Path;
use std::sync::Arc;

use esker_cluster::AlternatingFiles;
use esker_host::disk::Disk;
use esker_replication::{Progress, Transport};
use esker_types::envelope::Format;
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { magic: *b"ESPR", version: 1 };

/// Which file a path names, and in which boot of the machine. See [`Disk::origin`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub mount: String,
    pub created_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskProgress {
    /// The origin of the `identity` file, as of when the disk was last known not to be behind.
    pub origin: Option<Origin>,
    pub progress: Progress,
}

#[derive(Clone)]
pub struct RecordFiles {
    files: AlternatingFiles,
    pub saved: DiskProgress,
    /// Only one file could be read, so a newer record may be lost.
    may_lack_newer: bool,
}

impl RecordFiles {
    pub fn open(disk: Arc<dyn Disk>, directory: &Path) -> io::Result<RecordFiles> {
        let (files, mut copies) = AlternatingFiles::open(disk, directory, "progress", FORMAT)?;
        let may_lack_newer = copies.len() == 1;
        Ok(RecordFiles { files, saved: copies.pop().unwrap_or_default(), may_lack_newer })
    }

    /// Gives the transport the progress to go on from.
    pub fn resume(&self, transport: &Transport, is_rolled_back: bool) {
        let mut progress = self.resumed_progress();
        progress.is_rolled_back |= is_rolled_back;
        transport.resume_progress(progress);
        // Peers may hear only of a counter that is durable. A power cut can make the unreadable file
        // whole again, with an older record.
        transport.progress_saved(&self.saved.progress);
    }

    /// Damage to the newer file is not a rollback, so the counter allows for that file's.
    fn resumed_progress(&self) -> Progress {
        let counter = self.saved.progress.counter.saturating_add(self.may_lack_newer.into());
        Progress { counter, ..self.saved.progress.clone() }
    }

    /// Returns once `record` is durable.
    pub fn save(&mut self, record: DiskProgress) -> io::Result<()> {
        self.files.save(&record)?;
        self.saved = record;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use esker_host::disk::MemoryDisk;
    use esker_types::NodeId;

    use super::*;

    fn record(counter: u64) -> DiskProgress {
        let peers = [(NodeId(2), (7, 9))].into();
        DiskProgress {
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
        disk.flip_bit(&directory.join("progress.0"), 100);
        let damaged = RecordFiles::open(disk, directory).unwrap();
        assert_eq!(damaged.resumed_progress(), record(5).progress);
        assert_eq!(damaged.saved, record(4), "only this may be told to peers");
    }
}
