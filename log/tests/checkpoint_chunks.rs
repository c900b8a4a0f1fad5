//! A checkpoint's chunks are written once, and come back whole or not at all.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::MemoryDisk;
use esker_host::{Clock, Random};
use esker_log::{Checkpoint, Journal, Log};

const CHUNK_BYTES: u64 = 1000;
/// More than a record takes beside its chunks.
const RECORD_BYTES: u64 = 250;

struct Fixed;

impl Clock for Fixed {
    fn now_ms(&self) -> i64 {
        99
    }
}

struct Fixture {
    disk: Arc<MemoryDisk>,
    journal: Arc<Journal>,
    log: Log,
}

impl Fixture {
    fn open(disk: MemoryDisk) -> Fixture {
        let (disk, root) = (Arc::new(disk), Path::new("/data"));
        // Each start draws other numbers than the last, as a real one does.
        let random = Random::seeded(disk.files().iter().map(|(_, size_bytes)| size_bytes).sum());
        let journal = Journal::open(disk.clone(), Arc::new(Fixed), random, root).unwrap();
        let log = Log::open(journal.clone(), Path::new("log")).unwrap();
        Fixture { disk, journal, log }
    }

    /// The newest state file, and its size.
    fn state_file(&self) -> Option<(PathBuf, u64)> {
        let files = self.disk.files().into_iter();
        files.filter(|(path, _)| path.extension() == Some("state".as_ref())).max()
    }

    /// Returns how many bytes that has written.
    fn save(&mut self, checkpoint: &Checkpoint) -> u64 {
        let before = self.state_file();
        self.log.save_checkpoint(checkpoint.clone()).unwrap();
        let (path, size_bytes) = self.state_file().unwrap();
        size_bytes - before.filter(|(old, _)| *old == path).map_or(0, |(_, old_bytes)| old_bytes)
    }

    fn sync(&self) {
        self.log.sync_state(Result::unwrap);
        while !self.journal.is_idle() {
            self.journal.run_pending();
        }
    }
}

fn checkpoint(numbers: impl IntoIterator<Item = u16>) -> Checkpoint {
    let chunk = |number: u16| Bytes::from(number.to_be_bytes().repeat(CHUNK_BYTES as usize / 2));
    let chunks = numbers.into_iter().map(chunk).collect();
    Checkpoint { state: "rest".into(), chunks, ..Checkpoint::default() }
}

#[test]
fn a_checkpoint_writes_only_its_new_chunks() {
    let mut fixture = Fixture::open(MemoryDisk::default());
    for count in 1..=200 {
        let written_bytes = fixture.save(&checkpoint(0..count));
        assert!(written_bytes < CHUNK_BYTES + RECORD_BYTES, "{written_bytes} for {count} chunks");
    }
    fixture.sync();
    let mut fixture = Fixture::open(fixture.disk.after_kill());
    assert_eq!(fixture.log.checkpoint(), &checkpoint(0..200));
    assert!(fixture.save(&checkpoint(10..200)) < RECORD_BYTES);
}

#[test]
fn chunks_that_are_dropped_or_replaced_leave_the_disk() {
    let mut fixture = Fixture::open(MemoryDisk::default());
    for first in 0..300 {
        let saved = match first % 50 {
            20 => checkpoint([]),
            30 => checkpoint([first, 9000, first + 2]),
            _ => checkpoint(first..first + 5),
        };
        fixture.save(&saved);
        fixture.sync();
        assert!(fixture.state_file().unwrap().1 < 80 << 10);
        if first % 10 == 0 {
            fixture = Fixture::open(fixture.disk.after_kill());
        }
        assert_eq!(fixture.log.checkpoint(), &saved);
    }
}

#[test]
fn no_checkpoint_is_read_without_one_of_its_chunks() {
    let mut fixture = Fixture::open(MemoryDisk::default());
    let first_bytes = fixture.save(&checkpoint(0..1));
    fixture.save(&checkpoint(0..2));
    fixture.save(&checkpoint(0..3));
    fixture.save(&checkpoint(1..3));
    let (disk, (path, _)) = (fixture.disk.after_kill(), fixture.state_file().unwrap());
    disk.flip_bit(&path, 8 * (first_bytes + CHUNK_BYTES / 2));

    let mut fixture = Fixture::open(disk);
    assert_eq!(fixture.log.checkpoint(), &checkpoint(0..1));
    fixture.save(&checkpoint(0..4));
    assert_eq!(Fixture::open(fixture.disk.after_kill()).log.checkpoint(), &checkpoint(0..4));
}
