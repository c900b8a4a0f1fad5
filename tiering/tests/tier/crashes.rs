//! Runs one scenario many times, with a failure injected at each write and commit in turn. After
//! every write, `Fixture` checks that no committed or published root names a missing object.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use esker_manifest::Entry;
use esker_tiering::SweepReport;
use esker_types::Offset;

use crate::faulty_store::{Fault, Operation};
use crate::fixture::{Fixture, ID, sleep_seconds};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Leader {
    Stays,
    /// The leader is killed, and resumes its term.
    Restarts,
    /// The leader is killed, and another is elected.
    Dies,
    /// Another leader is elected, and the old leader never finds out.
    Deposed,
}

const FAILURES: [(Fault, Leader); 8] = [
    (Fault::Refuse, Leader::Stays),
    (Fault::LoseReply, Leader::Stays),
    (Fault::Hang, Leader::Restarts),
    (Fault::LoseReply, Leader::Restarts),
    (Fault::LoseReply, Leader::Dies),
    (Fault::Delay(3000), Leader::Dies),
    (Fault::None, Leader::Deposed),
    (Fault::Delay(3000), Leader::Deposed),
];

/// Returns how many writes and commits there were.
async fn run_scenario(seed: u64, failing_write: usize, (fault, leader): (Fault, Leader)) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    // Enough steps for a merge, or for an index node of index nodes.
    let (fan_out, steps) = if seed == 0 { (1024, 22) } else { (2, 14) };
    let mut fixture = Fixture::with_fan_out(4000, fan_out);
    fixture.alter(|log| log.settings.fragment_age = Duration::from_millis(100));
    let (count, has_failed) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let (counted, failure_flag) = (count.clone(), has_failed.clone());
    fixture.faulty.script.set(move |operation| match operation {
        Operation::Get | Operation::List => Fault::Delay(20),
        _ if counted.fetch_add(1, SeqCst) != failing_write => Fault::Delay(1),
        _ => {
            failure_flag.store(true, SeqCst);
            fault
        }
    });
    let (mut deposed, mut has_merged_or_folded) = (None, false);
    for step in 0..steps {
        fixture.append_after(random.i64(0..2), &[step, random.i64(0..99)], random.usize(..40));
        if step == steps - 4 || step == steps - 2 {
            fixture.alter(|log| {
                log.start = log.start + (log.end() - log.start) * random.i64(3..7) / 10
            });
        }
        for _ in 0..4 {
            sleep_seconds(0.05).await;
            if has_failed.swap(false, SeqCst) && leader != Leader::Stays {
                if leader == Leader::Deposed {
                    deposed = Some(fixture.uploader.clone());
                } else {
                    fixture.task.abort();
                    // What a restarted node had proposed is settled before it leads again.
                    sleep_seconds(0.002).await;
                }
                fixture.log.lock().term.0 += u64::from(leader != Leader::Restarts);
                fixture.start_uploader();
            }
        }
        let is_merged = |entry: &Entry| !entry.is_index_node() && entry.size_bytes > 1000;
        has_merged_or_folded |=
            fixture.root().entries().iter().any(|it| is_merged(it) || it.name.level == 2);
        // Sweeps race the uploads, and a deposed leader sweeps from its stale view.
        for uploader in deposed.iter().chain([&fixture.uploader]).filter(|_| step % 3 == 0) {
            let uploader = uploader.clone();
            tokio::spawn(async move { uploader.sweep(false).await });
        }
    }
    assert!(
        has_merged_or_folded || failing_write != usize::MAX,
        "it neither merged nor folded twice"
    );
    let writes = count.load(SeqCst);
    fixture.faulty.script.set(|_| Fault::None);
    if has_failed.load(SeqCst) && fault == Fault::Hang {
        fixture.task.abort();
        fixture.start_uploader();
    }
    sleep_seconds(10.0).await;
    fixture.flush().await;
    fixture.assert_replays(&fixture.reader).await;
    assert_eq!(fixture.reader.verify(ID, fixture.root()).await.unwrap().faults, []);
    assert!(fixture.root().start_offset() > Offset(0));
    fixture.uploader.sweep(false).await.unwrap();
    fixture.assert_no_orphans();
    assert_eq!(fixture.uploader.sweep(true).await.unwrap(), SweepReport::default());
    writes
}

fn block_on_paused<T>(life: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap().block_on(life)
}

fn fail_at_every_write(seed: u64) {
    let writes = block_on_paused(run_scenario(seed, usize::MAX, FAILURES[0]));
    assert!(writes > 80, "only {writes} writes");
    for failing_write in 0..writes {
        // Writes come in fours, so a stride of three brings every failure to every kind of write.
        for failure in FAILURES.into_iter().skip(failing_write % 3).step_by(3) {
            println!("seed {seed}, write {failing_write}: {failure:?}");
            block_on_paused(run_scenario(seed, failing_write, failure));
        }
    }
}

#[test]
fn a_partition_that_merges_survives_a_failure_at_every_write() {
    fail_at_every_write(0);
}

#[test]
fn a_partition_that_folds_survives_a_failure_at_every_write() {
    fail_at_every_write(1);
}
