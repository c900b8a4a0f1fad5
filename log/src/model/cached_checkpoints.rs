//! Starting from a cached checkpoint.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::Random;
use esker_host::disk::MemoryDisk;
use esker_segment::batch::Builder;
use esker_segment::{Damage, Entry, Payload};
use esker_types::{Offset, Term};

use super::{open, read, resume, sync, vote};
use crate::{Checkpoint, Log};

const BATCH_BYTES: u64 = 50_000;

/// Each batch has one record. Nine fit in a segment.
fn append(log: &mut Log, count: usize) {
    let mut batch = Builder::new();
    batch.push(0, None, Some(&vec![1; BATCH_BYTES as usize]), &[]);
    let entry = Entry { term: Term(0), payload: Payload::Batch(batch.finish()) };
    log.append(&vec![entry; count], 10 * BATCH_BYTES).unwrap();
}

fn save(log: &mut Log) -> Checkpoint {
    let checkpoint =
        Checkpoint { applied: log.end(), state: "sum".into(), ..Checkpoint::default() };
    assert!(log.save_cached_checkpoint(checkpoint.clone()).unwrap() > 0);
    checkpoint
}

/// Of its 40 batches, only the first is synced.
fn cached_log() -> (Arc<MemoryDisk>, Log, Checkpoint) {
    let disk = Arc::<MemoryDisk>::default();
    let mut log = open(&disk, 0).unwrap();
    vote(&mut log, 1).unwrap();
    append(&mut log, 1);
    sync(&mut log).unwrap();
    append(&mut log, 39);
    let checkpoint = save(&mut log);
    (disk, log, checkpoint)
}

#[test]
fn a_start_after_a_kill_reads_and_syncs_nothing_that_the_cached_checkpoint_covers() {
    let (disk, mut log, checkpoint) = cached_log();
    append(&mut log, 1);
    let disk = Arc::new(disk.after_kill());
    let (mut resumed, found) = resume(&disk, 1).unwrap();
    assert_eq!((resumed.end(), found), (log.end(), Some(checkpoint)));
    assert!(disk.read_bytes() < 6 * BATCH_BYTES, "{}", disk.read_bytes());
    resumed.sync_state(Result::unwrap);
    assert!(resumed.journal.is_idle());
    assert_eq!((resumed.durable_index(), resumed.checkpoint().applied.index), (1, 0));

    let read_all = |log: &Log| read(log, Offset(0)..Offset(41), u64::MAX, true).unwrap();
    assert!(read_all(&resumed) == read_all(&log));
    sync(&mut resumed).unwrap();
    assert_eq!(resumed.durable_index(), 41);
}

#[test]
fn a_skipped_entry_that_is_not_whole_is_never_served_or_counted_as_durable() {
    // The second batch of a sealed segment, and of the active one.
    for (segment, index) in [(2, 19), (4, 37)] {
        let (disk, log, _) = cached_log();
        let disk = Arc::new(disk.after_kill());
        // As if its write-back had failed, and the kernel had dropped the page and the error.
        disk.flip_bit(&log.segments[segment].tracked.path, 8 * (BATCH_BYTES + 9000));
        let (mut log, found) = resume(&disk, 1).unwrap();
        assert!(found.is_some());
        let error = read(&log, Offset(index)..Offset(40), u64::MAX, true).unwrap_err();
        assert!(Damage::within(&error).is_some(), "{error}");
        for _ in 0..2 {
            sync(&mut log).unwrap_err();
        }
        assert_eq!(log.durable_index(), 1);

        save(&mut log);
        log.close();
        let (mut log, found) = Log::resume(log.journal.clone(), Path::new("log")).unwrap();
        assert_eq!((log.end().offset, found), (Offset(index), None));
        sync(&mut log).unwrap();
    }
}

#[test]
fn a_cached_checkpoint_counts_once_and_only_in_the_page_cache_that_it_was_written_to() {
    let is_resumed = |disk: MemoryDisk| resume(&Arc::new(disk), 1).unwrap().1.is_some();
    let (disk, mut log, _) = cached_log();
    assert!(is_resumed(disk.after_kill()));
    assert!(!is_resumed(disk.snapshot()));
    for seed in 0..8 {
        assert!(!is_resumed(disk.after_power_cut(&Random::seeded(seed))));
    }

    let [resumed, opened] = [(); 2].map(|()| Arc::new(disk.after_kill()));
    drop((resume(&resumed, 1).unwrap(), open(&opened, 1).unwrap()));
    assert!(!is_resumed(resumed.after_kill()) && !is_resumed(opened.after_kill()));

    disk.fail_syncs(1);
    sync(&mut log).unwrap_err();
    assert!(!is_resumed(disk.after_kill()));
}

#[test]
fn a_cached_checkpoint_repeats_no_chunk_that_the_state_file_has() {
    let disk = Arc::<MemoryDisk>::default();
    let mut log = open(&disk, 0).unwrap();
    vote(&mut log, 1).unwrap();
    let [first, second, cached] = [0..50, 1..51, 2..52].map(|numbers: Range<u8>| {
        append(&mut log, 1);
        sync(&mut log).unwrap();
        let chunks = numbers.map(|number| Bytes::from(vec![number; 1000])).collect();
        Checkpoint { applied: log.end(), chunks, ..Checkpoint::default() }
    });
    let found = || resume(&Arc::new(disk.after_kill()), 1).unwrap().1.unwrap();
    log.save_checkpoint(first).unwrap();
    let size_bytes = log.save_cached_checkpoint(cached.clone()).unwrap();
    assert!(size_bytes < 4000, "{size_bytes} bytes for two new chunks");
    assert!(found() == cached);

    // This one was still waiting for its entries' sync.
    log.save_checkpoint(second.clone()).unwrap();
    assert!(found() == cached);
    // A new file gives the chunks other numbers.
    log.state.rewrite(&log.journal, &log.directory).unwrap();
    assert!(found() == second);
}
