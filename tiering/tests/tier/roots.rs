//! A bucket that has lost a root, and one that has a root which the replicas have forgotten.

use std::sync::Arc;

use esker_segment::Offset;
use esker_tiering::Error;

use crate::faulty::{Fault, Operation};
use crate::world::{ID, World, folder, pass};

async fn publish_records(world: &World, count: usize) {
    for _ in 0..count {
        world.append(&[1], 10);
        world.flush().await;
    }
}

fn delete_root(world: &World) {
    let objects = world.objects();
    objects.keys().iter().filter(|key| key.contains("/roots/")).for_each(|key| objects.delete(key));
}

#[tokio::test(start_paused = true)]
async fn an_idle_partition_publishes_a_missing_root_again() {
    let world = World::new(1);
    publish_records(&world, 2).await;
    pass(3600.0).await;
    let published = world.bucket.read_root(ID).await.unwrap();
    delete_root(&world);
    pass(301.0).await;
    assert_eq!(world.bucket.read_root(ID).await.unwrap(), published);
    assert_eq!(world.uploader.check_root().await, Ok(false));
    delete_root(&world);
    assert_eq!(world.uploader.check_root().await, Ok(true));
    world.assert_no_litter();
}

#[tokio::test(start_paused = true)]
async fn nothing_is_swept_while_the_root_is_missing() {
    let world = World::new(1);
    publish_records(&world, 2).await;
    let orphan = format!("{}/data/{:020}-1-0-00000000000000ff.fragment", folder(), 0);
    world.objects().put(&orphan, vec![0]);
    delete_root(&world);
    world.faulty.script.set(|operation| match operation {
        Operation::Put => Fault::Refuse,
        _ => Fault::None,
    });
    assert!(world.uploader.sweep(false).await.is_err());
    pass(600.0).await;
    assert!(world.objects().keys().contains(&orphan));
    assert!(world.uploader.status().last_error.is_some());

    world.faulty.script.set(|_| Fault::None);
    pass(120.0).await;
    world.assert_no_litter();
}

#[tokio::test(start_paused = true)]
async fn an_uploader_that_knows_less_than_the_bucket_changes_nothing() {
    for has_forked in [false, true] {
        let mut world = World::with_fan_out(1, 1024);
        publish_records(&world, 1).await;
        let mut old_root = world.root();
        publish_records(&world, 1).await;
        world.task.abort();
        *world.faulty.script.check.lock() = None;
        if has_forked {
            // The same version as the bucket's, with other content.
            let edit = old_root.edit(esker_manifest::Change::Trim(Offset(1)));
            Arc::make_mut(&mut old_root).apply(&edit).unwrap();
        }
        world.log.lock().root = old_root.clone();
        world.log.lock().term.0 = 2;
        let published = world.objects().keys();

        world.lead();
        (0..3).for_each(|_| world.append(&[2], 10));
        assert!(matches!(world.uploader.flush(Offset(5)).await, Err(Error::RolledBack(_))));
        assert!(matches!(world.uploader.check_root().await, Err(Error::RolledBack(_))));
        assert!(matches!(world.uploader.sweep(false).await, Err(Error::RolledBack(_))));
        assert!(world.uploader.rolled_back().await.to_string().contains("`esker restore`"));
        pass(3600.0).await;
        assert_eq!((world.objects().keys(), world.root()), (published, old_root));
    }
}

#[tokio::test(start_paused = true)]
async fn a_deposed_leader_does_not_take_its_successors_root_for_a_rollback() {
    let mut world = World::with_fan_out(1, 1024);
    publish_records(&world, 1).await;
    world.log.lock().term.0 = 2;
    let (deposed, _still_running) = world.lead();
    publish_records(&world, 1).await;
    pass(3600.0).await;
    assert_eq!(deposed.status().last_error, None);
    world.assert_no_litter();
}
