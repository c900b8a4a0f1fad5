//! A bucket that has lost a root, and one that has a root which the replicas have forgotten.

use std::sync::Arc;

use esker_manifest::{Entry, ObjectName};
use esker_tiering::Error;
use esker_types::Offset;

use crate::faulty_store::{Fault, Operation};
use crate::fixture::{Fixture, ID, folder, key, sleep_seconds};

async fn publish_records(fixture: &Fixture, count: usize) {
    for _ in 0..count {
        fixture.append(&[1], 10);
        fixture.flush().await;
    }
}

fn delete_root(fixture: &Fixture) {
    let objects = fixture.objects();
    objects.keys().iter().filter(|key| key.contains("/roots/")).for_each(|key| objects.delete(key));
}

#[tokio::test(start_paused = true)]
async fn an_idle_partition_publishes_a_missing_root_again() {
    let fixture = Fixture::new(1);
    publish_records(&fixture, 2).await;
    sleep_seconds(3600.0).await;
    let published = fixture.bucket.read_root(ID).await.unwrap();
    delete_root(&fixture);
    sleep_seconds(301.0).await;
    assert_eq!(fixture.bucket.read_root(ID).await.unwrap(), published);
    assert_eq!(fixture.uploader.check_root().await, Ok(false));
    delete_root(&fixture);
    assert_eq!(fixture.uploader.check_root().await, Ok(true));
    fixture.assert_no_orphans();
}

#[tokio::test(start_paused = true)]
async fn nothing_is_swept_while_the_root_is_missing() {
    let fixture = Fixture::new(1);
    publish_records(&fixture, 2).await;
    let orphan = format!("{}/data/{:020}-1-0-00000000000000ff.fragment", folder(), 0);
    fixture.objects().put(&orphan, vec![0]);
    delete_root(&fixture);
    fixture.faulty.script.set(|operation| match operation {
        Operation::Put => Fault::Refuse,
        _ => Fault::None,
    });
    assert!(fixture.uploader.sweep(false).await.is_err());
    sleep_seconds(600.0).await;
    assert!(fixture.objects().keys().contains(&orphan));
    assert!(fixture.uploader.status().last_error.is_some());

    fixture.faulty.script.set(|_| Fault::None);
    sleep_seconds(120.0).await;
    fixture.assert_no_orphans();
}

#[tokio::test(start_paused = true)]
async fn an_uploader_that_knows_less_than_the_bucket_changes_nothing() {
    for has_forked in [false, true] {
        let mut fixture = Fixture::with_fan_out(1, 1024);
        publish_records(&fixture, 1).await;
        let mut old_root = fixture.root();
        publish_records(&fixture, 1).await;
        fixture.task.abort();
        *fixture.faulty.script.check.lock() = None;
        if has_forked {
            // The same version as the bucket's, with other content.
            let edit = old_root.edit(esker_manifest::Change::Trim(Offset(1)));
            Arc::make_mut(&mut old_root).apply(&edit).unwrap();
        }
        fixture.log.lock().root = old_root.clone();
        fixture.log.lock().term.0 = 2;
        let published = fixture.objects().keys();

        fixture.start_uploader();
        (0..3).for_each(|_| fixture.append(&[2], 10));
        assert!(matches!(fixture.uploader.flush(Offset(5)).await, Err(Error::RolledBack(_))));
        assert!(matches!(fixture.uploader.check_root().await, Err(Error::RolledBack(_))));
        assert!(matches!(fixture.uploader.sweep(false).await, Err(Error::RolledBack(_))));
        assert!(fixture.uploader.rolled_back().await.to_string().contains("`esker restore`"));
        sleep_seconds(3600.0).await;
        assert_eq!((fixture.objects().keys(), fixture.root()), (published, old_root));
    }
}

#[tokio::test(start_paused = true)]
async fn the_empty_root_is_published_before_the_first_fragment() {
    let fixture = Fixture::new(1);
    let objects = fixture.objects();
    *fixture.faulty.script.check.lock() = Some(Box::new(move || {
        let has = |part| objects.keys().iter().any(|key| key.contains(part));
        assert!(has("/roots/") || !has("/data/"));
    }));
    publish_records(&fixture, 1).await;
    fixture.assert_no_orphans();
}

/// What happened between the copy of the replicas' disks and their rollback, and after it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Forgotten {
    Upload,
    UploadWhoseOffsetsAreUsedAgain,
    Merge,
}

#[tokio::test(start_paused = true)]
async fn a_lost_root_does_not_hide_a_rollback() {
    use Forgotten::*;
    for forgotten in [Upload, UploadWhoseOffsetsAreUsedAgain, Merge] {
        let mut fixture = Fixture::with_fan_out(1, 1024);
        publish_records(&fixture, 3).await;
        let old_root = fixture.root();
        let old_batches = fixture.log.lock().batches.clone();
        if forgotten == Merge {
            // Another fragment has the records of the first, which is gone.
            let (objects, first) = (fixture.objects(), old_root.entries()[0]);
            let merged = Entry { name: ObjectName { id: 0xff, ..first.name }, ..first };
            *fixture.faulty.script.check.lock() = None;
            objects.put(&key(&merged), objects.get(&key(&first)).to_vec());
            objects.delete(&key(&first));
        } else {
            publish_records(&fixture, 2).await;
        }
        fixture.task.abort();
        *fixture.faulty.script.check.lock() = None;
        delete_root(&fixture);
        fixture.alter(|log| (log.root, log.batches, log.term.0) = (old_root, old_batches, 2));
        if forgotten == UploadWhoseOffsetsAreUsedAgain {
            (0..3).for_each(|_| fixture.append(&[2], 10));
        }
        let published = fixture.objects().keys();

        fixture.start_uploader();
        let swept = fixture.uploader.sweep(false).await;
        assert!(matches!(swept, Err(Error::RolledBack(_))), "{forgotten:?}");
        sleep_seconds(3600.0).await;
        assert_eq!(fixture.objects().keys(), published, "{forgotten:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_orphan_whose_records_were_compacted_in_the_log_is_not_taken_for_a_rollback() {
    let mut fixture = Fixture::with_fan_out(1, 1024);
    publish_records(&fixture, 1).await;
    let (old_root, old_batches) = (fixture.root(), fixture.log.lock().batches.clone());
    publish_records(&fixture, 2).await;
    fixture.task.abort();
    *fixture.faulty.script.check.lock() = None;
    delete_root(&fixture);
    fixture.alter(|log| (log.root, log.batches, log.term.0) = (old_root, old_batches, 2));
    (0..2).for_each(|_| fixture.append(&[2], 10));
    fixture.alter(|log| log.rewritten_end = log.end());

    fixture.start_uploader();
    fixture.uploader.flush(Offset(3)).await.unwrap();
    assert_eq!(fixture.root().end_offset(), Offset(3));
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_was_never_committed_is_not_taken_for_a_rollback() {
    let mut fixture = Fixture::with_fan_out(1, 1024);
    publish_records(&fixture, 1).await;
    let old_root = fixture.root();
    publish_records(&fixture, 2).await;
    fixture.task.abort();
    *fixture.faulty.script.check.lock() = None;
    delete_root(&fixture);
    fixture.alter(|log| (log.root, log.term.0) = (old_root, 2));

    fixture.start_uploader();
    fixture.flush().await;
    fixture.uploader.sweep(false).await.unwrap();
    fixture.assert_no_orphans();
    fixture.assert_replays(&fixture.reader).await;
}

#[tokio::test(start_paused = true)]
async fn a_deposed_leader_does_not_take_its_successors_root_for_a_rollback() {
    let mut fixture = Fixture::with_fan_out(1, 1024);
    publish_records(&fixture, 1).await;
    fixture.log.lock().term.0 = 2;
    let (deposed, _still_running) = fixture.start_uploader();
    publish_records(&fixture, 1).await;
    sleep_seconds(3600.0).await;
    assert_eq!(deposed.status().last_error, None);
    fixture.assert_no_orphans();
}
