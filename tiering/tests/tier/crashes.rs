//! One life of a partition, lived again and again with a mishap at each write and commit in turn.
//! After every write, `World` checks that no committed or published root names a missing object.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use esker_manifest::Entry;
use esker_segment::Offset;
use esker_tiering::Swept;

use crate::faulty::{Fault, Operation};
use crate::world::{ID, World, pass};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Leader {
    Stays,
    /// It is killed, and resumes its term.
    Restarts,
    /// It is killed, and another is elected.
    Dies,
    /// Another is elected, and it never finds out.
    Lingers,
}

const MISHAPS: [(Fault, Leader); 8] = [
    (Fault::Refuse, Leader::Stays),
    (Fault::LoseReply, Leader::Stays),
    (Fault::Hang, Leader::Restarts),
    (Fault::LoseReply, Leader::Restarts),
    (Fault::LoseReply, Leader::Dies),
    (Fault::Delay(3000), Leader::Dies),
    (Fault::None, Leader::Lingers),
    (Fault::Delay(3000), Leader::Lingers),
];

/// Says how many writes and commits there were.
async fn live(seed: u64, strikes_at: usize, (fault, leader): (Fault, Leader)) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    // Enough steps for a merge, or for a group of groups.
    let (fan_out, steps) = if seed == 0 { (1024, 22) } else { (2, 14) };
    let mut world = World::with_fan_out(4000, fan_out);
    world.alter(|log| log.settings.fragment_age = Duration::from_millis(100));
    let (count, struck) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let (counted, strike) = (count.clone(), struck.clone());
    world.faulty.script.set(move |operation| match operation {
        Operation::Get | Operation::List => Fault::Delay(20),
        _ if counted.fetch_add(1, SeqCst) != strikes_at => Fault::Delay(1),
        _ => {
            strike.store(true, SeqCst);
            fault
        }
    });
    let (mut deposed, mut is_tidied) = (None, false);
    for step in 0..steps {
        world.append_after(random.i64(0..2), &[step, random.i64(0..99)], random.usize(..40));
        if step == steps - 4 || step == steps - 2 {
            world.alter(|log| {
                log.start = log.start + (log.end() - log.start) * random.i64(3..7) / 10
            });
        }
        for _ in 0..4 {
            pass(0.05).await;
            if struck.swap(false, SeqCst) && leader != Leader::Stays {
                if leader == Leader::Lingers {
                    deposed = Some(world.uploader.clone());
                } else {
                    world.task.abort();
                    // What a restarted node had proposed is settled before it leads again.
                    pass(0.002).await;
                }
                world.log.lock().term.0 += u64::from(leader != Leader::Restarts);
                world.lead();
            }
        }
        let is_merged = |entry: &Entry| !entry.is_group() && entry.size_bytes > 1000;
        is_tidied |= world.root().entries().iter().any(|it| is_merged(it) || it.name.level == 2);
        // Sweeps race the uploads, and a deposed leader sweeps from its stale view.
        for uploader in deposed.iter().chain([&world.uploader]).filter(|_| step % 3 == 0) {
            let uploader = uploader.clone();
            tokio::spawn(async move { uploader.sweep(false).await });
        }
    }
    assert!(is_tidied || strikes_at != usize::MAX, "it neither merged nor folded twice");
    let writes = count.load(SeqCst);
    world.faulty.script.set(|_| Fault::None);
    if struck.load(SeqCst) && fault == Fault::Hang {
        world.task.abort();
        world.lead();
    }
    pass(10.0).await;
    world.flush().await;
    world.assert_replays(&world.reader).await;
    assert_eq!(world.reader.verify(ID, world.root()).await.unwrap().faults, []);
    assert!(world.root().start_offset() > Offset(0));
    world.uploader.sweep(false).await.unwrap();
    world.assert_no_litter();
    assert_eq!(world.uploader.sweep(true).await.unwrap(), Swept::default());
    writes
}

fn alone<T>(life: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap().block_on(life)
}

fn strike_everywhere(seed: u64) {
    let writes = alone(live(seed, usize::MAX, MISHAPS[0]));
    assert!(writes > 80, "only {writes} writes");
    for strikes_at in 0..writes {
        // Writes come in fours, so a stride of three brings every mishap to every kind of write.
        for mishap in MISHAPS.into_iter().skip(strikes_at % 3).step_by(3) {
            println!("seed {seed}, write {strikes_at}: {mishap:?}");
            alone(live(seed, strikes_at, mishap));
        }
    }
}

#[test]
fn a_partition_that_merges_survives_a_mishap_at_every_write() {
    strike_everywhere(0);
}

#[test]
fn a_partition_that_folds_survives_a_mishap_at_every_write() {
    strike_everywhere(1);
}
