//! What consumers get back, and what it costs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_manifest::{Change, Entry, FAN_OUT, ObjectName, Root, index_node};
use esker_segment::batch::Batches;
use esker_tiering::{Error, Reader};
use esker_types::Offset;
use futures::FutureExt;
use futures::future::join_all;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};

use crate::faulty_store::Fault;
use crate::fixture::{EPOCH, Fixture, ID, key, sleep_seconds};

/// A history of that many batches of 256 KiB, in a store that answers in 30 ms.
async fn history(batches: i64, fragment_size_bytes: u64) -> Fixture {
    let fixture = Fixture::with_fan_out(fragment_size_bytes, 16);
    *fixture.faulty.script.check.lock() = None;
    (0..batches).for_each(|index| fixture.append(&[index], (256 << 10) - 100));
    fixture.flush().await;
    sleep_seconds(0.1).await;
    fixture.faulty.script.set(|_| Fault::Delay(30));
    fixture
}

fn fetched_bytes(fixture: &Fixture) -> u64 {
    fixture.bucket.store.counters().get.bytes.load(Relaxed)
}

#[tokio::test(start_paused = true)]
async fn every_offset_and_time_query_agrees_with_a_list_of_records() {
    let mut random = fastrand::Rng::with_seed(3);
    let (fixture, mut records) = (Fixture::new(300), Vec::new());
    for index in 0..80 {
        let stamps: Vec<_> = (0..random.usize(1..4)).map(|_| index + random.i64(0..50)).collect();
        let gap = random.i64(0..8) / 6;
        let base = fixture.log.lock().end() + gap;
        records.extend(stamps.iter().zip(0..).map(|(&at, delta)| (base + delta, at, EPOCH)));
        fixture.append_after(gap, &stamps, 20);
    }
    fixture.flush().await;
    let (reader, root) = (&fixture.reader, fixture.root());
    for floor in (0..=root.end_offset().0).map(Offset) {
        let later = || records.iter().copied().filter(|record| record.0 >= floor);
        let largest = later().rev().max_by_key(|record| record.1);
        assert_eq!(reader.largest_timestamp(ID, root.clone(), floor).await, Ok(largest));
        for at in [0, random.i64(0..140), random.i64(0..140)] {
            let expected = later().find(|record| record.1 >= at);
            assert_eq!(reader.find_time(ID, root.clone(), at, floor).await, Ok(expected));
        }
        for (limit, at_least_one) in [(0, true), (0, false), (100, false), (700, true)] {
            let read = reader.read(ID, root.clone(), floor, limit, at_least_one).await.unwrap();
            let log = fixture.log.lock();
            let mut expected = Vec::new();
            for (index, (_, bytes)) in log.from(floor).iter().enumerate() {
                if expected.len() + bytes.len() > limit && !(index == 0 && at_least_one) {
                    break;
                }
                expected.extend_from_slice(bytes);
            }
            assert!(expected.starts_with(&read.concat()));
            assert_eq!(read.is_empty(), expected.is_empty());
            assert!(read.iter().all(|run| Batches(run).all(|batch| batch.is_ok())));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_reads_in_parallel_across_fragments_and_fetches_each_byte_once() {
    for fragment_size_bytes in [5 << 20, 500 << 10] {
        let fixture = history(256, fragment_size_bytes).await;
        let began = Instant::now();
        fixture.assert_replays(&fixture.reader).await;
        // One request after another would take over 64 round trips.
        assert!(began.elapsed() < Duration::from_millis(32 * 30), "{:?}", began.elapsed());
        assert!(fetched_bytes(&fixture) < fixture.root().size_bytes() * 101 / 100);
        sleep_seconds(15.0).await;
        assert_eq!(fixture.reader.cached_bytes(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn many_consumers_share_their_requests() {
    let fixture = history(24, 3 << 20).await;
    join_all((0..20).map(|_| fixture.assert_replays(&fixture.reader))).await;
    assert!(fetched_bytes(&fixture) < fixture.root().size_bytes() * 101 / 100);
}

#[tokio::test(start_paused = true)]
async fn scattered_consumers_all_make_progress_within_a_small_budget() {
    let fixture = history(96, 6 << 20).await;
    let reader = &Reader::new(fixture.bucket.clone(), 4 << 20, Handle::current());
    let root = &fixture.root();
    let consume = async |first: i64| {
        for offset in first..first + 8 {
            let runs = reader.read(ID, root.clone(), Offset(offset), 1, true).await.unwrap();
            assert_eq!(runs, [fixture.log.lock().batches[offset as usize].1.clone()]);
            assert!(reader.cached_bytes() <= 4 << 20);
        }
    };
    join_all((0..12).map(|index| consume(index * 8))).await;
}

#[tokio::test(start_paused = true)]
async fn cancelled_reads_still_make_progress_and_a_seek_fetches_little() {
    let fixture = history(96, 2 << 20).await;
    let read = || fixture.reader.read(ID, fixture.root(), Offset(17), 1, true);
    // One sends for the footer, and the next for the block.
    for _ in 0..2 {
        assert!(read().now_or_never().is_none());
        sleep_seconds(1.0).await;
    }
    assert_eq!(read().now_or_never().unwrap().unwrap().len(), 1);
    sleep_seconds(1.0).await;
    assert!(fetched_bytes(&fixture) < (1 << 20) * 101 / 100);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_of_more_than_the_cache_holds_is_served_in_turn_however_often_it_asks() {
    let fixture = history(300, 1).await;
    let (reader, root) =
        (Reader::new(fixture.bucket.clone(), 16 << 20, Handle::current()), fixture.root());
    // Neighbours would pass for one consumer, and be read ahead of.
    let mut wanted: Vec<_> = (0..300).step_by(2).map(Offset).collect();
    let began = Instant::now();
    while !wanted.is_empty() {
        assert!(began.elapsed() < Duration::from_secs(5), "{wanted:?} are starved");
        wanted.retain(|&offset| {
            let read = reader.read(ID, root.clone(), offset, 1, true).now_or_never();
            read.map(Result::unwrap).is_none()
        });
        assert!(reader.cached_bytes() <= 16 << 20);
        sleep_seconds(0.001).await;
    }
    assert!(
        fetched_bytes(&fixture) < root.size_bytes() / 2 * 11 / 10,
        "{}",
        fetched_bytes(&fixture)
    );
}

#[tokio::test(start_paused = true)]
async fn a_fast_replay_asks_for_several_blocks_at_a_time() {
    let fixture = history(512, 64 << 20).await;
    let requests = &fixture.bucket.store.counters().get.requests;
    let before = requests.load(Relaxed);
    fixture.assert_replays(&fixture.reader).await;
    // The first 48 go one by one, while the window opens.
    assert!(requests.load(Relaxed) - before < 48 + 80 * 2 / 3, "{requests:?} for 128 blocks");
    assert!(fetched_bytes(&fixture) < fixture.root().size_bytes() * 101 / 100);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_hangs_is_hedged_and_an_outage_is_an_error_that_passes() {
    let fixture = history(2, 1).await;
    let mut faults = [Fault::Hang, Fault::None, Fault::Refuse].into_iter();
    fixture.faulty.script.set(move |_| faults.next().unwrap_or(Fault::None));
    let found = fixture.reader.find_time(ID, fixture.root(), 0, Offset(0));
    assert!(timeout(Duration::from_secs(1), found).await.unwrap().unwrap().is_some());
    assert_eq!(fixture.bucket.store.counters().hedges.load(Relaxed), 1);
    let read = || fixture.reader.read(ID, fixture.root(), Offset(1), 1, true);
    assert!(matches!(read().await, Err(Error::Unavailable(_))));
    sleep_seconds(1.0).await;
    assert_eq!(read().await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn damage_anywhere_is_reported_by_key_and_never_served() {
    let fixture = Fixture::new(1);
    (0..5).for_each(|_| fixture.append(&[1], 1));
    fixture.append(&[1], 2 << 20);
    fixture.flush().await;
    *fixture.faulty.script.check.lock() = None;
    let (root, objects) = (fixture.root(), fixture.objects());
    let [small, index_entry, .., large] = root.entries() else { panic!("{root:?}") };
    assert!(index_entry.is_index_node());
    for entry in [small, index_entry, large] {
        let (key, sound) = (key(entry), objects.get(&key(entry)).to_vec());
        let flipped = |position: usize| {
            let mut bytes = sound.clone();
            bytes[position] ^= 1;
            bytes
        };
        // A large fragment's header is read only to verify it.
        let positions = if entry == large {
            vec![58, 70, 1 << 20, sound.len() - 20, sound.len() - 1]
        } else {
            (0..sound.len()).collect()
        };
        let cut = [sound[..sound.len() - 1].to_vec(), sound[..30].to_vec()];
        let misplaced = objects.get(&crate::fixture::key(&root.entries()[2]));
        for damaged in positions.into_iter().map(flipped).chain(cut).chain([misplaced.to_vec()]) {
            objects.put(&key, damaged);
            let reader = Reader::new(fixture.bucket.clone(), 1 << 20, Handle::current());
            let error =
                reader.read(ID, root.clone(), entry.base_offset(), 1, true).await.unwrap_err();
            assert!(
                matches!(&error, Error::Damaged { key: named, .. } if *named == key),
                "{error}"
            );
        }
        objects.put(&key, flipped(20));
        let faults = fixture.reader.verify(ID, root.clone()).await.unwrap().faults;
        assert_eq!(
            faults.iter().map(|it| it.base_offset).collect::<Vec<_>>(),
            [entry.base_offset()]
        );
        objects.put(&key, sound);
    }
    objects.delete(&key(index_entry));
    let before = fixture.reader.read(ID, root.clone(), Offset(0), 1 << 20, true).await.unwrap();
    assert_eq!(before.len(), 1);
    let missing = fixture.reader.read(ID, root.clone(), Offset(1), 1 << 20, true).await;
    assert_eq!(missing, Err(Error::Missing { key: key(index_entry) }));
}

#[tokio::test(start_paused = true)]
async fn slow_or_numerous_consumers_cause_no_wasted_prefetch() {
    for (consumers, pause_seconds) in [(1, 0.5), (1, 4.0), (1, 8.0), (1, 30.0), (12, 0.01)] {
        let fixture = history(consumers * 24, 6100 << 10).await;
        let reader = &Reader::new(fixture.bucket.clone(), 16 << 20, Handle::current());
        let consume = async |first: i64| {
            let mut offset = Offset(first);
            while offset < Offset(first + 24) {
                let runs = reader.read(ID, fixture.root(), offset, 1 << 20, true).await.unwrap();
                offset = offset + runs.iter().map(|run| Batches(run).count() as i64).sum();
                sleep_seconds(pause_seconds).await;
            }
        };
        join_all((0..consumers).map(|index| consume(index * 24))).await;
        let (fetched, served) = (fetched_bytes(&fixture), fixture.root().size_bytes());
        assert!(fetched < served * 11 / 10, "{consumers} at {pause_seconds} s: {fetched}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cold_seek_by_time_in_a_petabyte_takes_four_requests() {
    const FRAGMENT_BYTES: u64 = 64 << 20;
    // Only the objects on the way to one real fragment exist.
    let (fixture, base) = (Fixture::new(FRAGMENT_BYTES), 9_876_543 * 8);
    *fixture.faulty.script.check.lock() = None;
    fixture.append_after(base, &[base], 200 << 10);
    (1..8).for_each(|delta| fixture.append(&[base + delta], 200 << 10));
    fixture.alter(|log| log.start = Offset(base));
    fixture.flush().await;
    let span = |level: u8| 8 * (FAN_OUT as i64).pow(level.into());
    let synthetic = |level: u8, base: i64| Entry {
        name: ObjectName { level, base_offset: Offset(base), ..ObjectName::default() },
        next_offset: Offset(base + span(level)),
        size_bytes: FRAGMENT_BYTES * span(level) as u64 / 8,
        largest_timestamp_ms: base + span(level) - 1,
        ..Entry::default()
    };
    let among = |real: Entry, count: usize| -> Vec<Entry> {
        let (level, base) = (real.name.level, real.base_offset().0);
        let first = base - base % (span(level) * count as i64);
        let bases = (first..).step_by(span(level) as usize).take(count);
        bases.map(|it| if it == base { real } else { synthetic(level, it) }).collect()
    };
    let mut real = fixture.root().entries()[0];
    fixture.task.abort();
    for _ in 0..2 {
        let children = among(real, FAN_OUT);
        real = index_node::summarize(real.name, &children).unwrap();
        fixture.objects().put(&key(&real), index_node::encode(&children));
    }
    let (mut root, index_nodes) = (Root::default(), among(real, 17));
    let whole = Entry { next_offset: index_nodes[16].next_offset, ..Entry::default() };
    root.apply(&root.edit(Change::Append(whole))).unwrap();
    root.apply(&root.edit(Change::Replace(index_nodes))).unwrap();
    assert!(root.size_bytes() > 1 << 50);

    let (root, requests) = (Arc::new(root), &fixture.bucket.store.counters().get.requests);
    let before = requests.load(Relaxed);
    let found = fixture.reader.find_time(ID, root.clone(), base + 6, Offset(0)).await;
    assert_eq!(found, Ok(Some((Offset(base + 6), base + 6, EPOCH))));
    let read = fixture.reader.read(ID, root, Offset(base + 6), 1, true).await.unwrap();
    assert_eq!(read, [fixture.log.lock().batches[6].1.clone()]);
    assert_eq!(requests.load(Relaxed) - before, 4);
    assert!(fixture.reader.cached_bytes() < 1 << 20);
}
