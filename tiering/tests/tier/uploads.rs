//! When data goes up, when it expires, and what is left behind.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_manifest::Entry;
use esker_tiering::{Error, SweepReport};
use esker_types::Offset;
use tokio::time::Instant;

use crate::faulty_store::{Fault, Operation};
use crate::fixture::{Fixture, ID, folder, key, sleep_seconds};

#[tokio::test(start_paused = true)]
async fn fragments_are_cut_by_size_or_by_age() {
    let fixture = Fixture::new(10_000);
    for _ in 0..12 {
        fixture.append(&[1], 1000);
        sleep_seconds(1.0).await;
    }
    assert_eq!(fixture.root().end_offset(), Offset(10));
    sleep_seconds(290.0).await;
    assert_eq!(fixture.root().end_offset(), Offset(10));
    sleep_seconds(8.1).await;
    assert_eq!(fixture.uploader.status().published_end, Some(Offset(12)));
    assert_eq!(fixture.bucket.read_root(ID).await.unwrap().unwrap().published.state, "state at 12");
    fixture.assert_no_orphans();
}

#[tokio::test(start_paused = true)]
async fn neither_idling_nor_appending_wakes_the_uploader() {
    let fixture = Fixture::new(1 << 30);
    sleep_seconds(3600.0).await;
    assert!(fixture.log.lock().views < 10);
    assert!(
        fixture
            .bucket
            .store
            .counters()
            .operations()
            .iter()
            .all(|(_, counters)| { counters.requests.load(Relaxed) == 0 })
    );
    for _ in 0..500 {
        fixture.append(&[1], 10);
        sleep_seconds(0.1).await;
    }
    assert!(fixture.log.lock().views < 500 + 20, "each append takes one view itself");
}

#[tokio::test(start_paused = true)]
async fn an_overstated_backlog_that_is_all_held_back_does_not_keep_the_uploader_busy() {
    let fixture = Fixture::new(1 << 30);
    fixture.alter(|log| log.held_from = Some(Offset(0)));
    fixture.append(&[1], 10);
    for _ in 0..100 {
        tokio::task::yield_now().await;
    }
    assert!(fixture.log.lock().views < 20);
    fixture.alter(|log| log.held_from = None);
    sleep_seconds(301.0).await;
    assert_eq!(fixture.uploader.status().published_end, Some(Offset(1)));
}

#[tokio::test(start_paused = true)]
async fn uploads_and_retention_ride_out_an_outage() {
    for fault in [Fault::Refuse, Fault::Hang, Fault::LoseReply] {
        let fixture = Fixture::new(1000);
        fixture.append(&[0], 1000);
        fixture.flush().await;
        fixture.faulty.script.set(move |operation| match operation {
            Operation::Commit => Fault::None,
            _ => fault,
        });
        fixture.append(&[50_000], 1000);
        fixture.append(&[900_000], 1000);
        sleep_seconds(101.0).await;
        fixture.alter(|log| log.start = Offset(1));
        sleep_seconds(50.0).await;
        fixture.alter(|log| log.start = Offset(2));
        assert!(matches!(fixture.uploader.status().last_error, Some(Error::Unavailable(_))));
        fixture.faulty.script.set(|_| Fault::None);
        sleep_seconds(30.0).await;
        assert_eq!(fixture.uploader.status().last_error, None);
        assert_eq!(fixture.objects().published().unwrap().start_offset(), Offset(2));
        fixture.assert_replays(&fixture.reader).await;
        fixture.assert_no_orphans();
    }
}

#[tokio::test(start_paused = true)]
async fn retention_unfolds_index_nodes_and_empties_an_idle_bucket() {
    let fixture = Fixture::new(1);
    (0..40).for_each(|index| fixture.append(&[index * 10_000], 10));
    fixture.flush().await;
    assert!(fixture.root().entries().iter().any(|entry| entry.name.level == 2));
    for expired in 1..=40 {
        fixture.alter(|log| log.start = Offset(expired));
        sleep_seconds(10.0).await;
        assert_eq!(fixture.objects().published().unwrap().start_offset(), Offset(expired));
        fixture.assert_no_orphans();
    }
    assert_eq!(fixture.objects().keys().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_log_start_that_follows_appends_is_published_only_if_uploads_are_on() {
    for uploads_enabled in [true, false] {
        let fixture = Fixture::new(3000);
        fixture.alter(|log| log.settings.retention.size_bytes = Some(10_000));
        fixture.alter(|log| log.settings.uploads_enabled = uploads_enabled);
        for appended in 1..60 {
            fixture.append(&[1], 1000);
            fixture.alter(|log| log.start = Offset((appended - 10).max(0)));
            sleep_seconds(1.0).await;
        }
        let published_start = fixture.objects().published().map(|root| root.start_offset());
        assert_eq!(published_start, uploads_enabled.then_some(Offset(49)));
        assert_eq!(fixture.objects().keys().is_empty(), !uploads_enabled);
        assert_eq!(fixture.uploader.flush(Offset(59)).await.is_ok(), uploads_enabled);
    }
}

#[tokio::test(start_paused = true)]
async fn what_lies_below_the_log_start_is_never_uploaded() {
    let fixture = Fixture::new(1 << 20);
    fixture.append(&[1, 2], 50_000);
    fixture.append(&[9, 4, 5], 10);
    fixture.alter(|log| log.start = Offset(3));
    fixture.flush().await;
    assert!(fixture.bucket.store.counters().put.bytes.load(Relaxed) < 1000);
    fixture.assert_replays(&fixture.reader).await;
    let largest = fixture.reader.largest_timestamp(ID, fixture.root(), Offset(3)).await;
    assert_eq!(largest.unwrap().unwrap().0, Offset(4));
    assert_eq!(fixture.reader.verify(ID, fixture.root()).await.unwrap().faults, []);
}

#[tokio::test(start_paused = true)]
async fn a_slow_partitions_fragments_are_merged_and_seldom_rewritten() {
    let fixture = Fixture::with_fan_out(64 << 20, 1024);
    *fixture.faulty.script.check.lock() = None;
    fixture.alter(|log| log.settings.fragment_age = Duration::from_secs(1));
    let (mut written_bytes, mut newest) = (0, Entry::default());
    for _ in 0..600 {
        fixture.append(&[1], 1000);
        sleep_seconds(2.0).await;
        let before = std::mem::replace(&mut newest, *fixture.root().entries().last().unwrap());
        assert_ne!(before, newest);
        written_bytes += newest.size_bytes;
    }
    assert!(fixture.root().entries().len() < 40);
    assert!(written_bytes < 4 * fixture.root().size_bytes());
    fixture.assert_replays(&fixture.reader).await;
    fixture.assert_no_orphans();
}

#[tokio::test(start_paused = true)]
async fn a_sweep_spares_later_terms_and_strange_keys() {
    let mut fixture = Fixture::new(1);
    fixture.append(&[1], 10);
    fixture.flush().await;
    let data = |name: &str| format!("{}/data/00000000000000000000-{name}", folder());
    let orphans = [data("1-1-00000000000000ff.fragment"), data("0-9-00000000000000ff.group1")];
    let spared = [
        data("1-3-00000000000000ff.fragment"),
        data("2-1-00000000000000ff.fragment"),
        data("1-1-ff.fragment"),
        data("1-1-00000000000000ff.index"),
        format!("{}/roots/notes", folder()),
    ];
    let objects = fixture.objects();
    orphans.iter().chain(&spared).for_each(|key| objects.put(key, vec![0; 10]));
    fixture.task.abort();
    fixture.log.lock().term.0 = 2;
    fixture.start_uploader();
    let listed = orphans.iter().rev().map(|key| (key.clone(), 10)).collect();
    assert_eq!(fixture.uploader.sweep(true).await, Ok(SweepReport { objects: listed }));
    assert_eq!(objects.keys().len(), 9);
    sleep_seconds(61.0).await;
    assert!(spared.iter().all(|key| objects.keys().contains(key)));
    spared.iter().for_each(|key| objects.delete(key));
    fixture.assert_no_orphans();
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_was_taken_over_deletes_nothing_and_stops_uploading() {
    let fixture = Fixture::new(1);
    fixture.append(&[1], 10);
    fixture.flush().await;
    fixture.bucket.store.claim(fixture.bucket.owner.restored(9)).await.unwrap();
    let before = fixture.objects().keys();
    fixture.alter(|log| log.start = Offset(1));
    assert!(matches!(fixture.uploader.flush(Offset(1)).await, Err(Error::Fenced(_))));
    assert!(matches!(fixture.bucket.remove_topic(ID.topic).await, Err(Error::Fenced(_))));
    fixture.append(&[1], 10);
    sleep_seconds(600.0).await;
    assert!(fixture.objects().keys().is_superset(&before));
    assert_eq!(fixture.root().end_offset(), Offset(1));
}

#[tokio::test(start_paused = true)]
async fn a_lost_fragment_is_uploaded_again_while_the_log_has_it() {
    let fixture = Fixture::new(500);
    (0..30).for_each(|_| fixture.append(&[1], 200));
    fixture.flush().await;
    let lost = fixture.objects().keys().into_iter().filter(|key| key.ends_with("fragment")).nth(2);
    assert!(!fixture.root().entries().iter().any(|entry| Some(key(entry)) == lost));
    fixture.objects().delete(lost.as_ref().unwrap());
    let faults = fixture.reader.verify(ID, fixture.root()).await.unwrap().faults;
    assert_eq!(faults[0].error, Error::Missing { key: lost.unwrap() });
    assert_eq!(fixture.uploader.repair(faults[0].base_offset).await, Ok(true));
    assert_eq!(fixture.reader.verify(ID, fixture.root()).await.unwrap().faults, []);
    fixture.log.lock().batches.drain(..20);
    assert_eq!(fixture.uploader.repair(faults[0].base_offset).await, Ok(false));
    fixture.task.abort();
    assert_eq!(fixture.uploader.flush(Offset(1)).await, Err(Error::Stopped));
}

#[tokio::test(start_paused = true)]
async fn lag_is_the_age_of_the_backlog_and_falls_as_uploads_catch_up_side_by_side() {
    let fixture = Fixture::with_fan_out(1000, 1024);
    let lag_seconds = || fixture.uploader.status().lag.as_secs();
    fixture.faulty.script.set(|_| Fault::Refuse);
    for _ in 0..100 {
        fixture.append(&[1], 1000);
        sleep_seconds(1.0).await;
    }
    assert_eq!(lag_seconds(), 100);
    fixture.faulty.script.set(|operation| match operation {
        Operation::Put => Fault::Delay(100),
        _ => Fault::None,
    });
    while fixture.root().end_offset() < Offset(60) {
        sleep_seconds(0.1).await;
    }
    let seconds_left = 100 - fixture.root().end_offset().0 as u64;
    assert!(seconds_left > 0);
    assert!((seconds_left..seconds_left + 20).contains(&lag_seconds()), "{}", lag_seconds());
    let began = Instant::now();
    fixture.flush().await;
    // One fragment and one root at a time would take 8 s.
    assert!(began.elapsed() < Duration::from_secs(3), "{:?}", began.elapsed());
    assert_eq!(fixture.uploader.status().lag, Duration::ZERO);
    fixture.assert_replays(&fixture.reader).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_sweeps_the_ends_of_a_long_history_and_the_middle_later() {
    let mut fixture = Fixture::new(1);
    (0..60).for_each(|_| fixture.append(&[1], 10));
    fixture.flush().await;
    let orphan = |base| format!("{}/data/{base:020}-1-1-00000000000000ff.fragment", folder());
    let (orphans, objects) = ([0, 20, 59].map(orphan), fixture.objects());
    orphans.iter().for_each(|key| objects.put(key, vec![0]));
    fixture.task.abort();
    fixture.log.lock().term.0 = 2;
    fixture.start_uploader();
    sleep_seconds(61.0).await;
    assert_eq!(orphans.map(|key| objects.keys().contains(&key)), [false, true, false]);
    sleep_seconds(12.0 * 3600.0).await;
    fixture.assert_no_orphans();
}

#[tokio::test(start_paused = true)]
async fn a_sweep_keeps_objects_that_a_lost_index_node_may_name() {
    let fixture = Fixture::new(1);
    (0..8).for_each(|_| fixture.append(&[1], 10));
    fixture.flush().await;
    *fixture.faulty.script.check.lock() = None;
    let index_entry = *fixture.root().entries().iter().find(|entry| entry.is_index_node()).unwrap();
    fixture.objects().delete(&key(&index_entry));
    let orphan = format!("{}/data/{:020}-1-0-00000000000000ff.fragment", folder(), 7);
    fixture.objects().put(&orphan, vec![0]);
    assert_eq!(fixture.uploader.sweep(false).await, Ok(SweepReport { objects: vec![(orphan, 1)] }));
}

#[tokio::test(start_paused = true)]
async fn only_a_leader_reports_a_missing_object() {
    for is_deposed in [false, true] {
        let fixture = Fixture::new(1);
        (0..8).for_each(|_| fixture.append(&[1], 10));
        fixture.flush().await;
        *fixture.faulty.script.check.lock() = None;
        let index_entry =
            *fixture.root().entries().iter().find(|entry| entry.is_index_node()).unwrap();
        fixture.objects().delete(&key(&index_entry));
        // Retention reaches the index node, and the term ends while the uploader opens it.
        let log = fixture.log.clone();
        fixture.faulty.script.set(move |operation| {
            let mut log = log.lock();
            if is_deposed && operation == Operation::Get && log.root.entries()[0] == index_entry {
                log.term.0 = 2;
            }
            Fault::None
        });
        fixture.alter(|log| log.start = index_entry.name.base_offset);
        let mut reported = None;
        for _ in 0..5000 {
            sleep_seconds(0.001).await;
            reported = reported.or(fixture.uploader.status().last_error);
        }
        assert_eq!(fixture.log.lock().term.0, if is_deposed { 2 } else { 1 });
        assert_eq!(reported, (!is_deposed).then(|| Error::Missing { key: key(&index_entry) }));
    }
}
