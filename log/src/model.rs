//! Tests the log against a model in a plain vector, with a crash at every write.

mod cached_checkpoints;
mod disk_faults;

use std::io;
use std::path::Path;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use esker_host::disk::{Disk, MemoryDisk};
use esker_host::{Clock, Random};
use esker_segment::batch::{self, Batches, Builder, Header};
use esker_segment::{Damage, Entry, Payload, Position};
use esker_types::{Offset, Term};

use crate::{Checkpoint, Journal, Log, Vote};

struct StoppedClock;

impl Clock for StoppedClock {
    fn now_ms(&self) -> i64 {
        0
    }
}

fn open_journal(disk: &Arc<MemoryDisk>, seed: u64) -> io::Result<Arc<Journal>> {
    Journal::open(disk.clone(), Arc::new(StoppedClock), Random::seeded(seed), Path::new("/data"))
}

fn open(disk: &Arc<MemoryDisk>, seed: u64) -> io::Result<Log> {
    Log::open(open_journal(disk, seed)?, Path::new("log"))
}

fn resume(disk: &Arc<MemoryDisk>, seed: u64) -> io::Result<(Log, Option<Checkpoint>)> {
    Log::resume(open_journal(disk, seed)?, Path::new("log"))
}

fn sync(log: &mut Log) -> io::Result<()> {
    let (sender, results) = mpsc::channel();
    let second = sender.clone();
    log.sync(move |result| drop(sender.send(result)));
    log.sync_state(move |result| drop(second.send(result)));
    log.journal.run_pending();
    results.recv().unwrap().and(results.recv().unwrap())
}

fn vote(log: &mut Log, term: u64) -> io::Result<()> {
    let (sender, result) = mpsc::channel();
    log.save_vote(Vote { term: Term(term), candidate: 1 })?;
    log.sync_state(move |result| drop(sender.send(result)));
    log.journal.run_pending();
    result.recv().unwrap()
}

#[derive(Clone, Debug, PartialEq)]
struct Row {
    entry: Entry,
    before: Position,
    timestamps: Vec<i64>,
}

/// What was written, and which of it a crash must keep.
#[derive(Default)]
struct Model {
    rows: Vec<Row>,
    end: Position,
    term: u64,
    durable: usize,
    /// Histories that were truncated since the last sync, which a crash may bring back.
    abandoned: Vec<Vec<Row>>,
    committed: usize,
    durable_vote: Option<Vote>,
    durable_applied: u64,
}

impl Model {
    fn position(&self, index: usize) -> Position {
        self.rows.get(index).map_or(self.end, |row| row.before)
    }

    /// Returns the entry as a producer sends it, and keeps it as the log stamps it.
    fn push(&mut self, random: &mut fastrand::Rng) -> Entry {
        let (before, term) = (self.end, Term(self.term));
        self.end = Position { index: before.index + 1, term, ..before };
        if term != before.term || random.u8(..5) == 0 {
            let payload = Payload::Marker(vec![random.u8(..); random.usize(..40)].into());
            self.rows.push(Row { entry: Entry { term, payload }, before, timestamps: vec![] });
            return self.rows.last().unwrap().entry.clone();
        }
        let timestamps: Vec<i64> =
            (0..random.usize(1..4)).map(|_| random.i64(..100).rem_euclid(100)).collect();
        let value =
            vec![random.u8(..); if random.u8(..40) == 0 { 50_000 } else { random.usize(..60) }];
        let mut builder = Builder::new();
        timestamps.iter().for_each(|&timestamp| builder.push(timestamp, None, Some(&value), &[]));
        let sent = builder.finish();
        let front = batch::stamp(before.offset, sent.len(), term.0 as i32);
        let stamped = Payload::Batch([&front, &sent[16..]].concat().into());
        self.end.offset = before.offset + timestamps.len() as i64;
        self.rows.push(Row { entry: Entry { term, payload: stamped }, before, timestamps });
        Entry { term, payload: Payload::Batch(sent) }
    }

    fn sync(&mut self, log: &mut Log) -> io::Result<()> {
        sync(log)?;
        (self.durable, self.durable_vote) = (self.rows.len(), log.vote());
        self.durable_applied = log.checkpoint().applied.index;
        self.abandoned.clear();
        Ok(())
    }

    /// A checkpoint whose state depends on every entry before `index`.
    fn cached_checkpoint(&self, log: &Log, index: usize) -> Checkpoint {
        let size_bytes: usize =
            self.rows[..index].iter().map(|row| row.entry.payload.bytes().len()).sum();
        let (base, applied) = (log.checkpoint().base, self.position(index));
        Checkpoint { base, applied, state: size_bytes.to_string().into(), chunks: Vec::new() }
    }

    fn step(&mut self, log: &mut Log, random: &mut fastrand::Rng) -> io::Result<()> {
        if self.rows.len().is_multiple_of(3) {
            // Its entries may be unsynced, and may even be truncated later.
            let index = self.committed.max(self.rows.len() - self.rows.len() % 2);
            let checkpoint = self.cached_checkpoint(log, index);
            log.save_cached_checkpoint(checkpoint)?;
        }
        if random.u8(..16) == 0 {
            log.journal.erase_copies()?;
        }
        match random.u8(..12) {
            0..=4 => {
                let entries: Vec<_> = (0..random.usize(1..5)).map(|_| self.push(random)).collect();
                log.append(&entries, [600, 200_000][random.usize(..2)])
            }
            5..=7 => self.sync(log),
            8 => {
                let index = random.usize(self.committed..=self.rows.len());
                self.abandoned.push(self.rows.clone());
                (self.end, self.durable) = (self.position(index), self.durable.min(index));
                self.rows.truncate(index);
                self.term += 1;
                log.truncate(index as u64)?;
                vote(log, self.term)
            }
            9 => log.roll(),
            _ => {
                self.sync(log)?;
                self.committed = random.usize(self.committed..=self.rows.len());
                let base = self
                    .position(random.usize(log.checkpoint().base.index as usize..=self.committed));
                let applied = self.position(self.committed);
                log.save_checkpoint(Checkpoint {
                    base,
                    applied,
                    state: Bytes::from_static(b"state"),
                    chunks: Vec::new(),
                })?;
                self.sync(log)?;
                log.evict(base.index).map(drop)
            }
        }
    }

    /// Checks that `log` is a history that a crash may leave, and carries on from it.
    fn adopt(&mut self, log: &Log) {
        let (start, end) = (log.start().index as usize, log.end().index as usize);
        assert!(start <= log.checkpoint().base.index as usize && end >= self.durable);
        assert!(log.vote().map(|vote| vote.term) >= self.durable_vote.map(|vote| vote.term));
        assert!(log.checkpoint().applied.index >= self.durable_applied);
        let entries = log.entries(start as u64..end as u64, usize::MAX).unwrap();
        let matches = |rows: &&Vec<Row>| {
            rows.get(start..end).is_some_and(|rows| rows.iter().map(|row| &row.entry).eq(&entries))
        };
        let history = [&self.rows].into_iter().chain(&self.abandoned).find(matches);
        let rows = history.expect("the log is no prefix of what was written")[..end].to_vec();
        self.abandoned.push(std::mem::replace(&mut self.rows, rows));
        (self.end, self.term) = (log.end(), self.term + 1);
        self.committed = log.checkpoint().applied.index as usize;
    }

    fn check_queries(&self, log: &Log, random: &mut fastrand::Rng) {
        assert_eq!(log.end(), self.end);
        let until =
            self.position(random.usize(log.start().index as usize..=self.rows.len())).offset;
        let from = Offset(random.i64(log.start().offset.0..=until.0));
        let inside = |row: &&Row| {
            let next = row.before.offset + row.timestamps.len() as i64;
            !row.timestamps.is_empty() && next > from && next <= until
        };
        let (limit, at_least_one) = (random.usize(..700), random.bool());
        let mut expected = Vec::new();
        for bytes in self.rows.iter().filter(inside).map(|row| row.entry.payload.bytes()) {
            if expected.len() + bytes.len() > limit && !(at_least_one && expected.is_empty()) {
                break;
            }
            expected.extend_from_slice(bytes);
        }
        assert_eq!(read(log, from..until, limit as u64, at_least_one).unwrap(), expected);
        let size_bytes =
            self.rows.iter().filter(inside).map(|row| row.entry.payload.bytes().len() as u64);
        assert_eq!(log.size_bytes(from..until).unwrap(), size_bytes.sum::<u64>());

        let records: Vec<(Offset, i64)> = (self.rows.iter())
            .flat_map(|row| {
                (0..).map(|delta| row.before.offset + delta).zip(row.timestamps.clone())
            })
            .filter(|(offset, _)| (from..until).contains(offset))
            .collect();
        let first = |goal: i64| records.iter().copied().find(|&(_, timestamp)| timestamp >= goal);
        let pair =
            |found: Option<crate::Found>| found.map(|found| (found.offset, found.timestamp_ms));
        let goal = random.i64(0..101);
        assert_eq!(pair(log.find_time(goal, from..until).unwrap()), first(goal));
        let largest = records.iter().map(|&(_, timestamp)| timestamp).max();
        assert_eq!(pair(log.largest_timestamp(from..until).unwrap()), largest.and_then(first));
    }
}

fn read(
    log: &Log,
    offsets: std::ops::Range<Offset>,
    limit: u64,
    at_least_one: bool,
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for extent in log.read(offsets, limit, at_least_one)? {
        let part = extent.verified()?;
        bytes.extend(part.file.map(part.range)?);
    }
    Ok(bytes)
}

#[test]
fn queries_match_a_plain_scan() {
    for seed in 0..60 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (mut log, mut model) = (open(&Arc::default(), seed).unwrap(), Model::default());
        for _ in 0..80 {
            model.step(&mut log, random).unwrap();
            (0..3).for_each(|_| model.check_queries(&log, random));
        }
    }
}

/// Each run ends at one write, by a kill or a power cut. The first run tries every write in turn.
/// The later runs start with recovery, and end at a random write.
#[test]
fn a_crash_at_any_write_keeps_all_that_was_synced() {
    let mut cached_starts = 0;
    for (seed, first_crash) in (0..12).flat_map(|seed| (0..170).map(move |write| (seed, write))) {
        let (random, tosses) = (&mut fastrand::Rng::with_seed(seed), Random::seeded(first_crash));
        let (mut disk, mut model) = (Arc::<MemoryDisk>::default(), Model::default());
        let mut killed = false;
        for run in 0..4 {
            disk.fail_after([first_crash, tosses.u64() % 40, tosses.u64() % 60, 200][run]);
            let error = (|| -> io::Result<()> {
                let (mut log, resumed) = resume(&disk, tosses.u64())?;
                assert!(killed || resumed.is_none(), "a cached checkpoint outlived a power cut");
                model.adopt(&log);
                if let Some(cached) = resumed.filter(|it| it != log.checkpoint()) {
                    let index = cached.applied.index as usize;
                    assert_eq!(cached, model.cached_checkpoint(&log, index));
                    cached_starts += 1;
                }
                vote(&mut log, model.term)?;
                loop {
                    model.step(&mut log, random)?;
                    model.check_queries(&log, random);
                }
            })();
            assert!(disk.has_failed(), "seed {seed}, crash {first_crash}, run {run}: {error:?}");
            killed = tosses.u64().is_multiple_of(3);
            disk = Arc::new(if killed { disk.after_kill() } else { disk.after_power_cut(&tosses) });
        }
    }
    assert!(cached_starts > 50, "only {cached_starts} starts used a cached checkpoint");
}

fn synced_log(disk: &Arc<MemoryDisk>) -> (Log, Model) {
    let (mut log, mut model) = (open(disk, 0).unwrap(), Model { term: 1, ..Model::default() });
    let random = &mut fastrand::Rng::with_seed(3);
    vote(&mut log, 3).unwrap();
    let entries: Vec<_> = (0..6).map(|_| model.push(random)).collect();
    log.append(&entries, u64::MAX).unwrap();
    sync(&mut log).unwrap();
    log.save_checkpoint(Checkpoint { applied: model.end, ..Checkpoint::default() }).unwrap();
    sync(&mut log).unwrap();
    (log, model)
}

#[test]
fn a_flipped_bit_below_the_checkpoint_is_reported_and_never_served() {
    let size_bytes = synced_log(&Arc::default()).0.active().end().byte;
    for byte in 0..size_bytes {
        let disk = Arc::<MemoryDisk>::default();
        let (log, model) = synced_log(&disk);
        let file = disk.open(&log.segments[0].tracked.path).unwrap();
        let flipped = file.map(byte..byte + 1).unwrap()[0] ^ 1 << (byte % 8);
        file.write_at(&mut [io::IoSlice::new(&[flipped])], byte).unwrap();
        let served =
            open(&disk, 1).and_then(|log| read(&log, Offset(0)..model.end.offset, u64::MAX, true));
        let error = served.map(drop).expect_err(&format!("byte {byte} went unnoticed"));
        assert!(error.get_ref().unwrap().is::<Damage>(), "{error}");
    }
}

#[test]
fn a_snapshot_beyond_the_log_replaces_it_even_across_a_crash() {
    for rebased in [false, true] {
        let disk = Arc::<MemoryDisk>::default();
        let (mut log, _) = synced_log(&disk);
        let base = Position { index: 50, term: Term(3), offset: Offset(900) };
        log.save_checkpoint(Checkpoint { base, applied: base, ..Checkpoint::default() }).unwrap();
        sync(&mut log).unwrap();
        if rebased {
            log.align_with_checkpoint().unwrap();
        }
        let mut log = open(&Arc::new(disk.after_power_cut(&Random::seeded(1))), 1).unwrap();
        assert_eq!((log.start(), log.end()), (base, base));
        let mut builder = Builder::new();
        builder.push(0, None, None, &[]);
        log.append(&[Entry { term: Term(3), payload: Payload::Batch(builder.finish()) }], 1)
            .unwrap();
        let bytes = read(&log, Offset(900)..Offset(901), 0, true).unwrap();
        let header: Header = Batches(&bytes).next().unwrap().unwrap().0;
        assert_eq!((header.base_offset, header.leader_epoch), (Offset(900), 3));
    }
}

fn remove(disk: &Arc<MemoryDisk>, group_exists: bool) {
    let journal =
        Journal::open(disk.clone(), Arc::new(StoppedClock), Random::seeded(9), Path::new("/data"));
    journal.unwrap().remove_logs(Path::new(""), &["log".to_owned()], |_| group_exists).unwrap();
}

#[test]
fn a_log_that_was_damaged_when_it_left_comes_back_as_damage() {
    let disk = Arc::<MemoryDisk>::default();
    disk.remove(&synced_log(&disk).0.segments[0].tracked.path).unwrap();
    remove(&disk, true);
    let error = open(&disk, 1).map(drop).unwrap_err();
    assert!(error.to_string().contains("it has gone"), "{error}");
}

#[test]
fn a_log_that_comes_back_must_catch_up_to_the_end_of_the_removed_one() {
    for (seed, group_exists) in (0..16).map(|seed| (seed, seed % 2 == 0)) {
        let disk = Arc::<MemoryDisk>::default();
        let (mut log, mut model) = synced_log(&disk);
        let random = &mut fastrand::Rng::with_seed(seed);
        log.append(&[model.push(random), model.push(random)], u64::MAX).unwrap();
        sync(&mut log).unwrap();

        // The first cut may leave a durable watermark that knows nothing of the last entries.
        let disk = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
        remove(&disk, group_exists);
        let disk = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
        let mut log = open(&disk, 1).unwrap();
        let expected = group_exists.then(|| (Vote::for_nobody(Term(3)), model.end.into()));
        assert_eq!((log.vote(), log.catch_up_target()), expected.unzip());
        assert_eq!((log.end().index, log.take_repaired().len()), (0, 0));

        vote(&mut log, 4).unwrap();
        disk.remove_directory(&log.directory).unwrap();
        let error = open(&disk, 2).map(drop).unwrap_err();
        assert!(error.to_string().contains("it has gone"), "{error}");
    }
}

#[test]
fn a_record_that_a_full_disk_cuts_short_hides_no_later_one() {
    for room_bytes in 0..40 {
        let disk = Arc::<MemoryDisk>::default();
        let (mut log, model) = synced_log(&disk);
        // A large state raises the file's limit, so that all of this goes to one file.
        let first = Checkpoint { state: vec![0; 1000].into(), ..log.checkpoint().clone() };
        log.save_checkpoint(first.clone()).unwrap();
        let checkpoint = Checkpoint { base: model.end, ..first };
        disk.leave_room(Some(room_bytes));
        log.save_checkpoint(checkpoint.clone()).unwrap_err();
        disk.leave_room(None);
        log.save_checkpoint(checkpoint.clone()).unwrap();
        vote(&mut log, 9).unwrap();
        let log = open(&Arc::new(disk.after_power_cut(&Random::seeded(room_bytes))), 1).unwrap();
        let voted = Vote { term: Term(9), candidate: 1 };
        assert_eq!((log.checkpoint(), log.vote()), (&checkpoint, Some(voted)), "{room_bytes}");
    }
}

#[test]
fn one_sync_serves_small_appends_to_many_logs() {
    let journal = open(&Arc::default(), 0).unwrap().journal;
    let open = |number: u32| Log::open(journal.clone(), Path::new(&number.to_string())).unwrap();
    let mut logs: Vec<_> = (0..10).map(open).collect();
    logs.iter_mut().for_each(|log| sync(log).unwrap());
    let (before, (sender, results)) = (journal.syncs(), mpsc::channel());
    for log in &mut logs {
        for _ in 0..3 {
            log.append(&[Entry { term: Term(1), payload: Payload::Marker(Bytes::new()) }], 1000)
                .unwrap();
            let sender = sender.clone();
            log.sync(move |result| sender.send(result.is_ok()).unwrap());
        }
    }
    assert_eq!(results.try_iter().count(), 0);
    journal.run_pending();
    assert_eq!(results.try_iter().filter(|&synced| synced).count(), 30);
    assert_eq!(journal.syncs() - before, 1);
}

#[test]
fn a_replay_spares_large_batches_a_second_reading_until_they_are_replaced() {
    let batch = |size_bytes| {
        let mut batch = Builder::new();
        batch.push(0, None, Some(&vec![1; size_bytes]), &[]);
        Entry { term: Term(0), payload: Payload::Batch(batch.finish()) }
    };
    let (disk, large, small) = (Arc::new(MemoryDisk::default()), batch(20_000), batch(10));
    let mut log = open(&disk, 1).unwrap();
    let entries = [&large, &large, &small, &large, &large].map(Entry::clone);
    log.append(&entries, u64::MAX).unwrap();
    sync(&mut log).unwrap();

    let mut log = open(&disk, 2).unwrap();
    log.truncate(4).unwrap();
    log.append(std::slice::from_ref(&small), u64::MAX).unwrap();
    let mut replayed = Vec::new();
    while replayed.len() < 5 {
        replayed.extend(log.replay(replayed.len() as u64..5, usize::MAX).unwrap());
    }
    let header = |entry: &Entry| Header::parse(entry.payload.bytes()).unwrap();
    let stored = log.entries(0..5, usize::MAX).unwrap();
    assert!(replayed.iter().map(header).eq(stored.iter().map(header)));
    let is_cut = replayed.iter().map(|it| it.payload.bytes().len() == batch::HEADER_BYTES);
    assert!(is_cut.eq([true, true, false, true, false]));
}
