//! When data goes up, when it expires, and what is left behind.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_manifest::Entry;
use esker_segment::Offset;
use esker_tiering::{Error, Swept};
use tokio::time::Instant;

use crate::faulty::{Fault, Operation};
use crate::world::{ID, World, folder, key, pass};

#[tokio::test(start_paused = true)]
async fn fragments_are_cut_by_size_or_by_age() {
    let world = World::new(10_000);
    for _ in 0..12 {
        world.append(&[1], 1000);
        pass(1.0).await;
    }
    assert_eq!(world.root().end_offset(), Offset(10));
    pass(290.0).await;
    assert_eq!(world.root().end_offset(), Offset(10));
    pass(8.1).await;
    assert_eq!(world.uploader.status().published_end, Some(Offset(12)));
    assert_eq!(world.bucket.read_root(ID).await.unwrap().unwrap().state, "state at 12");
    world.assert_no_litter();
}

#[tokio::test(start_paused = true)]
async fn neither_idling_nor_appending_wakes_the_uploader() {
    let world = World::new(1 << 30);
    pass(3600.0).await;
    assert!(world.log.lock().views < 10);
    assert!(
        world
            .bucket
            .store
            .counters()
            .operations()
            .iter()
            .all(|(_, counters)| { counters.requests.load(Relaxed) == 0 })
    );
    for _ in 0..500 {
        world.append(&[1], 10);
        pass(0.1).await;
    }
    assert!(world.log.lock().views < 500 + 20, "each append takes one view itself");
}

#[tokio::test(start_paused = true)]
async fn uploads_and_retention_ride_out_an_outage() {
    for fault in [Fault::Refuse, Fault::Hang, Fault::LoseReply] {
        let world = World::new(1000);
        world.append(&[0], 1000);
        world.flush().await;
        world.faulty.script.set(move |operation| match operation {
            Operation::Commit => Fault::None,
            _ => fault,
        });
        world.append(&[50_000], 1000);
        world.append(&[900_000], 1000);
        pass(101.0).await;
        world.alter(|log| log.start = Offset(1));
        pass(50.0).await;
        world.alter(|log| log.start = Offset(2));
        assert!(matches!(world.uploader.status().last_error, Some(Error::Unavailable(_))));
        world.faulty.script.set(|_| Fault::None);
        pass(30.0).await;
        assert_eq!(world.uploader.status().last_error, None);
        assert_eq!(world.objects().published().unwrap().start_offset(), Offset(2));
        world.assert_replays(&world.reader).await;
        world.assert_no_litter();
    }
}

#[tokio::test(start_paused = true)]
async fn retention_reaches_into_groups_and_empties_an_idle_bucket() {
    let world = World::new(1);
    (0..40).for_each(|index| world.append(&[index * 10_000], 10));
    world.flush().await;
    assert!(world.root().entries().iter().any(|entry| entry.name.level == 2));
    for expired in 1..=40 {
        world.alter(|log| log.start = Offset(expired));
        pass(10.0).await;
        assert_eq!(world.objects().published().unwrap().start_offset(), Offset(expired));
        world.assert_no_litter();
    }
    assert_eq!(world.objects().keys().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_log_start_that_follows_appends_is_published_only_if_uploads_are_on() {
    for uploads_enabled in [true, false] {
        let world = World::new(3000);
        world.alter(|log| log.settings.retention.size_bytes = Some(10_000));
        world.alter(|log| log.settings.uploads_enabled = uploads_enabled);
        for appended in 1..60 {
            world.append(&[1], 1000);
            world.alter(|log| log.start = Offset((appended - 10).max(0)));
            pass(1.0).await;
        }
        let published_start = world.objects().published().map(|root| root.start_offset());
        assert_eq!(published_start, uploads_enabled.then_some(Offset(49)));
        assert_eq!(world.objects().keys().is_empty(), !uploads_enabled);
        assert_eq!(world.uploader.flush(Offset(59)).await.is_ok(), uploads_enabled);
    }
}

#[tokio::test(start_paused = true)]
async fn what_lies_below_the_log_start_is_never_uploaded() {
    let world = World::new(1 << 20);
    world.append(&[1, 2], 50_000);
    world.append(&[9, 4, 5], 10);
    world.alter(|log| log.start = Offset(3));
    world.flush().await;
    assert!(world.bucket.store.counters().put.bytes.load(Relaxed) < 1000);
    world.assert_replays(&world.reader).await;
    let largest = world.reader.largest_timestamp(ID, world.root(), Offset(3)).await;
    assert_eq!(largest.unwrap().unwrap().0, Offset(4));
    assert_eq!(world.reader.verify(ID, world.root()).await.unwrap().faults, []);
}

#[tokio::test(start_paused = true)]
async fn a_slow_partitions_fragments_are_merged_and_seldom_rewritten() {
    let world = World::with_fan_out(64 << 20, 1024);
    *world.faulty.script.check.lock() = None;
    world.alter(|log| log.settings.fragment_age = Duration::from_secs(1));
    let (mut written_bytes, mut newest) = (0, Entry::default());
    for _ in 0..600 {
        world.append(&[1], 1000);
        pass(2.0).await;
        let before = std::mem::replace(&mut newest, *world.root().entries().last().unwrap());
        assert_ne!(before, newest);
        written_bytes += newest.size_bytes;
    }
    assert!(world.root().entries().len() < 40);
    assert!(written_bytes < 4 * world.root().size_bytes());
    world.assert_replays(&world.reader).await;
    world.assert_no_litter();
}

#[tokio::test(start_paused = true)]
async fn a_sweep_spares_later_terms_and_strange_keys() {
    let mut world = World::new(1);
    world.append(&[1], 10);
    world.flush().await;
    let data = |name: &str| format!("{}/data/00000000000000000000-{name}", folder());
    let orphans = [data("1-1-00000000000000ff.fragment"), data("0-9-00000000000000ff.group1")];
    let spared = [
        data("1-3-00000000000000ff.fragment"),
        data("2-1-00000000000000ff.fragment"),
        data("1-1-ff.fragment"),
        data("1-1-00000000000000ff.index"),
        format!("{}/roots/notes", folder()),
    ];
    let objects = world.objects();
    orphans.iter().chain(&spared).for_each(|key| objects.put(key, vec![0; 10]));
    world.task.abort();
    world.log.lock().term.0 = 2;
    world.lead();
    let listed = orphans.iter().rev().map(|key| (key.clone(), 10)).collect();
    assert_eq!(world.uploader.sweep(true).await, Ok(Swept { objects: listed }));
    assert_eq!(objects.keys().len(), 9);
    pass(61.0).await;
    assert!(spared.iter().all(|key| objects.keys().contains(key)));
    spared.iter().for_each(|key| objects.delete(key));
    world.assert_no_litter();
}

#[tokio::test(start_paused = true)]
async fn a_cluster_with_an_heir_deletes_nothing_and_stops_uploading() {
    let world = World::new(1);
    world.append(&[1], 10);
    world.flush().await;
    world.bucket.store.claim(world.bucket.owner.heir(9)).await.unwrap();
    let before = world.objects().keys();
    world.alter(|log| log.start = Offset(1));
    assert!(matches!(world.uploader.flush(Offset(1)).await, Err(Error::Fenced(_))));
    assert!(matches!(world.bucket.remove_topic(ID.topic).await, Err(Error::Fenced(_))));
    world.append(&[1], 10);
    pass(600.0).await;
    assert!(world.objects().keys().is_superset(&before));
    assert_eq!(world.root().end_offset(), Offset(1));
}

#[tokio::test(start_paused = true)]
async fn a_lost_fragment_is_uploaded_again_while_the_log_has_it() {
    let world = World::new(500);
    (0..30).for_each(|_| world.append(&[1], 200));
    world.flush().await;
    let lost = world.objects().keys().into_iter().filter(|key| key.ends_with("fragment")).nth(2);
    assert!(!world.root().entries().iter().any(|entry| Some(key(entry)) == lost));
    world.objects().delete(lost.as_ref().unwrap());
    let faults = world.reader.verify(ID, world.root()).await.unwrap().faults;
    assert_eq!(faults[0].error, Error::Missing { key: lost.unwrap() });
    assert_eq!(world.uploader.repair(faults[0].base_offset).await, Ok(true));
    assert_eq!(world.reader.verify(ID, world.root()).await.unwrap().faults, []);
    world.log.lock().batches.drain(..20);
    assert_eq!(world.uploader.repair(faults[0].base_offset).await, Ok(false));
    world.task.abort();
    assert_eq!(world.uploader.flush(Offset(1)).await, Err(Error::Stopped));
}

#[tokio::test(start_paused = true)]
async fn lag_is_the_age_of_the_backlog_and_falls_as_uploads_catch_up_side_by_side() {
    let world = World::with_fan_out(1000, 1024);
    let lag_seconds = || world.uploader.status().lag.as_secs();
    world.faulty.script.set(|_| Fault::Refuse);
    for _ in 0..100 {
        world.append(&[1], 1000);
        pass(1.0).await;
    }
    assert_eq!(lag_seconds(), 100);
    world.faulty.script.set(|operation| match operation {
        Operation::Put => Fault::Delay(100),
        _ => Fault::None,
    });
    while world.root().end_offset() < Offset(60) {
        pass(0.1).await;
    }
    assert!((40..60).contains(&lag_seconds()), "{}", lag_seconds());
    let began = Instant::now();
    world.flush().await;
    // One fragment and one root at a time would take 8 s.
    assert!(began.elapsed() < Duration::from_secs(3), "{:?}", began.elapsed());
    assert_eq!(world.uploader.status().lag, Duration::ZERO);
    world.assert_replays(&world.reader).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_sweeps_the_ends_of_a_long_history_and_the_middle_later() {
    let mut world = World::new(1);
    (0..60).for_each(|_| world.append(&[1], 10));
    world.flush().await;
    let orphan = |base| format!("{}/data/{base:020}-1-1-00000000000000ff.fragment", folder());
    let (orphans, objects) = ([0, 20, 59].map(orphan), world.objects());
    orphans.iter().for_each(|key| objects.put(key, vec![0]));
    world.task.abort();
    world.log.lock().term.0 = 2;
    world.lead();
    pass(61.0).await;
    assert_eq!(orphans.map(|key| objects.keys().contains(&key)), [false, true, false]);
    pass(12.0 * 3600.0).await;
    world.assert_no_litter();
}

#[tokio::test(start_paused = true)]
async fn a_sweep_spares_what_a_lost_group_may_name() {
    let world = World::new(1);
    (0..8).for_each(|_| world.append(&[1], 10));
    world.flush().await;
    *world.faulty.script.check.lock() = None;
    let group = *world.root().entries().iter().find(|entry| entry.is_group()).unwrap();
    world.objects().delete(&key(&group));
    let orphan = format!("{}/data/{:020}-1-0-00000000000000ff.fragment", folder(), 7);
    world.objects().put(&orphan, vec![0]);
    assert_eq!(world.uploader.sweep(false).await, Ok(Swept { objects: vec![(orphan, 1)] }));
}

#[tokio::test(start_paused = true)]
async fn only_a_leader_reports_a_missing_object() {
    for is_deposed in [false, true] {
        let world = World::new(1);
        (0..8).for_each(|_| world.append(&[1], 10));
        world.flush().await;
        *world.faulty.script.check.lock() = None;
        let group = *world.root().entries().iter().find(|entry| entry.is_group()).unwrap();
        world.objects().delete(&key(&group));
        // Retention reaches the group, and the term ends while the uploader opens it.
        let log = world.log.clone();
        world.faulty.script.set(move |operation| {
            let mut log = log.lock();
            if is_deposed && operation == Operation::Get && log.root.entries()[0] == group {
                log.term.0 = 2;
            }
            Fault::None
        });
        world.alter(|log| log.start = group.name.base_offset);
        let mut reported = None;
        for _ in 0..5000 {
            pass(0.001).await;
            reported = reported.or(world.uploader.status().last_error);
        }
        assert_eq!(world.log.lock().term.0, if is_deposed { 2 } else { 1 });
        assert_eq!(reported, (!is_deposed).then(|| Error::Missing { key: key(&group) }));
    }
}
