//! The log on a disk that fails a read or a sync.

use std::path::Path;
use std::sync::Arc;

use esker_host::Random;
use esker_host::disk::{Disk, MemoryDisk, mapping_budget};
use esker_segment::{Damage, Entry, Payload, Position};
use esker_types::{Offset, Term};

use super::{Model, open, read, sync, synced_log, vote};
use crate::watermark::Watermark;
use crate::{Checkpoint, DamagedLog, Log};

fn marker(size_bytes: usize) -> Entry {
    Entry { term: Term(1), payload: Payload::Marker(vec![7; size_bytes].into()) }
}

fn assert_damaged(opened: std::io::Result<Log>, reason: &str) {
    let error = opened.map(drop).unwrap_err();
    assert!(Damage::within(&error).is_some_and(|it| it.reason.contains(reason)), "{error}");
}

#[test]
fn an_unreadable_tail_is_not_cut_until_the_log_has_a_catch_up_target() {
    let disk = Arc::<MemoryDisk>::default();
    let (mut log, model) = synced_log(&disk);
    // These are too large for the journal, which would write them again.
    log.append(&[marker(600_000), marker(600_000)], u64::MAX).unwrap();
    sync(&mut log).unwrap();
    let (path, end) = (log.segments[0].tracked.path.clone(), log.active().end());
    // The durable watermark is not synced, so after a power cut it may know nothing of them.
    disk.remove(Path::new("/data/held/log")).unwrap();
    disk.make_unreadable(&path, end.byte - 1);

    let journal = log.journal.clone();
    assert_damaged(Log::open(journal.clone(), Path::new("log")), Damage::UNREADABLE);
    let mut damaged = DamagedLog::open(journal.clone(), Path::new("log")).unwrap();
    assert!(damaged.may_end_later() && !damaged.rely_on_watermark().unwrap());
    assert_damaged(Log::open(journal.clone(), Path::new("log")), Damage::UNREADABLE);

    damaged.rewrite(Term(3), Checkpoint::default(), Some(end.at.into())).unwrap();
    damaged.sync(Result::unwrap);
    journal.run_pending();
    damaged.clear().unwrap();
    let mut log = Log::open(journal, Path::new("log")).unwrap();
    assert_eq!(
        (log.end().index, log.catch_up_target()),
        (model.end.index + 1, Some(end.at.into()))
    );
    sync(&mut log).unwrap();
    assert_eq!(open(&disk, 1).unwrap().end(), log.end());
}

#[test]
fn an_unreadable_entry_is_a_suspect_until_it_is_repaired() {
    let disk = Arc::<MemoryDisk>::default();
    let (log, model): (Log, Model) = synced_log(&disk);
    let index = model.rows.iter().position(|row| !row.timestamps.is_empty()).unwrap() as u64;
    let byte = log.active().seek(|cursor| cursor.at.index > index).unwrap().byte;
    let read_all = || read(&log, Offset(0)..model.end.offset, u64::MAX, true);
    let whole = read_all().unwrap();
    disk.make_unreadable(&log.segments[0].tracked.path, byte + 30);

    assert!(Damage::within(&read_all().unwrap_err()).is_some());
    assert!(log.suspects().contains(&index));
    let mut span = log.span(index).unwrap();
    assert_eq!(span.check().unwrap_err().reason, Damage::UNREADABLE);
    let copy = model.rows[index as usize..].iter().map(|row| row.entry.clone());
    span.repair(&Vec::from_iter(copy)).unwrap();
    assert_eq!(read_all().unwrap(), whole);
}

#[test]
fn an_index_that_is_lost_while_it_is_not_mapped_is_reported_and_built_again() {
    let disk = Arc::<MemoryDisk>::default();
    let (mut log, model) = synced_log(&disk);
    log.roll().unwrap();
    log.append(&[marker(10)], u64::MAX).unwrap();
    log.roll().unwrap();
    let read_all = |log: &Log| read(log, Offset(0)..model.end.offset, u64::MAX, true);
    let whole = read_all(&log).unwrap();
    let unmap_first_index = |log: &mut Log| {
        let (disk, second) = (log.journal.disk.clone(), &mut log.segments[1].segment);
        for _ in 0..mapping_budget() / 8 {
            assert!(second.adopt_index(&disk, model.end.index + 1));
        }
    };
    unmap_first_index(&mut log);
    assert_eq!(read_all(&log).unwrap(), whole);

    disk.flip_bit(&log.segments[0].segment.index_path(), 8 * 20);
    unmap_first_index(&mut log);
    let error = read_all(&log).unwrap_err();
    assert!(Damage::within(&error).is_some_and(|it| it.reason.contains("index")), "{error}");
    assert_eq!(log.suspects(), [0]);
    log.verify_and_repair_segment(0).unwrap();
    assert_eq!(read_all(&log).unwrap(), whole);
}

#[test]
fn an_unreadable_journal_puts_every_log_in_doubt_and_loses_no_readable_record() {
    for seed in 0..8 {
        let disk = Arc::<MemoryDisk>::default();
        let mut first = open(&disk, 0).unwrap();
        let mut second = Log::open(first.journal.clone(), Path::new("second")).unwrap();
        for log in [&mut first, &mut second] {
            vote(log, 1).unwrap();
            sync(log).unwrap();
        }
        for (log, size_bytes) in [(&mut first, 10_000), (&mut second, 500)] {
            log.append(&[marker(size_bytes)], u64::MAX).unwrap();
            log.sync(Result::unwrap);
        }
        // The journal takes both, and the segments are not synced in place.
        assert!(first.journal.run_copies());
        let disk = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
        disk.make_unreadable(Path::new("/data/journal-0"), 5000);

        assert_damaged(open(&disk, 1), "may have been lost");
        let disk = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
        let journal = super::open_journal(&disk, 2).unwrap();
        assert_damaged(Log::open(journal.clone(), Path::new("second")), "may have been lost");
        let damaged = DamagedLog::open(journal.clone(), Path::new("second")).unwrap();
        assert!(damaged.rely_on_watermark().unwrap());
        assert_eq!(Log::open(journal, Path::new("second")).unwrap().end(), second.end());
    }
}

#[test]
fn a_failed_sync_costs_no_entry_unless_the_next_one_fails_too() {
    for failures in [1, 2] {
        let disk = Arc::<MemoryDisk>::default();
        let (mut log, _) = synced_log(&disk);
        log.append(&[marker(600_000)], u64::MAX).unwrap();
        disk.fail_syncs(failures);
        sync(&mut log).unwrap_err();
        let end: Position = log.end();
        let reopened = Log::open(log.journal.clone(), Path::new("log"));
        if failures == 2 {
            assert_damaged(reopened, "a sync of it has failed");
            continue;
        }
        assert_eq!(reopened.unwrap().end(), end);
        let disk = Arc::new(disk.after_power_cut(&Random::seeded(1)));
        assert_eq!(open(&disk, 1).unwrap().end(), end);
    }
}

#[test]
fn a_failed_sync_is_remembered_after_a_kill() {
    let disk = Arc::<MemoryDisk>::default();
    let (mut log, _) = synced_log(&disk);
    log.append(&[marker(600_000)], u64::MAX).unwrap();
    disk.fail_syncs(1);
    sync(&mut log).unwrap_err();
    let end: Position = log.end();

    // The next process finds the entry in the page cache, and may acknowledge it.
    let disk = Arc::new(disk.after_kill());
    let mut reopened = open(&disk, 1).unwrap();
    sync(&mut reopened).unwrap();
    assert_eq!(reopened.end(), end);
    let disk = Arc::new(disk.after_power_cut(&Random::seeded(1)));
    assert_eq!(open(&disk, 2).unwrap().end(), end);
}

#[test]
fn the_journal_keeps_its_copies_for_a_file_whose_sync_has_failed() {
    for (seed, erases) in (0..16).zip([false, true].into_iter().cycle()) {
        let disk = Arc::<MemoryDisk>::default();
        let mut log = open(&disk, 0).unwrap();
        let journal = log.journal.clone();
        let mut other = Log::open(journal.clone(), Path::new("other")).unwrap();
        for log in [&mut log, &mut other] {
            vote(log, 1).unwrap();
            sync(log).unwrap();
        }
        // Only the journal has the first entry. The failed sync of the second marks both clean.
        log.append(&[marker(500)], u64::MAX).unwrap();
        sync(&mut log).unwrap();
        let acknowledged = log.end().index;
        log.append(&[marker(600_000)], u64::MAX).unwrap();
        disk.fail_syncs(1);
        sync(&mut log).unwrap_err();

        // Either of these would overwrite the journal's copy.
        if erases {
            assert!(!journal.erase_copies().unwrap());
        }
        for _ in 0..if erases { 0 } else { 20 } {
            other.append(&[marker(500)], u64::MAX).unwrap();
            sync(&mut other).unwrap();
        }
        let after_cut = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
        assert!(open(&after_cut, 1).unwrap().end().index >= acknowledged, "seed {seed}");

        log.close();
        Log::open(journal.clone(), Path::new("log")).unwrap();
        let is_erased = |_| (journal.erase_copies().unwrap(), journal.run_pending()).0;
        assert!((0..2).any(is_erased), "the copies are kept after the file was written again");
    }
}

#[test]
fn a_sync_that_fails_before_a_file_is_closed_loses_nothing() {
    for (seed, is_killed) in (0..16).zip([false, true].into_iter().cycle()) {
        let mut disk = Arc::<MemoryDisk>::default();
        let (mut log, _) = synced_log(&disk);
        // Only the journal has this entry. The failed sync marks its pages clean.
        log.append(&[marker(500)], u64::MAX).unwrap();
        sync(&mut log).unwrap();
        let acknowledged = log.end();
        disk.fail_syncs(1);
        disk.call_sync_hook(&log.segments[0].tracked.path);

        assert!(!log.journal.erase_copies().unwrap());
        log.append(&[marker(10)], u64::MAX).unwrap();
        sync(&mut log).unwrap_err();
        if is_killed {
            disk = Arc::new(disk.after_kill());
            sync(&mut open(&disk, 1).unwrap()).unwrap();
        }
        let after_cut = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
        assert!(open(&after_cut, 2).unwrap().end().index >= acknowledged.index, "seed {seed}");
    }
}

#[test]
fn a_sync_that_fails_before_a_sealed_segment_is_closed_has_its_log_opened_again() {
    let disk = Arc::<MemoryDisk>::default();
    let (mut log, _) = synced_log(&disk);
    log.append(&[marker(500)], u64::MAX).unwrap();
    log.roll().unwrap();
    // The second sync finds the sealed segment durable, and no later one looks at it.
    (0..2).for_each(|_| sync(&mut log).unwrap());
    disk.fail_syncs(1);
    disk.call_sync_hook(&log.segments[0].tracked.path);

    let (journal, name) = (log.journal.clone(), Path::new("log"));
    assert_eq!(Vec::from_iter(journal.take_logs_to_reopen()), [name]);
    assert_eq!(journal.failed_in(&log.directory).unwrap().len(), 1);
    log.close();
    assert_eq!(Log::open(journal.clone(), name).unwrap().end(), log.end());
    assert!(journal.failed_in(&log.directory).unwrap().is_empty());
    assert!(journal.take_logs_to_reopen().is_empty());
}

#[test]
fn a_sync_that_fails_before_a_file_is_closed_fails_the_one_that_waits_for_the_journal() {
    let disk = Arc::<MemoryDisk>::default();
    let (mut log, _) = synced_log(&disk);
    log.append(&[marker(10)], u64::MAX).unwrap();
    log.sync(|result| assert!(result.is_err()));
    disk.fail_syncs(1);
    disk.call_sync_hook(&log.segments[0].tracked.path);
    assert!(log.journal.run_copies());
    sync(&mut log).unwrap_err();
}

#[test]
fn a_sync_that_fails_during_redo_is_not_forgotten_by_the_next_start() {
    for seed in 0..8 {
        let disk = Arc::<MemoryDisk>::default();
        let mut log = open(&disk, 0).unwrap();
        vote(&mut log, 1).unwrap();
        sync(&mut log).unwrap();
        log.append(&[marker(500)], u64::MAX).unwrap();
        sync(&mut log).unwrap();
        // This entry is only in the page cache, and the failure marks it clean.
        log.append(&[marker(600_000)], u64::MAX).unwrap();
        let disk = Arc::new(disk.after_kill());
        disk.fail_syncs(1);
        open(&disk, 1).map(drop).unwrap_err();

        let mut log = open(&disk, 2).unwrap();
        sync(&mut log).unwrap();
        let after_cut = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
        assert_eq!(open(&after_cut, 3).unwrap().end(), log.end(), "seed {seed}");
    }
}

#[test]
fn a_failed_sync_of_a_repair_fails_the_sync_of_the_entries_that_waited() {
    let disk = Arc::<MemoryDisk>::default();
    let (mut log, _) = synced_log(&disk);
    log.append(&[marker(600_000)], u64::MAX).unwrap();
    disk.fail_syncs(1);
    assert!(Damage::within(&log.sync_repaired(0).unwrap_err()).is_some());
    sync(&mut log).unwrap_err();
}

#[test]
fn the_journal_gives_back_a_page_that_was_dropped_after_a_failed_sync() {
    let disk = Arc::<MemoryDisk>::default();
    let (mut log, _) = synced_log(&disk);
    log.append(&[marker(500)], u64::MAX).unwrap();
    sync(&mut log).unwrap();
    let (path, acknowledged) = (log.segments[0].tracked.path.clone(), log.active().end());
    log.append(&[marker(600_000)], u64::MAX).unwrap();
    disk.fail_syncs(1);
    sync(&mut log).unwrap_err();
    disk.flip_bit(&path, 8 * (acknowledged.byte - 10));

    log.close();
    let reopened = Log::open(log.journal.clone(), Path::new("log")).unwrap();
    assert!(reopened.end().index >= acknowledged.at.index);
    // The closed log's failure is over, and must not hold the journal's copies again.
    sync(&mut log).unwrap_err();
    assert!(log.journal.erase_copies().unwrap());
}

#[test]
fn a_log_that_has_come_back_acknowledges_nothing_until_its_watermark_is_synced() {
    let disk = Arc::<MemoryDisk>::default();
    drop(synced_log(&disk));
    super::remove(&disk, true);
    let log = open(&disk, 1).unwrap();
    let mut watermark = log.watermark.lock();
    let (round, synced) = (watermark.round, Watermark { term: Term(9), ..Watermark::default() });
    disk.fail_syncs(2);
    watermark.raise(round, synced).unwrap_err();
    watermark.raise(round, synced).unwrap_err();
    watermark.raise(round, synced).unwrap();
    assert!(disk.is_synced(&watermark.path));
}
