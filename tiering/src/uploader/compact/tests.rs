//! Whole passes over a log in memory, with far more keys than the offset map holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_host::Random;
use esker_host::disk::{Disk, MemoryDisk};
use esker_segment::batch::{self, Builder, Header, INFLATED_BYTES_MAX, Records};
use esker_types::Offset;
use fastrand::Rng;

use super::{AbortedTransactions, Cleaner, Compacted, KeyIndex, Workspace};

const KEYS_MAX: usize = 16;
const BATCH_RECORDS: usize = 100;

/// A key's number, and whether the record has a value.
type Row = (u32, bool);

struct Table {
    disk: Arc<MemoryDisk>,
    workspace: Arc<Workspace>,
    /// What was written at each offset.
    rows: Vec<Row>,
    written_bytes: u64,
    batches: Vec<(Header, Bytes)>,
    progress: Compacted,
    index: Option<KeyIndex>,
    random: Rng,
}

fn no_aborts() -> AbortedTransactions {
    AbortedTransactions::from(Vec::new())
}

impl Table {
    fn new() -> Table {
        let disk = Arc::new(MemoryDisk::default());
        let workspace = Workspace::open(disk.clone(), "/keys".into(), Random::seeded(1), KEYS_MAX);
        workspace.set_room(i64::MAX);
        Table {
            disk,
            workspace,
            rows: Vec::new(),
            written_bytes: 0,
            batches: Vec::new(),
            progress: Compacted::default(),
            index: None,
            random: Rng::with_seed(1),
        }
    }

    fn end(&self) -> Offset {
        Offset(self.rows.len() as i64)
    }

    fn write(&mut self, rows: &[Row]) {
        for chunk in rows.chunks(BATCH_RECORDS) {
            let mut builder = Builder::new();
            for &(key, has_value) in chunk {
                // Some keys are too long to be held as they are.
                let key = if key < 10 { format!("{key:040}") } else { format!("k{key}") };
                builder.push(0, Some(key.as_bytes()), has_value.then_some(&[7_u8; 40][..]), &[]);
            }
            let mut bytes = builder.finish().to_vec();
            let front = batch::stamp(self.end(), bytes.len(), 1);
            bytes[..front.len()].copy_from_slice(&front);
            self.rows.extend_from_slice(chunk);
            self.written_bytes += bytes.len() as u64;
            self.batches.push((Header::parse(&bytes).unwrap(), bytes.into()));
        }
    }

    fn write_each(&mut self, keys: Range<u32>, has_value: bool) {
        self.write(&Vec::from_iter(keys.map(|key| (key, has_value))));
    }

    /// Writes just enough for a pass to be due, at the default ratio.
    fn write_at_random(&mut self, key_count: u32) {
        let rows = (0..key_count + key_count / 20).map(|_| (self.random.u32(..key_count), true));
        let rows = Vec::from_iter(rows);
        self.write(&rows);
    }

    fn read(&self, offsets: Range<Offset>) -> Vec<(Header, Bytes)> {
        let mut batches = self.batches.clone();
        batches.retain(|(it, _)| it.next_offset() > offsets.start && it.base_offset < offsets.end);
        self.workspace.count_read(batches.iter().map(|(_, batch)| batch.len() as u64).sum());
        batches
    }

    /// Begins a pass. Each batch is indexed `tries` times, as after a read that failed part-way.
    async fn index(&mut self, horizon: Offset, tries: usize) -> Cleaner {
        let (from, index) = (self.progress.end(), self.index.take());
        let offsets = Offset(0)..self.end();
        let mut cleaner = Cleaner::new(&self.workspace, offsets, horizon, &self.progress, index);
        for _ in 0..tries {
            for (header, batch) in self.read(from..self.end()) {
                if !cleaner.index((header, &batch[..]), from, &no_aborts()).await.unwrap() {
                    break;
                }
            }
        }
        for _ in 0..tries {
            for (header, batch) in self.read(cleaner.unindexed()) {
                cleaner.index_compacted((header, &batch[..]), &no_aborts()).await.unwrap();
            }
        }
        cleaner
    }

    async fn finish(&mut self, mut cleaner: Cleaner) {
        while cleaner.needs_merge() {
            cleaner.merge().await;
        }
        let mut kept = Vec::new();
        for (header, batch) in self.read(Offset(0)..self.end()) {
            let cleaned = cleaner.clean((header, &batch[..]), &no_aborts()).await.unwrap();
            if cleaned.is_needed {
                kept.push((Header::parse(&cleaned.batch).unwrap(), cleaned.batch));
            }
        }
        self.batches = kept;
        self.progress = cleaner.progress(self.progress.clone(), 0);
        self.index = cleaner.key_index();
        self.assert_compacted();
    }

    async fn compact(&mut self) {
        let cleaner = self.index(Offset(0), 1).await;
        self.finish(cleaner).await;
    }

    /// Each key's last record is there unless it has expired, and the compacted part has no record
    /// that another of its records replaces.
    fn assert_compacted(&self) {
        let mut left = BTreeSet::new();
        for (_, batch) in &self.batches {
            let records = Records::open(batch, INFLATED_BYTES_MAX).unwrap();
            left.extend(records.iter().map(|record| record.unwrap().offset.0 as usize));
        }
        let last_below = |end: usize| -> BTreeMap<u32, usize> {
            self.rows[..end].iter().enumerate().map(|(offset, row)| (row.0, offset)).collect()
        };
        for offset in last_below(self.rows.len()).into_values() {
            let is_expired = !self.rows[offset].1 && (offset as i64) < self.progress.horizon().0;
            assert_eq!(left.contains(&offset), !is_expired, "the last record at {offset}");
        }
        let end = self.progress.end().0 as usize;
        let last = last_below(end);
        for &offset in left.range(..end) {
            assert_eq!(last[&self.rows[offset].0], offset, "a replaced record is left");
        }
    }

    fn damage_files(&self) {
        self.disk.files().iter().for_each(|(path, _)| self.disk.flip_bit(path, 70));
    }

    /// A table whose next pass has keys to spill, and an index.
    async fn with_index() -> Table {
        let mut table = Table::new();
        table.write_each(0..100, true);
        table.compact().await;
        assert!(table.index.is_some());
        table.write_at_random(100);
        table
    }
}

#[tokio::test]
async fn at_most_four_bytes_are_read_for_each_one_written_whatever_the_number_of_keys() {
    for key_count in [100, 5000] {
        let mut table = Table::new();
        table.write_each(0..key_count, true);
        table.compact().await;
        for _ in 0..3 {
            let (read_before, written_before) = (table.workspace.read_bytes(), table.written_bytes);
            table.write_at_random(key_count);
            table.compact().await;
            assert_eq!(table.progress.end(), table.end());
            let read_bytes = table.workspace.read_bytes() - read_before;
            let written_bytes = table.written_bytes - written_before;
            assert!(read_bytes <= 4 * written_bytes, "{key_count}: {read_bytes} / {written_bytes}");
        }
    }
}

#[tokio::test]
async fn a_batch_that_is_indexed_twice_does_not_replace_itself() {
    let mut table = Table::with_index().await;
    table.index = None;
    let cleaner = table.index(Offset(0), 2).await;
    table.finish(cleaner).await;
    assert_eq!(table.progress.end(), table.end());
}

#[tokio::test]
async fn an_index_of_other_offsets_is_not_used() {
    let mut table = Table::with_index().await;
    let outdated = table.index.clone();
    table.compact().await;
    table.index = outdated;
    table.write_at_random(100);
    table.compact().await;
    assert_eq!(table.progress.end(), table.end());
}

#[tokio::test(start_paused = true)]
async fn the_index_follows_small_passes_and_goes_with_the_keys() {
    let mut table = Table::with_index().await;
    table.compact().await;
    table.write_each(98..103, true);
    table.compact().await;
    assert_eq!(table.index.as_ref().map(KeyIndex::end), Some(table.end()));
    table.write_each(0..103, false);
    table.compact().await;

    let cleaner = table.index(table.end(), 1).await;
    table.finish(cleaner).await;
    assert_eq!(table.workspace.file_bytes(), 0);
    // Files are removed by tasks of their own, which have run once the paused clock moves.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(table.disk.files().is_empty());
}

#[tokio::test]
async fn a_pass_ends_early_and_loses_nothing_whichever_write_fails() {
    let mut writes = 0;
    loop {
        let mut table = Table::with_index().await;
        table.disk.fail_after(writes);
        table.compact().await;
        if table.progress.end() == table.end() {
            break;
        }
        assert!(table.progress.end() > Offset(100) && writes < 1000);
        writes += 1;
    }
    assert!(writes > 10, "only {writes} writes were needed");
}

#[tokio::test]
async fn a_pass_ends_early_and_loses_nothing_if_its_files_are_damaged() {
    for is_cleaning in [false, true] {
        let mut table = Table::with_index().await;
        let mut cleaner = table.index(Offset(0), 1).await;
        if is_cleaning {
            while cleaner.needs_merge() {
                cleaner.merge().await;
            }
            // Going back from the last batch reads the files again.
            let (header, batch) = table.batches.last().unwrap();
            cleaner.clean((*header, &batch[..]), &no_aborts()).await.unwrap();
        }
        table.damage_files();
        table.finish(cleaner).await;
        assert!(table.progress.end() < table.end() && table.index.is_none());
    }
}

#[tokio::test]
async fn a_pass_can_go_back_to_its_first_batch() {
    let mut table = Table::with_index().await;
    let mut cleaner = table.index(Offset(0), 1).await;
    while cleaner.needs_merge() {
        cleaner.merge().await;
    }
    for (header, batch) in &table.batches {
        cleaner.clean((*header, &batch[..]), &no_aborts()).await.unwrap();
    }
    table.finish(cleaner).await;
    assert_eq!(table.progress.end(), table.end());
}

#[tokio::test]
async fn the_files_keep_within_the_room_and_none_outlives_a_restart() {
    let mut table = Table::new();
    table.write_each(0..100, true);
    table.workspace.set_room(200);
    table.compact().await;
    assert!(table.progress.end() < table.end());

    table.disk.create("/keys/left".as_ref()).unwrap();
    Workspace::open(table.disk.clone(), "/keys".into(), Random::seeded(2), KEYS_MAX);
    assert!(table.disk.files().is_empty());
}

#[tokio::test]
async fn a_pass_loses_nothing_at_whichever_step_the_room_runs_out() {
    for merge_steps in 0.. {
        let mut table = Table::with_index().await;
        let mut cleaner = table.index(Offset(0), 1).await;
        for _ in 0..merge_steps {
            cleaner.merge().await;
        }
        let is_merged = !cleaner.needs_merge();
        table.workspace.set_room(0);
        cleaner.keep_within_room();
        assert!(is_merged || table.workspace.file_bytes() == 0, "after {merge_steps} steps");
        table.finish(cleaner).await;
        assert!(table.index.is_none());
        assert_eq!(table.progress.end() == table.end(), is_merged);
        if is_merged {
            break;
        }
    }
}
