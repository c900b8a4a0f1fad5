//! How many fragments one partition uploads at once.

use std::sync::atomic::Ordering::Relaxed;

use esker_tiering::UploadLimits;
use esker_types::Offset;

use crate::faulty_store::{Fault, Operation};
use crate::fixture::Fixture;

const FRAGMENTS: u64 = 120;
const FRAGMENT_BYTES: usize = 1024;

/// A partition that has a backlog of `FRAGMENTS`.
fn with_backlog(limits: UploadLimits) -> Fixture {
    let mut fixture = Fixture::with_fan_out(FRAGMENT_BYTES as u64, 1024);
    fixture.set_limits(limits);
    (0..FRAGMENTS).for_each(|_| fixture.append(&[1], FRAGMENT_BYTES));
    fixture
}

/// How many roots are published while the backlog goes to a store whose every write takes two
/// seconds. Each wave of uploads is followed by one root.
async fn count_roots(limits: UploadLimits) -> u64 {
    let fixture = with_backlog(limits);
    fixture.faulty.script.set(|operation| match operation {
        Operation::Put => Fault::Delay(2000),
        _ => Fault::None,
    });
    fixture.flush().await;
    fixture.assert_replays(&fixture.reader).await;
    fixture.assert_no_orphans();
    fixture.bucket.store.counters().put.requests.load(Relaxed) - FRAGMENTS
}

#[tokio::test(start_paused = true)]
async fn one_busy_partition_widens_its_uploads_as_far_as_the_memory_allows() {
    let roots = count_roots(UploadLimits::default()).await;
    assert!(roots < FRAGMENTS / 10, "{roots}");
    let memory_bytes = 5 * FRAGMENT_BYTES as u64;
    let roots = count_roots(UploadLimits { memory_bytes, ..UploadLimits::default() }).await;
    assert!(roots >= FRAGMENTS / 5, "{roots}");
}

/// After every write, `Fixture` checks that no root names a missing object.
#[tokio::test(start_paused = true)]
async fn wide_uploads_that_end_in_any_order_or_fail_leave_no_gap() {
    let fixture = with_backlog(UploadLimits { in_flight_min: 16, ..UploadLimits::default() });
    let (mut random, mut puts) = (fastrand::Rng::with_seed(1), 0);
    fixture.faulty.script.set(move |operation| {
        if operation != Operation::Put {
            return Fault::None;
        }
        puts += 1;
        match puts % 50 {
            12 => Fault::Refuse,
            37 => Fault::LoseReply,
            _ => Fault::Delay(random.u64(1..1500)),
        }
    });
    fixture.flush().await;
    assert!(fixture.bucket.store.counters().put.errors.load(Relaxed) >= 4);
    assert_eq!(fixture.root().end_offset(), Offset(FRAGMENTS as i64));
    fixture.assert_replays(&fixture.reader).await;
    fixture.uploader.sweep(false).await.unwrap();
    fixture.assert_no_orphans();
}
